"""Victims that no queue's share and no priority protects from a waiting job."""

from functools import cached_property

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.limits import JOB_EFFORT, POD_EFFORT, PODS_GLANCED_PER_EFFORT
from headrace.core.engine.preemption.rules import Rule, is_daemon
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import plus
from headrace.core.projections.job_spec import JobSpec
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_shares import within_share
from headrace_schemas.decisions import VictimRule


class Unprotected:
    """For one cycle. Ask outside any savepoint first, since it lends other pods a job."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._below: dict[int, dict[Job, VictimRule]] = {}

    def any(self) -> bool:
        return bool(self._foreign or self._stale)

    def open_to(self, rule: Rule) -> dict[Job, VictimRule]:
        """In the order in which they go, each with the rule that lets it be evicted."""
        if rule.action == "consolidate":
            return {}
        found = self._foreign_below(rule.priority).copy()
        self._cycle.effort += POD_EFFORT * len(self._stale) + len(found) // PODS_GLANCED_PER_EFFORT
        found.update((job, "stale_gang") for job in self._stale if self._yields_to(job, rule))
        if rule.takes_backfill:
            found.update((job, "backfill") for job in self._backfill(rule.job) if job not in found)
        found.pop(rule.job, None)
        return found

    def strike_off(self, victim: Job) -> None:
        """So that later searches need not step over it."""
        for jobs in self._below.values():
            jobs.pop(victim, None)

    def _foreign_below(self, priority: int) -> dict[Job, VictimRule]:
        if (priority := min(priority, 0)) not in self._below:
            jobs = (job for job in self._foreign if job.spec.priority < priority and job.is_placed)
            self._below[priority] = dict.fromkeys(jobs, "negative_priority")
        return self._below[priority]

    @cached_property
    def _foreign(self) -> list[Job]:
        """Other schedulers' pods of negative priority, which are there to make way."""
        pods = list(filter(_can_make_way, self._cycle.state.allocations.foreign_victims.values()))
        self._cycle.shared_effort += JOB_EFFORT * len(pods)
        return sorted((lend_job(self._cycle, pod) for pod in pods), key=Job.order, reverse=True)

    @cached_property
    def _stale(self) -> list[Job]:
        """Gangs that have been below their minimum for too long, preemptible or not."""
        cycle = self._cycle
        jobs = filter(
            cycle.is_stale, (*cycle.state.job_index.stale.values(), *cycle.stale_since_ms)
        )
        return sorted(jobs, key=Job.order, reverse=True)

    def _yields_to(self, job: Job, rule: Rule) -> bool:
        if rule.by_pod and any(pod.priority > rule.priority for pod in job.placed()):
            return False
        # This cycle may have made it whole, or be about to.
        fresh = self._cycle.fresh
        return job.is_stale and not any(
            pod.command or pod.nominated or pod.key in fresh for pod in job.placed()
        )

    def _backfill(self, starving: Job) -> list[Job]:
        """Those in room that is kept for it, as far as their queues' guarantees let them go."""
        cycle = self._cycle
        fresh = (cycle.state.job_index.jobs[key] for key in cycle.backfill)
        jobs = {*cycle.state.job_index.backfilling.values(), *fresh}
        theirs = (job for job in jobs if cycle.backfill_of(job) == starving.spec.id)
        left = {queue: queue.allocated for queue in cycle.tree.queues.values()} if jobs else {}
        found = []
        for job in sorted(theirs, key=Job.order, reverse=True):
            leaf = cycle.tree.charged_for(job)
            if not (leaf and job.spec.preemptible):
                continue
            until_ms = (job.running_since_ms or 0) + leaf.longest_min_runtime_ms
            if cycle.state.now_ms < until_ms:
                cycle.wake_at(until_ms)
            elif not within_share(job.allocated, left[leaf], leaf.deserved):
                left[leaf] = plus(left[leaf], job.allocated, -1)
                found.append(job)
        return found


def lend_job(cycle: Cycle, pod: PodState) -> Job:
    """For another scheduler's pod, until the trial is rolled back."""
    spec = JobSpec(
        id=f"{pod.key}/pod",
        namespace=pod.namespace,
        name=pod.name,
        created_ms=pod.created_ms,
        queue="",
        priority=pod.priority,
        preemptible=True,
    )
    job = Job(spec, cycle.state.now_ms)
    cycle.trial.join(pod, job)
    return job


def _can_make_way(pod: PodState) -> bool:
    owner = pod.membership.owner
    # These would be back on the same node at once. A mirror pod's owner is its node.
    returns = is_daemon(pod) or (owner is not None and owner.collection == "Node")
    # A scheduler's name has no slash, so such a pod is in a job of ours in another pool.
    is_ours = "/" in pod.scheduler_name
    return not (returns or is_ours or pod.leaving or pod.shape.is_placeholder)
