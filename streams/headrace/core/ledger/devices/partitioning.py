"""A node that is partitioned on demand: its present geometry, and the one that is wanted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from headrace.core.ledger.pods import Backoff
from headrace_schemas.commands import PartitionNode
from headrace_schemas.devices import Card, Geometry
from headrace_schemas.objects import Node

# The name that released snapshots give it.
_STORED_AS_SETBACK = Field(alias="setback")


@dataclass(slots=True)
class PartitioningState:
    present: tuple[Geometry, ...] = ()
    """By card."""
    usable: dict[str, int] = field(default_factory=dict)
    """Over all cards, the slices that the kubelet has too. Empty while the agent is at work."""
    steady: bool = False
    """The agent has finished, and the kubelet has all that it made."""
    wanted: PartitionNode | None = None
    """Until the node shows it, or it fails."""
    answered: bool = False
    """The binder has reported its success, so it is not sent again."""
    backoff: Annotated[Backoff | None, _STORED_AS_SETBACK] = None
    resting: bool = False
    """It is not repartitioned until its back-off ends."""
    unclaimed: dict[str, int] = field(default_factory=dict)
    """Slices in use by no known pod: since the node was first seen, or in an overdue report."""
    report_due_ms: int | None = None
    """By when the agent should have noticed that a pod has given up its slices."""

    def describe(self, node: Node) -> None:
        assert node.partitioning is not None
        self.present = tuple(
            {each.resource: each.count for each in card.slices or () if each.count}
            for card in node.cards
        )
        made = sum(map(Counter, self.present), Counter[str]())
        settled = node.partitioning.settled
        self.usable = dict(made & Counter(node.allocatable)) if settled else {}
        self.steady = settled and self.usable == made

    def supply(self, resource: str) -> int:
        """How many such slices pods can be bound to now."""
        if self.wanted:
            return 0
        return self.usable.get(resource, 0) - self.unclaimed.get(resource, 0)


def reported_in_use(cards: tuple[Card, ...]) -> Counter[str]:
    used = Counter[str]()
    for card in cards:
        used.update({each.resource: each.used for each in card.slices or ()})
    return used
