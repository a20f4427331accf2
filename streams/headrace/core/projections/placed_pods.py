"""Indexes of the placed pods: which nodes have a pod with some label, rule, port or disk.

Each follows the nodes that have changed, in trials too, and only when it is asked. It says where to
look: the pods of those nodes still have to be judged.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from functools import partial
from typing import Generic, TypeVar

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.selector_index import SelectorIndex
from headrace_schemas.rules import PodTerm, Requirement, Selector

Imposed = tuple[PodTerm, int | None]
_Key = TypeVar("_Key", bound=Hashable)

# A label that no more nodes have is not worth an index of its values.
FEW_NODES = 16

_NONE: frozenset[int] = frozenset()


class NodeIndex(Generic[_Key]):
    """For each key, the rows of the nodes that have a pod with it."""

    def __init__(
        self,
        allocations: Allocations,
        keys_of: Callable[[PodState], Iterable[_Key]],
        on_change: Callable[[_Key, bool], None] = lambda key, is_there: None,
    ) -> None:
        """`on_change` is told when a key's first pod has come, or its last has gone."""
        self._allocations, self._keys_of, self._on_change = allocations, keys_of, on_change
        self._rows: dict[_Key, set[int]] = {}
        self._keys: dict[int, set[_Key]] = {}
        self._mark = -1

    def rows(self, key: _Key) -> Set[int]:
        self.catch_up()
        return self._rows.get(key, _NONE)

    def catch_up(self) -> None:
        nodes, changed = self._allocations.rows, self._allocations.changed_nodes
        if self._mark == changed.mark:
            return
        rows, self._mark = changed.since(self._mark), changed.mark
        for row in range(len(nodes)) if rows is None else rows:
            before = self._keys.pop(row, set())
            if now := {key for pod in nodes[row].pods.values() for key in self._keys_of(pod)}:
                self._keys[row] = now
            for key in before - now:
                (theirs := self._rows[key]).remove(row)
                if not theirs:
                    del self._rows[key]
                    self._on_change(key, False)
            for key in now - before:
                (theirs := self._rows.setdefault(key, set())).add(row)
                if len(theirs) == 1:
                    self._on_change(key, True)


def rows_with(
    columns: Columns, keys_of: Callable[[PodState], Iterable[_Key]], key: _Key
) -> Set[int]:
    """The index is kept under the function, which must therefore be a module's own."""
    return columns.remembered(keys_of, lambda: NodeIndex(columns.allocations, keys_of)).rows(key)


def rows_selected(
    columns: Columns, namespaces: Sequence[str] | None, selector: Selector | None
) -> Set[int]:
    """Every node that may have a pod that matches, in these namespaces or else in any."""
    if selector is None:
        return _NONE
    wanted = (each for each in selector if each.operator in ("In", "Exists"))
    options = [_rows_meeting(columns, namespaces, each) for each in wanted]
    if namespaces is not None:
        options.append([rows_with(columns, _namespace, each) for each in namespaces])
    if not options:
        return set(range(len(columns.nodes)))
    return _NONE.union(*min(options, key=lambda parts: sum(map(len, parts))))


def _rows_meeting(
    columns: Columns, namespaces: Sequence[str] | None, requirement: Requirement
) -> list[Set[int]]:
    labelled = rows_with(columns, _label_keys, key := requirement.key)
    if requirement.operator != "In" or len(labelled) <= FEW_NODES:
        return [labelled]
    make = partial(NodeIndex[tuple[str | None, str]], columns.allocations, partial(_values, key))
    index = columns.remembered(("label", key), make)
    within: Sequence[str | None] = [None] if namespaces is None else namespaces
    return [index.rows((name, value)) for name in within for value in requirement.values]


def _namespace(pod: PodState) -> tuple[str]:
    return (pod.namespace,)


def _label_keys(pod: PodState) -> Iterable[str]:
    return pod.labels


def _values(key: str, pod: PodState) -> Iterable[tuple[str | None, str]]:
    value = pod.labels.get(key)
    return () if value is None else ((pod.namespace, value), (None, value))


def namespaces_of(term: PodTerm) -> Sequence[str] | None:
    """None if it may be any."""
    return term.namespaces if term.namespace_selector is None else None


class ImposedTerms:
    """The terms by which placed pods repel or attract others."""

    def __init__(self, allocations: Allocations) -> None:
        self._selecting = SelectorIndex[Imposed]()
        self._nodes = NodeIndex(allocations, _imposed, partial(_file, self._selecting))

    @classmethod
    def of(cls, columns: Columns) -> "ImposedTerms":
        return columns.remembered("imposed terms", lambda: cls(columns.allocations))

    def rows(self, imposed: Imposed) -> Set[int]:
        return self._nodes.rows(imposed)

    def that_may_select(self, pod: PodState) -> list[Imposed]:
        self._nodes.catch_up()
        return self._selecting.that_may_select(pod)


def _imposed(pod: PodState) -> Iterable[Imposed]:
    return pod.shape.imposed


def _file(index: SelectorIndex[Imposed], imposed: Imposed, is_there: bool) -> None:
    if is_there:
        index.add(imposed, namespaces_of(imposed[0]), imposed[0].selector)
    else:
        index.remove(imposed)
