"""A node, the pods that are on it, and what they leave free: now, later, or if it were empty."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from headrace.core.ledger.devices.allocation import DeviceAllocation
from headrace.core.ledger.devices.cards import NO_LOAD, Load
from headrace.core.ledger.devices.partitioning import PartitioningState
from headrace.core.ledger.devices.quota_charges import PORTIONED, ChargeRates
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, plus, tally
from headrace.core.ledger.shapes import POD_SLOTS, Shape
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI, Card, Dialect
from headrace_schemas.objects import Node
from headrace_schemas.rules import HostPort

__all__ = ["NodeState", "View"]

_NO_RATES = ChargeRates()


@dataclass(slots=True)
class Usage:
    resources: dict[str, int] = field(default_factory=dict)
    slices: dict[str, int] = field(default_factory=dict)
    """Those of the resources that are slices."""
    card_milli: dict[int, int] = field(default_factory=dict)
    gpu_milli: int = 0
    loads: dict[int, Load] = field(default_factory=dict)
    """By card, of the pods that are not counted in thousandths."""

    def charge(self, shape: Shape, allocation: DeviceAllocation, sign: int) -> None:
        resources = self.resources
        # `tally`, written out, since this is the fold's innermost loop.
        for resource, amount in shape.requests:
            if total := resources.get(resource, 0) + sign * amount:
                resources[resource] = total
            else:
                del resources[resource]
        for each in shape.slices:
            tally(self.slices, each.resource, sign * each.count)
        if not allocation.loads:
            for index in allocation.cards:
                tally(self.card_milli, index, sign * allocation.milli)
            self.gpu_milli += sign * allocation.milli * len(allocation.cards)
            return
        for index, load in zip(allocation.cards, allocation.loads, strict=True):
            self.loads[index] = left = self.loads.get(index, NO_LOAD).plus(load, sign)
            if left == NO_LOAD:
                del self.loads[index]


class View(IntEnum):
    """Whose room counts as taken."""

    NOW = 0
    """For a bind: it must fit both today and once the pods that wait have come."""
    LATER = 1
    """For a hold: once the pods that are leaving have left, and cards have been repartitioned."""
    EMPTY = 2
    """Nobody's."""


# Python 3.11 takes as long to look a member up in its enum as to call a function.
NOW, LATER, EMPTY = View


@dataclass(slots=True)
class FreeAmounts:
    resources: dict[str, int]
    """Negative where others have taken more than there is."""
    gpu_milli: int
    """Of every vendor."""
    cards_milli: int
    """Less than the cards' sum when pods hold cards that the node no longer has."""
    per_card: list[int]
    ascending: list[int]
    """`per_card`, sorted."""


_UNUSED = Usage()
_MOST_MILLI = MAX_CARDS_PER_NODE * WHOLE_CARD_MILLI


