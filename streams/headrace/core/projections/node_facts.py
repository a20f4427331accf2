"""Which nodes admit a pod by their own objects: their condition, taints and labels."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import numpy as np

from headrace.core.ledger.label_selectors import tolerates
from headrace.core.projections.node_labels import NodeLabels
from headrace.core.projections.node_masks import Check, Ints, Mask, passing
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeRules, Taint, Toleration

# After every name.
_NO_NAME = "\U0010ffff"

MAX_CACHED_TOLERATIONS = 256
# Bounds a verdict's size where every node has a taint of its own.
MAX_NAMED_TAINTS = 8
# More than any sum of weights, so that no preference outweighs a PreferNoSchedule taint.
SOFT_TAINT_PENALTY = 1 << 40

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
    penalty: Ints | None
    """None where the pod likes every node equally."""


class NodeFacts:
    """What the nodes' own objects say, in columns. Only the rows of changed nodes are read anew."""

    def __init__(self, size: int) -> None:
        self._nodes: list[Node | None] = [None] * size
        self.labels = NodeLabels(self._nodes)
        self._names = [_NO_NAME] * size
        self.rows_by_name = self.name_rank = np.arange(size)
        """Both are replaced when a node comes or goes. Rows without a node come last."""
        self._unreadable, self.in_other_pool, self.gpu_problem = np.zeros((3, size), np.bool_)
        self._cordoned, self._unready = np.zeros((2, size), np.bool_)
        self._cards = np.zeros(size, np.int64)
        self._tainted: dict[Taint, set[int]] = {}

    def update(self, changed: Mapping[int, Node | None]) -> None:
        rows, nodes, renamed = list(changed), list(changed.values()), False
        for row, node in changed.items():
            before, self._nodes[row] = self._nodes[row], node
            if (before.taints if before else ()) != (node.taints if node else ()):
                vars(self).pop("_taints", None)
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
        self.gpu_problem[rows] = [bool(node and node.gpu_problem) for node in nodes]
        self._cordoned[rows] = [bool(node and node.cordoned) for node in nodes]
        self._unready[rows] = [bool(node and not node.ready) for node in nodes]
        self._cards[rows] = [len(node.cards) if node else 0 for node in nodes]
        self.has_gpu_problems = bool(self.gpu_problem.any())
        self.most_cards = int(self._cards.max(initial=1))

    @property
    def healthy(self) -> Mask:
        return ~(self._unreadable | self.gpu_problem | self._cordoned | self._unready)

    def admission(self, rules: NodeRules) -> Admission:
        """`Columns.admission` remembers it."""
        present, (taints, penalty) = self.labels.present, self._taints.against(rules.tolerations)
        selectors = list(self._selector_checks(rules))
        checks = [*self._health_checks(rules), *taints, *selectors]
        for preference in rules.preferences:
            penalty = penalty - preference.weight * self.labels.matching_term(preference.term)
        return Admission(
            checks=tuple(check for check in checks if (present & ~check.passes).any()),
            passes=passing(present, checks),
            selected=passing(present, selectors),
            tolerated=passing(present, taints),
            penalty=penalty if penalty.any() else None,
        )

    @cached_property
    def _taints(self) -> "_Taints":
        return _Taints(self._tainted, len(self._nodes))

    def _health_checks(self, rules: NodeRules) -> Iterator[Check]:
        yield Check("Unreadable", "", ~self._unreadable)
        yield Check("NodePool", "", ~self.in_other_pool)
        if not tolerates(rules.tolerations, _CORDON):
            yield Check("Cordoned", "", ~self._cordoned)
        if not tolerates(rules.tolerations, _NOT_READY):
            # A node that has gone silent gets this taint instead of the not-ready one.
            excused = tolerates(rules.tolerations, _UNREACHABLE) and self._tainted.get(_UNREACHABLE)
            unexcused = _all_but(excused or (), len(self._nodes))
            yield Check("NotReady", "", ~(self._unready & unexcused))

    def _selector_checks(self, rules: NodeRules) -> Iterator[Check]:
        for requirement in rules.selector:
            subject = f"{requirement.key}={'|'.join(requirement.values)}"
            yield Check("NodeSelector", subject, self.labels.matching((requirement,)))
        if rules.affinity is not None:
            yield Check("NodeAffinity", "", self.labels.matching_any(rules.affinity))


class _Taints:
    """Every node may have one of its own, so only those that a pod tolerates are looked at."""

    def __init__(self, rows: Mapping[Taint, set[int]], size: int) -> None:
        self._rows = {taint: list(each) for taint, each in rows.items()}
        self._barring = sorted((taint for taint in rows if not _is_soft(taint)), key=_spelling)
        self._counts = np.zeros((2, size), np.int64)
        """Of each node: the taints that bar pods, and then those that are only preferences."""
        self._named: dict[tuple[str | None, str | None], list[Taint]] = {}
        """By the key and the value of a toleration."""
        for taint, each in self._rows.items():
            self._counts[_is_soft(taint), each] += 1
            for name in product((taint.key, None), (taint.value, None)):
                self._named.setdefault(name, []).append(taint)
        self._known: dict[tuple[Toleration, ...], tuple[list[Check], Ints]] = {}

    def against(self, tolerations: tuple[Toleration, ...]) -> tuple[list[Check], Ints]:
        """The checks of the untolerated taints, and each node's penalty for its soft ones."""
        if (found := self._known.get(tolerations)) is None:
            if len(self._known) >= MAX_CACHED_TOLERATIONS:
                self._known.clear()
            found = self._known[tolerations] = self._against(tolerations)
        return found

    def _against(self, tolerations: tuple[Toleration, ...]) -> tuple[list[Check], Ints]:
        tolerated = {
            taint
            for each in tolerations
            for taint in self._named.get((each.key, each.value), ())
            if tolerates((each,), taint)
        }
        named = list(islice((t for t in self._barring if t not in tolerated), MAX_NAMED_TAINTS))
        others, soft = counts = self._counts.copy()
        for taint in (*tolerated, *named):
            counts[_is_soft(taint), self._rows[taint]] -= 1
        checks = [Check("Taint", _spelling(t), _all_but(self._rows[t], len(soft))) for t in named]
        if others.any():
            checks.append(Check("Taint", "", others == 0))
        return checks, soft * SOFT_TAINT_PENALTY


def _is_soft(taint: Taint) -> int:
    return int(taint.effect == "PreferNoSchedule")


def _all_but(rows: Iterable[int], size: int) -> Mask:
    mask = np.ones(size, np.bool_)
    mask[list(rows)] = False
    return mask


def _spelling(taint: Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
