"""Nebuly's device plugin with its config-manager, and nos's gpu-agent."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import yaml

from testbed.agents.kubelet import kubelets
from testbed.agents.nos_node import Device, NosAgent, Profiles
from testbed.api import Api, ApiError
from testbed.manifests import GPU, Json

NAMESPACE, CONFIG_MAP = "nebuly-nvidia", "nos-device-plugin-configs"
CONFIG_LABEL = "nvidia.com/device-plugin.config"
CARD_GB = 40
_UNSLICED = {"version": "v1", "flags": {"migStrategy": "none"}}


class MpsAgent(NosAgent):
    kind, resource_prefix = "mps", "nvidia.com/gpu-"

    def __init__(self, api: Api, name: str, *cards: Profiles) -> None:
        super().__init__(api, name, len(cards))
        _install_chart(api)
        self._key, self._whole_cards = "default", 0
        if any(cards):
            # As nos's own partitioner would have left it, which cannot serve a longer name.
            self._key = self.manifest["metadata"]["labels"][CONFIG_LABEL] = f"{name}-1768471200"
            api.patch("ConfigMap", CONFIG_MAP, {"data": {self._key: _config(cards)}}, NAMESPACE)
        self._load(configs(api)[self._key])
        self.register()

    def resources(self) -> dict[str, str]:
        return super().resources() | {GPU: str(self._whole_cards)}

    def allocate(self, resource: str, count: int) -> Json:
        if resource == GPU or count > 1:
            self.violations.append(f"a container got {count} {resource} on an MPS node")
        grant = super().allocate(resource, count)
        self._check_memory(self.used)
        return grant

    def follow_plan(self, metadata: Json) -> None:
        # Only a change of the label makes the plugin read its configuration again.
        if (key := metadata["labels"].get(CONFIG_LABEL, "default")) == self._key:
            return
        text = configs(self.api).get(key)
        if text is None:
            # The node may have been read just before its label moved on.
            if self.api.get("Node", self.node)["metadata"]["labels"].get(CONFIG_LABEL) == key:
                self.violations.append(f"the label names {key}, which the ConfigMap lacks")
            return
        self._key = key
        self.check_nobody_waits()
        self._load(text)
        if self.failing:
            self.offered = set()

    def _load(self, text: str) -> None:
        config = yaml.safe_load(text)
        assert config["version"] == "v1"
        items = config["sharing"]["mps"]["resources"] if "sharing" in config else None
        assert items != [], "no resources specified"
        self.offered = set()
        for item in items or ():
            profile = f"{item['memoryGB']}gb"
            assert (item["name"], item["rename"]) == (GPU, f"gpu-{profile}")
            # A slice's id is its card, size and number, so it outlives a restart.
            self.offered |= {
                Device(range(self.card_count)[int(card)], profile, replica)
                for card in item["devices"]
                for replica in range(item["replicas"])
            }
        # Each item puts the cards that it does not name on offer as whole ones, sliced or not.
        named = [set(item["devices"]) for item in items or ()]
        self._whole_cards = self.card_count - len(set.intersection(*named) if named else ())
        self._check_memory(self.offered)

    def _check_memory(self, slices: set[Device]) -> None:
        for card in range(self.card_count):
            total = sum(_gigabytes(each.profile) for each in slices if each.card == card)
            if total > CARD_GB:
                self.violations.append(f"card {card} has {CARD_GB} GB, and slices of {total} GB")


@contextmanager
def mps_node(api: Api, name: str, *cards: Profiles) -> Iterator[MpsAgent]:
    agent = MpsAgent(api, name, *cards)
    with kubelets(agent):
        yield agent


def configs(api: Api) -> dict[str, str]:
    return dict(api.get("ConfigMap", CONFIG_MAP, NAMESPACE)["data"])


def _install_chart(api: Api) -> None:
    if any(each["metadata"]["labels"].get("chart") == CONFIG_MAP for each in api.list("Namespace")):
        return
    with suppress(ApiError):
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    api.patch("Namespace", NAMESPACE, {"metadata": {"labels": {"chart": CONFIG_MAP}}})
    metadata = {"name": CONFIG_MAP, "namespace": NAMESPACE}
    data = {"default": yaml.safe_dump(_UNSLICED)}
    api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})


def _config(cards: tuple[Profiles, ...]) -> str:
    items = [
        {"name": GPU, "rename": f"gpu-{profile}", "memoryGB": _gigabytes(profile)}
        | {"devices": [str(card)], "replicas": count}
        for card, profiles in enumerate(cards)
        for profile, count in profiles.items()
    ]
    return yaml.safe_dump(_UNSLICED | {"sharing": {"mps": {"resources": items}}})


def _gigabytes(profile: str) -> int:
    return int(profile.removesuffix("gb"))
