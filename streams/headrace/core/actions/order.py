"""The order in which waiting jobs are served: down the tree of queues, then within the leaf."""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

from headrace.core.actions.cycle import Cycle
from headrace.core.amounts import Amounts
from headrace.core.jobs.batches import Batch, cost
from headrace.core.jobs.job import Job, JobOrder
from headrace.core.jobs.lines import Front, Fronts, Line
from headrace.core.nodes import View
from headrace.core.placement.search import has_room_anywhere
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import QueueShares
from headrace.core.shapes import Shape


class Turn(NamedTuple):
    job: Job
    batch: Batch
    leaf: QueueShares


# A line's next job: its order, its position, the line, and its batch.
_Head = tuple[JobOrder, int, Line, Batch]


def lines_with_room(cycle: Cycle, lines: Iterable[Line], view: View) -> list[Line]:
    """Without those whose next pod would fit no node, which need not even take a turn."""
    has_room = _HasRoom(cycle, view)
    return [line for line in lines if has_room.for_next_of(line)]


class _HasRoom(dict[Shape, bool]):
    def __init__(self, cycle: Cycle, view: View) -> None:
        self._state, self._view = cycle.state, view

    def __missing__(self, shape: Shape) -> bool:
        return self.setdefault(shape, has_room_anywhere(self._state, shape, self._view))

    def for_next_of(self, line: Line) -> bool:
        pods = line[0].only_set
        if pods and pods.pending and pods.pending[0].setback is None:
            return self[pods.pending[0].shape]
        return True


def _fronts_with_room(cycle: Cycle, view: View) -> dict[str, list[Front]]:
    """Of `lines_with_room`, but with no look at a line whose front says enough."""
    has_room, fronts = _HasRoom(cycle, view), cycle.fronts
    if all(shape and has_room[shape] for shape in fronts.shapes):
        return fronts.by_queue
    # Once this cycle has placed a line's first job, its front is out of date.
    current = not cycle.fresh
    return {
        queue: [
            front
            for front in each
            if (
                has_room[front.shape]
                if front.shape and current
                else has_room.for_next_of(front.line)
            )
        ]
        for queue, each in fronts.by_queue.items()
    }


class ServingOrder:
    """Ranks are worked out again after every turn, for the queues above the job that had it."""

    def __init__(
        self, cycle: Cycle, lines: Iterable[Line] | None = None, *, room_in: View | None = None
    ) -> None:
        """Of these lines, or else of all of the cycle's, or of those that have `room_in` a view."""
        self._cycle = cycle
        self._unseen: dict[QueueShares, list[Front]] = {}
        """By leaf, the lines that have not been looked at yet, the earliest last."""
        self._heads: dict[QueueShares, list[_Head]] = {}
        self._ranks: dict[QueueShares | None, list[tuple[object, Rank]]] = {}
        """Each with its key, which settles nearly every comparison without calling Python."""
        self._position, self._disturbed = 0, False
        self._resume: int | None = None
        if room_in is not None:
            by_queue = _fronts_with_room(cycle, room_in)
        else:
            by_queue = (cycle.fronts if lines is None else Fronts(lines)).by_queue
        for name, fronts in by_queue.items():
            if fronts and (leaf := cycle.tree.leaf(name)):
                self._unseen[leaf], self._heads[leaf] = fronts[::-1], []
        self._rank_all()

    def __iter__(self) -> Iterator[Turn]:
        cycle = self._cycle
        while (ranks := self._ranks[None]) and not cycle.budget.exhausted:
            while (leaf := heappop(ranks)[1].queue).children:
                ranks = self._ranks[leaf]
            _, self._position, line, _ = heappop(self._heads[leaf])
            self._resume, self._disturbed = self._position + 1, False
            job = line[self._position]
            # Asked again, since an earlier turn may have displaced some of its pods.
            if batch := cycle.batch_of(job):
                yield Turn(job, batch, leaf)
            if self._resume is not None:
                self._push(leaf, line, self._resume)
            if self._disturbed:
                self._rank_all()
            else:
                for queue in leaf.path:
                    self._rank(queue)

    def serve_again(self) -> None:
        """The job may have another batch."""
        self._resume = self._position

    def skip_line(self) -> None:
        """The jobs behind this one would fail as it did."""
        self._resume = None

    def after_evictions(self) -> None:
        """Other queues' figures have changed too."""
        self._disturbed = True

    def _rank_all(self) -> None:
        concerned = {queue for leaf in self._heads for queue in leaf.path}
        self._ranks = {None: [], **{queue: [] for queue in concerned if queue.children}}
        for queue in reversed(self._cycle.tree.queues.values()):
            if queue in concerned:
                self._rank(queue)

    def _push(self, leaf: QueueShares, line: Line, position: int) -> None:
        while position < len(line):
            job = line[position]
            if job.unplaced_count and (batch := self._cycle.batch_of(job)):
                heappush(self._heads[leaf], (job.order(), position, line, batch))
                return
            position += 1

    def _rank(self, queue: QueueShares) -> None:
        """By what its next job would add. It has no rank once nothing below it waits."""
        if queue.children:
            below = self._ranks[queue]
            gain = below[0][1].gain if below else None
        else:
            gain = self._next_cost(queue)
        if gain is not None:
            rank = Rank(queue, queue.allocated, gain)
            heappush(self._ranks[queue.parent], (rank.key, rank))

    def _next_cost(self, leaf: QueueShares) -> Amounts | None:
        heads, unseen = self._heads[leaf], self._unseen[leaf]
        while unseen and (not heads or unseen[-1].earliest < heads[0][0]):
            self._push(leaf, unseen.pop().line, 0)
        return cost(heads[0][3]) if heads else None
