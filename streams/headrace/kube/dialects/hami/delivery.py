"""Binding a pod for HAMi's device plugin: mark the pod, lock the node, then bind with the cards."""

import time

import structlog

from headrace.kube.api import Api, ApiError, Json
from headrace.kube.binding import Outcome
from headrace.kube.dialects import handover
from headrace.kube.dialects.hami import lock, names
from headrace.kube.dialects.hami.codec import encode_allocation
from headrace.kube.dialects.hami.pods import read_asks
from headrace.kube.dialects.handover import NotYetError, Ready, UndeliverableError
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.revocation import Recheck, read_pod
from headrace_schemas.commands import BindPod
from headrace_schemas.events import BindFailed

# A write can meet a conflict. A lock that outlasts this many tries is a later command's.
MAX_WITHDRAWALS = 5

logger = structlog.get_logger()


async def deliver(api: Api, command: BindPod, recheck: Recheck, agents: AgentSettings) -> Outcome:
    outcome = await handover.hand_over(api, command, recheck, _prepare)
    if isinstance(outcome, BindFailed):
        await _withdraw(api, command)
    return outcome


async def see_through(api: Api, command: BindPod) -> None:
    """The plugin unlocks the node, but never hears of a pod that the kubelet turns away."""
    started = time.monotonic()
    while time.monotonic() - started < lock.LIFETIME.total_seconds():
        await handover.pause(started)
        try:
            return await lock.release(api, command.node, command.pod)
        except NotYetError:
            continue
        except ApiError as error:
            if error.is_refusal:
                return _warn(command, error)
    return None


async def _prepare(api: Api, command: BindPod, pod: Json) -> Ready:
    annotations = _annotations(command, pod, str(api.server_time_ns() // 10**9))
    if not lock.is_marked(pod, command.node):
        await lock.mark(api, pod, command.node)
        # The Binding needs the pod's new version.
        raise NotYetError("the pod to take its label")
    await lock.acquire(api, await handover.node_of(api, command), command.pod)
    return Ready(pod["metadata"]["resourceVersion"], annotations)


def _annotations(command: BindPod, pod: Json, now_s: str) -> dict[str, str]:
    """They go in the Binding alone, so nothing can write them again once the plugin has begun."""
    asks, portions = handover.asks_of(pod, read_asks), command.portions or ()
    handover.check_portions(command, asks)
    if not all(each.card_id for each in portions):
        raise UndeliverableError("the command does not give the UUIDs of the cards")
    places = {(container.init, container.position) for container, _ in asks}
    asking = [
        (init, position) in places
        for init, field in ((True, "initContainers"), (False, "containers"))
        for position in range(len(pod["spec"].get(field, ())))
    ]
    cards = encode_allocation(portions, asking)
    return {
        names.TIME_ANNOTATION: now_s,
        names.TO_ALLOCATE_ANNOTATION: cards,
        names.ALLOCATED_ANNOTATION: cards,
        names.BIND_PHASE_ANNOTATION: lock.ALLOCATING,
        names.BIND_TIME_ANNOTATION: now_s,
    }


async def _withdraw(api: Api, command: BindPod) -> None:
    """Take back the mark and the lock of a command that has failed."""
    for _ in range(MAX_WITHDRAWALS):
        try:
            pod = await read_pod(api, command)
            if (
                pod is None
                or not lock.is_expected(pod, command.node)
                or await lock.mark(api, pod, None)
            ):
                return await lock.release(api, command.node, command.pod)
        except NotYetError:
            continue
        except ApiError as error:
            if not error.is_refusal:
                raise
            return _warn(command, error)
    return None


def _warn(command: BindPod, error: ApiError) -> None:
    logger.warning("cannot free HAMi's node lock", node=command.node, cause=str(error))
