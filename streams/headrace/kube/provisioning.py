"""Claims that wait for their first consumer: start them off, and wait until they are bound.

We only say which volume or node was chosen. The volume controller and the provisioner do the rest.
"""

import asyncio

from headrace.core.ledger.selectors import reaches
from headrace.kube.api import Api, ApiError, Json
from headrace.kube.binding import is_open
from headrace.kube.objects.kinds import SOURCES
from headrace.kube.paths import cluster_scoped, namespaced
from headrace.kube.revocation import EXPIRED, Recheck
from headrace_schemas.commands import BindPod
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.objects import AnyObject, Kind, Node, Volume, VolumeClaim

POLL_S = 1.0

_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


class _SupplyError(Exception):
    """The claim will not be bound for this node."""


async def supply_volumes(api: Api, command: BindPod, recheck: Recheck) -> str | None:
    """Return once the pod may be bound, or with the reason why it may not."""
    waiting = [_Claim(api, command, binding) for binding in command.volumes or ()]
    try:
        while not (cause := await recheck()) and await is_open(api, command):
            waiting = [claim for claim in waiting if not await claim.advance()]
            if not waiting:
                return None
            await asyncio.sleep(POLL_S)
        return f"{waiting[0]} was not bound in time" if cause in (None, EXPIRED) else cause
    except _SupplyError as error:
        return str(error)
    except ApiError as error:
        if not error.is_refusal:
            raise
        return str(error)


class _Claim:
    def __init__(self, api: Api, command: BindPod, binding: VolumeBinding) -> None:
        self._api, self._node, self._binding = api, command.node, binding
        self._key = f"{command.pod.partition('/')[0]}/{binding.claim}"
        self._asked = False

    def __str__(self) -> str:
        return f'PersistentVolumeClaim "{self._binding.claim}"'

    async def advance(self) -> bool:
        """Take the next step, and say whether the claim is bound."""
        path = namespaced("persistentvolumeclaims", self._key)
        raw, claim = await self._read("VolumeClaim", path)
        if not isinstance(claim, VolumeClaim) or claim.uid != self._binding.claim_uid:
            raise _SupplyError(f"{self} was deleted")
        if claim.bound and claim.volume:
            await self._check_reach(claim.volume)
            return True
        if self._binding.volume is not None:
            await self._keep_volume(self._binding.volume, claim)
        elif claim.selected_node is None:
            # Removing the annotation is how a provisioner says that it cannot serve this node.
            if self._asked:
                raise _SupplyError(f"provisioning failed for {self}")
            selection = {"metadata": {"annotations": {_SELECTED_NODE: self._node}}}
            self._asked = await self._api.patch(path, raw, selection)
        elif claim.selected_node != self._node:
            raise _SupplyError(f"{self} is being provisioned for {claim.selected_node}")
        else:
            self._asked = True
        return False

    async def _keep_volume(self, name: str, claim: VolumeClaim) -> None:
        path = cluster_scoped("persistentvolumes", name)
        raw, volume = await self._read("Volume", path)
        if not isinstance(volume, Volume):
            raise _SupplyError(f'PersistentVolume "{name}" was deleted')
        if volume.claim not in (None, claim.key) or volume.claim_uid not in (None, claim.uid):
            raise _SupplyError(f'PersistentVolume "{name}" went to another claim')
        if volume.claim_uid is None:
            reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": claim.uid}
            reference |= {"namespace": claim.namespace, "name": claim.name}
            changes: Json = {"spec": {"claimRef": reference}}
            if volume.claim is None:
                changes["metadata"] = {"annotations": {_BOUND_BY_CONTROLLER: "yes"}}
            await self._api.patch(path, raw, changes)

    async def _check_reach(self, name: str) -> None:
        _, volume = await self._read("Volume", cluster_scoped("persistentvolumes", name))
        _, node = await self._read("Node", cluster_scoped("nodes", self._node))
        if not (
            isinstance(volume, Volume)
            and isinstance(node, Node)
            and reaches(volume.affinity, node.labels)
        ):
            raise _SupplyError(f'{self} got PersistentVolume "{name}", which the node cannot reach')

    async def _read(self, kind: Kind, path: str) -> tuple[Json, AnyObject | None]:
        raw = await self._api.find(path)
        source = next(source for source in SOURCES if source.kind == kind)
        return (raw, source.read(raw).object) if raw else ({}, None)
