"""NVIDIA's device plugin and container runtime: whole cards, replicas and static MIG."""

import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import yaml

from testbed.agents.kubelet import Kubelet, containers, kubelets, limits
from testbed.api import Api
from testbed.manifests import GPU, Json, node, pod

PREREQUISITES = Path(__file__).parents[2] / "deploy/fractions.yaml"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"
RESERVED_CARD = "headrace.io/reserved-card"
CARD_MIB = 40_000

_ANNOTATION_FIELD = re.compile(r"metadata\.annotations\['(.+)'\]")
_CDI_PREFIX = "k8s.device-plugin.nvidia.com/gpu="
_UUID_QUERY = "nvidia-smi --query-gpu=uuid --format=csv,noheader >/dev/termination-log"


class NvidiaNode(Kubelet):
    """Creates its node. With `replicas` or `mig` it only counts; otherwise it tracks each card.

    `mig` gives the instances of a node with the mixed strategy, such as `{"1g.5gb": 7}`.
    """

    def __init__(
        self, api: Api, name: str, cards: int = 2, replicas: int = 1, mig: Mapping[str, int] = {}
    ) -> None:
        super().__init__(api, name)
        self.uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}.{n}')}" for n in range(cards)]
        self.preference = self.uuids[::-1]
        """The order in which it hands out free cards."""
        self.environments: dict[str, dict[str, dict[str, str]]] = {}
        """Of the pods that have started, by the names of the pod and the container."""
        self.broken_driver = False
        """Then nvidia-smi fails."""
        self._tracks_cards = replicas == 1 and not mig
        self._held: dict[str, list[str]] = {}
        self._shares: dict[str, dict[str, Fraction]] = {}
        self._working: set[str] = set()
        """The pods that compute on the cards that they hold. All three go by UID."""
        api.create(_node(name, cards, replicas, mig))

    def cards_of(self, pod: str, container: str = "main") -> list[str]:
        """The UUIDs that the container sees, or none if it has not started."""
        listed = self.environments.get(pod, {}).get(container, {}).get(VISIBLE, "")
        if listed == "all":
            return self.uuids
        return [each.removeprefix(_CDI_PREFIX) for each in listed.split(",") if each]

    def _admit(self, pod: Json) -> None:
        super()._admit(pod)
        uid = pod["metadata"]["uid"]
        if uid not in self.admitted or not self._tracks_cards:
            return
        taken = {card for cards in self._held.values() for card in cards}
        free = [card for card in self.preference if card not in taken]
        held = self._held[uid] = []
        for container in containers(pod):
            if count := limits(container)[GPU]:
                cards, passing = free[:count], container not in pod["spec"]["containers"]
                self.grants[pod["metadata"]["name"]][container["name"]][VISIBLE] = ",".join(cards)
                held += cards
                # Later containers get the cards of an init container first.
                free = free if passing and "restartPolicy" not in container else free[count:]

    def start(self, pod: Json) -> None:
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self.environments[name] = {
            each["name"]: self._resolve(pod, each) for each in containers(pod)
        }
        inits = [self._run_init(name, each) for each in pod["spec"].get("initContainers", ())]
        if inits:
            self._set_status(pod, initContainerStatuses=inits)
        shares = self._shares[uid] = {}
        for container in containers(pod):
            if not limits(container)[GPU]:
                portion = self.environments[name][container["name"]].get("GPU_PORTION") or "1"
                shares |= dict.fromkeys(self.cards_of(name, container["name"]), Fraction(portion))
            elif container in pod["spec"]["containers"] and not _only_sleeps(container):
                self._working.add(uid)
        self._check(name, uid)

    def release(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        self._held.pop(uid, None)
        self._shares.pop(uid, None)
        self._working.discard(uid)

    def _resolve(self, pod: Json, container: Json) -> dict[str, str]:
        granted = self.grants[pod["metadata"]["name"]].get(container["name"], {})
        variables = {VISIBLE: granted[VISIBLE]} if VISIBLE in granted else {}
        for each in container.get("env", ()):
            path = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            if field := _ANNOTATION_FIELD.fullmatch(path):
                variables[each["name"]] = pod["metadata"].get("annotations", {}).get(field[1], "")
            else:
                variables[each["name"]] = each.get("value", "")
        return variables

    def _run_init(self, pod: str, container: Json) -> Json:
        ending: Json = {"exitCode": 0}
        if container.get("command") == ["sh", "-c", _UUID_QUERY]:
            seen = "".join(f"{card}\n" for card in self.cards_of(pod, container["name"]))
            failure = {"exitCode": 9, "message": "NVIDIA-SMI has failed\n"}
            ending |= failure if self.broken_driver else {"message": seen}
        identity = {"name": container["name"], "image": container["image"], "imageID": ""}
        return identity | {"ready": True, "restartCount": 0, "state": {"terminated": ending}}

    def _check(self, name: str, uid: str) -> None:
        """Of the cards that this pod has just begun to use."""
        shared = Counter[str]()
        for shares in self._shares.values():
            shared.update(shares)
        whole = {card for each in self._working for card in self._held.get(each, ())}
        held = {card for cards in self._held.values() for card in cards}
        for card in {*self._shares[uid], *self._held.get(uid, ())} & shared.keys():
            if card in whole:
                self.violations.append(f"with {name}, {card} is both shared and used whole")
            elif card not in held:
                self.violations.append(f"{name} shares {card}, which nothing reserves")
            if shared[card] > 1:
                self.violations.append(f"with {name}, {card} is shared {shared[card]} times over")


@contextmanager
def nvidia_node(api: Api, name: str = "n1", **layout: object) -> Iterator[NvidiaNode]:
    """Create and run a node that is ready for fractions. The block fails on any violation."""
    prepare_for_fractions(api)
    agent = NvidiaNode(api, name, **layout)
    with kubelets(agent):
        yield agent
    assert agent.violations == []


def prepare_for_fractions(api: Api) -> None:
    """Apply what deploy/ ships for them, where it is missing."""
    for item in yaml.safe_load_all(PREREQUISITES.read_text()):
        present = {each["metadata"]["name"] for each in api.list(item["kind"])}
        if item["metadata"]["name"] not in present:
            api.create(item)


def fraction_pod(name: str, annotations: Mapping[str, str], **fields: object) -> Json:
    """A pod that asks by these annotations, and sets the variables itself."""
    manifest = pod(name, gpus=0, **fields)
    manifest["metadata"]["annotations"] = dict(annotations)
    manifest["spec"]["containers"][0]["env"] = [
        {"name": each, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}}
        for each, key in (
            (VISIBLE, "headrace.io/gpu-uuids"),
            ("GPU_PORTION", "headrace.io/gpu-portion"),
        )
    ]
    return manifest


