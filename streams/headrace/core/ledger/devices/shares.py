"""Each container's shares of cards, where the device plugin is told them.

Cards are chosen by the scores of the scheduler that the plugin was written for: HAMi's or TKE's.
"""

from collections.abc import Sequence

from headrace.core.ledger.device_model import (
    LOADED,
    NO_LOAD,
    Load,
    Misfit,
    load_of,
)
from headrace.core.ledger.mig_instances import (
    free_instances,
    profiles_for,
)
from headrace.core.ledger.nodes import LATER, NOW, NodeState, View
from headrace.core.ledger.resources import NO_RULES, Shape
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

_SHARE_TESTS: tuple[Constraint, ...] = ("GpuSlots", "GpuMemory", "GpuCores", "GpuExclusive")


def choose_card_shares(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    cards, rules, before = node.cards, shape.card_rules, node.card_loads(view)
    # TKE's plugin knows nothing of nominations, and fails a pod that is not where it would put it.
    is_tke, running = node.dialect == "tke", None
    if (
        is_tke
        and LOADED in node.nominated
        and (view is NOW or (view is LATER and LOADED not in node.leaving))
    ):
        running = [Load.on(index, node.running()) for index in range(len(cards))]
    shares: list[Portion] = []
    # Init containers come last, so that they can reuse the cards that the pod has anyway.
    for position, ask in sorted(enumerate(shape.containers), key=lambda each: each[1].passing):
        beside = [s for s in shares if not (s.passing or (ask.passing and s.container > position))]
        loads = _with(before, beside)
        if is_tke:
            best_first = _tke_order(cards, loads)
        else:
            order = hami_order(cards, card_scores(cards, loads, ask, rules, policy), rules, policy)
            best_first = [index for index in order if not cards[index].profiles]
        if ask.passing:
            best_first.sort(key=lambda index: all(each.card != index for each in shares))
        if isinstance(picked := pick(cards, loads, best_first, ask, rules), Misfit):
            return picked
        if running and ask.cores < WHOLE_CARD_CORES:
            seen = _with(running, beside)
            picked = pick(cards, seen, _tke_order(cards, seen), ask, rules)
            if isinstance(picked, Misfit) or picked != pick(cards, loads, picked, ask, rules):
                return Misfit("GpuAgentChoice")
        shares += (share_of(position, ask, index, cards[index]) for index in picked)
    return shares


def accepts(rules: CardRules, card: Card) -> bool:
    if rules is NO_RULES:
        return True
    model = (card.model or "").upper()
    return (
        (not rules.models or any(part in model for part in rules.models))
        and not any(part in model for part in rules.barred_models)
        and (not rules.ids or card.id in rules.ids)
        # Where the kubelet picks the card, it might pick a barred one.
        and not (rules.barred_ids and card.id in (None, *rules.barred_ids))
        and (not rules.modes or card.mode in rules.modes)
    )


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
    accepted, left = left, [index for index in left if not cards[index].fault]
    if len(left) < ask.count <= len(accepted):
        return Misfit.of_faults(cards[index] for index in accepted)
    shortage, measured = None, {i: _needed_and_free(cards[i], loads[i], ask, rules) for i in left}
    for test, constraint in enumerate(_SHARE_TESTS):
        figures = {index: measured[index][test] for index in left}
        enough = len(left) >= ask.count
        left = [index for index, (needed, free) in figures.items() if needed <= free]
        if enough and len(left) < ask.count:
            free, needed = max((free, needed) for needed, free in figures.values() if needed > free)
            shortage = Misfit(constraint, "", needed, max(0, free))
    if len(left) < ask.count:
        whole = (ask.memory_mib, ask.memory_percent, ask.cores) == (None, 100, WHOLE_CARD_CORES)
        if shortage is None or whole:
            return Misfit("Gpus", "", ask.count * WHOLE_CARD_MILLI, len(left) * WHOLE_CARD_MILLI)
        return Misfit("GpuExclusive") if shortage.constraint == "GpuExclusive" else shortage
    if rules.one_numa_node:
        left = _on_one_numa_node(cards, left, ask.count)
    return left[: ask.count] or Misfit("GpuNuma")


def _needed_and_free(
    card: Card, load: Load, ask: ContainerGpus, rules: CardRules
) -> tuple[tuple[int, int], ...]:
    """For each of `_SHARE_TESTS`."""
    alone = rules.idle_only or ask.cores == card.cores == WHOLE_CARD_CORES
    return (
        (1, 1 if card.slots is None else card.slots - load.slots),
        (load_of(ask, card).memory_mib, (card.memory_mib or 0) - load.memory_mib),
        # A container that reserves no cores still needs some to be unreserved.
        (max(ask.cores, bool(card.cores)), (card.cores or 0) - load.cores),
        (int(alone), int(not load.slots)),
    )


def _on_one_numa_node(cards: Sequence[Card], best_first: list[int], count: int) -> list[int]:
    """Those of the first NUMA node that has enough of them, or none."""
    by_node: dict[int | None, list[int]] = {}
    for index in best_first:
        by_node.setdefault(cards[index].numa, []).append(index)
    known = (each for numa, each in by_node.items() if numa is not None or count == 1)
    return next((each for each in known if len(each) >= count), [])


def most_shares(node: NodeState, ask: ContainerGpus, shape: Shape, view: View) -> int:
    loads, one, places = node.card_loads(view), ask.model_copy(update={"count": 1}), 0
    for index, card in enumerate(node.cards):
        if card.profiles:
            taken = node.taken_positions(index, view)
            if not card.fault and accepts(shape.card_rules, card):
                counts = (len(list(free_instances(p, taken))) for p in profiles_for([ask], card))
                places += max(counts, default=0)
        elif not isinstance(pick(node.cards, loads, [index], one, shape.card_rules), Misfit):
            figures = zip(capacity_of(card).plus(loads[index], -1), load_of(ask, card), strict=True)
            places += min((left // each for left, each in figures if left > 0 < each), default=1)
    return places


def _with(loads: list[Load], shares: list[Portion]) -> list[Load]:
    loads = list(loads)
    for each in shares:
        assert each.card is not None
        loads[each.card] = loads[each.card].plus(Load(1, each.cores, each.memory_mib or 0))
    return loads


def share_of(position: int, ask: ContainerGpus, index: int, card: Card) -> Portion:
    return Portion(
        container=position,
        card=index,
        card_id=card.id,
        memory_mib=min(load_of(ask, card).memory_mib, MAX_CARD_FIGURE),
        cores=ask.cores,
        passing=ask.passing or None,
    )


def _tke_order(cards: Sequence[Card], loads: Sequence[Load]) -> list[int]:
    """The plugin's own, which it holds a share to: least free cores, then memory, then index."""
    return sorted(range(len(cards)), key=lambda i: capacity_of(cards[i]).plus(loads[i], -1)[1:])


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


def anticipated(card: Card, ask: ContainerGpus, classic: bool) -> Load:
    """What a request adds to a card's use before that is scored, with HAMi's own oddities."""
    if not classic:
        return load_of(ask, card) if card.model == _REQUESTED_TYPE else NO_LOAD
    if ask.memory_mib is not None and ask.memory_percent == 100:
        return Load(ask.count, ask.cores, ask.memory_mib)
    return Load(ask.count, ask.cores, (card.memory_mib or 0) * (ask.memory_percent // 100))


def node_score(cards: Sequence[Card], loads: Sequence[Load]) -> int:
    return score(summed([capacity_of(card) for card in cards]), summed(loads))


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
