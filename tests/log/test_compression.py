"""An SQLite log keeps all its history in a part of the room."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from headrace.errors import HeadraceError
from headrace.log.interface import Entry, Message, MissingRecordError, entry_at
from headrace.log.opening import open_log
from headrace.log.snapshots import Label, labels_on

RECORDS = "headrace.log.sqlite_records"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"


def age_quickly(monkeypatch):
    monkeypatch.setattr(f"{RECORDS}.PLAIN_BYTES", 20_000)
    monkeypatch.setattr(f"{RECORDS}.MEASURE_AFTER_BYTES", 10_000)
    monkeypatch.setattr(f"{RECORDS}.SEGMENT_BYTES", 30_000)


def notes(count):
    chance = random.Random(count)
    values = ({"uid": chance.getrandbits(64), "text": "the same " * 100} for _ in range(count))
    odd = [Message("", b""), Message("Né\n", b"\x00\xff\n"), Message("Large", b"x" * 100_000)]
    return [*odd, *(Message("Note", json.dumps(each).encode()) for each in values)]


def entries(messages):
    return [Entry(offset, each.type, each.value) for offset, each in enumerate(messages)]


async def append_in_tens(stream, messages):
    for start in range(0, len(messages), 10):
        await stream.append(messages[start : start + 10])


async def whole(stream):
    return [entry async for entry in stream.read(await stream.start(), await stream.end())]


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_by_default_a_long_history_takes_a_part_of_its_size_and_reads_back(path):
    batch = notes(1000)[3:]
    async with open_log(path, write=True) as log:
        for _ in range(200):
            await log.history.append(batch)

    assert path.stat().st_size < 0.55 * 200 * sum(len(each.value) for each in batch)
    async with open_log(path) as log:
        assert (await log.history.start(), await log.history.end()) == (0, 200_000)
        for offset in (0, 999, 54_321, 199_999):
            assert (await entry_at(log.history, offset)).value == batch[offset % 1000].value


@pytest.mark.parametrize("name", ["history", "commands"])
async def test_every_range_reads_back_as_it_was_written(path, monkeypatch, name):
    age_quickly(monkeypatch)
    expected, chance = entries(messages := notes(500)), random.Random(0)
    async with open_log(path, write=True) as writer, open_log(path) as reader:
        stream = getattr(reader, name)
        for start in range(0, len(messages), 10):
            await getattr(writer, name).append(messages[start : start + 10])
            first, stop = sorted(chance.choices(range(await stream.end() + 1), k=2))
            assert [each async for each in stream.read(first, stop)] == expected[first:stop]
        assert await whole(stream) == expected

    ((rows,),) = sql(path, f"SELECT count(*) FROM {'log' if name == 'history' else name}")
    assert 20 <= rows < 80


async def test_a_file_of_the_first_release_shrinks_within_as_it_goes_on(path, monkeypatch):
    messages = notes(1000)
    async with open_log(path, write=True) as log:
        await log.history.append(messages)
    for table in ("log_segments", "commands_segments"):
        sql(path, f"DROP TABLE {table}")
    size, version = path.stat().st_size, sql(path, "PRAGMA user_version")
    async with open_log(path) as log:
        assert await whole(log.history) == entries(messages)

    age_quickly(monkeypatch)
    async with open_log(path, write=True) as log:
        await append_in_tens(log.history, more := notes(500))
        assert await whole(log.history) == entries(messages + more)

    assert path.stat().st_size < size * 1.05
    # That release stops at this version, where it would otherwise take the old records for lost.
    assert (version, sql(path, "PRAGMA user_version")) == ([(1,)], [(2,)])


@pytest.mark.parametrize("cut", [0, 2, 100, 495])
async def test_a_trim_may_cut_anywhere(path, monkeypatch, cut):
    age_quickly(monkeypatch)
    async with open_log(path, write=True) as writer:
        await append_in_tens(writer.history, messages := notes(500))
        await whole(writer.history)
        async with open_log(path, trim=True) as trimmer:
            await trimmer.drop_before(cut, 0, b"", 0)
        await append_in_tens(writer.history, more := notes(200))

        assert await whole(writer.history) == entries(messages + more)[cut:]
        if cut:
            with pytest.raises(MissingRecordError):
                await entry_at(writer.history, cut - 1)


@pytest.mark.parametrize(
    "change",
    [
        "value = substr(value, 1, 100)",
        "value = CAST(substr(value, 1, 300) || x'00' || substr(value, 302) AS BLOB)",
        "value = 'text'",
        "last = last - 1",
    ],
)
async def test_a_damaged_segment_is_never_skipped_and_spoils_no_other(path, monkeypatch, change):
    age_quickly(monkeypatch)
    async with open_log(path, write=True) as log:
        await append_in_tens(log.history, messages := notes(300))
    first, last = sql(path, "SELECT first, last FROM log_segments")[2]
    sql(path, f"UPDATE log_segments SET {change} WHERE first = {first}")

    async with open_log(path) as log:
        with pytest.raises(MissingRecordError, match=f"record {first} is missing"):
            await whole(log.history)
        after = [each async for each in log.history.read(last + 1, len(messages))]
        assert after == entries(messages)[last + 1 :]


async def test_a_gap_stays_a_gap(path, monkeypatch):
    async with open_log(path, write=True) as log:
        await log.history.append(messages := notes(300))
    sql(path, "DELETE FROM log WHERE offset = 50")
    age_quickly(monkeypatch)
    async with open_log(path, write=True) as log:
        await append_in_tens(log.history, notes(200))

        with pytest.raises(MissingRecordError, match="record 50 is missing"):
            await whole(log.history)
        assert await entry_at(log.history, 51) == entries(messages)[51]


async def test_old_snapshots_are_thinned_but_for_the_first_of_each_history(path, monkeypatch):
    monkeypatch.setattr("headrace.log.sqlite.DENSE_SNAPSHOTS", 5)
    hashes = dict.fromkeys(("log_hash", "span_hash", "state_hash"), "0" * 64)
    fields = {"format": 2, "release": "", "time_ms": 1, "span_start": 0, "stored_bytes": 1}
    async with open_log(path, write=True) as log:
        for number in range(1, 101):
            chunks = (await log.snapshots.add_chunk(b"%d" % number),)
            history = "old" if number < 40 else "new"
            label = Label(log=history, offset=number, chunks=chunks, **hashes, **fields)
            await log.snapshots.add_label(label.encode())

        kept = (await labels_on(log.snapshots))[::-1]
        assert [label.offset for label in kept] == [1, 40, 64, 96, 97, 98, 99, 100]
        for label in kept:
            assert await log.snapshots.chunk(*label.chunks) == b"%d" % label.offset
    assert sql(path, "SELECT count(*) FROM snapshot_chunks") == [(len(kept),)]


async def test_deleted_rows_do_not_pile_up(path, monkeypatch):
    monkeypatch.setattr("headrace.log.sqlite.TOMBSTONE_WRITES", 20)
    async with open_log(path, write=True) as log:
        await log.write_rows([("nodes", "n1", b"{}")])
        for number in range(200):
            await log.write_rows([("jobs", f"j{number}", b"{}"), ("jobs", f"j{number - 1}", None)])

        assert ([*await log.rows("nodes")], [*await log.rows("jobs")]) == (["n1"], ["j199"])
    assert sql(path, "SELECT count(*) FROM table_rows")[0][0] < 20


async def test_a_full_disk_is_named_and_loses_nothing(path):
    messages = notes(1000)
    async with open_log(path, write=True) as log:
        # SQLite reports this limit as it does a disk with no room.
        await log._database.transact(lambda db: db.execute("PRAGMA max_page_count = 100"))
        with pytest.raises(HeadraceError, match=r"the disk of the log at .* is full.* Grow"):
            await append_in_tens(log.history, messages)
        stored = await log.history.end()

    async with open_log(path, write=True) as log:
        await log.history.append(messages[stored:])
        assert await whole(log.history) == entries(messages)
