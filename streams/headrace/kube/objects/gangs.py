"""For each kind of owner that makes gangs, how many pods a gang needs.

A minimum counts only pods that the controller creates without waiting for the others to run.
"""

import re
from collections.abc import Sequence
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import or_
from typing import Literal

from pydantic import AliasChoices, Field, StrictBool

from headrace.kube.objects.annotations import StatedMinimum
from headrace.kube.objects.metadata import (
    MAX_COUNT,
    MAX_LEVEL_CHARS,
    Count,
    Name,
    TopologyAnnotations,
    annotated_rule,
    in_key_order,
)
from headrace.kube.objects.validation import Findings, Raw, Shape, quote, validate
from headrace_schemas.groups import MAX_SUBGROUPS, Gang, Subgroup

REPLICA_TYPE_LABEL = "training.kubeflow.org/replica-type"
JOB_ROLE_LABEL = "training.kubeflow.org/job-role"
RAY_GROUP_LABEL = "ray.io/group"
RAY_HEAD_GROUP = "headgroup"
REPLICATED_JOB_LABEL = "jobset.sigs.k8s.io/replicatedjob-name"
GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
EXCLUSIVE_JOB_ANNOTATION = "alpha.jobset.sigs.k8s.io/exclusive-topology"
EXCLUSIVE_GROUP_ANNOTATION = "leaderworkerset.sigs.k8s.io/exclusive-topology"
MIN_SCALE_ANNOTATION = "autoscaling.knative.dev/min-scale"
MAX_REPLICATED_JOBS = 8192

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
    paddle_replica_specs: dict[Name, ReplicaSpec] | None = None
    mx_replica_specs: dict[Name, ReplicaSpec] | None = None
    mpi_replica_specs: dict[Name, ReplicaSpec] | None = None
    run_policy: RunPolicy = RunPolicy()
    elastic_policy: ElasticPolicy = ElasticPolicy()
    launcher_creation_policy: str = ""

    def replicas(self, framework: str, findings: Findings) -> dict[str, int]:
        """Keyed by role, in lower case as pods are labelled."""
        roles: dict[str, ReplicaSpec] = getattr(self, f"{framework}_replica_specs") or {}
        if not roles:
            findings.note_malformed(f"spec.{framework}ReplicaSpecs is missing or empty")
        replicas = {role.lower(): spec.replicas for role, spec in roles.items()}
        # Unlike every other role, MPI's workers are none unless their number is stated.
        if framework == "mpi" and (workers := roles.get("Worker")):
            replicas["worker"] *= "replicas" in workers.model_fields_set
        return replicas

    def least_pods(self, replicas: dict[str, int]) -> int:
        stated = self.run_policy.scheduling_policy.min_available, self.elastic_policy.min_replicas
        return next((each for each in stated if each is not None), sum(replicas.values()))


def training_job(framework: str, raw: Raw, findings: Findings) -> Gang:
    spec = validate(TrainingSpec, raw, findings, "spec")
    replicas = spec.replicas(framework, findings)
    pods = spec.least_pods(replicas)
    if spec.launcher_creation_policy != "WaitForWorkersReady":
        return Gang(min_member=_minimum(pods, findings))
    if not (workers := replicas.get("worker")):
        return Gang()
    minimum = _minimum(min(pods, workers), findings)
    # Apart, or the launcher would later count in the place of a worker.
    roles = Subgroup(name="launcher", min_member=0), Subgroup(name="worker", min_member=minimum)
    return Gang(min_member=minimum, subgroups=roles, subgroup_label=JOB_ROLE_LABEL)


def pytorch_job(raw: Raw, findings: Findings) -> Gang:
    spec = validate(TrainingSpec, raw, findings, "spec")
    replicas = spec.replicas("pytorch", findings)
    for role in sorted(replicas.keys() - {"master", "worker"}):
        findings.note_malformed(
            f"spec.pytorchReplicaSpecs has the role {quote(role)}, but takes only Master and Worker"
        )
    minimum = _minimum(spec.least_pods(replicas), findings)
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

    @property
    def pods(self) -> int:
        """That run at once."""
        return min(self.parallelism, self.completions)


class ExclusiveAnnotations(Shape):
    """Of a JobSet, of the template of one of its Jobs, and of that Job's pods."""

    exclusive_label: str = Field("", alias=EXCLUSIVE_JOB_ANNOTATION, max_length=MAX_LEVEL_CHARS)
    node_selector: object = Field(None, alias="alpha.jobset.sigs.k8s.io/node-selector")

    @property
    def followers_wait(self) -> bool:
        """Whether JobSet refuses a Job's other pods until index 0 has a node."""
        return bool(self.exclusive_label) and self.node_selector is None


