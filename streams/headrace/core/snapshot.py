"""A state as lines of JSON, and back. Indexes are not stored: the core's own code rebuilds them."""

from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields
from itertools import chain, islice, repeat
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field
from pydantic.fields import FieldInfo

from headrace.core.ledger import claim_events
from headrace.core.ledger.allocations import DRA_KINDS
from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.devices.bound_pods import lacks_reservation_pod
from headrace.core.ledger.dra.claims import NO_LAG, Lag
from headrace.core.ledger.epochs_and_hashes import Chain, Digest
from headrace.core.ledger.nodes import PartitioningState
from headrace.core.ledger.pods import NO_MEMBERSHIP, Backoff, PodState, Report
from headrace.core.ledger.resources import Resources, Shape
from headrace.core.projections.budgets import Spending
from headrace.core.projections.eviction_loops import LoopRecord
from headrace.core.projections.forecast_errors import Sample
from headrace.core.projections.grouping import Source
from headrace.core.projections.jobs import Job, JobSpec, Progress
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.run_times import Samples
from headrace.core.projections.value.learner import Learner, Mix, ValueModel
from headrace.core.snapshot_tables import ByField, Table, pack, unpack
from headrace.core.state import ClusterState
from headrace_schemas.base import Model
from headrace_schemas.commands import BindPod, EvictPod
from headrace_schemas.decisions import Pause, VolumeBinding
from headrace_schemas.devices import Portion
from headrace_schemas.dra import PodClaim
from headrace_schemas.events import Policy
from headrace_schemas.forecasts import Forecast
from headrace_schemas.groups import Membership
from headrace_schemas.objects import AnyObject, Kind, Needs, Node, Phase

# Raise it with any change to these models, or to the classes in them, once a release has it.
# Lines of every older format must still read: give a new field the default that it had then.
SNAPSHOT_FORMAT = 2

# A line takes a few milliseconds to make, and its caller can do other work before the next.
ENTRIES_PER_LINE = 128
ROWS_PER_LINE = 512


def _stored_as(stored: str, attribute: str, default: Any = ...) -> Any:
    """A field that keeps the name that a released format gave it."""
    names = AliasChoices(stored, attribute)
    return Field(default=default, validation_alias=names, serialization_alias=stored)


class Saved(Model):
    model_config = ConfigDict(
        from_attributes=True, serialize_by_alias=True, ser_json_bytes="hex", val_json_bytes="hex"
    )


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


class SavedEvictionLoops(Saved):
    changes: int = _stored_as("novelty", "changes")
    next_sweep_ms: int


class SavedLoop(Saved):
    last_ms: int
    changes: int = _stored_as("novelty", "changes")
    loops: int = _stored_as("comebacks", "loops")
    was_evicted: bool = _stored_as("beaten", "was_evicted")
    delay_ms: int | None = None


class SavedHistory(Saved):
    bucket_ms: int
    sampled_ms: int | None = None


class SavedLearner(Saved):
    mix: Mix
    model: ValueModel = _stored_as("lesson", "model")
    capacity_milli: int
    events: int = _stored_as("news", "events")


class SavedNode(Saved):
    object: Node = _stored_as("node", "object")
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
    portions: tuple[Portion, ...] | None = None
    unverified: bool = False
    deletion_ms: int | None = None
    nominated_node: str | None = None
    resource_claims: tuple[PodClaim, ...] | None = None
    extended_claim: str | None = None
    described_at: int
    updated_at: int
    node: str | None = None
    allocation: DeviceAllocation = _stored_as("grant", "allocation")
    volumes: tuple[VolumeBinding, ...]
    nominated: bool = _stored_as("held", "nominated")
    evicted: bool
    queue: str | None = None
    subgroup: str
    limit_ms: int | None = None
    annotated_limit_ms: int | None = None
    yields_to: tuple[str, ...] | None = None
    is_preemptor: bool = _stored_as("earned", "is_preemptor")
    replaces: str | None = _stored_as("stands_in_for", "replaces", None)
    expires_ms: int | None = None
    evicted_at: int
    command: BindPod | None = None
    eviction: EvictPod | None = None
    report: Report | None = None
    backoff: Backoff | None = _stored_as("setback", "backoff", None)
    eviction_backoff: Backoff | None = _stored_as("reprieve", "eviction_backoff", None)


