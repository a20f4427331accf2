"""The records of one stream in an SQLite file: the newest in rows, and the rest compressed.

A segment holds a run of consecutive records, byte for byte. Records only ever move from rows to a
segment, the oldest first and in one transaction.
"""

import sqlite3
import struct
import zlib
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate, pairwise

import cramjam

from headrace.log.interface import MAX_MESSAGE_BYTES, Entry, Message
from headrace.log.sqlite_file import SCHEMA_VERSION, has_table

READ_PAGE_RECORDS = 64
# This much of the newest stays in rows, for programs that follow the table with SQL.
PLAIN_BYTES = 64 * 2**20
# Finding where that begins reads all of it, so it is done only after this much more has come.
MEASURE_AFTER_BYTES = 16 * 2**20
# Larger ones compress no better, and an append would wait longer for one.
SEGMENT_BYTES = 2**20
MAX_SEGMENT_BYTES = SEGMENT_BYTES + 2 * MAX_MESSAGE_BYTES
ZSTD_LEVEL = 9

_LENGTHS_BYTES = 8
# The cast is for a value that somebody has edited, which SQLite then holds as text.
_COLUMNS = "offset, type, CAST(value AS BLOB)"


class Records:
    """Its methods run on the database's thread."""

    def __init__(self, table: str) -> None:
        self._rows, self._segments = table, f"{table}_segments"
        self._old_before = 0
        self._unmeasured_bytes = MEASURE_AFTER_BYTES
        self._last_read: list[Entry] = []

    def start(self, db: sqlite3.Connection) -> int:
        start = self._first_row(db)
        if has_table(db, self._segments):
            query = f"SELECT coalesce(min(first), ?) FROM {self._segments}"
            (start,) = db.execute(query, (start,)).fetchone()
        return start

    def end(self, db: sqlite3.Connection) -> int:
        # The last record is never compressed.
        query = f"SELECT coalesce(max(offset) + 1, 0) FROM {self._rows}"
        return int(db.execute(query).fetchone()[0])

    def append(self, messages: Sequence[Message], db: sqlite3.Connection) -> int:
        size = sum(len(each.value) for each in messages)
        # First, since on a full disk that makes the room. And more than is appended, so that a
        # file which an earlier release wrote is caught up with.
        for _ in range(1 + 2 * size // SEGMENT_BYTES):
            with db:
                if not self._compress(db):
                    break
        first = self.end(db)
        rows = ((first + i, each.type, each.value) for i, each in enumerate(messages))
        db.executemany(f"INSERT INTO {self._rows} VALUES (?, ?, ?)", rows)
        self._unmeasured_bytes += size
        return first + len(messages) - 1

    def page(self, start: int, size: int, db: sqlite3.Connection) -> list[Entry]:
        """`size` records from `start`, or all that there are. Missing ones leave a gap."""
        db.execute("BEGIN")
        page: list[Entry] = []
        first_row = self._first_row(db)
        while len(page) < size and start < first_row and (run := self._segment_with(start, db)):
            page += run[start - run[0].offset :][: size - len(page)]
            start = page[-1].offset + 1
        query = f"SELECT {_COLUMNS} FROM {self._rows} WHERE offset >= ? ORDER BY offset LIMIT ?"
        rows = db.execute(query, (start, size - len(page)))
        return page + [Entry(*row).within_limits() for row in rows]

    def delete_oldest(self, before: int, db: sqlite3.Connection) -> bool:
        """Delete a few records. False if none was left. Call it with the write lock."""
        query = f"SELECT first, last FROM {self._segments} WHERE first < ? ORDER BY first LIMIT 1"
        if has_table(db, self._segments) and (found := db.execute(query, (before,)).fetchone()):
            first, last = found
            kept = self._segment_with(first, db)[before - first :] if last >= before else []
            db.execute(f"DELETE FROM {self._segments} WHERE first = ?", (first,))
            if kept:
                self._store(kept, db)
            return True
        return delete_oldest_rows(self._rows, before, db)

    def _first_row(self, db: sqlite3.Connection) -> int:
        return int(db.execute(f"SELECT coalesce(min(offset), 0) FROM {self._rows}").fetchone()[0])

    def _compress(self, db: sqlite3.Connection) -> bool:
        """Make one segment. False if too little is old enough."""
        if self._unmeasured_bytes >= MEASURE_AFTER_BYTES:
            self._old_before, self._unmeasured_bytes = self._first_to_stay_plain(db), 0
        if not self._old_before:
            return False
        # A trim may be at work on the same records.
        db.execute("BEGIN IMMEDIATE")
        if not (run := self._oldest_run(db)):
            self._old_before = 0
            return False
        db.execute(f"DELETE FROM {self._rows} WHERE offset <= ?", (run[-1].offset,))
        self._store(run, db)
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        return True

    def _first_to_stay_plain(self, db: sqlite3.Connection) -> int:
        newer_bytes = 0
        query = f"SELECT offset, length(value) FROM {self._rows} ORDER BY offset DESC"
        with closing(db.execute(query)) as sizes:
            for offset, size in sizes:
                if (newer_bytes := newer_bytes + size) >= PLAIN_BYTES:
                    return int(offset)
        return 0

    def _oldest_run(self, db: sqlite3.Connection) -> list[Entry]:
        run: list[Entry] = []
        size = 0
        query = f"SELECT {_COLUMNS} FROM {self._rows} WHERE offset < ? ORDER BY offset"
        with closing(db.execute(query, (self._old_before,))) as rows:
            for row in rows:
                entry = Entry(*row).within_limits()
                if size >= SEGMENT_BYTES or (run and entry.offset != run[-1].offset + 1):
                    return run
                run.append(entry)
                size += _LENGTHS_BYTES + len(entry.type.encode()) + len(entry.value)
        return []

    def _store(self, run: Sequence[Entry], db: sqlite3.Connection) -> None:
        query = f"INSERT INTO {self._segments} VALUES (?, ?, ?)"
        db.execute(query, (run[0].offset, run[-1].offset, _packed(run)))

    def _segment_with(self, offset: int, db: sqlite3.Connection) -> list[Entry]:
        """Empty if there is none, or it is damaged."""
        if not has_table(db, self._segments):
            return []
        query = f"SELECT * FROM {self._segments} WHERE first <= ? ORDER BY first DESC LIMIT 1"
        first, last, value = db.execute(query, (offset,)).fetchone() or (0, -1, b"")
        if last < offset:
            return []
        if not self._last_read or self._last_read[0].offset != first:
            self._last_read = _unpacked(first, last, value)
        return self._last_read


def delete_oldest_rows(table: str, before: int, db: sqlite3.Connection) -> bool:
    oldest = f"SELECT rowid FROM {table} WHERE rowid < ? ORDER BY rowid LIMIT {READ_PAGE_RECORDS}"
    return bool(db.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (before,)).rowcount)


def _packed(run: Sequence[Entry]) -> bytes:
    parts = [part for entry in run for part in (entry.type.encode(), entry.value)]
    plain = b"".join([struct.pack(f">{len(parts)}I", *map(len, parts)), *parts])
    return bytes(cramjam.zstd.compress(plain + _checksum(plain), ZSTD_LEVEL))


def _unpacked(first: int, last: int, value: bytes) -> list[Entry]:
    buffer, count = bytearray(MAX_SEGMENT_BYTES), last + 1 - first
    try:
        whole = bytes(buffer[: cramjam.zstd.decompress_into(value, buffer)])
        plain, checksum = whole[:-4], whole[-4:]
        lengths = struct.unpack_from(f">{2 * count}I", plain)
    except (cramjam.DecompressionError, struct.error, TypeError):
        return []
    edges = list(accumulate(lengths, initial=count * _LENGTHS_BYTES))
    if checksum != _checksum(plain) or edges[-1] != len(plain):
        return []
    parts = [plain[begin:end] for begin, end in pairwise(edges)]
    return [Entry(first + i, parts[2 * i].decode(), parts[2 * i + 1]) for i in range(count)]


def _checksum(plain: bytes) -> bytes:
    return zlib.crc32(plain).to_bytes(4)
