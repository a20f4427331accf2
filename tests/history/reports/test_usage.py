"""Usage comes from the fold's own charges, and the audit works its hours out apart from those."""

import asyncio
import sqlite3
from collections import Counter
from datetime import UTC, datetime
from functools import cache

import pytest

import headrace
from headrace.history.audit.listings import Period, Selection, gpu_hours
from headrace.history.trimming import trim
from headrace.log.cursor import Cursor
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import label_in, labels_on
from headrace_schemas import EventBatch
from tests.core.fold.stories import append, cluster, node, pod, tick
from tests.core.worlds.allocator import play
from tests.core.worlds.features import BROKEN_GANGS, MIXED, F, Profile
from tests.history.stored import no_progress, space_snapshots, store, store_with_snapshots

HOUR_MS = 3_600_000
SPACING = 8000
# The two guess differently at a share on a node that lacks its agent, so here nodes only fill up.
_DEVICES = F.POD_GROUPS | F.SINGLE_PODS | F.QUEUES | F.DEVICE_PLUGINS | F.FRACTIONS | F.LOST_PODS
PROFILES = {"MIXED": MIXED, "DEVICES": Profile(6, _DEVICES), "BROKEN_GANGS": BROKEN_GANGS}


@cache
def history(profile="MIXED", seed=0):
    allocator = play(seed, PROFILES[profile])
    allocator.world.tick(HOUR_MS)
    return allocator.world.sim


def at(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC)


def audited(path, since=None, until=None):
    async def read():
        async with open_log(path) as log:
            return await gpu_hours(log, Period(since, until), Selection(), no_progress)

    found = asyncio.run(read())
    hours = {row.queue: row.gpu_hours for row in found.queues if row.gpu_hours}
    return pytest.approx(hours, abs=2e-6), found


def by_queue(path, **period):
    rows = headrace.open_log(path).usage(**period)
    return {row["queue"]: row["gpu_hours"] for row in rows if row["gpu_hours"]}


@pytest.fixture
def path(tmp_path, monkeypatch):
    asyncio.run(store_with_snapshots(tmp_path / "log.db", history().log, monkeypatch, SPACING))
    return tmp_path / "log.db"


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("profile", PROFILES)
def test_usage_and_jobs_agree_with_the_audit(tmp_path, monkeypatch, profile, seed):
    sim, folded, path = history(profile, seed), tmp_path / "folded.db", tmp_path / "log.db"
    asyncio.run(store(folded, sim.log))
    asyncio.run(store_with_snapshots(path, sim.log, monkeypatch, SPACING))
    hours, whole = audited(path)
    third_ms = (whole.until_ms - HOUR_MS - whole.since_ms) // 3
    period = {"since": at(whole.since_ms + third_ms), "until": at(whole.since_ms + 2 * third_ms)}
    jobs = headrace.open_log(path).jobs(all=True)

    assert by_queue(path) == hours != {}
    assert by_queue(path, **period) == audited(path, **period)[0]
    total = sum(row.gpu_hours for row in whole.queues)
    assert sum(job["gpu_hours"] for job in jobs) == pytest.approx(total, abs=1e-3)
    assert jobs == headrace.open_log(folded).jobs(all=True)


@pytest.mark.parametrize("by", ["namespace", "model", "queue,model,label:app", "job,node,pool"])
def test_the_rows_add_up_to_the_whole(path, by):
    rows = headrace.open_log(path).usage(by)

    total = sum(by_queue(path).values())
    assert sum(row["gpu_hours"] for row in rows) == pytest.approx(total, abs=1e-3)
    assert max(Counter(tuple(row[name] for name in by.split(",")) for row in rows).values()) == 1


def records_folded(monkeypatch, read):
    offsets, apply = [], Cursor.apply
    monkeypatch.setattr(Cursor, "apply", lambda c, e: offsets.append(e.offset) or apply(c, e))
    return read(), offsets


async def newest_label(path):
    async with open_log(path) as log:
        return (await labels_on(log.snapshots))[0]


def test_only_the_records_after_the_last_snapshot_are_folded(path, monkeypatch):
    hours, last = audited(path)[0], asyncio.run(newest_label(path)).offset

    found, offsets = records_folded(monkeypatch, lambda: by_queue(path))

    assert found == hours
    assert offsets == list(range(last + 1, len(history().log)))


