"""Node labels as columns, so that a selector is judged for every node at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from headrace.core.placement.checks import Ints, Mask
from headrace.core.selectors import holds
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeSelector, NodeTerm, Requirement, Selector

MAX_CACHED_LABELS = 256
UNLABELLED = 0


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
