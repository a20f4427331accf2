"""What a snapshot's lines hold. Each field has the name of the one that it keeps."""

from typing import Annotated

from pydantic import ConfigDict, Field

from headrace.core.amounts import Amounts
from headrace.core.chain import Chain
from headrace.core.devices.grants import Grant
from headrace.core.devices.partitioning import PartitioningState
from headrace.core.feuds import Feud
from headrace.core.jobs.grouping import Source
from headrace.core.jobs.progress import Progress
from headrace.core.jobs.spec import JobSpec
from headrace.core.placement.value.lesson import Lesson
from headrace.core.placement.value.mix import Mix
from headrace.core.pods import NO_MEMBERSHIP, Report, Setback
from headrace_schemas.base import Model
from headrace_schemas.commands import BindPod, EvictPod
from headrace_schemas.decisions import Pause, VolumeBinding
from headrace_schemas.devices import Portion
from headrace_schemas.events import Policy
from headrace_schemas.groups import Membership
from headrace_schemas.objects import AnyObject, Kind, Needs, Node, Phase

# Raise it with any change to these models, or to the classes in them, once a release has it.
# Lines of every older format must still read: give a new field the default that it had then.
SNAPSHOT_FORMAT = 2


class Saved(Model):
    model_config = ConfigDict(from_attributes=True, ser_json_bytes="hex", val_json_bytes="hex")


class SavedState(Saved):
    pool: str
    chain: Chain
    policy: Policy
    now_ms: int
    stepped_ms: int = 0
    wake_ms: int | None = None
    pause: Pause | None = None
    changed_at: int = 0
    watches: dict[Kind, bool]
    unavailable: dict[Kind, str] = Field(default_factory=dict)
    unconfirmed: dict[str, int] = Field(default_factory=dict)


class SavedFeuds(Saved):
    novelty: int
    next_sweep_ms: int


class SavedHistory(Saved):
    bucket_ms: int
    sampled_ms: int | None = None


class SavedLearner(Saved):
    mix: Mix
    lesson: Lesson
    capacity_milli: int
    news: int


class SavedNode(Saved):
    node: Node
    described_at: int
    updated_at: int
    partitioning: PartitioningState | None = None


class SavedPod(Saved):
    key: str
    namespace: str
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str]
    scheduler_name: str
    priority: int
    created_ms: int
    started_ms: int | None = None
    phase: Phase
    terminating: bool
    membership: Membership = NO_MEMBERSHIP
    ours: bool
    amounts: Amounts
    portions: tuple[Portion, ...] | None = None
    unverified: bool = False
    deletion_ms: int | None = None
    described_at: int
    updated_at: int
    node: str | None = None
    grant: Grant
    volumes: tuple[VolumeBinding, ...]
    held: bool
    evicted: bool
    subgroup: str
    earned: bool
    stands_in_for: str | None = None
    expires_ms: int | None = None
    evicted_at: int
    command: BindPod | None = None
    eviction: EvictPod | None = None
    report: Report | None = None
    setback: Setback | None = None
    reprieve: Setback | None = None


class SavedJob(Saved):
    spec: JobSpec
    progress: Progress | None = None
    seen_ms: int
    started_ms: int | None = None
    waiting_since_ms: int | None = None
    stale_since_ms: int | None = None
    was_whole: bool
    backfill_for: str | None = None
    updated_at: int


class Line(Saved):
    """One of these fields, or a part of one. What an entry refers to comes on an earlier line."""

    state: tuple[tuple[SavedState, SavedFeuds, SavedHistory], ...] | None = None
    listed: tuple[tuple[Kind, tuple[str, ...]], ...] | None = None
    objects: tuple[Annotated[AnyObject, Field(discriminator="kind")], ...] | None = None
    budget_offsets: tuple[tuple[str, int], ...] | None = None
    nodes: tuple[SavedNode, ...] | None = None
    needs: tuple[Needs, ...] | None = None
    pods: tuple[tuple[SavedPod, int, list[Source]], ...] | None = None
    """Each with its position among the `needs`, and the objects that decide its job."""
    jobs: tuple[tuple[SavedJob, tuple[str, ...]], ...] | None = None
    """Each with the keys of its pods."""
    outstanding: tuple[str, ...] | None = None
    partitioning: tuple[str, ...] | None = None
    feuds: tuple[tuple[str, Feud], ...] | None = None
    buckets: tuple[tuple[int, dict[str, Amounts]], ...] | None = None
    usage: tuple[tuple[str, Amounts], ...] | None = None
    learner: tuple[SavedLearner, ...] | None = None
    digest: tuple[tuple[str, int], ...] | None = None
