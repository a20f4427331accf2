"""Choosing each container's cards, on nodes whose agent is told them."""

from collections.abc import Callable, Sequence

from headrace.core.devices.filters import accepts, on_one_numa_node
from headrace.core.devices.grants import Misfit
from headrace.core.devices.loads import Load, load_of
from headrace.core.devices.scores import card_scores, hami_order, tke_order
from headrace.core.nodes import NodeState, View
from headrace.core.shapes import Shape
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    Card,
    CardRules,
    ContainerGpus,
    Portion,
)
from headrace_schemas.events import Policy

# What a container needs of a card, and what the card has left.
_Measure = Callable[[Card, Load, ContainerGpus, CardRules], tuple[int, int]]


def choose_portions(
    host: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    cards, before = host.cards, host.card_loads(view)
    # TKE's agent knows nothing of held room, and fails a pod that is not where it would put it.
    obeys_agent = host.dialect == "tke" and host.held.loads and view is not View.EMPTY
    actual = (
        host.actual_loads()
        if obeys_agent and (view is View.NOW or not host.leaving.loads)
        else None
    )
    portions: list[Portion] = []
    # Init containers come last, so that they can reuse the cards that the pod has anyway.
    for position, ask in sorted(enumerate(shape.containers), key=lambda each: each[1].passing):
        beside = [
            p for p in portions if not (p.passing or (ask.passing and p.container > position))
        ]
        loads = _with(before, beside)
        best_first = _order(host, loads, ask, shape.card_rules, policy)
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
    host: NodeState, loads: list[Load], ask: ContainerGpus, rules: CardRules, policy: Policy
) -> list[int]:
    if host.dialect == "tke":
        return tke_order(host.cards, loads)
    return hami_order(host.cards, card_scores(host.cards, loads, ask, rules, policy), rules, policy)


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
