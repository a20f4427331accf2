"""The log in one SQLite file. One process writes, and any number may read meanwhile."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.errors import HeadraceError
from headrace.log.address import partition_of
from headrace.log.interface import (
    Appends,
    Disk,
    Entry,
    Log,
    Message,
    MissingRecordError,
    Table,
    refuse_oversized,
)
from headrace.log.snapshots import label_in
from headrace.log.sqlite_file import connect, disk_of, explained, has_table, has_writer
from headrace.log.sqlite_records import READ_PAGE_RECORDS, Records, delete_oldest_rows

# How soon a reader notices what another process appended.
POLL_S = 0.25
DELETE_SLICE_S = 0.05
# A writer that finds the file busy tries again at least every 100 ms.
DELETE_PAUSE_S = 0.11
# The newest snapshots are all kept, up to either limit. They would take a third of what the
# records did before compression, so of the older ones only a few are.
DENSE_SNAPSHOTS = 1_000
DENSE_SNAPSHOT_BYTES = 512 * 2**20
OLD_SNAPSHOTS_FOR_ONE_KEPT = 64
MAX_SNAPSHOTS_DROPPED_AT_ONCE = 16
# The one follower of the tables is in the writer's process, and never this far behind.
TOMBSTONE_WRITES = 100_000
MAX_ROWS_SWEPT_AT_ONCE = 10_000

Result = TypeVar("Result")


class _Database:
    """One thread does all the work, so that a slow disk never stalls the event loop."""

    def __init__(self, path: Path, connection: sqlite3.Connection, thread: ThreadPoolExecutor):
        self.path, self._connection, self._thread = path, connection, thread
        self.appends = Appends()

    async def transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        def run() -> Result:
            with explained(self.path), self._connection:
                return work(self._connection)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    async def disk(self) -> Disk | None:
        with suppress(HeadraceError):
            return await self.transact(partial(disk_of, self.path))
        return None

    async def replicas(self) -> None:
        """They are the volume's business."""

    async def has_allocator(self) -> bool | None:
        """The one writer has every role."""
        return has_writer(self.path)


class _Stream:
    def __init__(self, database: _Database, table: str) -> None:
        self._database, self.records = database, Records(table)
        self._appended = asyncio.Event()

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)
        with self._database.appends.in_flight():
            last = await self._database.transact(partial(self.records.append, messages))
        self._appended.set()
        self._appended = asyncio.Event()
        return last

    async def start(self) -> int:
        return await self._database.transact(self.records.start)

    async def end(self) -> int:
        return await self._database.transact(self.records.end)

    async def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        while stop is None or start < stop:
            appended = self._appended
            size = READ_PAGE_RECORDS if stop is None else min(READ_PAGE_RECORDS, stop - start)
            page = await self._database.transact(partial(self.records.page, start, size))
            for entry in page:
                if entry.offset != start:
                    raise MissingRecordError(
                        f"record {start} is missing from {self._database.path}",
                        "Restore the file from a backup, or start a new log.",
                    )
                start += 1
                yield entry
            if len(page) < size:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S):
                        await appended.wait()


class _SnapshotStore:
    def __init__(self, database: _Database) -> None:
        self._database = database

    async def add_chunk(self, chunk: bytes) -> int:
        return await self._add("snapshot_chunks", chunk)

    async def add_label(self, label: bytes) -> None:
        await self._add("snapshot_labels", label)
        await self._database.transact(_thin_snapshots)

    async def chunk(self, position: int) -> bytes:
        return b"".join(await self._values("snapshot_chunks", "WHERE position = ?", position))

    async def labels(self) -> list[bytes]:
        return await self._values("snapshot_labels", "ORDER BY position")

    async def _add(self, table: str, value: bytes) -> int:
        query = f"INSERT INTO {table} (value) VALUES (?)"
        return await self._database.transact(lambda db: db.execute(query, (value,)).lastrowid or 0)

    async def _values(self, table: str, clause: str, *arguments: int) -> list[bytes]:
        def select(db: sqlite3.Connection) -> list[bytes]:
            if not has_table(db, table):
                return []
            query = f"SELECT CAST(value AS BLOB) FROM {table} {clause}"
            return [value for (value,) in db.execute(query, arguments)]

        return await self._database.transact(select)


def _thin_snapshots(db: sqlite3.Connection) -> None:
    stored = db.execute("SELECT position, CAST(value AS BLOB) FROM snapshot_labels ORDER BY 1")
    read = ((position, label_in(value)) for position, value in stored)
    labels = {position: label for position, label in read if label and label.chunks}
    # The first of each history tells where it begins, and in a trimmed log holds its oldest state.
    firsts = {(label.log, label.began_at): position for position, label in reversed(labels.items())}
    needed, newer_bytes, spare = set(firsts.values()), 0, []
    for newer, (position, label) in enumerate(reversed(labels.items())):
        is_old = newer >= DENSE_SNAPSHOTS or newer_bytes >= DENSE_SNAPSHOT_BYTES
        if is_old and position % OLD_SNAPSHOTS_FOR_ONE_KEPT and position not in needed:
            spare.append(position)
        newer_bytes += label.stored_bytes
    for position in spare[-MAX_SNAPSHOTS_DROPPED_AT_ONCE:]:
        label = labels[position]
        # Reports still need the runs that ended before it.
        if label.runs:
            thinned = label.model_copy(update={"chunks": ()}).encode()
            db.execute(
                "UPDATE snapshot_labels SET value = ? WHERE position = ?", (thinned, position)
            )
        else:
            db.execute("DELETE FROM snapshot_labels WHERE position = ?", (position,))
        under_way = label.runs.under_way.chunks if label.runs else ()
        chunks = [(chunk,) for chunk in (*label.chunks, *under_way)]
        db.executemany("DELETE FROM snapshot_chunks WHERE position = ?", chunks)


