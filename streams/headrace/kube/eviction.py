"""Evicting a pod so that the outcome is final, however often and however late it is tried."""

from functools import partial
from http import HTTPStatus

from headrace.kube.api import Api, ApiError, Json
from headrace.kube.paths import namespaced
from headrace.kube.revocation import REVOKED, is_revoked, read_pod, revoke
from headrace_schemas.commands import EvictPod
from headrace_schemas.events import EvictionFailed, EvictionSucceeded

_BUDGET_CAUSE = "DisruptionBudget"

Outcome = EvictionSucceeded | EvictionFailed


async def evict(api: Api, command: EvictPod) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    # Read first: the server charges the budget before it looks at the preconditions.
    pod = await read_pod(api, command)
    if outcome := _settled(command, pod):
        return outcome
    assert pod is not None
    try:
        await _post_eviction(api, command, pod["metadata"]["resourceVersion"])
    except ApiError as error:
        if (cause := _refusal(error)) is None:
            raise
        return await give_up(api, command, cause)
    return _succeeded(command)


async def give_up(api: Api, command: EvictPod, cause: str) -> Outcome:
    """Make sure that this command can never evict the pod, unless that is already leaving."""
    return await revoke(api, command, partial(_settled, command)) or _failed(command, cause)


def _refusal(error: ApiError) -> str | None:
    """Why the server will not evict the pod. None if it may when it is asked again."""
    # Flow control and a budget that is still being processed answer 429 too, but name a pause.
    if (budget := error.cause(_BUDGET_CAUSE)) and not error.details.get("retryAfterSeconds"):
        return budget
    # A conflict is the pod changing, or other evictions charging the same budget.
    if error.is_outage or error.status == HTTPStatus.CONFLICT:
        return None
    return str(error)


def _settled(command: EvictPod, pod: Json | None) -> Outcome | None:
    if pod and is_revoked(command, pod):
        return _failed(command, REVOKED)
    if pod is None or pod["metadata"].get("deletionTimestamp"):
        return _succeeded(command)
    return None


async def _post_eviction(api: Api, command: EvictPod, version: str) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": command.pod.partition("/")[2]},
        "deleteOptions": {"preconditions": {"uid": command.uid, "resourceVersion": version}},
    }
    (await api.post(f"{namespaced('pods', command.pod)}/eviction", eviction)).raise_for_status()


def _succeeded(command: EvictPod) -> EvictionSucceeded:
    return EvictionSucceeded(command=command.id, pod=command.pod)


def _failed(command: EvictPod, cause: str) -> EvictionFailed:
    return EvictionFailed(command=command.id, pod=command.pod, cause=cause)
