"""Log time. It passes with the informer's batches, and now and then its clock is set."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from headrace.core.ledger.pods import Backoff, PodState
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.objects import Pod
from headrace_schemas.records import EventBatch

Move = Callable[[int], int]
Expiring = TypeVar("Expiring", BindPod, EvictPod, PartitionNode)


def step_of(batch: EventBatch, now_ms: int) -> int:
    """By how much an informer's batch sets the clock. The rest of its advance is time passing."""
    if batch.seq is None or not now_ms:
        return 0
    return min(batch.stepped_ms or 0, batch.time_ms - now_ms)


def advance(state: ClusterState, batch: EventBatch) -> None:
    if by_ms := step_of(batch, state.now_ms):
        # Nobody has said that the clock was set back, so a former informer's was ahead.
        if by_ms < 0 <= (batch.stepped_ms or 0):
            _take_back(state, by_ms)
        else:
            _shift(state, by_ms)
        state.now_ms += by_ms
        state.stepped_ms += by_ms
        state.revision += 1
        for pod in state.pods.values():
            if by_ms < 0 and pod.started_ms and pod.started_ms > state.now_ms:
                pod.started_ms += by_ms
    state.now_ms = max(state.now_ms, batch.time_ms)


def start_of(state: ClusterState, seen: Pod, known_ms: int | None) -> int | None:
    """A kubelet whose clock is ahead would otherwise lengthen the pod's minimum runtime."""
    if seen.started_ms is None or state.chain.format < 2 or not state.now_ms:
        return seen.started_ms
    return min(seen.started_ms, known_ms or state.now_ms)


def _shift(state: ClusterState, by_ms: int) -> None:
    """Every timer has as long to run as it had."""
    for job in state.job_index.jobs.values():
        _adopt_start(job)
    _move_times(state, lambda time_ms: time_ms + by_ms)
    history = state.history
    history.buckets = {
        at + by_ms // history.bucket_ms: bucket for at, bucket in history.buckets.items()
    }


def _take_back(state: ClusterState, by_ms: int) -> None:
    """A time that is not in the future may be from before that clock went wrong, and stays."""
    now_ms, history = state.now_ms + by_ms, state.history
    _move_times(state, lambda time_ms: time_ms + by_ms if time_ms > now_ms else time_ms)
    history.buckets = {
        at: bucket for at, bucket in history.buckets.items() if at <= now_ms // history.bucket_ms
    }


def _adopt_start(job: Job) -> None:
    """Objects keep the timestamps of the old clock, so the job's start must become our own."""
    if job.started_ms is None and job.placed_count:
        job.started_ms = job.running_since_ms


def _move_times(state: ClusterState, move: Move) -> None:
    _move_fields(state, move, "wake_ms")
    _move_fields(state.history, move, "sampled_ms")
    _move_fields(state.eviction_loops, move, "next_sweep_ms")
    if pause := state.pause:
        mark = pause.bookmark
        mark = mark and mark.model_copy(update={"began_ms": move(mark.began_ms)})
        state.pause = pause.model_copy(update={"until_ms": move(pause.until_ms), "bookmark": mark})
    for record in state.eviction_loops.by_lineage.values():
        _move_fields(record, move, "last_ms")
    for job in state.job_index.jobs.values():
        _move_fields(job, move, "seen_ms", "started_ms", "waiting_since_ms", "stale_since_ms")
        job.updated_at = state.chain.offset
    for pod in (state.pods | state.replacements).values():
        _move_pod(pod, move)
    for node in state.nodes.values():
        if partitioning := node.partitioning:
            _move_fields(partitioning, move, "report_due_ms")
            partitioning.wanted = partitioning.wanted and _moved_command(partitioning.wanted, move)
            partitioning.backoff = _moved_backoff(partitioning.backoff, move)
    state.allocations.changed_nodes.note_all()


def _move_pod(pod: PodState, move: Move) -> None:
    _move_fields(pod, move, "expires_ms", "deletion_ms")
    pod.command = pod.command and _moved_command(pod.command, move)
    pod.eviction = pod.eviction and _moved_command(pod.eviction, move)
    pod.backoff = _moved_backoff(pod.backoff, move)
    pod.eviction_backoff = _moved_backoff(pod.eviction_backoff, move)
    pod.report = pod.report and replace(pod.report, time_ms=move(pod.report.time_ms))


def _move_fields(holder: object, move: Move, *names: str) -> None:
    for name in names:
        if (time_ms := getattr(holder, name)) is not None:
            setattr(holder, name, move(time_ms))


def _moved_command(command: Expiring, move: Move) -> Expiring:
    return command.model_copy(update={"expires_ms": move(command.expires_ms)})


def _moved_backoff(backoff: Backoff | None, move: Move) -> Backoff | None:
    return backoff and replace(backoff, retry_ms=move(backoff.retry_ms))
