"""Which nodes admit a shape by their labels, taints and condition, for all nodes at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from headrace.core.ledger.selectors import holds, tolerates
from headrace.core.ledger.shapes import Shape
from headrace_schemas.decisions import Cause, Constraint
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeRules, NodeSelector, NodeTerm, Requirement, Selector, Taint

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]

MAX_CACHED_LABELS = 256
UNLABELLED = 0

MAX_CACHED_SHAPES = 1024
# Bounds a verdict's size where every node has a taint of its own.
MAX_NAMED_TAINTS = 8
# More than any sum of weights, so that no preference outweighs a PreferNoSchedule taint.
SOFT_TAINT_DISLIKE = 1 << 40

# The node controller turns these conditions into taints a little later, and pods may tolerate them.
_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_NOT_READY = Taint(key="node.kubernetes.io/not-ready", effect="NoSchedule")
_UNREACHABLE = Taint(key="node.kubernetes.io/unreachable", effect="NoSchedule")


@dataclass(frozen=True, slots=True)
class Check:
    constraint: Constraint
    subject: str
    passes: Mask
    needed: int | Ints | None = None
    free: Ints | None = None
    """Negative where there is no figure."""


def passing(nodes: Mask, checks: Iterable[Check]) -> Mask:
    for check in checks:
        nodes = nodes & check.passes
    return nodes


def causes(nodes: Mask, checks: Iterable[Check]) -> tuple[Cause, ...]:
    """Blame each of these nodes on the first check that it fails."""
    found: dict[tuple[Constraint, str], Cause] = {}
    for check in checks:
        failing = nodes & ~check.passes
        if count := int(np.count_nonzero(failing)):
            needed, most_free = _figures(check, failing)
            # Nodes of two kinds may lack the same thing, by checks of their own.
            if alike := found.get(key := (check.constraint, check.subject)):
                count += alike.nodes
                if (alike.most_free or 0) >= (most_free or 0):
                    needed, most_free = alike.needed, alike.most_free
            found[key] = Cause(
                constraint=check.constraint,
                subject=check.subject,
                nodes=count,
                needed=needed,
                most_free=most_free,
            )
            nodes = nodes & check.passes
    return tuple(found.values())


def _figures(check: Check, failing: Mask) -> tuple[int | None, int | None]:
    """Of the node that has the most."""
    if check.free is None or check.needed is None:
        return None, None
    most = int(check.free[failing].max())
    if isinstance(check.needed, int):
        return check.needed, most
    needed = int(check.needed[failing & (check.free == most)].min())
    return (None, None) if needed < 0 else (needed, max(0, most))


@dataclass(frozen=True, slots=True)
class Domains:
    """The nodes, grouped by their value of one label."""

    ids: dict[str | None, int]
    of_row: Ints

    @classmethod
    def group(cls, values: Sequence[str | None]) -> "Domains":
        ids: dict[str | None, int] = {None: UNLABELLED}
        return cls(ids, np.array([ids.setdefault(value, len(ids)) for value in values], np.int64))

    @property
    def labelled(self) -> Mask:
        return np.not_equal(self.of_row, UNLABELLED)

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
    """Valid until any node's description changes."""

    def __init__(self, nodes: Sequence[Node | None]) -> None:
        self._names = Domains.group([node.name if node else None for node in nodes])
        self.present = self._names.labelled
        # Not of methods, whose reference to us would leave old columns to the garbage collector.
        self.domains = lru_cache(MAX_CACHED_LABELS)(partial(_domains, nodes))
        self.nested = lru_cache(MAX_CACHED_LABELS)(partial(_nested, nodes))

    def named(self, name: str) -> Mask:
        return np.equal(self._names.of_row, self._names.ids.get(name, -1))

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


def _domains(nodes: Sequence[Node | None], key: str) -> Domains:
    return Domains.group([node.labels.get(key) if node else None for node in nodes])


