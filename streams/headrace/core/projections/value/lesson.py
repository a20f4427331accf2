"""What the mix of requests and the cluster's room, at one moment, say that things are worth."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape, Shapes
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.node_filters import Ints, Mask
from headrace.core.projections.value.fixed_point import CARD_WORTH, ONE, WORTH_PER_MILLI
from headrace.core.projections.value.remainders import (
    LEVELS,
    MILLI_PER_LEVEL,
    adjusted_prices,
    remainder_worths,
)
from headrace.core.projections.value.stranding import MAX_FED_CARDS, Hunger
from headrace.core.projections.value.workload_mix import (
    MAX_LARGE_SHAPES,
    MAX_RULES,
    NO_RULES,
    POD_WEIGHT,
    Mix,
    heaviest,
    large_key,
)
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.objects import Needs

# Pods are expected for the room that is free, and for this part of all room besides.
HORIZON_PERCENT = 5
# Beside the pods seen, so many cards are taken to want CPU and memory as the nodes have them.
ASSUMED_MILLI = 128 * WHOLE_CARD_MILLI
# And two pods are taken to want this much of the largest node.
LARGEST_POD_PERCENT = 90
MAX_VALUED_SHAPES = 16
# Of a node's room for a large shape, if all demand had that shape and all nodes could host it.
LARGE_ROOM_WORTH = CARD_WORTH * 3 // 4
# Times the square of a node's free cards, times its free CPU as a part of the largest node's.
# It counts in full once half as many pods leave as come.
DRAINING_WORTH = CARD_WORTH // 5
# For a thousandth of a card, where confined pods alone would just fill the nodes.
SURCHARGE = WORTH_PER_MILLI // 5
MAX_SURCHARGE = 2 * SURCHARGE


@dataclass(frozen=True, slots=True)
class Lesson:
    prices: dict[int, int]
    """Of shares, by level."""
    widest: int
    """The most cards on a node, as far as stranding counts them."""
    cpu: Hunger
    memory: Hunger
    draining: int
    """Where pods leave, a node that is nearly free may soon be whole, if it is let alone."""
    large: dict[str, int]
    """The worth of a node's room for each large shape."""
    surcharges: dict[str, int]
    """By rules, for each thousandth of a card on the nodes that they admit."""


def has_plain_cards(node: NodeState) -> bool:
    return bool(node.cards) and node.dialect is None


def is_plain(columns: Columns) -> Mask:
    return columns.per_node("is plain", has_plain_cards)


@lru_cache(2 * (MAX_RULES + MAX_LARGE_SHAPES))
def shape_of(encoded: str) -> Shape:
    """The same object each time, so that what is cached for a shape lasts across lessons."""
    return Shapes().of(Needs.model_validate_json(encoded))


def draw_lesson(mix: Mix, columns: Columns, last_prices: dict[int, int]) -> Lesson:
    whole, now = _Room(columns, View.EMPTY), _Room(columns, View.NOW)
    to_come = int(now.milli.sum()) + int(whole.milli.sum()) * HORIZON_PERCENT // 100
    expected = {
        level: 1 + ONE * pods * to_come // (POD_WEIGHT * mix.demand)
        for level, pods in mix.shares.items()
    }
    levels = now.cards // MILLI_PER_LEVEL
    open_cards = np.bincount(levels.ravel(), minlength=LEVELS)[:LEVELS].tolist()
    prices = adjusted_prices(last_prices, expected, open_cards)
    return Lesson(
        prices=prices,
        widest=min(int(whole.idle_cards.max(initial=1)), MAX_FED_CARDS),
        cpu=_hunger(mix.cpu, whole.cpu, whole),
        memory=_hunger(mix.memory, whole.memory, whole),
        draining=DRAINING_WORTH * min(2 * mix.departures, mix.pods) // max(1, mix.pods),
        large=_large_room_worths(mix, whole),
        surcharges=_surcharges(mix, now, np.array(remainder_worths(prices))[levels].sum(axis=1)),
    )


class _Room:
    """What the nodes with plain cards have free."""

    def __init__(self, columns: Columns, view: View) -> None:
        self._facts = columns.facts
        self._rows = rows = np.flatnonzero(is_plain(columns))
        self.cards: Ints = np.maximum(columns.free_per_card(view)[rows], 0)
        self.milli: Ints = self.cards.sum(axis=1)
        self.idle_cards: Ints = (self.cards == WHOLE_CARD_MILLI).sum(axis=1)
        self.cpu: Ints = columns.free("cpu", view)[rows]
        self.memory: Ints = columns.free("memory", view)[rows]

    def hosting(self, shape: Shape) -> Mask:
        _, cpu, memory = shape.bulk.basic
        roomy = (self.idle_cards >= shape.card_count) & (self.cpu >= cpu) & (self.memory >= memory)
        return np.asarray(roomy & self._facts.admission(shape).passes[self._rows])


def _hunger(demand: dict[int, int], on_nodes: Ints, whole: _Room) -> Hunger:
    amounts = on_nodes.tolist()
    per_card = sum(amounts) // max(1, int(whole.idle_cards.sum()))
    assumed = Counter(demand)
    for quarters in (1, 2, 3, 4):
        assumed[per_card * quarters // 4] += ASSUMED_MILLI // 4
    return Hunger.of(assumed, max(amounts, default=0))


def _large_room_worths(mix: Mix, whole: _Room) -> dict[str, int]:
    """The fewer nodes could ever host a shape, the more their room is worth."""
    worths, capacity = {}, int(whole.milli.sum())
    for key, demand in (_largest_pod(mix, whole) | mix.large).items():
        if room := int(whole.milli[whole.hosting(shape_of(key))].sum()):
            all_demand = mix.demand + ASSUMED_MILLI
            worths[key] = LARGE_ROOM_WORTH * demand * capacity // (all_demand * room)
    return heaviest(worths, MAX_VALUED_SHAPES)


def _largest_pod(mix: Mix, whole: _Room) -> dict[str, int]:
    """Keeps the largest nodes whole before any pod has asked for one. It has the usual rules."""
    usual = shape_of(next(iter(heaviest(mix.rules, 1)), NO_RULES))
    sizes = np.array([whole.idle_cards, whole.cpu, whole.memory]).T[whole.hosting(usual)]
    cards, cpu, memory = max(sizes.tolist(), default=(0, 0, 0))
    if cards < 2:
        return {}
    cpu, memory = (amount * LARGEST_POD_PERCENT // 100 for amount in (cpu, memory))
    return {large_key(cards, cpu, memory, usual.needs.node_rules): 2 * cards * WHOLE_CARD_MILLI}


def _surcharges(mix: Mix, now: _Room, worth: Ints) -> dict[str, int]:
    """Each in proportion to the demand that is confined to those nodes, over their room."""
    admitted = {key: now.hosting(shape_of(key)) for key in mix.rules}
    anywhere = np.any([np.zeros(len(worth), bool), *admitted.values()], axis=0)

    def room(nodes: Mask) -> int:
        return int(worth[nodes].sum()) + CARD_WORTH

    return {
        key: SURCHARGE * mix.rules[key] * room(anywhere) // (mix.demand * room(nodes))
        for key, nodes in admitted.items()
        if (anywhere & ~nodes).any()
    }
