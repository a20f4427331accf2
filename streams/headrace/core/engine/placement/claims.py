"""What a pod's ResourceClaims add to the search for its node, apart from whether they fit there."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.dra.claims import Standing
from headrace.core.ledger.nodes import EMPTY, LATER, NOW, NodeState, View
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_columns import Columns, Measure
from headrace.core.projections.node_masks import Ints
from headrace_schemas.dra import Allocation

# A rank's fields, compared in turn. A pod has at most 2**10 requests, each of 8 alternatives.
_REPLACES = 1 << 40
_ALTERNATIVE = 1 << 20


def devices_key(columns: Columns, shape: Shape) -> Hashable:
    """Equal for shapes to which every node would give the same devices.

    A claim's name matters only once it has devices, and then so does all of its standing.
    """
    if shape.unnamed_gpu_needs is None:
        return shape.gpu_needs
    if not (allocated := _allocated(columns, shape)):
        return shape.unnamed_gpu_needs
    return shape.gpu_needs, *((key, *map(_hashable, each)) for key, each in allocated.items())


def devices_column(
    columns: Columns, name: Hashable, shape: Shape, measure: Measure
) -> NDArray[Any]:
    """Of a measure that depends on nothing of the shape but the devices that it would get."""
    name = name, devices_key(columns, shape)
    standings = list(_allocated(columns, shape).values()) if shape.unnamed_gpu_needs else []
    may_move = any(each.is_replaceable and not each.assumed for each in standings)
    if not standings or may_move or shape.card_count or shape.slices:
        return columns.per_node(name, measure)

    def within_reach() -> tuple[list[int], Any]:
        """The nodes that do not reach the devices of its claim are all unfit for that reason."""
        facts, allocation = columns.facts, standings[0].assumed or standings[0].written
        assert allocation is not None
        rows = facts.labels.matching_any(allocation.node_selector) | facts.gpu_problem
        other = columns.nodes[(facts.labels.present & ~rows).argmax()]
        return np.flatnonzero(rows).tolist(), measure(other)

    return columns.sparse(name, measure, within_reach)


def _allocated(columns: Columns, shape: Shape) -> dict[str, Standing]:
    claims = columns.allocations.claims
    named = ((n.key, claims.standing(n.key, is_cached=True)) for n in shape.claims if n.key)
    return {key: each for key, each in named if each.written or each.assumed}


def _hashable(field: object) -> object:
    return field.encode() if isinstance(field, Allocation) else field


def selector_error(columns: Columns, shape: Shape) -> str | None:
    """As under kube-scheduler, an error on any node that the pod may use keeps it off them all."""
    dra = columns.allocations.dra
    if not columns.allocations.inventory.errors:
        return None
    name = "selector errors", devices_key(columns, shape)
    fails = columns.per_node(name, lambda node: dra.selector_error(node, shape) is not None)
    rows = np.flatnonzero(fails & columns.admission(shape).passes)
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

    return devices_column(columns, ("claim ranks", view), shape, rank_on)


def charge_with_claims(columns: Columns, node: NodeState, shape: Shape) -> int | None:
    """The most that it would cost there, for the devices that it would get, if it gets any."""
    for views in ((NOW, LATER), (EMPTY,)):
        found = (allocate_devices(node, shape, columns.policy, view) for view in views)
        if fitting := [each for each in found if isinstance(each, DeviceAllocation)]:
            return max(each.charge for each in fitting)
    return None
