"""Things that happened, as the informer and the binder saw them."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Model
from headrace_schemas.commands import CommandId
from headrace_schemas.forecasts import StartsForecast
from headrace_schemas.objects import AnyObject, Kind

Placement = Literal["auto", "binpack", "spread", "value"]
# Of the commands. A record that names none means `binpack`, as it did at level 1.
DEFAULT_PLACEMENT: Placement = "auto"
# Not null, which is left out of a record and would read back as the default.
NEVER = -1


class Policy(Model):
    """Every setting that can change a decision."""

    scheduler_names: tuple[str, ...] = ("headrace",)
    placement: Placement = "binpack"
    evictions: bool = True
    stale_gang_grace_ms: Annotated[int, Field(ge=NEVER)] = 60_000
    """-1 never evicts a gang for being below its minimum."""
    starvation_ms: Annotated[int, Field(ge=NEVER)] = 60_000
    """How long a large job waits before freed room is kept for it. -1 is for ever."""
    max_moved_jobs: Annotated[int, Field(ge=0)] = 16
    """For one consolidation. 0 turns consolidation off."""
    saturation_multiplier_milli: Annotated[int, Field(ge=1000)] = 1000
    reclaim_min_runtime_from: Literal["lca", "queue"] = "lca"
    usage_window_ms: Annotated[int, Field(ge=60_000)] | None = None
    """Null leaves past use out of fair shares."""
    usage_half_life_ms: Annotated[int, Field(gt=0)] | None = None
    usage_weight_milli: Annotated[int, Field(ge=0)] = 1000
    """KAI-Scheduler's `kValue`."""
    hami_scoring: Literal["2.10", "classic"] = "2.10"
    hami_card_order: Literal["binpack", "spread"] = "spread"


class PolicyChanged(Model):
    type: Literal["PolicyChanged"] = "PolicyChanged"
    policy: Policy


class ObjectUpserted(Model):
    """Replaces whatever had this kind and key, whichever UID that had."""

    type: Literal["ObjectUpserted"] = "ObjectUpserted"
    object: Annotated[AnyObject, Field(discriminator="kind")]


class ObjectDeleted(Model):
    type: Literal["ObjectDeleted"] = "ObjectDeleted"
    kind: Kind
    key: str
    uid: str


class SyncStarted(Model):
    """A full list of this kind follows. Nothing is decided until it finishes."""

    type: Literal["SyncStarted"] = "SyncStarted"
    kind: Kind


class ObjectsConfirmed(Model):
    """The list holds these objects, unchanged since they were last logged."""

    type: Literal["ObjectsConfirmed"] = "ObjectsConfirmed"
    kind: Kind
    keys: tuple[str, ...]


class SyncFinished(Model):
    """Objects of this kind that the list neither upserted nor confirmed are gone."""

    type: Literal["SyncFinished"] = "SyncFinished"
    kind: Kind


class WatchLost(Model):
    """Changes may be going unseen. Nothing is decided until the watch resumes or a list ends."""

    type: Literal["WatchLost"] = "WatchLost"
    kind: Kind
    cause: str
    isolated: bool | None = None
    """True if only the pods that depend on this kind wait. That lasts until `WatchResumed`."""


class WatchResumed(Model):
    type: Literal["WatchResumed"] = "WatchResumed"
    kind: Kind


class Ticked(Model):
    """Nothing happened, but the batch's time has come."""

    type: Literal["Ticked"] = "Ticked"


class BindSucceeded(Model):
    type: Literal["BindSucceeded"] = "BindSucceeded"
    command: CommandId
    pod: str
    node: str


class BindFailed(Model):
    """The command did not bind the pod and never can."""

    type: Literal["BindFailed"] = "BindFailed"
    command: CommandId
    pod: str
    cause: str


class EvictionSucceeded(Model):
    """The pod is terminating, or already gone."""

    type: Literal["EvictionSucceeded"] = "EvictionSucceeded"
    command: CommandId
    pod: str


class EvictionFailed(Model):
    """The command did not evict the pod and never can."""

    type: Literal["EvictionFailed"] = "EvictionFailed"
    command: CommandId
    pod: str
    cause: str


class PartitionSucceeded(Model):
    """The node has confirmed the geometry."""

    type: Literal["PartitionSucceeded"] = "PartitionSucceeded"
    command: CommandId
    node: str


class PartitionFailed(Model):
    """The node did not reach the geometry, and the command will change it no further."""

    type: Literal["PartitionFailed"] = "PartitionFailed"
    command: CommandId
    node: str
    cause: str


OUTCOMES = (
    BindSucceeded,
    BindFailed,
    EvictionSucceeded,
    EvictionFailed,
    PartitionSucceeded,
    PartitionFailed,
)
# All that a batch with no epoch may hold.
BINDER_EVENTS = (*OUTCOMES, StartsForecast)

Event = Annotated[
    PolicyChanged
    | ObjectUpserted
    | ObjectDeleted
    | SyncStarted
    | ObjectsConfirmed
    | SyncFinished
    | WatchLost
    | WatchResumed
    | Ticked
    | BindSucceeded
    | BindFailed
    | EvictionSucceeded
    | EvictionFailed
    | PartitionSucceeded
    | PartitionFailed
    | StartsForecast,
    Field(discriminator="type"),
]
