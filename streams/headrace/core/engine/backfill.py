"""Keeping nodes for the first large job that has to wait, and letting in what ends in time.

They are kept for one job at a time, since two would split what each is gathering. Nobody is
evicted for having been let in, unless it overruns its `headrace.io/time-limit`.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle, cost
from headrace.core.engine.demand import most_for_one_job
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.engine.placement.reservations import open_nodes
from headrace.core.engine.placement.search import ANYWHERE, Area, blocker, fits_any_node
from headrace.core.engine.soonest_nodes import Opening, soonest_nodes
from headrace.core.ledger.nodes import EMPTY
from headrace.core.ledger.resources import Resources, plus, within
from headrace.core.projections.job_index import HOUR_MS, MAX_PASSED_MS
from headrace.core.projections.jobs import BELOW_MINIMUM, Job
from headrace.core.projections.queue_info import QueueShares, excess, is_guaranteed, within_share
from headrace.core.projections.run_times import limit_end_ms
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import NEVER

# Of the jobs that could have nodes kept, how many may get none before the cycle gives up.
MAX_CANDIDATES = 16
# Without queues kube-scheduler's rules hold, by which no single pod keeps others off a node.
SINGLE_POD_PATIENCE_MS = HOUR_MS
# Wrong guesses could delay a job for ever, so after this wait only time limits count.
MAX_GUESSING_MS = 2 * MAX_PASSED_MS


class KeptNodes(NamedTuple):
    job: Job
    opening: Opening
    is_planned: bool
    """It cannot start yet, and time limits say when it can."""
    for_own_queue: Area
    """It is empty if the queue's limit or quota is in the way, wherever its other jobs run."""
    for_other_queues: Area
    """It is anywhere while the job's own queue is using the share that it needs."""


