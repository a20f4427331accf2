"""What the `value` policy learns from the log: the mix of requests, and a model fitted to it.

Snapshots store the fields of these classes, and the digest of a level 1 log covers their text.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import numpy as np

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.epochs_and_hashes import Digest
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape, Shapes, tally
from headrace.core.projections.node_columns import MAX_CACHED_SHAPES, Columns
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.value.card_prices import (
    CARD_WORTH,
    FRACTION_BITS,
    LEVELS,
    MILLI_PER_LEVEL,
    ONE,
    WORTH_PER_MILLI,
    adjusted_prices,
    power,
    remainder_worths,
)
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI, GpuRequest
from headrace_schemas.objects import Needs
from headrace_schemas.rules import NodeRules

DIGEST_PARTS = _COUNTS, _MODEL = "Value counts", "Value lesson"
# A fit costs in proportion to the cluster, so a larger one is fitted less often.
CARDS_PER_EVENT = 8
MIN_EVENTS_PER_FIT = 256
# A fit is also due once the cluster has grown or shrunk by this part.
_RESIZED_ONE_IN = 8

# At this many pods every tally is halved, so that old pods count for less.
HALF_LIFE_PODS = 4096
MAX_RULES = 32
# Until so many have been seen, `auto` is `binpack`, which is easier to foresee.
MIN_TELLING_PODS = 64
MAX_LARGE_SHAPES = 64
# What one pod adds to a count of pods. It takes ten halvings to forget it.
POD_WEIGHT = 1000
_SIGNIFICANT_BITS = 6
NO_RULES = Needs().encode().decode()

# Pods are expected for the GPUs that are free, and for this part of all GPUs besides.
HORIZON_PERCENT = 5
# Beside the pods seen, so many cards are taken to want CPU and memory as the nodes have them.
ASSUMED_MILLI = 128 * WHOLE_CARD_MILLI
# And two pods are taken to want this much of the largest node.
LARGEST_POD_PERCENT = 90
MAX_VALUED_SHAPES = 16
# Of a node's capacity for a large shape, if all demand had that shape and all nodes could host it.
LARGE_SHAPE_WORTH = CARD_WORTH * 3 // 4
# Times the square of a node's free cards, times its free CPU as a part of the largest node's.
# It counts in full once half as many pods leave as come.
DRAINING_WORTH = CARD_WORTH // 5
# For a thousandth of a card, where confined pods alone would just fill the nodes.
SURCHARGE = WORTH_PER_MILLI // 5
MAX_SURCHARGE = 2 * SURCHARGE

# What a node has left is counted in this many steps.
STEPS = 384
# A node's unfilled cards are counted in 16ths.
PARTS = 16
MAX_STRANDED_CARDS = 16
# Small pods go where little is left: each mean request more makes one e times less likely there.
SMALL_POD_BIAS = 92

Key = TypeVar("Key", int, str)


@dataclass(slots=True)
class Mix:
    """The requests for cards seen lately, as a few tallies of bounded size."""

    pods: int = 0
    departures: int = 0
    """Of pods that were placed."""
    demand: int = 0
    """In thousandths of a card, as are all tallies but `shares`."""
    shares: dict[int, int] = field(default_factory=dict)
    """Pods by the level of their share."""
    cpu: dict[int, int] = field(default_factory=dict)
    """By the amount that goes with each card."""
    memory: dict[int, int] = field(default_factory=dict)
    rules: dict[str, int] = field(default_factory=dict)
    """By encoded `Needs` that hold only the pods' rules for nodes."""
    large: dict[str, int] = field(default_factory=dict)
    """By the rounded and encoded `Needs` of pods with several whole cards."""

    def add(self, shape: Shape, card_milli: int) -> None:
        cards, rules = min(shape.card_count, MAX_CARDS_PER_NODE), shape.needs.node_rules
        demand, cpu, memory = (
            cards * card_milli,
            shape.min_resources.cpu,
            shape.min_resources.memory,
        )
        self.pods += 1
        self.demand += demand
        tally(self.cpu, _rounded(cpu // cards), demand)
        tally(self.memory, _rounded(memory // cards), demand)
        tally(self.rules, Needs(node_rules=rules).encode().decode() if rules else NO_RULES, demand)
        if card_milli < WHOLE_CARD_MILLI:
            tally(self.shares, max(1, card_milli // MILLI_PER_LEVEL), cards * POD_WEIGHT)
        elif cards > 1:
            tally(self.large, _large_key(cards, cpu, memory, rules), demand)
        if self.pods >= HALF_LIFE_PODS:
            self.pods, self.departures = self.pods // 2, self.departures // 2
            self.demand //= 2
            self.shares, self.cpu, self.memory = map(_halved, (self.shares, self.cpu, self.memory))
            self.rules, self.large = _halved(self.rules), _halved(self.large)

    @property
    def is_telling(self) -> bool:
        """Pods that ask for whole cards and nothing else strand none, so `binpack` will do."""
        can_strand = bool(self.shares) or any(self.cpu) or any(self.memory)
        return can_strand and self.pods >= MIN_TELLING_PODS

    def trim(self) -> None:
        self.rules = _heaviest(self.rules, MAX_RULES)
        self.large = _heaviest(self.large, MAX_LARGE_SHAPES)


@dataclass(frozen=True, slots=True)
class DemandPerCard:
    """How much of one resource the pods to come will want with each card."""

    step: int
    odds: dict[int, int]
    """By the number of steps, in parts of `ONE`."""

    def stranded(self, cards: int) -> Ints:
        """What is stranded, by a node's unfilled cards up to so many, and by its steps left."""
        one = np.zeros(STEPS + 1, np.int64)
        one[list(self.odds)] = list(self.odds.values())
        together, by_card = one[:STEPS], []
        # The k-th card is stranded if k pods together want more than is left.
        for _ in range(cards):
            by_card.append(ONE - together.cumsum())
            together = np.convolve(together, one)[:STEPS] >> FRACTION_BITS
        by_part = np.repeat([np.zeros(STEPS, np.int64), *by_card], PARTS, axis=0)[PARTS - 1 :]
        return np.asarray(by_part.cumsum(axis=0) * CARD_WORTH // PARTS >> FRACTION_BITS)


@dataclass(frozen=True, slots=True)
class ValueModel:
    """What the mix and the cluster's free resources, at one moment, say that things are worth."""

    prices: dict[int, int]
    """Of shares, by level."""
    widest: int
    """The most cards on a node, as far as stranding counts them."""
    cpu: DemandPerCard
    memory: DemandPerCard
    draining: int
    """Where pods leave, a node that is nearly free may soon be whole, if it is let alone."""
    large: dict[str, int]
    """The worth of a node's capacity for each large shape."""
    surcharges: dict[str, int]
    """By rules, for each thousandth of a card on the nodes that they admit."""

    def text(self) -> str:
        """For the digest, with the names that release 0.1.0 gave the classes."""
        return repr(self).replace("ValueModel", "Lesson", 1).replace("DemandPerCard", "Hunger", 2)


@dataclass(slots=True, eq=False)
class Learner:
    mix: Mix
    model: ValueModel
    capacity_milli: int
    """Of the cluster that the model was fitted to."""
    events: int = 0
    """Arrivals and binds since then."""

    @classmethod
    def starting_from(
        cls, pods: Iterable[PodState], allocations: Allocations, columns: Columns
    ) -> "Learner":
        """The pods that are there stand for all that came before."""
        mix = Mix()
        for pod in sorted(filter(is_sampled, pods), key=lambda pod: (pod.created_ms, pod.key)):
            mix.add(as_cards(pod.shape), _card_milli(pod))
        mix.trim()
        return cls(mix, _fit_model(mix, columns, {}), allocations.shareable.gpu)

    def note(self, pod: PodState, arrived: bool) -> None:
        """A bind leaves the mix as it is, but it takes resources that the model counted on."""
        self.events += 1
        if arrived:
            self.mix.add(as_cards(pod.shape), _card_milli(pod))

    def refit_if_due(self, allocations: Allocations, columns: Columns) -> bool:
        """Return whether it was."""
        capacity = allocations.shareable.gpu
        period = max(MIN_EVENTS_PER_FIT, capacity // (WHOLE_CARD_MILLI * CARDS_PER_EVENT))
        resized = abs(capacity - self.capacity_milli) * _RESIZED_ONE_IN > self.capacity_milli
        # The first few pods say the most.
        if not (resized or self.events >= max(1, min(self.mix.pods // 2, period))):
            return False
        self.mix.trim()
        self.model = _fit_model(self.mix, columns, self.model.prices)
        self.capacity_milli, self.events = capacity, 0
        return True

    def hash_at_level_1(self, digest: Digest, refitted: bool) -> None:
        """The digests in logs of that level cover what was learned."""
        if refitted:
            digest.put(_MODEL, f"{self.capacity_milli} {self.mix!r} {self.model.text()}")
        mix = self.mix
        digest.put(_COUNTS, f"{self.events} {mix.pods} {mix.departures} {mix.demand}")


def is_sampled(pod: PodState) -> bool:
    """Whether it is ours, and could use plain cards."""
    shape = as_cards(pod.shape) if pod.shape.claims else pod.shape
    return pod.ours and bool(shape.card_count) and not (shape.dialect or shape.is_placeholder)


def _card_milli(pod: PodState) -> int:
    """A fraction by memory counts for what its queue is charged."""
    shape = as_cards(pod.shape)
    return shape.card_milli or max(1, min(pod.charge.gpu // shape.card_count, WHOLE_CARD_MILLI))


def has_plain_cards(node: NodeState) -> bool:
    return node.dialect is None if node.cards else bool(node.published and node.published.gpus)


def as_cards(shape: Shape) -> Shape:
    """A pod whose claims take so many whole GPUs is worth as much as one that asks for those."""
    if not (shape.claims and shape.gpu_milli) or shape.card_count or shape.is_charged_by_card:
        return shape
    return _with_cards(shape, shape.gpu_milli // WHOLE_CARD_MILLI)


@lru_cache(MAX_CACHED_SHAPES)
def _with_cards(shape: Shape, count: int) -> Shape:
    changes = {"gpus": GpuRequest(count=count), "devices": None}
    return Shapes().of(shape.needs.model_copy(update=changes))


def free_cards(node: NodeState, view: View) -> list[int]:
    """In thousandths. No fraction can have a part of a DRA device, so only idle ones count."""
    left = node.available(view)
    return left.per_card or [each * (each == WHOLE_CARD_MILLI) for each in left.dra_cards]


def most_cards(columns: Columns) -> int:
    """On one node."""
    if not columns.allocations.inventory.pools:
        return columns.facts.most_cards
    counts = columns.per_node("card count", lambda node: len(free_cards(node, View.EMPTY)))
    return int(counts.max(initial=1))


@lru_cache(2 * (MAX_RULES + MAX_LARGE_SHAPES))
def shape_of(encoded: str) -> Shape:
    """The same object each time, so that what is cached for a shape lasts across fits."""
    return Shapes().of(Needs.model_validate_json(encoded))


def _fit_model(mix: Mix, columns: Columns, last_prices: dict[int, int]) -> ValueModel:
    whole, now = _FreeResources(columns, View.EMPTY), _FreeResources(columns, View.NOW)
    to_come = int(now.milli.sum()) + int(whole.milli.sum()) * HORIZON_PERCENT // 100
    expected = {
        level: 1 + ONE * pods * to_come // (POD_WEIGHT * mix.demand)
        for level, pods in mix.shares.items()
    }
    levels = now.cards // MILLI_PER_LEVEL
    open_cards = np.bincount(levels.ravel(), minlength=LEVELS)[:LEVELS].tolist()
    prices = adjusted_prices(last_prices, expected, open_cards)
    return ValueModel(
        prices=prices,
        widest=min(int(whole.idle_cards.max(initial=1)), MAX_STRANDED_CARDS),
        cpu=_demand_per_card(mix.cpu, whole.cpu, whole),
        memory=_demand_per_card(mix.memory, whole.memory, whole),
        draining=DRAINING_WORTH * min(2 * mix.departures, mix.pods) // max(1, mix.pods),
        large=_large_shape_worths(mix, whole),
        surcharges=_surcharges(mix, now, np.array(remainder_worths(prices))[levels].sum(axis=1)),
    )


class _FreeResources:
    """What the nodes with plain cards have free."""

    def __init__(self, columns: Columns, view: View) -> None:
        self._columns = columns
        self._rows = rows = np.flatnonzero(columns.per_node("is plain", has_plain_cards))
        width = most_cards(columns)
        cards = columns.per_node(
            ("valued cards", width, view),
            lambda node: (free_cards(node, view) + [0] * width)[:width],
        )
        self.cards: Ints = np.maximum(cards[rows], 0)
        self.milli: Ints = self.cards.sum(axis=1)
        self.idle_cards: Ints = (self.cards == WHOLE_CARD_MILLI).sum(axis=1)
        self.cpu: Ints = columns.free("cpu", view)[rows]
        self.memory: Ints = columns.free("memory", view)[rows]

    def fitting(self, shape: Shape) -> Mask:
        cpu, memory = shape.min_resources.cpu, shape.min_resources.memory
        fits = (self.idle_cards >= shape.card_count) & (self.cpu >= cpu) & (self.memory >= memory)
        return np.asarray(fits & self._columns.admission(shape).passes[self._rows])


def _demand_per_card(seen: dict[int, int], on_nodes: Ints, whole: _FreeResources) -> DemandPerCard:
    amounts, demand = on_nodes.tolist(), Counter(seen)
    per_card = sum(amounts) // max(1, int(whole.idle_cards.sum()))
    for quarters in (1, 2, 3, 4):
        demand[per_card * quarters // 4] += ASSUMED_MILLI // 4
    step = max(amounts, default=0) // STEPS + 1
    mean = sum(amount * n for amount, n in demand.items()) // demand.total() + 1
    weights = Counter[int]()
    for amount, n in sorted(demand.items()):
        weights[min(-(-amount // step), STEPS)] += n * power(-SMALL_POD_BIAS * amount // mean)
    total = weights.total()
    return DemandPerCard(step, {steps: weight * ONE // total for steps, weight in weights.items()})


def _large_shape_worths(mix: Mix, whole: _FreeResources) -> dict[str, int]:
    """The fewer nodes could ever host a shape, the more their free is worth."""
    worths, capacity = {}, int(whole.milli.sum())
    for key, demand in (_largest_pod(mix, whole) | mix.large).items():
        if free := int(whole.milli[whole.fitting(shape_of(key))].sum()):
            all_demand = mix.demand + ASSUMED_MILLI
            worths[key] = LARGE_SHAPE_WORTH * demand * capacity // (all_demand * free)
    return _heaviest(worths, MAX_VALUED_SHAPES)


def _largest_pod(mix: Mix, whole: _FreeResources) -> dict[str, int]:
    """Keeps the largest nodes whole before any pod has asked for one. It has the usual rules."""
    usual = shape_of(next(iter(_heaviest(mix.rules, 1)), NO_RULES))
    sizes = np.array([whole.idle_cards, whole.cpu, whole.memory]).T[whole.fitting(usual)]
    cards, cpu, memory = max(sizes.tolist(), default=(0, 0, 0))
    if cards < 2:
        return {}
    cpu, memory = (amount * LARGEST_POD_PERCENT // 100 for amount in (cpu, memory))
    return {_large_key(cards, cpu, memory, usual.needs.node_rules): 2 * cards * WHOLE_CARD_MILLI}


def _surcharges(mix: Mix, now: _FreeResources, worth: Ints) -> dict[str, int]:
    """Each in proportion to the demand that is confined to those nodes, over what is free there."""
    admitted = {key: now.fitting(shape_of(key)) for key in mix.rules}
    anywhere = np.any([np.zeros(len(worth), bool), *admitted.values()], axis=0)

    def worth_of(nodes: Mask) -> int:
        return int(worth[nodes].sum()) + CARD_WORTH

    return {
        key: SURCHARGE * mix.rules[key] * worth_of(anywhere) // (mix.demand * worth_of(nodes))
        for key, nodes in admitted.items()
        if (anywhere & ~nodes).any()
    }


def _large_key(cards: int, cpu: int, memory: int, rules: NodeRules | None) -> str:
    requests = {"cpu": _rounded(cpu), "memory": _rounded(memory)}
    return (
        Needs(requests=requests, gpus=GpuRequest(count=cards), node_rules=rules).encode().decode()
    )


def _heaviest(totals: dict[str, int], most: int) -> dict[str, int]:
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0]))[:most])


def _halved(totals: dict[Key, int]) -> dict[Key, int]:
    return {key: amount // 2 for key, amount in totals.items() if amount > 1}


def _rounded(amount: int) -> int:
    """Down, so that what fits a node exactly still does."""
    dropped = max(0, amount.bit_length() - _SIGNIFICANT_BITS)
    return amount >> dropped << dropped
