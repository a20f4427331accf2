"""Binding a pod and its volumes. The outcome is final, however often or late it is tried."""

import asyncio
from collections.abc import Mapping
from functools import partial

from headrace.core.ledger.label_selectors import reaches
from headrace.kube.api import Api, ApiError, Json, Reply, cluster_scoped, namespaced
from headrace.kube.objects.kinds import SOURCE_OF
from headrace.kube.objects.membership import YIELDS_TO_ANNOTATION
from headrace.kube.objects.storage import SELECTED_NODE_ANNOTATION
from headrace.kube.revocation import EXPIRED, REVOKED, Recheck, is_revoked, read_pod, revoke
from headrace_schemas.commands import BindPod
from headrace_schemas.decisions import VolumeBinding
from headrace_schemas.events import BindFailed, BindSucceeded
from headrace_schemas.objects import AnyObject, Kind, Node, Volume, VolumeClaim

CONFLICT = 409
POLL_S = 1.0

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"

Outcome = BindSucceeded | BindFailed


async def bind(
    api: Api, command: BindPod, recheck: Recheck, annotations: Mapping[str, str] = {}
) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe.

    The annotations land on the pod in the same write as its node.
    """
    result: Outcome | str = command.resource_version
    while isinstance(result, str):
        result = await bind_version(api, command, recheck, result, annotations)
    return result


async def bind_version(
    api: Api, command: BindPod, recheck: Recheck, version: str, annotations: Mapping[str, str]
) -> Outcome | str:
    """One attempt. A pod that has changed and still waits gives its new version."""
    if cause := await recheck():
        return await give_up(api, command, cause)
    if (reply := await _post_binding(api, command, version, annotations)).ok:
        return _succeeded(command)
    pod = await read_pod(api, command)
    if pod and not settled(command, pod) and reply.status == CONFLICT:
        # Our own status writes move the version. If it has not moved, the conflict is real.
        latest: str = pod["metadata"]["resourceVersion"]
        if latest != version:
            return latest
    return await give_up(api, command, reply.message)


async def give_up(api: Api, command: BindPod, cause: str) -> Outcome:
    """Make sure that this command can never bind the pod, unless it already has."""
    return await revoke(api, command, partial(settled, command)) or _failed(command, cause)


async def is_open(api: Api, command: BindPod) -> bool:
    """Whether the command could still bind its pod."""
    return settled(command, await read_pod(api, command)) is None


def settled(command: BindPod, pod: Json | None) -> Outcome | None:
    if pod is None:
        return _failed(command, "the pod is gone")
    if node := pod["spec"].get("nodeName"):
        if node == command.node:
            return _succeeded(command)
        return _failed(command, f"the pod is already bound to {node}")
    if pod["metadata"].get("deletionTimestamp"):
        return _failed(command, "the pod is being deleted")
    return _failed(command, REVOKED) if is_revoked(command, pod) else None


async def _post_binding(
    api: Api, command: BindPod, version: str, annotations: Mapping[str, str]
) -> Reply:
    name = command.pod.partition("/")[2]
    if command.yields_to:
        # So that it is known to whoever lacks this log, as `plan` does.
        annotations = {**annotations, YIELDS_TO_ANNOTATION: ",".join(command.yields_to)}
    binding = {
        "metadata": {
            "name": name,
            "uid": command.uid,
            "resourceVersion": version,
            "annotations": dict(annotations),
        },
        "target": {"kind": "Node", "name": command.node},
    }
    return await api.post(f"{namespaced('pods', command.pod)}/binding", binding)


def _succeeded(command: BindPod) -> BindSucceeded:
    return BindSucceeded(command=command.id, pod=command.pod, node=command.node)


def _failed(command: BindPod, cause: str) -> BindFailed:
    return BindFailed(command=command.id, pod=command.pod, cause=cause)


class _VolumeBindingError(Exception):
    """The claim will not be bound for this node."""


async def bind_volumes(api: Api, command: BindPod, recheck: Recheck) -> str | None:
    """Return once the claims that waited for this pod are bound, or with the reason why not.

    We only say which volume or node was chosen. The volume controller and provisioner do the rest.
    """
    waiting = [_Claim(api, command, binding) for binding in command.volumes or ()]
    try:
        while not (cause := await recheck()) and await is_open(api, command):
            waiting = [claim for claim in waiting if not await claim.advance()]
            if not waiting:
                return None
            await asyncio.sleep(POLL_S)
        return f"{waiting[0]} was not bound in time" if cause in (None, EXPIRED) else cause
    except _VolumeBindingError as error:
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
            raise _VolumeBindingError(f"{self} was deleted")
        if claim.bound and claim.volume:
            await self._check_reach(claim.volume)
            return True
        if self._binding.volume is not None:
            await self._keep_volume(self._binding.volume, claim)
        elif claim.selected_node is None:
            # Removing the annotation is how a provisioner says that it cannot serve this node.
            if self._asked:
                raise _VolumeBindingError(f"provisioning failed for {self}")
            selection = {"metadata": {"annotations": {SELECTED_NODE_ANNOTATION: self._node}}}
            self._asked = await self._api.patch(path, raw, selection)
        elif claim.selected_node != self._node:
            raise _VolumeBindingError(f"{self} is being provisioned for {claim.selected_node}")
        else:
            self._asked = True
        return False

    async def _keep_volume(self, name: str, claim: VolumeClaim) -> None:
        path = cluster_scoped("persistentvolumes", name)
        raw, volume = await self._read("Volume", path)
        if not isinstance(volume, Volume):
            raise _VolumeBindingError(f'PersistentVolume "{name}" was deleted')
        if volume.claim not in (None, claim.key) or volume.claim_uid not in (None, claim.uid):
            raise _VolumeBindingError(f'PersistentVolume "{name}" went to another claim')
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
            raise _VolumeBindingError(
                f'{self} got PersistentVolume "{name}", which the node cannot reach'
            )

    async def _read(self, kind: Kind, path: str) -> tuple[Json, AnyObject | None]:
        raw = await self._api.find(path)
        return (raw, SOURCE_OF[kind].read(raw).object) if raw else ({}, None)
