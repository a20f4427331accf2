"""Finding the nearest good snapshot of a log's state, and the oldest state that it still has."""

import zlib
from contextlib import aclosing, suppress
from copy import copy
from hashlib import sha256
from typing import NamedTuple

from pydantic import ValidationError

from headrace.clock import timestamp
from headrace.core.chain import Chain, log_id
from headrace.core.snapshot.lines import SNAPSHOT_FORMAT
from headrace.core.snapshot.restore import restore
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import is_fresh_start, state_before
from headrace.log.hashes import extend, extend_to
from headrace.log.interface import (
    Entry,
    Log,
    LostLogError,
    MissingRecordError,
    TrimmedError,
    entry_at,
)
from headrace.log.snapshot_labels import Label, labels_on
from headrace_schemas.records import Decision, decode_record

# About a million pods.
MAX_STATE_BYTES = 2**30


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
            if (time_ms is None or label.time_ms <= time_ms) and (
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


async def origin(log: Log, stop: int | None = None) -> Start:
    """The oldest state from which the log can be folded without a break, to `stop` or its end."""
    history = log.history
    start, end = await history.start(), await history.end() if stop is None else stop
    labels = await labels_before(log, end)
    for began_at, named in sorted({(each.began_at, each.log) for each in labels}, reverse=True):
        if max(start, 1) <= began_at < end:
            with suppress(MissingRecordError):
                if log_id((entry := await entry_at(history, began_at)).value) == named:
                    return afresh(log, entry)
    if not start:
        return Start(ClusterState(log.name))
    for label in reversed(labels):
        if found := await restored(log, label):
            return found
    if stop is not None:
        return await origin(log)
    if fresh_starts := [each async for each in history.read(start, end) if is_fresh_start(each)]:
        return afresh(log, fresh_starts[-1])
    raise LostLogError(
        log.name, f"its records before offset {start} are missing, and no snapshot covers them"
    )


async def oldest_chain(log: Log) -> Chain:
    """The earliest hash that is known, among those that the kept records lead on from."""
    if not (start := await log.history.start()):
        return Chain()
    oldest = await origin(log)
    if oldest.label and oldest.label.span_start >= start:
        return _before_span(oldest.label)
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
            found = state.chain.offset, state.chain.log_hash.hex(), state.now_ms
            if found == (label.offset, label.log_hash, label.time_ms):
                return Start(state, label, label.began_at)
    return None


async def good_lines(log: Log, label: Label) -> bytes | None:
    """None if they are another log's, or cannot be read."""
    with suppress(MissingRecordError):
        if await _belongs(log, label):
            return await stored_lines(log, label)
    return None


async def stored_lines(log: Log, label: Label) -> bytes | None:
    """None if they are damaged, incomplete or of a newer format."""
    if label.format > SNAPSHOT_FORMAT:
        return None
    packed = b"".join([await log.snapshots.chunk(position) for position in label.chunks])
    with suppress(zlib.error):
        lines = zlib.decompressobj().decompress(packed, MAX_STATE_BYTES)
        if sha256(lines).hexdigest() == label.state_hash:
            return lines
    return None


async def _belongs(log: Log, label: Label) -> bool:
    history, start = log.history, await log.history.start()
    if not label.began_at <= label.span_start <= label.offset + 1:
        return False
    if label.span_start < start:
        return await _next_decision_agrees(log, label)
    first = await entry_at(history, label.began_at) if label.began_at >= start else None
    if first and log_id(first.value) != label.log:
        return False
    # Any decision in the span holds the hash of all before it, so those need not be read.
    chain = await extend_to(_before_span(label), history, label.offset + 1)
    return chain.log_hash.hex() == label.log_hash


async def _next_decision_agrees(log: Log, label: Label) -> bool:
    """For a snapshot whose own records were trimmed."""
    chain = Chain(offset=label.offset, log_hash=bytes.fromhex(label.log_hash))
    hashes = {chain.offset: label.log_hash}
    async with aclosing(log.history.read(label.offset + 1, await log.history.end())) as entries:
        async for entry in entries:
            if is_fresh_start(entry):
                break
            with suppress(ValidationError):
                record = decode_record(entry.value) if entry.type == "Decision" else None
                if isinstance(record, Decision) and record.basis_offset in hashes:
                    return hashes[record.basis_offset] == record.log_hash
            extend(chain, entry)
            hashes[chain.offset] = chain.log_hash.hex()
    return False


def _before_span(label: Label) -> Chain:
    return Chain(offset=label.span_start - 1, log_hash=bytes.fromhex(label.span_hash))