class SavedJob(Saved):
    spec: JobSpec
    progress: Progress | None = None
    seen_ms: int
    started_ms: int | None = None
    waiting_since_ms: int | None = None
    stale_since_ms: int | None = None
    was_whole: bool
    backfill_for: str | None = None
    failed_nodes: tuple[str, ...] | None = None
    forecast: Forecast | None = None
    past_forecasts: tuple[tuple[int, int], ...] | None = None
    updated_at: int


_PODS = Table("PodTable", Saved, SavedPod.model_fields)
_JOBS = Table(
    "JobTable", Saved, {n: f for n, f in SavedJob.model_fields.items() if n != "spec"}, {"progress"}
)
_SPECS = Table(
    "SpecTable",
    Saved,
    {
        each.name: FieldInfo(
            annotation=each.type,  # type: ignore[arg-type]
            default=... if each.default is MISSING else each.default,
        )
        for each in fields(JobSpec)
    },
)


class SavedPods(Saved):
    pods: _PODS.model  # type: ignore[name-defined]
    needs: tuple[list[int], list[int]]
    """Each one's position among the `needs`."""
    sources: tuple[list[list[Source]], list[int]]
    """The objects that decide its job."""


class SavedJobs(Saved):
    jobs: _JOBS.model  # type: ignore[name-defined]
    specs: _SPECS.model  # type: ignore[name-defined]
    pods: list[tuple[str, ...]]
    """The keys of each one's."""


class Line(Saved):
    """One of these fields, or a part of one. What an entry refers to comes on an earlier line."""

    state: tuple[tuple[SavedState, SavedEvictionLoops, SavedHistory], ...] | None = None
    listed: tuple[tuple[Kind, tuple[str, ...]], ...] | None = None
    objects: tuple[Annotated[AnyObject, Field(discriminator="kind")], ...] | None = None
    budget_offsets: tuple[tuple[str, int], ...] | None = None
    nodes: tuple[SavedNode, ...] | None = None
    run_times: tuple[tuple[str, tuple[int, ...]], ...] | None = None
    ended: tuple[tuple[tuple[str, int], ...], ...] | None = None
    ends_to_learn: tuple[int, ...] | None = None
    overruns: tuple[tuple[str, int], ...] | None = None
    needs: tuple[Needs, ...] | None = None
    pod_table: SavedPods | None = None
    job_table: SavedJobs | None = None
    pods: tuple[tuple[SavedPod, int, list[Source]], ...] | None = None
    jobs: tuple[tuple[SavedJob, tuple[str, ...]], ...] | None = None
    """Format 1 has these two, by row, in the place of the tables."""
    outstanding: tuple[str, ...] | None = None
    partitioning: tuple[str, ...] | None = None
    lags: tuple[tuple[str, Lag], ...] | None = None
    detaching: tuple[tuple[str, int], ...] | None = None
    loops: tuple[tuple[str, SavedLoop], ...] | None = _stored_as("feuds", "loops", None)
    buckets: tuple[tuple[int, dict[str, Resources]], ...] | None = None
    usage: tuple[tuple[str, Resources], ...] | None = None
    learner: tuple[SavedLearner, ...] | None = None
    forecast_samples: tuple[tuple[int, tuple[Sample, ...]], ...] | None = None
    spending: tuple[Spending, ...] | None = None
    chosen_nodes: tuple[tuple[str, tuple[str, ...]], ...] | None = None
    digest: tuple[tuple[str, int], ...] | None = None


def encode(state: ClusterState) -> Iterator[bytes]:
    """The state must not change until the last line has been taken.

    The same log gives the same bytes, whether or not `decide` has tried things on the state.
    """
    for name, section in _sections(state):
        parts = section if name.endswith("_table") else _parts(section, ENTRIES_PER_LINE)
        for part in parts:
            yield Line.model_validate({name: part}, from_attributes=True).encode() + b"\n"


def _parts(entries: Iterable[Any], size: int) -> Iterator[tuple[Any, ...]]:
    rest = iter(entries)
    while part := tuple(islice(rest, size)):
        yield part