def test_snapshots_that_were_thinned_out_keep_their_runs(tmp_path, monkeypatch):
    path = tmp_path / "log.db"
    monkeypatch.setattr("headrace.log.sqlite.DENSE_SNAPSHOTS", 2)
    asyncio.run(store_with_snapshots(path, history().log, monkeypatch, SPACING))
    hours, last = audited(path)[0], asyncio.run(newest_label(path)).offset

    found, offsets = records_folded(monkeypatch, lambda: by_queue(path))

    assert found == hours
    assert offsets == list(range(last + 1, len(history().log)))
    with sqlite3.connect(path) as db:
        labels = [label_in(value) for (value,) in db.execute("SELECT value FROM snapshot_labels")]
    assert sum(bool(label.chunks) for label in labels) == 3 < len(labels)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM snapshot_labels WHERE rowid = 3",
        "UPDATE snapshot_chunks SET value = x'00' WHERE rowid % 4 = 2",
        "UPDATE snapshot_chunks SET value = x'00' WHERE rowid % 4 = 1",
        "UPDATE snapshot_chunks SET value = x'00' WHERE rowid % 4 = 3",
    ],
)
def test_what_snapshots_have_lost_is_folded_again(path, damage):
    jobs = headrace.open_log(path).jobs(all=True)
    with sqlite3.connect(path) as db:
        assert db.execute(damage).rowcount

    assert headrace.open_log(path).jobs(all=True) == jobs


def test_snapshots_without_runs_lose_no_hours_and_are_followed_by_ones_with(tmp_path, monkeypatch):
    path, messages = tmp_path / "log.db", history().log
    half = len(messages) // 2
    asyncio.run(store_with_snapshots(path, messages[:half], monkeypatch, SPACING))
    with sqlite3.connect(path) as db:
        without = "CAST(json_remove(CAST(value AS TEXT), '$.runs') AS BLOB)"
        db.execute(f"UPDATE snapshot_labels SET value = {without}")
    old = asyncio.run(newest_label(path))
    asyncio.run(store_with_snapshots(path, messages[half:], monkeypatch, SPACING))
    hours, new = audited(path)[0], asyncio.run(newest_label(path))

    found, offsets = records_folded(monkeypatch, lambda: by_queue(path))

    assert (old.runs, found) == (None, hours)
    assert offsets == [*range(old.offset + 1), *range(new.offset + 1, len(messages))]


def test_a_trimmed_log_counts_from_where_it_starts(tmp_path, monkeypatch):
    sim, path = cluster(node("n1", gpus=2), pod("long")), tmp_path / "log.db"
    for hour in range(10):
        sim.create([pod(f"p{hour}")])
        sim.schedule()
        tick(sim, HOUR_MS)
        sim.delete([pod(f"p{hour}")])
    asyncio.run(store_with_snapshots(path, sim.log, monkeypatch, 1))
    assert by_queue(path) == {"default": 20}

    async def keep_three_hours():
        async with open_log(path, write=True) as log:
            await trim(log, tmp_path, 3 * HOUR_MS, no_progress)

    asyncio.run(keep_three_hours())

    assert by_queue(path) == audited(path)[0] == {"default": 6}


@pytest.mark.parametrize("is_known", [True, False], ids=["a step", "a leap that is taken back"])
def test_a_clock_that_is_set_bills_nobody(tmp_path, monkeypatch, is_known):
    sim, year_ms = cluster(node("n1"), pod("a")), 365 * 24 * HOUR_MS
    sim.schedule()
    tick(sim, HOUR_MS)
    epoch, now_ms = sim.state.chain.informer.epoch, sim.now_ms
    moves = [(year_ms, year_ms)] if is_known else [(year_ms, None), (0, None)]
    for seq, (ahead_ms, stepped_ms) in enumerate(moves):
        fields = {"time_ms": now_ms + ahead_ms, "stepped_ms": stepped_ms}
        append(sim, EventBatch(version=2, epoch=epoch, seq=seq, events=(), **fields))
    space_snapshots(monkeypatch, 1)

    async def write():
        await store(tmp_path / "log.db", sim.log)
        async with open_log(tmp_path / "log.db", write=True) as log:
            return await write_snapshots(log, no_progress)

    assert asyncio.run(write()).now_ms == now_ms + moves[-1][0]
    assert by_queue(tmp_path / "log.db") == {"default": 1}
