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

from headrace.core.state import DEFAULT_POOL
from headrace.log.interface import Entry, Message, MissingRecordError, Table, refuse_oversized
from headrace.log.pools import partition_of
from headrace.log.sqlite_file import connect, explained

READ_PAGE_RECORDS = 64
# How soon a reader notices what another process appended.
POLL_S = 0.25
DELETE_TURN_S = 0.05
# A writer that finds the file busy tries again at least every 100 ms.
DELETE_PAUSE_S = 0.11

Result = TypeVar("Result")


class _Database:
    """One thread does all the work, so that a slow disk never stalls the event loop."""

    def __init__(self, path: Path, connection: sqlite3.Connection, thread: ThreadPoolExecutor):
        self.path, self._connection, self._thread = path, connection, thread

    async def transact(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        def run() -> Result:
            with explained(self.path), self._connection:
                return work(self._connection)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)


class _Stream:
    def __init__(self, database: _Database, table: str) -> None:
        self._database, self._table = database, table
        self._appended = asyncio.Event()

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)

        def insert(db: sqlite3.Connection) -> int:
            first = self._end(db)
            rows = ((first + i, each.type, each.value) for i, each in enumerate(messages))
            db.executemany(f"INSERT INTO {self._table} VALUES (?, ?, ?)", rows)
            return first + len(messages) - 1

        last = await self._database.transact(insert)
        self._appended.set()
        self._appended = asyncio.Event()
        return last

    async def start(self) -> int:
        query = f"SELECT coalesce(min(offset), 0) FROM {self._table}"
        return await self._database.transact(lambda db: int(db.execute(query).fetchone()[0]))

    async def end(self) -> int:
        return await self._database.transact(self._end)

    async def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        while stop is None or start < stop:
            appended = self._appended
            size = READ_PAGE_RECORDS if stop is None else min(READ_PAGE_RECORDS, stop - start)
            page = await self._page(start, size)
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

    async def _page(self, start: int, size: int) -> list[Entry]:
        # The cast is for a value that somebody has edited, which SQLite then holds as text.
        query = (
            f"SELECT offset, type, CAST(value AS BLOB) FROM {self._table} "
            "WHERE offset >= ? ORDER BY offset LIMIT ?"
        )
        return await self._database.transact(
            lambda db: [Entry(*row).within_limits() for row in db.execute(query, (start, size))]
        )

    def _end(self, db: sqlite3.Connection) -> int:
        query = f"SELECT coalesce(max(offset) + 1, 0) FROM {self._table}"
        return int(db.execute(query).fetchone()[0])


class _Shelf:
    def __init__(self, database: _Database) -> None:
        self._database = database

    async def add_chunk(self, chunk: bytes) -> int:
        return await self._add("snapshot_chunks", chunk)

    async def add_label(self, label: bytes) -> None:
        await self._add("snapshot_labels", label)

    async def chunk(self, position: int) -> bytes:
        return b"".join(await self._values("snapshot_chunks", "WHERE position = ?", position))

    async def labels(self) -> list[bytes]:
        return await self._values("snapshot_labels", "ORDER BY position")

    async def _add(self, table: str, value: bytes) -> int:
        query = f"INSERT INTO {table} (value) VALUES (?)"
        return await self._database.transact(lambda db: db.execute(query, (value,)).lastrowid or 0)

    async def _values(self, table: str, clause: str, *arguments: int) -> list[bytes]:
        def select(db: sqlite3.Connection) -> list[bytes]:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
                return []
            query = f"SELECT CAST(value AS BLOB) FROM {table} {clause}"
            return [value for (value,) in db.execute(query, arguments)]

        return await self._database.transact(select)


class SqliteLog:
    name = DEFAULT_POOL
    pools: tuple[str, ...] = (DEFAULT_POOL,)

    def __init__(self, database: _Database) -> None:
        self._database = database
        self.history = _Stream(database, "log")
        self.commands = _Stream(database, "commands")
        self.snapshots = _Shelf(database)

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
        cuts = {"log": record, "commands": command}
        for table, before in (cuts | {"snapshot_labels": kept, "snapshot_chunks": chunk}).items():
            # In short transactions with gaps between them, since a scheduler may be waiting.
            while await self._database.transact(partial(_delete_some, table, before)):  # noqa: ASYNC110
                await asyncio.sleep(DELETE_PAUSE_S)

    async def write_rows(self, changes: Sequence[tuple[Table, str, bytes | None]]) -> None:
        """A value of None deletes its row. On Kafka, Faust does this."""
        # A deleted row stays as an empty value, for followers to see. So no rowid is used twice,
        # and each write gets a higher one.
        rows = [(table, key, value or b"") for table, key, value in changes]
        query = "REPLACE INTO table_rows VALUES (?, ?, ?)"
        await self._database.transact(lambda db: db.executemany(query, rows))


def _delete_some(table: str, before: int, db: sqlite3.Connection) -> bool:
    """Return whether there may be more."""
    deadline = time.monotonic() + DELETE_TURN_S
    oldest = f"SELECT rowid FROM {table} WHERE rowid < ? ORDER BY rowid LIMIT {READ_PAGE_RECORDS}"
    while db.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (before,)).rowcount:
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