def reservations(api: Api) -> dict[int, Json]:
    """Headrace's reservation pods, by card. For a cluster where one node has them."""
    found = api.request("GET", f"/api/v1/pods?labelSelector={RESERVED_CARD}")["items"]
    return {int(each["metadata"]["labels"][RESERVED_CARD]): each for each in found}


def _only_sleeps(container: Json) -> bool:
    return container.get("command") == ["sleep", "infinity"]


def _node(name: str, cards: int, replicas: int, mig: Mapping[str, int]) -> Json:
    """With the labels of GPU feature discovery."""
    found = {
        "gpu.product": "NVIDIA-A100-SXM4-40GB" + ("-SHARED" if replicas > 1 else ""),
        "gpu.count": cards,
        "gpu.memory": CARD_MIB,
        "gpu.replicas": replicas,
        "gpu.sharing-strategy": "time-slicing" if replicas > 1 else "none",
        "mig.strategy": "mixed" if mig else "none",
        **{f"mig-{profile}.count": count for profile, count in mig.items()},
    }
    labels = {f"nvidia.com/{key}": str(value) for key, value in found.items()}
    manifest = node(name, gpus=0 if mig else cards * replicas, labels=labels)
    for room in ("capacity", "allocatable"):
        manifest["status"][room] |= {f"nvidia.com/mig-{key}": str(n) for key, n in mig.items()}
    return manifest
