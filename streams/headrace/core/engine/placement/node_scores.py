"""What each node would cost a shape under the placement policy. The lowest cost wins.

It is worked out in columns for all nodes at once, or for a few nodes one by one, which is far
quicker. The two must agree, apart from host ports, which are left to the columns.
"""

from bisect import bisect_left

import numpy as np

from headrace.core.engine.placement import resource_fit
from headrace.core.engine.placement.resource_fit import (
    CARD_SHIFT,
    CPU_BITS,
    rank_of,
    resource_checks,
    spreads,
)
from headrace.core.ledger.devices.allocation import Misfit
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import POD_SLOTS, Shape
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.node_filters import Ints, passing
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import Policy

UNFIT = int(np.iinfo(np.int64).max)
MOST_CPU = (1 << CPU_BITS) - 1

# Up to this many, numpy's cost for each call outweighs its speed.
FEW_ROWS = 256


def column_of_costs(columns: Columns, shape: Shape, view: View, rows: Ints) -> Ints:
    admitted = columns.facts.admission(shape).passes[rows]
    fits = passing(admitted, resource_checks(columns, shape, view, rows))
    return np.where(fits, _cost(columns, shape, view, rows), UNFIT)


def _cost(columns: Columns, shape: Shape, view: View, rows: Ints) -> Ints:
    spread = resource_fit.spreads(shape, columns.policy)
    cpu: Ints = np.minimum(columns.free("cpu", view)[rows], MOST_CPU)
    room: Ints = (columns.free_gpu_milli(view)[rows] << CPU_BITS) + cpu
    if not shape.wants_gpus:
        # Under either policy, work without GPUs keeps off the nodes that have them.
        on_gpu_node = columns.has_cards()[rows].astype(np.int64) << CARD_SHIFT
        return on_gpu_node + (-cpu if spread else room)
    room = -room if spread else room
    if resource_fit.needs_offers(columns, shape):
        table = resource_fit.offers(columns, shape, view)[rows]
        return table[:, resource_fit.RANK] + np.where(table[:, resource_fit.RANK_IS_ALL], 0, room)
    if spread or not shape.is_fraction:
        return room
    # A share fills the tightest card anywhere before it opens a fresh one.
    cards = columns.free_per_card(view)[rows]
    tightest: Ints = np.where(cards >= shape.card_milli, cards, WHOLE_CARD_MILLI).min(axis=1)
    return (tightest << CARD_SHIFT) + room


class QuickCost:
    __slots__ = ("_policy", "_shape", "_spread", "_view")

    def __init__(self, shape: Shape, policy: Policy, view: View) -> None:
        self._shape, self._policy, self._view = shape, policy, view
        self._spread = spreads(shape, policy)

    def of(self, node: NodeState) -> int:
        shape, left = self._shape, node.available_in.get(self._view) or node.available(self._view)
        counted, cards = shape.is_simple and node.is_only_counted, left.ascending
        if counted and (
            left.cards_milli < shape.bulk[0]
            or len(cards) < shape.card_count
            or cards[-shape.card_count] < shape.card_milli
        ):
            return UNFIT
        free = left.resources
        for name, amount in shape.requests:
            if free.get(name, 0) < amount and not (node.partitioning and shape.has_slice(name)):
                return UNFIT
        # `is_short_of_slots`, written out, since this runs for every node that changes.
        guarded = node.unreserved or (cards and free[POD_SLOTS] <= len(cards))
        if guarded and isinstance(allocate_devices(node, shape, self._policy, self._view), Misfit):
            return UNFIT
        cpu = free.get("cpu", 0)
        cpu = 0 if cpu < 0 else cpu if cpu < MOST_CPU else MOST_CPU
        room = (left.gpu_milli << CPU_BITS) + cpu
        if not shape.wants_gpus:
            on_gpu_node = 1 << CARD_SHIFT if cards or node.capacity.gpu else 0
            return on_gpu_node + (-cpu if self._spread else room)
        room = -room if self._spread else room
        if not counted:
            return self._by_allocation(node, room)
        if self._spread or not shape.is_fraction:
            return room
        return (cards[bisect_left(cards, shape.card_milli)] << CARD_SHIFT) + room

    def _by_allocation(self, node: NodeState, room: int) -> int:
        allocation = allocate_devices(node, self._shape, self._policy, self._view)
        if isinstance(allocation, Misfit):
            return UNFIT
        rank, is_all = rank_of(node, self._shape, allocation, self._view, self._spread)
        return rank if is_all else rank + room


class Costs:
    """A cache. Lowest is best, and `UNFIT` stands where the shape is barred or has no room."""

    def __init__(self, columns: Columns, shape: Shape, view: View) -> None:
        self._columns, self._shape, self._view = columns, shape, view
        self._quick = None if shape.needs.host_ports else QuickCost(shape, columns.policy, view)
        self._mark = -1
        self._by_name = np.zeros(0, np.int64)
        """In the order of the nodes' names, so that the first of the least is the best."""
        self._name_rank = self._by_name
        self._roomy_row: int | None = None
        """The last that was found to have room."""

    @classmethod
    def of(cls, columns: Columns, shape: Shape, view: View) -> "Costs":
        key = shape, view
        found: Costs = columns.cached.pop(key, None) or cls(columns, shape, view)
        columns.keep(key, found)
        return found

    def by_row(self) -> Ints:
        self._catch_up()
        return self._by_name.take(self._name_rank)

    def cheapest_row(self) -> int | None:
        self._catch_up()
        rank = self._by_name.argmin()
        return None if self._by_name.item(rank) == UNFIT else self._rows_by_name[rank]

    def can_fit(self) -> bool:
        row, columns = self._roomy_row, self._columns
        # A node that still has room settles it, however many others have changed.
        if (
            row is None
            or self._quick is None
            or self._name_rank is not columns.facts.name_rank
            or self._quick.of(columns.nodes[row]) == UNFIT
        ):
            self._roomy_row = self.cheapest_row()
        return self._roomy_row is not None

    def _catch_up(self) -> None:
        columns = self._columns
        if self._mark == columns.changed_nodes.mark:
            return
        facts, rows = columns.facts, columns.changed_nodes.since(self._mark)
        self._mark = columns.changed_nodes.mark
        if rows is None or self._name_rank is not facts.name_rank:
            self._follow_descriptions(keep=rows is not None)
        if rows is None or self._quick is None or len(rows) > FEW_ROWS:
            changed = np.arange(len(columns.nodes)) if rows is None else np.array(rows, np.intp)
            found = column_of_costs(columns, self._shape, self._view, changed)
            self._by_name[self._name_rank[changed]] = found
            return
        quick, nodes, admits = self._quick, columns.nodes, self._admits
        cells, ranks = self._cells, self._ranks
        for row in rows:
            cells[ranks[row]] = quick.of(nodes[row]) if admits[row] else UNFIT

    def _follow_descriptions(self, keep: bool) -> None:
        facts = self._columns.facts
        self._by_name = (
            self._by_name.take(self._name_rank).take(facts.rows_by_name)
            if keep
            else np.empty_like(facts.name_rank)
        )
        self._name_rank, self._roomy_row = facts.name_rank, None
        # Python reads and writes single cells of these views twice as fast as those of arrays.
        self._cells, self._admits = self._by_name.data, facts.admission(self._shape).passes.data
        self._ranks, self._rows_by_name = facts.name_rank.data, facts.rows_by_name.data


def costs(columns: Columns, shape: Shape, view: View) -> Ints:
    return Costs.of(columns, shape, view).by_row()
