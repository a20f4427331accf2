"""HAMi's device plugin: it serves the pod that the node's lock names, whichever pod has come."""

import json
import re
from collections import Counter

from testbed.agents.kubelet import AllocateError, Kubelet, containers, limits, unless_gone
from testbed.api import Api
from testbed.manifests import GPU, Json, node, pod

LOCK = "hami.io/mutex.lock"
NODE = "hami.io/vgpu-node"
REGISTER = "hami.io/node-nvidia-register"
PHASE = "hami.io/bind-phase"
TO_ALLOCATE = "hami.io/vgpu-devices-to-allocate"
ALLOCATED = "hami.io/vgpu-devices-allocated"
MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"
CARD_MIB, CARD_SLOTS = 16384, 10

# What Go parses as RFC 3339, then the namespace and the name.
_LOCK = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d),([^,]+),([^,]+)")

Share = tuple[str, int, int]
"""A card's UUID, MiB and cores."""


def hami_container(name: str, cards: int = 1, mib: int = 0, cores: int = 0, **fields: str) -> Json:
    asked = {GPU: cards, MEMORY: mib, CORES: cores}
    stated = {resource: str(amount) for resource, amount in asked.items() if amount}
    return {"name": name, "image": "none", "resources": {"limits": stated}, **fields}


def hami_pod(name: str, cards: int = 1, mib: int = 4096, cores: int = 25) -> Json:
    return pod(name, containers=[hami_container("main", cards, mib, cores)])


def hami_node(name: str, cards: int) -> Json:
    alike = {"count": CARD_SLOTS, "devmem": CARD_MIB, "devcore": 100, "health": True}
    register = [
        {"id": uuid, "index": index, "type": "NVIDIA-Tesla T4", "mode": "hami-core", **alike}
        for index, uuid in enumerate(card_uuids(name, cards))
    ]
    manifest = node(name, gpus=cards * CARD_SLOTS)
    manifest["metadata"]["annotations"] = {REGISTER: json.dumps(register)}
    return manifest


class HamiAgent(Kubelet):
    """Creates its node, whose cards are `GPU-<node>-<index>`."""

    def __init__(self, api: Api, name: str = "n1", cards: int = 2) -> None:
        super().__init__(api, name)
        self.fails: set[str] = set()
        """The names of pods for which the plugin meets an error of its own."""
        self.uuids = card_uuids(name, cards)
        self._booked: dict[str, list[Share]] = {}
        api.create(self.manifest(cards))

    def manifest(self, cards: int) -> Json:
        return hami_node(self.node, cards)

    @property
    def lock(self) -> str | None:
        annotations = self.api.get("Node", self.node)["metadata"]["annotations"]
        return annotations.get(LOCK)

    @lock.setter
    def lock(self, value: str | None) -> None:
        self.api.patch("Node", self.node, {"metadata": {"annotations": {LOCK: value}}})

    def serves(self, resource: str) -> bool:
        return resource == GPU

    def allocate(self, resource: str, count: int) -> Json:
        holder = self._holder()
        entries = holder["metadata"].get("annotations", {}).get(TO_ALLOCATE, "").split(";")
        position = next((position for position, entry in enumerate(entries) if entry), None)
        shares = [] if position is None else shares_in(entries[position])
        if position is None or len(shares) != count:
            self._finish(holder, "failed")
            raise self.violation(f"{count} cards are asked for, and the annotation has {shares}")
        if holder["metadata"]["name"] in self.fails:
            self._finish(holder, "failed")
            raise AllocateError("a card fell off the bus")
        try:
            prepared = self.prepare(holder, position, shares)
        except AllocateError:
            self._finish(holder, "failed")
            raise
        entries[position] = ""
        self.annotate(holder, {TO_ALLOCATE: ";".join(entries)})
        if not any(entries):
            self._finish(holder, "success")
        return {"shares": shares, "for": (holder["metadata"]["uid"], position), **prepared}

    def prepare(self, holder: Json, position: int, shares: list[Share]) -> Json:
        """Make the devices of the container at this position. Shares need none."""
        return {}

    def start(self, pod: Json) -> None:
        """Check what the real plugin takes on trust."""
        metadata, lasting = pod["metadata"], []
        name, annotations = metadata["name"], metadata["annotations"]
        if {annotations.get(NODE), metadata.get("labels", {}).get(NODE)} != {self.node}:
            self.violation(f"{name} lacks the annotation or the label {NODE}")
        if not all(
            annotations.get(f"hami.io/{key}-time", "").isdigit() for key in ("vgpu", "bind")
        ):
            self.violation(f"{name} lacks its times")
        for position, container in enumerate(containers(pod)):
            if grant := self.grants[name].get(container["name"]):
                shares = grant["shares"]
                if grant["for"] != (metadata["uid"], position):
                    self.violation(f"{name} got the cards of another container")
                elif shares != shares_in(annotations[ALLOCATED].split(";")[position]):
                    self.violation(f"{name} got other cards than it is charged for")
                self.check_request(name, limits(container), shares)
                self.check_cards(lasting + shares)
                if container in pod["spec"]["containers"] or "restartPolicy" in container:
                    lasting += shares
        self._booked[metadata["uid"]] = lasting

    def release(self, pod: Json) -> None:
        self._booked.pop(pod["metadata"]["uid"], None)

    def _holder(self) -> Json:
        if not (lock := _LOCK.fullmatch(self.lock or "")):
            raise self.violation(f"a pod came while the lock was {self.lock!r}")
        for each in self.pods():
            if (each["metadata"]["namespace"], each["metadata"]["name"]) == lock.groups():
                if each["metadata"].get("annotations", {}).get(PHASE) != "allocating":
                    self.violation(f"{lock[2]} holds the lock, but is not allocating")
                return each
        raise self.violation(f"a pod came while the lock named {lock[2]}, which is not here")

    def _finish(self, holder: Json, phase: str) -> None:
        self.annotate(holder, {PHASE: phase})
        # The scheduler may have seen the phase, and taken the lock for its next pod.
        with unless_gone():
            current = self.api.get("Node", self.node)["metadata"]
            if current["annotations"].get(LOCK, "").endswith(f",{holder['metadata']['name']}"):
                unlock = {
                    "annotations": {LOCK: None},
                    "resourceVersion": current["resourceVersion"],
                }
                self.api.patch("Node", self.node, {"metadata": unlock})

    def check_request(self, name: str, asked: Counter[str], shares: list[Share]) -> None:
        mib = asked[MEMORY] or CARD_MIB
        cores = asked[CORES] or (0 if asked[MEMORY] else 100)
        distinct = {uuid for uuid, *_ in shares} & set(self.uuids)
        if len(distinct) != len(shares) or {share[1:] for share in shares} != {(mib, cores)}:
            self.violation(f"{name} asks for {dict(asked)}, and got {shares}")

    def check_cards(self, added: list[Share]) -> None:
        shares = added + [share for booked in self._booked.values() for share in booked]
        for uuid in self.uuids:
            on_card = [share[1:] for share in shares if share[0] == uuid]
            mib, cores = sum(mib for mib, _ in on_card), sum(cores for _, cores in on_card)
            if len(on_card) > CARD_SLOTS or mib > CARD_MIB or cores > 100:
                self.violation(f"{uuid} is overbooked: {on_card}")


def card_uuids(node: str, cards: int) -> list[str]:
    return [f"GPU-{node}-{index}" for index in range(cards)]


def shares_in(entry: str) -> list[Share]:
    cards = [card.split(",") for card in entry.split(":") if card]
    return [(uuid, int(mib), int(cores)) for uuid, kind, mib, cores in cards if kind == "NVIDIA"]
