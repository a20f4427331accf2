"""Workloads that have no pods in the input, followed by the pods that they would get."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from pydantic import Field

from headrace.errors import HeadraceError
from headrace.kube.objects.selectors import equalities, label_selector
from headrace.kube.objects.validation import Findings, Shape, salvage
from headrace.manifests.entries import Entry, make_entry
from headrace.manifests.files import MAX_FILE_BYTES
from headrace.manifests.references import reference_to
from headrace.manifests.remarks import Remarks
from headrace.manifests.workloads import WORKLOAD_KINDS, Workload
from headrace_schemas import Requirement
from headrace_schemas.rules import Selector

REPLICA_SET = "ReplicaSet"

MAX_EXPANDED_PODS = 100_000
# No more than a dump of those pods may hold.
MAX_EXPANDED_BYTES = MAX_FILE_BYTES


class _Owner(Shape):
    kind: str
    name: str


class _OwnedMetadata(Shape):
    labels: dict[str, str] | None = None
    owner_references: tuple[_Owner, ...] = ()


class _Owned(Shape):
    metadata: _OwnedMetadata


class Ownership:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._owners: set[tuple[str, str, str]] = set()
        # The labels of pods whose workload is not known, by namespace and by each of their labels.
        self._strays: dict[tuple[str, ...], list[dict[str, str]]] = defaultdict(list)
        self._replica_sets = {
            (entry.namespace, entry.name): _metadata(entry).owner_references
            for entry in entries
            if entry.source.api_kind == REPLICA_SET
        }
        for entry in entries:
            if entry.kind == "Pod":
                self._add_pod(entry.namespace, _metadata(entry))

    def owns_pods(self, workload: Entry) -> bool:
        return (workload.source.api_kind, workload.namespace, workload.name) in self._owners

    def selects_pods(self, namespace: str, selector: Selector) -> bool:
        """Whether the selector matches a pod that belongs to no other workload."""
        places = next(
            (
                [(namespace, each.key, value) for value in each.values]
                for each in selector
                if each.operator == "In"
            ),
            [(namespace,)],
        )
        return any(
            all(_holds(each, labels) for each in selector)
            for place in places
            for labels in self._strays.get(place, ())
        )

    def _add_pod(self, namespace: str, pod: _OwnedMetadata) -> None:
        labels = pod.labels or {}
        owners = [
            (kind, namespace, name)
            for owner in pod.owner_references
            for kind, name in self._workloads(namespace, owner)
        ]
        self._owners.update(owners)
        if not owners:
            self._strays[(namespace,)].append(labels)
            for key, value in labels.items():
                self._strays[namespace, key, value].append(labels)

    def _workloads(self, namespace: str, owner: _Owner) -> list[tuple[str, str]]:
        if owner.kind != REPLICA_SET:
            return [(owner.kind, owner.name)]
        above = self._replica_sets.get((namespace, owner.name), ())
        return [(each.kind, each.name) for each in above]


def _metadata(entry: Entry) -> _OwnedMetadata:
    return salvage(_Owned, entry.raw, Findings()).metadata


def _holds(requirement: Requirement, labels: dict[str, str]) -> bool:
    if requirement.operator in ("Exists", "DoesNotExist"):
        return (requirement.key in labels) == (requirement.operator == "Exists")
    return (labels.get(requirement.key) in requirement.values) == (requirement.operator == "In")


class _TemplateMetadata(Shape):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: object = None


class _Template(Shape):
    metadata: _TemplateMetadata = _TemplateMetadata()
    spec: object = None


class _TemplatedSpec(Shape):
    template: _Template | None = None


class _Templated(Shape):
    spec: _TemplatedSpec = _TemplatedSpec()


def expand_workloads(entries: Sequence[Entry], remarks: Remarks) -> list[Entry]:
    """Return the entries in order, with each workload's new pods after it."""
    workloads = [entry for entry in entries if entry.kind in WORKLOAD_KINDS]
    if not workloads:
        return list(entries)
    ownership = Ownership(entries)
    wanted = {}
    total, size = 0, 0
    for entry in workloads:
        if (plan := _wanted_pods(entry, ownership, remarks)) is not None:
            wanted[entry.identity] = plan
            total += plan[0].count
            size += plan[0].count * len(repr(plan[1]))
            _check_limit(entry, total, MAX_EXPANDED_PODS, "")
            _check_limit(entry, size, MAX_EXPANDED_BYTES, " bytes")
    taken = {(entry.namespace, entry.name) for entry in entries if entry.kind == "Pod"}
    expanded: list[Entry] = []
    for entry in entries:
        expanded.append(entry)
        if entry.identity in wanted:
            expanded += _pods(entry, *wanted[entry.identity], taken)
    return expanded


def _check_limit(entry: Entry, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise HeadraceError(
            entry.says(
                f"brings the pods made from workloads to {amount:,}{unit}, over the limit of "
                f"{limit:,}"
            ),
            "Lower its replicas or parallelism.",
        )


def _wanted_pods(
    entry: Entry, ownership: Ownership, remarks: Remarks
) -> tuple[Workload, _Template] | None:
    findings = Findings()
    workload = WORKLOAD_KINDS[entry.kind](entry.raw, findings)
    template = salvage(_Templated, entry.raw, findings).spec.template
    selector = label_selector(workload.selector, "spec.selector", findings)
    if findings.any_fault:
        remarks.problems.append(entry.says(findings.any_fault))
        return None
    if not workload.count or ownership.owns_pods(entry):
        return None
    if template is None:
        remarks.problems.append(entry.says("spec.template is missing"))
        return None
    selector = selector or equalities(template.metadata.labels)
    if selector and ownership.selects_pods(entry.namespace, selector):
        remarks.notes.append(entry.says("not expanded, since pods in the input match its selector"))
        return None
    return workload, template


def _pods(
    owner: Entry, workload: Workload, template: _Template, taken: set[tuple[str, str]]
) -> Iterator[Entry]:
    owners = [reference_to(owner) | {"controller": True}]
    numbered = (f"{owner.name}-{number}" for number in count())
    free = (name for name in numbered if (owner.namespace, name) not in taken)
    for index, name in enumerate(islice(free, workload.count)):
        taken.add((owner.namespace, name))
        labels = workload.labels | template.metadata.labels
        if workload.index_label:
            labels[workload.index_label] = str(index)
        metadata = {
            "labels": labels,
            "annotations": template.metadata.annotations,
            "ownerReferences": owners,
        }
        raw = {"metadata": metadata, "spec": template.spec}
        yield replace(make_entry(owner.file, "Pod", owner.namespace, name, raw), made_from=owner)
