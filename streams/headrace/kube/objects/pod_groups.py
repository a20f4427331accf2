"""The PodGroups of KAI-Scheduler, of scheduler-plugins (coscheduling) and of Volcano."""

import re
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, StrictBool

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
from headrace.kube.objects.validation import Findings, Raw, Reading, Shape, validate, within_limit
from headrace_schemas.groups import PodGroup, Subgroup, TopologyRule, Wishes

KAI = "PodGroup.scheduling.run.ai"
COSCHEDULING = "PodGroup.scheduling.x-k8s.io"
VOLCANO = "PodGroup.scheduling.volcano.sh"

RETRIES_FOREVER = -1
# Volcano fills this in for every group that names no queue.
VOLCANO_DEFAULT_QUEUE = "default"

_TRANSITION_NUMBER = re.compile(r"[0-9]{1,18}")

SubgroupName = Annotated[Name, Field(min_length=1)]


class Timestamps(Shape):
    started: AwareDatetime | None = Field(None, alias="kai.scheduler/last-start-timestamp")
    stale_since: AwareDatetime | None = Field(None, alias="kai.scheduler/stale-podgroup-timestamp")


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


def read_kai_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(KaiSpec, raw, findings, "spec")
    # A fault in a scheduler's own notes is no reason to hold up the job.
    stamps = validate(Timestamps, raw, Findings(), "metadata.annotations")
    conditions = validate(KaiStatus, raw, Findings(), "status").scheduling_conditions
    latest = max(conditions, key=lambda each: each.number, default=None)
    settings = overruled(
        settings_of(metadata, findings),
        queue=spec.queue,
        priority_class=spec.priority_class_name,
        preemptible=PREEMPTIBILITIES.get(spec.preemptibility),
        topology=_rule(spec.topology_constraint, "", "spec", findings),
    )
    failed_here = latest is not None and latest.node_pool == (settings.pool or DEFAULT_POOL_NAME)
    more = {
        "subgroups": _kai_subgroups(spec, findings),
        "marks_unschedulable": spec.mark_unschedulable,
        "gives_up": spec.scheduling_backoff != RETRIES_FOREVER and failed_here,
        "started_ms": epoch_ms(stamps.started),
        "stale_since_ms": epoch_ms(stamps.stale_since),
    }
    return _group(KAI, metadata, spec, settings, findings, **more)


def _kai_subgroups(spec: KaiSpec, findings: Findings) -> tuple[Subgroup, ...]:
    inherited = spec.topology_constraint.topology
    listed = [
        Subgroup(
            name=raw.name,
            min_member=max(raw.min_member, 1),
            parent=raw.parent or None,
            topology=_rule(
                raw.topology_constraint, inherited, f"spec.subGroups[{index}]", findings
            ),
        )
        for index, raw in enumerate(spec.sub_groups)
    ]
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


def read_coscheduling_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(GroupSpec, raw, findings, "spec")
    return _group(COSCHEDULING, metadata, spec, settings_of(metadata, findings), findings)


class NetworkTopology(Shape):
    mode: Literal["hard", "soft"] = "hard"


class VolcanoSpec(GroupSpec):
    min_task_member: dict[SubgroupName, Count] = Field(default_factory=dict)
    queue: Name = ""
    priority_class_name: Name = ""
    network_topology: NetworkTopology | None = None
    sub_group_policy: tuple[Shape, ...] = ()


def read_volcano_group(raw: Raw) -> Reading:
    findings = Findings()
    metadata = validate(JobMetadata, raw, findings, "metadata")
    spec = validate(VolcanoSpec, raw, findings, "spec")
    if spec.network_topology and spec.network_topology.mode == "hard":
        findings.note_unsupported(
            "spec.networkTopology is hard, and Volcano's HyperNodes are not supported"
        )
    if spec.sub_group_policy:
        findings.note_unsupported("spec.subGroupPolicy is set, and is not supported")
    settings = overruled(
        settings_of(metadata, findings),
        queue=None if spec.queue == VOLCANO_DEFAULT_QUEUE else spec.queue,
        priority_class=spec.priority_class_name,
    )
    return _group(VOLCANO, metadata, spec, settings, findings, subgroups=_tasks(spec, findings))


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


def _group(
    source: str,
    metadata: JobMetadata,
    spec: GroupSpec,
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
        min_member=max(spec.min_member, 1),
        problem=findings.any_fault,
        **more,
    )
    return within_limit(slim, slim.problem, lambda why: [{"problem": why, "subgroups": ()}])
