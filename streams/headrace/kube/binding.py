"""Binding a pod so that the outcome is final, however often and however late it is tried."""

from headrace.clock import now_ms
from headrace.kube.api import Api, Json, Reply
from headrace.kube.paths import namespaced
from headrace_schemas.commands import BindPod
from headrace_schemas.events import BindFailed, BindSucceeded

REVOKED_ANNOTATION = "headrace.io/revoked"
CONFLICT = 409

Outcome = BindSucceeded | BindFailed


async def bind(api: Api, command: BindPod) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    version = command.resource_version
    while not (reply := await _post_binding(api, command, version)).ok:
        pod = await _read(api, command)
        if pod is None or settled(command, pod) or reply.status != CONFLICT:
            return await give_up(api, command, reply.message)
        # Our own status writes move the version. If it has not moved, the conflict is real.
        if version == (version := pod["metadata"]["resourceVersion"]):
            return await give_up(api, command, reply.message)
    return _succeeded(command)


async def give_up(api: Api, command: BindPod, cause: str) -> Outcome:
    """Make sure that this command can never bind the pod, unless it already has.

    The room is freed on a failure, so a binder that was paused must not wake up and bind. The mark
    moves the pod's version, which fails that binder's precondition and makes it read the mark.
    """
    path = f"{namespaced('pods', command.pod)}/status"
    mark = {REVOKED_ANNOTATION: f"{_scope(command)}/{command.id.seq}"}
    while (pod := await _read(api, command)) is not None:
        if outcome := settled(command, pod):
            return outcome
        if await api.patch(path, pod, {"metadata": {"annotations": mark}}):
            return _failed(command, cause)
    return _failed(command, "the pod is gone")


async def is_open(api: Api, command: BindPod) -> bool:
    """Whether the command could still bind its pod."""
    pod = await _read(api, command)
    return pod is not None and settled(command, pod) is None


def expiry(command: BindPod) -> str | None:
    if now_ms() <= command.expires_ms:
        return None
    return "the command expired before a binder could apply it"


def settled(command: BindPod, pod: Json) -> Outcome | None:
    metadata = pod["metadata"]
    if node := pod["spec"].get("nodeName"):
        if node == command.node:
            return _succeeded(command)
        return _failed(command, f"the pod is already bound to {node}")
    if metadata.get("deletionTimestamp"):
        return _failed(command, "the pod is being deleted")
    scope, _, seq = metadata.get("annotations", {}).get(REVOKED_ANNOTATION, "").rpartition("/")
    if scope == _scope(command) and seq.isdecimal() and int(seq[:20]) >= command.id.seq:
        return _failed(command, "an earlier attempt failed, and revoked the command")
    return None


async def _post_binding(api: Api, command: BindPod, version: str) -> Reply:
    name = command.pod.partition("/")[2]
    binding = {
        "metadata": {"name": name, "uid": command.uid, "resourceVersion": version},
        "target": {"kind": "Node", "name": command.node},
    }
    return await api.post(f"{namespaced('pods', command.pod)}/binding", binding)


async def _read(api: Api, command: BindPod) -> Json | None:
    pod = await api.find(namespaced("pods", command.pod))
    return pod if pod and pod["metadata"]["uid"] == command.uid else None


def _scope(command: BindPod) -> str:
    return f"{command.id.log}/{command.id.pool}"


def _succeeded(command: BindPod) -> BindSucceeded:
    return BindSucceeded(command=command.id, pod=command.pod, node=command.node)


def _failed(command: BindPod, cause: str) -> BindFailed:
    return BindFailed(command=command.id, pod=command.pod, cause=cause)
