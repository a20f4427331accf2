"""The state at a point in the log."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from headrace.clock import timestamp, to_ms
from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.interface import Entry, Log
from headrace_schemas.base import Model


class _Stamp(Model):
    type: Literal["EventBatch"]
    epoch: int
    time_ms: int


async def state_at(
    log: Log, moment: int | datetime | None, on_progress: Callable[[int, int], None]
) -> ClusterState:
    """After the record at this offset, or the last one up to this time, or the last of all."""
    history = log.history
    end = await history.end()
    if isinstance(moment, int):
        if moment >= end:
            raise HeadraceError(
                f"the log has {end} records, so there is no offset {moment}",
                "Give a lower offset, or a time such as 2026-01-15T10:00:00Z.",
            )
        end = moment + 1
    state = ClusterState()
    async with aclosing(history.read(0, end)) as entries:
        async for entry in entries:
            if isinstance(moment, datetime):
                time_ms = _time_ms(state, entry)
                if time_ms is not None and time_ms > to_ms(moment):
                    if not state.now_ms and not state.watches:
                        raise _too_early(time_ms)
                    break
            fold(state, entry.offset, entry.value)
            on_progress(entry.offset + 1, end)
    return state


def _time_ms(state: ClusterState, entry: Entry) -> int | None:
    """The record's time, if it is one that moves the log's."""
    with suppress(ValidationError):
        stamp = _Stamp.model_validate_json(entry.value)
        if stamp.epoch == state.chain.informer.epoch:
            return stamp.time_ms
    return None


def _too_early(start_ms: int) -> HeadraceError:
    # Rounded up, so that the time shown is one that works.
    return HeadraceError(
        f"the log starts at {timestamp(start_ms + 999)}", "Give that or a later time."
    )
