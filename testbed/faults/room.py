"""What nodes have and pods take, from the API server's objects alone."""

from collections import Counter
from collections.abc import Iterable

import orjson

from testbed.agents.hami import ALLOCATED, CARD_MIB, CORES, MEMORY, REGISTER, shares_in
from testbed.faults.store import DRA_GPUS, ENDED, name_of, node_of
from testbed.manifests import GPU, Json

Amounts = Counter[str]


def free_room(node: Json, pods: Iterable[Json]) -> Amounts:
    """Below zero where it is overbooked. A terminating pod still has its room."""
    allocatable, cards = node["status"]["allocatable"], _cards(node)
    free = Counter(cpu=int(allocatable["cpu"]), gpus=0 if cards else card_count(node))
    for card in cards:
        free.update(_on_card(card["id"], card["devmem"], card["devcore"]))
    for pod in pods:
        if node_of(pod) == name_of(node) and pod["status"]["phase"] not in ENDED:
            free.subtract(_taken(pod, by_card=bool(cards)))
    return free


def shortage(pod: Json, node: Json, pods: Iterable[Json]) -> Amounts:
    """By how much the node is overbooked in what this pod, which is among `pods`, takes there."""
    return Counter(
        {
            name: amount
            for name, amount in (-free_room(node, pods)).items()
            if _taken(pod, by_card=bool(_cards(node)))[name]
        }
    )


def closure(node: Json) -> str | None:
    """Why it takes no new pods. None of them tolerates a taint."""
    (ready,) = node["status"]["conditions"]
    if ready["status"] != "True":
        return "is not ready"
    if node["spec"].get("unschedulable"):
        return "is cordoned"
    return "is tainted" if node["spec"].get("taints") else None


def card_count(node: Json) -> int:
    return len(_cards(node)) or int(node["status"]["allocatable"].get(GPU, _by_dra(node)))


def gpus_of(pod: Json) -> float:
    """What it costs its queue."""
    asked = _asked(pod)
    return max(asked[MEMORY] / CARD_MIB, asked[CORES] / 100) if asked[MEMORY] else asked[GPU]


def places_for(pod: Json, node: Json, free: Amounts) -> int:
    """How many pods like this one the node could take. A share is of one card."""
    asked = _asked(pod)
    if not asked[GPU]:
        return free["cpu"] // asked["cpu"]
    if asked[MEMORY]:
        wants = [_on_card(card["id"], asked[MEMORY], asked[CORES]) for card in _cards(node)]
        by_gpus = sum(min(free[key] // amount for key, amount in want.items()) for want in wants)
    elif cards := _cards(node):
        idle = [card for card in cards if free[f"MiB of {card['id']}"] == card["devmem"]]
        by_gpus = len(idle) // asked[GPU]
    else:
        by_gpus = free["gpus"] // asked[GPU]
    return min(by_gpus, free["cpu"] // asked["cpu"]) if asked["cpu"] else by_gpus


def _taken(pod: Json, by_card: bool) -> Amounts:
    asked = _asked(pod)
    taken = Counter(cpu=asked["cpu"], gpus=0 if by_card else asked[GPU])
    if by_card and asked[GPU]:
        for share in shares_in(pod["metadata"]["annotations"][ALLOCATED].rstrip(";")):
            taken.update(_on_card(*share))
    return taken


def _asked(pod: Json) -> Amounts:
    (container,) = pod["spec"]["containers"]
    stated = container["resources"].get("requests", {}) | container["resources"]["limits"]
    stated = {GPU: _by_dra(pod)} | stated
    return Counter({name: int(text) for name, text in stated.items() if name != "memory"})


def _by_dra(item: Json) -> int:
    return int(item["metadata"].get("annotations", {}).get(DRA_GPUS, 0))


def _cards(node: Json) -> list[Json]:
    return orjson.loads(node["metadata"].get("annotations", {}).get(REGISTER, "[]"))


def _on_card(card: str, mib: int, cores: int) -> dict[str, int]:
    return {f"MiB of {card}": mib, f"cores of {card}": cores}
