"""What each node's free resources are worth to later pods, and how much of that a pod takes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from headrace.core.ledger.device_model import MILLI, DeviceAllocation, allocation_of_cards
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_columns import Columns, keep
from headrace.core.projections.node_masks import Ints
from headrace.core.projections.value.card_prices import (
    CARD_WORTH,
    MILLI_PER_LEVEL,
    remainder_worths,
)
from headrace.core.projections.value.learner import (
    MAX_SURCHARGE,
    PARTS,
    STEPS,
    ValueModel,
    free_cards,
    has_plain_cards,
    most_cards,
    shape_of,
)
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI

# Below a loss comes what is free on the card that it is for, so the fuller card wins a tie.
CARD_BITS = 10
UNVALUED = 1 << 62
# Up to this many nodes, numpy's cost for each call outweighs its speed.
FEW_NODES = 40

Figure = Any
"""One node's integer, or a column of many nodes'."""


class NodeValues:
    """A cache. Every result follows from the model and from the node in question."""

    def __init__(self, model: ValueModel, columns: Columns) -> None:
        self._model, self._columns = model, columns
        # So that the results go when the model does.
        self._own = Columns(columns.allocations, columns.policy)
        tables = _tables(model)
        self._of_columns = _ValueFunction(model, tables, np.minimum)
        self._of_node = _ValueFunction(model, _Tables(*(each.data for each in tables)), min)
        self._unfilled: list[int] = tables.unfilled.tolist()
        self._demand_mark = -1
        self._known: list[dict[int, tuple[Any, ...]]] = [{} for _ in View]
        """By view and row, what all shapes share, for as long as the node has the same free."""

    @classmethod
    def of(cls, model: ValueModel, columns: Columns) -> "NodeValues":
        known: NodeValues | None = columns.cached.pop("values", None)
        found = known if known and known._model is model else cls(model, columns)
        keep(columns.cached, "values", found)
        return found

    def losses(self, shape: Shape, view: View) -> Ints:
        """`UNVALUED` where it lacks CPU, memory or plain cards.

        A fraction of several cards is judged by the best of them.
        """
        name = shape.min_resources.basic, shape.card_count, shape.card_mib, view
        return self._own.column(name, partial(self._compute, shape, view))

    def _compute(self, shape: Shape, view: View, rows: list[int]) -> Ints | list[int]:
        if self._demand_mark != (mark := self._columns.allocations.described_nodes.mark):
            self._demand, self._demand_mark = self._demand_by_node(), mark
        demand, nodes = self._demand[rows], self._columns.nodes
        if len(rows) > FEW_NODES:
            return self._many(shape, view, np.array(rows), demand)
        pairs = zip(rows, demand.tolist(), strict=True)
        return [self._one(shape, view, nodes[row], each) for row, each in pairs]

    def _demand_by_node(self) -> Ints:
        """For each node, the set of large shapes that it admits, and its surcharge."""
        admission = self._columns.admission
        admitted, surcharge = np.zeros((2, len(self._columns.nodes)), np.int64)
        for bit, key in enumerate(self._model.large):
            admitted[admission(shape_of(key)).passes] |= 1 << bit
        for key, amount in self._model.surcharges.items():
            surcharge[admission(shape_of(key)).passes] += amount
        return np.column_stack([admitted, np.minimum(surcharge, MAX_SURCHARGE)])

    def _one(self, shape: Shape, view: View, node: NodeState, demand: list[int]) -> int:
        function, left, known = self._of_node, node.available(view), self._known[view].get(node.row)
        if known is None or known[0] is not left:
            free, cards = self._free(node, view)
            known = self._known[view][node.row] = left, free, cards, function.worth(free, demand[0])
        _, free, cards, before = known
        if not _fits(shape, free):
            return UNVALUED
        milli = function.milli(shape, _card_mib(node)) if shape.card_mib else shape.card_milli
        best = UNVALUED
        for card in cards if shape.card_count else (WHOLE_CARD_MILLI,):
            if card >= milli:
                best = min(best, function.loss(shape, milli, card, free, demand, before))
        return best

    def _many(self, shape: Shape, view: View, rows: Ints, demand: Ints) -> Ints:
        """It works on pairs of a node and what is free on one of its cards."""
        function, width = self._of_columns, most_cards(self._columns)

        def padded(node: NodeState) -> list[int]:
            free, cards = self._free(node, view)
            return [*free, *cards, *[0] * (width - len(cards))]

        table = self._own.per_node((view, width), padded)[rows]
        free, cards = table[:, :-width], table[:, -width:]
        if not shape.card_count:
            cards = np.full((len(rows), 1), WHOLE_CARD_MILLI)
        milli = np.full(len(rows), shape.card_milli)
        if shape.card_mib:
            milli = function.milli(shape, self._columns.per_node("card size", _card_mib)[rows])
        at, card = np.nonzero((cards >= milli[:, None]) & _fits(shape, free.T)[:, None])
        free, demand = free[at].T, demand[at].T
        before = function.worth(free, demand[0])
        losses = function.loss(shape, milli[at], cards[at, card], free, demand, before)
        best = np.full(len(rows), UNVALUED)
        np.minimum.at(best, at, losses)
        return best

    def _free(self, node: NodeState, view: View) -> tuple[Sequence[int], set[int]]:
        """Its CPU, memory, idle and unfilled cards; and what is free on any of its plain cards."""
        left, parts = node.available(view), self._unfilled
        cpu, memory = left.resources.get("cpu", 0), left.resources.get("memory", 0)
        cards = left.per_card or free_cards(node, view)
        unfilled = sum([parts[card] for card in cards if card > 0])
        free = max(0, cpu), max(0, memory), cards.count(WHOLE_CARD_MILLI), unfilled
        return free, set(cards if has_plain_cards(node) else ())


def best_card(
    node: NodeState, shape: Shape, view: View, loss: int, offered: DeviceAllocation
) -> DeviceAllocation:
    """Move a share to the card that its node's loss was for. One of several cards stays put."""
    if not shape.is_fraction or shape.card_count > 1 or loss == UNVALUED:
        return offered
    if node.is_short_of_slots(view):
        return offered
    free, wanted = node.free_per_card(view), loss % (1 << CARD_BITS)
    if free[offered.cards[0]] == wanted:
        return offered
    # Thousandths are rounded, so a share by memory is checked again.
    allocations = (
        allocation_of_cards(node.cards, node.rates, shape, (index,))
        for index in sorted(range(len(free)), key=lambda i: (i, MILLI) not in node.leaving)
        if free[index] == wanted
    )
    return next((each for each in allocations if node.can_fit(shape, each, view)), offered)


