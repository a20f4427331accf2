"""The ledger as numpy columns, one row a node. Only rows that changed are recomputed."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.core.amounts import Amounts, amounts_of
from headrace.core.ledger import Ledger
from headrace.core.nodes import NodeState, View
from headrace.core.placement.admission import NodeFacts
from headrace.core.placement.checks import Ints
from headrace.core.queues.tree import QueueTree
from headrace_schemas.decisions import Constraint
from headrace_schemas.events import Policy

# At 5,000 nodes, 40 KB each.
MAX_CACHED_COLUMNS = 2048

# Up to this many, numpy's cost for each call outweighs its speed.
FEW_ROWS = 256

Compute = Callable[[list[int]], ArrayLike]
Few = Callable[[int], int]


class Columns:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._ledger, self.hosts, self.policy = ledger, ledger.rows, policy
        self.tree: QueueTree | None = None
        self.misfit_codes: dict[tuple[Constraint, str], int] = {}
        """Stand for reasons in a column. Their values mean nothing."""
        self._cached: dict[Hashable, tuple[int, NDArray[Any]]] = {}
        self._facts: tuple[int, NodeFacts, int] | None = None

    @property
    def facts(self) -> NodeFacts:
        return self._described()[1]

    @property
    def has_only_plain_cards(self) -> bool:
        return not (self._ledger.prices.has_dialects or self.facts.has_gpu_problems)

    def column(self, name: Hashable, compute: Compute, few: Few | None = None) -> NDArray[Any]:
        """The column of this name, brought up to date by `compute(changed rows)`.

        A row's value must depend on the name and on that node alone. Callers never write to it.
        `few`, if given, does the work of `compute` when that is little.
        """
        journal = self._ledger.journal
        # Taking it out and putting it back keeps the least recently used one first.
        mark, values = self._cached.pop(name, (0, None))
        if values is None or (rows := journal.since(mark)) is None:
            values = np.asarray(compute(list(range(len(self._ledger.rows)))))
        elif few and len(rows) <= FEW_ROWS:
            for row in rows:
                values[row] = few(row)
        elif rows:
            values[rows] = compute(rows)
        self._cached[name] = journal.mark, values
        if len(self._cached) > MAX_CACHED_COLUMNS:
            del self._cached[next(iter(self._cached))]
        return values

    def per_node(self, name: Hashable, measure: Callable[[NodeState], Any]) -> NDArray[Any]:
        hosts = self.hosts
        return self.column(name, lambda rows: [measure(hosts[row]) for row in rows])

    def free(self, resource: str, view: View) -> Ints:
        return self.per_node(("free", resource, view), lambda host: host.free(resource, view))

    def free_gpu_milli(self, view: View) -> Ints:
        return self.per_node(("free gpus", view), lambda host: host.free_gpu_milli(view))

    def free_in_all(self, view: View) -> Amounts:
        """Summed over the nodes, each counting for no more than would keep the sum in range."""
        each = (self.free_gpu_milli(view), self.free("cpu", view), self.free("memory", view))
        most = np.iinfo(np.int64).max // len(self._ledger.rows)
        return amounts_of(int(np.minimum(column, most).sum()) for column in each)

    def has_cards(self) -> NDArray[np.bool_]:
        return self.per_node("has cards", lambda host: bool(host.cards or host.worth_milli))

    def is_partitioned(self) -> NDArray[np.bool_]:
        return self.per_node("is partitioned", lambda host: host.partitioning is not None)

    def free_per_card(self, view: View) -> Ints:
        """Rows are padded with zeros to the widest node."""
        width = self._described()[2]

        def padded(host: NodeState) -> Sequence[int]:
            return host.free_per_card(view) + [0] * (width - len(host.cards))

        return self.per_node(("free cards", width, view), padded)

    def _described(self) -> tuple[int, NodeFacts, int]:
        ledger = self._ledger
        if self._facts is None or self._facts[0] != ledger.node_revision:
            facts = NodeFacts([host.node for host in ledger.rows])
            width = max(1, *(host.card_count for host in ledger.rows))
            self._facts = ledger.node_revision, facts, width
        return self._facts
