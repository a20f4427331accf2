"""What makes pods into jobs, and what protects them."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Model
from headrace_schemas.identity import Namespaced
from headrace_schemas.rules import Selector

MAX_SUBGROUPS = 256

Minimum = Annotated[int, Field(ge=0, le=2**31)]


class TopologyRule(Model):
    topology: str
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


class Subgroup(Model):
    name: str
    min_member: Minimum = 1
    """Counts only in a subgroup without children."""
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
    wishes: Wishes | None = None
    leader: bool = False
    """A master, launcher or head: placed first, and its job is nothing without it."""
    task_priority: int | None = None
    gang_size: Minimum | None = None
    """The size that its gang was made with, which its owner may have changed since."""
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
    marks_unschedulable: bool = True
    gives_up: bool = False
    """It is not tried again in this pool, having once been found unschedulable here."""
    started_ms: int | None = None
    stale_since_ms: int | None = None


class Gang(Model):
    """How an owner's pods form gangs."""

    min_member: Minimum = 1
    split_by: str | None = None
    """A pod label. Each of its values is a gang of its own."""
    min_member_by_part: dict[str, Minimum] = Field(default_factory=dict)
    """For values of that label, where it differs from `min_member`."""
    subgroups: Subgroups = ()
    subgroup_label: str | None = None
    """The pod label whose value is the name of its subgroup."""
    leader_first: bool = False
    """The other pods are created only once the leader runs, so it may start alone."""
    runs_in_part: bool | None = None
    """Its pods work without one another, so its minimum only counts for starting."""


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


class DisruptionBudget(Namespaced):
    """A PodDisruptionBudget. Amounts are a count or a percentage such as `"50%"`."""

    kind: Literal["DisruptionBudget"] = "DisruptionBudget"
    selector: Selector | None = None
    min_available: Annotated[str, Field(pattern=r"^[0-9]{1,10}%?$")] | None = None
    max_unavailable: Annotated[str, Field(pattern=r"^[0-9]{1,10}%?$")] | None = None
    allowed: int | None = None
    """From its status. Null if it has none, and then it is worked out from the pods."""
