"""Finding a state to fold on from: the nearest valid snapshot, or the start of a history."""

import zlib
from collections.abc import Iterable
from contextlib import aclosing, suppress
from copy import copy
from hashlib import sha256
from typing import Annotated, NamedTuple

from pydantic import Field, ValidationError

from headrace.clock import timestamp
from headrace.core.ledger.epochs_and_hashes import Chain, log_id
from headrace.core.snapshot import SNAPSHOT_FORMAT, restore
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import claim_in, extend, extend_to, is_fresh_start, state_before
from headrace.log.interface import (
    Entry,
    Log,
    LostLogError,
    MissingRecordError,
    SnapshotStore,
    Stream,
    TrimmedError,
    entry_at,
)
from headrace.log.records import command_in, first_record, record_in
from headrace_schemas.base import Amount, Model
from headrace_schemas.commands import Command
from headrace_schemas.records import Decision

Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

# About a million pods.
MAX_STATE_BYTES = 2**30


class Stored(Model):
    """Bytes that the chunks hold as one zlib stream."""

    hash: Hash
    chunks: tuple[Amount, ...]


class StoredRuns(Model):
    since_offset: int
    """Where the first of an unbroken line of recorders began."""
    after_offset: int
    after_hash: Hash
    """The last record, and the log's hash, of the snapshot whose runs these follow."""
    ended: Stored
    under_way: Stored


class Label(Model):
    """It is stored after its chunks, so a snapshot that was cut short has none."""

    format: int
    release: str
    log: str
    began_at: Amount = 0
    """The offset of the record that `log` is the id of: zero, or a fresh start's."""
    offset: Amount
    """The last record that was folded into it."""
    time_ms: int
    log_hash: Hash
    span_start: Amount
    span_hash: Hash
    """The log's hash before `span_start`. The records from there must lead on to `log_hash`."""
    state_hash: Hash
    """Of its lines, which the chunks hold as one zlib stream."""
    chunks: tuple[Amount, ...]
    stored_bytes: Amount
    runs: StoredRuns | None = None
    names: Stored | None = None
    """The index of those in the records from `span_start`."""


def label_in(text: bytes) -> Label | None:
    with suppress(ValidationError):
        return Label.model_validate_json(text)
    return None


async def labels_on(snapshot_store: SnapshotStore, *, thinned: bool = False) -> list[Label]:
    """Those that can be read, newest in the log first. A `thinned` one has no state."""
    read = filter(None, map(label_in, await snapshot_store.labels()))
    labels = (label for label in read if thinned or label.chunks)
    return sorted(labels, key=lambda label: label.offset)[::-1]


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
    """The newest valid snapshot before the offset `stop`, and not after this time.

    `stop` must not be past the log's end.
    """
    # If the fault is the log's and not just the snapshot store's, the fold will meet it too.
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
    raise _lost(log, start, labels)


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
    raise _lost(log, start, labels)


async def oldest_chain(log: Log) -> Chain:
    """The earliest hash that is known, among those that the kept records lead on from."""
    if not (start := await log.history.start()):
        return Chain()
    oldest = await earliest(log)
    if oldest.label and oldest.label.span_start >= start:
        return _before_span(oldest.label)
    return copy(oldest.state.chain)


def afresh(log: Log, fresh_start: Entry) -> Start:
    return Start(state_before(fresh_start, log.name), began_at=fresh_start.offset)


async def labels_before(log: Log, stop: int) -> list[Label]:
    """Those that the kept records can be folded on from, newest first."""
    start = await log.history.start()
    return [label for label in await labels_on(log.snapshots) if start <= label.offset + 1 <= stop]


async def belonging(log: Log, first: int, stop: int) -> list[Label]:
    """This log's that index names, with spans within these offsets and apart, oldest first."""
    found, link = list[Label](), None
    for label in await labels_on(log.snapshots, thinned=True):
        is_within = first <= label.span_start <= label.offset < stop
        if label.names and is_within and label.format <= SNAPSHOT_FORMAT:
            with suppress(MissingRecordError):
                # Each vouches for the one that its span leads on from.
                if (label.offset, label.log_hash) == link or await _belongs(log, label):
                    found.append(label)
                    stop, link = label.span_start, (label.span_start - 1, label.span_hash)
    return found[::-1]


