"""Evicting gangs that stay below their minimum. They do no work, so they go, preemptible or not."""

from headrace.core.actions.cycle import Cycle
from headrace.core.eviction.displaced import Displaced
from headrace.core.jobs.batches import Batch
from headrace.core.jobs.job import Job
from headrace.core.pods import turn
from headrace_schemas.events import NEVER


def evict_stale_gangs(cycle: Cycle) -> None:
    state, grace_ms = cycle.state, cycle.state.policy.stale_gang_grace_ms
    if grace_ms == NEVER or cycle.budget.exhausted or cycle.only:
        return
    for _, job in sorted(state.roster.stale.items()):
        pods = sorted(job.placed(), key=turn)
        # It may have been made whole in this cycle, or be about to be.
        if job.stale_since_ms is None or not job.is_stale or any(pod.command for pod in pods):
            continue
        retries_ms = [pod.reprieve.retry_ms for pod in pods if pod.reprieve]
        due_ms = max([job.stale_since_ms + grace_ms, *retries_ms])
        if state.now_ms < due_ms:
            cycle.wake_at(due_ms)
        elif not any(pod.held or pod.key in cycle.fresh for pod in pods):
            _evict_whole(cycle, job, pods)


def _evict_whole(cycle: Cycle, job: Job, pods: Batch) -> None:
    savepoint, displaced = cycle.trial.savepoint(), Displaced(cycle)
    for pod in pods:
        displaced.lift(pod)
    allowed = not any(map(cycle.disruptions.is_breached, pods))
    if not (allowed and cycle.record("evict_stale", job, evicted=[(pod, None) for pod in pods])):
        cycle.trial.roll_back(savepoint)
