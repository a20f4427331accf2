"""What each node's free resources are worth, and how much of that a pod would take."""

from functools import partial
from math import isqrt

import numpy as np

from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.node_filters import Ints, NodeFacts
from headrace.core.projections.value.fixed_point import CARD_WORTH
from headrace.core.projections.value.lesson import (
    MAX_SURCHARGE,
    Lesson,
    has_plain_cards,
    is_plain,
    shape_of,
)
from headrace.core.projections.value.remainders import MILLI_PER_LEVEL, remainder_worths
from headrace.core.projections.value.stranding import PARTS, STEPS
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI

# Below a loss comes what is free on the card that it is for, so the fuller card wins a tie.
CARD_BITS = 10
UNVALUED = 1 << 62
# Up to this many nodes, numpy's cost for each call outweighs its speed.
FEW_NODES = 40


class Worths:
    def __init__(self, lesson: Lesson) -> None:
        self._lesson = lesson
        worths = remainder_worths(lesson.prices)
        levels = np.arange(WHOLE_CARD_MILLI + 1) // MILLI_PER_LEVEL
        self.card: Ints = np.array(worths)[levels]
        """By the thousandths that are free, as is `appetite`."""
        # By the square root, since half a card takes more than half the CPU of a whole one.
        appetites = [(isqrt(4 * PARTS**2 * each // CARD_WORTH) + 1) // 2 for each in worths]
        self.appetite: Ints = np.array(appetites)[levels]

        self._most_appetite = lesson.widest * PARTS
        squares = lesson.draining * np.arange(self._most_appetite + 1) ** 2 // PARTS**2
        draining = np.outer(squares, range(STEPS)) // STEPS
        # Both go by appetite, and by the steps that are left.
        self._with_cpu: Ints = draining - lesson.cpu.losses(lesson.widest)
        self._with_memory: Ints = -lesson.memory.losses(lesson.widest)

        # A set of large shapes is a number with a bit for each.
        self._by_cards = np.zeros(MAX_CARDS_PER_NODE + 1, np.int64)
        self._by_cpu, self._by_memory = np.zeros((2, STEPS), np.int64)
        self._of_set = np.zeros(1, np.int64)
        for bit, (key, worth) in enumerate(lesson.large.items()):
            shape = shape_of(key)
            self._by_cards[shape.card_count :] |= 1 << bit
            self._by_cpu[shape.bulk[1] // lesson.cpu.step :] |= 1 << bit
            self._by_memory[shape.bulk[2] // lesson.memory.step :] |= 1 << bit
            self._of_set = np.concatenate([self._of_set, self._of_set + worth])

    def demand_for(self, facts: NodeFacts) -> Ints:
        """For each node, the set of large shapes that it welcomes, and its surcharge."""
        welcome, surcharge = np.zeros((2, len(facts.name_rank)), np.int64)
        for bit, key in enumerate(self._lesson.large):
            welcome[facts.admission(shape_of(key)).passes] |= 1 << bit
        for key, amount in self._lesson.surcharges.items():
            surcharge[facts.admission(shape_of(key)).passes] += amount
        return np.column_stack([welcome, np.minimum(surcharge, MAX_SURCHARGE)])

    def of_nodes(self, cpu: Ints, memory: Ints, idle: Ints, appetite: Ints, welcome: Ints) -> Ints:
        """Beyond that of their cards, each taken alone. All figures are of what is free."""
        cpu = np.minimum(cpu // self._lesson.cpu.step, STEPS - 1)
        memory = np.minimum(memory // self._lesson.memory.step, STEPS - 1)
        appetite = np.minimum(appetite, self._most_appetite)
        hosted = welcome & self._by_cpu[cpu] & self._by_memory[memory] & self._by_cards[idle]
        fed = self._with_cpu[appetite, cpu] + self._with_memory[appetite, memory]
        return np.asarray(self._of_set[hosted] + fed)

    def of_node(self, cpu: int, memory: int, idle: int, appetite: int, welcome: int) -> int:
        cpu = min(cpu // self._lesson.cpu.step, STEPS - 1)
        memory = min(memory // self._lesson.memory.step, STEPS - 1)
        appetite = min(appetite, self._most_appetite)
        welcome &= self._by_cards.item(idle)
        hosted = welcome and welcome & self._by_cpu.item(cpu) & self._by_memory.item(memory)
        fed = self._with_cpu.item(appetite, cpu) + self._with_memory.item(appetite, memory)
        return self._of_set.item(hosted) + fed


def cards_lost(loss: int) -> float:
    """For people."""
    return (loss >> CARD_BITS) / CARD_WORTH


class Appraiser:
    """A cache. Every result follows from the lesson and from the node in question.

    It keeps its results in columns of its `own`, so that they go when the lesson does.
    """

    def __init__(self, lesson: Lesson, columns: Columns, own: Columns) -> None:
        self.columns, self._own, self._worths = columns, own, Worths(lesson)
        self._appetites: list[int] = self._worths.appetite.tolist()
        self._demand: tuple[NodeFacts, Ints] | None = None

    def losses(self, shape: Shape, view: View) -> Ints:
        """`UNVALUED` where it lacks CPU, memory or plain cards.

        A fraction of several cards is judged by the best of them.
        """
        name = shape.bulk.basic, shape.card_count, shape.card_mib, view
        return self._own.column(name, partial(self._compute, shape, view))

    def _compute(self, shape: Shape, view: View, rows: list[int]) -> Ints | list[int]:
        facts, nodes = self.columns.facts, self.columns.nodes
        if self._demand is None or self._demand[0] is not facts:
            self._demand = facts, self._worths.demand_for(facts)
        changed = np.array(rows)
        demand = self._demand[1][changed]
        if len(rows) > FEW_NODES:
            return self._many(shape, view, changed, demand)
        pairs = zip(rows, demand.tolist(), strict=True)
        return [self._one(shape, view, nodes[row], *each) for row, each in pairs]

    def _one(self, shape: Shape, view: View, node: NodeState, welcome: int, surcharge: int) -> int:
        (_, cpu_used, memory_used), count, worths = shape.bulk.basic, shape.card_count, self._worths
        room = node.available(view)
        resources, cards = room.resources, room.ascending
        cpu, memory = max(0, resources.get("cpu", 0)), max(0, resources.get("memory", 0))
        if cpu < cpu_used or memory < memory_used or (count and not has_plain_cards(node)):
            return UNVALUED
        milli = _milli_of(shape.card_mib, _card_mib(node)) if shape.card_mib else shape.card_milli
        idle, taken = cards.count(WHOLE_CARD_MILLI), 1 if shape.is_fraction else count
        if count and (cards[-1] < milli or (idle < count and not shape.is_fraction)):
            return UNVALUED
        appetites, best = self._appetites, UNVALUED
        appetite = sum([appetites[free] for free in cards if free > 0])
        before = worths.of_node(cpu, memory, idle, appetite, welcome)
        for free in set(cards) if shape.is_fraction else (WHOLE_CARD_MILLI,):
            if (left := free - milli) >= 0:
                after = worths.of_node(
                    cpu - cpu_used,
                    memory - memory_used,
                    idle - taken * (free == WHOLE_CARD_MILLI),
                    appetite - taken * (appetites[free] - appetites[left]),
                    welcome,
                )
                each = worths.card.item(free) - worths.card.item(left) + surcharge * milli
                best = min(best, ((count * each + before - after) << CARD_BITS) + free)
        return best

    def _many(self, shape: Shape, view: View, rows: Ints, demand: Ints) -> Ints:
        """Must equal `_one`. It works on pairs of a node and what is free on one of its cards."""
        (_, cpu_used, memory_used), count, worths = shape.bulk.basic, shape.card_count, self._worths
        width = self.columns.free_per_card(view).shape[1]
        table = self._own.column((view, width), partial(self._standing, view))[rows]
        cpu, memory, idle, appetite, plain = table[:, :5].T
        fits = (cpu >= cpu_used) & (memory >= memory_used) & (plain >= bool(count))
        milli = np.full(len(rows), shape.card_milli)
        if shape.card_mib:
            sizes = self.columns.per_node("card size", _card_mib)[rows]
            milli = np.clip(shape.card_mib * WHOLE_CARD_MILLI // sizes, 1, WHOLE_CARD_MILLI)
        if shape.is_fraction:
            at, card = np.nonzero((table[:, 5:] >= milli[:, None]) & fits[:, None])
            free, taken = table[at, 5 + card], 1
        else:
            at = np.flatnonzero(fits & (idle >= count))
            free, taken = np.full(len(at), WHOLE_CARD_MILLI), count
        cpu, memory, idle, appetite, milli = cpu[at], memory[at], idle[at], appetite[at], milli[at]
        (welcome, surcharge), left = demand[at].T, free - milli
        before = worths.of_nodes(cpu, memory, idle, appetite, welcome)
        after = worths.of_nodes(
            cpu - cpu_used,
            memory - memory_used,
            idle - taken * (free == WHOLE_CARD_MILLI),
            appetite - taken * (worths.appetite[free] - worths.appetite[left]),
            welcome,
        )
        each = worths.card[free] - worths.card[left] + surcharge * milli
        best = np.full(len(rows), UNVALUED)
        np.minimum.at(best, at, ((count * each + before - after) << CARD_BITS) + free)
        return best

    def _standing(self, view: View, changed: list[int]) -> Ints:
        """Five figures for each node, and then its cards, with zeros for those that repeat."""
        columns, rows = self.columns, np.array(changed)
        cards = np.sort(np.maximum(columns.free_per_card(view)[rows], 0), axis=1, kind="stable")
        idle, appetite = (cards == WHOLE_CARD_MILLI).sum(1), self._worths.appetite[cards].sum(1)
        cards[:, 1:] *= cards[:, 1:] != cards[:, :-1]
        cpu, memory = columns.free("cpu", view)[rows], columns.free("memory", view)[rows]
        return np.column_stack([cpu, memory, idle, appetite, is_plain(columns)[rows], cards])


def _card_mib(node: NodeState) -> int:
    return max((card.memory_mib or 1 for card in node.cards), default=1)


def _milli_of(memory_mib: int, card_mib: int) -> int:
    return max(1, min(memory_mib * WHOLE_CARD_MILLI // card_mib, WHOLE_CARD_MILLI))
