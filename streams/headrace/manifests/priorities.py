"""Pods' priorities, as admission resolves them from priority classes."""

from collections.abc import Sequence

from headrace.kube.objects.validation import quote
from headrace.manifests.entries import Entry, lookup, make_entry
from headrace.manifests.remarks import Remarks
from headrace_schemas.queues import PriorityClass

PRIORITY_CLASS = "PriorityClass"

_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


def implied_classes(entries: Sequence[Entry]) -> list[Entry]:
    """Return the classes that every cluster has, and that the input names but does not hold."""
    declared = {entry.name for entry in entries if entry.kind == PRIORITY_CLASS}
    used = {
        name: entry.file
        for entry in entries
        if isinstance(name := lookup(entry.raw, "spec", "priorityClassName"), str)
    }
    return [
        make_entry(used[name], PRIORITY_CLASS, "", name, {"value": value})
        for name, value in _SYSTEM_CLASSES.items()
        if name in used and name not in declared
    ]


class Priorities:
    def __init__(self, entries: Sequence[Entry], remarks: Remarks) -> None:
        self._remarks = remarks
        read = (
            each.source.read(each.raw).object for each in entries if each.kind == PRIORITY_CLASS
        )
        classes = [each for each in read if isinstance(each, PriorityClass)]
        self._values = {each.name: each.value for each in classes}
        # Admission takes the lowest if several claim to be the default.
        self._default = min((each.value for each in classes if each.global_default), default=0)

    def of_pod(self, pod: Entry) -> int:
        """Return the priority for a pod that states none of its own."""
        name = lookup(pod.raw, "spec", "priorityClassName")
        if name in (None, ""):
            return self._default
        if not isinstance(name, str):
            self._remarks.problems.append(
                pod.says(f"spec.priorityClassName is {quote(name)}, but should be a string")
            )
        elif name in self._values:
            return self._values[name]
        else:
            self._remarks.notes.append(
                pod.says(f"the priority class {quote(name)} is not in the input, so it is ignored")
            )
        return 0
