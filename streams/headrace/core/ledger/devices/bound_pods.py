"""Which devices a pod that is already on a node has, as far as its annotations tell.

A card that fractions share has a reservation pod, which keeps it from the kubelet.
"""

from itertools import count, islice

from headrace.core.ledger.device_model import (
    MILLI,
    NO_DEVICES,
    NO_LOAD,
    DeviceAllocation,
    Load,
    Misfit,
    allocation_of_cards,
    allocation_of_shares,
    cards_in,
)
from headrace.core.ledger.devices.selection import choose_shares, groups_by_card, without_cards
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace_schemas.devices import (
    MAX_CARDS_PER_NODE,
    WHOLE_CARD_MILLI,
    Card,
    Portion,
)
from headrace_schemas.events import Policy


def infer_devices(
    node: NodeState, pod: PodState, policy: Policy, before: DeviceAllocation = NO_DEVICES
) -> DeviceAllocation:
    """The pod holds nothing meanwhile. What it had `before` stands, where it was our own choice."""
    if not before.claims:
        return _infer_cards(node, pod, policy, before)
    # `claim_events` keeps its claims in step. Without cards, it has its whole GPUs by one.
    if before.cards or before.portions:
        return _infer_cards(node, pod, policy, before).with_claims(before.claims)
    return without_cards(node, pod.shape).with_claims(before.claims)


def _infer_cards(
    node: NodeState, pod: PodState, policy: Policy, before: DeviceAllocation
) -> DeviceAllocation:
    shape = pod.shape
    if not shape.wants_gpus:
        return NO_DEVICES
    # A manifest that no API server has stored need not list reservation pods for our own.
    if pod.unverified and (pod.resource_version or not pod.ours) and not is_backed(node, pod):
        kept = before.cards
        return allocation_of_cards(node.cards, node.rates, shape, kept) if kept else NO_DEVICES
    known = before.portions if pod.portions is None else pod.portions
    if shape.card_count and node.shares_by_container and not shape.is_fraction:
        shares = _guessed_shares(node, pod, policy) if known is None else known
        return allocation_of_shares(node.cards, shares)
    if shape.dialect and (node.object is None or not node.cards):
        return allocation_of_shares((), known or ())
    cards = (
        _named_cards(node, pod) if _is_named(pod) else before.cards if not before.portions else ()
    )
    return allocation_of_cards(node.cards, node.rates, shape, cards or _open_cards(node, pod))


def confirms(pod: PodState) -> bool:
    """Whether its annotations only say what it was allocated, as our own do when they come back."""
    said, allocation = pod.portions or (), pod.allocation
    if allocation.portions is None:
        return tuple(None if each.card_id else each.card for each in said) == allocation.cards
    return len(said) == len(allocation.portions) and all(
        (a.card_id == b.card_id if a.card_id else a.card == b.card)
        and (a.container, a.cores, a.memory_mib, a.passing, a.instance)
        == (b.container, b.cores, b.memory_mib, b.passing, b.instance)
        for a, b in zip(said, allocation.portions, strict=True)
    )


def names_other_cards(pod: PodState, said: tuple[Portion, ...] | None) -> bool:
    """No plugin moves a pod from the cards and instances that it names, so its author did."""
    named = {(each.card_id, each.instance) for each in pod.portions or ()}
    moved = any((each.card_id, each.instance) not in named for each in said or ())
    return moved and bool(named) and all(card_id is not None for card_id, _ in named)


def _is_named(pod: PodState) -> bool:
    """Whether it says which of a plain node's cards it shares."""
    return bool(pod.portions) and (pod.shape.is_fraction or pod.shape.is_placeholder)


def is_pinned(pod: PodState) -> bool:
    """Whether its cards' indexes name their reservation pods. Any other is only our own count."""
    by_index = _is_named(pod) and not any(share.card_id for share in pod.portions or ())
    return by_index or (pod.command is not None and pod.command.dialect == "fraction")


def _named_cards(node: NodeState, pod: PodState) -> tuple[int, ...]:
    """In the order of its shares."""
    known = {group: index for index, group in groups_by_card(node).items()}
    shares = (pod.portions or ())[:MAX_CARDS_PER_NODE]
    named = [known.get(each.card_id) if each.card_id else each.card for each in shares]
    taken = cards_in(node.running()).union(named)
    idle = (index for index in count() if index not in taken)
    return tuple(dict.fromkeys(next(idle) if index is None else index for index in named))


def _open_cards(node: NodeState, pod: PodState) -> tuple[int, ...]:
    """Past the last card, if the node is too full."""
    shape, running = pod.shape, node.running()

    def is_open(index: int) -> bool:
        milli, load = running.get((index, MILLI), 0), Load.on(index, running)
        if (milli, load) == (0, NO_LOAD):
            return True
        if not shape.is_fraction:
            return False
        card = node.cards[index] if index < len(node.cards) else Card()
        wanted = load.plus(Load(memory_mib=shape.card_mib)).milli_of(card) + shape.card_milli
        return milli + wanted <= WHOLE_CARD_MILLI

    return tuple(islice(filter(is_open, count()), min(shape.card_count, MAX_CARDS_PER_NODE)))


def _guessed_shares(node: NodeState, pod: PodState, policy: Policy) -> list[Portion]:
    found = choose_shares(node, pod.shape, policy, View.NOW)
    if not isinstance(found, Misfit):
        return found
    # It runs there all the same, so the first cards are booked beyond what they have.
    return [
        Portion(
            container=position,
            card=index,
            memory_mib=ask.memory_mib,
            cores=ask.cores,
            passing=ask.passing or None,
        )
        for position, ask in enumerate(pod.shape.containers)
        for index in range(ask.count)
    ]


def is_backed(node: NodeState, pod: PodState) -> bool:
    """Whether each card that the fraction names has its reservation pod on the node."""
    named = {each.reservation or each.card_id for each in pod.portions or ()}
    return bool(named) and named <= _held_cards(node)


def lacks_reservation_pod(node: NodeState) -> bool:
    """Whether the kubelet's idea of which cards are free may differ from ours.

    It does while a shared card is not reserved, and while the binder, looking for that card,
    holds others under the same index.
    """
    pods = [pod for pod in node.pods.values() if pod.portions and pod.cards and not pod.nominated]
    shared = {p.reservation for pod in pods if pod.shape.is_fraction for p in pod.portions or ()}
    indexes = [pod.cards for pod in pods if pod.shape.is_placeholder]
    return not shared - {None} <= _held_cards(node) or len(indexes) > len(set(indexes))


def _held_cards(node: NodeState) -> set[str]:
    return {
        key
        for pod in node.pods.values()
        if pod.shape.is_placeholder and not pod.terminating
        for share in pod.portions or ()
        if (key := share.reservation or share.card_id)
    }
