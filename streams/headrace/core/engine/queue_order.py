"""The order in which pending jobs are served: down the tree of queues, then within the leaf."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from heapq import heappop, heappush
from typing import Any, NamedTuple

from headrace.core.engine.cycle_state import Batch, Cycle, cost
from headrace.core.engine.placement.affinity_and_spread import imposed_on
from headrace.core.engine.placement.reservations import next_with_more_nodes, standing
from headrace.core.engine.placement.search import ANYWHERE, fits_any_node
from headrace.core.ledger.nodes import View
from headrace.core.ledger.resources import Resources, Shape
from headrace.core.projections.job_index import ClassHead, ClassHeads, EquivalenceClass
from headrace.core.projections.jobs import NEXT_IN_LINE, Job, JobOrder
from headrace.core.projections.queue_info import QueueShares, Rank


class Attempt(NamedTuple):
    job: Job
    batch: Batch
    leaf: QueueShares


# A class's next job: its order, its position, the class, and its batch.
_Head = tuple[JobOrder, int, EquivalenceClass, Batch]


def classes_that_fit(
    cycle: Cycle, job_classes: Iterable[EquivalenceClass], view: View
) -> list[EquivalenceClass]:
    """Without those whose next pod would fit no node, which need not even be tried."""
    can_fit = _Fits(cycle, view)
    return [job_class for job_class in job_classes if can_fit.for_next_of(job_class)]


class _Fits(dict[Shape, bool]):
    def __init__(self, cycle: Cycle, view: View) -> None:
        self._state, self._view = cycle.state, view

    def __missing__(self, shape: Shape) -> bool:
        return self.setdefault(shape, fits_any_node(self._state, shape, self._view))

    def for_next_of(self, job_class: EquivalenceClass) -> bool:
        pods = job_class[0].only_set
        if pods and pods.pending and pods.pending[0].backoff is None:
            has_spares = len(pods.pending) > max(pods.missing, 1)
            return self[pods.pending[0].shape] or (
                has_spares and any(self[pod.shape] for pod in pods.pending)
            )
        return True


def _heads_that_fit(cycle: Cycle, view: View) -> dict[str, list[ClassHead]]:
    """Of `classes_that_fit`, but with no look at a class whose head says enough."""
    can_fit, class_heads = _Fits(cycle, view), cycle.class_heads
    if all(shape and can_fit[shape] for shape in class_heads.shapes):
        return class_heads.by_queue
    # Once this cycle has placed a class's first job, its head is out of date.
    current = not cycle.assumed
    return {
        queue: [
            class_head
            for class_head in each
            if (
                can_fit[class_head.shape]
                if class_head.shape and current
                else can_fit.for_next_of(class_head.job_class)
            )
        ]
        for queue, each in class_heads.by_queue.items()
    }


class ServingOrder:
    """Ranks are worked out again after every attempt, for the queues above its job."""

    def __init__(
        self,
        cycle: Cycle,
        job_classes: Iterable[EquivalenceClass] | None = None,
        *,
        fitting: View | None = None,
    ) -> None:
        """Of these classes, or else of all of the cycle's, or of those `fitting` in a view."""
        self._cycle = cycle
        self._unseen: dict[QueueShares, list[ClassHead]] = {}
        """By leaf, the classes that have not been looked at yet, the earliest last."""
        self._heads: dict[QueueShares, list[_Head]] = {}
        self._ranks: dict[QueueShares | None, list[tuple[Any, Rank]]] = {}
        """Each with its key, which settles nearly every comparison without calling Python."""
        self._position, self._disturbed = 0, False
        self._class: EquivalenceClass = []
        self._resume: int | None = None
        heads = cycle.class_heads if job_classes is None else ClassHeads(job_classes)
        by_queue = heads.by_queue if fitting is None else _heads_that_fit(cycle, fitting)
        for name, class_heads in by_queue.items():
            if class_heads and (leaf := cycle.tree.leaf(name)):
                self._unseen[leaf], self._heads[leaf] = class_heads[::-1], []
        self._rank_all()

    def __iter__(self) -> Iterator[Attempt]:
        cycle = self._cycle
        while (ranks := self._ranks[None]) and not cycle.draft.is_full:
            while (leaf := heappop(ranks)[1].queue).children:
                ranks = self._ranks[leaf]
            _, self._position, job_class, _ = heappop(self._heads[leaf])
            self._class, self._resume, self._disturbed = job_class, self._position + 1, False
            job = job_class[self._position]
            # Asked again, since an earlier attempt may have displaced some of its pods.
            placed = job.placed_count
            for batch in cycle.batches_of(job):
                yield Attempt(job, batch, leaf)
                if job.placed_count != placed:
                    break
            if self._resume is not None:
                self._push(leaf, job_class, self._resume)
            if self._disturbed:
                self._rank_all()
            else:
                for queue in leaf.path:
                    self._rank(queue)

    def serve_again(self) -> None:
        """The job may have another batch."""
        self._resume = self._position

    def skip_class(self) -> None:
        """The jobs behind this one would fail as it did, unless Reservations leave them more."""
        state, self._resume = self._cycle.state, None
        if state.catalog.reservations and len(self._class) > 1:
            self._resume = next_with_more_nodes(state, self._class, self._position)

    def skip_to(self, may_succeed: Callable[[Job], bool]) -> None:
        """Of the jobs behind this one, the others would fail as it did."""
        behind = range(self._position + 1, len(self._class))
        self._resume = next((at for at in behind if may_succeed(self._class[at])), None)

    def after_evictions(self) -> None:
        """Other queues' figures have changed too."""
        self._disturbed = True

    def _rank_all(self) -> None:
        concerned = {queue for leaf in self._heads for queue in leaf.path}
        self._ranks = {None: [], **{queue: [] for queue in concerned if queue.children}}
        for queue in reversed(self._cycle.tree.queues.values()):
            if queue in concerned:
                self._rank(queue)

    def _push(self, leaf: QueueShares, job_class: EquivalenceClass, position: int) -> None:
        while position < len(job_class):
            job = job_class[position]
            if job.unplaced_count and (batch := self._cycle.batch_of(job)):
                heappush(self._heads[leaf], (job.order(), position, job_class, batch))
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
            key: Any = rank.key
            if self._cycle.state.catalog.next_jobs:
                first = below[0][0][0] if queue.children else self._heads[queue][0][0][0]
                key = first if first < NEXT_IN_LINE else 0, key
            heappush(self._ranks[queue.parent], (key, rank))

    def _next_cost(self, leaf: QueueShares) -> Resources | None:
        heads, unseen = self._heads[leaf], self._unseen[leaf]
        while unseen and (not heads or unseen[-1].earliest < heads[0][0]):
            self._push(leaf, unseen.pop().job_class, 0)
        return cost(heads[0][3]) if heads else None


