"""For each kind of owner that makes gangs, how many pods a gang needs.

A minimum counts only pods that the controller creates without waiting for the others to run.
"""

import re
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from pydantic import AliasChoices, Field, StrictBool

from headrace.kube.objects.metadata import (
    MAX_COUNT,
    Count,
    Name,
    TopologyAnnotations,
    annotated_rule,
)
from headrace.kube.objects.validation import Findings, Raw, Shape, quote, validate
from headrace_schemas.groups import MAX_SUBGROUPS, Gang, Subgroup

REPLICA_TYPE_LABEL = "training.kubeflow.org/replica-type"
RAY_GROUP_LABEL = "ray.io/group"
RAY_HEAD_GROUP = "headgroup"
REPLICATED_JOB_LABEL = "jobset.sigs.k8s.io/replicatedjob-name"
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
MIN_SCALE_ANNOTATION = "autoscaling.knative.dev/min-scale"

_SCALE = re.compile(r"[0-9]{1,10}")


def _capped(pods: int, findings: Findings) -> int:
    if pods > MAX_COUNT:
        findings.note_malformed(f"spec needs {pods:,} pods, over the limit of {MAX_COUNT:,}")
    return min(pods, MAX_COUNT)


def _minimum(pods: int, findings: Findings) -> int:
    return max(_capped(pods, findings), 1)


class ReplicaSpec(Shape):
    replicas: Count = 1


class SchedulingPolicy(Shape):
    min_available: Count | None = None


class RunPolicy(Shape):
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()


class ElasticPolicy(Shape):
    min_replicas: Count | None = None


class TrainingSpec(Shape):
    """Each of Kubeflow's kinds has just one of these mappings of roles."""

    pytorch_replica_specs: dict[Name, ReplicaSpec] | None = None
    tf_replica_specs: dict[Name, ReplicaSpec] | None = None
    xgb_replica_specs: dict[Name, ReplicaSpec] | None = None
    jax_replica_specs: dict[Name, ReplicaSpec] | None = None
    mpi_replica_specs: dict[Name, ReplicaSpec] | None = None
    run_policy: RunPolicy = RunPolicy()
    elastic_policy: ElasticPolicy = ElasticPolicy()
    launcher_creation_policy: str = ""

    def replicas(self, framework: str, findings: Findings) -> dict[str, int]:
        """Keyed by role, in lower case as pods are labelled."""
        roles: dict[str, ReplicaSpec] = getattr(self, f"{framework}_replica_specs") or {}
        if not roles:
            findings.note_malformed(f"spec.{framework}ReplicaSpecs is missing or empty")
        return {role.lower(): spec.replicas for role, spec in roles.items()}


def training_job(framework: str, raw: Raw, findings: Findings) -> Gang:
    spec = validate(TrainingSpec, raw, findings, "spec")
    replicas = spec.replicas(framework, findings)
    stated = spec.run_policy.scheduling_policy.min_available
    pods = sum(replicas.values()) if stated is None else stated
    if spec.launcher_creation_policy == "WaitForWorkersReady":
        pods -= replicas.get("launcher", 0)
    return Gang(min_member=_minimum(pods, findings))


def pytorch_job(raw: Raw, findings: Findings) -> Gang:
    spec = validate(TrainingSpec, raw, findings, "spec")
    replicas = spec.replicas("pytorch", findings)
    for role in sorted(replicas.keys() - {"master", "worker"}):
        findings.note_malformed(
            f"spec.pytorchReplicaSpecs has the role {quote(role)}, but takes only Master and Worker"
        )
    stated = (spec.run_policy.scheduling_policy.min_available, spec.elastic_policy.min_replicas)
    pods = next((each for each in stated if each is not None), sum(replicas.values()))
    minimum = _minimum(pods, findings)
    masters = min(replicas.get("master", 0), minimum)
    shares = {"master": masters, "worker": minimum - masters}
    return Gang(
        min_member=minimum,
        subgroups=tuple(
            Subgroup(name=role, min_member=share)
            for role, share in shares.items()
            if share or role in replicas
        ),
        subgroup_label=REPLICA_TYPE_LABEL,
    )


class TemplateMetadata(Shape):
    annotations: TopologyAnnotations | None = None


class Template(Shape):
    metadata: TemplateMetadata = TemplateMetadata()


class RayGroup(Shape):
    template: Template = Template()


class RayWorkers(RayGroup):
    group_name: Name = Field(min_length=1)
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = MAX_COUNT
    num_of_hosts: Count = 1
    # KubeRay has the first spelling, and KAI-Scheduler reads the second.
    suspend: StrictBool = Field(False, validation_alias=AliasChoices("suspend", "suspended"))

    def least_pods(self, autoscaled: bool) -> int:
        # The autoscaler edits `replicas`, which then says what is wanted and not what is needed.
        replicas = self.min_replicas or (0 if autoscaled else min(self.replicas, self.max_replicas))
        return 0 if self.suspend else replicas * self.num_of_hosts


