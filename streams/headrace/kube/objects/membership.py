"""What a pod says of the job that it belongs to."""

import re
from typing import Literal

from pydantic import AwareDatetime, Field

from headrace.kube.objects.annotations import LABEL_KEYS, annotated, ignoring
from headrace.kube.objects.disruptions import (
    DETACHED_ANNOTATION,
    SAFE_TO_EVICT_ANNOTATION,
    eviction_fails,
    read_detached,
)
from headrace.kube.objects.gangs import EXCLUSIVE_GROUP_ANNOTATION, ExclusiveAnnotations
from headrace.kube.objects.metadata import (
    MAX_LEVEL_CHARS,
    NO_SETTINGS,
    Int64,
    Name,
    TopologyAnnotations,
    annotated_rule,
    job_settings,
    name_in_label,
)
from headrace.kube.objects.owners import (
    OWNER_KINDS,
    OwnedMetadata,
    controller,
    controller_reference,
)
from headrace.kube.objects.pod_groups import COSCHEDULING, KAI, NATIVE, NATIVE_WORKLOAD, VOLCANO
from headrace.kube.objects.time_limits import Deadline, with_time_limits
from headrace.kube.objects.validation import Findings, Raw, Shape
from headrace_schemas.groups import Membership, Reference

SUBGROUP_LABEL = "kai.scheduler/subgroup-name"
TASK_PRIORITY_LABEL = "kai.scheduler/task-priority"
VOLCANO_TASK_KEY = "volcano.sh/task-spec"
YIELDS_TO_ANNOTATION = "headrace.io/yields-to"

_COSCHEDULING_LABELS = (
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "pod-group.scheduling.sigs.k8s.io/name",
)
_LEADER_LABELS = frozenset(
    (
        ("training.kubeflow.org/job-role", "master"),
        ("training.kubeflow.org/job-role", "launcher"),
        ("ray.io/node-type", "head"),
        ("leaderworkerset.sigs.k8s.io/worker-index", "0"),
    )
)
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_SIZE = re.compile(r"[1-9][0-9]{0,8}")


class PodAnnotations(TopologyAnnotations, ExclusiveAnnotations):
    kai_group: Name = Field("", alias="pod-group-name")
    volcano_group: Name = Field("", alias="scheduling.k8s.io/group-name")
    volcano_own_group: Name = Field("", alias="scheduling.volcano.sh/group-name")
    volcano_task: Name = Field("", alias=VOLCANO_TASK_KEY)
    volcano_task_priority: Name = Field("", alias="volcano.sh/task-priority")
    gang_size: Name = Field("", alias="leaderworkerset.sigs.k8s.io/size")
    group_label: str = Field("", alias=EXCLUSIVE_GROUP_ANNOTATION, max_length=MAX_LEVEL_CHARS)
    job_index: Name = Field("", alias="batch.kubernetes.io/job-completion-index")
    karpenter_do_not_disrupt: Name = Field("", alias="karpenter.sh/do-not-disrupt")
    karpenter_do_not_evict: Name = Field("", alias="karpenter.sh/do-not-evict")
    safe_to_evict: Name = Field("", alias=SAFE_TO_EVICT_ANNOTATION)
    detached: str = Field("", alias=DETACHED_ANNOTATION)
    yields_to: str = Field("", alias=YIELDS_TO_ANNOTATION, max_length=1024)

    @property
    def do_not_disrupt(self) -> bool:
        # Karpenter also takes a duration, which is honoured here for the pod's whole life.
        said = {self.karpenter_do_not_disrupt.lower(), self.karpenter_do_not_evict.lower()}
        return bool(said - {"", "false"}) or self.safe_to_evict.lower() == "false"


_NO_ANNOTATIONS = PodAnnotations()


class PodMetadata(OwnedMetadata):
    resource_version: Name = ""
    deletion_deadline: AwareDatetime | None = Field(None, alias="deletionTimestamp")
    deletion_grace_period_seconds: Int64 | None = None
    annotations: PodAnnotations | None = None


class SchedulingGroup(Shape):
    pod_group_name: Name = Field(min_length=1)


class WorkloadReference(Shape):
    name: Name = Field(min_length=1)
    pod_group: Name = Field(min_length=1)
    pod_group_replica_key: Name = ""


