"""What a pod's ResourceClaims add to the search for its node, apart from whether they fit there."""

import numpy as np

from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import EMPTY, LATER, NOW, NodeState, View
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_columns import Columns, Ints

# A rank's fields, compared in turn. A pod has at most 2**10 requests, each of 8 alternatives.
_REPLACES = 1 << 40
_ALTERNATIVE = 1 << 20


def selector_error(columns: Columns, shape: Shape) -> str | None:
    """As under kube-scheduler, an error on any node that the pod may use keeps it off them all."""
    dra = columns.allocations.dra
    if not columns.allocations.inventory.errors:
        return None
    name = "selector errors", shape.gpu_needs
    fails = columns.per_node(name, lambda node: dra.selector_error(node, shape) is not None)
    rows = np.flatnonzero(fails & columns.facts.admission(shape).passes)
    if not len(rows):
        return None
    return dra.selector_error(columns.nodes[rows[columns.facts.name_rank[rows].argmin()]], shape)


def claim_ranks(columns: Columns, shape: Shape, view: View) -> Ints | None:
    """Best is to keep an allocation, then an earlier alternative, then a device that is ready."""
    ranks = [
        {each.name: rank for options in need.spec.requests for rank, each in enumerate(options)}
        for need in shape.claims
    ]
    has_choice = any(any(each.values()) for each in ranks) or any(n.key for n in shape.claims)
    if not (has_choice or columns.allocations.inventory.conditional):
        return None

    def rank_on(node: NodeState) -> int:
        found, rank = allocate_devices(node, shape, columns.policy, view), 0
        for held, own in zip(getattr(found, "claims", ()), ranks, strict=False):
            devices = held.allocation.devices
            rank += _REPLACES * held.replaces + any(each.binding_conditions for each in devices)
            rank += _ALTERNATIVE * sum(own.get(name, 0) for name in {d.request for d in devices})
        return rank

    return columns.per_node(("claim ranks", shape.gpu_needs, view), rank_on)


def charge_with_claims(columns: Columns, node: NodeState, shape: Shape) -> int | None:
    """The most that it would cost there, for the devices that it would get, if it gets any."""
    for views in ((NOW, LATER), (EMPTY,)):
        found = (allocate_devices(node, shape, columns.policy, view) for view in views)
        if fitting := [each for each in found if isinstance(each, DeviceAllocation)]:
            return max(each.charge for each in fitting)
    return None
