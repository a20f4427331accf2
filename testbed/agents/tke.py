"""TKE's gpu-manager: it guesses the pod from the number of cores, and picks the cards itself."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from testbed.agents.kubelet import Kubelet, limits
from testbed.api import Api
from testbed.manifests import Json, node, pod

CORES, MEMORY = "tencent.com/vcuda-core", "tencent.com/vcuda-memory"
INDEXES = "tencent.com/predicate-gpu-idx-"
TIME, ASSIGNED = "tencent.com/predicate-time", "tencent.com/gpu-assigned"
CARD_UNITS = 64
"""Of 256 MiB."""


class Booking(NamedTuple):
    cards: list[int]
    cores: int
    units: int


def tke_container(name: str, cores: int = 0, units: int = 0) -> Json:
    asked = {CORES: cores, MEMORY: units}
    stated = {resource: str(amount) for resource, amount in asked.items() if amount}
    return {"name": name, "image": "none", "resources": {"limits": stated}}


def tke_pod(name: str, cores: int, units: int = 16) -> Json:
    return pod(name, containers=[tke_container("main", cores, units)])


class TkeAgent(Kubelet):
    """Creates its node. Its best-linked cards are the last, which no scheduler would expect."""

    def __init__(self, api: Api, name: str = "n1", cards: int = 2) -> None:
        super().__init__(api, name)
        self.processes = Counter[int]()
        """On each card. They break ties."""
        self._cards = range(cards)
        self._booked: dict[str, dict[int, Booking]] = {}
        """By the pod's UID and the container's position."""
        manifest = node(name, gpus=0)
        for room in ("capacity", "allocatable"):
            manifest["status"][room] |= {CORES: str(100 * cards), MEMORY: str(CARD_UNITS * cards)}
        api.create(manifest)

    def serves(self, resource: str) -> bool:
        return resource in (CORES, MEMORY)

    def allocate(self, resource: str, count: int) -> Json:
        if resource == MEMORY:
            return {}
        guess, position = self._guess(count)
        metadata, units = guess["metadata"], limits(guess["spec"]["containers"][position])[MEMORY]
        annotations = metadata.get("annotations", {})
        predicated = bool(units) and TIME in annotations and ASSIGNED in annotations
        booking = self._pick_share(count, units) if count < 100 else self._pick_whole(count // 100)
        named = annotations.get(f"{INDEXES}{position}")
        if count < 100 and predicated and named != str(booking.cards[0]):
            raise self.violation(f"{metadata['name']} names {named}, not {booking.cards[0]}")
        self._booked.setdefault(metadata["uid"], {})[position] = booking
        if not predicated:
            self._publish(guess, "false")
        return {"cards": booking.cards, "for": (metadata["uid"], position)}

    def start(self, pod: Json) -> None:
        name = pod["metadata"]["name"]
        for position, container in enumerate(pod["spec"]["containers"]):
            grant = self.grants[name].get(container["name"])
            if grant and grant["for"] != (pod["metadata"]["uid"], position):
                raise self.violation(f"{name} got the cards of another container")
        if pod["metadata"]["uid"] in self._booked:
            self._publish(pod, "true")

    def tick(self) -> None:
        self._booked = {uid: each for uid, each in self._booked.items() if uid in self.admitted}

    def _guess(self, cores: int) -> tuple[Json, int]:
        unserved = [
            (each, position)
            for each in sorted(self.pods(), key=_time_ns)
            if each["status"]["phase"] == "Pending"
            and each["metadata"].get("annotations", {}).get(ASSIGNED, "false") == "false"
            for position, container in enumerate(each["spec"]["containers"])
            if limits(container)[CORES]
            and position not in self._booked.get(each["metadata"]["uid"], ())
        ]
        if len(names := {each["metadata"]["name"] for each, _ in unserved}) > 1:
            self.violation(f"{sorted(names)} are in flight at once")
        for each, position in unserved:
            if limits(each["spec"]["containers"][position])[CORES] == cores:
                return each, position
        raise self.violation(f"no pod waits for {cores} cores")

    def _free(self, card: int) -> tuple[int, int]:
        held = [
            each for pod in self._booked.values() for each in pod.values() if card in each.cards
        ]
        cores, units = sum(each.cores for each in held), sum(each.units for each in held)
        return 100 - cores, CARD_UNITS - units

    def _pick_share(self, cores: int, units: int) -> Booking:
        for card in sorted(self._cards, key=lambda card: (self._free(card), self.processes[card])):
            free_cores, free_units = self._free(card)
            if free_cores >= cores and free_units >= units:
                return Booking([card], cores, units)
        raise self.violation(f"no card has {cores} cores and {units} units free")

    def _pick_whole(self, count: int) -> Booking:
        idle = [card for card in self._cards if self._free(card)[0] == 100]
        if len(idle) < count:
            raise self.violation(f"{count} cards are asked for, and {len(idle)} are idle")
        return Booking(idle[-count:], 100, CARD_UNITS)

    def _publish(self, pod: Json, assigned: str) -> None:
        indexes = {
            f"{INDEXES}{position}": ",".join(map(str, booking.cards))
            for position, booking in self._booked[pod["metadata"]["uid"]].items()
        }
        self.annotate(pod, indexes | {ASSIGNED: assigned})


def _time_ns(pod: Json) -> int:
    metadata = pod["metadata"]
    created = datetime.fromisoformat(metadata["creationTimestamp"])
    return int(metadata.get("annotations", {}).get(TIME, created.timestamp() * 1e9))
