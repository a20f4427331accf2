"""Nodes as numpy columns, one row each: what they have, and which admit a shape by their labels,
taints and condition. Only rows that changed are recomputed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.label_selectors import holds, tolerates
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.resources import Resources, Shape, resources_of
from headrace.core.projections.fair_share_tree import QueueTree
from headrace_schemas.decisions import Constraint
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Kind, Node
from headrace_schemas.rules import NodeRules, NodeSelector, NodeTerm, Requirement, Selector, Taint

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Compute = Callable[[list[int]], ArrayLike]

# At 5,000 nodes, a column takes 40 KB.
MAX_CACHED = 2048
MAX_CACHED_LABELS = 256
UNLABELLED = 0
# After every name.
_NO_NAME = "\U0010ffff"

MAX_CACHED_SHAPES = 1024
# Bounds a verdict's size where every node has a taint of its own.
MAX_NAMED_TAINTS = 8
# More than any sum of weights, so that no preference outweighs a PreferNoSchedule taint.
SOFT_TAINT_PENALTY = 1 << 40

# The node controller turns these conditions into taints a little later, and pods may tolerate them.
_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_NOT_READY = Taint(key="node.kubernetes.io/not-ready", effect="NoSchedule")
_UNREACHABLE = Taint(key="node.kubernetes.io/unreachable", effect="NoSchedule")


@dataclass(frozen=True, slots=True)
class Check:
    constraint: Constraint
    subject: str
    """With the constraint `Other`, it is the whole reason, in words that follow "3 nodes"."""
    passes: Mask
    needed: int | Ints | None = None
    free: Ints | None = None
    """Negative where there is no figure."""


def passing(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for check in checks:
        nodes = nodes & check.passes
    return nodes


@dataclass(frozen=True, slots=True)
class Domains:
    """The nodes, grouped by their value of one label. A domain may have lost all its nodes."""

    value_of: Callable[[Node], str | None]
    ids: dict[str | None, int]
    of_row: Ints

    def update(self, rows: list[int], nodes: Iterable[Node | None]) -> None:
        values = [self.value_of(node) if node else None for node in nodes]
        self.of_row[rows] = [self.ids.setdefault(value, len(self.ids)) for value in values]

    @property
    def labelled(self) -> Mask:
        return np.not_equal(self.of_row, UNLABELLED)

    def count(self) -> int:
        """Those with a node, and the unlabelled. `ids` has more the longer it has been cached."""
        return 1 + int(np.count_nonzero(np.bincount(self.of_row[self.labelled])))

    def sums(self, per_node: Ints) -> Ints:
        """The sum over each domain, by its id. Unlabelled nodes are in none."""
        sums = np.zeros(len(self.ids), np.int64)
        np.add.at(sums, self.of_row, per_node)
        sums[UNLABELLED] = 0
        return sums

    def totals(self, per_node: Ints) -> Ints:
        """For each node, the sum over its domain."""
        return self.sums(per_node)[self.of_row]

    def only(self, domain: int) -> Mask:
        return np.equal(self.of_row, domain)

    def meeting(self, requirement: Requirement) -> Mask:
        if requirement.operator in ("Gt", "Lt"):
            verdicts = np.array([holds(requirement, value) for value in self.ids])
        else:
            # Any value that the requirement does not list is judged like any other such.
            verdicts = np.full(len(self.ids), requirement.operator in ("NotIn", "Exists"))
            for value in (None, *requirement.values):
                if value in self.ids:
                    verdicts[self.ids[value]] = holds(requirement, value)
        return verdicts[self.of_row]


class NodeLabels:
    def __init__(self, nodes: Sequence[Node | None]) -> None:
        self._nodes, self.present = nodes, np.zeros(len(nodes), np.bool_)
        self._groupings: dict[Hashable, Domains] = {}
        """The least recently used first."""

    def update(self, rows: list[int], nodes: list[Node | None]) -> None:
        self.present[rows] = [node is not None for node in nodes]
        for name, domains in list(self._groupings.items()):
            domains.update(rows, nodes)
            # Or the values of nodes that have gone would pile up.
            if len(domains.ids) > 2 * len(self._nodes):
                del self._groupings[name]

    def domains(self, key: str) -> Domains:
        return self._grouped(key, lambda node: node.labels.get(key))

    def nested(self, keys: tuple[str, ...], depth: int) -> Domains:
        """By the first `depth` keys together, since racks in two zones may share a name.

        A node that lacks any of the keys is outside the topology.
        """

        def path(node: Node) -> str | None:
            is_inside = all(key in node.labels for key in keys)
            return "/".join(node.labels[key] for key in keys[:depth]) if is_inside else None

        return self._grouped((keys, depth), path)

    def named(self, name: str) -> Mask:
        names = self._names
        return names.only(names.ids.get(name, -1))

    def matching(self, selector: Selector) -> Mask:
        mask = self.present
        for requirement in selector:
            mask = mask & self.domains(requirement.key).meeting(requirement)
        return mask

    def matching_term(self, term: NodeTerm) -> Mask:
        mask = self.matching(term.labels)
        for requirement in term.fields:
            mask = mask & self._names.meeting(requirement)
        return mask

    def matching_any(self, selector: NodeSelector | None) -> Mask:
        if selector is None:
            return self.present
        mask = np.zeros_like(self.present)
        for term in selector:
            mask |= self.matching_term(term)
        return mask

    @property
    def _names(self) -> Domains:
        return self._grouped(None, lambda node: node.name)

    def _grouped(self, name: Hashable, value_of: Callable[[Node], str | None]) -> Domains:
        if (domains := self._groupings.pop(name, None)) is None:
            domains = Domains(value_of, {None: UNLABELLED}, np.zeros(len(self._nodes), np.int64))
            domains.update(list(range(len(self._nodes))), self._nodes)
        keep(self._groupings, name, domains, MAX_CACHED_LABELS)
        return domains


@dataclass(frozen=True, slots=True)
class Admission:
    checks: tuple[Check, ...]
    """Only those that some node fails."""
    passes: Mask
    selected: Mask
    """The nodes that match the selector and the required affinity."""
    tolerated: Mask
    penalty: Ints | None
    """None where the pod likes every node equally."""


class NodeFacts:
    """What the nodes' own objects say, in columns. Only the rows of changed nodes are read anew."""

    def __init__(self, size: int) -> None:
        self._nodes: list[Node | None] = [None] * size
        self.labels = NodeLabels(self._nodes)
        self._admissions: dict[bytes, Admission] = {}
        self._names = [_NO_NAME] * size
        self.rows_by_name = self.name_rank = np.arange(size)
        """Both are replaced when a node comes or goes. Rows without a node come last."""
        self._unreadable, self.in_other_pool, self._gpu_problem = np.zeros((3, size), np.bool_)
        self._cordoned, self._unready = np.zeros((2, size), np.bool_)
        self._cards = np.zeros(size, np.int64)
        self._tainted: dict[Taint, set[int]] = {}

    def update(self, changed: Mapping[int, Node | None]) -> None:
        rows, nodes, renamed = list(changed), list(changed.values()), False
        for row, node in changed.items():
            before, self._nodes[row] = self._nodes[row], node
            for taint in set(before.taints) if before else ():
                self._tainted[taint].remove(row)
                if not self._tainted[taint]:
                    del self._tainted[taint]
            for taint in node.taints if node else ():
                self._tainted.setdefault(taint, set()).add(row)
            if (name := node.name if node else _NO_NAME) != self._names[row]:
                self._names[row], renamed = name, True
        if renamed:
            # From the last order, which is nearly right.
            self.rows_by_name = np.array(
                sorted(self.rows_by_name.tolist(), key=self._names.__getitem__)
            )
            self.name_rank = np.argsort(self.rows_by_name, kind="stable")
        self.labels.update(rows, nodes)
        self._unreadable[rows] = [bool(node and node.problem) for node in nodes]
        self.in_other_pool[rows] = [bool(node and node.pool) for node in nodes]
        self._gpu_problem[rows] = [bool(node and node.gpu_problem) for node in nodes]
        self._cordoned[rows] = [bool(node and node.cordoned) for node in nodes]
        self._unready[rows] = [bool(node and not node.ready) for node in nodes]
        self._cards[rows] = [len(node.cards) if node else 0 for node in nodes]
        self.has_gpu_problems = bool(self._gpu_problem.any())
        self.most_cards = int(self._cards.max(initial=1))
        # Each is a few operations on the columns above, which take as long for one row as for all.
        self._admissions.clear()

    @property
    def healthy(self) -> Mask:
        return ~(self._unreadable | self._gpu_problem | self._cordoned | self._unready)

    def admission(self, shape: Shape) -> Admission:
        if (found := self._admissions.get(shape.unsized)) is None:
            found = self._admission(shape)
            keep(self._admissions, shape.unsized, found, MAX_CACHED_SHAPES)
        return found

    def admitting_any(self, shapes: Set[Shape]) -> Mask:
        return np.asarray(np.logical_or.reduce([self.admission(each).passes for each in shapes]))

    def _admission(self, shape: Shape) -> Admission:
        rules, present = shape.node_rules, self.labels.present
        taints, selectors = list(self._taint_checks(rules)), list(self._selector_checks(rules))
        checks = [*self._health_checks(rules), *taints, *selectors]
        return Admission(
            checks=tuple(check for check in checks if (present & ~check.passes).any()),
            passes=passing(present, checks),
            selected=passing(present, selectors),
            tolerated=passing(present, taints),
            penalty=self._penalty(rules),
        )

    def _health_checks(self, rules: NodeRules) -> Iterator[Check]:
        yield Check("Unreadable", "", ~self._unreadable)
        yield Check("NodePool", "", ~self.in_other_pool)
        if not tolerates(rules.tolerations, _CORDON):
            yield Check("Cordoned", "", ~self._cordoned)
        if not tolerates(rules.tolerations, _NOT_READY):
            # A node that has gone silent gets this taint instead of the not-ready one.
            excused = tolerates(rules.tolerations, _UNREACHABLE) and self._tainted.get(_UNREACHABLE)
            yield Check("NotReady", "", ~(self._unready & self._all_but(excused or ())))

    def _taint_checks(self, rules: NodeRules) -> Iterator[Check]:
        barring = [
            item for item in self._untolerated(rules) if item[0].effect != "PreferNoSchedule"
        ]
        for taint, rows in barring[:MAX_NAMED_TAINTS]:
            yield Check("Taint", _spelling(taint), self._all_but(rows))
        if others := [row for _, rows in barring[MAX_NAMED_TAINTS:] for row in rows]:
            yield Check("Taint", "", self._all_but(others))

    def _selector_checks(self, rules: NodeRules) -> Iterator[Check]:
        for requirement in rules.selector:
            subject = f"{requirement.key}={'|'.join(requirement.values)}"
            yield Check("NodeSelector", subject, self.labels.matching((requirement,)))
        if rules.affinity is not None:
            yield Check("NodeAffinity", "", self.labels.matching_any(rules.affinity))

    def _penalty(self, rules: NodeRules) -> Ints | None:
        penalty = np.zeros_like(self.name_rank)
        for taint, rows in self._untolerated(rules):
            if taint.effect == "PreferNoSchedule":
                penalty[rows] += SOFT_TAINT_PENALTY
        for preference in rules.preferences:
            penalty[self.labels.matching_term(preference.term)] -= preference.weight
        return penalty if penalty.any() else None

    def _untolerated(self, rules: NodeRules) -> list[tuple[Taint, list[int]]]:
        taints = (taint for taint in self._tainted if not tolerates(rules.tolerations, taint))
        return [(taint, list(self._tainted[taint])) for taint in sorted(taints, key=_spelling)]

    def _all_but(self, rows: Iterable[int]) -> Mask:
        mask = np.ones_like(self._unready)
        mask[list(rows)] = False
        return mask


def keep(cache: dict[Any, Any], name: Hashable, entry: object, limit: int = MAX_CACHED) -> None:
    """Taking an entry out, to keep it again, leaves the least recently used one first to go."""
    cache[name] = entry
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _spelling(taint: Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"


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
