"""The cards that a node will probably not be able to feed with the CPU, or memory, it has left."""

from dataclasses import dataclass

import numpy as np

from headrace.core.projections.node_filters import Ints
from headrace.core.projections.value.fixed_point import CARD_WORTH, FRACTION_BITS, ONE, power

# What a node has left is counted in this many steps.
STEPS = 384
# A node's appetite is its cards that are still to be filled, in 16ths.
PARTS = 16
MAX_FED_CARDS = 16
# A poor node draws the frugal pods: each mean request more makes a pod e times less likely there.
THRIFT = 92


@dataclass(frozen=True, slots=True)
class Hunger:
    """How much of one resource the pods to come will want with each card."""

    step: int
    odds: dict[int, int]
    """By the number of steps, in parts of `ONE`."""

    @classmethod
    def of(cls, demand: dict[int, int], most_on_a_node: int) -> "Hunger":
        step = most_on_a_node // STEPS + 1
        mean = sum(amount * n for amount, n in demand.items()) // sum(demand.values()) + 1
        weights: dict[int, int] = {}
        for amount, n in sorted(demand.items()):
            steps = min(-(-amount // step), STEPS)
            weights[steps] = weights.get(steps, 0) + n * power(-THRIFT * amount // mean)
        total = sum(weights.values())
        return cls(step, {steps: weight * ONE // total for steps, weight in weights.items()})

    def losses(self, cards: int) -> Ints:
        """By appetite, up to that of so many cards, and by the steps that are left."""
        one = np.zeros(STEPS + 1, np.int64)
        one[list(self.odds)] = list(self.odds.values())
        together, stranded = one[:STEPS], []
        # The k-th card is stranded if k pods together want more than is left.
        for _ in range(cards):
            stranded.append(ONE - together.cumsum())
            together = np.convolve(together, one)[:STEPS] >> FRACTION_BITS
        by_part = np.repeat([np.zeros(STEPS, np.int64), *stranded], PARTS, axis=0)[PARTS - 1 :]
        return np.asarray(by_part.cumsum(axis=0) * CARD_WORTH // PARTS >> FRACTION_BITS)
