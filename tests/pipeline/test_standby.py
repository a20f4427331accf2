"""An allocator that Kafka's group has not chosen."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from structlog.testing import capture_logs

from headrace.core.engine.decide import ENGINE_VERSION, decide
from headrace.log.interface import Message
from headrace.log.records import new_claim
from headrace.pipeline import standby
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.concurrency import Flag
from testbed.waiting import background, soon
from tests.core.fold.stories import cluster, node, pod

MOVED = "the pool has moved to another allocator"


@pytest.fixture
def cycles(monkeypatch):
    """What the standby has found due, each time that it looked."""
    found = []
    monkeypatch.setattr(standby, "POLL_S", 0.01)
    monkeypatch.setattr(standby, "PATIENCE_S", 0)
    monkeypatch.setattr(standby, "decide", lambda state: found.append(decide(state)) or found[-1])
    return found


@asynccontextmanager
async def standing_by(log, records, *, is_vacant=False):
    await log.history.append(records)
    allocator, assigned = Allocator(log), Flag()
    await allocator.load({})
    serving = standby.serve_pool(allocator, log, assigned, is_vacant)
    async with background(allocator.follower.follow(), serving):
        yield allocator.follower, assigned


async def test_it_serves_for_a_silent_owner_until_another_claims_the_pool(log, cycles):
    sim = cluster(node("n1", gpus=2), pod("a"))
    with capture_logs() as said:
        async with standing_by(log, sim.log) as (follower, _):
            await soon(lambda: "ns/a" in follower.state.outstanding)

            epoch = await log.history.append([Message.of(new_claim("allocator"))])
            await soon(lambda: said[-1]["event"] == MOVED)
            await soon(lambda: cycles[-1] is None)

    assert follower.state.chain.allocator.epoch == epoch


async def test_it_leaves_the_pool_to_an_owner_that_decides_at_the_last_moment(
    log, cycles, monkeypatch
):
    sim = cluster(node("n1", gpus=2), pod("a"))
    before = list(sim.log)
    sim.reserve()
    async with standing_by(log, before) as (follower, _):
        catch_up, epoch = follower.catch_up, follower.state.chain.allocator.epoch

        async def decision_lands():
            await log.history.append(sim.log[len(before) :])
            await catch_up()

        monkeypatch.setattr(follower, "catch_up", decision_lands)
        await soon(lambda: cycles and cycles[-1] is None)

    assert cycles[0] is not None
    assert (follower.state.chain.allocator.epoch, follower.state.chain.seq) == (epoch, 1)


async def test_it_does_not_judge_an_owner_with_another_engine(log, cycles, monkeypatch):
    looks = []
    monkeypatch.setattr(standby, "ENGINE_VERSION", ENGINE_VERSION + 1)
    monkeypatch.setattr(standby, "_last_word", lambda _: looks.append(1))

    async with standing_by(log, cluster(node("n1"), pod("a")).log):
        await soon(lambda: len(looks) > 6)

    assert cycles == []


async def test_one_that_is_alone_claims_at_once_and_keeps_its_epoch_when_assigned(log, cycles):
    records = cluster(node("n1")).log
    with capture_logs() as said:
        async with standing_by(log, records, is_vacant=True) as (follower, assigned):
            await soon(lambda: said)
            assigned.set(True)
            await asyncio.sleep(0)
            assigned.set(False)
            await soon(lambda: said[-1]["event"] == MOVED)

    assert follower.state.chain.allocator.epoch == len(records)
