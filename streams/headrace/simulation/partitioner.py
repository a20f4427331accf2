"""The agent of a node that is cut on demand, as one that is instant and never fails."""

from collections import Counter

from headrace.core.ledger.nodes import NodeState
from headrace_schemas.devices import Card, Geometry, Slice
from headrace_schemas.objects import Node


def next_report(host: NodeState) -> Node | None:
    """The node with its wanted geometry and its pods' slices in use. None if that is no news."""
    node, cutting = host.node, host.partitioning
    if node is None or cutting is None:
        return None
    bound = Counter(cutting.unclaimed) + Counter(host.staying.slices) + Counter(host.leaving.slices)
    cards, allocatable = node.cards, node.allocatable
    if cutting.wanted:
        sizes = {s.resource: s.memory_mib for pod in host.pods.values() for s in pod.shape.slices}
        cards = tuple(map(_cut, cards, cutting.wanted.cards, [sizes] * len(cards)))
        old = {resource for geometry in cutting.present for resource in geometry}
        made = sum(map(Counter, cutting.wanted.cards), Counter[str]())
        kept = {resource: amount for resource, amount in allocatable.items() if resource not in old}
        allocatable = dict(sorted((kept | made).items()))
    cards = _in_use(cards, bound)
    if (cards, allocatable) == (node.cards, node.allocatable):
        return None
    return node.model_copy(update={"cards": cards, "allocatable": allocatable})


def _cut(card: Card, geometry: Geometry, sizes: dict[str, int | None]) -> Card:
    before = {each.resource: each for each in card.slices or ()}
    slices = (
        before[resource].model_copy(update={"count": count})
        if resource in before
        else Slice(resource=resource, count=count, memory_mib=sizes.get(resource))
        for resource, count in sorted(geometry.items())
    )
    return card.model_copy(update={"slices": tuple(slices)})


def _in_use(cards: tuple[Card, ...], bound: Counter[str]) -> tuple[Card, ...]:
    """Pods take and leave the slices of the first cards first."""
    change = Counter(bound)
    for card in cards:
        change.subtract({each.resource: each.used for each in card.slices or ()})

    def report(each: Slice) -> Slice:
        used = max(0, min(each.count, each.used + change[each.resource]))
        change[each.resource] -= used - each.used
        return each if used == each.used else each.model_copy(update={"used": used})

    return tuple(c.model_copy(update={"slices": tuple(map(report, c.slices or ()))}) for c in cards)
