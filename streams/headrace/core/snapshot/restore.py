"""A snapshot's lines to a state."""

from collections.abc import Iterable

from headrace.core.devices.reservations import lacks_reservation
from headrace.core.jobs.grouping import Source
from headrace.core.jobs.job import Job
from headrace.core.placement.value.learner import Learner
from headrace.core.pods import PodState
from headrace.core.shapes import Shape
from headrace.core.snapshot.lines import Line, Saved, SavedJob, SavedPod
from headrace.core.state import ClusterState


def restore(lines: Iterable[bytes]) -> ClusterState:
    """Raises `ValueError` or `LookupError` for lines that `encode` did not make."""
    state = ClusterState()
    shapes: list[Shape] = []
    for text in lines:
        line = Line.model_validate_json(text)
        for saved, feuds, history in line.state or ():
            _copy_fields(saved, state)
            _copy_fields(feuds, state.feuds)
            _copy_fields(history, state.history)
        _restore_objects(state, line)
        shapes += map(state.shapes.of, line.needs or ())
        for pod, position, sources in line.pods or ():
            _restore_pod(state, pod, shapes[position], sources)
        for job, keys in line.jobs or ():
            _restore_job(state, job, keys)
        _restore_tallies(state, line)
    for host in state.ledger.nodes.values():
        host.unreserved = lacks_reservation(host)
    return state


def _restore_objects(state: ClusterState, line: Line) -> None:
    for item in line.objects or ():
        state.catalog.put(item)
    for saved in line.nodes or ():
        _copy_fields(saved, state.ledger.describe(saved.node.name, saved.node))


def _restore_pod(state: ClusterState, saved: SavedPod, shape: Shape, sources: list[Source]) -> None:
    pod = PodState(**vars(saved), shape=shape)
    pod.membership = state.memberships.of(pod.membership)
    (state.stand_ins if pod.stands_in_for else state.pods)[pod.key] = pod
    if saved.node is not None:
        pod.node = None
        state.ledger.book(pod, state.ledger.host(saved.node), pod.grant, pod.volumes, pod.held)
    state.note_sources(pod, sources)
    state.note_if_untold(pod)


def _restore_job(state: ClusterState, saved: SavedJob, keys: tuple[str, ...]) -> None:
    job = state.roster.jobs[saved.spec.id] = Job(saved.spec, saved.seen_ms, saved.progress)
    for key in keys:
        pod = state.pods.get(key) or state.stand_ins[key]
        pod.job = job
        job.add(pod)
    job.backfill_for = saved.backfill_for
    state.roster.update(job, saved.updated_at, state.now_ms)
    # Last, since the roster starts the job's clocks.
    _copy_fields(saved, job)


def _restore_tallies(state: ClusterState, line: Line) -> None:
    state.listed.update((kind, set(keys)) for kind, keys in line.listed or ())
    state.catalog.budget_offsets.update(line.budget_offsets or ())
    state.outstanding.update((key, state.pods[key]) for key in line.outstanding or ())
    state.partitioning.update((name, state.ledger.nodes[name]) for name in line.partitioning or ())
    state.feuds.by_lineage.update(line.feuds or ())
    state.history.buckets.update(line.buckets or ())
    state.history.usage.update(line.usage or ())
    for saved in line.learner or ():
        state.learner = Learner(**vars(saved))
    for name, part in line.digest or ():
        state.digest.put_hash(name, part)


def _copy_fields(saved: Saved, target: object) -> None:
    for name, value in vars(saved).items():
        setattr(target, name, value)
