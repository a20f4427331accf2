"""Evicting a pod so that the outcome is final, however often and however late it is tried."""

from functools import partial
from http import HTTPStatus

from headrace.core.ledger.pods import FINISHED
from headrace.kube.api import Api, ApiError, Json
from headrace.kube.detachment import (
    HarmfulEvictionError,
    detach,
    detachment_of,
    plan_detachment,
    reattach,
)
from headrace.kube.paths import namespaced
from headrace.kube.revocation import REVOKED, is_revoked, read_pod, revoke
from headrace_schemas.commands import EvictPod
from headrace_schemas.events import EvictionFailed, EvictionSucceeded

_BUDGET_CAUSE = "DisruptionBudget"
# One to detach the pod, one to evict it, and one in case it changes meanwhile.
_MAX_READS = 3

Outcome = EvictionSucceeded | EvictionFailed


async def prepare(api: Api, command: EvictPod) -> Outcome | None:
    """Go as far as `evict` would without stopping the pod. One of the two below must follow."""
    return await _advance(api, command, may_evict=False)


async def evict(api: Api, command: EvictPod) -> Outcome:
    """Raises `ApiError` if the outcome is not known yet. Calling again is always safe."""
    for _ in range(_MAX_READS):
        if outcome := await _advance(api, command, may_evict=True):
            return outcome
    raise ApiError("the pod keeps changing", HTTPStatus.CONFLICT)


async def give_up(api: Api, command: EvictPod, cause: str) -> Outcome:
    """Make sure that this command can never evict the pod, unless that is already leaving."""
    outcome = await revoke(api, command, partial(_settled, command)) or _failed(command, cause)
    await _leave_attached_or_gone(api, command, await read_pod(api, command))
    return outcome


async def _advance(api: Api, command: EvictPod, *, may_evict: bool) -> Outcome | None:
    # Read first: the server charges the budget before it looks at the preconditions.
    pod = await read_pod(api, command)
    if outcome := _settled(command, pod):
        await _leave_attached_or_gone(api, command, pod)
        return outcome
    assert pod is not None
    try:
        if plan := await plan_detachment(api, pod):
            # This finds most refusals while there is still nothing to undo.
            await _post_eviction(api, command, pod, dry_run=True)
            await detach(api, pod, plan)
        elif may_evict:
            await _post_eviction(api, command, pod)
            return _succeeded(command)
    except HarmfulEvictionError as error:
        return await give_up(api, command, str(error))
    except ApiError as error:
        if (cause := _refusal(error)) is None:
            raise
        return await give_up(api, command, cause)
    return None


async def _leave_attached_or_gone(api: Api, command: EvictPod, pod: Json | None) -> None:
    """It comes before the outcome, so that the next binder does it if this one dies.

    It is safe whoever detached the pod: it moves the version, so their eviction starts again.
    """
    while pod and not _is_leaving(pod) and (taken := detachment_of(pod)):
        # It was about to go, and may well have died because the rest of its gang went first.
        if pod["status"].get("phase") == "Failed" and not is_revoked(command, pod):
            try:
                return await _post_eviction(api, command, pod)
            except ApiError as error:
                if _refusal(error) is None:
                    raise
        if await reattach(api, pod, taken):
            break
        pod = await read_pod(api, command)
    return None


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
    # A pod that has finished holds nothing, and its owner has yet to see how it ended.
    if pod is None or _is_leaving(pod) or pod["status"].get("phase") in FINISHED:
        return _succeeded(command)
    return None


def _is_leaving(pod: Json) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp"))


async def _post_eviction(api: Api, command: EvictPod, pod: Json, *, dry_run: bool = False) -> None:
    version = pod["metadata"]["resourceVersion"]
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": command.pod.partition("/")[2]},
        "deleteOptions": {"preconditions": {"uid": command.uid, "resourceVersion": version}},
    }
    path = f"{namespaced('pods', command.pod)}/eviction{'?dryRun=All' if dry_run else ''}"
    (await api.post(path, eviction)).raise_for_status()


def _succeeded(command: EvictPod) -> EvictionSucceeded:
    return EvictionSucceeded(command=command.id, pod=command.pod)


def _failed(command: EvictPod, cause: str) -> EvictionFailed:
    return EvictionFailed(command=command.id, pod=command.pod, cause=cause)
