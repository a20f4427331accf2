"""A node, the pods that are on it, and what they leave free: now, later, or if it were empty."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, NamedTuple, Protocol

from pydantic import Field

from headrace.core.ledger.device_model import (
    ALL_MILLI,
    LOADED,
    MEMORY,
    MILLI,
    NO_LOAD,
    POSITIONS,
    ChargeRates,
    ClaimDevices,
    CounterId,
    Counters,
    DeviceAllocation,
    Load,
    Misfit,
    cards_in,
    limits_of,
)
from headrace.core.ledger.pods import Backoff, PodState
from headrace.core.ledger.resources import (
    NOTHING,
    POD_SLOTS,
    UNLIMITED,
    WHOLE_GPUS,
    GpusByModel,
    Resources,
    Shape,
    plus,
)
from headrace_schemas.commands import PartitionNode
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_CARDS_PER_NODE,
    SHARE_DIALECTS,
    WHOLE_CARD_MILLI,
    Card,
    Dialect,
    Geometry,
)
from headrace_schemas.dra import ClaimAllocation, DeviceRequest
from headrace_schemas.objects import Node
from headrace_schemas.rules import HostPort

_NO_RATES = ChargeRates()
_MOST_MILLI = MAX_CARDS_PER_NODE * WHOLE_CARD_MILLI
_MILLI_COUNTERS = tuple((index, MILLI) for index in range(MAX_CARDS_PER_NODE))


class View(IntEnum):
    """Which pods count as using a node."""

    NOW = 0
    """For a bind: it must fit both today and once the nominated pods have come."""
    LATER = 1
    """For a nomination: once the leaving pods have left, and cards have been repartitioned."""
    EMPTY = 2
    """None."""


# Python 3.11 takes as long to look a member up in its enum as to call a function.
NOW, LATER, EMPTY = View


class Published(NamedTuple):
    """What the DRA devices that a node reaches add to its description."""

    gpus: GpusByModel
    """Its own cards."""
    models: tuple[str | None, ...]
    """Of all the cards that it reaches."""
    resources: frozenset[str]
    """The extended resources that a class serves and that it does not advertise."""


class ClaimAllocator(Protocol):
    """It is in `dra/allocator.py`, which says what each of these does."""

    def allocate(
        self, node: "NodeState", shape: Shape, view: View
    ) -> tuple[ClaimDevices, ...] | Misfit: ...

    def given(
        self, node: "NodeState", shape: Shape, step: Iterable[ClaimAllocation]
    ) -> tuple[ClaimDevices, ...]: ...

    def fault(
        self, node: "NodeState", shape: Shape, allocation: DeviceAllocation, view: View
    ) -> str | None: ...

    def free_cards(self, node: "NodeState", view: View) -> list[int]: ...

    def most_pods(self, node: "NodeState", shape: Shape, view: View) -> int: ...


@dataclass(slots=True)
class FreeAmounts:
    resources: dict[str, int]
    """Negative where others have taken more than there is."""
    gpu_milli: int
    """Of every vendor."""
    cards_milli: int
    """Less than the cards' sum when pods hold cards that the node no longer has."""
    per_card: list[int]
    """In thousandths. Only a card that nobody has any part of has all of them."""
    ascending: list[int]
    """`per_card`, sorted."""
    used: Counters
    dra_cards: Sequence[int] = ()
    """As `per_card`, of the GPUs that claims can have."""
    allocated: tuple[Shape, tuple[ClaimDevices, ...] | Misfit] | None = None
    """What the last shape's claims would get of it."""


