"""What a placed pod has of its node's GPUs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from headrace.core.devices.loads import Load, peak
from headrace.core.devices.prices import Tariff, share_price, slices_price
from headrace.core.shapes import Shape
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import WHOLE_CARD_CORES, WHOLE_CARD_MILLI, Card, Portion

_UNKNOWN_CARD = Card()
_PLACEHOLDER = Load(slots=1)


class Grant(NamedTuple):
    """Fixed when it is made, so that giving it back undoes exactly what taking it did."""

    cards: tuple[int, ...] = ()
    milli: int = 0
    """Of each of those cards, unless it has `loads`."""
    price: int = 0
    loads: tuple[Load, ...] = ()
    """One for each card, or none."""
    portions: tuple[Portion, ...] | None = None


class Misfit(NamedTuple):
    """Why a node has no GPUs for a pod."""

    constraint: Constraint
    subject: str = ""
    needed: int | None = None
    free: int | None = None


NO_GRANT = Grant()


def grant_of_cards(
    cards: Sequence[Card], tariff: Tariff, shape: Shape, chosen: tuple[int, ...]
) -> Grant:
    """For a node whose kubelet picks the devices. An index may be past its last card."""
    price = (slices_price(tariff, shape.slices) or 0) if shape.slices else 0
    if shape.is_placeholder:
        return Grant(chosen, loads=(_PLACEHOLDER,) * len(chosen))
    if shape.card_mib:
        load = Load(memory_mib=shape.card_mib)
        price += sum(share_price(_card(cards, index), load) for index in chosen)
        return Grant(chosen, 0, price, (load,) * len(chosen))
    each = (cards and cards[0].milli) or shape.card_milli
    return Grant(chosen, shape.card_milli, price + shape.card_count * each)


def grant_of_portions(cards: Sequence[Card], portions: Sequence[Portion]) -> Grant:
    """A portion of a card that the node no longer lists is still paid for, but takes no room."""
    index_of = {card.id: index for index, card in enumerate(cards)}
    resolved = []
    by_card: defaultdict[int, list[tuple[Load, bool]]] = defaultdict(list)
    prices: dict[int, tuple[int, bool]] = {}
    for portion in sorted(portions, key=lambda portion: portion.container):
        index = index_of.get(portion.card_id) if portion.card_id else portion.card
        card, passing = _card(cards, index), bool(portion.passing)
        memory_mib = card.memory_mib if portion.memory_mib is None else portion.memory_mib
        if portion.memory_mib is None and portion.memory_percent and memory_mib:
            memory_mib = memory_mib * portion.memory_percent // 100
        load = Load(1, portion.cores, memory_mib or 0)
        if card is _UNKNOWN_CARD or index is None:
            price = max(1, portion.cores * WHOLE_CARD_MILLI // WHOLE_CARD_CORES)
            resolved.append(
                portion.model_copy(update={"card": None}) if portion.card_id else portion
            )
        else:
            price = share_price(card, load)
            by_card[index].append((load, passing))
            if (portion.card, portion.memory_mib) != (index, memory_mib):
                portion = portion.model_copy(update={"card": index, "memory_mib": memory_mib})
            resolved.append(portion)
        prices[portion.container] = prices.get(portion.container, (0,))[0] + price, passing
    chosen = tuple(sorted(by_card))
    loads = tuple(_peak_load(by_card[index]) for index in chosen)
    return Grant(chosen, 0, peak(prices.values()), loads, tuple(resolved))


def _peak_load(containers: list[tuple[Load, bool]]) -> Load:
    if len(containers) == 1:
        return containers[0][0]
    figures = range(len(Load._fields))
    return Load(*(peak((load[i], passing) for load, passing in containers) for i in figures))


def _card(cards: Sequence[Card], index: int | None) -> Card:
    return cards[index] if index is not None and index < len(cards) else _UNKNOWN_CARD
