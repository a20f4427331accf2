"""One lesson, applied: the worth that each node would lose to a pod."""

from math import isqrt

import numpy as np

from headrace.core.nodes import View
from headrace.core.placement.admission import NodeFacts
from headrace.core.placement.checks import Ints
from headrace.core.placement.columns import Columns
from headrace.core.placement.value.fixed_point import CARD_WORTH
from headrace.core.placement.value.lesson import MAX_SURCHARGE, Lesson, is_plain, shape_of
from headrace.core.placement.value.remainders import MILLI_PER_LEVEL, remainder_worths
from headrace.core.placement.value.stranding import PARTS, STEPS
from headrace.core.shapes import Shape
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI

# Below a loss comes what is free on the card that it is for, so the fuller card wins a tie.
CARD_BITS = 10
UNVALUED = 1 << 62


def cards_lost(loss: int) -> float:
    """For people."""
    return (loss >> CARD_BITS) / CARD_WORTH


class Appraiser:
    """A cache. Every result follows from the lesson and from the node in question."""

    def __init__(self, lesson: Lesson, columns: Columns, own: Columns) -> None:
        self.lesson, self.columns, self._own = lesson, columns, own
        worths = remainder_worths(lesson.prices)
        levels = np.arange(WHOLE_CARD_MILLI + 1) // MILLI_PER_LEVEL
        self._card_worth = np.array(worths)[levels]
        # Half a card takes more than half the CPU of a whole one.
        appetites = [(isqrt(4 * PARTS**2 * each // CARD_WORTH) + 1) // 2 for each in worths]
        self._appetite = np.array(appetites)[levels]
        draining = lesson.draining * np.arange(lesson.widest * PARTS + 1) ** 2 // PARTS**2
        # Both go by appetite, and by the steps that are left.
        self._with_cpu = np.outer(draining, range(STEPS)) // STEPS - lesson.cpu.losses(
            lesson.widest
        )
        self._with_memory = -lesson.memory.losses(lesson.widest)
        self._sought = [(shape_of(key), n) for key, n in lesson.surcharges.items()]
        self._demanded: tuple[NodeFacts, Ints] | None = None

        # A set of large shapes is a number with a bit for each.
        self._large = [shape_of(key) for key in lesson.large]
        self._by_cards = np.zeros(MAX_CARDS_PER_NODE + 1, np.int64)
        self._by_cpu, self._by_memory = np.zeros((2, STEPS), np.int64)
        self._set_worth = np.zeros(1, np.int64)
        for bit, (shape, worth) in enumerate(zip(self._large, lesson.large.values(), strict=True)):
            self._by_cards[shape.card_count :] |= 1 << bit
            self._by_cpu[shape.bulk[1] // lesson.cpu.step :] |= 1 << bit
            self._by_memory[shape.bulk[2] // lesson.memory.step :] |= 1 << bit
            self._set_worth = np.concatenate([self._set_worth, self._set_worth + worth])

    def losses(self, shape: Shape, view: View) -> Ints:
        """Meaningless for the nodes where it does not fit."""
        name = shape.bulk, shape.card_count, shape.card_mib, view
        return self._own.column(name, lambda rows: self._losses(shape, view, np.array(rows)))

    def _losses(self, shape: Shape, view: View, rows: Ints) -> Ints:
        table = self._own.column(view, lambda rows: self._nodes(view, np.array(rows)))[rows]
        cpu, memory, idle, appetite, welcome, surcharge, before = table.T[:, :, None]
        cpu, memory, count = cpu - shape.bulk[1], memory - shape.bulk[2], shape.card_count
        if shape.is_fraction:
            free = np.maximum(self.columns.free_per_card(view)[rows], 0)
            milli = self._share_of_card(shape, rows)
            left = np.maximum(free - milli, 0)
            taken = self._card_worth[free] - self._card_worth[left] + surcharge * milli
            idle = idle - (free == WHOLE_CARD_MILLI)
            appetite = appetite - self._appetite[free] + self._appetite[left]
            loss = count * taken + before - self._worth(cpu, memory, idle, appetite, welcome)
            losses = np.where(free >= milli, (loss << CARD_BITS) + free, UNVALUED).min(axis=1)
        else:
            idle, appetite = np.maximum(idle - count, 0), np.maximum(appetite - PARTS * count, 0)
            taken = count * (CARD_WORTH + surcharge * WHOLE_CARD_MILLI)
            loss = taken + before - self._worth(cpu, memory, idle, appetite, welcome)
            losses = loss[:, 0] << CARD_BITS
        return np.where(is_plain(self.columns)[rows], losses, UNVALUED) if count else losses

    def _share_of_card(self, shape: Shape, rows: Ints) -> int | Ints:
        if not shape.card_mib:
            return shape.card_milli
        sizes = self.columns.per_node(
            "card size", lambda host: max((card.memory_mib or 1 for card in host.cards), default=1)
        )
        milli = shape.card_mib * WHOLE_CARD_MILLI // sizes[rows, None]
        return np.asarray(np.minimum(milli, WHOLE_CARD_MILLI))

    def _nodes(self, view: View, rows: Ints) -> Ints:
        columns = self.columns
        free = np.maximum(columns.free_per_card(view)[rows], 0)
        cpu, memory = columns.free("cpu", view)[rows], columns.free("memory", view)[rows]
        idle, appetite = (free == WHOLE_CARD_MILLI).sum(axis=1), self._appetite[free].sum(axis=1)
        welcome, surcharge = self._demand()[rows].T
        worth = self._worth(cpu, memory, idle, appetite, welcome)
        return np.array([cpu, memory, idle, appetite, welcome, surcharge, worth]).T

    def _demand(self) -> Ints:
        """For each node, the large shapes that it admits, and its surcharge."""
        facts = self.columns.facts
        if self._demanded is None or self._demanded[0] is not facts:
            welcome, surcharge = np.zeros((2, len(facts.name_rank)), np.int64)
            for bit, shape in enumerate(self._large):
                welcome[facts.admission(shape).passes] |= 1 << bit
            for shape, amount in self._sought:
                surcharge[facts.admission(shape).passes] += amount
            self._demanded = facts, np.array([welcome, np.minimum(surcharge, MAX_SURCHARGE)]).T
        return self._demanded[1]

    def _worth(self, cpu: Ints, memory: Ints, idle: Ints, appetite: Ints, welcome: Ints) -> Ints:
        """Apart from that of the cards, each taken alone."""
        cpu, memory = self.lesson.cpu.steps_in(cpu), self.lesson.memory.steps_in(memory)
        appetite = np.minimum(appetite, self.lesson.widest * PARTS)
        hosted = welcome & self._by_cpu[cpu] & self._by_memory[memory] & self._by_cards[idle]
        fed = self._with_cpu[appetite, cpu] + self._with_memory[appetite, memory]
        return np.asarray(self._set_worth[hosted] + fed)
