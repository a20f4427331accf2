"""Opening an SQLite log: its schema, its one writer, and telling it from other files."""

import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.log.interface import Disk, NoLogError

APPLICATION_ID = int.from_bytes(b"HDRC")
# A file has version 1 until its first records are compressed. A release that knows no other would
# take those for lost.
SCHEMA_VERSION = 2
MAX_IDLE_WAL_BYTES = 16 * 2**20
# Somebody who only asks whether there is a writer holds the lock for a moment.
LOCK_ATTEMPTS = 5
LOCK_PAUSE_S = 0.02

_SCHEMA = f"""
BEGIN;
CREATE TABLE log (offset INTEGER PRIMARY KEY, type TEXT NOT NULL, value BLOB NOT NULL);
CREATE TABLE commands (offset INTEGER PRIMARY KEY, type TEXT NOT NULL, value BLOB NOT NULL);
CREATE TABLE positions (reader TEXT PRIMARY KEY, offset INTEGER NOT NULL);
CREATE TABLE table_rows (name TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (name, key));
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
# A file is a log with or without these, so adding them leaves its format as it was.
_LATER_SCHEMA = """
BEGIN;
CREATE TABLE IF NOT EXISTS log_segments (
    first INTEGER PRIMARY KEY, last INTEGER NOT NULL, value BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS commands_segments (
    first INTEGER PRIMARY KEY, last INTEGER NOT NULL, value BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS snapshot_labels (position INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS snapshot_chunks (position INTEGER PRIMARY KEY, value BLOB NOT NULL);
COMMIT;
"""


@contextmanager
def connect(path: Path, *, write: bool, trim: bool = False) -> Iterator[sqlite3.Connection]:
    """A trim appends nothing, so it may work beside the one writer."""
    with ExitStack() as stack:
        with explained(path):
            connection = _open(path, stack, write=write)
            connection.execute(f"PRAGMA query_only = {not (write or trim)}")
        yield connection


def _open(path: Path, stack: ExitStack, *, write: bool) -> sqlite3.Connection:
    if path.is_dir():
        raise HeadraceError(f"{path} is a folder, not a log", "Give --log the path of a file.")
    if not write and not path.exists():
        raise NoLogError(
            f"there is no log at {path}", "Check the path, or make one with `headrace demo`."
        )
    uri = f"{path.resolve().as_uri()}?{'mode=rwc' if write else _reading_mode(path.resolve())}"
    connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
    stack.enter_context(closing(connection))
    # Before anything is written, so that somebody else's file is left as it was.
    if not (write and _is_blank(connection)):
        _check_is_log(path, connection)
    if write:
        stack.enter_context(_sole_writer(path))
        connection.execute("PRAGMA journal_mode = WAL")
        # A decision must outlast a power cut before anything acts on it.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {MAX_IDLE_WAL_BYTES}")
        # Some builds would write zeros over all that is deleted, which a full disk has no room for.
        connection.execute("PRAGMA secure_delete = FAST")
        if _is_blank(connection):
            connection.executescript(_SCHEMA)
        connection.executescript(_LATER_SCHEMA)
    return connection


def _reading_mode(path: Path) -> str:
    # SQLite cannot make its WAL files in a read-only folder. If none is there, nobody is writing.
    if not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists():
        return "immutable=1"
    # Not read-only: only a connection that may write clears away the WAL files.
    return "mode=rw"


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, OSError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise _not_a_log(path) from None
        if _is_disk_full(error, path):
            raise HeadraceError(
                f"the disk of the log at {path} is full ({error})",
                "Grow the volume, and start again. Nothing that was stored is lost.",
            ) from None
        raise HeadraceError(
            f"cannot use the log at {path}: {error}",
            "Check that its folder exists, is writable and has room, or restore it from a backup.",
        ) from None


def _is_disk_full(error: Exception, path: Path) -> bool:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
        return True
    # SQLite has other words for it when it cannot make the files beside the log.
    with suppress(OSError):
        return shutil.disk_usage(path.resolve().parent).free < 2**16
    return False


def has_table(connection: sqlite3.Connection, name: str) -> bool:
    """Only a writer adds those that later releases brought."""
    found = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone()
    return found is not None


def disk_of(path: Path, connection: sqlite3.Connection) -> Disk:
    """The file never shrinks, so its unused pages count as free."""
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    (unused,), path, size = connection.execute(query).fetchone(), path.resolve(), 0
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            size += Path(f"{path}{suffix}").stat().st_size
    return Disk(max(0, size - unused), shutil.disk_usage(path.parent).free + unused)


def has_writer(path: Path) -> bool | None:
    """None if this user may not ask."""
    try:
        with _lock_path(path).open() as lock:
            return not _locks(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    except PermissionError:
        return None


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    lock_path, attempts = _lock_path(path), 0
    while attempts < LOCK_ATTEMPTS:
        with lock_path.open("a") as lock:
            if not _locks(lock.fileno(), fcntl.LOCK_EX):
                attempts += 1
                time.sleep(LOCK_PAUSE_S)
            # The last writer may have removed the file since we opened it.
            elif _is_at(lock.fileno(), lock_path):
                try:
                    yield
                finally:
                    lock_path.unlink(missing_ok=True)
                return
    raise HeadraceError(
        f"another Headrace is writing to {path}", "Stop it first, or use another file."
    )


def _lock_path(path: Path) -> Path:
    # A file of its own: closing any descriptor of the database would drop SQLite's locks on it.
    return Path(f"{path.resolve()}.lock")


def _locks(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _is_blank(connection: sqlite3.Connection) -> bool:
    marked = connection.execute("PRAGMA application_id").fetchone()[0]
    return not marked and connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None


def _check_is_log(path: Path, connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise _not_a_log(path)
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise HeadraceError(
            f"{path} has file format {version}, and this release reads up to {SCHEMA_VERSION}",
            "Upgrade Headrace.",
        )


def _not_a_log(path: Path) -> HeadraceError:
    return HeadraceError(
        f"{path} is not a Headrace log", "Give --log a file that Headrace wrote, or a new path."
    )
