"""Finding the nearest good snapshot of a log's state, and the oldest state that it still has."""

from contextlib import aclosing, suppress
from copy import copy
from typing import NamedTuple

from headrace.clock import timestamp
from headrace.core.ledger.chain import Chain, log_id
from headrace.core.snapshot import restore
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import claim_in, is_fresh_start, state_before
from headrace.log.interface import (
    Entry,
    Log,
    LostLogError,
    MissingRecordError,
    TrimmedError,
    entry_at,
)
from headrace.log.records import first_record
from headrace.log.snapshot_labels import Label, labels_on
from headrace.log.snapshot_reader import before_span, good_lines, refuse_newer


class Start(NamedTuple):
    """A state to fold on from."""

    state: ClusterState
    label: Label | None = None
    """None for the empty state before the log's first record, or before a fresh start."""
    began_at: int = 0
    """Zero, or the offset of the fresh start that the state goes back to."""

    @property
    def first_offset(self) -> int:
        """Of the first record to fold."""
        return self.label.offset + 1 if self.label else self.began_at


async def nearest(log: Log, stop: int, time_ms: int | None = None) -> Start:
    """The newest good snapshot before the offset `stop`, and not after this time.

    `stop` must not be past the log's end.
    """
    # If the fault is the log's and not just the shelf's, the fold will meet it too.
    with suppress(HeadraceError):
        for label in await labels_before(log, stop):
            if (time_ms is None or _is_by(label, time_ms)) and (
                found := await restored(log, label)
            ):
                return found
    if not await log.history.start():
        return Start(ClusterState(log.name))
    oldest = await origin(log)
    if oldest.first_offset > stop or (time_ms is not None and oldest.state.now_ms > time_ms):
        since = f", at {timestamp(oldest.state.now_ms + 999)}" if oldest.label else ""
        raise TrimmedError(oldest.first_offset, since)
    return oldest


async def reached_by(log: Log, time_ms: int) -> int:
    """An offset that is not after this time, whatever a clock that was ahead wrote before it."""
    labels = await labels_before(log, await log.history.end())
    return next((label.offset for label in labels if _is_by(label, time_ms)), -1)


def _is_by(label: Label, time_ms: int) -> bool:
    # One taken at a fresh start has no time yet, and may be later than any that is asked.
    return 0 < label.time_ms <= time_ms


async def origin(log: Log, stop: int | None = None) -> Start:
    """The oldest state from which the log can be folded without a break, to `stop` or its end."""
    history = log.history
    start, end = await history.start(), await history.end() if stop is None else stop
    labels = await labels_before(log, end)
    for began_at, named in sorted({(each.began_at, each.log) for each in labels}, reverse=True):
        if max(start, 1) <= began_at < end:
            with suppress(MissingRecordError):
                entry = await entry_at(history, began_at)
                if log_id(entry.value) == named and is_fresh_start(entry):
                    return afresh(log, entry)
    if not start:
        return Start(ClusterState(log.name))
    if found := await _oldest_restored(log, labels):
        return found
    if stop is not None:
        return await origin(log)
    if fresh_starts := [each async for each in history.read(start, end) if is_fresh_start(each)]:
        return afresh(log, fresh_starts[-1])
    refuse_newer(labels)
    raise _lost(log, start)


async def earliest(log: Log) -> Start:
    """The oldest state that can be worked out. Unlike the origin, it may precede a fresh start."""
    history = log.history
    start, end = await history.start(), await history.end()
    # A topic that was made anew may open with what the lost log's writers still had to say.
    first = None if start else await first_record(history)
    claim = first and claim_in(first)
    if not start and (not first or (claim and not (claim.afresh and first.offset))):
        return Start(ClusterState(log.name))
    labels = await labels_before(log, end)
    found = await _oldest_restored(log, labels) if start else None
    async with aclosing(history.read(start, found.first_offset if found else end)) as entries:
        async for entry in entries:
            if is_fresh_start(entry):
                return afresh(log, entry)
    if found or not start:
        return found or Start(ClusterState(log.name))
    refuse_newer(labels)
    raise _lost(log, start)


async def oldest_chain(log: Log) -> Chain:
    """The earliest hash that is known, among those that the kept records lead on from."""
    if not (start := await log.history.start()):
        return Chain()
    oldest = await earliest(log)
    if oldest.label and oldest.label.span_start >= start:
        return before_span(oldest.label)
    return copy(oldest.state.chain)


def afresh(log: Log, fresh_start: Entry) -> Start:
    return Start(state_before(fresh_start, log.name), began_at=fresh_start.offset)


async def labels_before(log: Log, stop: int) -> list[Label]:
    """Those that the kept records can be folded on from, newest first."""
    start = await log.history.start()
    return [label for label in await labels_on(log.snapshots) if start <= label.offset + 1 <= stop]


async def restored(log: Log, label: Label) -> Start | None:
    """None unless the snapshot is this log's, and restores to what its label says."""
    if lines := await good_lines(log, label):
        with suppress(ValueError, LookupError):
            state = restore(lines.splitlines())
            chain = state.chain
            found = chain.log_id, chain.offset, chain.log_hash.hex(), state.now_ms
            if found == (label.log, label.offset, label.log_hash, label.time_ms):
                return Start(state, label, label.began_at)
    return None


async def _oldest_restored(log: Log, newest_first: list[Label]) -> Start | None:
    for label in reversed(newest_first):
        if found := await restored(log, label):
            return found
    return None


def _lost(log: Log, start: int) -> LostLogError:
    cause = f"its records before offset {start} are missing, and no snapshot covers them"
    return LostLogError(log.name, cause)
