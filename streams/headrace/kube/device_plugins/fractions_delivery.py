"""Binding a pod that asks for fractions: reserve its cards, then name them in the Binding.

A pod can also join a card that a reservation pod of KAI-Scheduler's own holds. Its binder keeps
that pod for as long as a pending or running pod is labelled with the group.
"""

from collections.abc import Iterable, Sequence

import structlog

from headrace.kube import revocation
from headrace.kube.api import Json
from headrace.kube.binding import Outcome, bind, give_up, settled
from headrace.kube.device_plugins import fractions
from headrace.kube.device_plugins.adapter import UndeliverableError, has_ended
from headrace.kube.device_plugins.delivery import Delivery, refusal_is_final
from headrace.kube.device_plugins.reservation_pods import (
    WATCHED_LABEL,
    ReservationPods,
    set_condition,
)
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.validation import quote
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import BindFailed
from headrace_schemas.objects import Node, Pod

_CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"

logger = structlog.get_logger()


async def deliver(delivery: Delivery) -> Outcome:
    api, command = delivery.api, delivery.command
    reservations = ReservationPods(api, delivery.agents, command.node)
    try:
        with refusal_is_final():
            annotations = await _prepare(delivery, reservations)
            outcome = await bind(api, command, delivery.recheck, annotations)
    except UndeliverableError as error:
        # It looks at the pod first, so a command that has its outcome keeps it.
        outcome = await give_up(api, command, str(error))
    if isinstance(outcome, BindFailed):
        try:
            with refusal_is_final():
                await _clean_up(delivery, reservations)
        except UndeliverableError as error:
            logger.warning("cannot clean up after a failed bind", pod=command.pod, cause=str(error))
    return outcome


async def _prepare(delivery: Delivery, reservations: ReservationPods) -> dict[str, str]:
    """The annotations for the Binding."""
    shares = delivery.command.portions or ()
    cards = [each.card for each in shares if each.card is not None]
    groups = [each.card_id or "" for each in shares]
    if not cards or len(cards) != len(shares):
        raise UndeliverableError("the command does not say which cards the pod gets")
    pod = await _open_pod(delivery)
    if cause := fractions.unreachable(pod):
        raise UndeliverableError(cause)
    milli = _portion_milli(pod, await delivery.node())
    # First, so that KAI-Scheduler's binder cannot remove a reservation that we have just found.
    labels = {WATCHED_LABEL: str(delivery.command.id.seq)} | _group_labels(groups)
    while not await _label(delivery, pod, labels):
        pod = await _open_pod(delivery)
    uuids = [
        _group_uuid(await reservations.pods(), group)
        if group
        else await reservations.secure(card, delivery.recheck)
        for card, group in zip(cards, groups, strict=True)
    ]
    annotations = _values(uuids, milli) | {fractions.CARDS_ANNOTATION: ",".join(map(str, cards))}
    # A pod that was copied from a bound one has that one's groups.
    if any(groups) or fractions.GROUPS_ANNOTATION in pod["metadata"].get("annotations", {}):
        annotations[fractions.GROUPS_ANNOTATION] = ",".join(groups)
    # Before the Binding, so that the pod is never seen bound without it.
    record = fractions.granted_condition(pod["metadata"].get("annotations", {}) | annotations)
    while not await set_condition(delivery.api, await _open_pod(delivery), record):
        pass
    return annotations


async def _open_pod(delivery: Delivery) -> Json:
    pod = await revocation.read_pod(delivery.api, delivery.command)
    if pod is None or settled(delivery.command, pod):
        raise UndeliverableError("the pod no longer waits for this command")
    if cause := await delivery.recheck():
        raise UndeliverableError(cause)
    return pod


def _portion_milli(raw_pod: Json, node: Node) -> int:
    pod = read_pod(raw_pod).object
    assert isinstance(pod, Pod)
    if (gpus := pod.needs.gpus) is None:
        raise UndeliverableError("the pod no longer asks for a fraction")
    if gpus.memory_mib is None:
        return gpus.milli
    if not (node.cards and (card_mib := node.cards[0].memory_mib)):
        raise UndeliverableError(f"the size of the cards of {node.name} is no longer known")
    # Rounded down, so that programs that go by it never take more than the card has.
    return max(1, gpus.memory_mib * WHOLE_CARD_MILLI // card_mib)


def _values(uuids: Sequence[str], milli: int) -> dict[str, str]:
    """The annotations that the container's variables read."""
    return {
        fractions.UUIDS_ANNOTATION: ",".join(uuids),
        fractions.CDI_DEVICES_ANNOTATION: ",".join(f"{_CDI_KIND}={uuid}" for uuid in uuids),
        fractions.PORTION_ANNOTATION: f"{milli / WHOLE_CARD_MILLI:g}",
    }


def _group_labels(groups: Sequence[str]) -> dict[str, str]:
    """`groups` has one item for each of the pod's cards, which is empty for a card of ours."""
    return {
        fractions.KAI_GROUP_LABEL
        if len(groups) == 1
        else f"{fractions.KAI_GROUP_LABEL}/{group}": group
        for group in groups
        if group
    }


def _group_uuid(node_pods: Iterable[Json], group: str) -> str:
    for pod in node_pods:
        metadata = pod["metadata"]
        uuid: str = metadata.get("annotations", {}).get(fractions.KAI_UUID_ANNOTATION, "")
        if (
            metadata["namespace"] == fractions.KAI_RESERVATION_NAMESPACE
            and metadata.get("labels", {}).get(fractions.KAI_GROUP_LABEL) == group
            and not (has_ended(pod) or "deletionTimestamp" in metadata)
            and fractions.GPU_UUID.fullmatch(uuid)
        ):
            return uuid
    raise UndeliverableError(f"no pod of KAI-Scheduler holds a GPU for the group {quote(group)}")


async def _label(delivery: Delivery, pod: Json, labels: dict[str, str]) -> bool:
    """Give the pod these labels, and no other of their sort. False if it has changed meanwhile."""
    present = {
        key: value
        for key, value in pod["metadata"].get("labels", {}).items()
        if key == WATCHED_LABEL or fractions.is_group_label(key)
    }
    changes = {"labels": dict.fromkeys(present) | labels}
    return present == labels or await delivery.patch_metadata(pod, changes)


async def _clean_up(delivery: Delivery, reservations: ReservationPods) -> None:
    """Before the failure is reported, since the core then gives the cards to others."""
    api, command = delivery.api, delivery.command
    await reservations.release_unused()
    while (
        (pod := await revocation.read_pod(api, command))
        and not pod["spec"].get("nodeName")
        # An old command that is read again must leave a later one's labels alone.
        and pod["metadata"].get("labels", {}).get(WATCHED_LABEL) == str(command.id.seq)
    ):
        # The record goes first, and then the labels.
        if fractions.true_condition(pod, fractions.GRANTED_CONDITION):
            await set_condition(api, pod, {"type": fractions.GRANTED_CONDITION, "$patch": "delete"})
        elif await _label(delivery, pod, {}):
            return
