"""Binding a pod for HAMi's device plugin: mark the pod, lock the node, then bind with the cards.

The lock tells the plugin whose cards to hand out next. It and the Binding are two writes, and a
binder may pause between them. So a pod is marked with its node before the lock is taken, and is
bound at the version that has the mark. Whoever takes the lock from an unbound pod removes the mark
first, and so fails that Binding's precondition.
"""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import structlog

from headrace.kube.api import (
    Api,
    ApiError,
    Json,
    cluster_scoped,
    namespaced,
    patch_pod_status,
    pods_on,
)
from headrace.kube.binding import Outcome
from headrace.kube.device_plugins import hami, hami_mig
from headrace.kube.device_plugins.adapter import (
    MAX_LABEL_CHARS,
    NotYetError,
    UndeliverableError,
    annotation,
    annotations_of,
    awaits_kubelet,
    key_of,
)
from headrace.kube.device_plugins.delivery import Delivery, get_node, pause
from headrace.kube.revocation import read_pod
from headrace_schemas.commands import BindPod
from headrace_schemas.events import BindFailed

LIFETIME = timedelta(minutes=5)
ALLOCATING = "allocating"

# A write can meet a conflict. A lock that outlasts this many tries is a later command's.
MAX_WITHDRAWALS = 5

logger = structlog.get_logger()


class Lock(NamedTuple):
    taken: datetime
    pod: str | None
    """`namespace/name`. A legacy lock names nobody."""

    def has_lapsed(self, api: Api) -> bool:
        # One from the far future would otherwise close the node until then.
        return abs(_now(api) - self.taken) > LIFETIME


async def deliver(delivery: Delivery) -> Outcome:
    outcome = await delivery.bind_when_ready(_prepare)
    if isinstance(outcome, BindFailed):
        await _withdraw(delivery.api, delivery.command)
    return outcome


async def unlock_when_served(api: Api, command: BindPod) -> None:
    """The plugin unlocks the node, but never hears of a pod that the kubelet turns away."""
    started = time.monotonic()
    while time.monotonic() - started < LIFETIME.total_seconds():
        await pause(started)
        try:
            return await release(api, command.node, command.pod)
        except NotYetError:
            continue
        except ApiError as error:
            if error.is_refusal:
                return _warn(command, error)
    return None


async def _prepare(delivery: Delivery, pod: Json) -> dict[str, str]:
    api, command, annotations = delivery.api, delivery.command, _annotations(delivery, pod)
    if not is_marked(pod, command.node):
        await mark(api, pod, command.node)
        # The Binding needs the pod's new version.
        raise NotYetError("the pod to take its label")
    await acquire(api, await get_node(api, command.node), command.pod)
    return annotations


def _annotations(delivery: Delivery, pod: Json) -> dict[str, str]:
    """They go in the Binding alone, so nothing can write them again once the plugin has begun."""
    requested = delivery.requested_by(pod, hami.read_request)
    shares = delivery.shares_for(requested)
    if not all(each.card_id for each in shares):
        raise UndeliverableError("the command does not give the UUIDs of the cards")
    places = {(container.init, container.position) for container, _ in requested}
    asking = [
        (init, position) in places
        for init, field in ((True, "initContainers"), (False, "containers"))
        for position in range(len(pod["spec"].get(field, ())))
    ]
    cards, now_s = hami.encode_allocation(shares, asking), str(int(_now(delivery.api).timestamp()))
    annotations = {
        hami.TIME_ANNOTATION: now_s,
        hami.TO_ALLOCATE_ANNOTATION: cards,
        hami.ALLOCATED_ANNOTATION: cards,
        hami.BIND_PHASE_ANNOTATION: ALLOCATING,
        hami.BIND_TIME_ANNOTATION: now_s,
    }
    # One that came with the pod's manifest would be taken for the scheduler's.
    key = hami_mig.ALLOCATIONS_ANNOTATION
    if any(each.instance for each in shares) or key in annotations_of(pod):
        annotations[key] = hami_mig.encode_instances(shares, asking)
    return annotations


async def _withdraw(api: Api, command: BindPod) -> None:
    """Take back the mark and the lock of a command that has failed."""
    for _ in range(MAX_WITHDRAWALS):
        try:
            pod = await read_pod(api, command)
            if pod is None or not is_expected(pod, command.node) or await mark(api, pod, None):
                return await release(api, command.node, command.pod)
        except NotYetError:
            continue
        except ApiError as error:
            if not error.is_refusal:
                raise
            return _warn(command, error)
    return None


