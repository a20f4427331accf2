"""What cards, shares and slices cost a queue, on one node and before a node is chosen."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from headrace.core.ledger.devices.cards import Load, load_of, peak
from headrace.core.ledger.resources import Resources, tally
from headrace.core.ledger.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_CORES, WHOLE_CARD_MILLI, Card, Dialect, Slice
from headrace_schemas.objects import Node

# The agents that are told each container's cards, memory and cores.
PORTIONED: tuple[Dialect, ...] = ("hami", "tke")
# Those whose `Card`s are equal parts of a GPU.
SUBDIVIDED: tuple[Dialect, ...] = ("time-slicing", "nvidia-mps", "mig-single")


class ChargeRates(NamedTuple):
    """All of a node that charges depend on. A cluster has few distinct ones."""

    dialect: Dialect | None = None
    cards: frozenset[Card] = frozenset()
    slice_milli: frozenset[tuple[str, int]] = frozenset()

    @classmethod
    def of(cls, node: Node | None) -> "ChargeRates":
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


def share_charge(card: Card, load: Load) -> int:
    """By the scarcer of memory and cores. Rounded down, so a full card stays within one GPU."""
    by_cores = load.cores * WHOLE_CARD_MILLI // (card.cores or WHOLE_CARD_CORES)
    return max(1, by_cores, _memory_charge(load.memory_mib, card.memory_mib))


def slices_charge(rates: ChargeRates, slices: tuple[Slice, ...]) -> int | None:
    """None if the node has no such slices, and can make none."""
    charges = [_slice_charge(rates, each) for each in slices]
    return None if None in charges else sum(filter(None, charges))


def charge_on(rates: ChargeRates, shape: Shape) -> int | None:
    """The most that the pod could cost on such a node. None if it could never run there."""
    for_cards = _cards_charge(rates, shape) if shape.card_count else 0
    for_slices = slices_charge(rates, shape.slices)
    return None if for_cards is None or for_slices is None else for_cards + for_slices


def _cards_charge(rates: ChargeRates, shape: Shape) -> int | None:
    if not (rates.cards and serves(rates.dialect, shape)):
        return None
    if rates.dialect in PORTIONED:
        each = [_dearest({c: load_of(ask, c) for c in rates.cards}) for ask in shape.containers]
        pairs = zip(each, shape.containers, strict=True)
        return (
            peak((ask.count * charge, ask.passing) for charge, ask in pairs) if all(each) else None
        )
    if shape.card_mib:
        load = Load(memory_mib=shape.card_mib)
        return shape.card_count * _dearest(dict.fromkeys(rates.cards, load)) or None
    return shape.card_count * max(card.milli or shape.card_milli for card in rates.cards)


def _slice_charge(rates: ChargeRates, wanted: Slice) -> int | None:
    if wanted.memory_mib and rates.dialect == "nos-mps":
        each = _dearest(dict.fromkeys(rates.cards, Load(memory_mib=wanted.memory_mib)))
    else:
        each = dict(rates.slice_milli).get(wanted.resource, 0)
    return wanted.count * each or None


def _dearest(loads: dict[Card, Load]) -> int:
    """Among the cards that are large enough, or 0."""
    return max((share_charge(c, load) for c, load in loads.items() if load.fits(c)), default=0)


def _memory_charge(memory_mib: int, card_mib: int | None) -> int:
    if not card_mib:
        return WHOLE_CARD_MILLI if memory_mib else 0
    # A percentage was rounded down to whole MiB, and must not cost a thousandth less for that.
    percent = -(-memory_mib * 100 // card_mib)
    if card_mib * percent // 100 == memory_mib:
        return percent * WHOLE_CARD_MILLI // 100
    return memory_mib * WHOLE_CARD_MILLI // card_mib


class QuotaCharges:
    def __init__(self) -> None:
        self.rates_in_use: dict[ChargeRates, int] = {}
        """How many nodes have each."""
        self.revision = 0
        self.has_dialects = self.has_subdivided = self.has_partitioning = False
        self._estimates: WeakKeyDictionary[Shape, Resources] = WeakKeyDictionary()

    def count(self, rates: ChargeRates, sign: int) -> None:
        known = len(self.rates_in_use)
        tally(self.rates_in_use, rates, sign)
        if known != len(self.rates_in_use):
            dialects = {each.dialect for each in self.rates_in_use} - {None}
            self.has_dialects = bool(dialects)
            self.has_subdivided = not dialects.isdisjoint(SUBDIVIDED)
            self.has_partitioning = not dialects.isdisjoint(("nos-mig", "nos-mps"))
            self.revision += 1
            self._estimates.clear()

    def varies(self, shape: Shape) -> bool:
        """Whether what it costs may depend on its node."""
        return shape.is_charged_by_card or (self.has_subdivided and shape.card_count > 0)

    def estimate(self, shape: Shape) -> Resources:
        """What it asks of its queue: the most that it could cost."""
        if not shape.is_charged_by_card:
            return shape.bulk
        if shape not in self._estimates:
            charge = max((charge_on(rates, shape) or 0 for rates in self.rates_in_use), default=0)
            self._estimates[shape] = shape.bulk.with_gpus(charge or shape.bulk.gpu)
        return self._estimates[shape]
