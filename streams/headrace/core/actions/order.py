"""The order in which waiting jobs are served: down the tree of queues, then within the leaf."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from headrace.core.actions.cycle import Cycle
from headrace.core.amounts import Amounts
from headrace.core.jobs.batches import Batch, cost
from headrace.core.jobs.job import Fill, Job, JobOrder
from headrace.core.nodes import View
from headrace.core.placement.search import has_room_anywhere
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import QueueShares
from headrace.core.shapes import Shape

Line = list[Job]


class Turn(NamedTuple):
    job: Job
    batch: Batch
    leaf: QueueShares


# A line's next job: its order, its position, the line, and its batch. Without a batch the job has
# not been looked at yet, and the order is only the earliest that the line's next could have.
_Head = tuple[JobOrder, int, Line, Batch | None]


def lines_with_room(cycle: Cycle, lines: Iterable[Line], view: View) -> list[Line]:
    """Without those whose next pod would fit no node, which need not even take a turn."""
    has_room: dict[Shape, bool] = {}
    kept = []
    for line in lines:
        pods = line[0].only_set
        if pods and pods.pending and pods.pending[0].setback is None:
            shape = pods.pending[0].shape
            if shape not in has_room:
                has_room[shape] = has_room_anywhere(cycle.state, shape, view)
            if not has_room[shape]:
                continue
        kept.append(line)
    return kept


class ServingOrder:
    """Ranks are worked out again after every turn, for the queues above the job that had it."""

    def __init__(self, cycle: Cycle, lines: Iterable[Line] | None = None) -> None:
        self._cycle = cycle
        self._heads: dict[QueueShares, list[_Head]] = {}
        self._ranks: dict[QueueShares | None, list[tuple[object, Rank]]] = {}
        """Each with its key, which settles nearly every comparison without calling Python."""
        self._position, self._disturbed = 0, False
        self._resume: int | None = None
        for line in cycle.lines.values() if lines is None else lines:
            if leaf := cycle.tree.leaf(line[0].spec.queue):
                earliest = line[0].order(Fill.BELOW_MINIMUM)
                self._heads.setdefault(leaf, []).append((earliest, 0, line, None))
        for heads in self._heads.values():
            heapq.heapify(heads)
        self._rank_all()

    def __iter__(self) -> Iterator[Turn]:
        while self._ranks[None] and not self._cycle.budget.exhausted:
            leaf = self._best_leaf(None)
            for queue in leaf.path:
                heapq.heappop(self._ranks[queue.parent])
            _, self._position, line, _ = heapq.heappop(self._heads[leaf])
            self._resume, self._disturbed = self._position + 1, False
            job = line[self._position]
            # Asked again, since an earlier turn may have displaced some of its pods.
            if batch := self._cycle.batch_of(job):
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
        self._ranks = {None: []}
        concerned = {queue for leaf in self._heads for queue in leaf.path}
        for queue in reversed(self._cycle.tree.queues.values()):
            if queue in concerned:
                self._rank(queue)

    def _push(self, leaf: QueueShares, line: Line, start: int) -> None:
        for position in range(start, len(line)):
            job = line[position]
            if job.unplaced_count and (batch := self._cycle.batch_of(job)):
                heapq.heappush(self._heads[leaf], (job.order(), position, line, batch))
                return

    def _rank(self, queue: QueueShares) -> None:
        if (gain := self._next_cost(queue)) is not None:
            rank = Rank(queue, queue.allocated, gain)
            heapq.heappush(self._ranks.setdefault(queue.parent, []), (rank.key, rank))

    def _next_cost(self, queue: QueueShares) -> Amounts | None:
        """None if nothing below the queue waits."""
        if queue.children and not self._ranks.get(queue):
            return None
        leaf = self._best_leaf(queue) if queue.children else queue
        heads = self._heads[leaf]
        while heads:
            if batch := heads[0][3]:
                return cost(batch)
            _, position, line, _ = heapq.heappop(heads)
            self._push(leaf, line, position)
        return None

    def _best_leaf(self, below: QueueShares | None) -> QueueShares:
        queue = self._ranks[below][0][1].queue
        while queue.children:
            queue = self._ranks[queue][0][1].queue
        return queue
