"""What controllers would have done: completed owner references, and made workloads' pods."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from pydantic import Field, StrictBool

from headrace.errors import HeadraceError
from headrace.kube.objects.metadata import Condition, Count, Metadata
from headrace.kube.objects.owners import OWNER_KINDS
from headrace.kube.objects.selectors import LabelSelector, equalities, label_selector
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage
from headrace.manifests.entries import (
    MAX_FILE_BYTES,
    Entry,
    Remarks,
    lookup,
    make_entry,
    no_pods_made,
)
from headrace.manifests.kinds import recognise
from headrace_schemas import Requirement
from headrace_schemas.rules import Selector

_Index = Mapping[tuple[str, str, str], Entry]

TEMPLATE_HASH_LABEL = "pod-template-hash"

_JOB_PREFIX = "batch.kubernetes.io/"
_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")

REPLICA_SET = "ReplicaSet"

MAX_EXPANDED_PODS = 100_000
# No more than a dump of those pods may hold.
MAX_EXPANDED_BYTES = MAX_FILE_BYTES


def reference_to(owner: Entry) -> Raw:
    return {
        "apiVersion": owner.source.api_version,
        "kind": owner.source.api_kind,
        "name": owner.name,
        "uid": owner.uid,
    }


def resolve_references(entries: Sequence[Entry]) -> list[Entry]:
    index = {entry.identity: entry for entry in entries}
    return [_resolved(entry, index) for entry in entries]


def note_childless_owners(entries: Sequence[Entry], remarks: Remarks) -> None:
    """Whoever wrote an owner by hand, and nothing below it, expects pods that we do not make."""
    owners = {str(each.get("uid")) for entry in entries for each in _references(entry)}
    for entry in entries:
        unexpanded = entry.kind in OWNER_KINDS and entry.kind not in WORKLOAD_KINDS
        if unexpanded and entry.hand_written and entry.uid not in owners:
            remarks.notes.append(no_pods_made(entry.file, entry.source.api_kind))


def _references(entry: Entry) -> list[Raw]:
    """Empty if they are malformed, which the object's reader reports."""
    listed = lookup(entry.raw, "metadata", "ownerReferences")
    if isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        return listed
    return []


def _resolved(entry: Entry, index: _Index) -> Entry:
    references = [_completed(each, entry, index) for each in _references(entry)]
    if not references:
        return entry
    if entry.hand_written and not any("controller" in each for each in references):
        references[0] = references[0] | {"controller": True}
    metadata = entry.raw["metadata"] | {"ownerReferences": references}
    return replace(entry, raw=entry.raw | {"metadata": metadata})


def _completed(reference: Raw, child: Entry, index: _Index) -> Raw:
    kind, name = reference.get("kind"), reference.get("name")
    if not (isinstance(kind, str) and isinstance(name, str)):
        return reference
    meant = recognise(kind, reference.get("apiVersion"))
    if meant is None or meant.source is None or meant.source.api_kind != kind:
        return reference
    owner = index.get((meant.source.kind, child.namespace, name))
    if owner is None:
        above = _deployment_above(name, child, index) if kind == "ReplicaSet" else None
        return reference | (
            reference_to(above) if above else {"apiVersion": meant.source.api_version}
        )
    # Two stated UIDs that differ mean that the owner was deleted and made again.
    uid = owner.uid if owner.hand_written else reference.get("uid") or owner.uid
    return reference | reference_to(owner) | {"uid": uid}


def _deployment_above(replica_set: str, pod: Entry, index: _Index) -> Entry | None:
    """Dumps often leave ReplicaSets out, but a Deployment names each after itself."""
    deployment, _, revision = replica_set.rpartition("-")
    if revision != lookup(pod.raw, "metadata", "labels", TEMPLATE_HASH_LABEL):
        return None
    return index.get(("Deployment.apps", pod.namespace, deployment))


@dataclass(frozen=True, slots=True)
class Workload:
    """What a controller would do for an object that has no pods yet."""

    count: int
    selector: LabelSelector | None
    """How it would know its pods by their labels."""
    labels: dict[str, str]
    """Added to the template's."""
    index_label: str | None = None


class _JobSpec(Shape):
    parallelism: Count = 1
    completions: Count | None = None
    completion_mode: str = ""
    suspend: StrictBool = False
    manual_selector: StrictBool = False
    selector: LabelSelector | None = None


class _JobStatus(Shape):
    succeeded: Count = 0
    conditions: tuple[Condition, ...] = ()


class _Job(Shape):
    metadata: Metadata
    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()


def _read_job(raw: Raw, findings: Findings) -> Workload:
    job = salvage(_Job, raw, findings)
    index_label = (
        _JOB_PREFIX + "job-completion-index" if job.spec.completion_mode == "Indexed" else None
    )
    if job.spec.manual_selector:
        return Workload(_active_pods(job), job.spec.selector, {}, index_label)
    own = {"job-name": job.metadata.name, "controller-uid": job.metadata.uid}
    labels = own | {_JOB_PREFIX + key: value for key, value in own.items()}
    by_name = LabelSelector.model_validate({"matchLabels": {"job-name": job.metadata.name}})
    return Workload(_active_pods(job), job.spec.selector or by_name, labels, index_label)


def _active_pods(job: _Job) -> int:
    spec, status = job.spec, job.status
    ended = any(each.type in _JOB_ENDINGS and each.status == "True" for each in status.conditions)
    if ended or spec.suspend or job.metadata.deletion_timestamp:
        return 0
    if spec.completions is None:
        # With no target, the first success means that the work is done.
        return 0 if status.succeeded else spec.parallelism
    return max(0, min(spec.parallelism, spec.completions - status.succeeded))


class _DeploymentSpec(Shape):
    replicas: Count = 1
    selector: LabelSelector | None = None


class _Deployment(Shape):
    metadata: Metadata
    spec: _DeploymentSpec = _DeploymentSpec()


def _read_deployment(raw: Raw, findings: Findings) -> Workload:
    deployment = salvage(_Deployment, raw, findings)
    metadata, spec = deployment.metadata, deployment.spec
    count = 0 if metadata.deletion_timestamp else spec.replicas
    # Rules use this label only to tell one revision's pods from others, so any unique value serves.
    return Workload(count, spec.selector, {TEMPLATE_HASH_LABEL: metadata.uid})


# Each keeps its pods' template in `spec.template`.
WORKLOAD_KINDS: dict[str, Callable[[Raw, Findings], Workload]] = {
    "Job.batch": _read_job,
    "Deployment.apps": _read_deployment,
}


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
