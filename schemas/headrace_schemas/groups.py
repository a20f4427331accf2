"""What makes pods into jobs, and what protects them."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Amount, Model
from headrace_schemas.identity import Namespaced
from headrace_schemas.rules import Selector

MAX_SUBGROUPS = 256

Minimum = Annotated[int, Field(ge=0, le=2**31)]


class TopologyRule(Model):
    topology: str
    """Empty if there is no Topology, and `required` is just a node label."""
    required: str | None = None
    preferred: str | None = None


class Wishes(Model):
    """What a group, an owner or a pod says of its job. The first of them to say a thing wins."""

    queue: str | None = None
    project: str | None = None
    """Names the queue if nothing names one outright."""
    priority_class: str | None = None
    preemptible: bool | None = None
    topology: TopologyRule | None = None
    pool: str | None = None
    preemption_delay_ms: Amount | None = None
    """How long it waits before anybody is evicted for it."""
    stale_grace_ms: Amount | Literal[-1] | None = None
    """In the place of the policy's `stale_gang_grace_ms`."""
    time_limit_ms: Amount | None = None
    """How long it says that it runs. After that it may be evicted for a job that it delays."""
    deadline_ms: Amount | None = None
    """How long Kubernetes, an operator or Kueue lets it run. Of several, the shortest holds."""
    never_preempts: bool | None = None
    evicted_whole: bool | None = None
    """It loses all of its pods or none, even those above its minimum."""
    needs_group: bool | None = None
    """Its pods wait until they name a PodGroup."""
    unsupported: str | None = None
    """A request that cannot be honoured. Its pods then stay pending."""
    ignored: tuple[str, ...] | None = None
    """The fields of this one object that have no effect. Its pods are placed, and told of them."""


class Subgroup(Model):
    name: str
    min_member: Minimum = 1
    """Counts only in a subgroup without children."""
    min_subgroups: Minimum | None = None
    """How many of its children must have their minimum. Null is all of them."""
    parent: str | None = None
    topology: TopologyRule | None = None


# Free of duplicates, unknown parents and cycles.
Subgroups = Annotated[tuple[Subgroup, ...], Field(max_length=MAX_SUBGROUPS)]


class Reference(Model):
    """An object in the same namespace."""

    collection: str
    name: str


class Owner(Reference):
    uid: str
    makes_gangs: bool = False
    """Its pods cannot be placed until it has been seen."""


class Membership(Model):
    """What a pod itself says of its job."""

    group: Reference | None = None
    owner: Owner | None = None
    subgroup: str | None = None
    """Or, if the group has `parts`, which of those."""
    replica: str | None = None
    """Of that part. Each is a gang of its own."""
    wishes: Wishes | None = None
    leader: bool = False
    """A master, launcher or head: placed first, and its job is nothing without it."""
    task_priority: int | None = None
    gang_size: Minimum | None = None
    """The size that its gang was made with, which its owner may have changed since."""
    exclusive_label: str | None = None
    """It is a leader whose followers are made once it has a node, for its value of this label."""
    never_preempts: bool | None = None
    """Its `preemptionPolicy` is `Never`."""
    do_not_disrupt: bool | None = None
    """It asks autoscalers not to move it, and so is not moved for another job either."""
    eviction_fails_owner: bool | None = None
    """Its owner would fail as a whole if it were evicted, and so it never is."""


class Collected(Namespaced):
    """One model for objects of several API groups or kinds."""

    source: str
    """Such as `PodGroup.scheduling.run.ai` or `Job.batch`."""
    created_ms: int = 0
    wishes: Wishes = Wishes()
    problem: str | None = None
    """Why it could not be read in full. Its pods then stay pending."""

    @property
    def collection(self) -> str:
        return self.source


class PodGroup(Collected):
    kind: Literal["PodGroup"] = "PodGroup"
    min_member: Minimum = 1
    subgroups: Subgroups = ()
    min_subgroups: Minimum | None = None
    """How many of its topmost subgroups must have their minimum. Null is all of them."""
    parts: dict[str, Minimum] | None = None
    """If set, it is a list of separate groups, each with its minimum. 0 is as `basic`."""
    basic: bool | None = None
    """It only gives settings, and leaves grouping to its pods' owners."""
    priority: int | None = None
    owner: Owner | None = None
    """Of Volcano's groups, which are there before their pods."""
    marks_unschedulable: bool = True
    gives_up: bool = False
    """It is not tried again in this pool, having once been found unschedulable here."""
    started_ms: int | None = None
    stale_since_ms: int | None = None
    evicted_ms: int | None = None


class Gang(Model):
    """How an owner's pods form gangs."""

    min_member: Minimum = 1
    split_by: str | None = None
    """A pod label. Each of its values is a gang of its own."""
    min_member_by_part: dict[str, Minimum] = Field(default_factory=dict)
    """For values of that label, where it differs from `min_member`."""
    part_names: dict[str, str] | None = None
    """For values of that label whose pods join the gang of another value."""
    first_pods_by_part: dict[str, Minimum] | None = None
    """How many pods are made at once, where the rest wait for leaders to have their nodes."""
    pod_owners: tuple[str, ...] | None = None
    """The collections that own its pods. Other pods below it are no members. Null is any."""
    subgroups: Subgroups = ()
    min_subgroups: Minimum | None = None
    subgroup_label: str | None = None
    """The pod label whose value is the name of its subgroup."""
    leader_first: bool = False
    """The other pods are created only once the leader runs, so it may start alone."""
    runs_in_part: bool | None = None
    """Its pods work without one another, so its minimum only counts for starting."""

    def part_of(self, value: str | None) -> str:
        """The gang of the pods that have this value of `split_by`."""
        return (self.part_names or {}).get(value, value) if self.split_by and value else ""


class Workload(Collected):
    """An owner of pods, or of their owners."""

    kind: Literal["Workload"] = "Workload"
    owner: Owner | None = None
    gang: Gang | None = None
    """Null makes each pod a job of its own."""
    transparent: bool = False
    """It leaves grouping to the next owner down. Its wishes still count."""
    default_priority_class: str | None = None
    succeeded: Minimum | None = None
    """Of a Job's pods, by its status, which still counts those that have been deleted."""
    part: str | None = None
    """For a Job of a JobSet, the name of its replicated job."""
    pods: Minimum | None = None
    """For the same, how many it runs at once."""
    scheduler_names: tuple[str, ...] | None = None
    """Of its pods, for the kinds that may make none until a Volcano PodGroup is admitted."""


class DisruptionBudget(Namespaced):
    """A PodDisruptionBudget. Amounts are a count or a percentage such as `"50%"`."""

    kind: Literal["DisruptionBudget"] = "DisruptionBudget"
    selector: Selector | None = None
    min_available: Annotated[str, Field(pattern=r"^[0-9]{1,10}%?$")] | None = None
    max_unavailable: Annotated[str, Field(pattern=r"^[0-9]{1,10}%?$")] | None = None
    allowed: int | None = None
    """From its status. Null if it has none, and then it is worked out from the pods."""
