"""Cluster traces in the `openb` CSV format, and resampling them."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.kube.device_plugins.nvidia import PRODUCT_LABEL
from headrace.simulation.csv_tables import MAX_ROWS, Row, read_table
from headrace_schemas import Card, GpuRequest, Needs, Node, NodeRules, Requirement
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI

MAX_CPU_MILLI = 10**9
MAX_MEMORY_MIB = 2**30
MAX_TIME_S = 10**11
# Traces have no limit on pods a node, and none has more pods than this.
PODS_PER_NODE = MAX_ROWS

_MIB = 2**20
_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_OPTIONAL_POD_COLUMNS = ("gpu_spec", "qos", "creation_time", "deletion_time")
_NAME = re.compile(r"[^/\x00-\x1f]{1,253}")


@dataclass(frozen=True, slots=True)
class TracePod:
    name: str
    needs: Needs
    created_s: int | None
    deleted_s: int | None
    qos: str = ""


def read_nodes(path: Path) -> list[Node]:
    """Read a node list. Raises `HeadraceError` at the first fault."""
    nodes = [_node(row) for row in read_table(path, _NODE_COLUMNS, ("model",))]
    if not nodes:
        raise HeadraceError(f"{path} lists no nodes", "Add a row for each under the header.")
    return nodes


def read_pods(path: Path) -> list[TracePod]:
    """Read a pod list, in file order. Raises `HeadraceError` at the first fault."""
    shared_needs = cache(_needs)
    pods = []
    for row in read_table(path, _POD_COLUMNS, _OPTIONAL_POD_COLUMNS):
        count, milli = _gpus(row)
        needs = shared_needs(*_cpu_and_memory(row), count, milli, _models(row) if count else ())
        pods.append(TracePod(name_in(row, "name"), needs, *_lifetime(row), row.text("qos") or ""))
    return pods


def wanting_absent_models(nodes: Sequence[Node], pods: Sequence[TracePod]) -> list[TracePod]:
    """The pods whose `gpu_spec` names no model that any node has."""
    models = {card.model for node in nodes for card in node.cards}
    return [
        pod
        for pod in pods
        if (rules := pod.needs.node_rules) and models.isdisjoint(rules.selector[0].values)
    ]


def gpu_milli(pod: TracePod) -> int:
    gpus = pod.needs.gpus
    return gpus.count * gpus.milli if gpus else 0


def resample(pods: Sequence[TracePod], seed: int, target_milli: int | None) -> list[TracePod]:
    """Shuffle, then drop or redraw pods at random until their GPUs add up to the target."""
    chance = random.Random(seed)
    arrivals = chance.sample(pods, len(pods))
    if target_milli is None:
        return arrivals
    total = sum(map(gpu_milli, pods))
    if total > target_milli:
        dropped = set()
        for position in chance.sample(range(len(pods)), len(pods)):
            if total > target_milli:
                dropped.add(position)
                total -= gpu_milli(arrivals[position])
        return [pod for position, pod in enumerate(arrivals) if position not in dropped]
    if total * MAX_ROWS < target_milli * len(pods) or not total:
        raise HeadraceError(
            f"these pods cannot reach that demand within the limit of {MAX_ROWS:,} arrivals",
            "Lower --demand, or use a trace whose pods ask for more GPUs.",
        )
    names = {pod.name for pod in pods}
    while total + gpu_milli(drawn := chance.choice(pods)) <= target_milli:
        total += gpu_milli(drawn)
        name = f"{drawn.name}-copy-{len(arrivals)}"
        while name in names:
            name += "x"
        arrivals.append(replace(drawn, name=name))
    return arrivals


def _node(row: Row) -> Node:
    name = name_in(row, "sn")
    count = row.number("gpu", MAX_CARDS_PER_NODE)
    model = row.text("model") if count else None
    labels = {"kubernetes.io/hostname": name}
    if model:
        labels[PRODUCT_LABEL] = model
    return Node(
        name=name,
        uid=name,
        labels=labels,
        allocatable=_resources(*_cpu_and_memory(row)) | {"pods": PODS_PER_NODE},
        cards=(Card(model=model),) * count,
    )


def name_in(row: Row, column: str) -> str:
    if not _NAME.fullmatch(row.cells[column]):
        raise row.fault(column, "is no name", "Use up to 253 characters on one line, and no slash.")
    return row.cells[column]


def _cpu_and_memory(row: Row) -> tuple[int, int]:
    return row.number("cpu_milli", MAX_CPU_MILLI), row.number("memory_mib", MAX_MEMORY_MIB)


def _resources(cpu_milli: int, memory_mib: int) -> dict[str, int]:
    amounts = {"cpu": cpu_milli, "memory": memory_mib * _MIB}
    return {name: amount for name, amount in amounts.items() if amount}


def _gpus(row: Row) -> tuple[int, int]:
    count = row.number("num_gpu", MAX_CARDS_PER_NODE)
    milli = row.optional_number("gpu_milli", WHOLE_CARD_MILLI) or 0
    if count and not milli:
        raise row.fault(
            "gpu_milli",
            f"asks for none of each card, but num_gpu is {count}",
            f"Give {WHOLE_CARD_MILLI} for whole cards, or set num_gpu to 0.",
        )
    if milli and not count:
        raise row.fault(
            "gpu_milli",
            "asks for part of a card, but num_gpu is 0",
            "Set num_gpu to 1, or gpu_milli to 0.",
        )
    return count, milli


def _models(row: Row) -> tuple[str, ...]:
    spec = row.text("gpu_spec") or ""
    if "," in spec or ";" in spec:
        raise row.fault("gpu_spec", "is not a list of models", "Join them with |, as in T4|A10.")
    return tuple(sorted({model.strip() for model in spec.split("|")} - {""}))


def _needs(cpu: int, memory_mib: int, count: int, milli: int, models: tuple[str, ...]) -> Needs:
    of_model = Requirement(key=PRODUCT_LABEL, operator="In", values=models)
    return Needs(
        requests=_resources(cpu, memory_mib),
        gpus=GpuRequest(count=count, milli=milli) if count else None,
        node_rules=NodeRules(selector=(of_model,)) if models else None,
    )


def _lifetime(row: Row) -> tuple[int | None, int | None]:
    created = row.optional_number("creation_time", MAX_TIME_S)
    deleted = row.optional_number("deletion_time", MAX_TIME_S)
    if created is not None and deleted is not None and deleted < created:
        raise row.fault(
            "deletion_time",
            f"is before the creation_time of {created}",
            "Correct it, or leave it blank for a pod that never ends.",
        )
    return created, deleted
