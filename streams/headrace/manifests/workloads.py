"""What controllers would have done: completed owner references, and made workloads' pods."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from pydantic import Field, StrictBool

from headrace.core.ledger.label_selectors import matches
from headrace.errors import HeadraceError
from headrace.kube.objects.metadata import Condition, Count, Metadata
from headrace.kube.objects.owners import OWNER_KINDS, JobStatus, OwnedMetadata, OwnerReference
from headrace.kube.objects.selectors import LabelSelector, equalities, label_selector
from headrace.kube.objects.validation import Findings, Raw, Shape, validate
from headrace.manifests.entries import (
    MAX_FILE_BYTES,
    Entry,
    Remarks,
    lookup,
    make_entry,
    no_pods_made,
)
from headrace.manifests.kinds import recognise
from headrace_schemas.rules import Selector

REPLICA_SET = "ReplicaSet"
TEMPLATE_HASH_LABEL = "pod-template-hash"
MAX_EXPANDED_PODS = 100_000
# No more than a dump of those pods may hold.
MAX_EXPANDED_BYTES = MAX_FILE_BYTES

_JOB_PREFIX = "batch.kubernetes.io/"
_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")

_Index = Mapping[tuple[str, str, str], Entry]


def _reference_to(owner: Entry) -> Raw:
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
        unexpanded = entry.kind in OWNER_KINDS and entry.kind not in _CONTROLLERS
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
    known = recognise(kind, reference.get("apiVersion"))
    if known is None or known.source is None or known.source.api_kind != kind:
        return reference
    owner = index.get((known.source.kind, child.namespace, name))
    if owner is None:
        above = _deployment_above(name, child, index) if kind == REPLICA_SET else None
        return reference | (
            _reference_to(above) if above else {"apiVersion": known.source.api_version}
        )
    # Two stated UIDs that differ mean that the owner was deleted and made again.
    uid = owner.uid if owner.hand_written else reference.get("uid") or owner.uid
    return reference | _reference_to(owner) | {"uid": uid}


def _deployment_above(replica_set: str, pod: Entry, index: _Index) -> Entry | None:
    """Dumps often leave ReplicaSets out, but a Deployment names each after itself."""
    deployment, _, revision = replica_set.rpartition("-")
    if revision != lookup(pod.raw, "metadata", "labels", TEMPLATE_HASH_LABEL):
        return None
    return index.get(("Deployment.apps", pod.namespace, deployment))


class _TemplateMetadata(Shape):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: object = None


class _Template(Shape):
    metadata: _TemplateMetadata = _TemplateMetadata()
    spec: object = None


class _DeploymentSpec(Shape):
    replicas: Count = 1
    selector: LabelSelector | None = None
    template: _Template | None = None


class _JobSpec(Shape):
    parallelism: Count = 1
    completions: Count | None = None
    completion_mode: str = ""
    suspend: StrictBool = False
    manual_selector: StrictBool = False
    selector: LabelSelector | None = None
    template: _Template | None = None


class _JobStatus(JobStatus):
    conditions: tuple[Condition, ...] = ()


@dataclass(frozen=True, slots=True)
class _DesiredPods:
    """What a controller would create for a workload that has no pods yet."""

    count: int
    template: _Template | None
    selector: LabelSelector | None
    """How it would know its pods by their labels."""
    labels: dict[str, str]
    """Added to the template's."""
    index_label: str | None = None


def _of_deployment(entry: Entry, findings: Findings) -> _DesiredPods:
    spec = validate(_DeploymentSpec, entry.raw, findings, "spec")
    # Rules use this label only to tell one revision's pods from others, so any unique value serves.
    labels = {TEMPLATE_HASH_LABEL: entry.uid}
    return _DesiredPods(spec.replicas, spec.template, spec.selector, labels)


def _of_job(entry: Entry, findings: Findings) -> _DesiredPods:
    spec = validate(_JobSpec, entry.raw, findings, "spec")
    active = _active_pods(spec, validate(_JobStatus, entry.raw, findings, "status"))
    index = _JOB_PREFIX + "job-completion-index" if spec.completion_mode == "Indexed" else None
    if spec.manual_selector:
        return _DesiredPods(active, spec.template, spec.selector, {}, index)
    own = {"job-name": entry.name, "controller-uid": entry.uid}
    labels = own | {_JOB_PREFIX + key: value for key, value in own.items()}
    by_name = LabelSelector.model_validate({"matchLabels": {"job-name": entry.name}})
    return _DesiredPods(active, spec.template, spec.selector or by_name, labels, index)


