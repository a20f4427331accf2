"""Binding a pod so that the outcome is final, however often and however late it is tried."""

from collections.abc import Mapping
from functools import partial

from headrace.kube.api import Api, Json, Reply
from headrace.kube.paths import namespaced
from headrace.kube.revocation import REVOKED, Recheck, is_revoked, read_pod, revoke
from headrace_schemas.commands import BindPod
from headrace_schemas.events import BindFailed, BindSucceeded

CONFLICT = 409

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
