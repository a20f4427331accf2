"""What a placed pod takes of its node, and what its queue is charged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from headrace_schemas.decisions import Seat
from headrace_schemas.devices import (
    MAX_CARDS_PER_NODE,
    SHARE_DIALECTS,
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    Card,
    ContainerGpus,
    GpuRequest,
    MigInstance,
    Portion,
    Slice,
)
from headrace_schemas.objects import Needs, Node

Resource = tuple[int | None, str]
"""A card's index and one of its figures, or None and one of the node's resources."""
Charge = tuple[int, int, int]
"""Thousandths of a GPU, millicores and bytes."""

GPU_MILLI = "gpu_milli"
_POSITION = "instances at MIG position "
_UNLISTED = Card()


class Usage(NamedTuple):
    amounts: dict[Resource, int]
    charge: Charge


def capacity(node: Node | None, resource: Resource) -> int | None:
    """None if there is no bound."""
    index, name = resource
    if node is None:
        return 0
    if index is None:
        whole = len(node.cards) * WHOLE_CARD_MILLI
        return whole if name == GPU_MILLI else node.allocatable.get(name, 0)
    if index >= len(node.cards):
        return 0
    card = node.cards[index]
    if name == "slots":
        return card.slots
    if name.startswith(_POSITION):
        return 1
    return WHOLE_CARD_MILLI if name == GPU_MILLI else int(getattr(card, name) or 0)


def has_container_shares(node: Node | None) -> bool:
    """Whether its agent is told each container's cards, memory and cores."""
    return node is not None and node.dialect in SHARE_DIALECTS


def without_extended(needs: Needs, node: Node | None) -> Needs:
    """For a pod with a claim for them: without the extended resources that its node lacks."""
    offered = node.allocatable if node else {}
    requests = {r: n for r, n in needs.requests.items() if offered.get(r) or "/" not in r}
    slices = tuple(each for each in needs.slices or () if each.resource in requests)
    gpus = needs.gpus if node and node.cards else None
    return needs.model_copy(update={"requests": requests, "slices": slices, "gpus": gpus})


def extended_gpu_milli(needs: Needs, node: Node | None) -> int:
    """The least that such a claim costs, whatever its devices are."""
    left = without_extended(needs, node)
    cards = needs.gpus.count * WHOLE_CARD_MILLI if needs.gpus and not left.gpus else 0
    others = (each for each in needs.slices or () if each.resource not in left.requests)
    return cards + sum(each.count * (each.milli or 0) for each in others)


def usage(needs: Needs, placement: Seat, node: Node | None) -> Usage:
    amounts: dict[Resource, int] = {(None, name): n for name, n in needs.requests.items() if n}
    amounts[None, "pods"] = 1
    gpus, cards, milli = needs.gpus, node.cards if node else (), 0
    if gpus and not gpus.placeholder:
        is_fraction = gpus.memory_mib or gpus.milli < WHOLE_CARD_MILLI
        if not gpus.dialect and (is_fraction or not has_container_shares(node)):
            milli = _take_cards(amounts, gpus, placement.cards, cards)
        elif placement.portions:
            milli = _take_portions(amounts, placement.portions, cards)
        else:
            # With no cards named either, it is paid for but cannot be held against any.
            milli = _take_portions(
                amounts if placement.cards else {}, _as_asked(gpus, placement, cards), cards
            )
    if needs.slices and node:
        milli += sum(each.count * _slice_charge(each, node) for each in needs.slices)
    return Usage(amounts, (milli, needs.requests.get("cpu", 0), needs.requests.get("memory", 0)))


def card_models(placement: Seat, node: Node | None) -> list[str]:
    """One for each of its cards, or the node's if it has none. An unknown one is empty."""
    if node is None or not node.cards:
        return [(node and node.gpu_model) or ""]
    named = sorted({_index(each, node.cards) for each in placement.portions or ()})
    known = [index for index in named or placement.cards if index < len(node.cards)]
    return [node.cards[index].model or "" for index in known or [0]]


def _take_cards(
    amounts: dict[Resource, int], gpus: GpuRequest, chosen: Sequence[int], cards: Sequence[Card]
) -> int:
    """A pod whose cards nobody named still counts in the node's total."""
    card = _card(cards, chosen[0] if chosen and chosen[0] < len(cards) else 0)
    milli, charge = gpus.milli, card.milli or gpus.milli
    if gpus.memory_mib:
        milli = gpus.memory_mib * WHOLE_CARD_MILLI // (card.memory_mib or gpus.memory_mib)
        charge = _share_charge(card, gpus.memory_mib, 0)
    amounts[None, GPU_MILLI] = gpus.count * milli
    for index in chosen:
        amounts[index, GPU_MILLI] = amounts.get((index, GPU_MILLI), 0) + milli
        if gpus.memory_mib:
            amounts[index, "memory_mib"] = amounts.get((index, "memory_mib"), 0) + gpus.memory_mib
    return gpus.count * charge


