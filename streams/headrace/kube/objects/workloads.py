"""Owners of pods, read as their row of the table says."""

from headrace.kube.objects.gangs import REPLICATED_JOB_LABEL, JobSpec
from headrace.kube.objects.job_settings import (
    TopologyAnnotations,
    annotated_rule,
    overruled,
    wishes,
)
from headrace.kube.objects.metadata import DEFAULT_NAMESPACE, Count, name_in_label
from headrace.kube.objects.owners import OwnedMetadata, OwnerKind, controller
from headrace.kube.objects.reading import Reading, within_limit
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage
from headrace_schemas.groups import Gang, Workload


class WorkloadMetadata(OwnedMetadata):
    annotations: TopologyAnnotations | None = None


class RawWorkload(Shape):
    metadata: WorkloadMetadata


class JobStatus(Shape):
    succeeded: Count = 0


class RawJob(Shape):
    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


def read_workload(kind: OwnerKind, raw: Raw) -> Reading:
    findings = Findings()
    metadata = salvage(RawWorkload, raw, findings).metadata
    wished = wishes(metadata.labels, annotated_rule(metadata.annotations, findings), findings)
    if kind.priority_class_label:
        own_class = name_in_label(metadata.labels, kind.priority_class_label, findings)
        wished = overruled(wished, priority_class=own_class)
    is_job = kind.collection == "Job.batch"
    part = name_in_label(metadata.labels, REPLICATED_JOB_LABEL, findings) if is_job else None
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
        succeeded=_succeeded(raw, part) if is_job and not metadata.deletion_timestamp else None,
        part=part,
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, _smaller_forms)


def _succeeded(raw: Raw, part: str | None) -> int | None:
    """Left out where no gang could wait for them, since each change is an event in the log."""
    job = salvage(RawJob, raw, Findings())
    return (job.status.succeeded or None) if part or job.spec.parallelism > 1 else None


def _smaller_forms(workload: Workload, problem: str) -> list[Workload]:
    return [workload.model_copy(update={"problem": problem, "gang": Gang()})]
