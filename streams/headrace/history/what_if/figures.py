"""What a run comes to: waits by pod and by job, evictions and GPU-hours."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256

from headrace.core.engine.demand import queue_tree
from headrace.core.state import ClusterState
from headrace.history.what_if.lifecycle import TrackedPod, Transition
from headrace.simulation.runs import percent, percentile
from headrace_schemas.devices import WHOLE_CARD_MILLI

_GPU_HOUR = WHOLE_CARD_MILLI * 3_600_000
# For a pod that was gone again before the state could be asked.
_UNKNOWN_QUEUE = "(unknown)"


@dataclass(frozen=True, slots=True)
class Figures:
    pods: int
    """Those that had to be scheduled. A replacement is a pod of its own."""
    never_started: int
    wait_p50_s: float | None
    wait_p95_s: float | None
    evictions: int
    gpu_hours: float
    jobs: int
    """A gang counts once. A job that lost all its pods and waits again counts again."""
    jobs_never_started: int
    job_wait_mean_s: float | None
    job_wait_p50_s: float | None
    job_wait_p95_s: float | None


@dataclass(frozen=True, slots=True)
class Outcome:
    total: Figures
    queues: dict[str, Figures]
    parents: dict[str, Figures]
    """Of the queues that have others below them."""
    allocation_percent: float
    """The mean over time, of all the nodes' GPUs."""
    final_allocation_percent: float
    placements_hash: str
    """Covers the time, pod, node and cards of every start, and the time of every eviction."""


@dataclass(slots=True)
class _Counts:
    waits_ms: "array[int]" = field(default_factory=lambda: array("q"))
    never_started: int = 0
    evictions: int = 0
    gpu_milli_ms: int = 0
    job_waits_ms: "array[int]" = field(default_factory=lambda: array("q"))
    jobs_never_started: int = 0


@dataclass(slots=True)
class _JobPods:
    waiting: set[TrackedPod] = field(default_factory=set)
    started: set[TrackedPod] = field(default_factory=set)
    since_ms: int | None = None
    """When it began to wait. None while it runs."""


class _JobWaits:
    """A job waits from its first pod's arrival until its minimum of pods has started."""

    def __init__(self, counts_of: Callable[[TrackedPod], _Counts]) -> None:
        self._counts_of = counts_of
        self._jobs: dict[str, _JobPods] = {}
        self._filed_under: dict[TrackedPod, str] = {}

    def arrive(self, tracked: TrackedPod) -> None:
        name = self._filed_under[tracked] = tracked.job or tracked.pod.uid
        job = self._jobs.setdefault(name, _JobPods())
        job.waiting.add(tracked)
        if not tracked.came_placed and (job.since_ms is not None or not job.started):
            earlier = () if job.since_ms is None else (job.since_ms,)
            job.since_ms = min((tracked.arrived_ms, *earlier))

    def start(self, tracked: TrackedPod, now_ms: int) -> None:
        self._regroup(tracked)
        job = self._jobs[self._filed_under[tracked]]
        job.waiting.remove(tracked)
        job.started.add(tracked)
        if len(job.started) >= tracked.minimum:
            self._count(job, tracked, now_ms)

    def end(self, tracked: TrackedPod, now_ms: int) -> None:
        if tracked not in self._filed_under:
            return
        self._regroup(tracked)
        job = self._leave(tracked)
        if not (job.waiting or job.started):
            self._count(job, tracked, now_ms)
        elif job.since_ms is None and not job.started:
            job.since_ms = now_ms

    def _regroup(self, tracked: TrackedPod) -> None:
        """A pod may come before the owner that makes it one of a gang."""
        if tracked.job and tracked.job != (name := self._filed_under[tracked]):
            has_started = tracked in self._jobs[name].started
            self._leave(tracked)
            if has_started:
                self._filed_under[tracked] = tracked.job
                self._jobs.setdefault(tracked.job, _JobPods()).started.add(tracked)
            else:
                self.arrive(tracked)

    def _leave(self, tracked: TrackedPod) -> _JobPods:
        job = self._jobs[name := self._filed_under.pop(tracked)]
        job.waiting.discard(tracked)
        job.started.discard(tracked)
        if not (job.waiting or job.started):
            del self._jobs[name]
        return job

    def _count(self, job: _JobPods, last: TrackedPod, now_ms: int) -> None:
        if job.since_ms is not None:
            counts = self._counts_of(last)
            counts.job_waits_ms.append(now_ms - job.since_ms)
            counts.jobs_never_started += len(job.started) < last.minimum
            job.since_ms = None