class RaySpec(Shape):
    enable_in_tree_autoscaling: StrictBool = False
    head_group_spec: RayGroup = RayGroup()
    worker_group_specs: tuple[RayWorkers, ...] = ()


def ray_cluster(raw: Raw, findings: Findings) -> Gang:
    spec = validate(RaySpec, raw, findings, "spec")
    # Idle groups are listed too, since the autoscaler's pods may be seen before the new spec is.
    groups: list[tuple[str, int, RayGroup]] = [
        (RAY_HEAD_GROUP, 1, spec.head_group_spec),
        *(
            (each.group_name, each.least_pods(spec.enable_in_tree_autoscaling), each)
            for each in spec.worker_group_specs
        ),
    ]
    listed = [
        Subgroup(
            name=name,
            min_member=_capped(pods, findings),
            topology=annotated_rule(group.template.metadata.annotations, findings),
        )
        for name, pods, group in groups
    ]
    return Gang(
        min_member=_minimum(sum(each.min_member for each in listed), findings),
        subgroups=checked_subgroups(listed, "spec.workerGroupSpecs", findings),
        subgroup_label=RAY_GROUP_LABEL,
    )


class JobSpec(Shape):
    parallelism: Count = 1
    completions: Count = MAX_COUNT


class JobTemplate(Shape):
    spec: JobSpec = JobSpec()


class ReplicatedJob(Shape):
    name: Name = Field(min_length=1)
    replicas: Count = 1
    template: JobTemplate = JobTemplate()
    depends_on: tuple[Shape, ...] = ()

    @property
    def pods(self) -> int:
        return self.replicas * min(self.template.spec.parallelism, self.template.spec.completions)


class StartupPolicy(Shape):
    startup_policy_order: Literal["InOrder", "AnyOrder"] = "InOrder"


class JobSetSpec(Shape):
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: StartupPolicy = StartupPolicy()


def job_set(raw: Raw, findings: Findings) -> Gang:
    spec = validate(JobSetSpec, raw, findings, "spec")
    jobs = spec.replicated_jobs
    in_order = spec.startup_policy.startup_policy_order == "InOrder"
    if in_order or any(job.depends_on for job in jobs):
        minimums = {job.name: _minimum(job.pods, findings) for job in jobs}
        return Gang(
            split_by=REPLICATED_JOB_LABEL, min_member_by_part=dict(sorted(minimums.items()))
        )
    return Gang(min_member=_minimum(sum(job.pods for job in jobs), findings))


class GangAnnotations(Shape):
    exclusive_topology: str = Field("", alias="leaderworkerset.sigs.k8s.io/exclusive-topology")
    min_scale: str = Field("", alias=MIN_SCALE_ANNOTATION)
    older_min_scale: str = Field("", alias="autoscaling.knative.dev/minScale")


class LeaderWorkerTemplate(Shape):
    size: Count = 1


class LeaderWorkerSpec(Shape):
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()
    startup_policy: Literal["LeaderCreated", "LeaderReady"] = "LeaderCreated"


def leader_worker_set(raw: Raw, findings: Findings) -> Gang:
    spec = validate(LeaderWorkerSpec, raw, findings, "spec")
    annotations = validate(GangAnnotations, raw, findings, "metadata.annotations")
    return Gang(
        min_member=_minimum(spec.leader_worker_template.size, findings),
        split_by=GROUP_INDEX_LABEL,
        # With an exclusive topology, workers are made only once their leader's domain is known.
        leader_first=spec.startup_policy == "LeaderReady" or bool(annotations.exclusive_topology),
    )


def knative_revision(raw: Raw, findings: Findings) -> Gang:
    annotations = validate(GangAnnotations, raw, findings, "metadata.annotations")
    scale = annotations.min_scale or annotations.older_min_scale or "1"
    if not _SCALE.fullmatch(scale):
        findings.note_malformed(
            f"the annotation {MIN_SCALE_ANNOTATION} is {quote(scale)}, but should be a whole number"
        )
        return Gang()
    return Gang(min_member=_minimum(int(scale), findings), runs_in_part=True)


def checked_subgroups(
    subgroups: Sequence[Subgroup], path: str, findings: Findings
) -> tuple[Subgroup, ...]:
    """Return the subgroups, or none of them if they are not a tree."""
    if fault := _tree_fault(subgroups):
        findings.note_malformed(f"{path} {fault}")
        return ()
    return tuple(subgroups)


def _tree_fault(subgroups: Sequence[Subgroup]) -> str | None:
    if len(subgroups) > MAX_SUBGROUPS:
        return f"makes {len(subgroups):,} subgroups, over the limit of {MAX_SUBGROUPS}"
    parents: dict[str, list[str]] = {}
    for each in subgroups:
        if each.name in parents:
            return f"has two subgroups named {quote(each.name)}"
        parents[each.name] = [each.parent] if each.parent else []
    for each in subgroups:
        if each.parent and each.parent not in parents:
            return f"gives {quote(each.name)} the parent {quote(each.parent)}, which is not listed"
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        return f"has a cycle: {quote(error.args[1][0])} is its own ancestor"
    return None