@dataclass(slots=True)
class PartitioningState:
    """The geometry of a node that is partitioned on demand. The aliases are its stored names."""

    present: tuple[Geometry, ...] = ()
    """By card."""
    usable: dict[str, int] = field(default_factory=dict)
    """Over all cards, the slices that the kubelet has too. Empty while the agent is at work."""
    steady: bool = False
    """The agent has finished, and the kubelet has all that it made."""
    wanted: PartitionNode | None = None
    """Until the node shows it, or it fails."""
    answered: bool = False
    """The binder has reported its success, so it is not sent again."""
    backoff: Annotated[Backoff | None, Field(alias="setback")] = None
    backing_off: Annotated[bool, Field(alias="resting")] = False
    """It is not repartitioned until its back-off ends."""
    unclaimed: dict[str, int] = field(default_factory=dict)
    """Slices in use by no known pod: since the node was first seen, or in an overdue report."""
    report_due_ms: int | None = None
    """By when the agent should have noticed that a pod has given up its slices."""

    def describe(self, node: Node) -> None:
        assert node.partitioning is not None
        self.present = tuple(
            {each.resource: each.count for each in card.slices or () if each.count}
            for card in node.cards
        )
        made = sum(map(Counter, self.present), Counter[str]())
        settled = node.partitioning.settled
        self.usable = dict(made & Counter(node.allocatable)) if settled else {}
        self.steady = settled and self.usable == made

    def supply(self, resource: str) -> int:
        """How many such slices pods can be bound to now."""
        if self.wanted:
            return 0
        return self.usable.get(resource, 0) - self.unclaimed.get(resource, 0)


