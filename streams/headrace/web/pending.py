"""The jobs that have pods without a place, and why."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, plus
from headrace.core.projections.jobs import Job
from headrace.core.rows import share
from headrace.core.state import ClusterState
from headrace.web.queries import PendingQuery
from headrace_schemas.decisions import Reason

MAX_PODS_NAMED = 8


class _Waiter(NamedTuple):
    job: Job
    pods: list[PodState]
    since_ms: int
    reason: Reason | None
    message: str | None

    def texts(self) -> Iterator[str | None]:
        yield from (self.job.spec.title, self.job.spec.queue, self.reason, self.message)
        yield from (pod.key for pod in self.pods)


def pending_jobs(state: ClusterState, query: PendingQuery) -> dict[str, object]:
    """Those that have waited longest come first."""
    jobs = (
        job for job in state.job_index.jobs.values() if job.unplaced_count or job.nominated_count
    )
    found = [each for each in filter(None, map(_waiter, jobs)) if query.finds(each.texts())]
    reasons = Counter(each.reason for each in found if each.reason)
    found = [each for each in found if query.reason in (None, each.reason)]
    found.sort(key=lambda each: (each.since_ms, each.job.spec.id))
    page = found[query.skip : query.skip + query.limit]
    return {"total": len(found), "reasons": reasons, "jobs": list(map(_row, page))}


def _waiter(job: Job) -> _Waiter | None:
    real = (pod for pod in job.pods.values() if not pod.replaces)
    pods = sorted((pod for pod in real if pod.stage in ("pending", "waiting")), key=pod_order)
    if not pods:
        return None
    since_ms = min(pod.created_ms or job.seen_ms for pod in pods)
    told = next((pod.report.command for pod in pods if pod.report), None)
    reason, message = (told.reason, told.message) if told else (None, None)
    return _Waiter(job, pods, since_ms, reason, message)


def _row(waiter: _Waiter) -> dict[str, object]:
    spec, wanted = waiter.job.spec, NOTHING
    for pod in waiter.pods:
        wanted = plus(wanted, pod.amounts)
    return {
        "name": spec.title,
        "lone": spec.lone,
        "queue": spec.queue,
        "priority": spec.priority,
        "since_ms": waiter.since_ms,
        "wanted": share(wanted),
        "reason": waiter.reason,
        "message": waiter.message,
        "pod_count": len(waiter.pods),
        "pods": [pod.key for pod in waiter.pods[:MAX_PODS_NAMED]],
    }
