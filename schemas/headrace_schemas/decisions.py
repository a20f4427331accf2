"""The parts of a decision: what to place, and why the rest must wait."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Model
from headrace_schemas.devices import Geometry, Portion
from headrace_schemas.dra import ClaimAllocation

Reason = Literal[
    "PodSchedulingErrors",
    "OverLimit",
    "NonPreemptibleOverQuota",
    "QueueDoesNotExist",
    "InvalidQueue",
    "InvalidGroup",
    "NotReady",
    "WaitingForRoom",
    "HeldForAnother",
    "Gated",
    "VolumeNotReady",
    "ClaimNotReady",
    "BindFailed",
    "Unsupported",
    "Malformed",
    # From level 2.
    "NamespaceNotAllowed",
    "QueuePaused",
    "BudgetSpent",
]

Action = Literal[
    "allocate",
    "consolidate",
    "reclaim",
    "preempt",
    "evict_stale",
    "release",
    "partition",
    # From level 2. The group's job is the one that loses pods.
    "evict_for_reservation",
]

VictimRule = Literal[
    "backfill", "time_limit", "negative_priority", "stale_gang", "preempt", "consolidate"
]

Constraint = Literal[
    "Unreadable",
    "NodePool",
    "Cordoned",
    "NotReady",
    "Taint",
    "NodeSelector",
    "NodeAffinity",
    "Topology",
    "GpuProblem",
    "GpuUnreserved",
    "GpuDialect",
    "GpuPrice",
    "Gpus",
    "GpuFault",
    "GpuFilter",
    "GpuSlots",
    "GpuMemory",
    "GpuCores",
    "GpuExclusive",
    "GpuNuma",
    "GpuAgentChoice",
    "MigGeometry",
    "MpsMemory",
    "Partitioning",
    "ReservationSlot",
    "Devices",
    "Resource",
    "HostPort",
    "VolumeAffinity",
    "VolumeSupply",
    "StorageCapacity",
    "DiskConflict",
    "AttachLimit",
    "TopologySpread",
    "PodAffinity",
    "PodAntiAffinity",
    "OthersAntiAffinity",
    # From level 2, for any filter that is not listed here. The cause's subject is its own words.
    "Other",
]


class VolumeBinding(Model):
    """How to satisfy a claim that waits for its first consumer."""

    claim: str
    claim_uid: str
    volume: str | None = None
    """Null has one provisioned for the node."""


class QueueFigures(Model):
    """Thousandths of a GPU, millicores and bytes, at a decision's basis. -1 is unlimited."""

    name: str
    allocated: tuple[int, int, int]
    deserved: tuple[int, int, int]
    fair_share: tuple[int, int, int]


class Charge(Model):
    """What each of some pods cost, and whom, as a decision placed or evicted them."""

    job: str | None = None
    """Null for a pod that is a job of its own, whose id is `namespace/name/pod`."""
    queue: str | None = None
    """Null for another scheduler's pod."""
    priority: int
    preemptible: bool
    resources: dict[str, int]
    """By name, without zeros. `gpu` is in thousandths, and `cpu` in millicores."""
    gpus_by_model: dict[str, int] | None = None
    """Those of `gpu` whose model is known."""
    weighed: tuple[QueueFigures, ...] | None = None
    """For both sides of a reclaim: its queue, and then those above it."""


Position = Annotated[int, Field(ge=0)]


class Seat(Model):
    node: str
    cards: tuple[Position, ...] = ()
    portions: tuple[Portion, ...] | None = None
    """On nodes whose agent is told each container's cards."""
    claims: tuple[ClaimAllocation, ...] | None = None
    """One for each of the pod's ResourceClaims, in order, and then any for extended resources."""


class Bind(Seat):
    step: Literal["bind"] = "bind"
    pod: str
    uid: str
    charge: Position | None = None
    """Among the decision's `charges`. Null at format level 1."""
    volumes: tuple[VolumeBinding, ...] | None = None
    backfill_for: str | None = None
    """It borrows nodes of this job, which may evict it at any time. Only before engine 4."""
    yields_to: tuple[str, ...] | None = None
    """It is placed as a last resort, and is evicted when the first of these Reservations starts."""


