"""Running a trace through a simulation: what any run yields, and filling the cluster."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from headrace.simulation.arrivals import gpu_milli
from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import TracePod
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Node, Pod

NAMESPACE = "trace"

OnProgress = Callable[[int, int], None]
Figures = dict[str, int | float | dict[int, float] | None]


class Moment(NamedTuple):
    """How things stand from this second until the next moment."""

    time_s: int
    allocation_percent: float
    pending: int
    evictions: int
    """So far."""


@dataclass(slots=True)
class Run:
    binds: list[BindPod] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    timeline: list[Moment] = field(default_factory=list)
    waits_s: list[int] = field(default_factory=list)
    """Before each bind. Like the timeline, only of a timed run."""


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
        pod = pod_of(simulation, traced)
        simulation.create([pod])
        arrived += gpu_milli(traced)
        if binds := simulation.schedule():
            run.binds += binds
            allocated += gpu_milli(traced)
        else:
            simulation.delete([pod])
        at_demand[round(percent(arrived, capacity))].append(percent(allocated, capacity))
        on_progress(done, len(pods))
    run.figures = counts(nodes, pods, run) | {
        "demand_percent": round(percent(arrived, capacity), 2),
        "allocated_gpus": allocated / WHOLE_CARD_MILLI,
        "allocation_percent": round(percent(allocated, capacity), 2),
        "allocation_at_demand": {at: round(fmean(steps), 2) for at, steps in at_demand.items()},
    }
    return run


def pod_of(simulation: Simulation, traced: TracePod, priority: int = 0) -> Pod:
    return Pod(
        namespace=NAMESPACE,
        name=traced.name,
        uid=traced.name,
        created_ms=simulation.now_ms,
        scheduler_name=simulation.state.policy.scheduler_names[0],
        priority=priority,
        needs=traced.needs,
    )


def counts(nodes: Sequence[Node], pods: Sequence[TracePod], run: Run) -> Figures:
    placed = len({bind.pod for bind in run.binds})
    return {
        "nodes": len(nodes),
        "gpus": capacity_milli(nodes) // WHOLE_CARD_MILLI,
        "pods": len(pods),
        "placed": placed,
        "unplaced": len(pods) - placed,
    }


def percent(part: int, whole: int) -> float:
    return 100 * part / whole if whole else 0.0


def percentile(values: list[int], rank: int) -> int | None:
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1] if values else None
