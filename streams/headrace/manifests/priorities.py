"""Pods' priorities, as admission resolves them from priority classes."""

from collections.abc import Sequence

from headrace.kube.objects.queues import read_priority_class
from headrace.kube.objects.validation import Raw, quote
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
            read_priority_class(each.raw).object for each in entries if each.kind == PRIORITY_CLASS
        )
        self._classes = {each.name: each for each in read if isinstance(each, PriorityClass)}
        # Admission takes the lowest if several claim to be the default.
        defaults = (each for each in self._classes.values() if each.global_default)
        self._default = min(defaults, key=lambda each: each.value, default=None)

    def with_priority(self, pod: Entry, spec: Raw) -> Raw:
        """What the pod states itself is kept, so that an input can do without classes."""
        name, stated = spec.get("priorityClassName"), spec.get("priority")
        if name in (None, ""):
            given = self._default
            if given and stated not in (None, given.value):
                return spec
        else:
            given = self._classes.get(name) if isinstance(name, str) else None
            if given is None and stated is None:
                self._remarks.notes.append(
                    pod.says(
                        f"the priority class {quote(name)} is not in the input, so it is ignored"
                    )
                )
        if given is None:
            return spec
        policy = "PreemptLowerPriority" if given.preempts else "Never"
        return spec | {
            "priorityClassName": given.name,
            "priority": given.value if stated is None else stated,
            "preemptionPolicy": spec.get("preemptionPolicy") or policy,
        }
