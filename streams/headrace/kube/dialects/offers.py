"""What each dialect reads of a node, and what it makes of it."""

from dataclasses import dataclass, field

from headrace.kube.dialects.texts import Annotations, GarbledError
from headrace.kube.objects.quantities import ResourceList, whole_units
from headrace_schemas.devices import MAX_CARDS_PER_NODE, Card, Dialect, Partitioning


@dataclass(slots=True)
class GpuNode:
    labels: dict[str, str]
    annotations: Annotations
    allocatable: dict[str, int]
    """In whole units, without zeros."""
    capacity: ResourceList
    """In thousandths."""

    def count(self, resource: str) -> int:
        """How many devices its plugin has listed, healthy or not."""
        return whole_units(self.capacity.get(resource, 0)) or self.allocatable.get(resource, 0)


@dataclass(frozen=True, slots=True)
class Offer:
    cards: tuple[Card, ...] = ()
    dialect: Dialect | None = None
    slice_milli: dict[str, int] = field(default_factory=dict)
    partitioning: Partitioning | None = None
    slots: int | None = None
    single_replicas: bool = False
    problem: str | None = None


def alike(card: Card, count: int, subject: str) -> tuple[Card, ...]:
    if count > MAX_CARDS_PER_NODE:
        raise GarbledError(
            f"{subject} makes {count:,} cards, over the limit of {MAX_CARDS_PER_NODE} a node"
        )
    return (card,) * count
