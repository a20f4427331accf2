"""Pods' priorities, as admission resolves them from priority classes."""

from collections.abc import Sequence

from pydantic import StrictBool

from headrace.kube.objects.metadata import Int32
from headrace.kube.objects.validation import Findings, Shape, quote, salvage
from headrace.manifests.entries import Entry, lookup
from headrace.manifests.remarks import Remarks

PRIORITY_CLASS = "PriorityClass"

_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class _PriorityClass(Shape):
    value: Int32 = 0
    global_default: StrictBool = False


class Priorities:
    def __init__(self, entries: Sequence[Entry], remarks: Remarks) -> None:
        self._remarks = remarks
        self._values = dict(_SYSTEM_CLASSES)
        defaults = []
        for entry in entries:
            if entry.kind == PRIORITY_CLASS:
                findings = Findings()
                priority_class = salvage(_PriorityClass, entry.raw, findings)
                if findings.any_fault:
                    remarks.problems.append(entry.says(findings.any_fault))
                self._values[entry.name] = priority_class.value
                if priority_class.global_default:
                    defaults.append(priority_class.value)
        # Admission takes the lowest if several claim to be the default.
        self._default = min(defaults, default=0)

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
                pod.says(f"the priority class {quote(name)} is not in the input, so priority is 0")
            )
        return 0
