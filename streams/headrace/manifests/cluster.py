"""The cluster that a set of files describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.kube.objects.kinds import SOURCES
from headrace.manifests.defaults import Defaults, with_volumes_claimed
from headrace.manifests.entries import Entry, collect_entries, make_entry
from headrace.manifests.expansion import expand_workloads
from headrace.manifests.files import read_documents
from headrace.manifests.ownership import REPLICA_SET
from headrace.manifests.priorities import PRIORITY_CLASS
from headrace.manifests.remarks import Remarks
from headrace.manifests.workloads import WORKLOAD_KINDS
from headrace_schemas.objects import AnyObject

_READERS = {source.api_kind: source.read for source in SOURCES}
_API_VERSIONS = {
    **{source.api_kind: source.api_version for source in SOURCES},
    **{kind: workload.api_version for kind, workload in WORKLOAD_KINDS.items()},
    REPLICA_SET: "apps/v1",
    PRIORITY_CLASS: "scheduling.k8s.io/v1",
}


@dataclass(frozen=True, slots=True)
class Manifests:
    objects: list[AnyObject]
    """In file order, followed by the namespaces that were only implied."""
    problems: list[str]
    """One line for each fault, naming the file, the object and the cause."""
    notes: list[str]
    """Worth telling the user, but no fault."""


def read_cluster(paths: Sequence[str], now_ms: int) -> Manifests:
    """Read files, folders and `-`. Raises `HeadraceError` if one is missing or cannot be parsed."""
    remarks = Remarks()
    entries = collect_entries(read_documents(paths, remarks), _API_VERSIONS, remarks)
    entries = expand_workloads(entries, remarks)
    defaults = Defaults(entries, now_ms, remarks)
    stored = [entry for entry in entries if entry.kind in _READERS]
    objects = []
    for entry in stored + _implied_namespaces(stored):
        slim, problem = _READERS[entry.kind](entry.raw)
        if problem:
            remarks.problems.append(entry.says(problem))
        objects.append(defaults.fill(entry, slim, problem))
    # A fault in a template is met once for each replica.
    return Manifests(
        objects=with_volumes_claimed(objects),
        problems=list(dict.fromkeys(remarks.problems)),
        notes=list(dict.fromkeys(remarks.notes)),
    )


def _implied_namespaces(entries: Sequence[Entry]) -> list[Entry]:
    declared = {entry.name for entry in entries if entry.kind == "Namespace"}
    used = {entry.namespace: entry.file for entry in entries if entry.namespace}
    return [
        make_entry(file, "Namespace", "", name, {})
        for name, file in used.items()
        if name not in declared
    ]
