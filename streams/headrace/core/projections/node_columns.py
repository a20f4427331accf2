"""Nodes as numpy columns, one row each. Only rows that changed are recomputed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence, Set
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.resources import Resources, Shape, resources_of
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.node_facts import Admission, NodeFacts
from headrace.core.projections.node_masks import Ints, Mask
from headrace_schemas.decisions import Constraint
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Kind

Compute = Callable[[list[int]], ArrayLike]
Measure = Callable[[NodeState], Any]
_Entry = TypeVar("_Entry")

# At 5,000 nodes, a column takes 40 KB.
MAX_CACHED = 2048
MAX_CACHED_SHAPES = 1024
# A pod may be tied to nodes of its own. Their list is small, so that of every such pod is kept.
MAX_LISTED_NODES = 16
MAX_CACHED_LISTS = 65_536
# So many changed nodes are measured sooner than an index is asked where to look.
_FEW_CHANGES = 4


def keep(cache: dict[Any, Any], name: Hashable, entry: object, limit: int = MAX_CACHED) -> None:
    """Taking an entry out, to keep it again, leaves the least recently used one first to go."""
    cache[name] = entry
    if len(cache) > limit:
        del cache[next(iter(cache))]


class Columns:
    def __init__(self, allocations: Allocations, policy: Policy) -> None:
        self.allocations, self.nodes, self.policy = allocations, allocations.rows, policy
        self.changed_nodes, self._described = allocations.changed_nodes, allocations.described_nodes
        self.tree: QueueTree | None = None
        self.misfit_codes: dict[tuple[Constraint, str], int] = {}
        self.misfits: list[tuple[Constraint, str]] = []
        """In a column a reason has a code, which is its position here and means nothing else."""
        self.cached: dict[Hashable, Any] = {}
        self.rows_by_object: defaultdict[tuple[Kind, str], set[int]] = defaultdict(set)
        """Where some column's value depends on that object, such as a namespace or a claim."""
        self._facts, self._facts_mark = NodeFacts(0), -1
        self._admissions: dict[bytes, Admission] = {}
        self._few_admitting: dict[bytes, list[int] | None] = {}

    @property
    def facts(self) -> NodeFacts:
        described = self._described
        if self._facts_mark != described.mark:
            if (rows := described.since(self._facts_mark)) is None:
                self._facts, rows = NodeFacts(len(self.nodes)), list(range(len(self.nodes)))
            self._facts.update({row: self.nodes[row].object for row in rows})
            self._facts_mark = described.mark
            # Each is a few operations on columns, which take as long for one row as for all.
            self._admissions.clear()
            self._few_admitting.clear()
        return self._facts

    def admission(self, shape: Shape) -> Admission:
        facts = self.facts
        if (found := self._admissions.get(shape.node_rules_key)) is None:
            found = Admission(facts, shape.node_rules)
            keep(self._admissions, shape.node_rules_key, found, MAX_CACHED_SHAPES)
        return found

    def few_admitting(self, shape: Shape) -> list[int] | None:
        """The rows that admit it, if looking at each is quicker than looking at all nodes."""
        key, is_current = shape.node_rules_key, self._facts_mark == self._described.mark
        if not (is_current and key in self._few_admitting):
            (rows,) = self.admission(shape).passes.nonzero()
            few = rows.tolist() if len(rows) <= MAX_LISTED_NODES else None
            keep(self._few_admitting, key, few, MAX_CACHED_LISTS)
        return self._few_admitting[key]

    def admitting_any(self, shapes: Set[Shape]) -> Mask:
        return np.asarray(np.logical_or.reduce([self.admission(each).passes for each in shapes]))

    def note_object(self, item: AnyObject) -> None:
        """It has come, changed or gone."""
        for row in self.rows_by_object.pop((item.collection, item.key), ()):
            self.changed_nodes.note(row)
        if item.kind == "CSIStorageCapacity":
            self.cached.pop(("capacity", item.storage_class), None)
        elif item.kind == "Volume":
            self.cached.pop(("volumes", item.storage_class), None)
        elif item.kind == "Reservation":
            self.cached.pop("reserved nodes", None)
        elif item.kind == "DisruptionBudget":
            self.cached.pop("budgets", None)
        elif item.kind == "CSINode" or item.kind == "VolumeAttachment":
            name = item.name if item.kind == "CSINode" else item.node
            if node := self.allocations.nodes.get(name):
                self.changed_nodes.note(node.row)

    @property
    def has_only_plain_cards(self) -> bool:
        has_others = self.allocations.charges.has_dialects or self.allocations.inventory.pools
        return not (has_others or self.facts.has_gpu_problems)

    def remembered(self, name: Hashable, make: Callable[[], _Entry]) -> _Entry:
        """An index that is made when it is first needed, and again if it has long been unused."""
        found: _Entry | None = self.cached.pop(name, None)
        keep(self.cached, name, found := make() if found is None else found)
        return found

    def column(self, name: Hashable, compute: Compute) -> NDArray[Any]:
        """The column of this name, brought up to date by `compute(changed rows)`.

        A row's value must depend on the name and on that node alone. Callers never write to it.
        """
        values: NDArray[Any] | None
        mark, values = self.cached.pop(name, (0, None))
        if values is None or (rows := self.changed_nodes.since(mark)) is None:
            values = np.asarray(compute(list(range(len(self.nodes)))))
        elif rows:
            values[rows] = compute(rows)
        keep(self.cached, name, (self.changed_nodes.mark, values))
        return values

    def per_node(self, name: Hashable, measure: Measure) -> NDArray[Any]:
        nodes = self.nodes
        return self.column(name, lambda rows: [measure(nodes[row]) for row in rows])

    def sparse(
        self, name: Hashable, measure: Measure, find: Callable[[], tuple[Collection[int], Any]]
    ) -> NDArray[Any]:
        """As `per_node`, for a measure that tells few nodes apart.

        `find` gives the rows that have to be measured, and the value of all others.
        """
        values: NDArray[Any] | None
        mark, values, found = self.cached.pop(name, (0, None, 0))
        rows: Collection[int] | None = self.changed_nodes.since(mark, max(found, _FEW_CHANGES))
        if values is None or rows is None:
            rows, usual = find()
            values, found = np.full((len(self.nodes), *np.shape(usual)), usual), len(rows)
        for row in rows:
            values[row] = measure(self.nodes[row])
        keep(self.cached, name, (self.changed_nodes.mark, values, found))
        return values

    def free(self, resource: str, view: View) -> Ints:
        return self.per_node(("free", resource, view), lambda node: node.free(resource, view))

    def free_gpu_milli(self, view: View) -> Ints:
        return self.per_node(("free gpus", view), lambda node: node.free_gpu_milli(view))

    def free_in_all(self, view: View) -> Resources:
        """Summed over the nodes, each counting for no more than would keep the sum in range."""
        each = (self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view))
        most = np.iinfo(np.int64).max // len(self.allocations.rows)
        return resources_of(int(np.minimum(column, most).sum()) for column in each)

    def is_partitioned(self) -> NDArray[np.bool_]:
        return self.per_node("is partitioned", lambda node: node.partitioning is not None)

    def free_per_card(self, view: View) -> Ints:
        """Rows are padded with zeros to the widest node."""
        width = self.facts.most_cards

        def padded(node: NodeState) -> Sequence[int]:
            return node.free_per_card(view) + [0] * (width - len(node.cards))

        return self.per_node(("free cards", width, view), padded)
