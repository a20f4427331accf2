"""The state at a point in the log."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from copy import copy
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from headrace.clock import timestamp, to_ms
from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Log, TrimmedError
from headrace.log.snapshots import afresh, nearest
from headrace_schemas.base import Model
from headrace_schemas.records import decode_record


class _Stamp(Model):
    type: Literal["EventBatch"]
    epoch: int
    time_ms: int


async def state_at(
    log: Log,
    moment: int | datetime | None,
    on_progress: Callable[[int, int], None],
    unreadable: list[int] | None = None,
) -> ClusterState:
    """After the record at this offset, or the last one up to this time, or the last of all.

    `unreadable` gains the offsets that were passed over since the snapshot.
    """
    history, end = log.history, await stop_after(log, moment)
    until_ms = to_ms(moment) if isinstance(moment, datetime) else None
    found = await nearest(log, end, until_ms)
    state, start = found.state, found.first_offset
    async with aclosing(history.read(start, end)) as entries:
        async for entry in entries:
            if until_ms is not None and (time_ms := _time_past(until_ms, state, entry)) is not None:
                if state.now_ms or state.watches:
                    break
                if found.began_at:
                    raise TrimmedError(found.began_at, f", at {timestamp(time_ms + 999)}")
                raise _too_early(time_ms)
            if is_fresh_start(entry):
                state = (found := afresh(log, entry)).state
            if not fold(state, entry.offset, entry.value).record and unreadable is not None:
                unreadable.append(entry.offset)
            on_progress(entry.offset + 1 - start, end - start)
    return state


async def stop_after(log: Log, moment: int | datetime | None) -> int:
    """The offset at which to stop reading: the next, or for a time, the log's end."""
    end = await log.history.end()
    if not isinstance(moment, int):
        return end
    if moment >= end:
        raise no_offset(moment, end, ", or a time such as 2026-01-15T10:00:00Z")
    return moment + 1


def _time_past(until_ms: int, state: ClusterState, entry: Entry) -> int | None:
    """The record's time, if it would move the log's past this one."""
    with suppress(ValidationError):
        stamp = _Stamp.model_validate_json(entry.value)
        if stamp.epoch == state.chain.informer.epoch and stamp.time_ms > until_ms:
            # One that the fold cannot read, or does not admit, moves nothing.
            batch = decode_record(entry.value)
            if batch.type == "EventBatch" and not copy(state.chain).admit(batch):
                return stamp.time_ms
    return None


def no_offset(offset: int, end: int, alternative: str = "") -> HeadraceError:
    return HeadraceError(
        f"the log has {end} records, so there is no offset {offset}",
        f"Give a lower offset{alternative}.",
    )


def _too_early(start_ms: int) -> HeadraceError:
    # Rounded up, so that the time shown is one that works.
    return HeadraceError(
        f"the log starts at {timestamp(start_ms + 999)}", "Give that or a later time."
    )
