"""Running a trace through a simulation: to fill the cluster, or at its recorded times."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from headrace.core.projections.jobs import NON_PREEMPTIBLE_PRIORITY
from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote
from headrace.log.cursor import OnProgress
from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import TracePod, gpu_milli
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node, Pod

NAMESPACE = "trace"

Figures = dict[str, int | float | dict[int, float] | None]

# The classes of Alibaba's trace. LS is latency-sensitive, and BE is best effort.
QOS_PRIORITIES = {
    "ls": NON_PREEMPTIBLE_PRIORITY,
    "guaranteed": NON_PREEMPTIBLE_PRIORITY,
    "burstable": NON_PREEMPTIBLE_PRIORITY // 2,
    "be": 0,
}
MAX_PERIODS = 100

_ByTime = defaultdict[int, list[TracePod]]


class Sample(NamedTuple):
    """How things stand from this second until the next sample."""

    time_s: int
    allocation_percent: float
    pending: int
    evictions: int
    """So far."""


@dataclass(slots=True)
class Run:
    binds: list[BindPod] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    timeline: list[Sample] = field(default_factory=list)
    waits_s: list[int] = field(default_factory=list)
    """Before each bind. Like the timeline, only of a timed run."""


def fill(
    simulation: Simulation, nodes: Sequence[Node], pods: Sequence[TracePod], on_progress: OnProgress
) -> Run:
    """Pods come one at a time and never leave. One that does not fit is dropped."""
    simulation.create(nodes)
    run, capacity = Run(), capacity_milli(nodes)
    arrived = allocated = 0
    at_demand: defaultdict[int, list[float]] = defaultdict(list)
    for done, traced in enumerate(pods, 1):
        simulation.now_ms += 1000
        pod = _pod_of(simulation, traced)
        simulation.create([pod])
        arrived += gpu_milli(traced)
        if binds := simulation.schedule():
            run.binds += binds
            allocated += gpu_milli(traced)
        else:
            simulation.delete([pod])
        at_demand[round(percent(arrived, capacity))].append(percent(allocated, capacity))
        on_progress(done, len(pods))
    run.figures = _counts(nodes, pods, run) | {
        "demand_percent": round(percent(arrived, capacity), 2),
        "allocated_gpus": allocated / WHOLE_CARD_MILLI,
        "allocation_percent": round(percent(allocated, capacity), 2),
        "allocation_at_demand": {at: round(fmean(steps), 2) for at, steps in at_demand.items()},
    }
    return run


def timed(
    simulation: Simulation, nodes: Sequence[Node], pods: Sequence[TracePod], on_progress: OnProgress
) -> Run:
    """Pods come and go at their recorded times, whether or not they were placed in between.

    If the policy evicts, QoS is priority. An evicted pod exits at once, and waits again.
    """
    creations, deletions = _by_time(pods)
    present = _PresentPods(
        simulation, _priorities(pods) if simulation.state.policy.evictions else {}
    )
    simulation.create(nodes)
    run, capacity = present.run, capacity_milli(nodes)
    times_s = sorted(creations.keys() | deletions.keys())
    for done, time_s in enumerate(times_s, 1):
        simulation.now_ms = time_s * 1000
        present.step(
            [pod for pod in deletions[time_s] if pod.created_s != time_s], creations[time_s]
        )
        if fleeting := [pod for pod in deletions[time_s] if pod.created_s == time_s]:
            present.step(fleeting, [])
        allocation = percent(present.allocated_milli, capacity)
        run.timeline.append(Sample(time_s, allocation, present.pending, present.evictions))
        on_progress(done, len(times_s))
    pending_s = sum(a.pending * (b.time_s - a.time_s) for a, b in pairwise(run.timeline))
    run.figures = _counts(nodes, pods, run) | {
        "evictions": present.evictions,
        "peak_allocated_gpus": present.peak_milli / WHOLE_CARD_MILLI,
        "peak_allocation_percent": round(percent(present.peak_milli, capacity), 2),
        "mean_allocation_percent": next(iter(_mean_allocations(run.timeline, 1).values()), None),
        "wait_p50_s": percentile(run.waits_s, 50),
        "wait_p95_s": percentile(run.waits_s, 95),
        "wait_max_s": percentile(run.waits_s, 100),
        "mean_pending_s": round(pending_s / len(pods), 1) if pods else None,
        "allocation_over_time": _mean_allocations(run.timeline, MAX_PERIODS),
    }
    return run


def check_timed(pods: Sequence[TracePod], *, evictions: bool) -> None:
    """Raise what `timed` would for these pods, before anything is written."""
    _by_time(pods)
    if evictions:
        _priorities(pods)


def capacity_milli(nodes: Sequence[Node]) -> int:
    return sum(len(node.cards) for node in nodes) * WHOLE_CARD_MILLI


def percent(part: int, whole: int) -> float:
    return 100 * part / whole if whole else 0.0


def percentile(values: list[int], rank: int) -> int | None:
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1] if values else None


def _pod_of(simulation: Simulation, traced: TracePod, priority: int = 0) -> Pod:
    return Pod(
        namespace=NAMESPACE,
        name=traced.name,
        uid=traced.name,
        created_ms=simulation.now_ms,
        scheduler_name=simulation.state.policy.scheduler_names[0],
        priority=priority,
        needs=traced.needs,
    )


def _counts(nodes: Sequence[Node], pods: Sequence[TracePod], run: Run) -> Figures:
    placed = len({bind.pod for bind in run.binds})
    return {
        "nodes": len(nodes),
        "gpus": capacity_milli(nodes) // WHOLE_CARD_MILLI,
        "pods": len(pods),
        "placed": placed,
        "unplaced": len(pods) - placed,
    }


class _PresentPods:
    """The pods that are there at one moment."""

    def __init__(self, simulation: Simulation, priorities: dict[str, int]) -> None:
        self.run = Run()
        self.allocated_milli = self.peak_milli = self.evictions = 0
        self._simulation, self._priorities = simulation, priorities
        self._pods: dict[str, Pod] = {}
        self._bound_milli: dict[str, int] = {}

    @property
    def pending(self) -> int:
        return len(self._pods) - len(self._bound_milli)

    def step(self, leaving: list[TracePod], arriving: list[TracePod]) -> None:
        simulation = self._simulation
        self._delete([self._pods[traced.name] for traced in leaving])
        self._create([_pod_of(simulation, t, self._priorities.get(t.name, 0)) for t in arriving])
        while victims := self._schedule():
            self._delete(victims)
            self._create(list(map(self._successor, victims)))
        self.peak_milli = max(self.peak_milli, self.allocated_milli)

    def _schedule(self) -> list[Pod]:
        """Return the pods that were evicted."""
        state = self._simulation.state
        for bind in self._simulation.schedule():
            pod = state.pods[bind.pod]
            self._bound_milli[pod.name] = pod.shape.gpu_milli
            self.allocated_milli += pod.shape.gpu_milli
            self.run.waits_s.append((self._simulation.now_ms - pod.created_ms) // 1000)
            self.run.binds.append(bind)
        if not state.allocations.leaving:
            return []
        return [pod for pod in self._pods.values() if state.pods[pod.key].evicted]

    def _successor(self, victim: Pod) -> Pod:
        self.evictions += 1
        uid = f"{victim.name}/{self.evictions}"
        return victim.model_copy(update={"uid": uid, "created_ms": self._simulation.now_ms})

    def _create(self, pods: list[Pod]) -> None:
        self._pods.update((pod.name, pod) for pod in pods)
        self._simulation.create(pods)

    def _delete(self, pods: list[Pod]) -> None:
        for pod in pods:
            del self._pods[pod.name]
            self.allocated_milli -= self._bound_milli.pop(pod.name, 0)
        self._simulation.delete(pods)


def _by_time(pods: Iterable[TracePod]) -> tuple[_ByTime, _ByTime]:
    creations: _ByTime = defaultdict(list)
    deletions: _ByTime = defaultdict(list)
    for pod in pods:
        if pod.created_s is None:
            raise HeadraceError(
                f"pod {pod.name} has no creation_time", "Add it, or run the trace with --fill."
            )
        creations[pod.created_s].append(pod)
        if pod.deleted_s is not None:
            deletions[pod.deleted_s].append(pod)
    return creations, deletions


def _priorities(pods: Sequence[TracePod]) -> dict[str, int]:
    for pod in pods:
        if pod.qos.lower() not in QOS_PRIORITIES:
            fault = f"the unknown qos {quote(pod.qos)}" if pod.qos else "no qos"
            raise HeadraceError(
                f"pod {pod.name} has {fault}",
                "Give it LS, Guaranteed, Burstable or BE, or drop --preempt.",
            )
    return {pod.name: QOS_PRIORITIES[pod.qos.lower()] for pod in pods}


def _mean_allocations(timeline: Sequence[Sample], periods: int) -> dict[int, float]:
    """By the second at which each period starts. They are as equal as whole seconds allow."""
    if len(timeline) < 2:
        return {}
    times_s, allocations, *_ = np.array(timeline).T
    area = np.append(0, np.cumsum(allocations[:-1] * np.diff(times_s)))
    edges_s = np.unique(np.linspace(times_s[0], times_s[-1], periods + 1).round())
    means = np.diff(np.interp(edges_s, times_s, area)) / np.diff(edges_s)
    return {int(at): round(mean, 2) for at, mean in zip(edges_s, means.tolist(), strict=False)}
