"""What the API server's admission would add to new pods and claims, and which it would refuse."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from pydantic import Field

from headrace.kube.objects.affinity import RawToleration
from headrace.kube.objects.quantities import ResourceList
from headrace.kube.objects.queues import read_priority_class
from headrace.kube.objects.validation import Findings, Raw, Shape, quote, validate
from headrace.manifests.entries import Entry, Remarks, is_stored, lookup, make_entry
from headrace.manifests.kinds import LIMIT_RANGE, RUNTIME_CLASS
from headrace.manifests.limit_ranges import LimitRanges
from headrace_schemas.queues import PriorityClass

PRIORITY_CLASS = "PriorityClass"

_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_TOLERATED_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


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


class _Overhead(Shape):
    pod_fixed: ResourceList = Field(default_factory=dict)


class _Scheduling(Shape):
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: tuple[RawToleration, ...] = ()


class _RuntimeClass(Shape):
    overhead: _Overhead = _Overhead()
    scheduling: _Scheduling = _Scheduling()


class _PodSpec(_Scheduling):
    runtime_class_name: str = ""
    overhead: ResourceList = Field(default_factory=dict)


def admit(entries: Sequence[Entry], remarks: Remarks) -> list[Entry]:
    """Return the entries as they would be stored, without the kinds that only admission reads."""
    admission = _Admission(entries, remarks)
    stored = (entry for entry in entries if entry.kind not in (LIMIT_RANGE, RUNTIME_CLASS))
    return [admission.admit(entry) for entry in stored]


class _Admission:
    def __init__(self, entries: Sequence[Entry], remarks: Remarks) -> None:
        self._remarks = remarks
        self._classes: dict[str, PriorityClass] = {}
        self._runtime_classes: dict[str, _RuntimeClass] = {}
        ranges = defaultdict(list)
        for entry in entries:
            if entry.kind == LIMIT_RANGE:
                ranges[entry.namespace].append(entry)
            elif entry.kind == PRIORITY_CLASS:
                read = read_priority_class(entry.raw).object
                self._classes[entry.name] = cast(PriorityClass, read)
            elif entry.kind == RUNTIME_CLASS:
                findings = Findings()
                self._runtime_classes[entry.name] = validate(_RuntimeClass, entry.raw, findings)
                if findings.any_fault:
                    remarks.problems.append(entry.describe(findings.any_fault))
        # Admission takes the lowest if several claim to be the default.
        defaults = (each for each in self._classes.values() if each.global_default)
        self._default = min(defaults, key=lambda each: each.value, default=None)
        self._ranges = {name: LimitRanges(found, remarks) for name, found in ranges.items()}
        self._templates: dict[tuple[str, str, str], tuple[Raw, str | None]] = {}

    def admit(self, entry: Entry) -> Entry:
        spec, refusal = entry.raw.get("spec"), None
        if entry.kind == "Pod" and isinstance(spec, dict):
            if entry.made_from is None:
                spec, refusal = self._admit_pod(entry, spec)
            else:
                template = entry.made_from.identity
                if template not in self._templates:
                    self._templates[template] = self._admit_pod(entry, spec)
                spec, refusal = self._templates[template]
            entry = replace(entry, raw=entry.raw | {"spec": spec})
        elif entry.kind == "VolumeClaim" and entry.namespace in self._ranges and _is_new(entry):
            refusal = self._ranges[entry.namespace].refuse_claim(entry.raw)
        if refusal is None:
            return entry
        fault = f"the API server would refuse it: {refusal}"
        self._remarks.problems.append(entry.describe(fault))
        return replace(entry, fault=entry.fault or fault)

    def _admit_pod(self, pod: Entry, spec: Raw) -> tuple[Raw, str | None]:
        # Every stored pod has a priority, unless its dump was cut down.
        if _is_new(pod) or spec.get("priority") is None:
            spec = self._with_priority(pod, spec)
        if not _is_new(pod):
            return spec, None
        spec, refusal = self._with_runtime_class(pod, spec)
        if refusal is None and pod.namespace in self._ranges:
            return self._ranges[pod.namespace].admit_pod(spec)
        return spec, refusal

    def _with_priority(self, pod: Entry, spec: Raw) -> Raw:
        """What the pod states itself is kept, so that an input can do without classes."""
        name, stated = spec.get("priorityClassName"), spec.get("priority")
        if name in (None, ""):
            given = self._default
            if given and stated not in (None, given.value):
                return spec
        else:
            given = self._classes.get(name) if isinstance(name, str) else None
            if given is None and stated is None:
                remark = f"the priority class {quote(name)} is not in the input, so it is ignored"
                self._remarks.notes.append(pod.describe(remark))
        if given is None:
            return spec
        policy = "PreemptLowerPriority" if given.preempts else "Never"
        return spec | {
            "priorityClassName": given.name,
            "priority": given.value if stated is None else stated,
            "preemptionPolicy": spec.get("preemptionPolicy") or policy,
        }

    def _with_runtime_class(self, pod: Entry, spec: Raw) -> tuple[Raw, str | None]:
        """The tolerations that every pod gets come first, as they do in the API server."""
        findings = Findings()
        stated = validate(_PodSpec, {"spec": spec}, findings, "spec")
        if findings.any_fault:
            self._remarks.problems.append(pod.describe(findings.any_fault))
            return spec, None
        tolerations = [*(spec.get("tolerations") or ()), *_default_tolerations(stated)]
        spec = spec | {"tolerations": tolerations}
        name = stated.runtime_class_name
        runtime = self._runtime_classes.get(name)
        if runtime is None:
            if name:
                remark = f"the RuntimeClass {quote(name)} is not in the input, so it is ignored"
                self._remarks.notes.append(pod.describe(remark))
            return spec, None
        overhead, scheduling = runtime.overhead.pod_fixed, runtime.scheduling
        if stated.overhead and stated.overhead != overhead:
            return spec, f"spec.overhead differs from that of the RuntimeClass {name}"
        for key, value in scheduling.node_selector.items():
            if (own := stated.node_selector.get(key, value)) != value:
                return spec, (
                    f"spec.nodeSelector has {quote(own)} for {quote(key)}, "
                    f"but the RuntimeClass {name} has {quote(value)}"
                )
        added = [each for each in scheduling.tolerations if each not in stated.tolerations]
        return spec | {
            "overhead": {resource: f"{milli}m" for resource, milli in overhead.items()},
            "nodeSelector": stated.node_selector | scheduling.node_selector,
            "tolerations": tolerations + [each.model_dump() for each in added],
        }, None


def _is_new(entry: Entry) -> bool:
    """One that was admitted keeps what it got then, whatever has been created or changed since."""
    placed = not entry.hand_written and lookup(entry.raw, "spec", "nodeName")
    return not (placed or is_stored(entry.raw))


def _default_tolerations(pod: _PodSpec) -> list[Raw]:
    keys = {each.key for each in pod.tolerations if each.effect in ("", "NoExecute")}
    return [
        {"key": taint, "operator": "Exists", "effect": "NoExecute"}
        for taint in _TOLERATED_TAINTS
        if keys.isdisjoint((taint, ""))
    ]
