"""nos's mig-agent, on cards whose instances have positions."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from testbed.agents.kubelet import kubelets
from testbed.agents.nos_node import NOS, Device, NosAgent, Profiles
from testbed.api import Api
from testbed.manifests import Json

# How many of an A100-40's eight memory positions each profile takes, and where it may start.
SHAPES = {
    "1g.5gb": (1, (0, 1, 2, 3, 4, 5, 6)),
    "1g.10gb": (2, (0, 2, 4, 6)),
    "2g.10gb": (2, (0, 2, 4)),
    "3g.20gb": (4, (0, 4)),
    "4g.20gb": (4, (0,)),
    "7g.40gb": (8, (0,)),
}
SPEC_KEY = re.compile(rf"{NOS}spec-gpu-(\d+)-([^-]+)")


class MigAgent(NosAgent):
    kind, resource_prefix = "mig", "nvidia.com/mig-"

    def __init__(self, api: Api, name: str, *cards: Profiles) -> None:
        super().__init__(api, name, len(cards))
        self._plan = "1768471200"
        self._last_attempt: object = None
        spec = {f"{NOS}spec-partitioning-plan": self._plan}
        for card, profiles in enumerate(cards):
            self.offered |= _placed(card, Counter(profiles), set()) or set()
            spec |= {f"{NOS}spec-gpu-{card}-{each}": str(n) for each, n in profiles.items()}
        assert self.geometry() == list(cards), "no card can be cut like that"
        self.manifest["metadata"]["labels"] |= {
            "nvidia.com/mig.capable": "true",
            "nvidia.com/mig.strategy": "mixed",
        }
        self.register(spec)

    def status(self) -> dict[str, str]:
        # Whether or not the plan could be carried out.
        return super().status() | {f"{NOS}status-partitioning-plan": self._plan}

    def follow_plan(self, metadata: Json) -> None:
        annotations = metadata.get("annotations", {})
        self._plan = annotations.get(f"{NOS}spec-partitioning-plan", "")
        # A card that the spec leaves out loses its free instances.
        spec = [Counter[str]() for _ in range(self.card_count)]
        for key, count in annotations.items():
            if found := SPEC_KEY.fullmatch(key):
                spec[int(found[1])][found[2]] = int(count)
        # A plan that failed is tried again whenever a pod comes or goes.
        attempt = spec, set(self.used), self.failing
        if list(map(dict, spec)) != self.geometry() and attempt != self._last_attempt:
            self._last_attempt = attempt
            self.check_nobody_waits()
            for card, wanted in enumerate(spec):
                self._cut(card, wanted)
        if list(map(dict, spec)) == self.geometry():
            self._last_attempt = None

    def _cut(self, card: int, wanted: Counter[str]) -> None:
        present = {each for each in self.offered if each.card == card}
        used = present & self.used
        if _placed(card, wanted, set()) is None:
            self.violations.append(f"card {card} cannot hold {dict(wanted)}")
        if _profiles(used) - wanted:
            self.violations.append(f"{dict(wanted)} drops a used instance of card {card}")
        if not wanted - _profiles(present):
            for profile, surplus in (_profiles(present) - wanted).items():
                free = sorted(each for each in present - used if each.profile == profile)
                self.offered.difference_update(free[:surplus])
            return
        # To add any, it deletes all free instances, and then makes all that are missing or none.
        self.offered -= present - used
        if not self.failing:
            self.offered |= _placed(card, wanted - _profiles(used), used) or set()


@contextmanager
def mig_node(api: Api, name: str, *cards: Profiles) -> Iterator[MigAgent]:
    agent = MigAgent(api, name, *cards)
    with kubelets(agent):
        yield agent


def _placed(card: int, missing: Counter[str], standing: set[Device]) -> set[Device] | None:
    """The standing instances, with the missing ones around them if there is a way."""
    if not missing:
        return standing
    if not missing.keys() <= SHAPES.keys():
        return None
    profile = max(missing, key=SHAPES.__getitem__)
    taken = {position for each in standing for position in _positions(each)}
    rest = missing - Counter([profile])
    for start in SHAPES[profile][1]:
        new = Device(card, profile, start)
        if taken.isdisjoint(_positions(new)) and (found := _placed(card, rest, standing | {new})):
            return found
    return None


def _positions(instance: Device) -> range:
    return range(instance.place, instance.place + SHAPES[instance.profile][0])


def _profiles(instances: set[Device]) -> Counter[str]:
    return Counter(each.profile for each in instances)
