"""Which of two sibling queues is served first."""

from headrace.core.amounts import NOTHING, Amounts, plus, within
from headrace.core.queues.shares import QueueShares


class Rank:
    """Lower is served first, and gives up its pods last."""

    __slots__ = ("key", "queue")

    def __init__(
        self, queue: QueueShares, allocated: Amounts, gain: Amounts, loss: Amounts = NOTHING
    ) -> None:
        after, fair, may = plus(allocated, gain), queue.fair_share, queue.allocatable
        self.queue = queue
        self.key = (
            fair[0] < allocated[0] and fair[1] < allocated[1] and fair[2] < allocated[2],
            not within(after, queue.deserved),
            -queue.queue.priority,
            0 in may
            and any(used and not allowed for used, allowed in zip(after, may, strict=True)),
            queue.dominant_share(after if loss is NOTHING else plus(after, loss, -1)),
            queue.dominant_share(allocated),
        )

    @property
    def standing(self) -> tuple[bool, bool, int]:
        """Its part that comes of fair share, quota and priority."""
        return self.key[:3]

    def __lt__(self, other: "Rank") -> bool:
        if self.key != other.key:
            return self.key < other.key
        mine, theirs = self.queue, other.queue
        if mine.allocatable != theirs.allocatable:
            if within(mine.allocatable, theirs.allocatable):
                return True
            if within(theirs.allocatable, mine.allocatable):
                return False
        return (mine.queue.created_ms, mine.name) < (theirs.queue.created_ms, theirs.name)