class MemberSpec(Deadline):
    priority_class_name: Name = ""
    preemption_policy: Literal["", "PreemptLowerPriority", "Never"] = ""
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadReference | None = None
    eviction_responders: tuple[Shape, ...] = ()


def membership(
    raw: Raw, metadata: PodMetadata, spec: MemberSpec, findings: Findings
) -> Membership | None:
    labels, annotations = metadata.labels, metadata.annotations or _NO_ANNOTATIONS
    group = _group(labels, annotations, spec, findings)
    # A pod that its Job has released for our eviction is that Job's until it is gone.
    detached = read_detached(annotations.detached)
    owner = controller(metadata, detached.released_by if detached else None)
    subgroup = name_in_label(labels, SUBGROUP_LABEL, findings)
    if group is not None and group.collection == VOLCANO:
        subgroup = annotations.volcano_task or name_in_label(labels, VOLCANO_TASK_KEY, findings)
    listed = spec.workload_ref if group and group.collection == NATIVE_WORKLOAD else None
    kind = OWNER_KINDS.get(owner.collection) if owner else None
    rule = None if kind and kind.pods_annotate_subgroups else annotated_rule(annotations, findings)
    settings = job_settings(labels, rule, findings, spec.priority_class_name)
    if metadata.annotations or not LABEL_KEYS.isdisjoint(labels):
        settings = annotated(settings, raw, findings)
        # It holds up this one pod, as its other faults do.
        if settings.unsupported:
            findings.note_unsupported(settings.unsupported)
            settings = settings.model_copy(update={"unsupported": None})
    settings = with_time_limits(settings, raw, labels, spec.active_deadline_seconds, findings)
    if spec.eviction_responders:
        settings = ignoring(settings, "spec.evictionResponders")
    if (native := spec.scheduling_group or spec.workload_ref) and not _is_native(group):
        field = "schedulingGroup" if isinstance(native, SchedulingGroup) else "workloadRef"
        settings = ignoring(settings, f"spec.{field}")
    never_preempts = spec.preemption_policy == "Never"
    leads_job = annotations.job_index == "0" and annotations.followers_wait
    leader = leads_job or not _LEADER_LABELS.isdisjoint(labels.items())
    exclusive_label = annotations.exclusive_label if leads_job else annotations.group_label
    rank = labels.get(TASK_PRIORITY_LABEL) or annotations.volcano_task_priority
    task_priority = int(rank) if rank and _INTEGER.fullmatch(rank) else None
    has_settings = settings is not NO_SETTINGS and settings != NO_SETTINGS
    reference = controller_reference(metadata.owner_references)
    fails_owner = eviction_fails(reference, labels, annotations.safe_to_evict)
    # Only a pod with an owner is ever moved, so the annotations of the rest say nothing.
    says_more = has_settings or leader or never_preempts or task_priority is not None
    if not (group or owner or subgroup or says_more or fails_owner):
        return None
    size = annotations.gang_size
    return Membership(
        group=group,
        owner=owner,
        subgroup=listed.pod_group if listed else subgroup,
        replica=(listed.pod_group_replica_key or None) if listed else None,
        wishes=settings if has_settings else None,
        leader=leader,
        task_priority=task_priority,
        gang_size=int(size) if _SIZE.fullmatch(size) else None,
        exclusive_label=exclusive_label if leader and exclusive_label else None,
        never_preempts=never_preempts or None,
        do_not_disrupt=annotations.do_not_disrupt or None,
        eviction_fails_owner=fails_owner or None,
    )


def _is_native(group: Reference | None) -> bool:
    return group is not None and group.collection in (NATIVE, NATIVE_WORKLOAD)


def _group(
    labels: dict[str, str], annotations: PodAnnotations, spec: MemberSpec, findings: Findings
) -> Reference | None:
    if annotations.kai_group:
        return Reference(collection=KAI, name=annotations.kai_group)
    for key in _COSCHEDULING_LABELS:
        if key in labels and (name := name_in_label(labels, key, findings)):
            return Reference(collection=COSCHEDULING, name=name)
    if name := annotations.volcano_group or annotations.volcano_own_group:
        return Reference(collection=VOLCANO, name=name)
    # Last, since the Job controller may give every pod one of these.
    if spec.scheduling_group:
        return Reference(collection=NATIVE, name=spec.scheduling_group.pod_group_name)
    if spec.workload_ref:
        return Reference(collection=NATIVE_WORKLOAD, name=spec.workload_ref.name)
    return None
