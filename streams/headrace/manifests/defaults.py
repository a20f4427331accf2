"""What the API server, the kubelet and the volume controller would have filled in."""

from collections.abc import Sequence

from pydantic import AwareDatetime, Field

from headrace.kube.objects.storage import BETA_CLASS_ANNOTATION
from headrace.kube.objects.validation import Findings, Shape, salvage
from headrace.manifests.entries import Entry, lookup
from headrace.manifests.remarks import Remarks
from headrace_schemas import Node, Pod, Volume, VolumeClaim
from headrace_schemas.groups import Collected
from headrace_schemas.objects import AnyObject
from headrace_schemas.queues import Queue

DEFAULT_MAX_PODS = 110
HOSTNAME_LABEL = "kubernetes.io/hostname"


class _ClassAnnotations(Shape):
    default: str = Field("", alias="storageclass.kubernetes.io/is-default-class")
    beta_default: str = Field("", alias="storageclass.beta.kubernetes.io/is-default-class")


class _ClassMetadata(Shape):
    creation_timestamp: AwareDatetime | None = None
    annotations: _ClassAnnotations = _ClassAnnotations()


class _StorageClass(Shape):
    metadata: _ClassMetadata


class Defaults:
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
        match slim:
            case Pod() | Queue() | Collected():
                changes = self._age(entry)
            case Node() if entry.hand_written:
                changes = _for_node(entry, slim)
            case VolumeClaim():
                changes = self._for_claim(entry, slim)
            case Volume() if not problem and not lookup(entry.raw, "status", "phase"):
                changes = {"available": True}
            case _:
                changes = {}
        return slim.model_copy(update=changes) if changes else slim

    def _age(self, entry: Entry) -> dict[str, object]:
        created_ms = self._created_ms.get(entry.identity)
        return {} if created_ms is None else {"created_ms": created_ms}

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
                metadata = salvage(_StorageClass, entry.raw, findings).metadata
                if findings.any_fault:
                    remarks.problems.append(entry.says(findings.any_fault))
                if "true" in (metadata.annotations.default, metadata.annotations.beta_default):
                    stated = metadata.creation_timestamp
                    filled_ms = self._created_ms.get(entry.identity, 0)
                    created_ms = stated.timestamp() * 1000 if stated else filled_ms
                    candidates.append((-created_ms, entry.name))
        return min(candidates)[1] if candidates else ""


def _for_node(entry: Entry, node: Node) -> dict[str, object]:
    changes: dict[str, object] = {
        "labels": dict(sorted(({HOSTNAME_LABEL: node.name} | node.labels).items()))
    }
    status = lookup(entry.raw, "status")
    if lookup(lookup(status, "allocatable") or lookup(status, "capacity"), "pods") is None:
        changes["allocatable"] = dict(
            sorted({**node.allocatable, "pods": DEFAULT_MAX_PODS}.items())
        )
    return changes


def with_volumes_claimed(objects: Sequence[AnyObject]) -> list[AnyObject]:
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
