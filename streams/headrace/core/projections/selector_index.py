"""Many label selectors, and which of them may match one pod."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from headrace.core.ledger.pods import PodState
from headrace_schemas.rules import Selector

_Owner = TypeVar("_Owner", bound=Hashable)
_Label = tuple[str | None, str | None, str | None]
"""A namespace, a key and a value. None is any."""


class SelectorIndex(Generic[_Owner]):
    """Each selector is filed under one label that all the pods that it matches must have."""

    def __init__(self) -> None:
        self._owners: dict[_Label, dict[_Owner, None]] = {}
        self._labels: dict[_Owner, set[_Label]] = {}

    def add(
        self, owner: _Owner, namespaces: Sequence[str] | None, selector: Selector | None
    ) -> None:
        """With None for `namespaces`, it may match in any."""
        within: Sequence[str | None] = [None] if namespaces is None else namespaces
        options: list[set[_Label]] = [
            {(name, each.key, value) for name in within for value in values}
            for each in selector or ()
            if (values := each.values if each.operator == "In" else [None])
            and each.operator in ("In", "Exists")
        ]
        options = options or [{(name, None, None) for name in within if selector is not None}]
        # A label that many selectors share, such as a chart's name, would tell none of them apart.
        labels = self._labels[owner] = min(options, key=self._crowd)
        for label in labels:
            self._owners.setdefault(label, {})[owner] = None

    def remove(self, owner: _Owner) -> None:
        for label in self._labels.pop(owner):
            del self._owners[label][owner]
            if not self._owners[label]:
                del self._owners[label]

    def that_may_select(self, pod: PodState) -> list[_Owner]:
        """Each once. Which others come with those that do, and in what order, must not matter."""
        found: list[_Owner] = []
        owners = self._owners.get
        for name in (pod.namespace, None):
            found += owners((name, None, None), ())
            for key, value in pod.labels.items():
                found += owners((name, key, value), ())
                found += owners((name, key, None), ())
        return found

    def _crowd(self, labels: set[_Label]) -> int:
        return sum(len(self._owners.get(label, ())) for label in labels)
