"""Owners of pods, read as their row of the table says."""

from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, name_in_label
from headrace.kube.objects.owners import OwnedMetadata, OwnerKind, controller
from headrace.kube.objects.reading import Reading, within_limit
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage
from headrace.kube.objects.wishes import TopologyAnnotations, annotated_rule, overruled, wishes
from headrace_schemas.groups import Gang, Workload


class WorkloadMetadata(OwnedMetadata):
    annotations: TopologyAnnotations | None = None


class RawWorkload(Shape):
    metadata: WorkloadMetadata


def read_workload(kind: OwnerKind, raw: Raw) -> Reading:
    findings = Findings()
    metadata = salvage(RawWorkload, raw, findings).metadata
    wished = wishes(metadata.labels, annotated_rule(metadata.annotations, findings), findings)
    if kind.priority_class_label:
        own_class = name_in_label(metadata.labels, kind.priority_class_label, findings)
        wished = overruled(wished, priority_class=own_class)
    slim = Workload(
        source=kind.collection,
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        created_ms=metadata.created_ms,
        wishes=wished,
        owner=controller(metadata),
        gang=kind.gang(raw, findings) if kind.gang else None,
        transparent=kind.transparent,
        default_priority_class=None if kind.transparent else kind.priority_class,
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, _smaller_forms)


def _smaller_forms(workload: Workload, problem: str) -> list[Workload]:
    return [workload.model_copy(update={"problem": problem, "gang": Gang()})]
