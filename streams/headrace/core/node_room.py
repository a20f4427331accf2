"""How much of a node and of its cards is free: now, later, or if it were empty."""

from dataclasses import dataclass, field
from enum import IntEnum

from headrace.core.amounts import Amounts
from headrace.core.devices.grants import Grant
from headrace.core.devices.loads import NO_LOAD, Load
from headrace.core.devices.partitioning import PartitioningState
from headrace.core.devices.prices import PORTIONED
from headrace.core.node_usage import Usage
from headrace.core.shapes import POD_SLOTS, Shape
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI, Card, Dialect
from headrace_schemas.objects import Node


class View(IntEnum):
    """Whose room counts as taken."""

    NOW = 0
    """For a bind: it must fit both today and once the pods that wait have come."""
    LATER = 1
    """For a hold: once the pods that are leaving have left, and cards have been cut anew."""
    EMPTY = 2
    """Nobody's."""


# Python 3.11 takes as long to look a member up in its enum as to call a function.
NOW, LATER, EMPTY = View


@dataclass(slots=True)
class Room:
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
class NodeRoom:
    node: Node | None = None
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
    held: Usage = field(default_factory=Usage)
    """Promised. It may overlap `leaving`, whose place it takes."""
    rooms: dict[View, Room] = field(default_factory=dict)
    """A cache, which the ledger empties at every change."""

    @property
    def card_count(self) -> int:
        return len(self.cards)

    def free(self, resource: str, view: View) -> int:
        if self.node is None:
            return 0
        return max(0, self.node.allocatable.get(resource, 0) - self._used(resource, view))

    def free_slices(self, resource: str, view: View) -> int:
        """Of those that are there, on a node that is cut on demand."""
        assert self.partitioning is not None
        return max(0, self.partitioning.supply(resource) - self._used(resource, view))

    def is_short_of_slots(self, view: View) -> bool:
        """If not, a pod's slot leaves one for a reservation pod on each card."""
        return bool(self.cards) and self.free(POD_SLOTS, view) <= len(self.cards)

    def room(self, view: View) -> Room:
        return self.rooms.get(view) or self.rooms.setdefault(view, self._room(view))

    def free_gpu_milli(self, view: View) -> int:
        return self.room(view).gpu_milli

    def has_gpus_in_all(self, shape: Shape, view: View) -> bool:
        # Memory is counted exactly on each card, but that cannot tell which one the node has lost.
        unsure = shape.card_mib and self._lost_cards(view)
        needed = shape.card_count * WHOLE_CARD_MILLI if unsure else shape.gpu_milli
        return needed <= self.room(view).cards_milli

    def free_amounts(self, view: View) -> Amounts:
        return self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view)

    def free_per_card(self, view: View) -> list[int]:
        """In thousandths. Only a card that nobody has any part of has all of them."""
        return self.room(view).per_card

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

    def _room(self, view: View) -> Room:
        staying, leaving, held = self._counted(view)
        allocatable, count = self.node.allocatable if self.node else {}, len(self.cards)
        if leaving.resources or held.resources:
            free = {name: n - self._used(name, view) for name, n in allocatable.items()}
            cards = [WHOLE_CARD_MILLI - self._milli(index, view) for index in range(count)]
            taken_milli = staying.gpu_milli + max(leaving.gpu_milli, held.gpu_milli)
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
        if staying.loads or leaving.loads or held.loads:
            gpu_milli = min(gpu_milli, self._take_loads(cards, view))
        in_all = gpu_milli
        for name, milli in self.other_gpus:
            in_all = min(in_all + milli * max(0, free.get(name, 0)), _MOST_MILLI)
        return Room(free, in_all, gpu_milli, cards, sorted(cards))

    def _take_loads(self, cards: list[int], view: View) -> int:
        """Lower what is free on each card by its load, and return what that leaves in all."""
        for index, load in enumerate(self.card_loads(view)):
            if load != NO_LOAD:
                left = cards[index] - load.milli_of(self.cards[index])
                cards[index] = min(left, WHOLE_CARD_MILLI - 1)
        left = sum(max(0, each) for each in cards) - self._lost_cards(view) * WHOLE_CARD_MILLI
        return max(0, left)

    def _has_cards(self, shape: Shape, grant: Grant, view: View) -> bool:
        cards = grant.cards
        if not (cards or shape.card_count):
            return True
        if not cards or max(cards) >= len(self.cards):
            return False
        if self.dialect in PORTIONED:
            placed = sum(portion.card is not None for portion in grant.portions or ())
            return placed == sum(ask.count for ask in shape.containers) and all(
                self._load(index, view).plus(load).fits(self.cards[index])
                for index, load in zip(cards, grant.loads, strict=True)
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
        passing = self.leaving.resources or self.held.resources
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
        if not (view is EMPTY or self.leaving.resources or self.held.resources):
            return self.staying.resources.get(resource, 0)
        staying, leaving, held = self._counted(view)
        return staying.resources.get(resource, 0) + max(
            leaving.resources.get(resource, 0), held.resources.get(resource, 0)
        )

    def _milli(self, index: int, view: View) -> int:
        staying, leaving, held = self._counted(view)
        passing = max(leaving.card_milli.get(index, 0), held.card_milli.get(index, 0))
        return staying.card_milli.get(index, 0) + passing

    def _load(self, index: int, view: View) -> Load:
        staying, leaving, held = self._counted(view)
        load = staying.loads.get(index, NO_LOAD)
        if index in leaving.loads or index in held.loads:
            passing = leaving.loads.get(index, NO_LOAD)
            return load.plus(passing.at_least(held.loads.get(index, NO_LOAD)))
        return load

    def _counted(self, view: View) -> tuple[Usage, Usage, Usage]:
        if view is NOW:
            return self.staying, self.leaving, self.held
        return (self.staying, _UNUSED, self.held) if view is LATER else (_UNUSED,) * 3
