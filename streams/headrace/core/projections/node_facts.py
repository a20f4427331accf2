"""Which nodes admit a pod by their own objects: their condition, taints and labels."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain, islice, product

import numpy as np
from numpy.typing import NDArray

from headrace.core.ledger.label_selectors import tolerates
from headrace.core.projections.node_labels import NodeLabels
from headrace.core.projections.node_masks import Check, Ints, Mask, passing
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeRules, Taint, Toleration

# After every name.
_NO_NAME = "\U0010ffff"

MAX_CACHED_TOLERATIONS = 32
# Bounds a verdict's size where every node has a taint of its own.
MAX_NAMED_TAINTS = 8
# More than any sum of weights, so that no preference outweighs a PreferNoSchedule taint.
SOFT_TAINT_PENALTY = 1 << 40

# The node controller turns these conditions into taints a little later, and pods may tolerate them.
_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_NOT_READY = Taint(key="node.kubernetes.io/not-ready", effect="NoSchedule")
_UNREACHABLE = Taint(key="node.kubernetes.io/unreachable", effect="NoSchedule")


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
        self._health: dict[tuple[bool, ...], tuple[list[Check], Mask]] = {}

    def update(self, changed: Mapping[int, Node | None]) -> None:
        rows, nodes, renamed = list(changed), list(changed.values()), False
        for row, node in changed.items():
            before, self._nodes[row] = self._nodes[row], node
            if (before.taints if before else ()) != (node.taints if node else ()):
                vars(self).pop("taints", None)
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
        self._health.clear()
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

    @cached_property
    def taints(self) -> "Taints":
        return Taints(self._tainted, len(self._nodes))

    def health(self, tolerations: tuple[Toleration, ...]) -> tuple[list[Check], Mask]:
        """The checks of the nodes' condition, and the nodes that pass them."""
        key = tuple(tolerates(tolerations, each) for each in (_CORDON, _NOT_READY, _UNREACHABLE))
        if key not in self._health:
            checks = list(self._health_checks(*key))
            self._health[key] = checks, passing(self.labels.present, checks)
        return self._health[key]

    def _health_checks(self, cordon: bool, not_ready: bool, unreachable: bool) -> Iterator[Check]:
        """For a pod that tolerates these."""
        yield Check("Unreadable", "", ~self._unreadable)
        yield Check("NodePool", "", ~self.in_other_pool)
        if not cordon:
            yield Check("Cordoned", "", ~self._cordoned)
        if not not_ready:
            # A node that has gone silent gets this taint instead of the not-ready one.
            excused = self._tainted.get(_UNREACHABLE, ()) if unreachable else ()
            yield Check("NotReady", "", ~(self._unready & _all_but(excused, len(self._nodes))))


class Admission:
    """Of one set of rules, until a node changes. Every pod may have its own, so all is lazy."""

    def __init__(self, facts: NodeFacts, rules: NodeRules) -> None:
        self._facts, self._rules = facts, rules

    @cached_property
    def passes(self) -> Mask:
        facts, tolerations = self._facts, self._rules.tolerations
        usable = facts.health(tolerations)[1] & facts.taints.tolerated_nodes(tolerations)
        return passing(usable, self._selector_checks())

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        """Only those that some node fails."""
        facts, tolerations = self._facts, self._rules.tolerations
        every = facts.health(tolerations)[0], facts.taints.checks(tolerations)
        checks = chain(*every, self._selector_checks())
        return tuple(check for check in checks if (facts.labels.present & ~check.passes).any())

    @cached_property
    def selected(self) -> Mask:
        """The nodes that match the selector and the required affinity."""
        return passing(self._facts.labels.present, self._selector_checks())

    @cached_property
    def tolerated(self) -> Mask:
        facts = self._facts
        return facts.labels.present & facts.taints.tolerated_nodes(self._rules.tolerations)

    @cached_property
    def penalty(self) -> Ints | None:
        """None where the pod likes every node equally."""
        labels, rules = self._facts.labels, self._rules
        penalty = self._facts.taints.penalty(rules.tolerations)
        for preference in rules.preferences:
            penalty[labels.matching_term(preference.term)] -= preference.weight
        return penalty if np.count_nonzero(penalty) else None

    def _selector_checks(self) -> Iterator[Check]:
        labels, rules = self._facts.labels, self._rules
        for requirement in rules.selector:
            subject = f"{requirement.key}={'|'.join(requirement.values)}"
            yield Check("NodeSelector", subject, labels.matching((requirement,)))
        if rules.affinity is not None:
            yield Check("NodeAffinity", "", labels.matching_any(rules.affinity))


class Taints:
    """Every node may have one of its own, so only those that a pod tolerates are looked at."""

    def __init__(self, rows: Mapping[Taint, set[int]], size: int) -> None:
        self._rows = {taint: np.fromiter(each, np.int64) for taint, each in rows.items()}
        self._barring = sorted((taint for taint in rows if not _is_soft(taint)), key=_spelling)
        self._counts = np.zeros((2, size), np.int32)
        """Of each node: the taints that bar pods, and then those that are only preferences."""
        self._named: dict[tuple[str | None, str | None], list[Taint]] = {}
        """By the key and the value of a toleration."""
        for taint, each in self._rows.items():
            self._counts[_is_soft(taint), each] += 1
            for name in product((taint.key, None), (taint.value, None)):
                self._named.setdefault(name, []).append(taint)
        # One that names no key or no value may tolerate as many as there are nodes.
        self._tolerated = lru_cache(MAX_CACHED_TOLERATIONS)(self._find_tolerated)

    def tolerated_nodes(self, tolerations: tuple[Toleration, ...]) -> Mask:
        return np.asarray(self._tolerated(tolerations)[1][0] == 0)

    def penalty(self, tolerations: tuple[Toleration, ...]) -> Ints:
        """Of each node, for its soft ones that are not tolerated. The caller may change it."""
        if len(self._barring) == len(self._rows):
            return np.zeros(self._counts.shape[1], np.int64)
        return np.asarray(self._tolerated(tolerations)[1][1], np.int64) * SOFT_TAINT_PENALTY

    def checks(self, tolerations: tuple[Toleration, ...]) -> Iterator[Check]:
        tolerated, counts = self._tolerated(tolerations)
        others = counts[0].copy()
        for taint in islice((t for t in self._barring if t not in tolerated), MAX_NAMED_TAINTS):
            others[self._rows[taint]] -= 1
            yield Check("Taint", _spelling(taint), _all_but(self._rows[taint], len(others)))
        yield Check("Taint", "", others == 0)

    def _find_tolerated(
        self, tolerations: tuple[Toleration, ...]
    ) -> tuple[set[Taint], NDArray[np.int32]]:
        """With the counts of the others."""
        tolerated = {
            taint
            for each in tolerations
            for taint in self._named.get((each.key, each.value), ())
            if tolerates((each,), taint)
        }
        counts = self._counts.copy()
        for taint in tolerated:
            counts[_is_soft(taint), self._rows[taint]] -= 1
        return tolerated, counts


def _is_soft(taint: Taint) -> int:
    return int(taint.effect == "PreferNoSchedule")


def _all_but(rows: Iterable[int], size: int) -> Mask:
    mask = np.ones(size, np.bool_)
    mask[list(rows)] = False
    return mask


def _spelling(taint: Taint) -> str:
    return f"{taint.key}{'=' if taint.value else ''}{taint.value}:{taint.effect}"
