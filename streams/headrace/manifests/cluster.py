"""The cluster that a set of files describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.kube.objects.kinds import sources_for
from headrace.manifests.admission import admit, implied_classes
from headrace.manifests.defaults import Defaults, with_volumes_claimed
from headrace.manifests.entries import Entry, collect_entries, make_entry
from headrace.manifests.expansion import expand_workloads
from headrace.manifests.files import read_documents
from headrace.manifests.references import note_childless_owners, resolve_references
from headrace.manifests.remarks import Remarks
from headrace_schemas import Obstacle, Pod
from headrace_schemas.objects import AnyObject, Node


@dataclass(frozen=True, slots=True)
class Manifests:
    objects: list[AnyObject]
    """In file order, followed by the priority classes and namespaces that were only implied."""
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
    remarks, sources = Remarks(), sources_for(agents)
    entries = resolve_references(collect_entries(read_documents(paths, remarks), remarks))
    note_childless_owners(entries, remarks)
    entries = expand_workloads(entries, remarks)
    entries += implied_classes(entries)
    admitting = [entry for entry in entries if entry.kind not in sources]
    entries = admit(entries, remarks)
    defaults = Defaults(entries, now_ms, remarks)
    objects = []
    for entry in entries + _implied_namespaces(entries):
        slim, problem = sources[entry.kind].read(entry.raw)
        if problem:
            remarks.problems.append(entry.says(problem))
        if isinstance(slim, Node) and slim.gpu_problem:
            remarks.notes.append(entry.says(f"its GPUs are out of use: {slim.gpu_problem}"))
        if fault := entry.fault or (entry.made_from and entry.made_from.fault):
            slim = _held_back(slim, fault)
        objects.append(defaults.fill(entry, slim, problem))
    # A fault in a template is met once for each replica.
    return Manifests(
        objects=with_volumes_claimed(objects),
        problems=list(dict.fromkeys(remarks.problems)),
        notes=list(dict.fromkeys(remarks.notes)),
        admission_rules=[f"{entry.kind} {entry.name}" for entry in admitting],
    )


def _held_back(slim: AnyObject, fault: str) -> AnyObject:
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
