"""Which of the nodes that fit is best: each one's cost for a shape, kept from pod to pod."""

import numpy as np

from headrace.core.nodes import View
from headrace.core.placement.checks import Ints
from headrace.core.placement.column_costs import UNFIT, column_of_costs
from headrace.core.placement.columns import Columns
from headrace.core.placement.quick_costs import QuickCost
from headrace.core.shapes import Shape

# Up to this many, numpy's cost for each call outweighs its speed.
FEW_ROWS = 256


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

    def has_room(self) -> bool:
        row, columns = self._roomy_row, self._columns
        # A node that still has room settles it, however many others have changed.
        if (
            row is None
            or self._quick is None
            or self._name_rank is not columns.facts.name_rank
            or self._quick.of(columns.hosts[row]) == UNFIT
        ):
            self._roomy_row = self.cheapest_row()
        return self._roomy_row is not None

    def _catch_up(self) -> None:
        columns = self._columns
        if self._mark == columns.journal.mark:
            return
        facts, rows = columns.facts, columns.journal.since(self._mark)
        self._mark = columns.journal.mark
        if rows is None or self._name_rank is not facts.name_rank:
            self._follow_descriptions(keep=rows is not None)
        if rows is None or self._quick is None or len(rows) > FEW_ROWS:
            changed = np.arange(len(columns.hosts)) if rows is None else np.array(rows, np.intp)
            found = column_of_costs(columns, self._shape, self._view, changed)
            self._by_name[self._name_rank[changed]] = found
            return
        quick, hosts, admits = self._quick, columns.hosts, self._admits
        cells, ranks = self._cells, self._ranks
        for row in rows:
            cells[ranks[row]] = quick.of(hosts[row]) if admits[row] else UNFIT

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