def _pod_tables(
    state: ClusterState, pods: list[PodState], shapes: dict[Shape, int]
) -> Iterator[dict[str, object]]:
    none = list[Source]()
    for part in _parts(pods, ROWS_PER_LINE):
        yield {
            "pods": _PODS.pack(part),
            "needs": pack([shapes[pod.shape] for pod in part]),
            "sources": pack([state.sources.get(pod.key, none) for pod in part]),
        }


def _job_tables(state: ClusterState) -> Iterator[dict[str, object]]:
    for part in _parts(state.job_index.jobs.values(), ROWS_PER_LINE):
        yield {
            "jobs": _JOBS.pack(part),
            "specs": _SPECS.pack([job.spec for job in part]),
            "pods": [tuple(job.pods) for job in part],
        }


def _sections(state: ClusterState) -> Iterator[tuple[str, Iterable[object]]]:
    loops, history, catalog = state.eviction_loops, state.history, state.catalog
    yield "state", [(state, loops, history)]
    yield "listed", ((kind, sorted(keys)) for kind, keys in state.listed.items())
    collections = (items.values() for _, items in sorted(catalog.collections.items()))
    yield "objects", chain.from_iterable(collections)
    yield "budget_offsets", catalog.budget_offsets.items()
    yield "nodes", (node for _, node in sorted(state.nodes.items()) if node.object)
    run_times = state.run_times
    yield "run_times", ((kind, each.recent) for kind, each in run_times.by_kind.items())
    yield "ended", run_times.ended
    yield "ends_to_learn", [run_times.ends_to_learn] if run_times.ends_to_learn > 1 else ()
    yield "overruns", run_times.overruns.items()
    pods = [*state.pods.values(), *state.replacements.values()]
    shapes = {shape: at for at, shape in enumerate(dict.fromkeys(pod.shape for pod in pods))}
    yield "needs", (shape.needs for shape in shapes)
    yield "pod_table", _pod_tables(state, pods, shapes)
    yield "job_table", _job_tables(state)
    yield "outstanding", state.outstanding
    yield "partitioning", state.partitioning
    claims = sorted(state.allocations.claims.by_key.items())
    yield "lags", ((key, claim.lag) for key, claim in claims if claim.lag != NO_LAG)
    yield "detaching", sorted(state.detaching.items())
    yield "loops", loops.by_lineage.items()
    # These take their order from an index, and a rebuilt index has another.
    yield "buckets", ((at, dict(sorted(each.items()))) for at, each in history.buckets.items())
    yield "usage", sorted(history.usage.items())
    yield "learner", filter(None, [state.learner])
    yield "forecast_samples", state.forecast_samples.items()
    yield "spending", [state.spending.in_order()] if state.chain.format >= 2 else ()
    yield "chosen_nodes", state.chosen_nodes.items()
    yield "digest", state.digest.hashes() if state.chain.format < 2 else ()


def restore(lines: Iterable[bytes]) -> ClusterState:
    """Raises `ValueError` or `LookupError` for lines that `encode` did not make."""
    state = ClusterState()
    shapes: list[Shape] = []
    for text in lines:
        line = Line.model_validate_json(text)
        for saved, loops, history in line.state or ():
            _copy_fields(saved, state)
            state.digest = Digest(state.chain)
            _copy_fields(loops, state.eviction_loops)
            _copy_fields(history, state.history)
            state.job_index.rank_anew(state.now_ms)
        _restore_objects(state, line)
        _restore_run_times(state, line)
        shapes += map(state.shapes.of, line.needs or ())
        _restore_tables(state, line, shapes)
        _restore_tallies(state, line)
    for node in state.nodes.values():
        node.lost_reservation_pod = lacks_reservation_pod(node)
    claim_events.finish_restore(state)
    state.columns = Columns(state.allocations, state.policy)
    state.hash_all()
    return state


def _restore_objects(state: ClusterState, line: Line) -> None:
    for item in line.objects or ():
        state.catalog.put(item)
        if item.kind in DRA_KINDS:
            state.allocations.change_dra(None, item)
    for saved in line.nodes or ():
        _copy_fields(saved, state.allocations.describe(saved.object.name, saved.object))


