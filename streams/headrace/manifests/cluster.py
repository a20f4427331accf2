"""The cluster that a set of files describes, with the defaults that a real one would fill in."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import AwareDatetime, Field

from headrace.kube.cel.results import selector_results
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS, AgentSettings
from headrace.kube.objects.kinds import sources_for
from headrace.kube.objects.metadata import in_key_order
from headrace.kube.objects.storage import BETA_CLASS_ANNOTATION
from headrace.kube.objects.validation import Findings, Shape, validate
from headrace.manifests.admission import admit, implied_classes
from headrace.manifests.claims import expand_claims
from headrace.manifests.entries import (
    Entry,
    Remarks,
    collect_entries,
    lookup,
    make_entry,
    read_documents,
)
from headrace.manifests.workloads import expand_workloads, note_childless_owners, resolve_references
from headrace_schemas import NextJob, Node, Obstacle, Pod, Reservation, Volume, VolumeClaim
from headrace_schemas.groups import Collected
from headrace_schemas.objects import AnyObject
from headrace_schemas.queues import Queue

DEFAULT_MAX_PODS = 110
HOSTNAME_LABEL = "kubernetes.io/hostname"


@dataclass(frozen=True, slots=True)
class Manifests:
    objects: list[AnyObject]
    """In file order, followed by those that were only implied, and the selectors' results."""
    problems: list[str]
    """One line for each fault, naming the file, the object and the cause."""
    notes: list[str]
    """Worth telling the user, but no fault."""
    admission_rules: Sequence[str] = ()
    """The LimitRanges and RuntimeClasses, which leave their mark on new pods alone."""


def read_cluster(
    paths: Sequence[str], now_ms: int, agents: AgentSettings = DEFAULT_AGENTS
) -> Manifests:
    """Read files, folders and `-`. Raises `HeadraceError` if one is missing or cannot be parsed."""
    expressions: dict[str, str] = {}
    remarks, sources = Remarks(), sources_for(agents, expressions=expressions)
    entries = resolve_references(collect_entries(read_documents(paths, remarks), remarks))
    note_childless_owners(entries, remarks)
    entries = expand_claims(expand_workloads(entries, remarks), remarks)
    entries += implied_classes(entries)
    admitting = [entry for entry in entries if entry.kind not in sources]
    entries = admit(entries, remarks)
    defaults = _Defaults(entries, now_ms, remarks)
    objects = []
    for entry in entries + _implied_namespaces(entries):
        slim, problem = sources[entry.kind].read(entry.raw)
        if problem:
            remarks.problems.append(entry.describe(problem))
        if isinstance(slim, Node) and slim.gpu_problem:
            remarks.notes.append(entry.describe(f"its GPUs are out of use: {slim.gpu_problem}"))
        if isinstance(slim, Node) and slim.cordon_problem:
            remarks.notes.append(entry.describe(slim.cordon_problem))
        if fault := entry.fault or (entry.made_from and entry.made_from.fault):
            slim = _marked_malformed(slim, fault)
        objects.append(defaults.fill(entry, slim, problem))
    # A fault in a template is met once for each replica.
    return Manifests(
        objects=[*_with_volumes_claimed(objects), *selector_results(objects, expressions)],
        problems=list(dict.fromkeys(remarks.problems)),
        notes=list(dict.fromkeys(remarks.notes)),
        admission_rules=[f"{entry.kind} {entry.name}" for entry in admitting],
    )


def _marked_malformed(slim: AnyObject, fault: str) -> AnyObject:
    """Nothing is placed on the strength of an object that was not read as it was meant."""
    if isinstance(slim, Pod):
        obstacle = Obstacle(reason="Malformed", detail=fault)
        return slim.model_copy(
            update={"needs": slim.needs.model_copy(update={"obstacle": obstacle})}
        )
    takes_problem = "problem" in type(slim).model_fields
    return slim.model_copy(update={"problem": fault}) if takes_problem else slim


def _implied_namespaces(entries: Sequence[Entry]) -> list[Entry]:
    declared = {entry.name for entry in entries if entry.kind == "Namespace"}
    used = {entry.namespace: entry.file for entry in entries if entry.namespace}
    return [
        make_entry(file, "Namespace", "", name, {})
        for name, file in used.items()
        if name not in declared
    ]


