"""Making a command's failure final.

The core acts on a failure, so a binder that was paused must not wake up and carry the command out.
A mark on the pod moves its version, which fails that binder's precondition and makes it read the
mark.
"""

from collections.abc import Callable
from typing import TypeVar

from headrace.clock import now_ms
from headrace.kube.api import Api, Json
from headrace.kube.paths import namespaced
from headrace_schemas.commands import BindPod, EvictPod, PodCommand

REVOKED_ANNOTATION = "headrace.io/revoked"
REVOKED = "an earlier attempt failed, and revoked the command"
_MAX_SEQ_DIGITS = 20

Outcome = TypeVar("Outcome")


async def revoke(
    api: Api, command: PodCommand, settled: Callable[[Json | None], Outcome | None]
) -> Outcome | None:
    """Revoke this command and all earlier ones, unless the pod shows that it has an outcome.

    `settled` must give one for a pod that is gone, and for a command that is already revoked.
    """
    path = f"{namespaced('pods', command.pod)}/status"
    mark = {REVOKED_ANNOTATION: f"{_scope(command)}/{command.id.seq}"}
    while not (outcome := settled(pod := await read_pod(api, command))):
        assert pod is not None
        if await api.patch(path, pod, {"metadata": {"annotations": mark}}):
            return None
    return outcome


def is_revoked(command: PodCommand, pod: Json) -> bool:
    mark = pod["metadata"].get("annotations", {}).get(REVOKED_ANNOTATION, "")
    scope, _, seq = mark.rpartition("/")
    return (
        scope == _scope(command)
        and seq.isdecimal()
        and int(seq[:_MAX_SEQ_DIGITS]) >= command.id.seq
    )


def expiry(command: BindPod | EvictPod) -> str | None:
    if now_ms() <= command.expires_ms:
        return None
    return "the command expired before a binder could apply it"


async def read_pod(api: Api, command: PodCommand) -> Json | None:
    """The very pod that the command is for, and never a namesake."""
    pod = await api.find(namespaced("pods", command.pod))
    return pod if pod and pod["metadata"]["uid"] == command.uid else None


def _scope(command: PodCommand) -> str:
    return f"{command.id.log}/{command.id.pool}"