@dataclass(slots=True, eq=False, kw_only=True)
class NodeResources:
    object: Node | None = None
    """None in a spare row, and while pods name a node that is not there."""
    cards: tuple[Card, ...] = ()
    other_gpus: tuple[tuple[str, int], ...] = ()
    """The resources of other vendors than NVIDIA, each with the part of a GPU that it is."""
    dialect: Dialect | None = None
    is_only_counted: bool = False
    """Whether counting thousandths is all that there is to its cards."""
    partitioning: PartitioningState | None = None
    unreserved: bool = False
    """The kubelet may take a shared card for a free one. Only the fold sets this, no trial."""

    staying: Usage = field(default_factory=Usage)
    leaving: Usage = field(default_factory=Usage)
    nominated: Usage = field(default_factory=Usage)
    """Promised. It may overlap `leaving`, whose place it takes."""
    available_in: dict[View, FreeAmounts] = field(default_factory=dict)
    """A cache, which the ledger empties at every change."""

    @property
    def card_count(self) -> int:
        return len(self.cards)

    def free(self, resource: str, view: View) -> int:
        if self.object is None:
            return 0
        return max(0, self.object.allocatable.get(resource, 0) - self._used(resource, view))

    def free_slices(self, resource: str, view: View) -> int:
        """Of those that are there, on a node that is partitioned on demand."""
        assert self.partitioning is not None
        return max(0, self.partitioning.supply(resource) - self._used(resource, view))

    def is_short_of_slots(self, view: View) -> bool:
        """If not, a pod's slot leaves one for a reservation pod on each card."""
        return bool(self.cards) and self.free(POD_SLOTS, view) <= len(self.cards)

    def available(self, view: View) -> FreeAmounts:
        return self.available_in.get(view) or self.available_in.setdefault(
            view, self._available(view)
        )

    def free_gpu_milli(self, view: View) -> int:
        return self.available(view).gpu_milli

    def has_gpus_in_all(self, shape: Shape, view: View) -> bool:
        # Memory is counted exactly on each card, but that cannot tell which one the node has lost.
        unsure = shape.card_mib and self._lost_cards(view)
        needed = shape.card_count * WHOLE_CARD_MILLI if unsure else shape.gpu_milli
        return needed <= self.available(view).cards_milli

    def free_amounts(self, view: View) -> Resources:
        return Resources(
            self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view)
        )

    def free_per_card(self, view: View) -> list[int]:
        """In thousandths. Only a card that nobody has any part of has all of them."""
        return self.available(view).per_card

    def free_mib_per_card(self, view: View) -> list[int]:
        return [self._free_mib(index, view) for index in range(len(self.cards))]

    def card_loads(self, view: View) -> list[Load]:
        return [self._load(index, view) for index in range(len(self.cards))]

    def actual_loads(self) -> list[Load]:
        """Without what is only promised."""
        staying, leaving = self.staying.loads, self.leaving.loads
        return [
            staying.get(i, NO_LOAD).plus(leaving.get(i, NO_LOAD)) for i in range(self.card_count)
        ]

    def _available(self, view: View) -> FreeAmounts:
        staying, leaving, nominated = self._counted(view)
        allocatable, count = self.object.allocatable if self.object else {}, len(self.cards)
        if leaving.resources or nominated.resources:
            free = {name: n - self._used(name, view) for name, n in allocatable.items()}
            cards = [WHOLE_CARD_MILLI - self._milli(index, view) for index in range(count)]
            taken_milli = staying.gpu_milli + max(leaving.gpu_milli, nominated.gpu_milli)
        else:
            # Plain loops, since this runs once for each pod placed.
            free, cards = allocatable.copy(), [WHOLE_CARD_MILLI] * count
            for name, used in staying.resources.items():
                if name in free:
                    free[name] -= used
            for index, used in staying.card_milli.items():
                if index < count:
                    cards[index] -= used
            taken_milli = staying.gpu_milli
        gpu_milli = 0 if self.partitioning else max(0, count * WHOLE_CARD_MILLI - taken_milli)
        if staying.loads or leaving.loads or nominated.loads:
            gpu_milli = min(gpu_milli, self._take_loads(cards, view))
        in_all = gpu_milli
        for name, milli in self.other_gpus:
            in_all = min(in_all + milli * max(0, free.get(name, 0)), _MOST_MILLI)
        return FreeAmounts(free, in_all, gpu_milli, cards, sorted(cards))

    def _take_loads(self, cards: list[int], view: View) -> int:
        """Lower what is free on each card by its load, and return what that leaves in all."""
        for index, load in enumerate(self.card_loads(view)):
            if load != NO_LOAD:
                left = cards[index] - load.milli_of(self.cards[index])
                cards[index] = min(left, WHOLE_CARD_MILLI - 1)
        left = sum(max(0, each) for each in cards) - self._lost_cards(view) * WHOLE_CARD_MILLI
        return max(0, left)

    def _has_cards(self, shape: Shape, allocation: DeviceAllocation, view: View) -> bool:
        cards = allocation.cards
        if not (cards or shape.card_count):
            return True
        if not cards or max(cards) >= len(self.cards):
            return False
        if self.dialect in PORTIONED:
            placed = sum(portion.card is not None for portion in allocation.portions or ())
            return placed == sum(ask.count for ask in shape.containers) and all(
                self._load(index, view).plus(load).fits(self.cards[index])
                for index, load in zip(cards, allocation.loads, strict=True)
            )
        if len(cards) == shape.card_count == 1 and not shape.card_mib and self._is_calm(view):
            # The fold's commonest question, which needs no look at the other cards.
            milli, staying = shape.card_milli, self.staying
            return staying.card_milli.get(cards[0], 0) + milli <= WHOLE_CARD_MILLI and (
                staying.gpu_milli + shape.bulk[0] <= len(self.cards) * WHOLE_CARD_MILLI
            )
        free = self.free_mib_per_card(view) if shape.card_mib else self.free_per_card(view)
        return (
            self.has_gpus_in_all(shape, view)
            and len(cards) == len(set(cards)) == shape.card_count
            and all(free[index] >= (shape.card_mib or shape.card_milli) for index in cards)
        )

    def _lost_cards(self, view: View) -> int:
        """How many cards that pods have are past the last one. Others stand for them."""
        used = {index for each in self._counted(view) for index in (*each.card_milli, *each.loads)}
        return sum(index >= len(self.cards) for index in used)

    def _is_calm(self, view: View) -> bool:
        """Whether the pods that stay, in thousandths of cards, are all that counts."""
        passing = self.leaving.resources or self.nominated.resources
        return not (view is EMPTY or passing or self.staying.loads or self.partitioning)

    def _holds(self, index: int, view: View) -> bool:
        """Whether the card has all that is booked on it."""
        load = self._load(index, view)
        if index >= self.card_count:
            return load == NO_LOAD and self._milli(index, view) <= WHOLE_CARD_MILLI
        if self.dialect in PORTIONED:
            return load.fits(self.cards[index])
        return self._milli(index, view) + load.milli_of(self.cards[index]) <= WHOLE_CARD_MILLI

    def _free_mib(self, index: int, view: View) -> int:
        left = (self.cards[index].memory_mib or 0) * (WHOLE_CARD_MILLI - self._milli(index, view))
        return left // WHOLE_CARD_MILLI - self._load(index, view).memory_mib

    def _used(self, resource: str, view: View) -> int:
        if not (view is EMPTY or self.leaving.resources or self.nominated.resources):
            return self.staying.resources.get(resource, 0)
        staying, leaving, nominated = self._counted(view)
        return staying.resources.get(resource, 0) + max(
            leaving.resources.get(resource, 0), nominated.resources.get(resource, 0)
        )

    def _milli(self, index: int, view: View) -> int:
        staying, leaving, nominated = self._counted(view)
        passing = max(leaving.card_milli.get(index, 0), nominated.card_milli.get(index, 0))
        return staying.card_milli.get(index, 0) + passing

    def _load(self, index: int, view: View) -> Load:
        staying, leaving, nominated = self._counted(view)
        load = staying.loads.get(index, NO_LOAD)
        if index in leaving.loads or index in nominated.loads:
            passing = leaving.loads.get(index, NO_LOAD)
            return load.plus(passing.at_least(nominated.loads.get(index, NO_LOAD)))
        return load

    def _counted(self, view: View) -> tuple[Usage, Usage, Usage]:
        if view is NOW:
            return self.staying, self.leaving, self.nominated
        return (self.staying, _UNUSED, self.nominated) if view is LATER else (_UNUSED,) * 3


