"""The kinds that own pods: their table, their reader, and references to them."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial

from pydantic import Field, StrictBool

from headrace.kube.objects import gangs
from headrace.kube.objects.annotations import (
    KAI_MIN_MEMBER,
    VOLCANO_MIN_MEMBER,
    StatedMinimum,
    annotated,
)
from headrace.kube.objects.metadata import (
    DEFAULT_NAMESPACE,
    Count,
    DatedMetadata,
    JobMetadata,
    Name,
    name_in_label,
    overruled,
    settings_of,
)
from headrace.kube.objects.native_policy import job_scheduling
from headrace.kube.objects.time_limits import owner_deadline_s, with_time_limits
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas.groups import MAX_SUBGROUPS, Gang, Owner, Wishes, Workload

CACHED_OWNERS = 4096
VOLCANO_SCHEDULER = "volcano"


@dataclass(frozen=True, slots=True)
class OwnerKind:
    kind: str
    group: str
    versions: tuple[str, ...]
    """In order of preference."""
    _: KW_ONLY
    gang: Callable[[Raw, Findings], Gang] | None = None
    """None makes each pod a job of its own."""
    transparent: bool = False
    """It leaves grouping to the next owner down."""
    priority_class: str = "train"
    """For pods that name none. A transparent owner has no say."""
    priority_class_label: str | None = None
    """The kind's own label for the class, which wins over the usual one."""
    mark: str | None = None
    """A label on everything below it, where other owners stand between it and its pods."""
    through: tuple[str, ...] = ()
    """The other collections that own pods of its gangs."""
    pods_annotate_subgroups: bool = False
    """Its pods' topology annotations are about their subgroup, and not the whole job."""

    @property
    def collection(self) -> str:
        return f"{self.kind}.{self.group}"

    @property
    def from_crd(self) -> bool:
        # Kubernetes requires a dot in the group of every CRD.
        return "." in self.group


_KUBEFLOW = "kubeflow.org"
_VOLCANO = "batch.volcano.sh"
_KNATIVE = "serving.knative.dev"
_ray = partial(
    OwnerKind,
    group="ray.io",
    versions=("v1", "v1alpha1"),
    priority_class_label="ray.io/priority-class-name",
)

_TABLE = (
    OwnerKind("Job", "batch", ("v1",)),
    OwnerKind("Job", _VOLCANO, ("v1alpha1",)),
    OwnerKind("CronJob", "batch", ("v1",), transparent=True),
    OwnerKind("Deployment", "apps", ("v1",), priority_class="inference"),
    OwnerKind("ReplicaSet", "apps", ("v1",)),
    OwnerKind("StatefulSet", "apps", ("v1",)),
    OwnerKind("PyTorchJob", _KUBEFLOW, ("v1",), gang=gangs.pytorch_job),
    OwnerKind("TFJob", _KUBEFLOW, ("v1",), gang=partial(gangs.training_job, "tf")),
    OwnerKind("XGBoostJob", _KUBEFLOW, ("v1",), gang=partial(gangs.training_job, "xgb")),
    OwnerKind("JAXJob", _KUBEFLOW, ("v1",), gang=partial(gangs.training_job, "jax")),
    OwnerKind("PaddleJob", _KUBEFLOW, ("v1",), gang=partial(gangs.training_job, "paddle")),
    OwnerKind("MXJob", _KUBEFLOW, ("v1",), gang=partial(gangs.training_job, "mx")),
    OwnerKind(
        "MPIJob",
        _KUBEFLOW,
        ("v2beta1", "v1"),
        gang=partial(gangs.training_job, "mpi"),
        mark="training.kubeflow.org/job-name",
        through=("Job.batch",),
    ),
    OwnerKind("Notebook", _KUBEFLOW, ("v1", "v1beta1"), priority_class="build"),
    OwnerKind("TrainJob", "trainer.kubeflow.org", ("v1alpha1",), transparent=True),
    _ray("RayCluster", gang=gangs.ray_cluster, pods_annotate_subgroups=True),
    _ray("RayJob", transparent=True),
    _ray("RayCronJob", transparent=True),
    _ray("RayService", transparent=True),
    OwnerKind(
        "JobSet",
        "jobset.x-k8s.io",
        ("v1alpha2",),
        gang=gangs.job_set,
        mark=gangs.REPLICATED_JOB_LABEL,
        through=("Job.batch",),
    ),
    OwnerKind(
        "LeaderWorkerSet",
        "leaderworkerset.x-k8s.io",
        ("v1",),
        gang=gangs.leader_worker_set,
        mark="leaderworkerset.sigs.k8s.io/name",
        through=("StatefulSet.apps",),
    ),
    OwnerKind("DisaggregatedSet", "disaggregatedset.x-k8s.io", ("v1",), transparent=True),
    OwnerKind("Service", _KNATIVE, ("v1",), transparent=True),
    OwnerKind("Configuration", _KNATIVE, ("v1",), transparent=True),
    OwnerKind(
        "Revision",
        _KNATIVE,
        ("v1",),
        gang=gangs.knative_revision,
        priority_class="inference",
        mark="serving.knative.dev/revision",
        through=("Deployment.apps", "ReplicaSet.apps"),
    ),
    OwnerKind("Workflow", "argoproj.io", ("v1alpha1",), transparent=True),
)
OWNER_KINDS = {kind.collection: kind for kind in _TABLE}

_MARKS = frozenset(kind.mark for kind in _TABLE if kind.mark)


