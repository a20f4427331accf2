"""The fold's entry point: one stored record at a time, in order, and the events of a batch."""

from dataclasses import dataclass
from typing import assert_never

from pydantic import ValidationError

from headrace.core.fold import clock, learning, objects, outcomes, partitions, pods, restores
from headrace.core.fold.decisions import apply_decision
from headrace.core.ledger.chain import Rejection
from headrace.core.state import ClusterState
from headrace_schemas.commands import Command
from headrace_schemas.events import (
    ObjectsConfirmed,
    Policy,
    SyncFinished,
    SyncStarted,
    WatchLost,
    WatchResumed,
)
from headrace_schemas.objects import Kind
from headrace_schemas.records import Claimed, Decision, EventBatch, Record, decode_record

WatchEvent = SyncStarted | ObjectsConfirmed | SyncFinished | WatchLost | WatchResumed


@dataclass(frozen=True, slots=True)
class Folded:
    record: Record | None
    rejection: Rejection | None = None
    """Set if the record changed nothing but the chain."""
    commands: tuple[Command, ...] = ()
    refused_groups: tuple[int, ...] = ()
    """Positions of the groups that events since the decision's basis had overtaken."""


def fold(state: ClusterState, offset: int, value: bytes) -> Folded:
    """Advance the state by the next record. It takes the stored bytes, since those are hashed."""
    try:
        record = decode_record(value)
    except ValidationError:
        record = None
    state.chain.extend(offset, value)
    was_whole = state.chain.batches.whole
    folded = _apply(state, record, value)
    if state.chain.batches.whole != was_whole:
        state.revision += 1
    return folded


def _apply(state: ClusterState, record: Record | None, value: bytes) -> Folded:
    match record:
        case Claimed():
            _apply_claim(state, record)
        case EventBatch():
            if rejection := state.chain.admit(record):
                return Folded(record, rejection)
            revision = state.revision
            apply_batch(state, record)
            if state.revision != revision:
                state.changed_at = state.chain.offset
        case Decision():
            if rejection := state.chain.rejection(record):
                return Folded(record, rejection)
            state.chain.accept(value)
            commands, refused = apply_decision(state, record)
            return Folded(record, commands=commands, refused_groups=refused)
        case None:
            state.chain.pass_over(value)
            return Folded(None, Rejection.UNREADABLE)
    return Folded(record)


def _apply_claim(state: ClusterState, record: Claimed) -> None:
    level = state.chain.format
    state.chain.claim(record)
    if state.chain.format != level:
        state.regroup_all()
    state.pool = record.pool or state.pool
    state.revision += 1
    state.changed_at = state.chain.offset
    if record.role == "informer":
        state.watches.clear()
        state.listed.clear()
        if state.unavailable:
            state.unavailable.clear()
            state.regroup_all()
        # The new informer has not read it, so the next decision must say it again.
        state.wake_ms = None


def apply_batch(state: ClusterState, batch: EventBatch) -> None:
    # One clock moves log time: the informer's.
    if batch.epoch is not None:
        clock.advance(state, batch)
        demand, capacity = state.job_index.demand, state.allocations.shareable
        state.revision += state.history.advance(state.now_ms, state.policy, demand, capacity)
        state.revision += state.eviction_loops.forget_old(state.now_ms)
        partitions.pass_time(state)
    # At level 1 the binder's clock dated the pause after a failure.
    time_ms = state.now_ms if state.chain.format >= 2 else max(state.now_ms, batch.time_ms)
    # By their tags, since asking for a model's class is several times slower.
    for event in batch.events:
        match event.type:
            case "ObjectUpserted":
                objects.upsert(state, event.object)
            case "BindSucceeded" | "BindFailed" | "EvictionSucceeded" | "EvictionFailed":
                outcomes.apply(state, event, time_ms)
            case "ObjectDeleted":
                objects.delete(state, event.kind, event.key, event.uid)
            case "PartitionSucceeded" | "PartitionFailed":
                partitions.apply_outcome(state, event, time_ms)
            case "PolicyChanged":
                _change_policy(state, event.policy)
            case "Ticked":
                pass
            case _:
                _track_watch(state, event)


def _change_policy(state: ClusterState, policy: Policy) -> None:
    state.policy = policy
    state.eviction_loops.note_change()
    state.revision += 1
    state.digest.put("Policy", str(state.chain.offset))
    for pod in state.pods.values():
        if pod.ours != (pod.scheduler_name in policy.scheduler_names):
            pods.change_hands(state, pod)
    learning.follow_policy(state)


def _track_watch(state: ClusterState, event: WatchEvent) -> None:
    kind = event.kind
    state.revision += 1
    match event:
        case SyncStarted():
            state.watches[kind] = False
            state.listed[kind] = set()
            if kind == "Pod":
                state.unconfirmed.clear()
        case ObjectsConfirmed():
            if kind in state.listed:
                state.listed[kind].update(event.keys)
        case SyncFinished():
            _finish_list(state, kind)
        case WatchLost():
            state.watches[kind] = False
            if event.isolated:
                state.unavailable[kind] = event.cause or "no cause was given"
                state.regroup_all()
        case WatchResumed():
            state.watches[kind] = kind not in state.listed
            if state.unavailable.pop(kind, None):
                state.regroup_all()
        case _:
            assert_never(event)


def _finish_list(state: ClusterState, kind: Kind) -> None:
    # What the list seems to lack may have been in the batch that was lost.
    if kind not in state.listed or state.chain.batches.lost:
        return
    if kind == "Pod":
        restores.revive_victims(state)
    objects.drop_all_but(state, kind, state.listed.pop(kind))
    state.watches[kind] = True
    learning.review(state)