class Failures:
    """The batches that could not be served, so that those that ask for more need not be tried."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._attempts: dict[Hashable, list[Attempt]] = {}

    def add(self, attempt: Attempt) -> None:
        self._attempts.setdefault(self._signature(attempt), []).append(attempt)

    def precedent(self, attempt: Attempt) -> Job | None:
        """A job that failed although it asked for no more, and could go to as many nodes."""
        area_for = self._cycle.area_for
        for failed in self._attempts.get(self._signature(attempt), ()) if self._attempts else ():
            pairs = zip(attempt.batch, failed.batch, strict=True)
            if all(pod.shape.is_at_least(other.shape) for pod, other in pairs) and (
                area_for(failed.job) is ANYWHERE or area_for(attempt.job) is not ANYWHERE
            ):
                return failed.job
        return None

    def _signature(self, attempt: Attempt) -> Hashable:
        """Equal for batches that the cluster would treat alike, if their pods were as large."""
        (job, batch, _), spec, state = attempt, attempt.job.spec, self._cycle.state
        tied = any(
            p.shape.needs.pod_rules or p.shape.needs.claims or imposed_on(state, p) for p in batch
        )
        own = (tied or job.is_placed) and spec.id
        pods = tuple((pod.subgroup, pod.priority, pod.shape.unsized) for pod in batch)
        reserved = state.catalog.reservations and tuple(standing(state, pod) for pod in batch)
        return spec.queue, spec.priority, spec.preemptible, spec.layout, pods, own, reserved or None
