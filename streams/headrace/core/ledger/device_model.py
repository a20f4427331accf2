"""The device model: what a pod's allocation consumes of a node's devices, and its quota charge.

As in DRA, a device has attributes (its `Card`) and capacities, and may draw on counters that it
shares with others. Each way to ask for GPUs is translated here into amounts of counters:

    whole cards, replicas, fractions    MILLI of each card, and the shared ALL_MILLI
    fractions by memory                 MEMORY of each card
    HAMi and TKE shares                 SLOTS, CORES and MEMORY of each card
    instances in HAMi's MIG mode        the same, and each of the POSITIONS that they take
    MIG, MPS, other vendors' GPUs       a resource of the node, since the kubelet picks the device
    ResourceClaims                      counters of their devices' pools, as `dra/pools.py` has it
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

from headrace.core.ledger.mig_instances import instance_users, profile_of, profiles_for
from headrace.core.ledger.resources import UNLIMITED, GpusByModel, Resources, Shape, tally
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import (
    MAX_MIG_POSITIONS,
    PARTITION_DIALECTS,
    REPLICA_DIALECTS,
    SHARE_DIALECTS,
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    Card,
    ContainerGpus,
    Dialect,
    InstanceProfile,
    MigInstance,
    Portion,
    Slice,
)
from headrace_schemas.dra import Allocation
from headrace_schemas.objects import Node

CounterId = str | tuple[int, str]
"""A resource of the node, or a card's index with the name of one of its capacities."""
Counters = dict[CounterId, int]

MILLI, SLOTS, CORES, MEMORY = "milli", "slots", "cores", "memory_mib"
POSITIONS = tuple(f"position {each}" for each in range(MAX_MIG_POSITIONS))
# The index of a counter that all the cards share.
SHARED = -1
# It keeps the node from being overbooked when pods hold cards that it no longer has.
ALL_MILLI = SHARED, MILLI
# How many allocations consume other capacities than thousandths.
LOADED = SHARED, "loads"

UNHEALTHY = "unhealthy"

MAX_CACHED = 4096
_UNKNOWN_CARD = Card()