def _warn(command: BindPod, error: ApiError) -> None:
    logger.warning("cannot free HAMi's node lock", node=command.node, cause=str(error))


def read_lock(node: Json) -> Lock | None:
    """A garbled lock guards nothing, since the plugin fails every pod while it is there."""
    taken, *names = annotation(annotations_of(node), hami.LOCK_ANNOTATION).split(",")
    try:
        moment = datetime.fromisoformat(taken)
    except ValueError:
        return None
    if moment.tzinfo is None or len(names) not in (0, 2):
        return None
    return Lock(moment, "/".join(names) if names and all(names) else None)


async def acquire(api: Api, node: Json, pod: str) -> None:
    """Raises `NotYetError` until the node is free. The pod must have its mark."""
    name, lock = node["metadata"]["name"], read_lock(node)
    if lock and lock.pod != pod:
        await _wait_for_holder(api, name, lock)
    # A lock can be lost: older plugins remove it whoever holds it.
    for other in await pods_on(api, name):
        _wait_if_in_flight(other)
    # Finer than HAMi's seconds, so that taking our own lock again moves the node's version.
    taken = _now(api).isoformat(timespec="microseconds").replace("+00:00", "Z")
    await _write(api, node, f"{taken},{pod.replace('/', ',')}")


async def release(api: Api, node_name: str, pod: str) -> None:
    """Remove the lock if it names this pod. Raises `NotYetError` while the pod needs it."""
    node = await api.find(cluster_scoped("nodes", node_name))
    if node and (lock := read_lock(node)) and lock.pod == pod:
        await _wait_for_holder(api, node_name, lock)
        await _write(api, node, None)


def is_expected(pod: Json, node: str) -> bool:
    """HAMi's scheduler also marks a pod before it locks, so this tells a holder from a namesake."""
    leaving = "deletionTimestamp" in pod["metadata"]
    waiting = awaits_kubelet(pod) and not (leaving or pod["spec"].get("nodeName"))
    return waiting and annotations_of(pod).get(hami.NODE_ANNOTATION) == node


def is_marked(pod: Json, node: str) -> bool:
    metadata = pod["metadata"]
    return all(
        metadata.get(part, {}).get(hami.NODE_ANNOTATION) == value
        for part, value in _marks(node).items()
    )


async def mark(api: Api, pod: Json, node: str | None) -> bool:
    """False if the pod has changed meanwhile."""
    metadata = {part: {hami.NODE_ANNOTATION: value} for part, value in _marks(node).items()}
    return await patch_pod_status(api, pod, {"metadata": metadata})


def _now(api: Api) -> datetime:
    """HAMi judges a lock's age too, and the API server's clock is the one that we share."""
    return datetime.fromtimestamp(api.server_time_ns() / 10**9, UTC)


def _marks(node: str | None) -> dict[str, str | None]:
    # HAMi's monitor selects pods by the label.
    return {"annotations": node, "labels": node if len(node or "") <= MAX_LABEL_CHARS else None}


async def _wait_for_holder(api: Api, node: str, lock: Lock) -> None:
    """Return once nobody can make use of the lock."""
    if lock.pod is None:
        if not lock.has_lapsed(api):
            raise NotYetError(f"the lock on {node}, which names no pod")
        return
    holder = await api.find(namespaced("pods", lock.pod))
    if holder and holder["spec"].get("nodeName") == node:
        # However old the lock is: a kubelet that comes back would swap two pods' cards.
        _wait_if_in_flight(holder)
    elif holder and is_expected(holder, node):
        if lock.has_lapsed(api) and await mark(api, holder, None):
            return
        raise NotYetError(f"the lock on {node}, which {lock.pod} holds")


def _wait_if_in_flight(pod: Json) -> None:
    if awaits_kubelet(pod) and annotations_of(pod).get(hami.BIND_PHASE_ANNOTATION) == ALLOCATING:
        raise NotYetError(f"HAMi's device plugin to serve {key_of(pod)}")


async def _write(api: Api, node: Json, lock: str | None) -> None:
    name = node["metadata"]["name"]
    changes = {"metadata": {"annotations": {hami.LOCK_ANNOTATION: lock}}}
    if not await api.patch(cluster_scoped("nodes", name), node, changes):
        raise NotYetError(f"the lock on {name}, which kept changing")
