"""How the search uses the `value` policy."""

from headrace.core.ledger.devices.allocation import MILLI, DeviceAllocation, allocation_of_cards
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.node_filters import Ints
from headrace.core.projections.value.node_values import CARD_BITS, UNVALUED, NodeValues
from headrace.core.state import ClusterState


def losses(state: ClusterState, shape: Shape, view: View) -> Ints | None:
    """A ranking of the nodes that fit, or None where an agent's order, or the pod's own, holds."""
    if state.learner is None or shape.dialect or shape.slices or shape.card_rules.node_order:
        return None
    return NodeValues.of(state.learner.model, state.columns).losses(shape, view)


def best_card(
    node: NodeState, shape: Shape, view: View, loss: int, offered: DeviceAllocation
) -> DeviceAllocation:
    """Move a share to the card that its node's loss was for. One of several cards stays put."""
    if not shape.is_fraction or shape.card_count > 1 or loss == UNVALUED:
        return offered
    if node.is_short_of_slots(view):
        return offered
    free, wanted = node.free_per_card(view), loss % (1 << CARD_BITS)
    if free[offered.cards[0]] == wanted:
        return offered
    # Thousandths are rounded, so a share by memory is checked again.
    allocations = (
        allocation_of_cards(node.cards, node.rates, shape, (index,))
        for index in sorted(range(len(free)), key=lambda i: (i, MILLI) not in node.leaving)
        if free[index] == wanted
    )
    return next(
        (allocation for allocation in allocations if node.can_fit(shape, allocation, view)), offered
    )