class Backfill:
    """Nodes are chosen only when some job that comes later asks where it may go."""

    def __init__(self, cycle: Cycle, has_limits: bool) -> None:
        self._cycle, self._has_limits, self._refused = cycle, has_limits, 0
        self._candidates = self._large_jobs()
        self._take_next()

    def _take_next(self) -> None:
        self.kept: KeptNodes | None = None
        self._next, self._may_be_planned = next(self._candidates, None), self._has_limits

    @property
    def kept_for(self) -> Job | None:
        return self.kept.job if self.kept else None

    def area_for(self, job: Job) -> Area:
        while not self.kept and (first := self._next) and _yields(job, first, self._may_be_planned):
            kept = self._keep_for(first)
            if not ((kept and kept.is_planned) or _yields(job, first, is_planned=False)):
                # Its nodes are chosen once the jobs before it have had theirs.
                self._may_be_planned = False
            elif kept:
                self.kept = kept
            else:
                self._take_next()
        kept, spec = self.kept, job.spec
        if kept is None or kept.job.fill is not BELOW_MINIMUM:
            return ANYWHERE
        if not _yields(job, kept.job, kept.is_planned):
            return ANYWHERE
        if self._ends_in_time(job):
            return ANYWHERE
        return kept.for_own_queue if spec.queue == kept.job.spec.queue else kept.for_other_queues

    def _ends_in_time(self, job: Job) -> bool:
        """A guess will do only where passing is a matter of the queue's own order."""
        if self.kept is None or job.expected_ms is None:
            return False
        first, ours = self.kept.job, job.spec
        time_left_ms = self.kept.opening.start_ms - self._cycle.state.now_ms
        is_peer = (ours.queue, ours.priority) == (first.spec.queue, first.spec.priority)
        is_promised = ours.fifo or first.spec.next_job or self._has_waited(first, MAX_GUESSING_MS)
        if is_peer and not is_promised:
            return job.expected_ms <= time_left_ms
        return job.limit_ms is not None and max(job.limit_ms, job.expected_ms) <= time_left_ms

    def note_placed(self, job: Job) -> None:
        if job is self._next:
            self._take_next()

    def _large_jobs(self) -> Iterator[Job]:
        """Those that nodes may be kept for, in order. A class's next comes once one has started."""
        only = self._cycle.only
        heads = [
            (job.order(), 0, job_class)
            for job_class in self._cycle.state.job_index.job_classes.values()
            if (job := job_class[0]).waiting_since_ms is not None
            and (only is None or job.spec.next_job)
            and self._may_keep(job)
        ]
        heapify(heads)
        while heads and self._refused < MAX_CANDIDATES:
            _, position, job_class = heappop(heads)
            if (job := job_class[position]).fill is BELOW_MINIMUM:
                yield job
            rest = job_class[position + 1 : position + 2]
            if rest and job.is_placed and self._may_keep(rest[0]):
                heappush(heads, (rest[0].order(), position + 1, job_class))

    def _may_keep(self, job: Job) -> bool:
        state = self._cycle.state
        if job.spec.next_job or state.policy.starvation_ms == NEVER:
            return bool(job.spec.next_job)
        if self._is_large(job.request, len(job.pods)):
            return self._has_limits or self._due_ms(job) <= state.now_ms
        return self._has_waited(job, MAX_PASSED_MS)

    def _is_large(self, wanted: Resources, pods: int) -> bool:
        # One whole card is large only beside shares, which can keep every card partly taken.
        shared = bool(self._cycle.state.allocations.sharing)
        return pods > 1 or wanted.gpu > WHOLE_CARD_MILLI - shared

    def _has_waited(self, job: Job, wait_ms: int) -> bool:
        since_ms = job.waiting_since_ms
        return since_ms is not None and since_ms + wait_ms <= self._cycle.state.now_ms

    def _due_ms(self, job: Job) -> int:
        """From when nodes are kept for it even if no limits say when they will be free."""
        state, patience_ms = self._cycle.state, self._cycle.state.policy.starvation_ms
        if job.spec.next_job:
            return state.now_ms
        if len(job.pods) == 1 and not state.catalog.queues:
            patience_ms = max(patience_ms, SINGLE_POD_PATIENCE_MS)
        return (job.waiting_since_ms or 0) + patience_ms

    def _keep_for(self, job: Job) -> KeptNodes | None:
        cycle, state = self._cycle, self._cycle.state
        batch, leaf = cycle.batch_of(job), cycle.tree.leaf(job.spec.queue)
        if not (batch and leaf and job.fill is BELOW_MINIMUM) or cycle.is_stale(job):
            return None
        wanted = cycle.charges.least_cost(batch)
        if not (self._is_owed_nodes(job, batch, wanted, leaf) and _could_run(cycle, job, batch)):
            return None
        opening = self._opening(job, batch, leaf)
        is_planned = opening is not None and opening.is_declared and opening.start_ms > state.now_ms
        if opening is None or not (is_planned or self._due_ms(job) <= state.now_ms):
            self._refused += 1
            return None
        if is_planned:
            # If a pod overruns its limit, other nodes may be free sooner, and these open again.
            cycle.wake_at(opening.start_ms + 1)
        elsewhere = own = Area(~opening.nodes)
        is_capped = excess(leaf, wanted, job.spec.preemptible) is not None
        lacks_headroom = is_capped or cycle.charges.refusal_by_model(batch, leaf, wanted)
        if lacks_headroom:
            own = Area(np.zeros_like(opening.nodes))
        if is_capped:
            start_ms = max(opening.start_ms, _within_limits_ms(cycle, job, wanted, leaf))
            opening = opening._replace(start_ms=start_ms)
        is_fair = within_share(wanted, plus(leaf.allocated, wanted), leaf.fair_share)
        self._wake_for_those_before(job)
        # Idle nodes do nothing for a job that is waiting for its own queue's jobs to end.
        holds_others = is_fair or (job.spec.next_job and not lacks_headroom)
        return KeptNodes(job, opening, is_planned, own, elsewhere if holds_others else ANYWHERE)

    def _opening(self, job: Job, batch: Batch, leaf: QueueShares) -> Opening | None:
        cycle, state = self._cycle, self._cycle.state
        allowed = np.ones(len(state.allocations.rows), np.bool_)
        if state.catalog.reservations:
            allowed &= open_nodes(state, batch)
        if models := cycle.charges.models:
            allowed &= models.nodes_within_bounds(batch, leaf)
        guesses = not self._has_waited(job, MAX_GUESSING_MS)
        opening = soonest_nodes(cycle, job, batch, allowed, guesses=guesses)
        if opening and state.catalog.reservations:
            # A Reservation may have closed them by the time they are free.
            allowed &= open_nodes(state, batch, after_ms=opening.start_ms - state.now_ms)
            if (opening.nodes & ~allowed).any():
                return soonest_nodes(cycle, job, batch, allowed, guesses=guesses) or opening
        return opening

    def _is_owed_nodes(self, job: Job, batch: Batch, wanted: Resources, leaf: QueueShares) -> bool:
        if job.spec.next_job:
            return within(wanted, most_for_one_job(leaf, job.spec.preemptible))
        may_starve = self._is_large(cost(batch), len(batch)) or self._has_waited(job, MAX_PASSED_MS)
        return may_starve and _is_entitled(job, wanted, leaf)

    def _wake_for_those_before(self, job: Job) -> None:
        """One of them takes the nodes over in time, which may let others in."""
        cycle, order = self._cycle, job.order()
        for other in (job_class[0] for job_class in cycle.job_classes.values()):
            is_before = other.waiting_since_ms is not None and other.order() < order
            if is_before and self._is_large(other.request, len(other.pods)):
                cycle.is_due(self._due_ms(other))