class Load(NamedTuple):
    """Amounts of the capacities of one card, other than its thousandths."""

    slots: int = 0
    cores: int = 0
    memory_mib: int = 0

    @classmethod
    def on(cls, index: int, used: Counters) -> "Load":
        get = used.get
        return cls(get((index, SLOTS), 0), get((index, CORES), 0), get((index, MEMORY), 0))

    @classmethod
    def of_instance(cls, profile: InstanceProfile) -> "Load":
        """Its cores are rounded down, so that all of a card's instances fit in it."""
        return cls(1, profile.milli * WHOLE_CARD_CORES // WHOLE_CARD_MILLI, profile.memory_mib)

    def plus(self, other: "Load", times: int = 1) -> "Load":
        return Load(
            self.slots + times * other.slots,
            self.cores + times * other.cores,
            self.memory_mib + times * other.memory_mib,
        )

    def milli_of(self, card: Card) -> int:
        """Of whichever is the fuller, the card's memory or its cores. Rounded up."""
        return max(_part(self.memory_mib, card.memory_mib), _part(self.cores, card.cores))


class ClaimDevices(NamedTuple):
    """What one of a pod's ResourceClaims holds."""

    allocation: Allocation
    gpus: GpusByModel = ()
    """What each device that is a GPU, or a part of one, costs."""
    replaces: bool = False
    """The claim has another allocation, which the binder clears first."""
    key: str = ""
    """Of the claim. It is set when the pod is booked."""
    pays: bool = True
    """False if the claim is charged to another of its pods."""


class DeviceAllocation(NamedTuple):
    """Fixed when it is made, so that releasing it undoes exactly what booking it did."""

    cards: tuple[int, ...] = ()
    milli: int = 0
    """Of each of those cards, unless it has `loads`."""
    charge: int = 0
    """What it costs its queue, in thousandths of a GPU."""
    loads: tuple[Load, ...] = ()
    """One for each card, or none."""
    portions: tuple[Portion, ...] | None = None
    """Each container's shares, where the device plugin is told them."""
    claims: tuple[ClaimDevices, ...] = ()
    """In the order of its shape's, and then the one for its extended resources."""

    @property
    def paid_for_claims(self) -> GpusByModel:
        """It is part of `charge`."""
        return tuple(gpu for held in self.claims if held.pays for gpu in held.gpus)

    def with_claims(self, claims: tuple[ClaimDevices, ...]) -> "DeviceAllocation":
        before = sum(milli for _, milli in self.paid_for_claims)
        after = sum(milli for held in claims if held.pays for _, milli in held.gpus)
        return self._replace(claims=claims, charge=self.charge - before + after)

    @property
    def consumed(self) -> tuple[tuple[CounterId, int], ...]:
        amounts = _consumed(self.cards, self.milli, self.loads) if self.cards else ()
        if self.portions and (instances := self.instances):
            taken = (
                (i, name) for i, each in instances for name in POSITIONS[each.start :][: each.size]
            )
            return *amounts, *((counter, 1) for counter in dict.fromkeys(taken))
        return amounts

    @property
    def instances(self) -> list[tuple[int, MigInstance]]:
        """Each once, with its card's index."""
        held = (
            (s.card, s.instance) for s in self.portions or () if s.instance and s.card is not None
        )
        return list(dict.fromkeys(held))


class Misfit(NamedTuple):
    """Why a node has no GPUs for a pod."""

    constraint: Constraint
    subject: str = ""
    needed: int | None = None
    free: int | None = None

    @classmethod
    def of_faults(cls, cards: Iterable[Card]) -> "Misfit":
        """It names the first fault, unless that is what the reason says anyway."""
        fault = next((card.fault for card in cards if card.fault), UNHEALTHY)
        return cls("GpuFault", "" if fault == UNHEALTHY else fault)


NO_LOAD = Load()
NO_DEVICES = DeviceAllocation()


@lru_cache(MAX_CACHED)
def _consumed(
    cards: tuple[int, ...], milli: int, loads: tuple[Load, ...]
) -> tuple[tuple[CounterId, int], ...]:
    if not loads:
        return *(((index, MILLI), milli) for index in cards), (ALL_MILLI, milli * len(cards))
    # With its zeros, since a card that is overbooked in any capacity takes no further load.
    each = zip(cards, loads, strict=True)
    return *(((i, name), n) for i, load in each for name, n in load._asdict().items()), (LOADED, 1)


def limits_of(node: Node) -> Counters:
    """How much there is of each of the node's counters."""
    all_milli = 0 if node.partitioning else len(node.cards) * WHOLE_CARD_MILLI
    limits: Counters = {ALL_MILLI: all_milli, LOADED: UNLIMITED}
    limits.update(node.allocatable.items())
    for index, card in enumerate(node.cards):
        limits |= _card_limits(index, card.slots, card.cores or 0, card.memory_mib or 0)
        if card.profiles:
            limits |= {(index, name): 1 for name in POSITIONS}
    return limits


@lru_cache(MAX_CACHED)
def _card_limits(index: int, slots: int | None, cores: int, memory_mib: int) -> Counters:
    """Cached so that nodes share the keys."""
    amounts = {SLOTS: UNLIMITED if slots is None else slots, CORES: cores, MEMORY: memory_mib}
    return {(index, name): n for name, n in (amounts | {MILLI: WHOLE_CARD_MILLI}).items()}


def cards_in(used: Iterable[CounterId]) -> set[int]:
    return {counter[0] for counter in used if isinstance(counter, tuple)} - {SHARED}


class ChargeRates(NamedTuple):
    """All of a node that charges depend on. A cluster has few distinct ones."""

    dialect: Dialect | None = None
    cards: frozenset[Card] = frozenset()
    slice_milli: frozenset[tuple[str, int]] = frozenset()

    @classmethod
    def of(cls, node: Node | None) -> "ChargeRates":
        if node is None:
            return cls()
        sizes = {(card.memory_mib, card.cores, card.milli, card.profiles) for card in node.cards}
        cards = frozenset(starmap(_card_of_size, sizes))
        return cls(node.dialect, cards, frozenset((node.slice_milli or {}).items()))


@lru_cache(MAX_CACHED)
def _card_of_size(
    mib: int | None,
    cores: int | None,
    milli: int | None,
    profiles: tuple[InstanceProfile, ...] | None,
) -> Card:
    """Cached so that nodes share it, and compare it by identity."""
    return Card(memory_mib=mib, cores=cores, milli=milli, profiles=profiles)


def allocation_of_cards(
    cards: Sequence[Card], rates: ChargeRates, shape: Shape, chosen: tuple[int, ...]
) -> DeviceAllocation:
    """For a node whose kubelet picks the devices. An index may be past its last card."""
    charge = (slices_charge(rates, shape.slices) or 0) if shape.slices else 0
    if shape.is_placeholder:
        return DeviceAllocation(chosen, loads=(Load(slots=1),) * len(chosen))
    if shape.card_mib:
        load = Load(memory_mib=shape.card_mib)
        charge += sum(_share_charge(_card(cards, index), load) for index in chosen)
        return DeviceAllocation(chosen, 0, charge, (load,) * len(chosen))
    each = (cards and cards[0].milli) or shape.card_milli
    return DeviceAllocation(chosen, shape.card_milli, charge + shape.card_count * each)


def allocation_of_shares(cards: Sequence[Card], shares: Sequence[Portion]) -> DeviceAllocation:
    """A share of a card that the node no longer lists is still charged, but consumes nothing."""
    index_of = {card.id: index for index, card in enumerate(cards)}
    resolved = []
    by_card: defaultdict[int, list[tuple[Load, bool]]] = defaultdict(list)
    charges: dict[int, tuple[int, bool]] = {}
    instances: set[tuple[int, MigInstance | None]] = set()
    for share in sorted(shares, key=lambda share: share.container):
        index = index_of.get(share.card_id) if share.card_id else share.card
        card, passing = _card(cards, index), bool(share.passing)
        memory_mib = card.memory_mib if share.memory_mib is None else share.memory_mib
        if share.memory_mib is None and share.memory_percent and memory_mib:
            memory_mib = memory_mib * share.memory_percent // 100
        load = Load(1, share.cores, memory_mib or 0)
        if card is _UNKNOWN_CARD or index is None:
            charge = max(1, share.cores * WHOLE_CARD_MILLI // WHOLE_CARD_CORES)
            resolved.append(share.model_copy(update={"card": None}) if share.card_id else share)
        elif profile := profile_of(share.instance, card):
            charge, passing = 0, False
            if (index, share.instance) not in instances:
                instances.add((index, share.instance))
                charge = profile.milli
                by_card[index].append((Load.of_instance(profile), False))
            figures = {"memory_mib": profile.memory_mib, "cores": profile.cores}
            resolved.append(share.model_copy(update={"card": index, **figures}))
        else:
            charge = _share_charge(card, load)
            if card.profiles and not share.instance:
                # Its instance may be anywhere on the card, so no other can be made there.
                load = load._replace(slots=card.slots or UNLIMITED)
            by_card[index].append((load, passing))
            if (share.card, share.memory_mib) != (index, memory_mib):
                share = share.model_copy(update={"card": index, "memory_mib": memory_mib})
            resolved.append(share)
        charges[share.container] = charges.get(share.container, (0,))[0] + charge, passing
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


def load_of(ask: ContainerGpus, card: Card) -> Load:
    if ask.memory_mib is not None:
        return Load(1, ask.cores, ask.memory_mib)
    return Load(1, ask.cores, (card.memory_mib or 0) * ask.memory_percent // 100)


def peak(containers: Iterable[tuple[int, bool]]) -> int:
    """The most in use at once, given each container's amount and whether it is passing.

    An init container runs beside only those sidecars that come before it.
    """
    lasting = most = 0
    for amount, passing in containers:
        most = max(most, lasting + amount)
        lasting += 0 if passing else amount
    return most


def serves(dialect: Dialect | None, shape: Shape) -> bool:
    """Whether such a node's device plugin understands the pod's request for cards."""
    if shape.dialect:
        return dialect == shape.dialect
    if shape.is_fraction:
        return dialect is None
    return dialect in (None, "hami", *REPLICA_DIALECTS)


class QuotaCharges:
    """What a pod costs its queue before it has a node."""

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
            self.has_subdivided = not dialects.isdisjoint(REPLICA_DIALECTS)
            self.has_partitioning = not dialects.isdisjoint(PARTITION_DIALECTS)
            self.revision += 1
            self._estimates.clear()

    def varies(self, shape: Shape) -> bool:
        """Whether what it costs may depend on its node."""
        return shape.is_charged_by_card or (self.has_subdivided and shape.card_count > 0)

    def estimate(self, shape: Shape) -> Resources:
        """What it asks of its queue: the most that it could cost."""
        if not shape.is_charged_by_card:
            return shape.min_resources
        if shape not in self._estimates:
            charge = max((charge_on(rates, shape) or 0 for rates in self.rates_in_use), default=0)
            charge = charge or (shape.plain or shape).min_resources.gpu
            by_claims = shape.needs.devices.counted_gpu_milli if shape.needs.devices else 0
            self._estimates[shape] = shape.min_resources.with_gpus(charge + by_claims)
        return self._estimates[shape]


def charge_on(rates: ChargeRates, shape: Shape) -> int | None:
    """The most that the pod could cost on such a node. None if it could never run there."""
    for_cards = _cards_charge(rates, shape) if shape.card_count else 0
    for_slices = slices_charge(rates, shape.slices)
    return None if for_cards is None or for_slices is None else for_cards + for_slices


def slices_charge(rates: ChargeRates, slices: tuple[Slice, ...]) -> int | None:
    """None if the node has no such slices, and can make none."""
    charges = [_slice_charge(rates, each) for each in slices]
    return None if None in charges else sum(filter(None, charges))


def _cards_charge(rates: ChargeRates, shape: Shape) -> int | None:
    if not (rates.cards and serves(rates.dialect, shape)):
        return None
    if rates.dialect in SHARE_DIALECTS:
        shared = [card for card in rates.cards if not card.profiles]
        each = [_highest({c: load_of(ask, c) for c in shared}) for ask in shape.containers]
        pairs = zip(each, shape.containers, strict=True)
        as_shares = peak((ask.count * n, ask.passing) for n, ask in pairs) if all(each) else 0
        return max(as_shares, _instances_charge(rates, shape)) or None
    if shape.card_mib:
        return shape.card_count * _by_memory(rates, shape.card_mib) or None
    return shape.card_count * max(card.milli or shape.card_milli for card in rates.cards)


def _instances_charge(rates: ChargeRates, shape: Shape) -> int:
    """0 if no card in MIG mode has profiles that are large enough."""
    cards = [card for card in rates.cards if card.profiles]
    charges = [
        max(next((each.milli for each in profiles_for(asks, card)), 0) for card in cards)
        for asks in (
            [shape.containers[position] for position in users]
            for users in instance_users(shape.containers, cards)
        )
    ]
    return sum(charges) if all(charges) else 0


def _slice_charge(rates: ChargeRates, wanted: Slice) -> int | None:
    if wanted.memory_mib and rates.dialect == "nos-mps":
        return wanted.count * _by_memory(rates, wanted.memory_mib) or None
    return wanted.count * dict(rates.slice_milli).get(wanted.resource, 0) or None


def _by_memory(rates: ChargeRates, memory_mib: int) -> int:
    return _highest(dict.fromkeys(rates.cards, Load(memory_mib=memory_mib)))


def _highest(loads: dict[Card, Load]) -> int:
    """The highest charge among the cards that are large enough, or 0."""
    charges = (
        _share_charge(card, load)
        for card, load in loads.items()
        if load.cores <= (card.cores or 0) and load.memory_mib <= (card.memory_mib or 0)
    )
    return max(charges, default=0)


def _share_charge(card: Card, load: Load) -> int:
    """By the scarcer of memory and cores. Rounded down, so a full card stays within one GPU."""
    by_cores = load.cores * WHOLE_CARD_MILLI // (card.cores or WHOLE_CARD_CORES)
    return max(1, by_cores, _memory_charge(load.memory_mib, card.memory_mib))


def _memory_charge(memory_mib: int, card_mib: int | None) -> int:
    if not card_mib:
        return WHOLE_CARD_MILLI if memory_mib else 0
    # A percentage was rounded down to whole MiB, and must not cost a thousandth less for that.
    percent = -(-memory_mib * 100 // card_mib)
    if card_mib * percent // 100 == memory_mib:
        return percent * WHOLE_CARD_MILLI // 100
    return memory_mib * WHOLE_CARD_MILLI // card_mib


def _part(amount: int, whole: int | None) -> int:
    if not whole:
        return WHOLE_CARD_MILLI if amount else 0
    return -(-amount * WHOLE_CARD_MILLI // whole)
