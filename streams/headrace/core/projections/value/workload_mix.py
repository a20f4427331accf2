"""The requests for cards seen lately, as a few tallies of bounded size."""

from dataclasses import dataclass, field
from typing import TypeVar

from headrace.core.ledger.resources import tally
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.value.remainders import MILLI_PER_LEVEL
from headrace_schemas.devices import MAX_CARDS_PER_NODE, WHOLE_CARD_MILLI, GpuRequest
from headrace_schemas.objects import Needs
from headrace_schemas.rules import NodeRules

# At this many pods every tally is halved, so that old habits fade.
MEMORY_PODS = 4096
MAX_RULES = 32
MAX_LARGE_SHAPES = 64
# What one pod adds to a count of pods. It takes ten halvings to forget it.
POD_WEIGHT = 1000
_SIGNIFICANT_BITS = 6
NO_RULES = Needs().encode().decode()

Key = TypeVar("Key", int, str)


@dataclass(slots=True)
class Mix:
    pods: int = 0
    departures: int = 0
    """Of pods that had a place."""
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
        demand, (_, cpu, memory, _) = cards * card_milli, shape.bulk
        self.pods += 1
        self.demand += demand
        tally(self.cpu, _rounded(cpu // cards), demand)
        tally(self.memory, _rounded(memory // cards), demand)
        tally(self.rules, Needs(node_rules=rules).encode().decode() if rules else NO_RULES, demand)
        if card_milli < WHOLE_CARD_MILLI:
            tally(self.shares, max(1, card_milli // MILLI_PER_LEVEL), cards * POD_WEIGHT)
        elif cards > 1:
            tally(self.large, large_key(cards, cpu, memory, rules), demand)
        if self.pods >= MEMORY_PODS:
            self.pods, self.departures = self.pods // 2, self.departures // 2
            self.demand //= 2
            self.shares, self.cpu, self.memory = map(_halved, (self.shares, self.cpu, self.memory))
            self.rules, self.large = _halved(self.rules), _halved(self.large)

    def trim(self) -> None:
        self.rules = heaviest(self.rules, MAX_RULES)
        self.large = heaviest(self.large, MAX_LARGE_SHAPES)


def large_key(cards: int, cpu: int, memory: int, rules: NodeRules | None) -> str:
    requests = {"cpu": _rounded(cpu), "memory": _rounded(memory)}
    return (
        Needs(requests=requests, gpus=GpuRequest(count=cards), node_rules=rules).encode().decode()
    )


def heaviest(totals: dict[str, int], most: int) -> dict[str, int]:
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0]))[:most])


def _halved(totals: dict[Key, int]) -> dict[Key, int]:
    return {key: amount // 2 for key, amount in totals.items() if amount > 1}


def _rounded(amount: int) -> int:
    """Down, so that what fits a node exactly still does."""
    dropped = max(0, amount.bit_length() - _SIGNIFICANT_BITS)
    return amount >> dropped << dropped
