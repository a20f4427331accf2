import json
from datetime import UTC, datetime

import pytest

from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor, refuse_fresh_start, state_at
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.snapshots import Start
from headrace.simulation.cluster import Simulation
from headrace_schemas import Claimed, EventBatch, Policy
from tests.core.fold.stories import START_MS, append, cluster, node, pod
from tests.core.snapshot.likeness import likeness
from tests.core.worlds.allocator import random_log
from tests.core.worlds.features import RACING
from tests.history.explain.shortened import afresh, trim_to
from tests.history.stored import no_progress, read_with, store, store_with_snapshots


def at(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC)


@pytest.fixture
def log():
    """Pod a at offset 3, then two strays from the future, then b a second later at offset 6."""
    sim = cluster(pod("a"))
    append(sim, EventBatch(time_ms=START_MS + 60_000, events=()))
    append(sim, EventBatch(epoch=99, time_ms=START_MS + 60_000, events=()))
    sim.now_ms += 1000
    sim.create([pod("b")])
    return [message._replace(type="") for message in sim.log]


@pytest.mark.parametrize(
    ("moment", "offset", "pods"),
    [
        (None, 6, 2),
        (0, 0, 0),
        (3, 3, 1),
        (at(START_MS + 999), 5, 1),
        (at(START_MS + 1000), 6, 2),
        (datetime.max.replace(tzinfo=UTC), 6, 2),
    ],
)
async def test_state_includes_the_moment_itself(log, tmp_path, moment, offset, pods):
    state = await read_with(state_at, tmp_path / "log.db", log, moment)

    assert (state.chain.offset, len(state.pods)) == (offset, pods)


async def test_offset_past_the_end_is_refused(log, tmp_path):
    with pytest.raises(HeadraceError, match="has 7 records, so there is no offset 7"):
        await read_with(state_at, tmp_path / "log.db", log, 7)


@pytest.mark.parametrize("time_ms", [-5000, START_MS])
async def test_time_before_the_start_is_told_the_first_that_works(tmp_path, time_ms):
    sim = Simulation(Policy(), START_MS + 500, keep_log=True)

    with pytest.raises(HeadraceError, match="starts at 2023-11-14T22:13:21Z"):
        await read_with(state_at, tmp_path / "log.db", sim.log, at(time_ms))


async def test_a_batch_that_cannot_be_read_does_not_end_the_search_by_time(log, tmp_path):
    stamp = {"type": "EventBatch", "version": 1, "epoch": 0, "time_ms": START_MS * 2, "events": 7}
    log.insert(4, Message("EventBatch", json.dumps(stamp).encode()))

    state = await read_with(state_at, tmp_path / "log.db", log, at(START_MS + 1000))

    assert len(state.pods) == 2


async def test_every_moment_is_the_same_from_a_snapshot_and_reads_less(tmp_path, monkeypatch):
    messages = random_log(1, RACING, rounds=15)
    await store(tmp_path / "plain.db", messages)
    await store_with_snapshots(tmp_path / "log.db", messages, monkeypatch, spacing=4000)
    times = {json.loads(each.value).get("time_ms", 0) + lag for each in messages for lag in (-1, 0)}
    moments = [None, *range(0, len(messages), 4), *(at(ms) for ms in times if ms >= START_MS)]
    to_fold = []

    async with open_log(tmp_path / "plain.db") as plain, open_log(tmp_path / "log.db") as quick:
        for moment in moments:
            found = await state_at(quick, moment, lambda done, total: to_fold.append(done))

            assert likeness(found) == likeness(await state_at(plain, moment, no_progress))

    assert max(to_fold) < len(messages) / 4


async def test_a_seek_folds_on_only_where_no_snapshot_is_nearer(tmp_path, monkeypatch):
    messages = random_log(1, RACING, rounds=15)
    await store_with_snapshots(tmp_path / "log.db", messages, monkeypatch, spacing=4000)
    last = len(messages) - 1

    async with open_log(tmp_path / "log.db") as log:
        cursor, reused = Cursor(log), []
        for offset in (5, 5, 6, last, last - 1):
            before = cursor.state
            found = await cursor.seek(offset)
            reused.append(found is before)

            assert likeness(found) == likeness(await state_at(log, offset))

    assert reused == [False, True, True, False, False]


async def test_a_seek_goes_round_records_that_were_trimmed_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.log.cursor.MAX_SNAPSHOTS_PASSED", 1000)
    messages = random_log(1, RACING, rounds=15)
    await store_with_snapshots(tmp_path / "log.db", messages, monkeypatch, spacing=4000)

    async with open_log(tmp_path / "log.db", write=True) as log:
        await (cursor := Cursor(log)).seek(1)
        assert await trim_to(log, tmp_path, keep_ms=0) > 2

        assert (await cursor.seek(None)).chain.offset == len(messages) - 1


async def test_a_fresh_start_empties_the_state_unless_the_reader_refuses_it(tmp_path):
    sim = cluster(pod("lost"))
    claim_offset, starts = len(sim.log), []
    afresh(sim)
    sim.create([pod("new")])
    await store(tmp_path / "log.db", sim.log)

    async with open_log(tmp_path / "log.db") as log:
        state = await Cursor(log, on_fresh_start=starts.append).advance(len(sim.log))
        with pytest.raises(HeadraceError, match=f"starts afresh at offset {claim_offset},"):
            await Cursor(log, on_fresh_start=refuse_fresh_start).advance(len(sim.log))

    assert (list(state.pods), state.chain) == (["ns/new"], sim.state.chain)
    assert [start.began_at for start in starts] == [claim_offset]


async def test_after_a_fresh_start_a_snapshot_gives_the_allocators_digest(tmp_path, monkeypatch):
    sim = cluster()
    afresh(sim)
    sim.append(Message.of(Claimed(version=2, role="allocator", owner="successor")))
    sim.create([node("n"), pod("a")])
    sim.schedule()
    await store_with_snapshots(tmp_path / "log.db", sim.log, monkeypatch, spacing=1)

    async with open_log(tmp_path / "log.db") as log:
        state = await (cursor := Cursor(log)).seek(None)

    assert (cursor.start.label.offset, state.chain.format) == (len(sim.log) - 1, 2)
    assert state.digest.hex() == sim.state.digest.hex()


async def test_a_history_reads_alike_in_a_pool_of_another_name(tmp_path):
    sim = cluster(node("n"), pod("a"))
    assert sim.schedule()
    await store(tmp_path / "log.db", sim.log)

    async with open_log(tmp_path / "log.db") as log:
        state = await Cursor(log, Start(ClusterState("a100"))).advance(len(sim.log))

    assert state.digest.hex() == sim.state.digest.hex()