class _ClassAnnotations(Shape):
    default: str = Field("", alias="storageclass.kubernetes.io/is-default-class")
    beta_default: str = Field("", alias="storageclass.beta.kubernetes.io/is-default-class")


class _ClassMetadata(Shape):
    creation_timestamp: AwareDatetime | None = None
    annotations: _ClassAnnotations = _ClassAnnotations()


class _Defaults:
    """What the API server, the kubelet and the volume controller would have filled in."""

    def __init__(self, entries: Sequence[Entry], now_ms: int, remarks: Remarks) -> None:
        # A millisecond apart, so that file order is age order and the last was created now.
        undated = [
            entry.identity
            for entry in reversed(entries)
            if lookup(entry.raw, "metadata", "creationTimestamp") is None
        ]
        self._created_ms = {identity: now_ms - age for age, identity in enumerate(undated)}
        self._storage_class = self._default_class(entries, remarks)

    def fill(self, entry: Entry, slim: AnyObject, problem: str | None) -> AnyObject:
        changes: dict[str, object] = {}
        match slim:
            case Pod() | Queue() | Collected() | Reservation() | NextJob() if (
                entry.identity in self._created_ms
            ):
                changes = {"created_ms": self._created_ms[entry.identity]}
            case Node() if entry.hand_written:
                changes = _for_node(entry, slim)
            case VolumeClaim():
                changes = self._for_claim(entry, slim)
            case Volume() if not problem and not lookup(entry.raw, "status", "phase"):
                changes = {"available": True}
        return slim.model_copy(update=changes) if changes else slim

    def _for_claim(self, entry: Entry, claim: VolumeClaim) -> dict[str, object]:
        changes: dict[str, object] = {}
        if claim.volume and (entry.hand_written or lookup(entry.raw, "status", "phase") == "Bound"):
            changes["bound"] = True
        # An empty name is a choice too: it asks for a volume of no class.
        classless = (
            lookup(entry.raw, "spec", "storageClassName") is None
            and lookup(entry.raw, "metadata", "annotations", BETA_CLASS_ANNOTATION) is None
        )
        if classless and (entry.hand_written or not claim.volume):
            changes["storage_class"] = self._storage_class
        return changes

    def _default_class(self, entries: Sequence[Entry], remarks: Remarks) -> str:
        """Of several defaults the newest wins, and then the first by name."""
        candidates = []
        for entry in entries:
            if entry.kind == "StorageClass":
                findings = Findings()
                metadata = validate(_ClassMetadata, entry.raw, findings, "metadata")
                if findings.any_fault:
                    remarks.problems.append(entry.describe(findings.any_fault))
                if "true" in (metadata.annotations.default, metadata.annotations.beta_default):
                    stated = metadata.creation_timestamp
                    filled_ms = self._created_ms.get(entry.identity, 0)
                    created_ms = stated.timestamp() * 1000 if stated else filled_ms
                    candidates.append((-created_ms, entry.name))
        return min(candidates)[1] if candidates else ""


def _for_node(entry: Entry, node: Node) -> dict[str, object]:
    changes: dict[str, object] = {"labels": in_key_order({HOSTNAME_LABEL: node.name} | node.labels)}
    status = lookup(entry.raw, "status")
    if lookup(lookup(status, "allocatable") or lookup(status, "capacity"), "pods") is None:
        changes["allocatable"] = in_key_order(node.allocatable | {"pods": DEFAULT_MAX_PODS})
    return changes


def _with_volumes_claimed(objects: Sequence[AnyObject]) -> list[AnyObject]:
    """A volume that a bound claim names must not be offered to a second claim."""
    claims = {each.volume: each for each in objects if isinstance(each, VolumeClaim) and each.bound}
    updated = []
    for each in objects:
        claim = claims.get(each.name) if isinstance(each, Volume) and each.available else None
        if claim is not None:
            bound = {"available": False, "claim": claim.key, "claim_uid": claim.uid}
            each = each.model_copy(update=bound)
        updated.append(each)
    return updated
