"""Workloads that have no pods in the input, followed by the pods that they would get."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from pydantic import Field

from headrace.errors import HeadraceError
from headrace.kube.objects.selectors import equalities, label_selector
from headrace.kube.objects.validation import Findings, Shape, salvage
from headrace.manifests.entries import Entry, make_entry
from headrace.manifests.files import MAX_FILE_BYTES
from headrace.manifests.ownership import Ownership
from headrace.manifests.references import reference_to
from headrace.manifests.remarks import Remarks
from headrace.manifests.workloads import WORKLOAD_KINDS, Workload

MAX_EXPANDED_PODS = 100_000
# No more than a dump of those pods may hold.
MAX_EXPANDED_BYTES = MAX_FILE_BYTES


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
