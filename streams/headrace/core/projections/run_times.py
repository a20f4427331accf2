"""How long jobs run: the limits that they declare, and what is learned from those that ended.

A job is expected to run as long as recent jobs of its kind did. If it has a time limit, it is
expected to use as much of it as they used of theirs.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace.core.ledger.pods import PodState
from headrace.core.projections.jobs import Job

MAX_KINDS = 2048
MAX_SAMPLES = 32
# With fewer, a wider kind of job is asked.
MIN_SAMPLES = 3
MAX_OVERRUNS = 1024
# Learning ranks all waiting jobs anew, so it waits for one job to end for each so many of those.
WAITING_PER_END = 32

# A sample of a job with a limit is the part of it that was used, in billionths.
_WHOLE_LIMIT = 10**9
# Small changes to a mean would only shuffle the waiting jobs.
_MEAN_BITS = 4
_SERVICE_OWNERS = frozenset(
    ("Node", "ReplicationController", "DaemonSet.apps", "ReplicaSet.apps", "StatefulSet.apps")
)
# A UID, a suffix that Kubernetes has generated, or a number.
_SERIAL = re.compile(r"-[0-9a-f-]{36}|-[bcdfghj-np-tv-xz24-9]{5,10}\b|-?[0-9]+")


def started_ms(pod: PodState) -> int | None:
    """Its `status.startTime`, or else when its job was bound."""
    if pod.node is None or pod.nominated:
        return None
    return pod.started_ms or (pod.job.running_since_ms if pod.job else None)


def limit_end_ms(pod: PodState, now_ms: int) -> int | None:
    """When its limit runs out, which may be past. With no known start, it counts from now."""
    start_ms = started_ms(pod)
    return pod.limit_ms and pod.limit_ms + (now_ms if start_ms is None else start_ms)


def is_service(pod: PodState) -> bool:
    """Its controller keeps it running, so other jobs say nothing of when it will end."""
    return (owner := pod.membership.owner) is not None and owner.collection in _SERVICE_OWNERS


class Estimate(NamedTuple):
    """How much longer a job will run."""

    outcomes_ms: tuple[int, ...]
    """In ascending order, and each as likely as the next."""
    basis: Literal["limit", "history"]

    def quantile_ms(self, percent: int) -> int:
        count = len(self.outcomes_ms)
        return self.outcomes_ms[min(count * percent // 100, count - 1)]


@dataclass(frozen=True, slots=True)
class Samples:
    """Of one kind of job."""

    recent: tuple[int, ...]
    """The newest last."""
    ascending: tuple[int, ...]
    mean: int

    @classmethod
    def of(cls, recent: tuple[int, ...]) -> "Samples":
        mean = sum(recent) // len(recent)
        spare_bits = max(0, mean.bit_length() - _MEAN_BITS)
        return cls(recent, tuple(sorted(recent)), mean >> spare_bits << spare_bits)


class RunTimes:
    def __init__(self) -> None:
        self.by_kind: dict[str, Samples] = {}
        """The one that has gone longest without a sample comes first."""
        self.ended: list[tuple[tuple[str, int], ...]] = []
        """The samples of each job that has ended, until they are learned."""
        self.ends_to_learn = 1
        self.overruns: dict[str, int] = {}
        """By lineage, the annotated limit that a job was evicted for overrunning."""

    def remaining(self, job: Job, now_ms: int) -> Estimate | None:
        """All of its run time, if it has not started. None if there is no basis."""
        since_ms, limit_ms = job.running_since_ms, job.limit_ms
        ran_ms = 0 if since_ms is None else max(0, now_ms - since_ms)
        scale, most_ms, kinds = limit_ms or _WHOLE_LIMIT, _enforced_ms(job), self._known(job)
        for samples in kinds:
            # Only the jobs that ran at least as long say anything of this one.
            shorter = bisect_right(samples.ascending, ran_ms * _WHOLE_LIMIT // scale)
            if len(longer := samples.ascending[shorter if ran_ms else 0 :]) >= MIN_SAMPLES:
                totals_ms = [each * scale // _WHOLE_LIMIT for each in longer]
                left_ms = [max(0, min(ms, most_ms or ms) - ran_ms) for ms in totals_ms]
                return Estimate(tuple(left_ms), "history")
        if limit_ms and limit_ms >= ran_ms:
            return Estimate((limit_ms - ran_ms,), "limit")
        if most_ms or not kinds:
            return None
        # Run times are heavy-tailed: half of those that get this far run as long again.
        return Estimate(tuple(ran_ms * n // (10 - n) for n in range(1, 10)), "history")

    def mean_and_median_ms(self, job: Job) -> tuple[int, int] | None:
        """Of a whole run. None if there is no basis."""
        limit_ms = job.limit_ms
        for samples in self._known(job)[:1]:
            scale, ascending = limit_ms or _WHOLE_LIMIT, samples.ascending
            mean_ms = samples.mean * scale // _WHOLE_LIMIT
            median_ms = ascending[len(ascending) // 2] * scale // _WHOLE_LIMIT
            most_ms = _enforced_ms(job) or max(mean_ms, median_ms)
            return min(mean_ms, most_ms), min(median_ms, most_ms)
        return (limit_ms, limit_ms) if limit_ms else None

    def note_end(self, job: Job, ran_ms: int) -> None:
        own, shared = _kinds(job, "")
        samples = [(kind, ran_ms) for kind in (*own, *shared)]
        if limit_ms := job.limit_ms:
            own, shared = _kinds(job, "limit")
            used = ran_ms * _WHOLE_LIMIT // limit_ms
            # Limits that are far too short count only against those who declare them.
            samples += [(kind, used) for kind in own]
            samples += [(kind, min(used, _WHOLE_LIMIT)) for kind in shared]
        self.ended.append(tuple(samples))

    def note_overrun(self, lineage: str, limit_ms: int) -> None:
        self.overruns[lineage] = limit_ms
        if len(self.overruns) > MAX_OVERRUNS:
            del self.overruns[next(iter(self.overruns))]

    def learn(self, waiting: int) -> None:
        """Estimates change only here, so that the order of waiting jobs can follow them."""
        by_kind, new = self.by_kind, dict[str, list[int]]()
        for samples in self.ended:
            for kind, sample in samples:
                new.setdefault(kind, []).append(sample)
        for kind, more in new.items():
            old = by_kind.pop(kind, None)
            by_kind[kind] = Samples.of((*(old.recent if old else ()), *more)[-MAX_SAMPLES:])
        while len(by_kind) > MAX_KINDS:
            del by_kind[next(iter(by_kind))]
        if self.ended:
            self.ended, self.ends_to_learn = [], 1 + waiting // WAITING_PER_END

    def _known(self, job: Job) -> list[Samples]:
        """Of its kinds that have enough, the narrowest first."""
        own, shared = _kinds(job, "limit" if job.limit_ms else "") if self.by_kind else ((), ())
        found = map(self.by_kind.get, (*own, *shared))
        return [each for each in found if each and len(each.recent) >= MIN_SAMPLES]


def _enforced_ms(job: Job) -> int | None:
    """Its limit, if it will be stopped there."""
    pod = next(iter(job.pods.values()))
    return None if pod.limit_ms == pod.annotated_limit_ms else job.limit_ms


def _kinds(job: Job, measure: str) -> tuple[list[str], list[str]]:
    """Those within its namespace, and the rest, each from the narrowest to the widest."""
    spec, pod = job.spec, next(iter(job.pods.values()))
    owner = pod.membership.owner if spec.lone else None
    name = _SERIAL.sub("", owner.name if owner else spec.name)
    if spec.lone:
        size = str(pod.shape.min_resources.gpu)
    else:
        size = f"{sum(part.minimum for part in spec.layout.leaves())} pods"
    namespace = f"{measure}/{spec.namespace}"
    own = [f"{namespace}/owner/{owner.uid}"] if owner else []
    own.append(f"{namespace}/name/{name}/{size}")
    if is_service(pod):
        return own, []
    shared = [f"{measure}//queue/{spec.queue}/{size}", measure]
    return [*own, f"{namespace}/size/{size}", namespace], shared