def _active_pods(spec: _JobSpec, status: _JobStatus) -> int:
    ended = any(each.type in _JOB_ENDINGS and each.status == "True" for each in status.conditions)
    if ended or spec.suspend:
        return 0
    if spec.completions is None:
        # With no target, the first success means that the work is done.
        return 0 if status.succeeded else spec.parallelism
    return max(0, min(spec.parallelism, spec.completions - status.succeeded))


_CONTROLLERS = {"Job.batch": _of_job, "Deployment.apps": _of_deployment}


class _Ownership:
    """Which workloads have pods in the input."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._owners: set[tuple[str, str, str]] = set()
        # The labels of pods whose workload is not known, by namespace and by each of their labels.
        self._orphans: dict[tuple[str, ...], list[dict[str, str]]] = defaultdict(list)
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
        listed = next((each for each in selector if each.operator == "In"), None)
        keys = [(listed.key, value) for value in listed.values] if listed else [()]
        orphans = (pod for key in keys for pod in self._orphans.get((namespace, *key), ()))
        return any(matches(selector, labels) for labels in orphans)

    def _add_pod(self, namespace: str, pod: OwnedMetadata) -> None:
        owners: list[OwnerReference] = []
        for owner in pod.owner_references:
            above = self._replica_sets.get((namespace, owner.name), ())
            owners += above if owner.kind == REPLICA_SET else [owner]
        self._owners.update((each.kind, namespace, each.name) for each in owners)
        if not owners:
            for label in ((), *pod.labels.items()):
                self._orphans[namespace, *label].append(pod.labels)


def _metadata(entry: Entry) -> OwnedMetadata:
    return validate(OwnedMetadata, entry.raw, Findings(), "metadata")


def expand_workloads(entries: Sequence[Entry], remarks: Remarks) -> list[Entry]:
    """Return the entries in order, with each workload's new pods after it."""
    if not any(entry.kind in _CONTROLLERS for entry in entries):
        return list(entries)
    ownership, wanted = _Ownership(entries), {}
    total, size = 0, 0
    for entry in entries:
        if entry.kind in _CONTROLLERS and (pods := _missing_pods(entry, ownership, remarks)):
            wanted[entry.identity] = pods
            total += pods.count
            size += pods.count * len(repr(pods.template))
            _check_limit(entry, total, MAX_EXPANDED_PODS, "")
            _check_limit(entry, size, MAX_EXPANDED_BYTES, " bytes")
    taken = {(entry.namespace, entry.name) for entry in entries if entry.kind == "Pod"}
    expanded: list[Entry] = []
    for entry in entries:
        expanded.append(entry)
        if entry.identity in wanted:
            expanded += _pods(entry, wanted[entry.identity], taken)
    return expanded


def _check_limit(entry: Entry, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        cause = f"brings the pods made from workloads to {amount:,}{unit}, over the limit of"
        raise HeadraceError(
            entry.describe(f"{cause} {limit:,}"), "Lower its replicas or parallelism."
        )


def _missing_pods(entry: Entry, ownership: _Ownership, remarks: Remarks) -> _DesiredPods | None:
    findings = Findings()
    terminating = validate(Metadata, entry.raw, findings, "metadata").deletion_timestamp
    pods = _CONTROLLERS[entry.kind](entry, findings)
    selector = label_selector(pods.selector, "spec.selector", findings)
    if findings.any_fault:
        remarks.problems.append(entry.describe(findings.any_fault))
        return None
    if terminating or not pods.count or ownership.owns_pods(entry):
        return None
    if pods.template is None:
        remarks.problems.append(entry.describe("spec.template is missing"))
        return None
    selector = selector or equalities(pods.template.metadata.labels)
    if selector and ownership.selects_pods(entry.namespace, selector):
        remarks.notes.append(
            entry.describe("not expanded, since pods in the input match its selector")
        )
        return None
    return pods


def _pods(owner: Entry, workload: _DesiredPods, taken: set[tuple[str, str]]) -> Iterator[Entry]:
    template = workload.template
    assert template is not None
    owners = [_reference_to(owner) | {"controller": True}]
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
