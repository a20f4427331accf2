"""A plan, for people."""

from collections import Counter
from itertools import groupby

from headrace.cli.terminal import Cell, print_table, say, styled
from headrace.cli.views.gpus import print_gpus, print_partitions
from headrace.cli.views.queues import print_queues
from headrace.core.messages import spell_slices
from headrace.simulation.plan import Device, Outcome, Plan, PodPlan
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import AnyObject, Needs, Node, Pod

_COLOURS: dict[Outcome, str] = {
    "bind": "green",
    "wait": "cyan",
    "move": "magenta",
    "evict": "red",
    "pending": "yellow",
    "ignored": "dim",
}


def print_plan(made: Plan, objects: list[AnyObject]) -> None:
    nodes = [each for each in objects if isinstance(each, Node)]
    needs = {each.key: each.needs for each in objects if isinstance(each, Pod)}
    print_gpus(nodes)
    rows = (_cells(key, pod, needs[key]) for key, pod in made.pods.items())
    print_table("Pods", ("Pod", "Outcome", "Node", "Cards", "Why"), rows)
    print_partitions(nodes, made.partitions)
    print_queues(made.queues)
    counts = Counter(pod.outcome for pod in made.pods.values())
    say(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "No pods")


def _cells(key: str, pod: PodPlan, needs: Needs) -> tuple[Cell, ...]:
    cards = _holdings(pod, needs)
    outcome = styled(pod.outcome, _COLOURS.get(pod.outcome, ""))
    where = pod.node or ""
    if pod.leaves:
        where = f"{pod.leaves} → {pod.node}" if pod.node else f"leaves {pod.leaves}"
    return key, outcome, where, cards, pod.message or ""


def _holdings(pod: PodPlan, needs: Needs) -> str:
    asked = needs.gpus
    shares = asked and (asked.dialect or asked.memory_mib or asked.milli < WHOLE_CARD_MILLI)
    parts = [
        ",".join(str(device.index) for device in alike) + share
        for share, alike in groupby(
            pod.devices or (), lambda device: _share(device) if shares else ""
        )
    ]
    if pod.slices:
        parts.append(spell_slices(pod.slices))
    return "; ".join(parts)


def _share(device: Device) -> str:
    memory = f"{device.memory_mib} MiB, " if device.memory_mib else ""
    return f" ({memory}{device.cores}%)"
