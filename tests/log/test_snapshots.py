"""Which snapshot a reader starts from, and when a writer takes one."""

import asyncio
import json
import sqlite3
import zlib
from contextlib import closing
from hashlib import sha256

import pytest

from headrace.core.snapshot import SNAPSHOT_FORMAT
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import (
    LOG_BYTES_PER_SNAPSHOT_BYTE,
    RECORD_OVERHEAD_BYTES,
    SnapshotWriter,
    write_snapshots,
)
from headrace.log.snapshots import Start, labels_on, nearest, under_way_at
from testbed.waiting import background
from tests.core.fold.stories import START_MS, cluster, node, pod, tick
from tests.history.stored import no_progress, store, store_with_snapshots

LAST = 7


def history(name="a"):
    """A pod at offset 3, a decision, its outcome, and a tick each second up to offset `LAST`."""
    sim = cluster(node("n1"), pod(name))
    sim.schedule()
    tick(sim, 1000)
    tick(sim, 1000)
    return sim.log


@pytest.fixture
async def path(tmp_path, monkeypatch):
    """It has a snapshot after every record, each in several chunks."""
    monkeypatch.setattr("headrace.log.snapshot_writer.CHUNK_BYTES", 300)
    await store_with_snapshots(tmp_path / "log.db", history(), monkeypatch, spacing=1)
    return tmp_path / "log.db"


@pytest.fixture
def db(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


async def start_of(path, stop=LAST + 1, time_ms=None):
    async with open_log(path) as log:
        return (await nearest(log, stop, time_ms)).state.chain.offset


def last_label(db):
    query = "SELECT value FROM snapshot_labels WHERE position = ?"
    return json.loads(db.execute(query, (LAST + 1,)).fetchone()[0])


def relabel(db, **changes):
    text = json.dumps(last_label(db) | changes)
    db.execute("UPDATE snapshot_labels SET value = ? WHERE position = ?", (text, LAST + 1))


def on_last_chunk(db, statement):
    db.execute(f"{statement} WHERE position = ?", (last_label(db)["chunks"][-1],))


def refill(db, lines):
    added = db.execute("INSERT INTO snapshot_chunks (value) VALUES (?)", (zlib.compress(lines),))
    relabel(db, chunks=[added.lastrowid], state_hash=sha256(lines).hexdigest())


@pytest.mark.parametrize(
    ("stop", "time_ms", "offset"),
    [(8, None, 7), (4, None, 3), (0, None, -1), (8, START_MS + 1999, 6), (8, START_MS + 2000, 7)],
)
async def test_the_nearest_is_the_newest_that_is_early_enough(path, stop, time_ms, offset):
    assert await start_of(path, stop, time_ms) == offset


async def test_only_the_chosen_ones_chunks_are_read(path):
    async with open_log(path) as log:
        read, chunk = [], log.snapshots.chunk
        log.snapshots.chunk = lambda position: read.append(position) or chunk(position)

        label = (await nearest(log, 5)).label

    assert (tuple(read), len(read) > 1) == (label.chunks, True)


FAULTS = {
    "lost chunk": lambda db: on_last_chunk(db, "DELETE FROM snapshot_chunks"),
    "garbled chunk": lambda db: on_last_chunk(db, "UPDATE snapshot_chunks SET value = 'x'"),
    "no label": lambda db: db.execute(f"DELETE FROM snapshot_labels WHERE position > {LAST}"),
    "garbled label": lambda db: relabel(db, chunks="x"),
    "newer format": lambda db: relabel(db, format=SNAPSHOT_FORMAT + 1),
    "other log": lambda db: relabel(db, log="0" * 16),
    "other hash": lambda db: relabel(db, log_hash="0" * 64),
    "other digest": lambda db: relabel(db, state_hash="0" * 64),
    "other time": lambda db: relabel(db, time_ms=5),
    "beyond the end": lambda db: relabel(db, offset=LAST + 1),
    "span beyond it": lambda db: relabel(db, span_start=99),
    "no state": lambda db: refill(db, b"{}\n"),
    "no JSON": lambda db: refill(db, b"\x80\x04K\x01."),
    "loose end": lambda db: refill(db, b'{"outstanding":["ns/absent"]}\n'),
    "other record": lambda db: db.execute(f"UPDATE log SET value = '' WHERE offset = {LAST}"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_one_is_passed_over_for_the_one_before(path, db, fault):
    FAULTS[fault](db)

    assert await start_of(path) == LAST - 1


async def test_one_that_unpacks_past_the_limit_is_passed_over(path, monkeypatch):
    monkeypatch.setattr("headrace.log.snapshots.MAX_STATE_BYTES", 100)

    assert await start_of(path) == -1


async def test_a_log_that_only_starts_and_ends_alike_does_not_take_them(tmp_path, monkeypatch):
    path, other = tmp_path / "log.db", history("b")
    size = sum(len(each.value) + RECORD_OVERHEAD_BYTES for each in other)
    await store_with_snapshots(path, history("a"), monkeypatch, spacing=size)
    assert await start_of(path) == LAST

    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM log")
    await store(path, other)

    assert await start_of(path) == -1


async def test_a_writer_replaces_a_damaged_one_and_repeats_no_good_one(path, db):
    FAULTS["lost chunk"](db)
    async with open_log(path, write=True) as log:
        state = await write_snapshots(log, no_progress)
        under_way = await under_way_at(log, (await labels_on(log.snapshots))[0])
        await SnapshotWriter(log, Start(state), under_way).write()

        offsets = [label.offset for label in await labels_on(log.snapshots)]

    assert offsets == [LAST, *range(LAST, -1, -1)]
    assert await start_of(path) == LAST


async def test_their_size_stays_in_proportion_to_the_logs(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.log.snapshot_writer.MIN_SPACING_BYTES", 1)
    sim = cluster()
    for index in range(300):
        sim.create([pod(f"p{index}")])
    async with open_log(tmp_path / "log.db", write=True) as log:
        await log.history.append(sim.log)
        await write_snapshots(log, no_progress)
        _, *older = await labels_on(log.snapshots)

    size = sum(len(each.value) + RECORD_OVERHEAD_BYTES for each in sim.log)
    assert len(older) > 3
    assert sum(label.stored_bytes for label in older) <= size / LOG_BYTES_PER_SNAPSHOT_BYTE


async def test_other_tasks_run_between_a_snapshots_lines(path, monkeypatch):
    turns, seen = [], []

    async def other_task():
        while True:
            turns.append(await asyncio.sleep(0))

    def lines(state):
        for _ in range(5):
            seen.append(len(turns))
            yield b"{}\n"

    monkeypatch.setattr("headrace.log.snapshot_writer.encode", lines)
    async with open_log(path, write=True) as log, background(other_task()):
        await SnapshotWriter(log, Start(cluster(pod("other")).state)).write()

    assert len(set(seen)) == 5