def _restore_run_times(state: ClusterState, line: Line) -> None:
    run_times = state.run_times
    run_times.by_kind.update((kind, Samples.of(recent)) for kind, recent in line.run_times or ())
    run_times.ended += line.ended or ()
    (run_times.ends_to_learn,) = line.ends_to_learn or (run_times.ends_to_learn,)
    run_times.overruns.update(line.overruns or ())


def _restore_tables(state: ClusterState, line: Line, shapes: list[Shape]) -> None:
    if table := line.pod_table:
        needs, sources = (unpack(each, table.pods.rows) for each in (table.needs, table.sources))
        _restore_pods(state, _PODS.unpack(table.pods), [shapes[at] for at in needs], sources)
    if jobs := line.job_table:
        specs = map(JobSpec, *_SPECS.unpack(jobs.specs).values())
        _restore_jobs(state, _JOBS.unpack(jobs.jobs), specs, jobs.pods)
    if line.pods:
        saved, needs, sources = zip(*line.pods, strict=True)
        _restore_pods(
            state, ByField(_PODS.columns_of(saved)), [shapes[at] for at in needs], sources
        )
    if line.jobs:
        saved, keys = zip(*line.jobs, strict=True)
        _restore_jobs(state, ByField(_JOBS.columns_of(saved)), (job.spec for job in saved), keys)


def _restore_pods(
    state: ClusterState, saved: ByField, shapes: list[Shape], sources: Iterable[list[Source]]
) -> None:
    allocations, nodes, memberships = state.allocations, saved.pop("node"), [*saved["membership"]]
    known = {key: state.memberships.of(m) for key, m in {id(m): m for m in memberships}.items()}
    saved["membership"] = map(known.__getitem__, map(id, memberships))
    saved["shape"], saved["charge"] = shapes, map(allocations.charges.estimate, shapes)
    pods = map(PodState, *(saved.get(each.name, repeat(each.default)) for each in fields(PodState)))
    for pod, node, own in zip(pods, nodes, sources, strict=True):
        (state.replacements if pod.replaces else state.pods)[pod.key] = pod
        if node is not None:
            allocations.book(
                pod, allocations.node(node), pod.allocation, pod.volumes, pod.nominated
            )
        state.note_sources(pod, own)
        state.track_report(pod)
        if pod.nominated_node:
            state.track_nominee(pod)


def _restore_jobs(
    state: ClusterState, saved: ByField, specs: Iterable[JobSpec], pods: Iterable[tuple[str, ...]]
) -> None:
    index, jobs = (
        state.job_index,
        list(map(Job, specs, saved.pop("seen_ms"), saved.pop("progress"))),
    )
    for job, keys, updated_at in zip(jobs, pods, saved.pop("updated_at"), strict=True):
        index.jobs[job.spec.id] = job
        for key in keys:
            pod = state.pods.get(key) or state.replacements[key]
            pod.job = job
            job.add(pod)
        index.update(job, updated_at, state.now_ms)
        state.meter(job)
    # Last, since the job index starts the jobs' clocks.
    for name, values in saved.items():
        for job, value in zip(jobs, values, strict=True):
            setattr(job, name, value)


def _restore_tallies(state: ClusterState, line: Line) -> None:
    state.listed.update((kind, set(keys)) for kind, keys in line.listed or ())
    state.catalog.budget_offsets.update(line.budget_offsets or ())
    state.outstanding.update((key, state.pods[key]) for key in line.outstanding or ())
    state.partitioning.update((name, state.nodes[name]) for name in line.partitioning or ())
    for key, lag in line.lags or ():
        state.allocations.set_lag(key, lag)
    state.detaching.update(line.detaching or ())
    for lineage, loop in line.loops or ():
        state.eviction_loops.by_lineage[lineage] = LoopRecord(**vars(loop))
    state.history.buckets.update(line.buckets or ())
    state.history.usage.update(line.usage or ())
    for saved in line.learner or ():
        state.learner = Learner(**vars(saved))
    for spending in line.spending or ():
        state.spending = spending
    state.forecast_samples.update(line.forecast_samples or ())
    state.chosen_nodes = {**state.chosen_nodes, **dict(line.chosen_nodes or ())}
    for name, part in line.digest or ():
        state.digest.put_hash(name, part)


def _copy_fields(saved: Saved, target: object) -> None:
    for name, value in vars(saved).items():
        setattr(target, name, value)