def _yields(job: Job, first: Job, is_planned: bool) -> bool:
    """Whether it has to leave the first job its nodes."""
    if job.spec.next_job or first.spec.next_job:
        # The cluster's own pods, which need no GPUs, are still let in.
        is_exempt = job.spec.priority > first.spec.priority and not job.request.gpu
        return job.order() > first.order() and not is_exempt
    ours, theirs = job.spec, first.spec
    # One that is being moved had its place elsewhere, whatever its age.
    if ours.queue != theirs.queue or ours.priority != theirs.priority or job.evicting_count:
        return ours.priority <= theirs.priority
    # A newer job that is served first may not spoil a plan, nor pass with nothing known of it.
    is_newer = ours.created_ms > theirs.created_ms and (is_planned or job.expected_ms is None)
    return is_newer or job.order() > first.order()


def _is_entitled(job: Job, wanted: Resources, leaf: QueueShares) -> bool:
    """Whether it could start within its share if its queue ran nothing else."""
    return within_share(wanted, wanted, leaf.fair_share) and all(
        within(wanted, queue.limit)
        and all(limit.part_of(wanted) <= limit.amount for limit in queue.limits)
        and (job.spec.preemptible or is_guaranteed(queue, wanted, wanted))
        for queue in leaf.path
    )


def _could_run(cycle: Cycle, job: Job, batch: Batch) -> bool:
    state = cycle.state
    if any(blocker(state, pod) or not fits_any_node(state, pod.shape, EMPTY) for pod in batch):
        return False
    return set(batch).isdisjoint(EmptyCluster(state).infeasible_pods(job))


def _within_limits_ms(cycle: Cycle, job: Job, wanted: Resources, leaf: QueueShares) -> int:
    """When time limits will have brought its queue low enough for it. Now, if they never will."""
    now_ms, preemptible, extra = cycle.state.now_ms, job.spec.preemptible, wanted
    ends = (
        (limit_end_ms(pod, now_ms) or now_ms, pod.key, pod.charge)
        for other in cycle.state.job_index.limited.values()
        if other.spec.queue == leaf.name and (preemptible or not other.spec.preemptible)
        for pod in other.placed()
    )
    for end_ms, _, charge in sorted(ends):
        if not excess(leaf, wanted, preemptible, extra := plus(extra, charge, -1)):
            return end_ms
    return now_ms