@dataclass(slots=True, eq=False)
class NodeState(NodeResources):
    row: int
    """Its place in every column. Rows are reused, so nothing may depend on their order."""
    name: str = ""
    described_at: int = 0
    updated_at: int = 0
    pods: dict[str, PodState] = field(default_factory=dict)
    foreign: Resources = NOTHING
    rates: ChargeRates = _NO_RATES
    capacity: Resources = NOTHING
    """With all its GPUs that can be used, at the charges that queues pay."""
    models: tuple[str | None, ...] = (None,)
    """Of its cards, each once."""

    def describe(self, node: Node | None) -> None:
        self.object, self.rates = node, ChargeRates.of(node)
        self.available_in.clear()
        self.cards, self.dialect = (node.cards, node.dialect) if node else ((), None)
        charges = self.rates.slice_milli
        self.other_gpus = tuple(sorted(p for p in charges if not p[0].startswith("nvidia.com/")))
        self.is_only_counted = bool(node and not (node.dialect or node.gpu_problem))
        self.models = tuple(dict.fromkeys(card.model for card in self.cards)) or (None,)
        gpus = [(c.model, c.milli or WHOLE_CARD_MILLI) for c in self.cards if not c.fault]
        if node and node.partitioning:
            self.partitioning = self.partitioning or PartitioningState()
            self.partitioning.describe(node)
        else:
            self.partitioning = None
            gpus += ((self.models[0], milli * self.free(r, EMPTY)) for r, milli in charges)
        allocatable = Resources.of(0, node.allocatable if node else {})
        self.capacity = allocatable.with_gpus(sum(milli for _, milli in gpus), gpus)

    @property
    def can_repartition(self) -> bool:
        """Whether room may be held here for slices that are yet to be made."""
        state = self.partitioning
        if state is None or state.resting or self.staying.card_milli or self.leaving.card_milli:
            return False
        return state.steady or state.wanted is not None

    @property
    def overpromised(self) -> bool:
        """Whether the pods that stay leave less than has been promised. Slices to make aside."""
        staying, nominated = self.staying, self.nominated
        allocatable = self.object.allocatable if self.object else {}
        return (
            any(
                n + staying.resources.get(r, 0) > allocatable.get(r, 0)
                for r, n in nominated.resources.items()
                if not (self.partitioning and r in nominated.slices)
            )
            or not all(
                self._holds(i, View.LATER) for i in nominated.card_milli.keys() | nominated.loads
            )
            or bool(
                nominated.gpu_milli
                and nominated.gpu_milli + staying.gpu_milli > self.card_count * WHOLE_CARD_MILLI
            )
        )

    def pods_in(self, view: View) -> Iterator[PodState]:
        if view is not View.EMPTY:
            yield from (pod for pod in self.pods.values() if view is View.NOW or not pod.vacates)

    def port_taken(self, wanted: HostPort, view: View) -> bool:
        return any(
            used.port == wanted.port
            and used.protocol == wanted.protocol
            and (used.ip is None or wanted.ip is None or used.ip == wanted.ip)
            for pod in self.pods_in(view)
            for used in pod.shape.needs.host_ports or ()
        )

    def can_fit(self, shape: Shape, allocation: DeviceAllocation, view: View) -> bool:
        """Whether slices that are yet to be made ever can be is not judged here."""
        cut = {each.resource for each in shape.slices} if self.partitioning else ()
        for resource, amount in shape.requests:
            if resource not in cut:
                if amount > self.free(resource, view):
                    return False
            elif view is View.NOW and amount > self.free_slices(resource, view):
                return False
        ports = shape.needs.host_ports
        if ports and any(self.port_taken(port, view) for port in ports):
            return False
        return self._has_cards(shape, allocation, view)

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
        if len(self.models) == 1 or not cards:
            return self.models[:1]
        return tuple(self.cards[i].model if i < len(self.cards) else None for i in cards)