class OwnerReference(Shape):
    api_version: Name = ""
    kind: Name = Field(min_length=1)
    name: Name = Field(min_length=1)
    uid: Name = ""
    controller: StrictBool = False


class OwnedMetadata(DatedMetadata):
    owner_references: tuple[OwnerReference, ...] = ()


def controller_reference(references: Iterable[OwnerReference]) -> OwnerReference | None:
    return next((each for each in references if each.controller), None)


def controller(metadata: OwnedMetadata, former: OwnerReference | None = None) -> Owner | None:
    """`former` stands for it if there is none."""
    if (found := controller_reference(metadata.owner_references) or former) is None:
        return None
    marked = not metadata.labels.keys().isdisjoint(_MARKS)
    return _owner(found.api_version, found.kind, found.name, found.uid, marked)


@lru_cache(maxsize=CACHED_OWNERS)
def _owner(api_version: str, kind: str, name: str, uid: str, marked: bool) -> Owner:
    group = api_version.rpartition("/")[0]
    collection = f"{kind}.{group}" if group else kind
    known = OWNER_KINDS.get(collection)
    # Watches run apart: without the mark, a JobSet's pod seen before its Job would start alone.
    makes_gangs = known is not None and (known.gang is not None or (marked and not known.from_crd))
    # A LeaderWorkerSet's workers outlive their leader for a moment, and must not start without it.
    makes_gangs |= marked and collection == "Pod"
    return Owner(collection=collection, name=name, uid=uid, makes_gangs=makes_gangs)


class WorkloadMetadata(JobMetadata, OwnedMetadata):
    pass


class JobStatus(Shape):
    succeeded: Count = 0


def read_workload(kind: OwnerKind, raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(WorkloadMetadata, raw, findings, "metadata")
    settings = settings_of(metadata, findings)
    deadline_s = owner_deadline_s(raw, findings)
    settings = with_time_limits(settings, raw, metadata.labels, deadline_s, findings)
    if kind.priority_class_label:
        own_class = name_in_label(metadata.labels, kind.priority_class_label, findings)
        settings = overruled(settings, priority_class=own_class)
    is_job = kind.collection == "Job.batch"
    gang, settings = _gang_and_settings(kind, raw, settings, findings)
    if gang and kind.gang:
        gang = gang.model_copy(update={"pod_owners": (kind.collection, *kind.through)})
    part = name_in_label(metadata.labels, gangs.REPLICATED_JOB_LABEL, findings) if is_job else None
    slim = Workload(
        source=kind.collection,
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        created_ms=metadata.created_ms,
        wishes=settings,
        owner=controller(metadata),
        gang=gang,
        transparent=kind.transparent,
        default_priority_class=None if kind.transparent else kind.priority_class,
        succeeded=_succeeded(raw, part) if is_job and not metadata.deletion_timestamp else None,
        part=part,
        pods=validate(gangs.JobSpec, raw, Findings(), "spec").pods if part else None,
        scheduler_names=_scheduler_names(raw) if kind.group in (_VOLCANO, _KUBEFLOW) else None,
        problem=findings.any_fault,
    )
    return within_limit(slim, slim.problem, lambda why: [{"problem": why, "gang": Gang()}])


def _gang_and_settings(
    kind: OwnerKind, raw: Raw, settings: Wishes, findings: Findings
) -> tuple[Gang | None, Wishes]:
    """An owner that is no gang by its kind may still ask to be one."""
    if kind.gang or kind.transparent:
        gang = kind.gang(raw, findings) if kind.gang else None
        read = [KAI_MIN_MEMBER] if gang and gang.min_subgroups is not None else []
        return gang, annotated(settings, raw, findings, read)
    gang, settings = None, annotated(settings, raw, findings, (KAI_MIN_MEMBER, VOLCANO_MIN_MEMBER))
    if kind.collection == "Job.batch":
        gang, settings = job_scheduling(raw, settings, findings)
    stated = validate(StatedMinimum, raw, findings, "metadata.annotations")
    minimum = int(stated.kai_minimum or stated.volcano_minimum or 1)
    if minimum > (gang.min_member if gang else 1):
        # A Job's pods need one another. Replicas of anything else work singly once they run.
        gang = Gang(min_member=minimum, runs_in_part=kind.kind != "Job" or None)
    return gang, settings


class ScheduledBy(Shape):
    scheduler_name: Name = ""


class RoleTemplate(Shape):
    spec: ScheduledBy = ScheduledBy()


class Role(Shape):
    template: RoleTemplate = RoleTemplate()


def _scheduler_names(raw: Raw) -> tuple[str, ...] | None:
    """Of a Volcano Job's tasks or a Kubeflow job's replicas, as they are in Volcano's mode."""
    spec, roles = raw.get("spec"), list[object]()
    for key, value in spec.items() if isinstance(spec, dict) else ():
        if key == "tasks" and isinstance(value, list):
            roles += value
        elif str(key).endswith("ReplicaSpecs") and isinstance(value, dict):
            roles += value.values()
    default = validate(ScheduledBy, raw, Findings(), "spec").scheduler_name or VOLCANO_SCHEDULER
    read = (validate(Role, {"role": each}, Findings(), "role") for each in roles[:MAX_SUBGROUPS])
    return tuple(sorted({each.template.spec.scheduler_name or default for each in read})) or None


def _succeeded(raw: Raw, part: str | None) -> int | None:
    """Left out where no gang could wait for them, since each change is an event in the log."""
    if not part and validate(gangs.JobSpec, raw, Findings(), "spec").parallelism <= 1:
        return None
    return validate(JobStatus, raw, Findings(), "status").succeeded or None
