"""What a node's own description says of a pod: health, taints, selectors and affinity."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from headrace.core.placement.checks import Check, Ints, Mask, passing
from headrace.core.placement.labels import NodeLabels
from headrace.core.selectors import tolerates
from headrace.core.shapes import Shape
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeRules, Taint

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
