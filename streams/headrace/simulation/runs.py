"""Running a trace through a simulation: filling the cluster, or at the recorded times."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from headrace.errors import HeadraceError
from headrace.simulation.arrivals import gpu_milli
from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import TracePod
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node, Pod

NAMESPACE = "trace"

OnProgress = Callable[[int, int], None]
Figures = dict[str, int | float | dict[int, float] | None]


@dataclass(slots=True)
class Run:
    binds: list[BindPod] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)


def capacity_milli(nodes: Sequence[Node]) -> int:
    return sum(len(node.cards) for node in nodes) * WHOLE_CARD_MILLI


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
        pod = _pod(simulation, traced)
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
    """Pods come and go at their recorded times, whether or not they were placed in between."""
    comings, goings = _timetable(pods)
    simulation.create(nodes)
    run, waits_s = Run(), []
    present: dict[str, Pod] = {}
    held: dict[str, int] = {}
    allocated = peak = 0

    def step(leaving: list[TracePod], arriving: list[TracePod]) -> None:
        nonlocal allocated, peak
        gone = [present.pop(traced.name) for traced in leaving]
        allocated -= sum(held.pop(pod.key, 0) for pod in gone)
        present.update((traced.name, _pod(simulation, traced)) for traced in arriving)
        simulation.delete(gone)
        simulation.create(present[traced.name] for traced in arriving)
        for bind in simulation.schedule():
            pod = simulation.state.pods[bind.pod]
            held[pod.key] = pod.shape.gpu_milli
            allocated += pod.shape.gpu_milli
            waits_s.append((simulation.now_ms - pod.created_ms) // 1000)
            run.binds.append(bind)
        peak = max(peak, allocated)

    times_s = sorted(comings.keys() | goings.keys())
    for done, time_s in enumerate(times_s, 1):
        simulation.now_ms = time_s * 1000
        step([pod for pod in goings[time_s] if pod.created_s != time_s], comings[time_s])
        if fleeting := [pod for pod in goings[time_s] if pod.created_s == time_s]:
            step(fleeting, [])
        on_progress(done, len(times_s))
    run.figures = _counts(nodes, pods, run) | {
        "peak_allocated_gpus": peak / WHOLE_CARD_MILLI,
        "peak_allocation_percent": round(percent(peak, capacity_milli(nodes)), 2),
        "wait_p50_s": percentile(waits_s, 50),
        "wait_p95_s": percentile(waits_s, 95),
    }
    return run


def _timetable(
    pods: Sequence[TracePod],
) -> tuple[defaultdict[int, list[TracePod]], defaultdict[int, list[TracePod]]]:
    comings: defaultdict[int, list[TracePod]] = defaultdict(list)
    goings: defaultdict[int, list[TracePod]] = defaultdict(list)
    for pod in pods:
        if pod.created_s is None:
            raise HeadraceError(
                f"pod {pod.name} has no creation_time", "Add it, or run the trace with --fill."
            )
        comings[pod.created_s].append(pod)
        if pod.deleted_s is not None:
            goings[pod.deleted_s].append(pod)
    return comings, goings


def _pod(simulation: Simulation, traced: TracePod) -> Pod:
    return Pod(
        namespace=NAMESPACE,
        name=traced.name,
        uid=traced.name,
        created_ms=simulation.now_ms,
        scheduler_name=simulation.state.policy.scheduler_names[0],
        needs=traced.needs,
    )


def _counts(nodes: Sequence[Node], pods: Sequence[TracePod], run: Run) -> Figures:
    return {
        "nodes": len(nodes),
        "gpus": capacity_milli(nodes) // WHOLE_CARD_MILLI,
        "pods": len(pods),
        "placed": len(run.binds),
        "unplaced": len(pods) - len(run.binds),
    }


def percent(part: int, whole: int) -> float:
    return 100 * part / whole if whole else 0.0


def percentile(values: list[int], rank: int) -> int | None:
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1] if values else None
