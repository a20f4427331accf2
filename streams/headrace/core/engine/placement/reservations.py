"""Which reserved nodes a pod may go to.

Before a Reservation for others starts, its nodes take a pod whose declared time limit ends by then.
As a last resort they take one that can be evicted, which then *yields to* that Reservation.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from headrace.core.engine.disruption_budgets import Disruptions
from headrace.core.ledger.pods import PodState
from headrace.core.message_texts import reservation_title, time_text
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.node_masks import Check, Ints, Mask
from headrace.core.projections.queue_policies import ancestry
from headrace.core.projections.reserved_nodes import FOREVER_MS, Closures, admits, is_exempt
from headrace.core.projections.run_times import limit_end_ms
from headrace.core.state import ClusterState
from headrace_schemas.reservations import Reservation

# A pod that waits for evictions must still end in time when its victims have gone.
EVICTION_MARGIN_MS = 5 * 60_000
# Nobody is evicted for a pod that would itself be evicted sooner than this.
MIN_RUN_FOR_EVICTIONS_MS = 60 * 60_000


def reservation_checks(state: ClusterState, pod: PodState) -> Iterator[Check]:
    if pod.job and not is_exempt(pod):
        # A move must not cost the pod its place a second time.
        until_ms = (
            _end_ms(state, pod, evicts=True) if pod.replaces else _needed_until_ms(state, pod)
        )
        yield Check("Other", "reserved", _closures(state, pod).from_ms >= min(until_ms, FOREVER_MS))


def reservation_reasons(state: ClusterState, pod: PodState) -> Iterator[Check]:
    """One for each Reservation that is the first to close some node."""
    for check in reservation_checks(state, pod):
        first = _closures(state, pod).first
        for at in np.unique(first[~check.passes]).tolist():
            reservation, _ = state.reservations.by_start[at]
            yield Check("Other", _wording(state, pod, reservation), first != at)


def last_resort_ranks(state: ClusterState, pod: PodState) -> Ints | None:
    """0 where it can run to its end, and higher the sooner it would be evicted."""
    if pod.job is None or is_exempt(pod):
        return None
    from_ms = _closures(state, pod).from_ms
    cut_short = from_ms < _end_ms(state, pod)
    return np.where(cut_short, FOREVER_MS - from_ms, 0) if cut_short.any() else None


def outside_own_reservation(state: ClusterState, pod: PodState) -> Ints | None:
    """A queue fills the nodes that nobody else may use before it takes those that others may."""
    if not (pod.job or is_exempt(pod)):
        return None
    own = state.reservations.own_nodes(None if is_exempt(pod) else job_of(pod).spec.queue)
    return None if own is None else (~own).astype(np.int64)


def open_nodes(
    state: ClusterState, pods: Sequence[PodState], evicts: bool = False, after_ms: int = 0
) -> Mask:
    """Those that any of these pods of one job may go to, if only as a last resort."""
    alike = {(pod.limit_ms, is_exempt(pod)): pod for pod in pods}.values()
    until_ms = min(0 if is_exempt(p) else _needed_until_ms(state, p, evicts) for p in alike)
    return _closures(state, pods[0]).from_ms >= min(FOREVER_MS, until_ms + after_ms)


def lasting_nodes(state: ClusterState, pods: Sequence[PodState], evicts: bool = False) -> Mask:
    """Those on which all of these pods of one job could run to their ends."""
    until_ms = max(0 if is_exempt(pod) else _end_ms(state, pod, evicts) for pod in pods)
    return _closures(state, pods[0]).from_ms >= until_ms


def standing(state: ClusterState, pod: PodState) -> Hashable:
    """Equal for the pods of one queue that Reservations treat alike."""
    return pod.limit_ms, is_exempt(pod), why_not_evictable(state, pod)


def next_with_more_nodes(state: ClusterState, jobs: Sequence[Job], position: int) -> int | None:
    """Of an equivalence class, the next job that may go to nodes that this one may not."""

    def until_ms(job: Job) -> int:
        return _needed_until_ms(state, next(iter(job.pods.values())))

    own_ms = until_ms(jobs[position])
    from_ms = state.reservations.closures(jobs[position].spec.queue).from_ms
    last_ms = from_ms.max(where=from_ms < min(own_ms, FOREVER_MS), initial=state.now_ms)
    later = range(position + 1, len(jobs)) if last_ms > state.now_ms else ()
    return next((index for index in later if until_ms(jobs[index]) <= last_ms), None)


def conflicts(state: ClusterState, pod: PodState, now_ms: int) -> Iterator[Reservation]:
    """Those that would find the pod on its node if it started then, the earliest first."""
    for each in state.reservations.on(state.nodes[pod.node or ""].row):
        if pod.limit_ms and each.start_ms >= now_ms + pod.limit_ms:
            return
        is_met = now_ms < each.end_ms and not admits(state.catalog, each, pod)
        if is_met and each.name not in _delayed_by_its_gang(state, pod, now_ms):
            yield each


def _closures(state: ClusterState, pod: PodState) -> Closures:
    """A gang that could not replace a lost pod would be evicted as broken, long before a start."""
    job = job_of(pod)
    is_broken = job.is_placed and not job.can_run
    delayed = _delayed_by_its_gang(state, pod, state.now_ms) if is_broken else frozenset()
    return state.reservations.closures(job.spec.queue, delayed)


def _delayed_by_its_gang(state: ClusterState, pod: PodState, now_ms: int) -> frozenset[str]:
    """The Reservations yet to start in whose way its gang is, unless it could be a last resort."""
    job = pod.job
    if not (job and job.progress and job.progress.started_with and why_not_evictable(state, pod)):
        return frozenset()
    return frozenset(
        each.name
        for other in job.placed()
        if other.stage == "bound"
        for each in state.reservations.on(state.nodes[other.node or ""].row)
        if now_ms < each.start_ms < (limit_end_ms(other, now_ms) or FOREVER_MS)
        and each.name not in (other.yields_to or ())
    )


def _end_ms(state: ClusterState, pod: PodState, evicts: bool = False) -> int:
    """If it started now. A run time that is only expected promises nothing, and does not count."""
    if not pod.limit_ms:
        return FOREVER_MS
    return min(FOREVER_MS, state.now_ms + pod.limit_ms + evicts * EVICTION_MARGIN_MS)


def _needed_until_ms(state: ClusterState, pod: PodState, evicts: bool = False) -> int:
    end_ms = _end_ms(state, pod, evicts)
    if why_not_evictable(state, pod):
        return end_ms
    least_ms = max(1, _min_runtime_ms(state, pod), evicts * MIN_RUN_FOR_EVICTIONS_MS)
    return min(end_ms, state.now_ms + least_ms)


def why_not_evictable(state: ClusterState, pod: PodState) -> str | None:
    # Without queues every job counts as preemptible, which means only by a higher priority.
    is_preemptible = state.catalog.queues or state.grouping_of(pod).is_preemptible_at(pod.priority)
    if not (is_preemptible and job_of(pod).spec.preemptible):
        return "it is not preemptible"
    if not state.policy.evictions:
        return "evictions are turned off"
    if state.catalog.budgets and Disruptions(state, ()).covering(pod):
        return "a PodDisruptionBudget covers it"
    return None


def _min_runtime_ms(state: ClusterState, pod: PodState) -> int:
    """The longest that could protect it, whoever would evict it."""
    names = ancestry(state.catalog.queues, job_of(pod).spec.queue)
    path = list(filter(None, map(state.catalog.queues.get, names)))
    nearest = next((ms for q in path if (ms := q.preempt_min_runtime_ms) is not None), 0)
    return max([nearest, *(queue.reclaim_min_runtime_ms or 0 for queue in path)])


def _wording(state: ClusterState, pod: PodState, reservation: Reservation) -> str:
    title = reservation_title(reservation)
    if reservation.start_ms <= state.now_ms:
        return f"in {title} until {time_text(reservation.end_ms)}"
    limit = "its time limit does not end by then" if pod.limit_ms else "it has no time limit"
    stays = why_not_evictable(state, pod) or "it would be within its minimum runtime"
    return f"in {title} from {time_text(reservation.start_ms)} ({limit}, and {stays})"