class SqliteLog(Log):
    history: _Stream
    commands: _Stream
    name = DEFAULT_POOL
    pools: tuple[str, ...] = (DEFAULT_POOL,)

    def __init__(self, database: _Database) -> None:
        self._database = database
        self.history = _Stream(database, "log")
        self.commands = _Stream(database, "commands")
        self.snapshots = _SnapshotStore(database)
        self.health = database
        self._swept_to = 0

    def pool(self, name: str) -> "SqliteLog":
        partition_of(name, self.pools)
        return self

    async def binder_position(self) -> int:
        query = "SELECT coalesce(max(offset), 0) FROM positions WHERE reader = 'binder'"
        return await self._database.transact(lambda db: int(db.execute(query).fetchone()[0]))

    async def commit_binder_position(self, offset: int) -> None:
        query = "REPLACE INTO positions VALUES ('binder', ?)"
        await self._database.transact(lambda db: db.execute(query, (offset,)))

    async def rows(self, table: Table) -> dict[str, bytes]:
        query = "SELECT key, value FROM table_rows WHERE name = ? AND length(value)"
        return await self._database.transact(lambda db: dict(db.execute(query, (table,))))

    async def follow(self, table: Table) -> AsyncGenerator[Mapping[str, bytes | None]]:
        seen, rows = await self._database.transact(partial(_written_since, table, 0))
        yield {key: value for key, value in rows.items() if value is not None}
        while True:
            await asyncio.sleep(POLL_S)
            seen, rows = await self._database.transact(partial(_written_since, table, seen))
            if rows:
                yield rows

    async def drop_before(self, record: int, command: int, label: bytes, chunk: int) -> None:
        find = "SELECT coalesce(min(position), 0) FROM snapshot_labels WHERE value = ?"
        kept = await self._database.transact(lambda db: db.execute(find, (label,)).fetchone()[0])
        for delete in (
            partial(self.history.records.delete_oldest, record),
            partial(self.commands.records.delete_oldest, command),
            partial(delete_oldest_rows, "snapshot_labels", kept),
            partial(delete_oldest_rows, "snapshot_chunks", chunk),
        ):
            # In short transactions with gaps between them, since a scheduler may be waiting.
            while await self._database.transact(partial(_delete_some, delete)):  # noqa: ASYNC110
                await asyncio.sleep(DELETE_PAUSE_S)

    async def write_rows(self, changes: Sequence[tuple[Table, str, bytes | None]]) -> None:
        """A value of None deletes its row. On Kafka, Faust does this."""
        # A deleted row stays for a while as an empty value, for followers to see. The last one
        # always does, so each write gets a higher rowid.
        rows = [(table, key, value or b"") for table, key, value in changes]

        def write(db: sqlite3.Connection) -> None:
            self._drop_old_tombstones(db)
            db.executemany("REPLACE INTO table_rows VALUES (?, ?, ?)", rows)

        await self._database.transact(write)

    def _drop_old_tombstones(self, db: sqlite3.Connection) -> None:
        """A stretch at a time, since an earlier release has left all of them."""
        (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM table_rows").fetchone()
        (first,) = db.execute(
            "SELECT coalesce(min(rowid), 0) FROM table_rows WHERE rowid >= ?", (self._swept_to,)
        ).fetchone()
        stop = min(first + MAX_ROWS_SWEPT_AT_ONCE, last - TOMBSTONE_WRITES)
        if stop > first:
            query = "DELETE FROM table_rows WHERE rowid >= ? AND rowid < ? AND NOT length(value)"
            db.execute(query, (first, stop))
            self._swept_to = stop


def _delete_some(delete: Callable[[sqlite3.Connection], bool], db: sqlite3.Connection) -> bool:
    """Return whether there may be more."""
    db.execute("BEGIN IMMEDIATE")
    deadline = time.monotonic() + DELETE_SLICE_S
    while delete(db):
        if time.monotonic() > deadline:
            return True
    return False


def _written_since(
    table: Table, seen: int, db: sqlite3.Connection
) -> tuple[int, dict[str, bytes | None]]:
    (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM table_rows").fetchone()
    # The plus keeps SQLite from walking the whole table by its index of names.
    query = "SELECT key, value FROM table_rows WHERE rowid > ? AND +name = ?"
    return last, {key: value or None for key, value in db.execute(query, (seen, table))}


@asynccontextmanager
async def open_sqlite(path: Path, *, write: bool, trim: bool = False) -> AsyncIterator[SqliteLog]:
    with connect(path, write=write, trim=trim) as connection, ThreadPoolExecutor(1) as thread:
        yield SqliteLog(_Database(path, connection, thread))