class JobSetAnnotations(ExclusiveAnnotations, StatedMinimum):
    """KAI-Scheduler's minimum counts replicated jobs on a JobSet, and pods on a Job's template."""


class JobTemplateMetadata(Shape):
    annotations: JobSetAnnotations = JobSetAnnotations()


class JobTemplate(Shape):
    metadata: JobTemplateMetadata = JobTemplateMetadata()
    spec: JobSpec = JobSpec()


class Dependency(Shape):
    name: Name = ""
    status: Literal["Ready", "Complete"] = "Ready"


class ReplicatedJob(Shape):
    name: Name = Field(min_length=1)
    replicas: Count = 1
    template: JobTemplate = JobTemplate()
    depends_on: tuple[Dependency, ...] = ()

    @property
    def pods(self) -> int:
        """That it needs."""
        stated = self.template.metadata.annotations.kai_minimum
        return self.replicas * (self.template.spec.pods if stated is None else int(stated))

    def first_pods(self, of_set: ExclusiveAnnotations) -> int:
        """Those that are made before any has a node."""
        said = [a for a in (of_set, self.template.metadata.annotations) if a.exclusive_label]
        waits = said and all(each.followers_wait for each in said)
        return min(self.replicas, self.pods) if waits else self.pods


class StartupPolicy(Shape):
    startup_policy_order: Literal["InOrder", "AnyOrder"] = "AnyOrder"


class JobSetSpec(Shape):
    replicated_jobs: tuple[ReplicatedJob, ...] = Field((), max_length=MAX_REPLICATED_JOBS)
    startup_policy: StartupPolicy = StartupPolicy()

    def stages(self) -> list[list[ReplicatedJob]]:
        """Jobs are made together if they wait for the same things, directly or through others."""
        if self.startup_policy.startup_policy_order == "InOrder":
            return [[job] for job in self.replicated_jobs]
        stages: dict[int, list[ReplicatedJob]] = {}
        # For each status of each job, a bit for itself and for all that comes before it.
        implied: dict[tuple[str, str], int] = {}
        for index, job in enumerate(self.replicated_jobs):
            # JobSet admits only dependencies on earlier jobs.
            own = 1 << 2 * index
            awaited = reduce(or_, (implied.get((d.name, d.status), own) for d in job.depends_on), 0)
            stages.setdefault(awaited, []).append(job)
            # One without replicas has every status from the start.
            implied[job.name, "Ready"] = awaited | own if job.replicas else 0
            implied[job.name, "Complete"] = awaited | 3 * own if job.replicas else 0
        return list(stages.values())


def job_set(raw: Raw, findings: Findings) -> Gang:
    stages = validate(JobSetSpec, raw, findings, "spec").stages()
    annotations = validate(JobSetAnnotations, raw, findings, "metadata.annotations")
    is_split = len(stages) > 1
    minimums, first_pods, part_names = {}, {}, dict[str, str]()
    for stage in stages:
        part = stage[0].name if is_split else ""
        part_names |= {job.name: part for job in stage[1:] if is_split}
        minimums[part] = _minimum(sum(job.pods for job in stage), findings)
        if 0 < (first := sum(job.first_pods(annotations) for job in stage)) < minimums[part]:
            first_pods[part] = first
    if annotations.kai_minimum and len(stages) == 1 and not first_pods:
        listed = [
            Subgroup(name=job.name, min_member=_capped(job.pods, findings))
            for job in stages[0]
            if job.pods
        ]
        return Gang(
            subgroups=checked_subgroups(listed, "spec.replicatedJobs", findings),
            min_subgroups=min(int(annotations.kai_minimum), len(listed)),
            subgroup_label=REPLICATED_JOB_LABEL,
        )
    return Gang(
        min_member=minimums.pop("", 1),
        split_by=REPLICATED_JOB_LABEL if is_split else None,
        min_member_by_part=in_key_order(minimums),
        part_names=in_key_order(part_names) or None,
        first_pods_by_part=in_key_order(first_pods) or None,
    )


class GangAnnotations(Shape):
    exclusive_topology: str = Field("", alias=EXCLUSIVE_GROUP_ANNOTATION)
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
