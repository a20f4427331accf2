"""What a placed pod has of its node's GPUs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from headrace.core.ledger.devices.cards import Load, peak
from headrace.core.ledger.devices.quota_charges import ChargeRates, share_charge, slices_charge
from headrace.core.ledger.shapes import Shape
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import WHOLE_CARD_CORES, WHOLE_CARD_MILLI, Card, Portion

_UNKNOWN_CARD = Card()
_PLACEHOLDER = Load(slots=1)


class DeviceAllocation(NamedTuple):
    """Fixed when it is made, so that giving it back undoes exactly what taking it did."""

    cards: tuple[int, ...] = ()
    milli: int = 0
    """Of each of those cards, unless it has `loads`."""
    charge: int = 0
    loads: tuple[Load, ...] = ()
    """One for each card, or none."""
    portions: tuple[Portion, ...] | None = None


class Misfit(NamedTuple):
    """Why a node has no GPUs for a pod."""

    constraint: Constraint
    subject: str = ""
    needed: int | None = None
    free: int | None = None


NO_DEVICES = DeviceAllocation()


def allocation_of_cards(
    cards: Sequence[Card], rates: ChargeRates, shape: Shape, chosen: tuple[int, ...]
) -> DeviceAllocation:
    """For a node whose kubelet picks the devices. An index may be past its last card."""
    charge = (slices_charge(rates, shape.slices) or 0) if shape.slices else 0
    if shape.is_placeholder:
        return DeviceAllocation(chosen, loads=(_PLACEHOLDER,) * len(chosen))
    if shape.card_mib:
        load = Load(memory_mib=shape.card_mib)
        charge += sum(share_charge(_card(cards, index), load) for index in chosen)
        return DeviceAllocation(chosen, 0, charge, (load,) * len(chosen))
    each = (cards and cards[0].milli) or shape.card_milli
    return DeviceAllocation(chosen, shape.card_milli, charge + shape.card_count * each)


def allocation_of_shares(cards: Sequence[Card], portions: Sequence[Portion]) -> DeviceAllocation:
    """A portion of a card that the node no longer lists is still paid for, but takes no room."""
    index_of = {card.id: index for index, card in enumerate(cards)}
    resolved = []
    by_card: defaultdict[int, list[tuple[Load, bool]]] = defaultdict(list)
    charges: dict[int, tuple[int, bool]] = {}
    for portion in sorted(portions, key=lambda portion: portion.container):
        index = index_of.get(portion.card_id) if portion.card_id else portion.card
        card, passing = _card(cards, index), bool(portion.passing)
        memory_mib = card.memory_mib if portion.memory_mib is None else portion.memory_mib
        if portion.memory_mib is None and portion.memory_percent and memory_mib:
            memory_mib = memory_mib * portion.memory_percent // 100
        load = Load(1, portion.cores, memory_mib or 0)
        if card is _UNKNOWN_CARD or index is None:
            charge = max(1, portion.cores * WHOLE_CARD_MILLI // WHOLE_CARD_CORES)
            resolved.append(
                portion.model_copy(update={"card": None}) if portion.card_id else portion
            )
        else:
            charge = share_charge(card, load)
            by_card[index].append((load, passing))
            if (portion.card, portion.memory_mib) != (index, memory_mib):
                portion = portion.model_copy(update={"card": index, "memory_mib": memory_mib})
            resolved.append(portion)
        charges[portion.container] = charges.get(portion.container, (0,))[0] + charge, passing
    chosen = tuple(sorted(by_card))
    loads = tuple(_peak_load(by_card[index]) for index in chosen)
    return DeviceAllocation(chosen, 0, peak(charges.values()), loads, tuple(resolved))


def _peak_load(containers: list[tuple[Load, bool]]) -> Load:
    if len(containers) == 1:
        return containers[0][0]
    figures = range(len(Load._fields))
    return Load(*(peak((load[i], passing) for load, passing in containers) for i in figures))


def _card(cards: Sequence[Card], index: int | None) -> Card:
    return cards[index] if index is not None and index < len(cards) else _UNKNOWN_CARD
