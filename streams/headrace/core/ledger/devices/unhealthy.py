"""Whether it is a node's unhealthy devices that keep a pod out. This only words the reason."""

from collections import Counter
from dataclasses import replace

from headrace.core.ledger.device_model import Misfit
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import EMPTY, NodeState, View
from headrace.core.ledger.resources import Shape
from headrace_schemas.devices import MAX_CARDS_PER_NODE, UnhealthyDevices
from headrace_schemas.events import Policy
from headrace_schemas.objects import Node

_NONE = UnhealthyDevices()


def has_faults(node: NodeState) -> bool:
    if node.object and node.object.unhealthy:
        return True
    return node.shares_by_container and any(card.fault for card in node.cards)


def fault_misfit(node: NodeState, shape: Shape, policy: Policy, view: View) -> Misfit | None:
    """Set if the pod would fit but for them: now, or where else it never could."""
    assert node.object is not None
    unhealthy = node.object.unhealthy or _NONE
    if node.partitioning:
        return Misfit("GpuFault") if _lacks_slices(node, shape, policy, view, unhealthy) else None
    healed = replace(node, available_in={})
    healed.describe(_healed(node.object, unhealthy))
    for each in (view, EMPTY):
        if _fits(node, shape, policy, each, unhealthy):
            return None
        if _fits(healed, shape, policy, each, unhealthy):
            found = allocate_devices(healed, shape, policy, each)
            given = () if isinstance(found, Misfit) or not node.shares_by_container else found.cards
            return Misfit.of_faults(node.cards[index] for index in given)
    return None


def _healed(node: Node, unhealthy: UnhealthyDevices) -> Node:
    cards = [card.model_copy(update={"fault": None}) for card in node.cards]
    cards += [unhealthy.card] * min(unhealthy.gpus, MAX_CARDS_PER_NODE) if unhealthy.card else []
    changes = {
        "cards": tuple(cards[:MAX_CARDS_PER_NODE]),
        "dialect": node.dialect or unhealthy.dialect,
        "allocatable": dict(Counter(node.allocatable) + Counter(unhealthy.resources)),
        "gpu_slots": None if node.gpu_slots is None else node.gpu_slots + unhealthy.gpus,
    }
    if node.gpu_slots == 0 and not unhealthy.gpus:
        # The kubelet has forgotten the devices of a plugin that has long been down.
        changes["gpu_slots"] = None
    return node.model_copy(update=changes)


def _fits(
    node: NodeState, shape: Shape, policy: Policy, view: View, unhealthy: UnhealthyDevices
) -> bool:
    counted = (
        (name, amount)
        for name, amount in shape.requests
        if name in unhealthy.resources or shape.has_slice(name)
    )
    return all(amount <= node.free(name, view) for name, amount in counted) and not isinstance(
        allocate_devices(node, shape, policy, view), Misfit
    )


def _lacks_slices(
    node: NodeState, shape: Shape, policy: Policy, view: View, unhealthy: UnhealthyDevices
) -> bool:
    """A node whose kubelet lacks some of its slices is not repartitioned either."""
    assert node.partitioning is not None
    found = allocate_devices(node, shape, policy, view)
    # Every repartition restarts the plugin.
    if node.partitioning.wanted or not isinstance(found, Misfit) or shape.card_count:
        return False
    lacking = {s.resource: s.count - node.free_slices(s.resource, view) for s in shape.slices}
    return bool(unhealthy.resources) and (
        (found.constraint == "Partitioning" and not node.partitioning.backing_off)
        or (
            max(lacking.values(), default=0) > 0
            and all(count <= unhealthy.resources.get(name, 0) for name, count in lacking.items())
        )
    )
