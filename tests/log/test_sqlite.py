import fcntl
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from headrace.errors import HeadraceError
from headrace.log.interface import Message, MissingRecordError
from headrace.log.opening import open_log
from testbed.headrace_run import BYTECODE
from testbed.waiting import background

NOTE = Message("Note", b"x" * 1000)
UNPRIVILEGED_READER = """
import asyncio, os, pathlib, sys
from headrace.log.sqlite import open_sqlite

async def main():
    # Root may write anywhere.
    if os.getuid() == 0:
        os.setuid(65534)
    async with open_sqlite(pathlib.Path(sys.argv[1]), write=False) as log:
        print(await log.history.end())

asyncio.run(main())
"""


@pytest.fixture
async def path(tmp_path):
    async with open_log(tmp_path / "log.db", write=True) as log:
        await log.history.append([NOTE] * 100)
    return tmp_path / "log.db"


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


async def read_all(path, *, write):
    async with open_log(path, write=write) as log:
        return [entry async for entry in log.history.read(0, await log.history.end())]


async def test_a_second_writer_is_refused_under_any_name_until_the_first_closes(path):
    alias = path.with_name("alias.db")
    alias.symlink_to(path)
    async with open_log(path, write=True) as first:
        for name in (path, alias):
            with pytest.raises(HeadraceError, match="another Headrace is writing"):
                await read_all(name, write=True)
        await first.history.append([NOTE])

    assert len(await read_all(alias, write=True)) == 101


def test_a_writer_leaves_only_the_log(path):
    assert [*path.parent.iterdir()] == [path]


async def test_a_lock_file_that_its_last_holder_removed_locks_nothing(path, monkeypatch):
    flock = fcntl.flock

    def remove_it_first(*arguments):
        monkeypatch.undo()
        path.with_name("log.db.lock").unlink()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", remove_it_first)
    async with open_log(path, write=True):
        with pytest.raises(HeadraceError, match="another Headrace is writing"):
            await read_all(path, write=True)


def test_a_log_in_a_read_only_folder_can_be_read(path):
    # Not under tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(path, folder))
        copy.chmod(0o444)
        copy.parent.chmod(0o555)
        command = [sys.executable, "-c", UNPRIVILEGED_READER, copy]

        assert subprocess.check_output(command, env=os.environ | BYTECODE) == b"100\n"


async def test_a_reader_sees_only_whole_appends_while_they_go_on(path):
    async def keep_appending():
        while True:
            await writer.history.append([NOTE] * 10)

    lengths = set()
    async with open_log(path, write=True) as writer, background(keep_appending()):
        while len(lengths) < 5:
            lengths.add(len(await read_all(path, write=False)))

    assert {length % 10 for length in lengths} == {0}


def as_text(path):
    path.write_text("apiVersion: v1\nkind: Pod\n" * 50)


def as_foreign_database(path):
    path.unlink()
    execute(path, "CREATE TABLE log (line TEXT)")


def as_foreign_database_without_tables(path):
    path.unlink()
    execute(path, "PRAGMA application_id = 7")


def as_truncated(path):
    path.write_bytes(path.read_bytes()[:10_000])


def as_newer(path):
    execute(path, "PRAGMA user_version = 99")


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (as_text, "is not a Headrace log"),
        (as_foreign_database, "is not a Headrace log"),
        (as_foreign_database_without_tables, "is not a Headrace log"),
        (as_truncated, "malformed"),
        (as_newer, "has file format 99"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_was(path, spoil, cause, write):
    spoil(path)
    before = contents(path.parent)

    with pytest.raises(HeadraceError, match=cause):
        await read_all(path, write=write)

    assert contents(path.parent) == before


async def test_a_file_without_snapshot_tables_is_read_as_it_is_and_gains_them_from_a_writer(path):
    for table in ("snapshot_labels", "snapshot_chunks"):
        execute(path, f"DROP TABLE {table}")
    before = contents(path.parent)

    async with open_log(path) as reader:
        assert (await reader.snapshots.labels(), await reader.snapshots.chunk(1)) == ([], b"")
    assert contents(path.parent) == before
    async with open_log(path, write=True) as log:
        await log.snapshots.add_label(b"new")
        assert await log.snapshots.labels() == [b"new"]


async def test_a_deleted_record_is_never_skipped(path):
    execute(path, "DELETE FROM log WHERE offset = 70")

    with pytest.raises(MissingRecordError, match="record 70 is missing"):
        await read_all(path, write=False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("blocked.db.lock", "is a folder"),
        ("nowhere/log.db", "unable to open"),
        ("blocked.db", "Is a directory"),
        ("n" * 300, "too long"),
    ],
    ids=["folder", "no folder", "no lock", "long name"],
)
async def test_a_path_that_cannot_be_written_is_explained(tmp_path, name, cause):
    (tmp_path / "blocked.db.lock").mkdir()

    with pytest.raises(HeadraceError, match=cause):
        await read_all(tmp_path / name, write=True)
