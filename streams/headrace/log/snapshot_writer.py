"""Storing snapshots of a state that follows the log."""

import asyncio
import zlib
from contextlib import aclosing
from hashlib import sha256

from headrace.core.snapshot import SNAPSHOT_FORMAT, encode
from headrace.core.state import ClusterState
from headrace.log.cursor import Cursor, OnProgress
from headrace.log.interface import Entry, Log
from headrace.log.records import this_release
from headrace.log.snapshots import Label, Start, labels_on, nearest, verified_lines

# About 6,000 events, which is all that a reader then has to fold.
MIN_SPACING_BYTES = 2 * 2**20
# A large state spaces its snapshots further, so that they stay a small part of the whole.
LOG_BYTES_PER_SNAPSHOT_BYTE = 3
# Reading a record costs as much as this many bytes of events, however short it is.
RECORD_OVERHEAD_BYTES = 200
CHUNK_BYTES = 512 * 1024
COMPRESSION_LEVEL = 3


class SnapshotWriter:
    def __init__(self, log: Log, start: Start) -> None:
        self._log = log
        self.begin(start)

    def begin(self, start: Start) -> None:
        self._state, self._began_at = start.state, start.began_at
        self._stepped_ms = start.state.stepped_ms
        self._begin_span(start.label.stored_bytes if start.label else 0)
        if start.began_at and not start.label:
            # Readers find a fresh start by the label of its first snapshot.
            self._bytes_to_go = 0

    def is_due_after(self, entry: Entry) -> bool:
        """Call once for each record that is folded."""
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

    def _begin_span(self, stored_bytes: int) -> None:
        chain = self._state.chain
        self._span_start, self._span_hash = chain.offset + 1, chain.log_hash
        self._bytes_to_go = max(MIN_SPACING_BYTES, stored_bytes * LOG_BYTES_PER_SNAPSHOT_BYTE)

    async def _already_there(self) -> Label | None:
        """A worker that takes the pool over comes by the same points as the last one did."""
        here = self._state.chain.offset, self._state.chain.log_hash.hex()
        for label in await labels_on(self._log.snapshots):
            if (label.offset, label.log_hash) == here and await verified_lines(self._log, label):
                return label
        return None

    async def _store(self) -> Label:
        state, snapshot_store = self._state, self._log.snapshots
        state_hash, packer, packed = sha256(), zlib.compressobj(COMPRESSION_LEVEL), bytearray()
        for line in encode(state):
            state_hash.update(line)
            packed += packer.compress(line)
            # The allocator may share this process.
            await asyncio.sleep(0)
        packed += packer.flush()
        starts = range(0, len(packed), CHUNK_BYTES)
        chunks = [
            await snapshot_store.add_chunk(bytes(packed[at : at + CHUNK_BYTES])) for at in starts
        ]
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
            state_hash=state_hash.hexdigest(),
            chunks=tuple(chunks),
            stored_bytes=len(packed),
        )
        await snapshot_store.add_label(label.encode())
        return label


async def write_snapshots(log: Log, on_progress: OnProgress) -> ClusterState:
    """For a log that no processor has followed. Returns the state at its end."""
    end = await log.history.end()
    start = await nearest(log, end)
    writer = SnapshotWriter(log, start)
    cursor = Cursor(log, start, writer.begin)
    async with aclosing(cursor.read(end, on_progress)) as records:
        async for entry, _ in records:
            if writer.is_due_after(entry):
                await writer.write()
    return cursor.state