def _as_asked(gpus: GpuRequest, placement: Seat, cards: Sequence[Card]) -> Iterator[Portion]:
    asks = gpus.containers or (ContainerGpus(count=min(gpus.count, MAX_CARDS_PER_NODE)),)
    for position, ask in enumerate(asks):
        for index in placement.cards[: ask.count] or [0] * ask.count:
            by_percent = (_card(cards, index).memory_mib or 0) * ask.memory_percent // 100
            yield Portion.model_construct(
                container=position,
                card=index,
                memory_mib=by_percent if ask.memory_mib is None else ask.memory_mib,
                cores=ask.cores,
                passing=ask.passing,
            )


def _take_portions(
    amounts: dict[Resource, int], portions: Iterable[Portion], cards: Sequence[Card]
) -> int:
    uses: defaultdict[Resource, list[tuple[int, bool]]] = defaultdict(list)
    charges: dict[int, tuple[int, bool]] = {}
    instances: dict[tuple[int, MigInstance], list[bool]] = {}
    for portion in sorted(portions, key=lambda portion: portion.container):
        index, passing = _index(portion, cards), bool(portion.passing)
        card = _card(cards, index)
        if portion.instance and portion.instance.profile in _profile_milli(card):
            instances.setdefault((index, portion.instance), []).append(passing)
            continue
        by_percent = (card.memory_mib or 0) * (portion.memory_percent or 100) // 100
        memory_mib = by_percent if portion.memory_mib is None else portion.memory_mib
        uses[index, "slots"].append((1, passing))
        uses[index, "cores"].append((portion.cores, passing))
        uses[index, "memory_mib"].append((memory_mib, passing))
        so_far = charges.get(portion.container, (0, passing))[0]
        charges[portion.container] = (
            so_far + _share_charge(card, memory_mib, portion.cores),
            passing,
        )
    for resource, containers in uses.items():
        if amount := max(_moments(containers)):
            amounts[resource] = amount
    return max(_moments(charges.values()), default=0) + sum(
        _take_instance(amounts, index, instance, cards[index], users)
        for (index, instance), users in instances.items()
    )


def _take_instance(
    amounts: dict[Resource, int], index: int, instance: MigInstance, card: Card, users: list[bool]
) -> int:
    """`users` says of each container that is given it whether it passes. All but the last must."""
    at_once = max(_moments((1, passing) for passing in users))
    taken = {f"{_POSITION}{instance.start + each}": at_once for each in range(instance.size)}
    for name, amount in (taken | {"slots": 1}).items():
        amounts[index, name] = amounts.get((index, name), 0) + amount
    return _profile_milli(card)[instance.profile]


def _profile_milli(card: Card) -> dict[str, int]:
    return {each.name: each.milli for each in card.profiles or ()}


def _moments(containers: Iterable[tuple[int, bool]]) -> Iterator[int]:
    """What is in use as each container starts. Init containers have ended by the next start."""
    lasting = 0
    for amount, passing in containers:
        yield lasting + amount
        if not passing:
            lasting += amount


def _index(portion: Portion, cards: Sequence[Card]) -> int:
    """Past the last card for one that the node does not list."""
    if portion.card_id:
        return next((i for i, card in enumerate(cards) if card.id == portion.card_id), len(cards))
    return len(cards) if portion.card is None else portion.card


def _card(cards: Sequence[Card], index: int) -> Card:
    return cards[index] if index < len(cards) else _UNLISTED


def _share_charge(card: Card, memory_mib: int, cores: int) -> int:
    by_memory = 0
    if card.memory_mib:
        by_memory = memory_mib * WHOLE_CARD_MILLI // card.memory_mib
        # A percentage of the card was rounded down to whole MiB, and still costs that percentage.
        percent = (by_memory + 10) // 10
        if by_memory % 10 and card.memory_mib * percent // 100 == memory_mib:
            by_memory = percent * 10
    return max(1, by_memory, cores * WHOLE_CARD_MILLI // (card.cores or WHOLE_CARD_CORES))


def _slice_charge(wanted: Slice, node: Node) -> int:
    if wanted.memory_mib and node.dialect == "nos-mps":
        return _share_charge(_card(node.cards, 0), wanted.memory_mib, 0)
    return (node.slice_milli or {}).get(wanted.resource, 0)