def _nested(nodes: Sequence[Node | None], keys: tuple[str, ...], depth: int) -> Domains:
    """By the first `depth` keys together, since racks in two zones may share a name.

    A node that lacks any of the keys is outside the topology.
    """

    def path(node: Node | None) -> str | None:
        if node is None or not all(key in node.labels for key in keys):
            return None
        return "/".join(node.labels[key] for key in keys[:depth])

    return Domains.group([path(node) for node in nodes])


@dataclass(frozen=True, slots=True)
class Admission:
    checks: tuple[Check, ...]
    """Only those that some node fails."""
    passes: Mask
    selected: Mask
    """The nodes that match the selector and the required affinity."""
    tolerated: Mask
    dislike: Ints | None
    """None where the pod likes every node equally."""


class NodeFacts:
    """Valid until any node's description changes."""

    def __init__(self, nodes: Sequence[Node | None]) -> None:
        self.labels = NodeLabels(nodes)
        self._admissions: dict[bytes, Admission] = {}
        by_name = sorted((node.name, row) for row, node in enumerate(nodes) if node)
        spare = (row for row, node in enumerate(nodes) if node is None)
        self.rows_by_name = np.array([*(row for _, row in by_name), *spare], np.int64)
        """Those without a node come last."""
        self.name_rank = np.empty_like(self.rows_by_name)
        self.name_rank[self.rows_by_name] = np.arange(len(nodes))
        self.has_gpu_problems = any(node and node.gpu_problem for node in nodes)
        self.most_cards = max((len(node.cards) for node in nodes if node), default=0) or 1
        self._readable = np.array([not (node and node.problem) for node in nodes])
        self._in_pool = np.array([not (node and node.pool) for node in nodes])
        self._uncordoned = np.array([not (node and node.cordoned) for node in nodes])
        self._ready = np.array([not node or node.ready for node in nodes])
        self._unreachable = np.array([bool(node and _UNREACHABLE in node.taints) for node in nodes])
        tainted: defaultdict[Taint, list[int]] = defaultdict(list)
        for row, node in enumerate(nodes):
            for taint in node.taints if node else ():
                tainted[taint].append(row)
        self._tainted = sorted(tainted.items(), key=lambda item: _spelling(item[0]))

    def admission(self, shape: Shape) -> Admission:
        # Not `lru_cache`, whose reference to us would leave old columns to the garbage collector.
        known = self._admissions
        if shape.unsized not in known:
            if len(known) >= MAX_CACHED_SHAPES:
                del known[next(iter(known))]
            known[shape.unsized] = self._admission(shape)
        return known[shape.unsized]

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
            dislike=self._dislike(rules),
        )

    def _health_checks(self, rules: NodeRules) -> Iterator[Check]:
        yield Check("Unreadable", "", self._readable)
        yield Check("NodePool", "", self._in_pool)
        if not tolerates(rules.tolerations, _CORDON):
            yield Check("Cordoned", "", self._uncordoned)
        if not tolerates(rules.tolerations, _NOT_READY):
            # A node that has gone silent gets this taint instead of the not-ready one.
            excused = self._unreachable & tolerates(rules.tolerations, _UNREACHABLE)
            yield Check("NotReady", "", self._ready | excused)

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

    def _dislike(self, rules: NodeRules) -> Ints | None:
        dislike = np.zeros_like(self.name_rank)
        for taint, rows in self._untolerated(rules):
            if taint.effect == "PreferNoSchedule":
                dislike[rows] += SOFT_TAINT_DISLIKE
        for preference in rules.preferences:
            dislike[self.labels.matching_term(preference.term)] -= preference.weight
        return dislike if dislike.any() else None

    def _untolerated(self, rules: NodeRules) -> list[tuple[Taint, list[int]]]:
        return [item for item in self._tainted if not tolerates(rules.tolerations, item[0])]

    def _all_but(self, rows: list[int]) -> Mask:
        mask = np.ones_like(self._ready)
        mask[rows] = False
        return mask


def _spelling(taint: Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
