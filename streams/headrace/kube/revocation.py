"""Making a command's failure final.

The core acts on a failure, so a binder that was paused must not wake up and carry the command out.
A mark on the pod moves its version, which fails that binder's precondition and makes it read the
mark.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from headrace.kube.api import Api, Json, collection, namespaced, patch_pod_status
from headrace_schemas.commands import CommandId, PodCommand

REVOKED_ANNOTATION = "headrace.io/revoked"
REVOKED = "an earlier attempt failed, and revoked the command"
EXPIRED = "the command expired before a binder could apply it"
_MAX_SEQ_DIGITS = 20
# Dozens of marks. The pod's owner can write the annotation too.
_MAX_MARKS_CHARS = 4096

Outcome = TypeVar("Outcome")
Recheck = Callable[[], Awaitable[str | None]]
"""Says why a command must go no further: it has expired, or events have overtaken it."""


async def revoke(
    api: Api, command: PodCommand, settled: Callable[[Json | None], Outcome | None]
) -> Outcome | None:
    """Revoke this command and all earlier ones, unless the pod shows that it has an outcome.

    `settled` must give one for a pod that is gone, and for a command that is already revoked.
    """
    while not (outcome := settled(pod := await read_pod(api, command))):
        assert pod is not None
        if await _mark(api, pod, command.id):
            return None
    return outcome


async def mark_pending_pods(api: Api, scheduler_name: str, fence: CommandId) -> None:
    """Fail every Binding that is under way. A pod that changes meanwhile has failed its own."""
    selector = f"spec.nodeName=,spec.schedulerName={scheduler_name}"
    pods = await api.items(collection("v1", "pods"), fieldSelector=selector)
    marking = (_mark(api, pod, fence) for pod in pods if _scope(fence) not in _marks(pod))
    for answer in await asyncio.gather(*marking, return_exceptions=True):
        if isinstance(answer, BaseException):
            raise answer


def is_revoked(command: PodCommand, pod: Json) -> bool:
    return _marks(pod).get(_scope(command.id), -1) >= command.id.seq


async def read_pod(api: Api, command: PodCommand) -> Json | None:
    """The very pod that the command is for, and never a namesake."""
    pod = await api.find(namespaced("pods", command.pod))
    return pod if pod and pod["metadata"]["uid"] == command.uid else None


async def _mark(api: Api, pod: Json, command: CommandId) -> bool:
    marks = {**_marks(pod), _scope(command): command.seq}
    text = ",".join(f"{scope}/{seq}" for scope, seq in marks.items())
    return await patch_pod_status(
        api, pod, {"metadata": {"annotations": {REVOKED_ANNOTATION: text}}}
    )


def _marks(pod: Json) -> dict[str, int]:
    """One for each log and pool, since a pod that moves on must stay closed to the last."""
    text = pod["metadata"].get("annotations", {}).get(REVOKED_ANNOTATION, "")
    marks = (mark.rpartition("/") for mark in text[-_MAX_MARKS_CHARS:].split(","))
    return {scope: int(seq[:_MAX_SEQ_DIGITS]) for scope, _, seq in marks if seq.isdecimal()}


def _scope(command: CommandId) -> str:
    return f"{command.log}/{command.pool}"
