"""All of our jobs, indexed so that a cycle looks only at those that matter to it."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from headrace.core.amounts import NOTHING, Amounts, plus
from headrace.core.jobs.job import Fill, Job
from headrace.core.jobs.spec import JobSpec


@dataclass(slots=True)
class Demand:
    """Of the jobs that name one queue."""

    allocated: Amounts = NOTHING
    non_preemptible: Amounts = NOTHING
    request: Amounts = NOTHING


class Roster:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.lines: dict[Hashable, list[Job]] = {}
        """Jobs with pods to place, in order. If a line's first has no room, none of it has."""
        self.demand: dict[str, Demand] = {}
        self.preemptible: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        """By queue, those with pods in place."""
        self.holding: dict[str, Job] = {}
        self.stale: dict[str, Job] = {}
        self.backfilling: dict[str, Job] = {}
        self._line_of: dict[str, Hashable] = {}

    def check_out(self, job: Job) -> None:
        """Call before the job or any of its pods changes, and `check_in` after."""
        spec = job.spec
        if (signature := self._line_of.pop(spec.id, None)) is not None:
            line = self.lines[signature]
            del line[bisect_left(line, job.order(), key=Job.order)]
            if not line:
                del self.lines[signature]
        for index in (self.holding, self.stale, self.backfilling, self.preemptible[spec.queue]):
            index.pop(spec.id, None)
        if not self.preemptible[spec.queue]:
            del self.preemptible[spec.queue]
        self._charge(job, -1)

    def open(self, spec: JobSpec, now_ms: int, checked_out: bool) -> Job:
        """Check out the job, made or changed to be as specified."""
        job = self.jobs.get(spec.id)
        if job is None:
            job = self.jobs[spec.id] = Job(spec, now_ms)
        elif not checked_out:
            self.check_out(job)
        if job.spec != spec:
            job.was_whole &= job.spec.stale_since_ms == spec.stale_since_ms
            job.respecify(spec)
        return job

    def check_in(self, job: Job, offset: int, now_ms: int) -> None:
        spec, sets = job.spec, job.all_sets()
        if not job.pods:
            del self.jobs[spec.id]
            return
        job.updated_at = offset
        self._charge(job, +1)
        waits = any(pods.pending or pods.gated for pods in sets)
        if waits:
            signature = self._line_of[spec.id] = _signature(job)
            insort(self.lines.setdefault(signature, []), job, key=Job.order)
        if not (waits and job.fill is Fill.BELOW_MINIMUM and job.is_ready):
            job.waiting_since_ms = None
        elif job.waiting_since_ms is None:
            job.waiting_since_ms = now_ms
        if not job.is_placed:
            job.backfill_for = job.started_ms = None
        elif spec.preemptible:
            self.preemptible[spec.queue][spec.id] = job
        if job.backfill_for:
            self.backfilling[spec.id] = job
        if any(pods.held for pods in sets):
            self.holding[spec.id] = job
        if not spec.lone:
            self._track_staleness(job, now_ms)

    def _track_staleness(self, job: Job, now_ms: int) -> None:
        if job.is_stale:
            self.stale[job.spec.id] = job
            # A mark left by another scheduler holds only until we have seen the job recover.
            marked = None if job.was_whole else job.spec.stale_since_ms
            job.stale_since_ms = min(
                t for t in (job.stale_since_ms, marked, now_ms) if t is not None
            )
        # A bind that keeps failing must not restart the clock with each attempt.
        elif job.stale_since_ms is None or not any(pod.command for pod in job.placed()):
            job.stale_since_ms = None
            job.was_whole |= job.fill is not Fill.BELOW_MINIMUM

    def _charge(self, job: Job, sign: int) -> None:
        demand = self.demand.setdefault(job.spec.queue, Demand())
        demand.allocated = plus(demand.allocated, job.allocated, sign)
        if not job.spec.preemptible:
            demand.non_preemptible = plus(demand.non_preemptible, job.allocated, sign)
        # A job that cannot be placed as it stands must not earn its queue a share.
        asked = job.allocated if job.spec.problem else job.request
        demand.request = plus(demand.request, asked, sign)
        if demand.request == NOTHING:
            del self.demand[job.spec.queue]


def _signature(job: Job) -> Hashable:
    spec = job.spec
    if not spec.lone or spec.problem or spec.unseen_owner or len(job.pods) > 1:
        return spec.id
    (pod,) = job.pods.values()
    return spec.queue, spec.priority, spec.preemptible, spec.preempts, spec.layout, pod.shape