class _Tables(NamedTuple):
    card: Figure
    """A card's worth, by the thousandths that are free."""
    unfilled: Figure
    """Likewise, the 16ths of a card that it counts for as unfilled."""
    with_cpu: Figure
    """By unfilled cards and by the steps that are left, as is `with_memory`."""
    with_memory: Figure
    by_cards: Figure
    """The large shapes that so many idle cards would do for, with a bit for each."""
    by_cpu: Figure
    by_memory: Figure
    large: Figure
    """The worth of each set of large shapes."""


def _tables(model: ValueModel) -> _Tables:
    worths = remainder_worths(model.prices)
    levels = np.arange(WHOLE_CARD_MILLI + 1) // MILLI_PER_LEVEL
    # By the square root, since half a card takes more than half the CPU of a whole one.
    unfilled = [(isqrt(4 * PARTS**2 * each // CARD_WORTH) + 1) // 2 for each in worths]
    squares = model.draining * np.arange(model.widest * PARTS + 1) ** 2 // PARTS**2
    with_cpu = np.outer(squares, range(STEPS)) // STEPS - model.cpu.stranded(model.widest)
    with_memory = -model.memory.stranded(model.widest)
    by_cards, large = np.zeros(MAX_CARDS_PER_NODE + 1, np.int64), np.zeros(1, np.int64)
    by_cpu, by_memory = np.zeros((2, STEPS), np.int64)
    for bit, (key, worth) in enumerate(model.large.items()):
        shape = shape_of(key)
        by_cards[shape.card_count :] |= 1 << bit
        by_cpu[shape.min_resources.cpu // model.cpu.step :] |= 1 << bit
        by_memory[shape.min_resources.memory // model.memory.step :] |= 1 << bit
        large = np.concatenate([large, large + worth])
    card, parts = np.array([worths, unfilled])[:, levels]
    return _Tables(card, parts, with_cpu, with_memory, by_cards, by_cpu, by_memory, large)


class _ValueFunction:
    """Each expression serves one node's integers and all nodes' columns alike."""

    def __init__(self, model: ValueModel, tables: _Tables, least: Callable[..., Figure]) -> None:
        self._model, self._tables, self._least = model, tables, least

    def milli(self, shape: Shape, card_mib: Figure) -> Figure:
        """Of a fraction by memory, and at least 1."""
        milli = self._least(shape.card_mib * WHOLE_CARD_MILLI // card_mib, WHOLE_CARD_MILLI)
        return milli + (milli == 0)

    def worth(self, free: Figure, admitted: Figure) -> Figure:
        """Of a node, beyond that of its cards, each taken alone."""
        (cpu, memory, idle, unfilled), model, tables = free, self._model, self._tables
        cpu = self._least(cpu // model.cpu.step, STEPS - 1)
        memory = self._least(memory // model.memory.step, STEPS - 1)
        unfilled = self._least(unfilled, model.widest * PARTS)
        large = admitted & tables.by_cards[idle] & tables.by_cpu[cpu] & tables.by_memory[memory]
        usable = tables.with_cpu[unfilled, cpu] + tables.with_memory[unfilled, memory]
        return tables.large[large] + usable

    def loss(
        self,
        shape: Shape,
        milli: Figure,
        card: Figure,
        free: Figure,
        demand: Figure,
        before: Figure,
    ) -> Figure:
        """If the pod takes `milli` of cards that have `card` free, on a node worth `before`."""
        (cpu, memory, idle, unfilled), (admitted, surcharge), tables = free, demand, self._tables
        taken, left = 1 if shape.is_fraction else shape.card_count, card - milli
        idle = idle - taken * (card == WHOLE_CARD_MILLI)
        unfilled = unfilled - taken * (tables.unfilled[card] - tables.unfilled[left])
        after = self.worth(
            (cpu - shape.min_resources.cpu, memory - shape.min_resources.memory, idle, unfilled),
            admitted,
        )
        each = tables.card[card] - tables.card[left] + surcharge * milli
        return ((shape.card_count * each + before - after) << CARD_BITS) + card


def _fits(shape: Shape, free: Figure) -> Figure:
    whole_cards = 0 if shape.is_fraction else shape.card_count
    return (
        (free[0] >= shape.min_resources.cpu)
        & (free[1] >= shape.min_resources.memory)
        & (free[2] >= whole_cards)
    )


def _card_mib(node: NodeState) -> int:
    return max((card.memory_mib or 1 for card in node.cards), default=1)
