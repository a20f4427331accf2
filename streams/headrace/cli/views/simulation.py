"""The results of `demo` and `plan`, for people."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from headrace.cli.terminal import Cell, print_table, say, styled
from headrace.cli.views.cluster import print_gpus, print_nodes, print_partitions, print_reservations
from headrace.cli.views.queues import CLUSTER_SCALES, print_queues
from headrace.clock import timestamp
from headrace.core.message_texts import spell_instances, spell_slices
from headrace.core.state import ClusterState
from headrace.core.table_rows import queue_rows
from headrace.simulation.demo import Scene
from headrace.simulation.plan import Device, Plan, PodPlan
from headrace_schemas.commands import EvictPod
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import AnyObject, Needs, Node, Pod

_COLOURS = {
    "bind": "green",
    "wait": "cyan",
    "move": "magenta",
    "evict": "red",
    "pending": "yellow",
    "ignored": "dim",
}


_FORECAST_HEADINGS = ("Pod", "Position", "Expected start", "80% range")


def print_demo(scenes: Sequence[Scene], state: ClusterState, log: str) -> None:
    print_table("A day in a simulated cluster", ("UTC", "What happened"), map(_scene_cells, scenes))
    print_nodes(state)
    print_queues(queue_rows(state), CLUSTER_SCALES[:1])
    say(f"The log holds {state.chain.offset + 1} records. Explore it:", "bold")
    for command in _worth_trying(scenes, state):
        say(f"  headrace {command} --log {shlex.quote(log)}")


def _scene_cells(scene: Scene) -> tuple[str, Text]:
    lines = [styled(scene.job.story, "bold"), *(styled(f"→ {each}", "") for each in scene.outcome)]
    return timestamp(scene.time_ms)[11:16], Text("\n").join(lines)


def _worth_trying(scenes: Sequence[Scene], state: ClusterState) -> Iterator[str]:
    evictions = [
        (offset, command.pod)
        for scene in scenes
        for offset, command in scene.commands
        if isinstance(command, EvictPod)
    ]
    yield "ui"
    pending = {key for key, pod in state.pods.items() if pod.stage == "pending"}
    # One that was evicted first has the most to tell.
    if telling := pending.intersection(pod for _, pod in evictions) or pending:
        yield f"explain {max(telling)}"
    if evictions:
        yield f"state --at {evictions[0][0]}"
    other = "binpack" if state.policy.placement == "spread" else "spread"
    yield from (f"what-if --policy {other}", "replay", "audit")


def print_plan(made: Plan, objects: list[AnyObject]) -> None:
    nodes = [each for each in objects if isinstance(each, Node)]
    needs = {each.key: each.needs for each in objects if isinstance(each, Pod)}
    print_gpus(nodes)
    rows = (_pod_cells(key, pod, needs[key]) for key, pod in made.pods.items())
    print_table("Pods", ("Pod", "Outcome", "Node", "Cards", "Why"), rows)
    print_table("Forecasts", _FORECAST_HEADINGS, _forecast_rows(made))
    print_partitions(nodes, made.partitions)
    print_queues(made.queues)
    print_reservations(made.reservations, made.next_jobs)
    counts = Counter(pod.outcome for pod in made.pods.values())
    say(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "No pods")


def _forecast_rows(made: Plan) -> Iterator[tuple[str, ...]]:
    for key, pod in made.pods.items():
        if pod.outcome == "pending" and pod.forecast:
            span = pod.expected_start and f"{pod.earliest_start} to {pod.latest_start}"
            yield key, str(pod.position), pod.expected_start or "-", span or pod.forecast


def _pod_cells(key: str, pod: PodPlan, needs: Needs) -> tuple[Cell, ...]:
    cards = _devices(pod, needs)
    outcome = styled(pod.outcome, _COLOURS.get(pod.outcome, ""))
    where = pod.node or ""
    if pod.leaves:
        where = f"{pod.leaves} → {pod.node}" if pod.node else f"leaves {pod.leaves}"
    return key, outcome, where, cards, pod.message or ""


def _devices(pod: PodPlan, needs: Needs) -> str:
    asked, claimed = needs.gpus, [", ".join(each) for each in (pod.claims or {}).values() if each]
    shares = asked and (asked.dialect or asked.memory_mib or asked.milli < WHOLE_CARD_MILLI)
    parts = [
        ",".join(str(device.index) for device in alike) + share
        for share, alike in groupby(
            (each for each in pod.devices or () if not each.device),
            lambda device: _share(device) if shares or device.instance else "",
        )
    ]
    if pod.slices:
        parts.append(spell_slices(pod.slices))
    return "; ".join(parts + claimed)


def _share(device: Device) -> str:
    if device.instance:
        return f" ({spell_instances([device.instance])})"
    memory = f"{device.memory_mib} MiB, " if device.memory_mib else ""
    return f" ({memory}{device.cores}%)"
