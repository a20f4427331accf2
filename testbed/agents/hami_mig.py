"""An emulation of HAMi 2.10's device plugin in MIG mode, on made-up A100s of 40 GB.

It follows the plugin's source, and has never been compared with the plugin on a GPU.
"""

import json
from collections import Counter

from testbed.agents.hami import (
    CARD_SLOTS,
    MEMORY,
    REGISTER,
    HamiAgent,
    Share,
    card_uuids,
)
from testbed.agents.kubelet import containers
from testbed.api import Api
from testbed.manifests import Json, node

INSTANCES = "hami.io/vgpu-mig-allocations"
CARD_MIB = 40960


def _profile(name: str, mib: int, cores: int, size: int, *starts: int) -> Json:
    placements = [{"start": start, "size": size} for start in starts]
    figures = {"memoryMB": mib, "core": cores, "sliceCount": int(name[0])}
    return {"name": name, **figures, "placements": placements}


# Those that HAMi's chart allows.
PROFILES = [
    _profile("1g.5gb", 4864, 15, 1, *range(7)),
    _profile("2g.10gb", 9856, 29, 2, 0, 2, 4),
    _profile("3g.20gb", 19968, 43, 4, 0, 4),
    _profile("7g.40gb", 40192, 100, 8, 0),
]
CARD = {
    "count": 7,
    "devmem": CARD_MIB,
    "devcore": 100,
    "type": "NVIDIA A100-SXM4-40GB",
    "mode": "mig",
    "migProfiles": PROFILES,
    "health": True,
}

Instance = tuple[str, str, int, int]
"""A card's UUID, a profile, and its start and size."""


class HamiMigAgent(HamiAgent):
    def __init__(self, api: Api, name: str = "n1", cards: int = 1) -> None:
        super().__init__(api, name, cards)
        self.instances: dict[Instance, str] = {}
        """Those that exist, each with the uid of the pod that it was made for."""

    def manifest(self, cards: int) -> Json:
        uuids = card_uuids(self.node, cards)
        register = [{"id": uuid, "index": index, **CARD} for index, uuid in enumerate(uuids)]
        # The kubelet is offered the usual split, whatever the cards register.
        manifest = node(self.node, gpus=cards * CARD_SLOTS)
        manifest["metadata"]["annotations"] = {REGISTER: json.dumps(register)}
        return manifest

    def prepare(self, holder: Json, position: int, shares: list[Share]) -> Json:
        name, uid = holder["metadata"]["name"], holder["metadata"]["uid"]
        listed = _allocations(holder)
        own = [each for each in listed if each["containerIndex"] == position]
        own.sort(key=lambda each: each["deviceIndex"])
        if len({(each["containerIndex"], each["deviceIndex"]) for each in listed}) < len(listed):
            raise self.violation(f"{name} lists a device twice")
        if [each["gpuUUID"] for each in own] != [uuid for uuid, *_ in shares]:
            raise self.violation(f"{name} has the cards {shares}, and the instances {own}")
        self._destroy_unused()
        for each, (_, mib, cores) in zip(own, shares, strict=True):
            profile = next((p for p in PROFILES if p["name"] == each["profile"]), None)
            if profile is None or each["placement"] not in profile["placements"]:
                raise self.violation(f"{name} has an instance that no card can make: {each}")
            if (mib, cores) != (profile["memoryMB"], profile["core"]):
                self.violation(f"{name} is not charged for its {each['profile']}")
            self._create(_instance(each), name, uid)
            start = each["placement"]["start"]
            each |= {
                "migUUID": f"MIG-{uid}-{start}",
                "gpuInstanceID": start,
                "computeInstanceID": 0,
            }
        self.annotate(holder, {INSTANCES: json.dumps(listed)})
        return {"instances": list(map(_instance, own))}

    def _create(self, instance: Instance, name: str, uid: str) -> None:
        """The plugin hands out an instance that exists already, whoever has it."""
        card, _, start, size = instance
        for other, owner in self.instances.items():
            overlaps = other[0] == card and other[2] < start + size and start < other[2] + other[3]
            if overlaps and (other, owner) != (instance, uid):
                raise self.violation(f"{name}'s {instance} overlaps {other}")
        self.instances[instance] = uid

    def _destroy_unused(self) -> None:
        live = {
            (_instance(each), pod["metadata"]["uid"])
            for pod in self.pods()
            if pod["status"]["phase"] not in ("Succeeded", "Failed")
            for each in _allocations(pod)
        }
        self.instances = dict(self.instances.items() & live)

    def check_request(self, name: str, asked: Counter[str], shares: list[Share]) -> None:
        if any(mib < (asked[MEMORY] or PROFILES[-1]["memoryMB"]) for _, mib, _ in shares):
            self.violation(f"{name} asks for {dict(asked)}, and got {shares}")

    def check_cards(self, added: list[Share]) -> None:
        """Instances that do not overlap cannot overbook a card."""

    def start(self, pod: Json) -> None:
        super().start(pod)
        name, running = pod["metadata"]["name"], set[Instance]()
        for container in containers(pod):
            given = self.grants[name].get(container["name"], {}).get("instances", [])
            if len(running.union(given)) < len(running) + len(given):
                self.violation(f"containers of {name} use one instance at the same time")
            if container in pod["spec"]["containers"] or "restartPolicy" in container:
                running.update(given)


def _allocations(pod: Json) -> list[Json]:
    return list(json.loads(pod["metadata"].get("annotations", {}).get(INSTANCES, "[]")))


def _instance(allocation: Json) -> Instance:
    placement = allocation["placement"]
    return allocation["gpuUUID"], allocation["profile"], placement["start"], placement["size"]
