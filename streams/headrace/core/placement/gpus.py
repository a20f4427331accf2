"""Every node's offer of GPUs to a shape, as columns."""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from headrace.core.devices.grants import Grant, Misfit
from headrace.core.devices.offers import offer
from headrace.core.devices.prices import SUBDIVIDED, quote
from headrace.core.devices.scores import capacity_of, node_score, summed
from headrace.core.devices.slices import slices_misfit
from headrace.core.nodes import NodeState, View
from headrace.core.placement.checks import Check, Ints
from headrace.core.placement.columns import Columns
from headrace.core.shapes import Shape
from headrace_schemas.decisions import Constraint
from headrace_schemas.events import Policy

# A cost's fields, compared in turn: the kind of node, the card, free GPUs and free CPU.
CPU_BITS = 30
CARD_SHIFT = CPU_BITS + 20
_TIER_SHIFT = 61
_TKE_CORES_SHIFT = 40

NO_QUOTE = np.iinfo(np.int64).max

# The columns of an offers table.
MISFIT, NEEDED, FREE, RANK, RANK_IS_ALL = range(5)
_FITS = _NO_FIGURE = -1
_MOST = 1 << 60
_CONSTRAINTS: tuple[Constraint, ...] = get_args(Constraint)


def needs_offers(columns: Columns, shape: Shape) -> bool:
    """If not, counting thousandths of every card gives the same result, far more quickly."""
    return shape.wants_gpus and not (shape.is_simple and columns.has_only_plain_cards)


def spreads(shape: Shape, policy: Policy) -> bool:
    return (shape.card_rules.node_order or policy.placement) == "spread"


def offers(columns: Columns, shape: Shape, view: View) -> Ints:
    def row(host: NodeState) -> tuple[int, ...]:
        found = offer(host, shape, columns.policy, view)
        if isinstance(found, Grant):
            return _FITS, 0, 0, *rank_of(host, shape, found, view, spreads(shape, columns.policy))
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
        ("guarded", view), lambda host: host.unreserved or host.is_short_of_slots(view)
    )
    if guarded[rows].any():
        for check in offer_checks(columns, offers(columns, shape, view)[rows]):
            if check.constraint in ("GpuUnreserved", "ReservationSlot"):
                yield check


def quotes(columns: Columns, shape: Shape) -> Ints:
    """The most that it could cost on each node, or `NO_QUOTE`."""

    def compute(rows: list[int]) -> list[int]:
        tariffs = [columns.hosts[row].tariff for row in rows]
        prices = {tariff: quote(tariff, shape) for tariff in set(tariffs)}
        return [NO_QUOTE if (p := prices[each]) is None else min(p, _MOST) for each in tariffs]

    return columns.column(("quotes", shape.gpu_needs), compute)


def _figure(value: int | None) -> int:
    return _NO_FIGURE if value is None else min(value, _MOST)


def rank_of(
    host: NodeState, shape: Shape, grant: Grant, view: View, spread: bool
) -> tuple[int, bool]:
    """Its part of the node's cost, and whether the node's free GPUs and CPU add nothing to that.

    A pod that would do with any GPU goes to plain cards first, and to mere parts of one last.
    """
    direction = -1 if spread else 1
    if host.dialect == "tke":
        free = summed([capacity_of(c) for c in host.cards]).plus(summed(host.card_loads(view)), -1)
        return (free.cores << _TKE_CORES_SHIFT) + min(
            free.memory_mib, (1 << _TKE_CORES_SHIFT) - 1
        ), True
    if host.dialect == "hami":
        score = min(node_score(host.cards, host.card_loads(view)), 1 << CARD_SHIFT)
        return (1 << _TIER_SHIFT) - direction * score, True
    if host.dialect in SUBDIVIDED:
        return 2 << _TIER_SHIFT, False
    if shape.slices:
        must_wait = host.partitioning and isinstance(
            slices_misfit(host, shape.slices, View.NOW), Misfit
        )
        spare = host.worth_milli - sum(pod.grant.price for pod in host.pods_in(view))
        spare = max(0, min(spare, (1 << CARD_SHIFT - CPU_BITS) - 1))
        return (bool(must_wait) << _TIER_SHIFT) + (direction * spare << CPU_BITS), False
    if shape.is_fraction and direction > 0:
        free_milli = host.free_per_card(view)
        return max(0, min(free_milli[index] for index in grant.cards)) << CARD_SHIFT, False
    return 0, False