class Hold(Seat):
    """Keep room for a pod until those that are leaving have left."""

    step: Literal["hold"] = "hold"
    pod: str
    uid: str
    charge: Position | None = None
    backfill_for: str | None = None


class Release(Model):
    """Give up the room that is held for a pod, or for the replacement of one that was moved."""

    step: Literal["release"] = "release"
    pod: str
    uid: str


class Evict(Model):
    step: Literal["evict"] = "evict"
    pod: str
    uid: str
    charge: Position | None = None
    move_to: Seat | None = None
    """Room to hold for its replacement."""
    rule: VictimRule | None = None
    """Why it may be evicted, if not by the group's `action`."""
    reservation: str | None = None
    """With `evict_for_reservation`, the one that has started."""


class Partition(Model):
    """Cut a node's cards anew, for the pods that room is held for there."""

    step: Literal["partition"] = "partition"
    node: str
    uid: str
    cards: tuple[Geometry, ...]
    """Of every card, with the slices that are in use."""


Step = Annotated[Bind | Hold | Release | Evict | Partition, Field(discriminator="step")]


class Group(Model):
    """Steps that the fold accepts together or not at all."""

    action: Action = "allocate"
    job: str = ""
    """The job that it is for. Once a group is refused, so are the job's later ones."""
    steps: tuple[Step, ...]
    joins_previous: bool | None = None
    """True if it is accepted or refused together with the group before it."""
    next_job: str | None = None
    """The NextJob that put its job ahead of all others."""

    def action_for(self, step: Evict) -> Action:
        """Its own, unless that victim goes under the rule of another."""
        if step.rule == "preempt" or step.rule == "consolidate":
            return step.rule
        return "evict_stale" if step.rule == "stale_gang" else self.action


class ReservedNodes(Model):
    """The nodes that a Reservation with a `count` has from now on."""

    reservation: str
    uid: str
    nodes: tuple[str, ...]


class Cause(Model):
    """How many nodes a constraint ruled out. A node counts once, for the first that it fails."""

    constraint: Constraint
    subject: str = ""
    """The resource, taint, port, claim or topology key concerned."""
    nodes: int
    needed: int | None = None
    most_free: int | None = None
    """The most that any of these nodes has. GPUs are in thousandths, and their memory in MiB."""


class Verdict(Model):
    """Why a pod has no place."""

    reason: Reason
    detail: str = ""
    """The part that changes only with the cause."""
    figures: str | None = None
    queue: str | None = None
    """The queue whose limit or quota is in the way: the job's own, or one above it."""
    causes: tuple[Cause, ...] = ()
    note: str | None = None
    """What stands in the way of evicting for it."""


class Deferral(Model):
    """Pods whose reason for waiting is new."""

    verdict: Verdict
    pods: tuple[str, ...]


class Bookmark(Model):
    """How far a review has got that takes more than one decision."""

    stage: int
    """The action that it has reached, or the giving of reasons. Only the engine knows which."""
    passed: dict[str, tuple[int, int, int, str, str, str]] = Field(default_factory=dict)
    """By queue, the place in serving order of the last job that has had its turn in this stage."""
    postponed: tuple[str, ...] = ()
    """Jobs that others could evict, and that therefore have their turns last."""
    notes: dict[str, str] = Field(default_factory=dict)
    """By job, what has been found to stand in the way of evicting for it."""
    began_ms: int
    effort: int
    """In logical steps."""
    evicted: bool = False


class Pause(Model):
    """Until this time, victims and reasons are sought only for pods that are new."""

    until_ms: int
    reviewed_offset: int
    """The basis of the last decision that sought them for all, or began to."""
    bookmark: Bookmark | None = None
    """Set while that review is unfinished. The next decision then goes on with it."""
