"""The PodGroups of KAI-Scheduler, scheduler-plugins (coscheduling), Volcano and Kubernetes."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, StrictBool

from headrace.kube.objects.annotations import (
    KAI_MIN_MEMBER,
    NO_HYPERNODES,
    VOLCANO_DEFAULT_QUEUE,
    VOLCANO_MIN_MEMBER,
    GraceMs,
    annotated,
    ignoring,
)
from headrace.kube.objects.gangs import checked_subgroups
from headrace.kube.objects.metadata import (
    DEFAULT_NAMESPACE,
    DEFAULT_POOL_NAME,
    MAX_LEVEL_CHARS,
    PREEMPTIBILITIES,
    Count,
    Int32,
    JobMetadata,
    Name,
    epoch_ms,
    overruled,
    settings_of,
)
from headrace.kube.objects.native_policy import GroupPolicy, Scheduling
from headrace.kube.objects.owners import WorkloadMetadata, controller
from headrace.kube.objects.quantities import DurationMs
from headrace.kube.objects.time_limits import with_time_limits
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas.groups import MAX_SUBGROUPS, PodGroup, Subgroup, TopologyRule, Wishes

KAI = "PodGroup.scheduling.run.ai"
COSCHEDULING = "PodGroup.scheduling.x-k8s.io"
VOLCANO = "PodGroup.scheduling.volcano.sh"
NATIVE = "PodGroup.scheduling.k8s.io"
NATIVE_WORKLOAD = "Workload.scheduling.k8s.io"

RETRIES_FOREVER = -1

_TRANSITION_NUMBER = re.compile(r"[0-9]{1,18}")

SubgroupName = Annotated[Name, Field(min_length=1)]


class Timestamps(Shape):
    started: AwareDatetime | None = Field(None, alias="kai.scheduler/last-start-timestamp")
    stale_since: AwareDatetime | None = Field(None, alias="kai.scheduler/stale-podgroup-timestamp")
    evicted: AwareDatetime | None = Field(None, alias="kai.scheduler/last-eviction-timestamp")


class SchedulingCondition(Shape):
    node_pool: str = ""
    transition_id: str = Field("", alias="transitionID")

    @property
    def number(self) -> int:
        return int(self.transition_id) if _TRANSITION_NUMBER.fullmatch(self.transition_id) else -1


class KaiStatus(Shape):
    scheduling_conditions: tuple[SchedulingCondition, ...] = ()


class TopologyConstraint(Shape):
    topology: Name = ""
    required_topology_level: str = Field("", max_length=MAX_LEVEL_CHARS)
    preferred_topology_level: str = Field("", max_length=MAX_LEVEL_CHARS)


class RawSubgroup(Shape):
    name: SubgroupName
    min_member: Count = 1
    min_sub_group: Count | None = None
    parent: Name = ""
    topology_constraint: TopologyConstraint = TopologyConstraint()


class GroupSpec(Shape):
    min_member: Count = 1


class KaiSpec(GroupSpec):
    queue: Name = ""
    priority_class_name: Name = ""
    preemptibility: Literal["", "preemptible", "non-preemptible"] = ""
    mark_unschedulable: StrictBool = True
    scheduling_backoff: Int32 = RETRIES_FOREVER
    topology_constraint: TopologyConstraint = TopologyConstraint()
    sub_groups: tuple[RawSubgroup, ...] = ()
    min_sub_group: Count | None = None
    preemption_delay: DurationMs | None = None
    staleness_grace_period: GraceMs | None = None


def read_kai_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(KaiSpec, raw, findings, "spec")
    # A fault in a scheduler's own notes is no reason to hold up the job.
    stamps = validate(Timestamps, raw, Findings(), "metadata.annotations")
    conditions = validate(KaiStatus, raw, Findings(), "status").scheduling_conditions
    latest = max(conditions, key=lambda each: each.number, default=None)
    settings = overruled(
        _settings(metadata, raw, findings),
        preemption_delay_ms=spec.preemption_delay,
        stale_grace_ms=spec.staleness_grace_period,
        queue=spec.queue,
        priority_class=spec.priority_class_name,
        preemptible=PREEMPTIBILITIES.get(spec.preemptibility),
        topology=_rule(spec.topology_constraint, "", "spec", findings),
    )
    failed_here = latest is not None and latest.node_pool == (settings.pool or DEFAULT_POOL_NAME)
    more = {
        "subgroups": _kai_subgroups(spec, findings),
        "min_subgroups": spec.min_sub_group if spec.sub_groups else None,
        "marks_unschedulable": spec.mark_unschedulable,
        "gives_up": spec.scheduling_backoff != RETRIES_FOREVER and failed_here,
        "started_ms": epoch_ms(stamps.started),
        "stale_since_ms": epoch_ms(stamps.stale_since),
        "evicted_ms": epoch_ms(stamps.evicted),
    }
    return _group(KAI, metadata, spec.min_member, settings, findings, **more)


def _kai_subgroups(spec: KaiSpec, findings: Findings) -> tuple[Subgroup, ...]:
    inherited = spec.topology_constraint.topology
    listed = [
        Subgroup(
            name=raw.name,
            min_member=raw.min_member,
            min_subgroups=raw.min_sub_group,
            parent=raw.parent or None,
            topology=_rule(
                raw.topology_constraint, inherited, f"spec.subGroups[{index}]", findings
            ),
        )
        for index, raw in enumerate(spec.sub_groups)
    ]
    children = Counter(raw.parent for raw in spec.sub_groups)
    wanted = {"spec": ("", spec.min_sub_group)} | {
        f"spec.subGroups[{index}]": (raw.name, raw.min_sub_group)
        for index, raw in enumerate(spec.sub_groups)
    }
    for path, (name, count) in wanted.items():
        if count and count > children[name]:
            findings.note_malformed(
                f"{path}.minSubGroup is {count}, but it has {children[name]} direct subgroups"
            )
    return checked_subgroups(listed, "spec.subGroups", findings)


def _rule(
    raw: TopologyConstraint, inherited: str, path: str, findings: Findings
) -> TopologyRule | None:
    required, preferred = raw.required_topology_level, raw.preferred_topology_level
    if topology := raw.topology or (inherited if required or preferred else ""):
        return TopologyRule(
            topology=topology, required=required or None, preferred=preferred or None
        )
    if required:
        findings.note_malformed(
            f"{path}.topologyConstraint requires a level, but names no topology"
        )
    return None


class SizedGroupSpec(GroupSpec):
    min_resources: dict[str, object] | None = None

    def noted_in(self, settings: Wishes) -> Wishes:
        # Room is judged by the pods themselves.
        return ignoring(settings, "spec.minResources") if self.min_resources else settings


class CoschedulingSpec(SizedGroupSpec):
    schedule_timeout_seconds: Int32 | None = None


def read_coscheduling_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(CoschedulingSpec, raw, findings, "spec")
    settings = spec.noted_in(_settings(metadata, raw, findings))
    if spec.schedule_timeout_seconds:
        settings = ignoring(settings, "spec.scheduleTimeoutSeconds")
    return _group(COSCHEDULING, metadata, spec.min_member, settings, findings)


class NetworkTopology(Shape):
    mode: Literal["hard", "soft"] = "hard"


class VolcanoSpec(SizedGroupSpec):
    min_task_member: dict[SubgroupName, Count] = Field(default_factory=dict)
    queue: Name = ""
    priority_class_name: Name = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[Shape, ...] = ()


def read_volcano_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(WorkloadMetadata, raw, findings, "metadata")
    spec = validate(VolcanoSpec, raw, findings, "spec")
    if spec.network_topology and spec.network_topology.mode == "hard":
        findings.note_unsupported(f"spec.networkTopology is hard, and {NO_HYPERNODES}")
    if spec.sub_group_policy:
        findings.note_unsupported("spec.subGroupPolicy is set, and is not supported")
    settings = overruled(
        spec.noted_in(_settings(metadata, raw, findings)),
        queue=None if spec.queue == VOLCANO_DEFAULT_QUEUE else spec.queue,
        priority_class=spec.priority_class_name,
    )
    if spec.network_topology and spec.network_topology.mode == "soft":
        settings = ignoring(settings, "spec.networkTopology")
    more = {"subgroups": _tasks(spec, findings), "owner": controller(metadata)}
    return _group(VOLCANO, metadata, spec.min_member, settings, findings, **more)


def _tasks(spec: VolcanoSpec, findings: Findings) -> tuple[Subgroup, ...]:
    total = sum(spec.min_task_member.values())
    # Volcano itself disregards the tasks' minimums when they add up to more than the group's.
    if not total or total > spec.min_member:
        return ()
    if total < spec.min_member:
        findings.note_unsupported(
            f"spec.minTaskMember adds up to {total} and spec.minMember is {spec.min_member}, "
            "and a minimum beyond those of the tasks is not supported"
        )
        return ()
    tasks = sorted(spec.min_task_member.items())
    listed = [Subgroup(name=name, min_member=minimum) for name, minimum in tasks]
    return checked_subgroups(listed, "spec.minTaskMember", findings)


class NativeGroupSpec(Scheduling):
    parent_composite_pod_group_name: Name = ""
    priority_class_name: Name = ""
    priority: Int32 = 0
    preemption_policy: Literal["", "PreemptLowerPriority", "Never"] = ""


def read_native_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(NativeGroupSpec, _as_today(raw), findings, "spec")
    if spec.parent_composite_pod_group_name:
        findings.note_unsupported(
            "spec.parentCompositePodGroupName is set, and CompositePodGroups are not supported"
        )
    minimum = (spec.scheduling_policy or GroupPolicy()).minimum("spec.schedulingPolicy", findings)
    settings = overruled(
        spec.over(_settings(metadata, raw, findings), "spec", findings),
        priority_class=spec.priority_class_name,
        never_preempts=spec.preemption_policy == "Never" or None,
    )
    is_basic = not (minimum or settings.topology or settings.evicted_whole)
    more = {"priority": spec.priority or None, "basic": is_basic or None}
    return _group(NATIVE, metadata, minimum, settings, findings, **more)


def _as_today(raw: Raw) -> Raw:
    """In v1alpha2 the disruption mode is a word."""
    match raw:
        case {"spec": {"disruptionMode": "Pod" | "PodGroup" as word} as spec}:
            return {"spec": {**spec, "disruptionMode": {"single" if word == "Pod" else "all": {}}}}
    return raw


class ListedGroup(Shape):
    name: Name = Field(min_length=1)
    policy: GroupPolicy = GroupPolicy()


class NativeWorkloadSpec(Shape):
    pod_groups: tuple[ListedGroup, ...] = Field((), max_length=MAX_SUBGROUPS)


def read_native_workload(raw: Raw) -> Reading:
    """Of Kubernetes 1.35, where it lists the groups. Later it only has templates for them."""
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    listed = validate(NativeWorkloadSpec, raw, findings, "spec").pod_groups
    minimums = {
        each.name: each.policy.minimum(f"spec.podGroups[{index}].policy", findings)
        for index, each in enumerate(listed)
    }
    settings = _settings(metadata, raw, findings)
    return _group(
        NATIVE_WORKLOAD, metadata, 1, settings, findings, parts=dict(sorted(minimums.items()))
    )


def _settings(metadata: JobMetadata, raw: Raw, findings: Findings) -> Wishes:
    # Controllers copy these from the owner, whose minimum is then in the group's spec.
    copied = KAI_MIN_MEMBER, VOLCANO_MIN_MEMBER
    settings = annotated(settings_of(metadata, findings), raw, findings, copied)
    return with_time_limits(settings, raw, metadata.labels, None, findings)


def _group(
    source: str,
    metadata: JobMetadata,
    minimum: int,
    settings: Wishes,
    findings: Findings,
    **more: Any,
) -> Reading:
    slim = PodGroup(
        source=source,
        namespace=metadata.namespace or DEFAULT_NAMESPACE,
        name=metadata.name,
        uid=metadata.uid,
        created_ms=metadata.created_ms,
        wishes=settings,
        min_member=max(minimum, 1),
        problem=findings.any_fault,
        **more,
    )
    return within_limit(slim, slim.problem, lambda why: [{"problem": why, "subgroups": ()}])
