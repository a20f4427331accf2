"""Storing snapshots of a state that follows the log."""

import asyncio
import zlib
from collections.abc import Iterable
from contextlib import aclosing
from hashlib import sha256

from headrace.core.snapshot import SNAPSHOT_FORMAT, encode
from headrace.core.state import ClusterState
from headrace.log.cursor import Cursor, OnProgress
from headrace.log.interface import Entry, Log
from headrace.log.name_index import NameIndex
from headrace.log.records import this_release
from headrace.log.runs import RunRecorder, encode_ended
from headrace.log.snapshots import (
    Label,
    Start,
    Stored,
    StoredRuns,
    labels_on,
    nearest,
    under_way_at,
    verified_lines,
)

# About 6,000 events, which is all that a reader then has to fold.
MIN_SPACING_BYTES = 2 * 2**20
# A large state spaces its snapshots further, so that they stay a small part of the whole.
LOG_BYTES_PER_SNAPSHOT_BYTE = 3
# Reading a record costs as much as this many bytes of events, however short it is.
RECORD_OVERHEAD_BYTES = 200
CHUNK_BYTES = 512 * 1024
COMPRESSION_LEVEL = 3
# If so many could not be stored, they are let go, and reports fold the log instead.
MAX_UNSTORED_RUNS = 200_000


class SnapshotWriter:
    def __init__(self, log: Log, start: Start, under_way: bytes | None = None) -> None:
        """`under_way` is what `under_way_at` gives for the start."""
        self._log = log
        self.begin(start, under_way)

    def begin(self, start: Start, under_way: bytes | None = None) -> None:
        self.runs = RunRecorder(start.state, under_way)
        """Call its `observe` after each record."""
        self._runs_after = start.state.chain.offset, start.state.chain.log_hash.hex()
        self._state, self._began_at = start.state, start.began_at
        self._stepped_ms = start.state.stepped_ms
        self._begin_span(start.label.stored_bytes if start.label else 0)
        if start.began_at and not start.label:
            # Readers find a fresh start by the label of its first snapshot.
            self._bytes_to_go = 0

    def is_due_after(self, entry: Entry) -> bool:
        """Call once for each record that is folded."""
        self._names.add(entry.value)
        self._bytes_to_go -= len(entry.value) + RECORD_OVERHEAD_BYTES
        was_ms, self._stepped_ms = self._stepped_ms, self._state.stepped_ms
        # A search by time stops at the first record that is later, so it must start after those.
        return self._bytes_to_go <= 0 or self._stepped_ms < was_ms

    async def write(self) -> None:
        """Nothing may be folded into the state until this returns."""
        stored_bytes = 0
        try:
            stored_bytes = (await self._already_there() or await self._store()).stored_bytes
        finally:
            self._begin_span(stored_bytes)
            if stored_bytes or len(self.runs.ended) > MAX_UNSTORED_RUNS:
                self.runs.ended, self._runs_after = [], self._here

    def _begin_span(self, stored_bytes: int) -> None:
        chain = self._state.chain
        self._span_start, self._span_hash = chain.offset + 1, chain.log_hash
        self._names = NameIndex()
        self._bytes_to_go = max(MIN_SPACING_BYTES, stored_bytes * LOG_BYTES_PER_SNAPSHOT_BYTE)

    async def _already_there(self) -> Label | None:
        """A worker that takes the pool over comes by the same points as the last one did."""
        for label in await labels_on(self._log.snapshots):
            runs, is_here = label.runs, (label.offset, label.log_hash) == self._here
            is_alike = is_here and runs and runs.since_offset == self.runs.since_offset
            if is_alike and await verified_lines(self._log, label):
                return label
        return None

    @property
    def _here(self) -> tuple[int, str]:
        return self._state.chain.offset, self._state.chain.log_hash.hex()

    async def _store(self) -> Label:
        state = self._state
        stored, stored_bytes = await self._store_chunks(encode(state))
        # After the state's, so that a trim which keeps those keeps these.
        ended, _ = await self._store_chunks([encode_ended(self.runs.ended)])
        under_way, more_bytes = await self._store_chunks([self.runs.under_way()])
        names, _ = await self._store_chunks([self._names.encode(state.chain)])
        after_offset, after_hash = self._runs_after
        label = Label(
            format=SNAPSHOT_FORMAT,
            release=this_release(),
            log=state.chain.log_id,
            began_at=self._began_at,
            offset=state.chain.offset,
            time_ms=state.now_ms,
            log_hash=state.chain.log_hash.hex(),
            span_start=self._span_start,
            span_hash=self._span_hash.hex(),
            state_hash=stored.hash,
            chunks=stored.chunks,
            stored_bytes=stored_bytes + more_bytes,
            runs=StoredRuns(
                since_offset=self.runs.since_offset,
                after_offset=after_offset,
                after_hash=after_hash,
                ended=ended,
                under_way=under_way,
            ),
            names=names,
        )
        await self._log.snapshots.add_label(label.encode())
        return label

    async def _store_chunks(self, parts: Iterable[bytes]) -> tuple[Stored, int]:
        """With how many bytes they take."""
        digest, packer, packed = sha256(), zlib.compressobj(COMPRESSION_LEVEL), bytearray()
        for part in parts:
            digest.update(part)
            packed += packer.compress(part)
            # The allocator may share this process.
            await asyncio.sleep(0)
        packed += packer.flush()
        add, starts = self._log.snapshots.add_chunk, range(0, len(packed), CHUNK_BYTES)
        chunks = [await add(bytes(packed[at : at + CHUNK_BYTES])) for at in starts]
        return Stored(hash=digest.hexdigest(), chunks=tuple(chunks)), len(packed)


async def write_snapshots(log: Log, on_progress: OnProgress) -> ClusterState:
    """For a log that no processor has followed. Returns the state at its end."""
    end = await log.history.end()
    start = await nearest(log, end)
    writer = SnapshotWriter(log, start, await under_way_at(log, start.label))
    cursor = Cursor(log, start, writer.begin)
    async with aclosing(cursor.read(end, on_progress)) as records:
        async for entry, _ in records:
            writer.runs.observe()
            if writer.is_due_after(entry):
                await writer.write()
    return cursor.state
