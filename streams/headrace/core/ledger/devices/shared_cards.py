"""Choosing each container's cards on HAMi and TKE nodes, by those schedulers' own scores."""

from collections.abc import Callable, Sequence

from headrace.core.ledger.devices.allocation import Misfit
from headrace.core.ledger.devices.cards import NO_LOAD, Load, accepts, load_of, on_one_numa_node
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    Card,
    CardKey,
    CardRules,
    ContainerGpus,
    Portion,
)
from headrace_schemas.events import Policy

# HAMi's scores are floats. Ours are integers, this many to one of its points.
SCORE_SCALE = 10**7
_POINTS_PER_TERM = 10
_EQUAL_WEIGHTS = (1000, 1000, 1000)
# Requests always name this type, and real cards never do.
_REQUESTED_TYPE = "NVIDIA"

# What a container needs of a card, and what the card has left.
_Measure = Callable[[Card, Load, ContainerGpus, CardRules], tuple[int, int]]


def score(capacity: Load, used: Load, weights_milli: Sequence[int] = _EQUAL_WEIGHTS) -> int:
    if not all(capacity):
        return 0
    scale = _POINTS_PER_TERM * SCORE_SCALE // 1000
    terms = zip(used, capacity, weights_milli, strict=True)
    return sum(scale * weight * part // whole for part, whole, weight in terms)


def capacity_of(card: Card) -> Load:
    return Load(card.slots or 0, card.cores or 0, card.memory_mib or 0)


def summed(loads: Sequence[Load]) -> Load:
    return Load(*map(sum, zip(NO_LOAD, *loads, strict=True)))


def node_score(cards: Sequence[Card], loads: Sequence[Load]) -> int:
    return score(summed([capacity_of(card) for card in cards]), summed(loads))


def anticipated(card: Card, ask: ContainerGpus, classic: bool) -> Load:
    """What a request adds to a card's use before that is scored, with HAMi's own oddities."""
    if not classic:
        return load_of(ask, card) if card.model == _REQUESTED_TYPE else NO_LOAD
    if ask.memory_mib is not None and ask.memory_percent == 100:
        return Load(ask.count, ask.cores, ask.memory_mib)
    return Load(ask.count, ask.cores, (card.memory_mib or 0) * (ask.memory_percent // 100))


def card_scores(
    cards: Sequence[Card],
    loads: Sequence[Load],
    ask: ContainerGpus,
    rules: CardRules,
    policy: Policy,
) -> list[int]:
    classic = policy.hami_scoring == "classic"
    weights = rules.weights_milli or _EQUAL_WEIGHTS
    return [
        score(capacity_of(card), load.plus(anticipated(card, ask, classic)), weights)
        for card, load in zip(cards, loads, strict=True)
    ]


def hami_order(
    cards: Sequence[Card], scores: Sequence[int], rules: CardRules, policy: Policy
) -> list[int]:
    """Card indexes, best first."""
    chain: tuple[CardKey, ...] = rules.card_order or (policy.hami_card_order,)
    numa_first = rules.one_numa_node or policy.hami_scoring == "classic"

    def rank(index: int) -> tuple[int, ...]:
        numa = cards[index].numa or 0
        keys = {"binpack": -scores[index], "spread": scores[index], "numa": -numa}
        if len(chain) > 1 or chain == ("numa",):
            return *(keys[key] for key in chain), -index
        if numa_first:
            return numa if chain == ("binpack",) else -numa, keys[chain[0]], index
        return keys[chain[0]], -numa, index

    return sorted(range(len(cards)), key=rank)


def tke_order(cards: Sequence[Card], loads: Sequence[Load]) -> list[int]:
    """The agent's own, which it holds a share to: least free cores, then memory, then index."""
    return sorted(range(len(cards)), key=lambda i: capacity_of(cards[i]).plus(loads[i], -1)[1:])


def choose_portions(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    cards, before = node.cards, node.card_loads(view)
    # TKE's agent knows nothing of held room, and fails a pod that is not where it would put it.
    obeys_agent = node.dialect == "tke" and node.nominated.loads and view is not View.EMPTY
    actual = (
        node.actual_loads()
        if obeys_agent and (view is View.NOW or not node.leaving.loads)
        else None
    )
    portions: list[Portion] = []
    # Init containers come last, so that they can reuse the cards that the pod has anyway.
    for position, ask in sorted(enumerate(shape.containers), key=lambda each: each[1].passing):
        beside = [
            p for p in portions if not (p.passing or (ask.passing and p.container > position))
        ]
        loads = _with(before, beside)
        best_first = _order(node, loads, ask, shape.card_rules, policy)
        if ask.passing:
            best_first.sort(key=lambda index: all(p.card != index for p in portions))
        picked = pick(cards, loads, best_first, ask, shape.card_rules)
        if isinstance(picked, Misfit):
            return picked
        if actual and ask.cores < WHOLE_CARD_CORES:
            seen = _with(actual, beside)
            own = pick(cards, seen, tke_order(cards, seen), ask, shape.card_rules)
            if isinstance(own, Misfit) or own != pick(cards, loads, own, ask, shape.card_rules):
                return Misfit("GpuAgentChoice")
            picked = own
        portions += (_portion(position, ask, index, cards[index]) for index in picked)
    return portions


def pick(
    cards: Sequence[Card],
    loads: Sequence[Load],
    best_first: list[int],
    ask: ContainerGpus,
    rules: CardRules,
) -> list[int] | Misfit:
    """The first cards that will do, or the test at which too few were left."""
    left = [index for index in best_first if accepts(rules, cards[index])]
    if len(left) < ask.count <= len(best_first):
        return Misfit("GpuFilter")
    accepted, left = len(left), [index for index in left if not cards[index].fault]
    if len(left) < ask.count <= accepted:
        return Misfit("GpuFault")
    shortage = None
    for constraint, measure in _TESTS:
        figures = {index: measure(cards[index], loads[index], ask, rules) for index in left}
        enough = len(left) >= ask.count
        left = [index for index, (needed, free) in figures.items() if needed <= free]
        if enough and len(left) < ask.count:
            free, needed = max((free, needed) for needed, free in figures.values() if needed > free)
            shortage = Misfit(constraint, "", needed, max(0, free))
    if len(left) < ask.count:
        if shortage is None or _takes_whole_cards(ask):
            return Misfit("Gpus", "", ask.count * WHOLE_CARD_MILLI, len(left) * WHOLE_CARD_MILLI)
        return Misfit("GpuExclusive") if shortage.constraint == "GpuExclusive" else shortage
    if rules.one_numa_node:
        left = on_one_numa_node(cards, left, ask.count)
    return left[: ask.count] or Misfit("GpuNuma")


def _order(
    node: NodeState, loads: list[Load], ask: ContainerGpus, rules: CardRules, policy: Policy
) -> list[int]:
    if node.dialect == "tke":
        return tke_order(node.cards, loads)
    return hami_order(node.cards, card_scores(node.cards, loads, ask, rules, policy), rules, policy)


def _with(loads: list[Load], portions: list[Portion]) -> list[Load]:
    loads = list(loads)
    for portion in portions:
        assert portion.card is not None
        loads[portion.card] = loads[portion.card].plus(
            Load(1, portion.cores, portion.memory_mib or 0)
        )
    return loads


def _portion(position: int, ask: ContainerGpus, index: int, card: Card) -> Portion:
    return Portion(
        container=position,
        card=index,
        card_id=card.id,
        memory_mib=min(load_of(ask, card).memory_mib, MAX_CARD_FIGURE),
        cores=ask.cores,
        passing=ask.passing or None,
    )


def _takes_whole_cards(ask: ContainerGpus) -> bool:
    return (ask.memory_mib, ask.memory_percent, ask.cores) == (None, 100, WHOLE_CARD_CORES)


def _slots(card: Card, load: Load, _ask: ContainerGpus, _rules: CardRules) -> tuple[int, int]:
    return 1, 1 if card.slots is None else card.slots - load.slots


def _memory(card: Card, load: Load, ask: ContainerGpus, _rules: CardRules) -> tuple[int, int]:
    return load_of(ask, card).memory_mib, (card.memory_mib or 0) - load.memory_mib


def _cores(card: Card, load: Load, ask: ContainerGpus, _rules: CardRules) -> tuple[int, int]:
    # A container that reserves no cores still needs some to be unreserved.
    return max(ask.cores, bool(card.cores)), (card.cores or 0) - load.cores


def _solitude(card: Card, load: Load, ask: ContainerGpus, rules: CardRules) -> tuple[int, int]:
    alone = rules.idle_only or ask.cores == card.cores == WHOLE_CARD_CORES
    return int(alone), int(not load.slots)


_TESTS: tuple[tuple[Constraint, _Measure], ...] = (
    ("GpuSlots", _slots),
    ("GpuMemory", _memory),
    ("GpuCores", _cores),
    ("GpuExclusive", _solitude),
)
