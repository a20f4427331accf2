"""Traces of jobs that really queue: reading one, and playing its users and kubelets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from heapq import heappop, heappush
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from headrace.core.projections.grouping import DEFAULT_QUEUE, KAI_GROUPS
from headrace.errors import HeadraceError
from headrace.log.cursor import OnProgress
from headrace.simulation.cluster import Simulation
from headrace.simulation.csv_tables import MAX_ROWS, Row, read_table
from headrace.simulation.objects import deletion, gpu_queue
from headrace.simulation.runs import NAMESPACE, Run, Sample, capacity_milli, percent, percentile
from headrace.simulation.trace import MAX_TIME_S, name_in
from headrace_schemas import GpuRequest, Needs
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import Event, ObjectUpserted, Ticked
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.objects import AnyObject, Node, Pod
from headrace_schemas.queues import PriorityClass

MAX_PRIORITY = 10**9
MAX_GANG_PODS = 4096

_COLUMNS = ("job_id", "submission_time", "duration", "num_gpu")
_OPTIONAL_COLUMNS = ("time_limit", "queue", "priority", "user")


@dataclass(frozen=True, slots=True)
class TraceJob:
    name: str
    submitted_s: int
    duration_s: int
    """Only the kubelets know it."""
    pod_gpus: tuple[int, ...]
    limit_s: int | None = None
    queue: str | None = None
    priority: int = 0
    user: str | None = None
    """Each has a namespace."""


class PodRun(NamedTuple):
    job: str
    node: str
    gpus: int
    start: int
    end: int


def read_jobs(path: Path, nodes: Sequence[Node]) -> list[TraceJob]:
    """In file order. Raises `HeadraceError` at the first fault."""
    widest, jobs, pods = max(len(node.cards) for node in nodes), list[TraceJob](), 0
    if not widest:
        raise HeadraceError("the nodes have no GPUs", "Fill in the gpu column of --nodes.")
    for row in read_table(path, _COLUMNS, _OPTIONAL_COLUMNS):
        jobs.append(_job(row, widest))
        if (pods := pods + len(jobs[-1].pod_gpus)) > MAX_ROWS:
            raise HeadraceError(f"{path} is over the limit of {MAX_ROWS:,} pods", "Use part of it.")
    return jobs


def _job(row: Row, widest: int) -> TraceJob:
    whole, rest = divmod(row.number("num_gpu", MAX_GANG_PODS * widest), widest)
    queue, user = (row.text(column) and name_in(row, column) for column in ("queue", "user"))
    return TraceJob(
        name=name_in(row, "job_id"),
        submitted_s=row.number("submission_time", MAX_TIME_S),
        # Traces round, but every job takes some time.
        duration_s=max(1, row.number("duration", MAX_TIME_S)),
        pod_gpus=(widest,) * whole + ((rest,) if rest or not whole else ()),
        limit_s=row.optional_number("time_limit", MAX_TIME_S) or None,
        queue=queue,
        priority=row.signed_number("priority", MAX_PRIORITY) or 0,
        user=user,
    )


def queued(
    simulation: Simulation, nodes: Sequence[Node], jobs: Sequence[TraceJob], on_progress: OnProgress
) -> tuple[Run, list[PodRun]]:
    """Each job runs for its duration once it has started. An evicted one starts again."""
    simulation.create([*nodes, *_queues_and_classes(jobs, capacity_milli(nodes))])
    cluster, capacity = _Cluster(simulation, jobs), capacity_milli(nodes)
    run = Run()
    # They are most of the work, and only a log would keep them.
    simulation.gives_reasons = simulation.keeps_log
    by_time = groupby(sorted(jobs, key=lambda job: job.submitted_s), lambda job: job.submitted_s)
    arrivals = [(time_s, list(arriving)) for time_s, arriving in by_time][::-1]
    while (time_s := cluster.next_time_s(arrivals[-1][0] if arrivals else None)) is not None:
        cluster.step(time_s, arrivals.pop()[1] if arrivals and arrivals[-1][0] == time_s else [])
        allocation = percent(cluster.busy_gpus * WHOLE_CARD_MILLI, capacity)
        run.timeline.append(Sample(time_s, allocation, cluster.waiting, cluster.evictions))
        on_progress(len(cluster.waits_s), len(jobs))
    simulation.gives_reasons = True
    simulation.cycle(whole=True)
    run.waits_s = list(cluster.waits_s.values())
    of_gangs = [wait_s for job, wait_s in cluster.waits_s.items() if len(job.pod_gpus) > 1]
    run.figures = {
        "nodes": len(nodes),
        "gpus": capacity // WHOLE_CARD_MILLI,
        "jobs": len(jobs),
        "finished": len(run.waits_s),
        "never_started": len(jobs) - len(run.waits_s),
        "wait_mean_s": round(fmean(run.waits_s), 1) if run.waits_s else None,
        "wait_p50_s": percentile(run.waits_s, 50),
        "wait_p95_s": percentile(run.waits_s, 95),
        "wait_max_s": percentile(run.waits_s, 100),
        "gang_wait_mean_s": round(fmean(of_gangs), 1) if of_gangs else None,
        "evictions": cluster.evictions,
        "lost_gpu_hours": round(cluster.lost_gpu_s / 3600, 2),
    }
    return run, sorted(cluster.schedule, key=lambda each: each.start)


def _queues_and_classes(jobs: Sequence[TraceJob], capacity: int) -> Iterator[AnyObject]:
    """The queues have equal quotas and no limits."""
    if any(job.queue for job in jobs):
        names = sorted({job.queue or DEFAULT_QUEUE for job in jobs})
        yield from (gpu_queue(name, capacity // len(names)) for name in names)
        for value in sorted({job.priority for job in jobs}):
            yield PriorityClass(name=_class_name(value), uid=_class_name(value), value=value)


def _class_name(priority: int) -> str:
    return f"priority-{priority}"


@cache
def _needs(gpus: int) -> Needs:
    return Needs(gpus=GpuRequest(count=gpus) if gpus else None)


@dataclass(slots=True, eq=False)
class _Submission:
    job: TraceJob
    created_ms: int
    group: PodGroup | None
    pods: list[Pod] = field(default_factory=list)
    nodes: dict[str, str] = field(default_factory=dict)
    """By the key of each pod that is bound."""
    started_s: int | None = None


class _Cluster:
    """The scheduler hears of a job's duration only when the job succeeds."""

    def __init__(self, simulation: Simulation, jobs: Sequence[TraceJob]) -> None:
        self._simulation, self._has_queues = simulation, any(job.queue for job in jobs)
        self._names = {job.name for job in jobs}
        self._by_pod: dict[str, _Submission] = {}
        self._ends: list[tuple[int, str, int, _Submission]] = []
        self.schedule: list[PodRun] = []
        self.waits_s: dict[TraceJob, int] = {}
        """Of those that have finished, until their last start."""
        self.waiting = self.busy_gpus = self.evictions = self.lost_gpu_s = 0

    def next_time_s(self, arrival_s: int | None) -> int | None:
        """Of the next arrival or end, or of the scheduler's own timer."""
        simulation, ends = self._simulation, self._ends
        while ends and ends[0][3].started_s != ends[0][0] - ends[0][3].job.duration_s:
            heappop(ends)
        wake_ms = simulation.state.wake_ms or 0
        wake_s = -(-wake_ms // 1000) if wake_ms > simulation.now_ms else None
        times_s = arrival_s, ends[0][0] if ends else None, wake_s
        return min((each for each in times_s if each is not None), default=None)

    def step(self, time_s: int, arriving: list[TraceJob]) -> None:
        simulation, events = self._simulation, list[Event]()
        simulation.now_ms = time_s * 1000
        while self._ends and self._ends[0][0] == time_s:
            submission = heappop(self._ends)[3]
            if submission.started_s == time_s - submission.job.duration_s:
                events += self._finish(submission)
        # A millisecond apart, so that file order is age order.
        for earlier, job in enumerate(arriving, 1 - len(arriving)):
            events += _upserts(self._submit(job, simulation.now_ms + earlier))
        simulation.publish(events or [Ticked()])
        while evicted := self._schedule():
            simulation.publish([event for each in evicted for event in self._restart(each)])

    def _schedule(self) -> list[_Submission]:
        simulation, now_s = self._simulation, self._simulation.now_ms // 1000
        for bind in simulation.schedule():
            submission = self._by_pod[bind.pod]
            submission.nodes[bind.pod] = bind.node
            if len(submission.nodes) == len(submission.pods):
                job, submission.started_s = submission.job, now_s
                heappush(self._ends, (now_s + job.duration_s, job.name, self.evictions, submission))
                self.waiting -= 1
                self.busy_gpus += sum(job.pod_gpus)
        if not simulation.state.allocations.leaving:
            return []
        pods = simulation.state.pods
        return list(dict.fromkeys(each for key, each in self._by_pod.items() if pods[key].evicted))

    def _submit(self, job: TraceJob, created_ms: int) -> list[AnyObject]:
        group = None
        if len(job.pod_gpus) > 1:
            group = PodGroup(
                source=KAI_GROUPS,
                namespace=job.user or NAMESPACE,
                name=job.name,
                uid=job.name,
                created_ms=created_ms,
                min_member=len(job.pod_gpus),
            )
        return [*filter(None, [group]), *self._make_pods(_Submission(job, created_ms, group))]

    def _make_pods(self, submission: _Submission) -> list[Pod]:
        job, group = submission.job, submission.group
        settings = Wishes(time_limit_ms=job.limit_s and job.limit_s * 1000)
        if self._has_queues:
            own = {"queue": job.queue, "priority_class": _class_name(job.priority)}
            settings = settings.model_copy(update=own | {"preemptible": True})
        reference = group and Reference(collection=group.source, name=group.name)
        names = [job.name]
        if group:
            names = [f"{job.name}-{index}" for index in range(len(job.pod_gpus))]
            while not self._names.isdisjoint(names):
                names = [f"{name}x" for name in names]
        submission.pods = [
            Pod(
                namespace=job.user or NAMESPACE,
                name=name,
                uid=f"{name}/{self.evictions}",
                created_ms=submission.created_ms,
                scheduler_name=self._simulation.state.policy.scheduler_names[0],
                priority=job.priority,
                needs=_needs(gpus),
                membership=Membership(group=reference, wishes=settings),
            )
            for name, gpus in zip(names, job.pod_gpus, strict=True)
        ]
        self._by_pod.update((pod.key, submission) for pod in submission.pods)
        self.waiting += 1
        return submission.pods

    def _finish(self, submission: _Submission) -> list[Event]:
        job, pods, group = submission.job, submission.pods, submission.group
        self.waits_s[job] = self._simulation.now_ms // 1000 - job.duration_s - job.submitted_s
        ended = [
            pod.model_copy(update={"phase": "Succeeded", "node": submission.nodes[pod.key]})
            for pod in pods
        ]
        self._stop(submission)
        return [*_upserts(ended), *map(deletion, pods), *([deletion(group)] if group else [])]

    def _restart(self, submission: _Submission) -> list[Event]:
        self.evictions += 1
        gone = list(map(deletion, submission.pods))
        self.lost_gpu_s += self._stop(submission) * sum(submission.job.pod_gpus)
        return [*gone, *_upserts(self._make_pods(submission))]

    def _stop(self, submission: _Submission) -> int:
        """Return how long it ran."""
        job, start_s, now_s = submission.job, submission.started_s, self._simulation.now_ms // 1000
        assert start_s is not None, f"job {job.name} was bound in part"
        for pod, gpus in zip(submission.pods, job.pod_gpus, strict=True):
            self.schedule.append(PodRun(job.name, submission.nodes[pod.key], gpus, start_s, now_s))
            del self._by_pod[pod.key]
        submission.nodes, submission.started_s = {}, None
        self.busy_gpus -= sum(job.pod_gpus)
        return now_s - start_s


def _upserts(objects: Iterable[AnyObject]) -> list[Event]:
    return [ObjectUpserted(object=item) for item in objects]
