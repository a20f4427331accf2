"""HAMi's scores, and the orders in which HAMi and TKE take cards and nodes."""

from collections.abc import Sequence

from headrace.core.devices.loads import NO_LOAD, Load, load_of
from headrace_schemas.devices import Card, CardKey, CardRules, ContainerGpus
from headrace_schemas.events import Policy

# HAMi's scores are floats. Ours are integers, this many to one of its points.
SCORE_SCALE = 10**7
_POINTS_PER_TERM = 10
_EQUAL_WEIGHTS = (1000, 1000, 1000)
# Requests always name this type, and real cards never do.
_REQUESTED_TYPE = "NVIDIA"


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
