"""The actions that evict: consolidate, reclaim and preempt for waiting jobs, then stale gangs."""

from collections.abc import Hashable

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.gangs import FreeRoom, GangPlacer
from headrace.core.actions.order import ServingOrder, Turn
from headrace.core.actions.starvation import Fence
from headrace.core.eviction.candidates import RunningJobs
from headrace.core.eviction.displaced import Displaced
from headrace.core.eviction.rules import Consolidate, Preempt, Reclaim, Rule
from headrace.core.eviction.search import VictimSearch
from headrace.core.jobs.batches import Batch
from headrace.core.jobs.job import Job
from headrace.core.nodes import View
from headrace.core.placement.search import ANYWHERE, blocker, has_room_anywhere
from headrace.core.pods import turn
from headrace_schemas.events import NEVER


def make_room(cycle: Cycle, fence: Fence | None) -> None:
    if cycle.state.roster.preemptible or cycle.fresh:
        running = RunningJobs(cycle)
        for kind in (Consolidate, Reclaim, Preempt):
            evict_for_waiting_jobs(cycle, kind, running, fence)
    evict_stale_gangs(cycle)


def evict_for_waiting_jobs(
    cycle: Cycle, kind: type[Rule], running: RunningJobs, fence: Fence | None
) -> None:
    """Each job gets one batch. One that is too large holds up nobody behind it."""
    if cycle.budget.exhausted:
        return
    order = ServingOrder(cycle, admits=lambda job: job.spec.preempts)
    failed: dict[Hashable, Job] = {}
    for waiting in order:
        rule = kind(cycle, waiting)
        if not (rule.applies() and _could_ever_fit(cycle, waiting.batch)):
            order.skip_line()
            continue
        likeness = cycle.likeness(waiting.job, waiting.batch)
        worth_trying = likeness not in failed and (
            rule.is_capped or not _only_fenced_out(cycle, fence, waiting)
        )
        if worth_trying and VictimSearch(rule, running, fence).run():
            order.after_evictions()
            continue
        order.skip_line()
        if note := cycle.notes.get(failed.setdefault(likeness, waiting.job).spec.id):
            cycle.notes.setdefault(waiting.job.spec.id, note)


def evict_stale_gangs(cycle: Cycle) -> None:
    """A gang that stays below its minimum does no work, so it goes, preemptible or not."""
    state, grace_ms = cycle.state, cycle.state.policy.stale_gang_grace_ms
    if grace_ms == NEVER or cycle.budget.exhausted:
        return
    for _, job in sorted(state.roster.stale.items()):
        pods = sorted(job.placed(), key=turn)
        # It may have been made whole in this cycle, or be about to be.
        if job.stale_since_ms is None or not job.is_stale or any(pod.command for pod in pods):
            continue
        due_ms = max(
            job.stale_since_ms + grace_ms, *(p.reprieve.retry_ms if p.reprieve else 0 for p in pods)
        )
        if state.now_ms < due_ms:
            cycle.wake_at(due_ms)
        elif not any(pod.held or pod.key in cycle.fresh for pod in pods):
            _evict_whole(cycle, job, pods)


def _evict_whole(cycle: Cycle, job: Job, pods: Batch) -> None:
    savepoint, displaced = cycle.trial.savepoint(), Displaced(cycle)
    for pod in pods:
        displaced.lift(pod)
    if any(map(cycle.disruptions.is_breached, pods)) or not cycle.record(
        "evict_stale", job, evicted=[(pod, None) for pod in pods]
    ):
        cycle.trial.roll_back(savepoint)


def _only_fenced_out(cycle: Cycle, fence: Fence | None, waiting: Turn) -> bool:
    """Nobody is evicted for work that is itself preemptible while idle room would hold it."""
    job, batch, _ = waiting
    if fence is None or fence.outside(job) is ANYWHERE or not job.spec.preemptible:
        return False
    savepoint = cycle.trial.savepoint()
    fits = GangPlacer(cycle, job, FreeRoom(cycle)).place(batch, ANYWHERE)
    cycle.trial.roll_back(savepoint)
    return fits


def _could_ever_fit(cycle: Cycle, batch: Batch) -> bool:
    state = cycle.state
    examples = {pod.shape: pod for pod in batch}
    return all(
        has_room_anywhere(state, shape, View.EMPTY) and not blocker(state, pod)
        for shape, pod in examples.items()
    )
