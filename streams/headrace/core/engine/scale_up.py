"""Which pending pods would only run into their queue's limit or quota, if nodes were added.

Each may be within the bounds by itself, and an autoscaler would add nodes for all of them. Only
jobs of one shape count against each other, or one that no node can ever fit would keep the rest of
its queue from asking.
"""

from collections.abc import Hashable, Iterator
from functools import cached_property
from heapq import merge

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, plus, within
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_info import QueueShares, excess
from headrace_schemas.decisions import Verdict


class ScaleUpBounds:
    """Valid once the cycle will place nothing more."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._found: dict[Hashable, tuple[set[PodState], str | None]] = {}
        self._last: tuple[Job | None, Hashable] = None, None
        self._bounded: dict[tuple[str, bool], bool] = {}
        self._reasons: dict[tuple[int, str], tuple[Verdict, Verdict]] = {}
        """Pods that shared a reason still do. Each is kept with its original, whose id it uses."""

    def qualify(self, pod: PodState, reason: Verdict) -> Verdict:
        """The reason, naming the queue if more nodes would not start the pod."""
        job = job_of(pod)
        if reason.reason not in ("PodSchedulingErrors", "HeldForAnother"):
            return reason
        if not self._is_bounded(job):
            return reason
        # A gang's pods come one after another, and its kind takes a look at all of them.
        if self._last[0] is not job:
            self._last = job, _kind_of(job)
        if (key := self._last[1]) not in self._found:
            self._found[key] = self._within_bounds(job, self._classes.get(key, []))
        allowed, queue = self._found[key]
        if queue is None or pod in allowed:
            return reason
        if (known := (id(reason), queue)) not in self._reasons:
            self._reasons[known] = reason, reason.model_copy(update={"queue": queue})
        return self._reasons[known][1]

    def _is_bounded(self, job: Job) -> bool:
        if (key := (job.spec.queue, job.spec.preemptible)) not in self._bounded:
            # New nodes may be just what the infeasible ones need.
            asked = ((q, plus(q.request, q.infeasible)) for q in self._leaf(job).path)
            self._bounded[key] = self._leaf(job).has_bounds or not all(
                within(request, queue.limit)
                and (job.spec.preemptible or within(request, queue.quota))
                for queue, request in asked
            )
        return self._bounded[key]

    def _leaf(self, job: Job) -> QueueShares:
        leaf = self._cycle.tree.leaf(job.spec.queue)
        assert leaf is not None, f"{job.spec.id} was tried on nodes, and has no queue"
        return leaf

    @cached_property
    def _classes(self) -> dict[Hashable, list[EquivalenceClass]]:
        classes: dict[Hashable, list[EquivalenceClass]] = {}
        for jobs in self._cycle.state.job_index.job_classes.values():
            classes.setdefault(_kind_of(jobs[0]), []).append(jobs)
        return classes

    def _within_bounds(
        self, like: Job, classes: list[EquivalenceClass]
    ) -> tuple[set[PodState], str | None]:
        """The pods that the queue could pay for, and the queue that stops the next, if any does."""
        allowed, asked, leaf = set[PodState](), NOTHING, self._leaf(like)
        for batch in self._batches(classes):
            asked = plus(asked, self._cycle.charges.least_cost(batch))
            if found := excess(leaf, asked, like.spec.preemptible):
                return allowed, found.queue.name
            if barred := self._cycle.charges.refusal_by_model(batch, leaf, asked):
                return allowed, barred.queue
            allowed.update(batch)
        return allowed, None

    def _batches(self, classes: list[EquivalenceClass]) -> Iterator[Batch]:
        """In serving order, with the pods above a minimum last."""
        rest: Batch = []
        for job in merge(*classes, key=lambda job: job.listed_order or ()):
            batch, leaf = self._cycle.batch_of(job), self._leaf(job)
            if not batch or excess(
                leaf, self._cycle.charges.least_cost(batch), job.spec.preemptible
            ):
                continue
            yield batch
            taken = set(batch)
            rest += (pod for pods in job.sets.values() for pod in pods.pending if pod not in taken)
        yield from ([pod] for pod in rest)


def _kind_of(job: Job) -> Hashable:
    shapes = frozenset(pod.shape for pod in job.pods.values())
    return job.spec.queue, job.spec.preemptible, shapes
