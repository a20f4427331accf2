"""The nodes' labels as columns: the domains that a label makes, and what a selector matches."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from headrace.core.ledger.label_selectors import holds
from headrace.core.projections.node_masks import Ints, Mask
from headrace_schemas.objects import Node
from headrace_schemas.rules import NodeSelector, NodeTerm, Requirement, Selector

MAX_CACHED_LABELS = 256
UNLABELLED = 0


class Domains:
    """The nodes, grouped by their value of one label. A domain may have lost all its nodes."""

    def __init__(self, value_of: Callable[[Node], str | None], size: int) -> None:
        self._value_of = value_of
        self.ids: dict[str | None, int] = {None: UNLABELLED}
        self.of_row = np.zeros(size, np.int64)

    def update(self, rows: list[int], nodes: Iterable[Node | None]) -> None:
        values = [self._value_of(node) if node else None for node in nodes]
        self.of_row[rows] = [self.ids.setdefault(value, len(self.ids)) for value in values]
        self.labelled: Mask = np.not_equal(self.of_row, UNLABELLED)
        vars(self).pop("name_rank", None)

    @cached_property
    def name_rank(self) -> Ints:
        """By id."""
        names = [name or "" for name in self.ids]
        return np.argsort(sorted(range(len(names)), key=names.__getitem__))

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
        return self.sums(per_node).take(self.of_row)

    def only(self, domain: int) -> Mask:
        return np.equal(self.of_row, domain)

    def in_order(self, chosen: Mask, *keys: Ints | Mask) -> Iterator[int]:
        """The ids of these, by the keys and then by name. Most callers want only the first."""
        ids = least = np.flatnonzero(chosen)
        keys = *keys, self.name_rank
        if len(ids):
            for key in keys:
                least = least[(own := key[least]) == own.min()]
            yield least.item()
            yield from ids[np.lexsort([key[ids] for key in reversed(keys)])[1:]].tolist()

    def meeting(self, requirement: Requirement) -> Mask:
        if requirement.operator in ("Gt", "Lt"):
            verdicts = np.array([holds(requirement, value) for value in self.ids])
        else:
            # Any value that the requirement does not list is judged like any other such.
            verdicts = np.full(len(self.ids), requirement.operator in ("NotIn", "Exists"))
            verdicts[UNLABELLED] = holds(requirement, None)
            if requirement.operator in ("In", "NotIn"):
                listed = [self.ids[value] for value in requirement.values if value in self.ids]
                verdicts[listed] = requirement.operator == "In"
        return verdicts.take(self.of_row)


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
            domains = Domains(value_of, len(self._nodes))
            domains.update(list(range(len(self._nodes))), self._nodes)
            if len(self._groupings) >= MAX_CACHED_LABELS:
                del self._groupings[next(iter(self._groupings))]
        self._groupings[name] = domains
        return domains
