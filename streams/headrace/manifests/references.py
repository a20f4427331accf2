"""Owner references, completed as a controller would have written them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.kube.objects.owners import OWNER_KINDS
from headrace.kube.objects.validation import Raw
from headrace.manifests.entries import Entry, lookup, no_pods_made
from headrace.manifests.recognition import recognise
from headrace.manifests.remarks import Remarks
from headrace.manifests.workloads import TEMPLATE_HASH_LABEL, WORKLOAD_KINDS

_Index = Mapping[tuple[str, str, str], Entry]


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
