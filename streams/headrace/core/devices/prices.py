"""What GPUs cost a queue, in thousandths of a GPU. It depends on the card that a pod gets."""

from typing import NamedTuple

from headrace.core.devices.loads import Load, load_of, peak
from headrace.core.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_CORES, WHOLE_CARD_MILLI, Card, Dialect, Slice
from headrace_schemas.objects import Node

# The agents that are told each container's cards, memory and cores.
PORTIONED: tuple[Dialect, ...] = ("hami", "tke")
# Those whose `Card`s are equal parts of a GPU.
SUBDIVIDED: tuple[Dialect, ...] = ("time-slicing", "nvidia-mps", "mig-single")


class Tariff(NamedTuple):
    """All of a node that prices depend on. A cluster has few distinct ones."""

    dialect: Dialect | None = None
    cards: frozenset[Card] = frozenset()
    slice_milli: frozenset[tuple[str, int]] = frozenset()

    @classmethod
    def of(cls, node: Node | None) -> "Tariff":
        if node is None:
            return cls()
        sizes = {(card.memory_mib, card.cores, card.milli) for card in node.cards}
        cards = (Card(memory_mib=mib, cores=cores, milli=milli) for mib, cores, milli in sizes)
        return cls(node.dialect, frozenset(cards), frozenset((node.slice_milli or {}).items()))


def serves(dialect: Dialect | None, shape: Shape) -> bool:
    """Whether such a node's agent understands the pod's request for cards."""
    if shape.dialect:
        return dialect == shape.dialect
    if shape.is_fraction:
        return dialect is None
    return dialect in (None, "hami", *SUBDIVIDED)


def share_price(card: Card, load: Load) -> int:
    """By the scarcer of memory and cores. Rounded down, so a full card stays within one GPU."""
    by_cores = load.cores * WHOLE_CARD_MILLI // (card.cores or WHOLE_CARD_CORES)
    return max(1, by_cores, _memory_price(load.memory_mib, card.memory_mib))


def slices_price(tariff: Tariff, slices: tuple[Slice, ...]) -> int | None:
    """None if the node has no such slices, and can make none."""
    prices = [_slice_price(tariff, each) for each in slices]
    return None if None in prices else sum(filter(None, prices))


def quote(tariff: Tariff, shape: Shape) -> int | None:
    """The most that the pod could cost on such a node. None if it could never run there."""
    for_cards = _cards_price(tariff, shape) if shape.card_count else 0
    for_slices = slices_price(tariff, shape.slices)
    return None if for_cards is None or for_slices is None else for_cards + for_slices


def _cards_price(tariff: Tariff, shape: Shape) -> int | None:
    if not (tariff.cards and serves(tariff.dialect, shape)):
        return None
    if tariff.dialect in PORTIONED:
        each = [_dearest({c: load_of(ask, c) for c in tariff.cards}) for ask in shape.containers]
        pairs = zip(each, shape.containers, strict=True)
        return peak((ask.count * price, ask.passing) for price, ask in pairs) if all(each) else None
    if shape.card_mib:
        load = Load(memory_mib=shape.card_mib)
        return shape.card_count * _dearest(dict.fromkeys(tariff.cards, load)) or None
    return shape.card_count * max(card.milli or shape.card_milli for card in tariff.cards)


def _slice_price(tariff: Tariff, wanted: Slice) -> int | None:
    if wanted.memory_mib and tariff.dialect == "nos-mps":
        each = _dearest(dict.fromkeys(tariff.cards, Load(memory_mib=wanted.memory_mib)))
    else:
        each = dict(tariff.slice_milli).get(wanted.resource, 0)
    return wanted.count * each or None


def _dearest(loads: dict[Card, Load]) -> int:
    """Among the cards that are large enough, or 0."""
    return max((share_price(c, load) for c, load in loads.items() if load.fits(c)), default=0)


def _memory_price(memory_mib: int, card_mib: int | None) -> int:
    if not card_mib:
        return WHOLE_CARD_MILLI if memory_mib else 0
    # A percentage was rounded down to whole MiB, and must not cost a thousandth less for that.
    percent = -(-memory_mib * 100 // card_mib)
    if card_mib * percent // 100 == memory_mib:
        return percent * WHOLE_CARD_MILLI // 100
    return memory_mib * WHOLE_CARD_MILLI // card_mib