@dataclass(slots=True, eq=False)
class NodeState:
    row: int
    """Its place in every column. Rows are reused, so nothing may depend on their order."""
    name: str = ""
    object: Node | None = None
    """None in a spare row, and while pods name a node that is not there."""
    described_at: int = 0
    updated_at: int = 0

    # Translated from the object.
    limits: Counters = field(default_factory=dict)
    capacity: Resources = NOTHING
    """With all its GPUs that can be used, at the charges that queues pay."""
    cards: tuple[Card, ...] = ()
    plugin_models: tuple[str | None, ...] = (None,)
    """Those of `models` that pods without claims are charged for."""
    models: tuple[str | None, ...] = (None,)
    """Of its cards, each once."""
    other_gpus: tuple[tuple[str, int], ...] = ()
    """The resources of other vendors than NVIDIA, each with the part of a GPU that it is."""
    dialect: Dialect | None = None
    shares_by_container: bool = False
    """Its device plugin is told each container's cards, memory and cores."""
    is_only_counted: bool = False
    """Whether counting thousandths is all that there is to its cards."""
    rates: ChargeRates = _NO_RATES
    partitioning: PartitioningState | None = None

    published: Published | None = None
    """Set before it is described. None if it reaches no DRA device."""
    dra: ClaimAllocator | None = None
    """The cluster's one. None in a spare row."""

    pods: dict[str, PodState] = field(default_factory=dict)
    staying: Counters = field(default_factory=dict)
    leaving: Counters = field(default_factory=dict)
    nominated: Counters = field(default_factory=dict)
    """It may overlap `leaving`, whose place it takes."""
    foreign: Resources = NOTHING
    lost_reservation_pod: bool = False
    """The kubelet may take a shared card for a free one. Only the fold sets this, no trial."""
    available_in: dict[View, FreeAmounts] = field(default_factory=dict)
    """A cache, which the ledger empties at every change."""

    def describe(self, node: Node | None) -> None:
        self.object, self.rates = node, ChargeRates.of(node)
        self.available_in.clear()
        self.limits = limits_of(node) if node else {}
        self.cards, self.dialect = (node.cards, node.dialect) if node else ((), None)
        self.shares_by_container = self.dialect in SHARE_DIALECTS
        charges = self.rates.slice_milli
        self.other_gpus = tuple(sorted(p for p in charges if not p[0].startswith("nvidia.com/")))
        self.is_only_counted = bool(node and not (node.dialect or node.gpu_problem))
        of_cards = tuple(dict.fromkeys(card.model for card in self.cards))
        self.models = self.plugin_models = of_cards or (node.gpu_model if node else None,)
        gpus = [(c.model, c.milli or WHOLE_CARD_MILLI) for c in self.cards if not c.fault]
        if node and node.partitioning:
            self.partitioning = self.partitioning or PartitioningState()
            self.partitioning.describe(node)
        else:
            self.partitioning = None
            gpus += ((self.models[0], milli * self.free(r, EMPTY)) for r, milli in charges)
        allocatable = Resources.of(0, node.allocatable if node else {})
        if published := self.published:
            gpus += published.gpus
            own = self.models if self.cards or charges or not published.models else ()
            self.models = tuple(dict.fromkeys((*own, *published.models)))
            self.is_only_counted &= bool(self.cards)
            # The claim that serves such a resource is what limits it.
            self.limits |= dict.fromkeys(published.resources - {WHOLE_GPUS}, MAX_CARD_FIGURE)
        self.capacity = allocatable.with_gpus(sum(milli for _, milli in gpus), gpus)

    def served_by_claim(self, shape: Shape) -> tuple[DeviceRequest, ...]:
        """The pod's extended resources that it would get here from DRA devices."""
        served = self.published.resources if self.published else ()
        return tuple(each for each in shape.extended if each.name in served)

    def serves_gpus_by_claim(self, shape: Shape) -> bool:
        return any(each.name == WHOLE_GPUS for each in self.served_by_claim(shape))

    def charge_of(self, shape: Shape, allocation: DeviceAllocation) -> Resources:
        by_claims = allocation.paid_for_claims if allocation.claims else ()
        return shape.charge(allocation.charge, self.models_of(allocation.cards), by_claims)

    def can_fit(self, shape: Shape, allocation: DeviceAllocation, view: View) -> bool:
        """The one check that a pod fits, for the engine and for the fold."""
        limits, wanted = self.limits, allocation.consumed
        used = self._booked(view) if self.shares_by_container else self.used(view)
        if shape.slices and self.partitioning:
            # Whether slices that are yet to be made ever can be is not judged here.
            supply, names = self.partitioning.supply, (each.resource for each in shape.slices)
            limits = limits | {name: supply(name) if view is NOW else UNLIMITED for name in names}
        if shape.card_mib:
            if not self.has_gpus_in_all(shape, view):
                return False
            used = self._used_by_memory(view)
        elif (shape.is_placeholder or shape.dialect) and not self.shares_by_container:
            # A reservation pod needs an idle card, as does a share whose plugin has been removed.
            wanted = tuple(((index, MILLI), shape.card_milli) for index in allocation.cards)
        for counter, amount in shape.requests + wanted:
            if amount + used.get(counter, 0) > limits.get(counter, 0):
                return False
        ports = shape.needs.host_ports
        if ports and any(self.port_taken(port, view) for port in ports):
            return False
        return self._has_all_devices(shape, allocation, view)

    def _has_all_devices(self, shape: Shape, allocation: DeviceAllocation, view: View) -> bool:
        cards = allocation.cards
        if allocation.claims or shape.claims or (shape.extended and self.served_by_claim(shape)):
            if self.dra is None or self.dra.fault(self, shape, allocation, view):
                return False
            if self.serves_gpus_by_claim(shape):
                return not cards
        if cards and self.shares_by_container:
            placed = sum(share.card is not None for share in allocation.portions or ())
            return placed == sum(ask.count for ask in shape.containers)
        return len(cards) == len(set(cards)) == shape.card_count

    @property
    def is_overcommitted(self) -> bool:
        """Whether the pods that stay leave too little for the nominated. Slices to make aside."""
        used, count = self.used(LATER), len(self.cards)
        limits = self.limits | {ALL_MILLI: count * WHOLE_CARD_MILLI}
        counters = {c for c in self.nominated if isinstance(c, str) or c == ALL_MILLI}
        for index in cards_in(self.nominated):
            if self.shares_by_container or index >= count:
                counters.update((index, name) for name in Load._fields)
                counters.update(self.nominated.keys() & {(index, name) for name in POSITIONS})
            if not self.shares_by_container or index >= count:
                # Another card stands for the thousandths of one that the node has lost.
                limits[index, MILLI] = WHOLE_CARD_MILLI
                counters.add((index, MILLI))
        if self.partitioning:
            counters -= self.slices_in(self.nominated).keys()
        return any(used.get(counter, 0) > limits.get(counter, 0) for counter in counters)

    @property
    def can_repartition(self) -> bool:
        """Whether pods may be nominated here for slices that are yet to be made."""
        state = self.partitioning
        if (
            state is None
            or state.backing_off
            or ALL_MILLI in self.staying
            or ALL_MILLI in self.leaving
        ):
            return False
        return state.steady or state.wanted is not None

    @property
    def card_count(self) -> int:
        return len(self.cards)

    def used(self, view: View) -> Counters:
        if view is EMPTY or self.leaving or self.nominated or LOADED in self.staying:
            return self.available(view).used
        return self.staying

    def running(self) -> Counters:
        """What its pods consume today, without the nominated."""
        return added(self.staying, self.leaving)

    def free(self, counter: CounterId, view: View) -> int:
        return max(0, self.limits.get(counter, 0) - self.used(view).get(counter, 0))

    def free_slices(self, resource: str, view: View) -> int:
        """Of those that are there, on a node that is partitioned on demand."""
        assert self.partitioning is not None
        return max(0, self.partitioning.supply(resource) - self.used(view).get(resource, 0))

    def slices_in(self, used: Counters) -> Counter[str]:
        names = {each.resource for pod in self.pods.values() for each in pod.shape.slices}
        return Counter({name: used[name] for name in sorted(names) if name in used})

    def is_short_of_slots(self, view: View) -> bool:
        """If not, a pod's slot leaves one for a reservation pod on each card."""
        return bool(self.cards) and self.free(POD_SLOTS, view) <= len(self.cards)

    def available(self, view: View) -> FreeAmounts:
        if (known := self.available_in.get(view)) is None:
            known = self.available_in[view] = self._available(view)
        return known

    def free_gpu_milli(self, view: View) -> int:
        return self.available(view).gpu_milli

    def free_amounts(self, view: View) -> Resources:
        return Resources(
            self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view)
        )

    def free_per_card(self, view: View) -> list[int]:
        return self.available(view).per_card

    def free_mib_per_card(self, view: View) -> list[int]:
        used, indexes = self._used_by_memory(view), range(len(self.cards))
        return [self.limits[index, MEMORY] - used.get((index, MEMORY), 0) for index in indexes]

    def card_loads(self, view: View) -> list[Load]:
        booked = self._booked(view)
        return [Load.on(index, booked) for index in range(len(self.cards))]

    def taken_positions(self, index: int, view: View) -> set[int]:
        """Of a card in HAMi's MIG mode."""
        booked = self._booked(view)
        return {position for position, name in enumerate(POSITIONS) if (index, name) in booked}

    def has_gpus_in_all(self, shape: Shape, view: View) -> bool:
        # Memory is counted exactly on each card, but that cannot tell which one the node has lost.
        unsure = shape.card_mib and self._lost_cards(self.used(view))
        needed = shape.card_count * WHOLE_CARD_MILLI if unsure else shape.gpu_milli
        return needed <= self.available(view).cards_milli

    def pods_in(self, view: View) -> Iterator[PodState]:
        if view is not EMPTY:
            yield from (pod for pod in self.pods.values() if view is NOW or not pod.vacates)

    def port_taken(self, wanted: HostPort, view: View) -> bool:
        return any(
            ports_clash(used, wanted)
            for pod in self.pods_in(view)
            for used in pod.shape.needs.host_ports or ()
        )

    def shareable(self) -> Resources:
        """What it adds to the total that queues divide."""
        node = self.object
        if node is None or not node.ready or node.cordoned or node.problem or node.pool:
            return NOTHING
        left = plus(self.capacity, self.foreign, -1)
        keyed = {key: amount for key, amount in left.keyed.items() if amount > 0}
        return Resources(max(0, left.gpu), max(0, left.cpu), max(0, left.memory), keyed)

    def models_of(self, cards: tuple[int, ...]) -> tuple[str | None, ...]:
        """Of each of these cards, or only one if that says the same."""
        if len(self.plugin_models) == 1 or not cards:
            return self.plugin_models[:1]
        return tuple(self.cards[i].model if i < len(self.cards) else None for i in cards)

    def _available(self, view: View) -> FreeAmounts:
        used = self._booked(view)
        if LOADED in used:
            used = self._reconciled(used)
        # Plain loops, since this runs once for each pod placed.
        free, cards = {}, []
        for name, amount in self.object.allocatable.items() if self.object else ():
            free[name] = amount - used.get(name, 0)
        for counter in _MILLI_COUNTERS[: len(self.cards)]:
            cards.append(WHOLE_CARD_MILLI - used.get(counter, 0))
        in_all = cards_milli = max(0, self.limits.get(ALL_MILLI, 0) - used.get(ALL_MILLI, 0))
        for name, milli in self.other_gpus:
            in_all = min(in_all + milli * max(0, free.get(name, 0)), _MOST_MILLI)
        left = FreeAmounts(free, in_all, cards_milli, cards, sorted(cards), used)
        if self.published and self.dra:
            free |= {name: self.limits.get(name, 0) for name in self.published.resources}
            left.dra_cards = self.dra.free_cards(self, view)
            left.gpu_milli = min(in_all + sum(left.dra_cards), _MOST_MILLI)
        return left

    def _booked(self, view: View) -> Counters:
        if view is EMPTY:
            return {}
        passing = self.nominated
        if self.leaving and view is NOW:
            passing = self.leaving | {c: max(n, self.leaving.get(c, 0)) for c, n in passing.items()}
        return added(self.staying, passing) if passing else self.staying

    def _used_by_memory(self, view: View) -> Counters:
        """`used` leaves the memory of fractions out for as long as no pod is counted by it."""
        used = self.used(view)
        return used if LOADED in used else self._reconciled(used)

    def _reconciled(self, booked: Counters) -> Counters:
        """A card's thousandths and its other capacities measure one GPU, so each draws on both."""
        used, spare = booked.copy(), -self._lost_cards(booked) * WHOLE_CARD_MILLI
        for index, card in enumerate(self.cards):
            milli, load = booked.get((index, MILLI), 0), Load.on(index, booked)
            if milli and not self.shares_by_container:
                as_memory = -(-(card.memory_mib or 0) * milli // WHOLE_CARD_MILLI)
                used[index, MEMORY] = load.memory_mib + as_memory
            if load != NO_LOAD:
                used[index, MILLI] = milli = max(1, milli + load.milli_of(card))
            spare += max(0, WHOLE_CARD_MILLI - milli)
        taken = self.limits.get(ALL_MILLI, 0) - max(0, spare)
        used[ALL_MILLI] = max(booked.get(ALL_MILLI, 0), taken)
        return used

    def _lost_cards(self, used: Counters) -> int:
        """How many cards that pods have are past the last one. Others stand for them."""
        return sum(index >= len(self.cards) for index in cards_in(used.keys() - self.limits.keys()))


def ports_clash(one: HostPort, other: HostPort) -> bool:
    is_same_ip = one.ip is None or other.ip is None or one.ip == other.ip
    return one.port == other.port and one.protocol == other.protocol and is_same_ip


def consume(used: Counters, shape: Shape, allocation: DeviceAllocation, sign: int) -> None:
    """The one way to book a pod's resources and devices and, with a `sign` of -1, release them."""
    # `tally`, written out, since this is the fold's innermost loop.
    for counter, amount in shape.requests + allocation.consumed:
        if total := used.get(counter, 0) + sign * amount:
            used[counter] = total
        elif amount:
            del used[counter]


def added(used: Counters, more: Counters) -> Counters:
    total = used.copy()
    for counter, amount in more.items():
        total[counter] = total.get(counter, 0) + amount
    return total
