"""How long jobs run: the limits that they declare, and what is expected of them."""

from typing import Literal, NamedTuple

from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job


def limit_ms(job: Job) -> int | None:
    """The longest of its pods' limits. It has none if one of them has none."""
    longest = 0
    for pod in (job.live or job.pods).values():
        if pod.limit_ms is None:
            return None
        longest = max(longest, pod.limit_ms)
    return longest or None


def started_ms(pod: PodState) -> int | None:
    """Its `status.startTime`, or else when its job was bound."""
    if pod.node is None or pod.nominated:
        return None
    return pod.started_ms or (pod.job.running_since_ms if pod.job else None)


def limit_end_ms(pod: PodState, now_ms: int) -> int | None:
    """When its limit runs out, which may be past. With no known start, it counts from now."""
    start_ms = started_ms(pod)
    return pod.limit_ms and pod.limit_ms + (now_ms if start_ms is None else start_ms)


class Estimate(NamedTuple):
    """How much longer a job will run."""

    outcomes_ms: tuple[int, ...]
    """In ascending order, and each as likely as the next."""
    basis: Literal["limit", "history"]

    def quantile_ms(self, percent: int) -> int:
        count = len(self.outcomes_ms)
        return self.outcomes_ms[min(count * percent // 100, count - 1)]


class RunTimes:
    def remaining(self, job: Job, now_ms: int) -> Estimate | None:
        """All of its run time, if it has not started. None if there is no basis."""
        since_ms = job.running_since_ms
        elapsed_ms = 0 if since_ms is None else max(0, now_ms - since_ms)
        limit = limit_ms(job)
        return Estimate((limit - elapsed_ms,), "limit") if limit and limit >= elapsed_ms else None