class Meter:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._counts: defaultdict[str, _Counts] = defaultdict(_Counts)
        self._waiting: set[TrackedPod] = set()
        self._running: dict[TrackedPod, tuple[int, int]] = {}
        """Since when each holds how much."""
        self._jobs = _JobWaits(self._counts_of)
        self._placements = sha256()
        self._last_ms, self._node_revision = state.steady_ms, -1
        self._capacity_milli = self._capacity_milli_ms = 0
        self.advance()

    def advance(self) -> None:
        """Call after every record."""
        now_ms, allocations = self._state.steady_ms, self._state.allocations
        self._capacity_milli_ms += self._capacity_milli * (now_ms - self._last_ms)
        self._last_ms = now_ms
        if allocations.described_nodes.mark != self._node_revision:
            self._node_revision = allocations.described_nodes.mark
            self._capacity_milli = sum(node.capacity.gpu for node in allocations.nodes.values())

    def count(self, transition: Transition) -> None:
        tracked, change = transition
        if not tracked.followed:
            return
        if change == "arrived":
            self._jobs.arrive(tracked)
            if not tracked.came_placed:
                self._waiting.add(tracked)
        elif change == "started":
            self._jobs.start(tracked, self._state.steady_ms)
            self._running[tracked] = self._state.steady_ms, tracked.gpu_milli
            if tracked in self._waiting:
                self._stop_waiting(tracked)
                self._note(
                    tracked,
                    (tracked.bind.node, tracked.bind.cards) if tracked.bind else tracked.pod.node,
                )
        elif change == "evicted":
            self._counts_of(tracked).evictions += 1
            self._note(tracked, change)
            self._jobs.end(tracked, self._state.steady_ms)
        elif change != "updated":
            self._end(tracked)
            if change != "terminating":
                self._release(tracked)

    def close(self) -> Outcome:
        """Whatever still waits or runs is counted up to now."""
        allocated_milli = sum(milli for _, milli in self._running.values())
        # Those that run come last, so that no job seems to have lost them and to wait again.
        for tracked in (*self._waiting, *self._running):
            self._end(tracked)
            self._release(tracked)
        used = sum(counts.gpu_milli_ms for counts in self._counts.values())
        return Outcome(
            total=_figures(self._counts.values()),
            queues={name: _figures([counts]) for name, counts in sorted(self._counts.items())},
            parents={name: _figures(below) for name, below in sorted(self._by_parent().items())},
            allocation_percent=round(percent(used, self._capacity_milli_ms), 2),
            final_allocation_percent=round(percent(allocated_milli, self._capacity_milli), 2),
            placements_hash=self._placements.hexdigest(),
        )

    def _counts_of(self, tracked: TrackedPod) -> _Counts:
        return self._counts[tracked.queue or _UNKNOWN_QUEUE]

    def _by_parent(self) -> dict[str, list[_Counts]]:
        """By the tree of queues at the end of the period."""
        queues, below = queue_tree(self._state).queues, defaultdict(list)
        for name, counts in self._counts.items():
            for queue in queues[name].path if name in queues else ():
                if queue.children:
                    below[queue.name].append(counts)
        return below

    def _end(self, tracked: TrackedPod) -> None:
        self._stop_waiting(tracked)
        self._jobs.end(tracked, self._state.steady_ms)

    def _note(self, tracked: TrackedPod, what: object) -> None:
        self._placements.update(f"{self._state.steady_ms} {tracked.pod.uid} {what}\n".encode())

    def _stop_waiting(self, tracked: TrackedPod) -> None:
        if tracked in self._waiting:
            self._waiting.remove(tracked)
            counts = self._counts_of(tracked)
            counts.waits_ms.append(self._state.steady_ms - tracked.arrived_ms)
            counts.never_started += tracked.started_ms is None

    def _release(self, tracked: TrackedPod) -> None:
        if held := self._running.pop(tracked, None):
            since_ms, milli = held
            self._counts_of(tracked).gpu_milli_ms += milli * (self._state.steady_ms - since_ms)


def _figures(parts: Iterable[_Counts]) -> Figures:
    counted = list(parts)
    waits_ms = [wait for counts in counted for wait in counts.waits_ms]
    job_waits_ms = [wait for counts in counted for wait in counts.job_waits_ms]
    return Figures(
        pods=len(waits_ms),
        never_started=sum(counts.never_started for counts in counted),
        wait_p50_s=_seconds(percentile(waits_ms, 50)),
        wait_p95_s=_seconds(percentile(waits_ms, 95)),
        evictions=sum(counts.evictions for counts in counted),
        gpu_hours=round(sum(counts.gpu_milli_ms for counts in counted) / _GPU_HOUR, 3),
        jobs=len(job_waits_ms),
        jobs_never_started=sum(counts.jobs_never_started for counts in counted),
        job_wait_mean_s=_seconds(sum(job_waits_ms) // len(job_waits_ms) if job_waits_ms else None),
        job_wait_p50_s=_seconds(percentile(job_waits_ms, 50)),
        job_wait_p95_s=_seconds(percentile(job_waits_ms, 95)),
    )


def _seconds(length_ms: int | None) -> float | None:
    return None if length_ms is None else length_ms / 1000
