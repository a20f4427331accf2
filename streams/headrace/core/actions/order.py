"""The order in which waiting jobs are served: down the tree of queues, then within the leaf."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace.core.actions.cycle import Cycle
from headrace.core.amounts import Amounts
from headrace.core.jobs.batches import Batch, cost
from headrace.core.jobs.job import Job, JobOrder
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import QueueShares


class Turn(NamedTuple):
    job: Job
    batch: Batch
    leaf: QueueShares


class _Head(NamedTuple):
    order: JobOrder
    position: int
    line: list[Job]
    batch: Batch


class ServingOrder:
    """Ranks are worked out again after every turn, for the queues above the job that had it."""

    def __init__(self, cycle: Cycle, admits: Callable[[Job], bool] = lambda job: True) -> None:
        """`admits` must judge all the jobs of a line alike."""
        self._cycle = cycle
        self._heads: dict[QueueShares, list[_Head]] = {}
        self._ranks: dict[QueueShares | None, list[Rank]] = {}
        self._position, self._disturbed = 0, False
        self._resume: int | None = None
        for line in cycle.state.roster.lines.values():
            if (leaf := cycle.tree.leaf(line[0].spec.queue)) and admits(line[0]):
                self._push(leaf, line, 0)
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
        for queue in reversed(self._cycle.tree.queues.values()):
            self._rank(queue)

    def _push(self, leaf: QueueShares, line: list[Job], start: int) -> None:
        for position in range(start, len(line)):
            if batch := self._cycle.batch_of(line[position]):
                head = _Head(line[position].order(), position, line, batch)
                heapq.heappush(self._heads.setdefault(leaf, []), head)
                return

    def _rank(self, queue: QueueShares) -> None:
        if self._heads.get(queue) or self._ranks.get(queue):
            rank = Rank(queue, queue.allocated, self._next_cost(queue))
            heapq.heappush(self._ranks.setdefault(queue.parent, []), rank)

    def _next_cost(self, queue: QueueShares) -> Amounts:
        leaf = self._best_leaf(queue) if queue.children else queue
        return cost(self._heads[leaf][0].batch)

    def _best_leaf(self, below: QueueShares | None) -> QueueShares:
        queue = self._ranks[below][0].queue
        while queue.children:
            queue = self._ranks[queue][0].queue
        return queue
