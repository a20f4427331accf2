import asyncio
from contextlib import aclosing

import pytest

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.replay import SnapshotFindings, replay
from headrace.log.address import parse_address
from headrace.log.interface import Entry, Message
from headrace.log.opening import open_log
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


async def test_own_records_are_folded_in_order_among_those_of_others(kafka_url):
    def claim():
        return [Message.of(new_claim("allocator"))]

    address = parse_address(kafka_url)
    async with open_log(address, write=True) as ours, open_log(address, write=True) as theirs:
        follower, heard = Follower(ours), []
        async with aclosing(ours.history.own_appends()) as appends:
            for writers in ([ours], [theirs, theirs, ours]):
                listening = asyncio.ensure_future(anext(appends))
                await asyncio.sleep(0)
                for each in writers:
                    await each.history.append(claim())
                entry, sent_s = await listening
                await follower.take_own(entry, sent_s)
                heard.append(entry.offset)
        fetching = Follower(theirs)
        await fetching.catch_up()

    assert (heard, follower.complete_at_s) == ([0, 3], sent_s)
    assert follower.state.chain == fetching.state.chain


async def test_an_own_record_in_a_log_that_was_made_anew_proves_nothing(log):
    await log.history.append([Message.of(new_claim("allocator")) for _ in range(3)])
    follower = Follower(log)
    await follower.catch_up()

    await follower.take_own(Entry(0, "Claimed", new_claim("informer").encode()), sent_s=7)

    assert follower.complete_at_s < 7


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
