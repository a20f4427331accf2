"""All of our jobs, indexed so that a cycle looks only at those that matter to it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from headrace.core.amounts import NOTHING, Amounts
from headrace.core.jobs.job import BELOW_MINIMUM, Job
from headrace.core.jobs.lines import Fronts, Line, line_up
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
        self.lines = {}
        self.demand: dict[str, Demand] = {}
        self.preemptible: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        """By queue, those with pods in place."""
        self.holding: dict[str, Job] = {}
        self.stale: dict[str, Job] = {}
        self.backfilling: dict[str, Job] = {}

    @property
    def lines(self) -> dict[Hashable, Line]:
        """Jobs with pods to place, in order. If a line's first has no room, none of it has."""
        return self._lines

    @lines.setter
    def lines(self, lines: dict[Hashable, Line]) -> None:
        self._lines, self.fronts = lines, Fronts(lines.values())

    def open(self, spec: JobSpec, now_ms: int) -> Job:
        """The job, made or changed to be as specified. Call `update` once it has its pods."""
        job = self.jobs.get(spec.id)
        if job is None:
            job = self.jobs[spec.id] = Job(spec, now_ms)
        elif job.spec != spec:
            self._charge(job, NOTHING, NOTHING)
            self._unlist_preemptible(job)
            job.was_whole &= job.spec.stale_since_ms == spec.stale_since_ms
            job.respecify(spec)
        return job

    def update(self, job: Job, offset: int, now_ms: int) -> None:
        """Call after the job or any of its pods has changed."""
        spec, job.updated_at = job.spec, offset
        if job.progress:
            job.track_start(job.progress)
        # A job that cannot be placed as it stands must not earn its queue a share.
        blocked = spec.problem if spec.lone else job.is_blocked
        self._charge(job, job.allocated, job.allocated if blocked else job.request)
        if job.listed_line is not None or job.unplaced_count:
            self._line_up(job, now_ms)
        if not job.placed_count:
            job.backfill_for = job.started_ms = None
            self._unlist_preemptible(job)
        elif spec.preemptible:
            self.preemptible[spec.queue][spec.id] = job
        if job.backfill_for or self.backfilling:
            _index(self.backfilling, job, bool(job.backfill_for))
        if job.held_count or self.holding:
            _index(self.holding, job, job.held_count > 0)
        if not job.pods:
            del self.jobs[spec.id]
            self.stale.pop(spec.id, None)
        elif not spec.lone:
            self._track_staleness(job, now_ms)

    def _line_up(self, job: Job, now_ms: int) -> None:
        line_up(self._lines, self.fronts, job)
        if not (job.listed_order and job.listed_order[1] is BELOW_MINIMUM and job.is_ready):
            job.waiting_since_ms = None
        elif job.waiting_since_ms is None:
            job.waiting_since_ms = now_ms

    def _unlist_preemptible(self, job: Job) -> None:
        jobs = self.preemptible.get(job.spec.queue)
        if jobs and jobs.pop(job.spec.id, None) and not jobs:
            del self.preemptible[job.spec.queue]

    def _track_staleness(self, job: Job, now_ms: int) -> None:
        _index(self.stale, job, is_stale := job.is_stale)
        if is_stale:
            # A mark left by another scheduler holds only until we have seen the job recover.
            marked = None if job.was_whole else job.spec.stale_since_ms
            job.stale_since_ms = min(
                t for t in (job.stale_since_ms, marked, now_ms) if t is not None
            )
        # A bind that keeps failing must not restart the clock with each attempt.
        elif job.stale_since_ms is None or not any(pod.command for pod in job.placed()):
            job.stale_since_ms = None
            job.was_whole = job.was_whole or job.fill is not BELOW_MINIMUM

    def _charge(self, job: Job, allocated: Amounts, request: Amounts) -> None:
        """Make its queue's demand count this much for it, in the place of what it last did."""
        (old_allocated, old_request), spec = job.listed_demand, job.spec
        if allocated == old_allocated and request == old_request:
            return
        job.listed_demand = allocated, request
        demand = self.demand.get(spec.queue) or self.demand.setdefault(spec.queue, Demand())
        if allocated != old_allocated:
            demand.allocated = _swap(demand.allocated, old_allocated, allocated)
            if not spec.preemptible:
                demand.non_preemptible = _swap(demand.non_preemptible, old_allocated, allocated)
        if request != old_request:
            demand.request = _swap(demand.request, old_request, request)
            if demand.request == NOTHING:
                del self.demand[spec.queue]


def _swap(whole: Amounts, old: Amounts, new: Amounts) -> Amounts:
    return whole[0] - old[0] + new[0], whole[1] - old[1] + new[1], whole[2] - old[2] + new[2]


def _index(jobs: dict[str, Job], job: Job, belongs: bool) -> None:
    if belongs:
        jobs[job.spec.id] = job
    else:
        jobs.pop(job.spec.id, None)
