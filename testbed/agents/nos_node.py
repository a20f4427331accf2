"""What nos's two agents share: a device plugin's slices, and the annotations that report them."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from testbed.agents.kubelet import AllocateError, Kubelet
from testbed.api import Api
from testbed.manifests import Json, node, pod

NOS = "nos.nebuly.com/"
# The kubelet publishes what the plugin offers later than the agent reports it.
ALLOCATABLE_LAG_ROUNDS = 3

Profiles = Mapping[str, int]
"""One card's slices, such as `{"1g.5gb": 7}`."""


class Device(NamedTuple):
    card: int
    profile: str
    place: int
    """A MIG instance's first position, or an MPS replica's number."""


class NosAgent(Kubelet):
    """Creates its node, with A100 cards of 40 GB."""

    kind: str
    resource_prefix: str

    def __init__(self, api: Api, name: str, card_count: int) -> None:
        super().__init__(api, name)
        self.card_count = card_count
        self.offered: set[Device] = set()
        self.used: set[Device] = set()
        self.stuck = False
        """It neither reads plans nor answers them."""
        self.failing = False
        """It takes the old slices away, and cannot make the new ones."""
        self.publishing = True
        """Whether the kubelet updates the node's allocatable resources."""
        self._unpublished: deque[dict[str, str]] = deque(maxlen=ALLOCATABLE_LAG_ROUNDS)
        labels = {
            f"{NOS}gpu-partitioning": self.kind,
            "kubernetes.io/hostname": name[-63:],
            "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB",
            "nvidia.com/gpu.count": str(card_count),
            "nvidia.com/gpu.memory": "40960",
        }
        self.manifest = node(name, gpus=0, labels=labels)

    def follow_plan(self, metadata: Json) -> None:
        raise NotImplementedError

    def geometry(self) -> list[dict[str, int]]:
        """What the plugin offers on each card."""
        return [
            dict(Counter(each.profile for each in self.offered if each.card == card))
            for card in range(self.card_count)
        ]

    def allocate(self, resource: str, count: int) -> Json:
        # A real kubelet's choice is arbitrary. The last ones are the most awkward.
        free = sorted(
            (each for each in self.offered - self.used if self._resource(each) == resource),
            reverse=True,
        )
        if len(free) < count:
            self.violations.append(f"a pod wants {count} {resource}, and {len(free)} exist")
            raise AllocateError(self.violations[-1])
        self.used.update(free[:count])
        return {resource: free[:count]}

    def release(self, pod: Json) -> None:
        for grant in self.grants[pod["metadata"]["name"]].values():
            self.used.difference_update(*grant.values())

    def tick(self) -> None:
        seen = self.api.get("Node", self.node)
        if not self.stuck:
            self.follow_plan(seen["metadata"])
            old = seen["metadata"].get("annotations", {})
            gone = {key: None for key in old if key.startswith(f"{NOS}status-")}
            if changes := _changes(old, gone | self.status()):
                self.api.patch("Node", self.node, {"metadata": {"annotations": changes}})
        self._unpublished.append(self.resources())
        old = seen["status"]["allocatable"]
        # The kubelet keeps the name of a resource that has gone.
        gone = {name: "0" for name in old if name.startswith("nvidia.com/")}
        if self.publishing and (changes := _changes(old, gone | self._unpublished[0])):
            room = {"capacity": changes, "allocatable": changes}
            self.api.patch("Node", self.node, {"status": room}, subresource="status")

    def status(self) -> dict[str, str]:
        """A slice counts as used even if the plugin no longer offers it."""
        counts = Counter(
            f"{NOS}status-gpu-{each.card}-{each.profile}-{'used' if each in self.used else 'free'}"
            for each in self.offered | self.used
        )
        return {key: str(count) for key, count in counts.items()}

    def resources(self) -> dict[str, str]:
        counts = Counter(map(self._resource, self.offered))
        return {name: str(count) for name, count in counts.items()}

    def register(self, annotations: Mapping[str, str] = {}) -> None:
        self._unpublished.append(self.resources())
        self.manifest["metadata"]["annotations"] = self.status() | dict(annotations)
        for room in ("capacity", "allocatable"):
            self.manifest["status"][room] |= self.resources()
        self.api.create(self.manifest)

    def check_nobody_waits(self) -> None:
        """The plugin restarts, and the kubelet fails a pod that it admits meanwhile."""
        for each in self.pods():
            metadata = each["metadata"]
            if each["status"]["phase"] == "Pending" and metadata["uid"] not in self.admitted:
                self.violations.append(f"cut anew before {metadata['name']} was admitted")

    def _resource(self, device: Device) -> str:
        return self.resource_prefix + device.profile


def slice_pod(name: str, resource: str, **fields: object) -> Json:
    """A pod that asks for one slice, such as `mig-1g.5gb` or `gpu-10gb`."""
    built = pod(name, gpus=0, **fields)
    built["spec"]["containers"][0]["resources"]["limits"][f"nvidia.com/{resource}"] = "1"
    return built


def _changes(old: Json, new: Json) -> Json:
    return {key: value for key, value in new.items() if old.get(key) != value}
