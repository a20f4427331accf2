"""A lesson as tables, which give the worth of a card, and of the rest of a node."""

from math import isqrt

import numpy as np

from headrace.core.placement.admission import NodeFacts
from headrace.core.placement.checks import Ints
from headrace.core.placement.value.fixed_point import CARD_WORTH
from headrace.core.placement.value.lesson import MAX_SURCHARGE, Lesson, shape_of
from headrace.core.placement.value.remainders import MILLI_PER_LEVEL, remainder_worths
from headrace.core.placement.value.stranding import PARTS, STEPS
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI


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