async def restored(log: Log, label: Label) -> Start | None:
    """None unless the snapshot is this log's, and restores to what its label says."""
    if lines := await verified_lines(log, label):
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


def _lost(log: Log, start: int, labels: list[Label]) -> LostLogError:
    _refuse_newer(labels)
    cause = f"its records before offset {start} are missing, and no snapshot covers them"
    return LostLogError(log.name, cause)


class Identity(NamedTuple):
    id: str
    began_at: int
    """Zero, or the offset of its fresh start."""


async def identity_of(log: Log, end: int) -> Identity | None:
    """None if the log is empty, or no state can be worked out for `end`."""
    found, start = None, await log.history.start()
    labels = await labels_before(log, end)
    for label in labels:
        if await verified_lines(log, label):
            found, start = Identity(label.log, label.began_at), label.offset + 1
            break
    with suppress(MissingRecordError):
        async for entry in log.history.read(start, end):
            if entry.offset == 0 or is_fresh_start(entry):
                found = Identity(log_id(entry.value), entry.offset)
        if start and not found:
            _refuse_newer(labels)
        return found
    return None


async def id_of(log: Log) -> str:
    """The `log` of its commands' ids. It waits for the first record."""
    while not (found := await identity_of(log, end := await log.history.end())):
        await entry_at(log.history, end)
    return found.id


async def last_command(commands: Stream) -> tuple[int, Command] | None:
    """With its offset. Any number of another program's records may follow it."""
    with suppress(MissingRecordError):
        oldest, stop, span, found = await commands.start(), await commands.end(), 1, None
        while stop > oldest and not found:
            async for entry in commands.read(start := max(oldest, stop - span), stop):
                if command := command_in(entry):
                    found = entry.offset, command
            stop, span = start, span * 4
        return found
    return None


async def verified_lines(log: Log, label: Label) -> bytes | None:
    """None if they are another log's, damaged, incomplete or of a newer format."""
    with suppress(MissingRecordError):
        if label.format <= SNAPSHOT_FORMAT and await _belongs(log, label):
            return await stored_bytes(log, Stored(hash=label.state_hash, chunks=label.chunks))
    return None


async def under_way_at(log: Log, label: Label | None) -> bytes | None:
    """What a recorder of runs needs to go on from this snapshot, if it has that."""
    return await stored_bytes(log, label.runs.under_way) if label and label.runs else None


async def stored_bytes(log: Log, stored: Stored) -> bytes | None:
    """None if they are damaged or incomplete."""
    with suppress(MissingRecordError, zlib.error):
        packed = b"".join([await log.snapshots.chunk(position) for position in stored.chunks])
        found = zlib.decompressobj().decompress(packed, MAX_STATE_BYTES)
        if sha256(found).hexdigest() == stored.hash:
            return found
    return None


def _refuse_newer(labels: Iterable[Label]) -> None:
    """Before a trimmed log is given up as lost: a later release may still have its state."""
    if (newest := max((label.format for label in labels), default=0)) > SNAPSHOT_FORMAT:
        raise HeadraceError(
            f"the log was trimmed, its snapshots have format {newest}, and this release reads up "
            f"to {SNAPSHOT_FORMAT}",
            "Upgrade Headrace. Or delete the snapshots, and `run` rebuilds from the cluster.",
        )


async def _belongs(log: Log, label: Label) -> bool:
    history, start = log.history, await log.history.start()
    if not label.began_at <= label.span_start <= label.offset:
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
            record = record_in(entry.value) if entry.type == "Decision" else None
            if isinstance(record, Decision) and record.basis_offset in hashes:
                return hashes[record.basis_offset] == record.log_hash
            extend(chain, entry)
            hashes[chain.offset] = chain.log_hash.hex()
    return False


def _before_span(label: Label) -> Chain:
    return Chain(offset=label.span_start - 1, log_hash=bytes.fromhex(label.span_hash))
