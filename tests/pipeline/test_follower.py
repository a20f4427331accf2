import asyncio

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.replay import SnapshotFindings, replay
from headrace.log.interface import Message
from headrace.log.records import new_claim
from headrace.pipeline.follower import Follower
from tests.core.fold.stories import cluster
from tests.core.worlds.allocator import random_log
from tests.core.worlds.features import RACING
from tests.history.stored import no_progress, space_snapshots


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "delivered", [[0, 1, 2, 3, 4, 5], [5], [0, 1, 0, 1, 2, 5, 5], [3, 1, 5, 4]], ids=str
)
async def test_every_record_is_folded_once_and_in_order(log, delivered, at_once):
    claims = [new_claim("allocator") for _ in range(5)]
    await log.history.append([*map(Message.of, claims), Message("Junk", b"{")])
    entries = [entry async for entry in log.history.read(0, 6)]
    folded = []
    follower = Follower(log, folded.append)

    deliveries = [follower.advance(entries[offset]) for offset in delivered]
    if at_once:
        await asyncio.gather(follower.catch_up(), *deliveries)
    else:
        for delivery in deliveries:
            await delivery

    expected = ClusterState()
    assert folded == [fold(expected, entry.offset, entry.value) for entry in entries]
    assert follower.state.chain == expected.chain


async def test_records_that_come_during_a_snapshot_wait_for_it(log, monkeypatch):
    space_snapshots(monkeypatch, 1)
    await log.history.append(random_log(0, RACING, rounds=3))
    entries = [entry async for entry in log.history.read(0, await log.history.end())]
    follower = Follower(log)
    await follower.resume(write_snapshots=True)

    await asyncio.gather(follower.catch_up(), *map(follower.advance, entries))

    assert (await replay(log, no_progress)).snapshots == SnapshotFindings(good=len(entries))


async def test_a_snapshot_that_cannot_be_stored_stops_nothing(log, monkeypatch):
    async def full(chunk):
        raise HeadraceError("the disk is full", "Make room.")

    space_snapshots(monkeypatch, 1)
    monkeypatch.setattr(log.snapshots, "add_chunk", full)
    last = await log.history.append(cluster().log)
    follower = Follower(log)
    await follower.resume(write_snapshots=True)

    await follower.catch_up()

    assert (follower.applied, await log.snapshots.labels()) == (last, [])
