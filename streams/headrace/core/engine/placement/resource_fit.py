"""Which nodes have the GPUs, other resources and host ports that a shape needs."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import numpy as np

from headrace.core.ledger.devices.allocation import DeviceAllocation, Misfit, charge_on
from headrace.core.ledger.devices.partitioning import slices_misfit
from headrace.core.ledger.devices.selection import (
    allocate_devices,
    capacity_of,
    most_pods,
    node_score,
    summed,
)
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.node_filters import Check, Ints
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import MAX_CARDS_PER_NODE, REPLICA_DIALECTS, WHOLE_CARD_MILLI
from headrace_schemas.events import Policy
from headrace_schemas.rules import HostPort

# A cost's fields, compared in turn: the kind of node, the card, free GPUs and free CPU.
CPU_BITS = 30
CARD_SHIFT = CPU_BITS + 20
_TIER_SHIFT = 61
_TKE_CORES_SHIFT = 40

NOT_OFFERED = np.iinfo(np.int64).max

# The columns of a table of device allocations.
MISFIT, NEEDED, FREE, RANK, RANK_IS_ALL = range(5)
_FITS = _NO_FIGURE = -1
_MOST = 1 << 60
_CONSTRAINTS: tuple[Constraint, ...] = get_args(Constraint)

Rows = Ints | slice
ALL_ROWS = slice(None)
# Small enough that a sum over all nodes cannot overflow.
_MANY = 1 << 31


def needs_offers(columns: Columns, shape: Shape) -> bool:
    """If not, counting thousandths of every card gives the same result, far more quickly."""
    return shape.wants_gpus and not (shape.is_simple and columns.has_only_plain_cards)


def spreads(shape: Shape, policy: Policy) -> bool:
    return (shape.card_rules.node_order or policy.placement) == "spread"


def offers(columns: Columns, shape: Shape, view: View) -> Ints:
    def row(node: NodeState) -> tuple[int, ...]:
        found = allocate_devices(node, shape, columns.policy, view)
        if isinstance(found, DeviceAllocation):
            return _FITS, 0, 0, *rank_of(node, shape, found, view, spreads(shape, columns.policy))
        code = columns.misfit_codes.setdefault(found[:2], len(columns.misfit_codes))
        return code, _figure(found.needed), _figure(found.free), 0, 0

    return columns.per_node(("offers", shape.gpu_needs, view), row)


def offer_checks(columns: Columns, table: Ints) -> Iterator[Check]:
    present = set(table[:, MISFIT].tolist())
    misfits = [(key, code) for key, code in columns.misfit_codes.items() if code in present]
    for (constraint, subject), code in sorted(
        misfits, key=lambda each: (_CONSTRAINTS.index(each[0][0]), each[0][1])
    ):
        passes = table[:, MISFIT] != code
        yield Check(constraint, subject, passes, table[:, NEEDED], table[:, FREE])


def reservation_checks(
    columns: Columns, shape: Shape, view: View, rows: Ints | slice
) -> Iterator[Check]:
    """What counting cards cannot see. Most clusters have no node that it concerns."""
    guarded = columns.per_node(
        ("guarded", view), lambda node: node.unreserved or node.is_short_of_slots(view)
    )
    if guarded[rows].any():
        for check in offer_checks(columns, offers(columns, shape, view)[rows]):
            if check.constraint in ("GpuUnreserved", "ReservationSlot"):
                yield check


def node_charges(columns: Columns, shape: Shape) -> Ints:
    """The most that it could cost on each node, or `NOT_OFFERED`."""

    def compute(rows: list[int]) -> list[int]:
        rates_in_use = [columns.nodes[row].rates for row in rows]
        charges = {rates: charge_on(rates, shape) for rates in set(rates_in_use)}
        return [
            NOT_OFFERED if (p := charges[each]) is None else min(p, _MOST) for each in rates_in_use
        ]

    return columns.column(("quotes", shape.gpu_needs), compute)


def _figure(value: int | None) -> int:
    return _NO_FIGURE if value is None else min(value, _MOST)


def rank_of(
    node: NodeState, shape: Shape, allocation: DeviceAllocation, view: View, spread: bool
) -> tuple[int, bool]:
    """Its part of the node's cost, and whether the node's free GPUs and CPU add nothing to that.

    A pod that would do with any GPU goes to plain cards first, and to mere parts of one last.
    """
    direction = -1 if spread else 1
    if node.dialect == "tke":
        free = summed([capacity_of(c) for c in node.cards]).plus(summed(node.card_loads(view)), -1)
        return (free.cores << _TKE_CORES_SHIFT) + min(
            free.memory_mib, (1 << _TKE_CORES_SHIFT) - 1
        ), True
    if node.dialect == "hami":
        score = min(node_score(node.cards, node.card_loads(view)), 1 << CARD_SHIFT)
        return (1 << _TIER_SHIFT) - direction * score, True
    if node.dialect in REPLICA_DIALECTS:
        return 2 << _TIER_SHIFT, False
    if shape.slices:
        must_wait = node.partitioning and isinstance(
            slices_misfit(node, shape.slices, View.NOW), Misfit
        )
        spare = node.capacity.gpu - sum(pod.allocation.charge for pod in node.pods_in(view))
        spare = max(0, min(spare, (1 << CARD_SHIFT - CPU_BITS) - 1))
        return (bool(must_wait) << _TIER_SHIFT) + (direction * spare << CPU_BITS), False
    if shape.is_fraction and direction > 0:
        free_milli = node.free_per_card(view)
        return max(0, min(free_milli[index] for index in allocation.cards)) << CARD_SHIFT, False
    return 0, False


def resource_checks(
    columns: Columns, shape: Shape, view: View, rows: Rows = ALL_ROWS
) -> Iterator[Check]:
    if needs_offers(columns, shape):
        yield from offer_checks(columns, offers(columns, shape, view)[rows])
    elif shape.card_count:
        usable = _usable_gpu_milli(columns, shape, view, rows)
        # No node has more, and a larger number might not fit the column's integers.
        needed = min(shape.gpu_milli, (MAX_CARDS_PER_NODE + 1) * WHOLE_CARD_MILLI)
        yield Check("Gpus", "", usable >= needed, shape.gpu_milli, usable)
    if not needs_offers(columns, shape):
        yield from reservation_checks(columns, shape, view, rows)
    for resource, amount in shape.requests:
        free = columns.free(resource, view)[rows]
        passes = free >= amount
        # On a node that is partitioned on demand, its allocatable says nothing of slices.
        if shape.has_slice(resource):
            passes |= columns.is_partitioned()[rows]
        yield Check("Resource", resource, passes, amount, free)
    for port in shape.needs.host_ports or ():
        yield _port_check(columns, port, view, rows)


def slots(columns: Columns, shape: Shape, view: View) -> Ints:
    """At most how many pods of this shape each node could take."""
    most = columns.facts.admission(shape).passes * np.int64(_MANY)
    for resource, amount in shape.requests:
        each = columns.free(resource, view) // amount
        if shape.has_slice(resource):
            each = np.where(columns.is_partitioned(), _MANY, each)
        most = np.minimum(most, each)
    if needs_offers(columns, shape):
        measure = partial(most_pods, shape=shape, policy=columns.policy, view=view)
        most = np.minimum(most, columns.per_node(("most pods", shape.gpu_needs, view), measure))
    elif shape.card_count:
        shares = (np.maximum(columns.free_per_card(view), 0) // shape.card_milli).sum(axis=1)
        most = np.minimum(most, shares // shape.card_count)
    return np.asarray(most)


def _usable_gpu_milli(columns: Columns, shape: Shape, view: View, rows: Rows) -> Ints:
    """How much of its request each node could give, on the cards that suit it best."""
    cards = columns.free_per_card(view)[rows]
    if shape.card_milli == WHOLE_CARD_MILLI:
        usable = (cards == WHOLE_CARD_MILLI).sum(axis=1) * WHOLE_CARD_MILLI
    else:
        roomiest = np.sort(cards, axis=1, kind="stable")[:, -shape.card_count :]
        usable = np.minimum(roomiest, shape.card_milli).sum(axis=1)
    in_all = columns.per_node(("cards in all", view), lambda node: node.available(view).cards_milli)
    capped: Ints = np.minimum(usable, in_all[rows])
    return capped


def _port_check(columns: Columns, port: HostPort, view: View, rows: Rows) -> Check:
    taken = columns.per_node((port, view), lambda node: node.port_taken(port, view))
    return Check("HostPort", f"{port.port}/{port.protocol}", ~taken[rows])
