"""Reservation pods, which keep shared cards from the kubelet, and what they mean for placement."""

from collections.abc import Iterable

from headrace.core.ledger.devices.allocation import Misfit
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.shapes import POD_SLOTS


def is_backed(node: NodeState, pod: PodState) -> bool:
    """Whether each card that the fraction names has its reservation pod on the node."""
    named = {each.reservation or each.card_id for each in pod.portions or ()}
    return bool(named) and named <= _reserved(node)


def lacks_reservation(node: NodeState) -> bool:
    """Whether the kubelet's idea of which cards are free may differ from ours.

    It does while a shared card is not reserved, and while the binder, looking for that card,
    holds others under the same index.
    """
    pods = [pod for pod in node.pods.values() if pod.portions and pod.cards and not pod.nominated]
    shared = {p.reservation for pod in pods if pod.shape.is_fraction for p in pod.portions or ()}
    indexes = [pod.cards for pod in pods if pod.shape.is_placeholder]
    return not shared - {None} <= _reserved(node) or len(indexes) > len(set(indexes))


def _reserved(node: NodeState) -> set[str]:
    return {
        key
        for pod in node.pods.values()
        if pod.shape.is_placeholder and not pod.terminating
        for portion in pod.portions or ()
        if (key := portion.reservation or portion.card_id)
    }


def shared_cards(pods: Iterable[PodState]) -> set[int]:
    """Those that have a reservation pod, or are about to."""
    sharing = (pod for pod in pods if pod.shape.is_fraction or pod.shape.is_placeholder)
    return {index for pod in sharing for index in pod.cards}


def slot_misfit(node: NodeState, shared: Iterable[int], view: View) -> Misfit | None:
    """For a pod that would share these cards, or none. Each shared card takes a pod slot too.

    A node with no slot at all is left to the count of its resources.
    """
    if not (node.is_short_of_slots(view) and node.free(POD_SLOTS, view)):
        return None
    # A reservation goes with its last sharer, so later only the cards that are shared count.
    later = node.pods_in(View.LATER if view is View.NOW else view)
    moments = [[pod for pod in later if not pod.shape.is_placeholder]]
    if view is View.NOW:
        moments.append([pod for pod in node.pods.values() if not pod.nominated])
    for pods in moments:
        reserved = shared_cards(pods)
        others = sum(not pod.shape.is_placeholder for pod in pods)
        free = node.free(POD_SLOTS, View.EMPTY) - others - len(reserved)
        if (needed := 1 + len(set(shared) - reserved)) > free:
            return Misfit("ReservationSlot", "", needed, max(0, free))
    return None
