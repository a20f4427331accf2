"""All of our jobs, indexed so that a cycle looks only at those that matter to it.

Pending jobs that ask for the same form an equivalence class, and are checked once: if the first
does not fit, the rest are skipped.

Waiting is least if short jobs go first. So a job is set back in its queue by the GPU-time that it
is expected to take. Jobs that come later than that cannot pass it, and in the end none can.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from operator import add, attrgetter, sub

from headrace.core.ledger.resources import NOTHING, Resources, Shape, plus, resources_of, tally
from headrace.core.projections.jobs import BELOW_MINIMUM, ONE_POD, Job, JobOrder, JobSpec
from headrace.core.projections.run_times import RunTimes
from headrace_schemas.devices import WHOLE_CARD_MILLI

EquivalenceClass = list[Job]

HOUR_MS = 3_600_000
# In hours for each GPU-hour.
SETBACK = 2
# A job of which nothing is known counts as one GPU-hour, so such jobs keep their order.
UNKNOWN_SETBACK_MS = SETBACK * HOUR_MS
# A gang also has to wait for all of its nodes at once, so its size counts for no more than this.
MAX_GANG_MILLI = 4 * WHOLE_CARD_MILLI
# At this age a job loses its setback.
MAX_PASSED_MS = 5 * 24 * HOUR_MS

_LISTED_ORDER = attrgetter("listed_order")
_EARLIEST = attrgetter("earliest")


@dataclass(slots=True, eq=False)
class ClassHead:
    """What a cycle must know of a class to order it, or to pass it over, without a look at it.

    It is made anew whenever the class's first job changes.
    """

    earliest: JobOrder
    """None of its jobs is served before this."""
    queue: str
    job_class: EquivalenceClass
    shape: Shape | None
    """If set, the class need not be tried unless a pod of this shape fits."""

    @classmethod
    def of(cls, job_class: EquivalenceClass) -> "ClassHead":
        job, shape = job_class[0], None
        if job.spec.lone and len(job.pods) == 1 and not job.spec.unseen_owner:
            (pod,) = job.pods.values()
            shape = None if pod.backoff else pod.shape
        return cls(job.order(BELOW_MINIMUM), job.spec.queue, job_class, shape)


class ClassHeads:
    def __init__(self, job_classes: Iterable[EquivalenceClass] = ()) -> None:
        self.by_queue: dict[str, list[ClassHead]] = {}
        """In order."""
        self.shapes: dict[Shape | None, int] = {}
        """How many have each."""
        self.by_first: dict[Job, ClassHead] = {}
        for job_class in job_classes:
            self.add(job_class)

    def add(self, job_class: EquivalenceClass) -> None:
        class_head = self.by_first[job_class[0]] = ClassHead.of(job_class)
        insort(self.by_queue.setdefault(class_head.queue, []), class_head, key=_EARLIEST)
        tally(self.shapes, class_head.shape, +1)

    def remove(self, first: Job) -> None:
        class_head = self.by_first.pop(first)
        class_heads = self.by_queue[class_head.queue]
        del class_heads[bisect_left(class_heads, class_head.earliest, key=_EARLIEST)]
        if not class_heads:
            del self.by_queue[class_head.queue]
        tally(self.shapes, class_head.shape, -1)


def reclassify(
    job_classes: dict[Hashable, EquivalenceClass], class_heads: ClassHeads, job: Job
) -> None:
    """Move the job to where it now belongs, which may be in no class."""
    if job.listed_order is not None:
        job_class = job_classes[job.listed_class]
        if job_class[0] is job:
            class_heads.remove(job)
            del job_class[0]
            if job_class:
                class_heads.add(job_class)
            else:
                del job_classes[job.listed_class]
        else:
            del job_class[bisect_left(job_class, job.listed_order, key=_LISTED_ORDER)]
        job.listed_class = job.listed_order = None
    if job.unplaced_count:
        job.listed_class, job.listed_order = _signature(job), job.order()
        job_class = job_classes.setdefault(job.listed_class, [])
        insort(job_class, job, key=_LISTED_ORDER)
        if job_class[0] is job:
            if len(job_class) > 1:
                class_heads.remove(job_class[1])
            class_heads.add(job_class)


def _signature(job: Job) -> Hashable:
    spec = job.spec
    if not spec.lone or spec.problem or spec.unseen_owner or spec.next_job or len(job.pods) > 1:
        return spec.id
    (pod,) = job.pods.values()
    layout = None if spec.layout is ONE_POD or spec.layout == ONE_POD else spec.layout
    evicts = spec.preempts, spec.preemption_delay_ms
    return spec.queue, spec.priority, spec.preemptible, evicts, layout, pod.shape


@dataclass(slots=True)
class Demand:
    """Of the jobs that name one queue."""

    allocated: Resources = NOTHING
    non_preemptible: Resources = NOTHING
    request: Resources = NOTHING


class JobIndex:
    def __init__(self, run_times: RunTimes) -> None:
        self._run_times = run_times
        self.hour_ms = 0
        """The start of the hour in which the waiting jobs were last ranked."""
        self.jobs: dict[str, Job] = {}
        self.job_classes = {}
        self.demand: dict[str, Demand] = {}
        self.preemptible: defaultdict[str, dict[str, Job]] = defaultdict(dict)
        """By queue, those with pods in place."""
        self.nominated: dict[str, Job] = {}
        self.stale: dict[str, Job] = {}
        self.shrinking: dict[str, Job] = {}
        """Gangs that have pods in place, and others that are leaving."""
        self.limited: dict[str, Job] = {}
        """Those with pods in place, and with time limits."""

    @property
    def job_classes(self) -> dict[Hashable, EquivalenceClass]:
        """Jobs with pods to place, in order. If a class's first does not fit, none of it does."""
        return self._job_classes

    @job_classes.setter
    def job_classes(self, job_classes: dict[Hashable, EquivalenceClass]) -> None:
        self._job_classes, self.class_heads = job_classes, ClassHeads(job_classes.values())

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
        if job.listed_class is not None or job.unplaced_count:
            self._reclassify(job, now_ms)
        if not job.placed_count:
            job.backfill_for = job.started_ms = None
            self._unlist_preemptible(job)
        elif spec.preemptible:
            self.preemptible[spec.queue][spec.id] = job
        if job.limited_count or self.limited:
            _index(self.limited, job, job.is_placed and job.limit_ms is not None)
        if job.nominated_count or self.nominated:
            _index(self.nominated, job, job.nominated_count > 0)
        if not spec.lone:
            leaves = job.is_placed and any(pods.leaving for pods in job.all_sets())
            _index(self.shrinking, job, leaves)
        if not job.pods:
            del self.jobs[spec.id]
            self.stale.pop(spec.id, None)
        elif not spec.lone:
            self._track_staleness(job, now_ms)

    def rank_anew(self, now_ms: int) -> bool:
        """Learn from the jobs that have ended. Return whether a waiting job is judged otherwise."""
        waiting = [job for job_class in self._job_classes.values() for job in job_class]
        self._run_times.learn(len(waiting))
        self.hour_ms, has_changed = now_ms - now_ms % HOUR_MS, False
        for job in waiting:
            setback_ms, expected_ms = job.setback_ms, job.expected_ms
            self._estimate(job)
            if job.setback_ms != setback_ms:
                reclassify(self._job_classes, self.class_heads, job)
            has_changed |= (job.setback_ms, job.expected_ms) != (setback_ms, expected_ms)
        return has_changed

    def _estimate(self, job: Job) -> None:
        job.setback_ms, job.expected_ms = 0, None
        if not job.unplaced_count:
            return
        setback_ms, has_basis = UNKNOWN_SETBACK_MS, job.limited_count or self._run_times.by_kind
        if has_basis and (found := self._run_times.mean_and_median_ms(job)):
            (mean_ms, job.expected_ms), milli = found, job.request.gpu or WHOLE_CARD_MILLI
            milli = milli if len(job.pods) == 1 else min(milli, MAX_GANG_MILLI)
            setback_ms = SETBACK * mean_ms * milli // WHOLE_CARD_MILLI
        if not job.spec.fifo and job.spec.created_ms + MAX_PASSED_MS > self.hour_ms:
            job.setback_ms = setback_ms

    def _reclassify(self, job: Job, now_ms: int) -> None:
        self._estimate(job)
        reclassify(self._job_classes, self.class_heads, job)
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

    def _charge(self, job: Job, allocated: Resources, request: Resources) -> None:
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
        # Which model a pending pod will get is open, so a request has only the basic resources.
        if (new := request[:3]) != (old := old_request[:3]):
            demand.request = resources_of(map(sub, map(add, demand.request[:3], new), old))
        if not any(demand.request) and demand.allocated == NOTHING:
            del self.demand[spec.queue]


def _swap(whole: Resources, old: Resources, new: Resources) -> Resources:
    # Most changes are from nothing, or to it.
    whole = whole if old is NOTHING else plus(whole, old, -1)
    return whole if new is NOTHING else plus(whole, new)


def _index(jobs: dict[str, Job], job: Job, belongs: bool) -> None:
    if belongs:
        jobs[job.spec.id] = job
    else:
        jobs.pop(job.spec.id, None)
