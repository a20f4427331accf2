"""Scaling pods, which ask autoscalers for the GPUs of fractions, and nodes kept from Karpenter.

A fraction requests no GPU, so an autoscaler sees nothing that it lacks. A scaling pod requests
whole GPUs in its place. It names a scheduler that does not exist, so it never runs or takes a card.
"""

from collections.abc import Mapping
from hashlib import blake2b
from http import HTTPStatus

from headrace.clock import now_ms, timestamp
from headrace.core.ledger.resources import POD_SLOTS, Shape
from headrace.core.message_texts import quantity
from headrace.kube.api import MERGE, Api, Json, cluster_scoped, namespaced, patch_pod_status
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.device_plugins.reservation_pods import RESTRICTED_CONTAINER, RESTRICTED_POD
from headrace.kube.event_recorder import UNSCHEDULABLE
from headrace_schemas.devices import WHOLE_CARD_MILLI

KARPENTER_LABEL = "karpenter.sh/nodepool"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
# Says that the annotation is ours to remove. It is a label, since the log has those.
KEPT_LABEL = "headrace.io/kept-for-nominated-pod"

SCALING_LABEL = "headrace.io/scaling-for-pool"
NO_SCHEDULER = "headrace-never-scheduled"
# The new node's cards are not known. If they are smaller, the fractions that are left ask again.
ASSUMED_CARD_MIB = 80 * 1024


async def set_kept(api: Api, nodes: Mapping[str, bool]) -> None:
    """Karpenter ignores nominations, and takes a node whose pods are all terminating for empty."""
    for name, keep in nodes.items():
        path, value = cluster_scoped("nodes", name), "true" if keep else None
        while node := await api.find(path):
            metadata = node["metadata"]
            is_kept = metadata.get("annotations", {}).get(DO_NOT_DISRUPT) == "true"
            if is_kept if keep else KEPT_LABEL not in metadata.get("labels", {}):
                break
            marks = {"labels": {KEPT_LABEL: value}, "annotations": {DO_NOT_DISRUPT: value}}
            if await api.patch(path, node, {"metadata": marks}, MERGE):
                break


def scaling_pod_names(pool: str, shape: Shape, fractions: int) -> list[str]:
    """One for as many of these fractions as would share their cards."""
    per_card = (
        ASSUMED_CARD_MIB // shape.card_mib
        if shape.card_mib
        else WHOLE_CARD_MILLI // shape.card_milli
    )
    digest = blake2b(pool.encode() + shape.needs.encode(), digest_size=8).hexdigest()
    return [f"scale-{digest}-{index}" for index in range(-(-fractions // max(1, per_card)))]


class ScalingPods:
    """Those of one pool."""

    def __init__(self, api: Api, agents: AgentSettings, pool: str) -> None:
        self._api, self._agents, self._pool = api, agents, pool
        self._path = f"{cluster_scoped('namespaces', agents.reservation_namespace)}/pods"

    async def reconcile(self, wanted: Mapping[str, tuple[str, Shape]]) -> None:
        """`wanted` has their names, each with the key and the shape of one of its fractions."""
        found = await self._api.items(self._path, labelSelector=f"{SCALING_LABEL}={self._pool}")
        present = {pod["metadata"]["name"]: pod for pod in found}
        for name in sorted(present.keys() - wanted.keys()):
            await self._api.delete(f"{self._path}/{name}", present[name]["metadata"]["uid"])
        for name, (key, shape) in wanted.items():
            pod = present.get(name) or await self._create(name, key, shape)
            while pod and not pod["status"].get("conditions"):
                if await patch_pod_status(self._api, pod, _unschedulable()):
                    break
                pod = await self._api.find(f"{self._path}/{name}")

    async def _create(self, name: str, key: str, shape: Shape) -> Json | None:
        if (fraction := await self._api.find(namespaced("pods", key))) is None:
            return None
        reply = await self._api.post(self._path, self._manifest(name, fraction["spec"], shape))
        return None if reply.status == HTTPStatus.CONFLICT else reply.json()

    def _manifest(self, name: str, fraction: Json, shape: Shape) -> Json:
        limits = {key: quantity(key, amount) for key, amount in shape.requests if key != POD_SLOTS}
        container = {
            "name": "never-runs",
            "image": self._agents.reservation_image,
            "resources": {"limits": limits | {GPU_RESOURCE: str(shape.card_count)}},
        }
        spec = {
            "schedulerName": NO_SCHEDULER,
            "containers": [container | RESTRICTED_CONTAINER],
            "nodeSelector": fraction.get("nodeSelector"),
            "affinity": {"nodeAffinity": fraction.get("affinity", {}).get("nodeAffinity")},
            "tolerations": fraction.get("tolerations"),
        }
        metadata = {"name": name, "labels": {SCALING_LABEL: self._pool}}
        return {"metadata": metadata, "spec": spec | RESTRICTED_POD}


def _unschedulable() -> Json:
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": UNSCHEDULABLE,
        "message": "It asks autoscalers for the GPUs that pending fractions need, and never runs",
        "lastTransitionTime": timestamp(now_ms()),
    }
    return {"status": {"conditions": [condition]}}
