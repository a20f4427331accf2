"""Binding a pod that asks for fractions: reserve its cards, then name them in the Binding."""

import structlog

from headrace.kube import binding, revocation
from headrace.kube.api import Api, ApiError, Json, namespaced
from headrace.kube.dialects.fractions import environment, statuses
from headrace.kube.dialects.fractions.kai_groups import group_labels, group_uuid
from headrace.kube.dialects.fractions.names import (
    CARDS_ANNOTATION,
    GROUPS_ANNOTATION,
    is_group_label,
)
from headrace.kube.dialects.fractions.reservation_pod import WATCHED_LABEL
from headrace.kube.dialects.fractions.reservations import ReservationError, Reservations
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from headrace.kube.revocation import Recheck
from headrace_schemas.commands import BindPod
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import BindFailed
from headrace_schemas.objects import Node, Pod

logger = structlog.get_logger()


async def deliver(
    api: Api, command: BindPod, recheck: Recheck, agents: AgentSettings
) -> binding.Outcome:
    """Needs the node's turn. Raises `ApiError` if the outcome is not known yet.

    Calling again is always safe.
    """
    reservations = Reservations(api, agents, command.node)
    try:
        annotations = await _prepare(api, command, recheck, reservations)
        outcome = await binding.bind(api, command, recheck, annotations)
    except (ReservationError, ApiError) as error:
        if isinstance(error, ApiError) and not error.is_refusal:
            raise
        # It looks at the pod first, so a command that has its outcome keeps it.
        outcome = await binding.give_up(api, command, str(error))
    if isinstance(outcome, BindFailed):
        await _clean_up(api, command, reservations)
    return outcome


async def _prepare(
    api: Api, command: BindPod, recheck: Recheck, reservations: Reservations
) -> dict[str, str]:
    """The annotations for the Binding."""
    portions = command.portions or ()
    cards = [each.card for each in portions if each.card is not None]
    groups = [each.card_id or "" for each in portions]
    if not cards or len(cards) != len(portions):
        raise ReservationError("the command does not say which cards the pod gets")
    pod = await _open_pod(api, command, recheck)
    if cause := environment.unreachable(pod):
        raise ReservationError(cause)
    milli = _portion_milli(pod, await reservations.node())
    # First, so that KAI-Scheduler's binder cannot remove a reservation that we have just found.
    labels = {WATCHED_LABEL: str(command.id.seq)} | group_labels(groups)
    while not await _label(api, command, pod, labels):
        pod = await _open_pod(api, command, recheck)
    uuids = [
        group_uuid(await reservations.pods(), group)
        if group
        else await reservations.secure(card, recheck)
        for card, group in zip(cards, groups, strict=True)
    ]
    annotations = environment.values(uuids, milli) | {CARDS_ANNOTATION: ",".join(map(str, cards))}
    # A pod that was copied from a bound one has that one's groups.
    if any(groups) or GROUPS_ANNOTATION in pod["metadata"].get("annotations", {}):
        annotations[GROUPS_ANNOTATION] = ",".join(groups)
    # Before the Binding, so that the pod is never seen bound without it.
    record = statuses.granted_condition(pod["metadata"].get("annotations", {}) | annotations)
    while not await _set_condition(api, command, await _open_pod(api, command, recheck), record):
        pass
    return annotations


async def _open_pod(api: Api, command: BindPod, recheck: Recheck) -> Json:
    pod = await revocation.read_pod(api, command)
    if pod is None or not await binding.is_open(api, command):
        raise ReservationError("the pod no longer waits for this command")
    if cause := await recheck():
        raise ReservationError(cause)
    return pod


def _portion_milli(raw_pod: Json, raw_node: Json) -> int:
    pod, node = read_pod(raw_pod).object, read_node(raw_node).object
    assert isinstance(pod, Pod)
    assert isinstance(node, Node)
    if (gpus := pod.needs.gpus) is None:
        raise ReservationError("the pod no longer asks for a fraction")
    if gpus.memory_mib is None:
        return gpus.milli
    if not (node.cards and (card_mib := node.cards[0].memory_mib)):
        raise ReservationError(f"the size of the cards of {node.name} is no longer known")
    # Rounded down, so that programs that go by it never take more than the card has.
    return max(1, gpus.memory_mib * WHOLE_CARD_MILLI // card_mib)


async def _label(api: Api, command: BindPod, pod: Json, labels: dict[str, str]) -> bool:
    """Give the pod these labels, and no other of their sort. False if it has changed meanwhile."""
    present = {
        key: value
        for key, value in pod["metadata"].get("labels", {}).items()
        if key == WATCHED_LABEL or is_group_label(key)
    }
    changes = {"metadata": {"labels": dict.fromkeys(present) | labels}}
    # The right to write a pod's status covers its labels, but not its images.
    path = f"{namespaced('pods', command.pod)}/status"
    return present == labels or await api.patch(path, pod, changes)


async def _set_condition(api: Api, command: BindPod, pod: Json, condition: Json) -> bool:
    """False if the pod has changed meanwhile."""
    path = f"{namespaced('pods', command.pod)}/status"
    return await api.patch(path, pod, {"status": {"conditions": [condition]}})


async def _take_back(api: Api, command: BindPod, pod: Json) -> bool:
    """Remove the record and then the labels. False until both are gone."""
    if statuses.true_condition(pod, statuses.GRANTED_CONDITION) is None:
        return await _label(api, command, pod, {})
    removal = {"type": statuses.GRANTED_CONDITION, "$patch": "delete"}
    await _set_condition(api, command, pod, removal)
    return False


async def _clean_up(api: Api, command: BindPod, reservations: Reservations) -> None:
    """Before the failure is reported, since the core then gives the cards to others."""
    try:
        await reservations.release_unused()
        while (
            (pod := await revocation.read_pod(api, command))
            and not pod["spec"].get("nodeName")
            # An old command that is read again must leave a later one's labels alone.
            and pod["metadata"].get("labels", {}).get(WATCHED_LABEL) == str(command.id.seq)
            and not await _take_back(api, command, pod)
        ):
            pass
    except ApiError as error:
        if not error.is_refusal:
            raise
        logger.warning("cannot clean up after a failed bind", pod=command.pod, cause=str(error))
