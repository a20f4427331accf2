"""The kinds that stand for pods, and what each one's controller would create."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import StrictBool

from headrace.kube.objects.metadata import Condition, Count, Metadata
from headrace.kube.objects.selectors import LabelSelector
from headrace.kube.objects.validation import Findings, Raw, Shape, salvage

TEMPLATE_HASH_LABEL = "pod-template-hash"

_JOB_PREFIX = "batch.kubernetes.io/"
_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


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
