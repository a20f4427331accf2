"""Which of two sibling queues is served first."""

from headrace.core.amounts import NOTHING, Amounts, plus, within
from headrace.core.queues.shares import QueueShares


class Rank:
    """Lower is served first, and gives up its pods last."""

    __slots__ = ("gain", "key", "queue")

    def __init__(
        self, queue: QueueShares, allocated: Amounts, gain: Amounts, loss: Amounts = NOTHING
    ) -> None:
        gpu, cpu, memory = allocated
        after = gpu + gain[0], cpu + gain[1], memory + gain[2]
        fair, deserved, may = queue.fair_share, queue.deserved, queue.allocatable
        # In this order, since what a queue has now is mostly what it was last to have after.
        share_now = queue.dominant_share(allocated)
        self.queue, self.gain = queue, gain
        self.key = (
            fair[0] < gpu and fair[1] < cpu and fair[2] < memory,
            after[0] > deserved[0] or after[1] > deserved[1] or after[2] > deserved[2],
            -queue.priority,
            0 in may and _uses_any_barred(after, may),
            queue.dominant_share(after if loss is NOTHING else plus(after, loss, -1)),
            share_now,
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
        return mine.seniority < theirs.seniority


def _uses_any_barred(used: Amounts, allowed: Amounts) -> bool:
    return any(amount and not most for amount, most in zip(used, allowed, strict=True))
