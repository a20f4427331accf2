"""The ledger as numpy columns, one row a node. Only rows that changed are recomputed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.resources import Resources, resources_of
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.node_filters import Ints, NodeFacts, keep
from headrace_schemas.decisions import Constraint
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Kind

Compute = Callable[[list[int]], ArrayLike]


class Columns:
    def __init__(self, allocations: Allocations, policy: Policy) -> None:
        self.allocations, self.nodes, self.policy = allocations, allocations.rows, policy
        self.changed_nodes = allocations.changed_nodes
        self.tree: QueueTree | None = None
        self.misfit_codes: dict[tuple[Constraint, str], int] = {}
        """Stand for reasons in a column. Their values mean nothing."""
        self.cached: dict[Hashable, Any] = {}
        self.rows_by_object: defaultdict[tuple[Kind, str], set[int]] = defaultdict(set)
        """Where some column's value depends on that object, such as a namespace or a claim."""
        self._facts, self._facts_mark = NodeFacts(0), -1

    @property
    def facts(self) -> NodeFacts:
        described = self.allocations.described_nodes
        if self._facts_mark != described.mark:
            if (rows := described.since(self._facts_mark)) is None:
                self._facts, rows = NodeFacts(len(self.nodes)), list(range(len(self.nodes)))
            self._facts.update({row: self.nodes[row].object for row in rows})
            self._facts_mark = described.mark
        return self._facts

    def note_object(self, item: AnyObject) -> None:
        """It has come, changed or gone."""
        for row in self.rows_by_object.pop((item.collection, item.key), ()):
            self.changed_nodes.note(row)
        if item.kind == "CSIStorageCapacity":
            self.cached.pop(("capacity", item.storage_class), None)
        elif item.kind == "CSINode" or item.kind == "VolumeAttachment":
            name = item.name if item.kind == "CSINode" else item.node
            if node := self.allocations.nodes.get(name):
                self.changed_nodes.note(node.row)

    @property
    def has_only_plain_cards(self) -> bool:
        has_others = self.allocations.charges.has_dialects or self.allocations.inventory.pools
        return not (has_others or self.facts.has_gpu_problems)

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

    def per_node(self, name: Hashable, measure: Callable[[NodeState], Any]) -> NDArray[Any]:
        nodes = self.nodes
        return self.column(name, lambda rows: [measure(nodes[row]) for row in rows])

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
