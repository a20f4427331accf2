"""The fold's entry point: one stored record at a time, in order."""

from dataclasses import dataclass

from pydantic import ValidationError

from headrace.core.chain import Rejection
from headrace.core.fold.decisions import apply_decision
from headrace.core.fold.events import apply_batch
from headrace.core.state import ClusterState
from headrace_schemas.commands import Command
from headrace_schemas.records import Claimed, Decision, EventBatch, Record, decode_record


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
