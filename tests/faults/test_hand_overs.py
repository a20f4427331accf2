"""Roles that pass from one replica to another, and pods that pass from one pool to another."""

import asyncio

import pytest

from headrace.kube.objects.metadata import POOL_LABEL
from headrace.pipeline.informer.pool_writer import claim_epoch
from headrace.pipeline.informer.role import IDLE_TICK_S
from testbed.faults.log import MemoryLog
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from tests.faults.stories import events, story, told

POOLS = ("default", "a100")
A100 = {POOL_LABEL: "a100"}
# Above the events that an informer starts with.
QUEUE_LIMIT = 100


def holder(world, role):
    return world.store.objects["leases"][role]["spec"]["holderIdentity"]


async def with_a_standby(world, role):
    world.leases = True
    world.create(node("n1"))
    first = world.start_all()[role]
    await world.settle()
    second = world.start(role)
    await asyncio.sleep(5)
    return first, second


@pytest.mark.parametrize("role", ["informer", "binder"])
@story
async def test_a_holder_that_cannot_reach_the_log_makes_way(world, role):
    first, second = await with_a_standby(world, role)

    world.broker.cut(first)
    world.create(pod("train"))
    await world.settle(limit_s=30)
    assert (world.places(), holder(world, role)) == ({"train": "n1"}, second.name)

    world.broker.mend(first)
    world.create(pod("serve"))
    await world.settle(limit_s=30)
    assert holder(world, role) == second.name


@story
async def test_a_standby_that_cannot_reach_the_log_leaves_the_lease_to_one_that_can(world):
    first, second = await with_a_standby(world, "informer")
    world.broker.cut(second)
    await asyncio.sleep(20)

    world.kill(first)
    await asyncio.sleep(60)

    assert holder(world, "informer") == first.name


@pytest.mark.parametrize("seconds", [5, 12, 100])
@story
async def test_an_outage_of_the_log_for_all_moves_no_lease(world, seconds):
    first, _ = await with_a_standby(world, "informer")
    epoch = world.state().chain.informer.epoch

    world.broker.cut()
    await asyncio.sleep(seconds)
    world.broker.mend()
    await asyncio.sleep(30)

    assert (holder(world, "informer"), world.state().chain.informer.epoch) == (first.name, epoch)


@pytest.mark.parametrize("appends_that_land", [0, 1])
def test_no_pool_is_ticked_while_another_holds_the_watches_up(monkeypatch, appends_that_land):
    monkeypatch.setattr("headrace.pipeline.publisher.MAX_QUEUED_EVENTS", QUEUE_LIMIT)

    async def tell(world):
        world.start("informer")
        await asyncio.sleep(5)
        stream = type(MemoryLog(world.broker, None).history)
        append, leave = stream.append, asyncio.Semaphore(0)

        async def held_in_a100(self, messages):
            if self._log.name == "a100":
                await leave.acquire()
            return await append(self, messages)

        monkeypatch.setattr(stream, "append", held_in_a100)
        for index in range(2 * QUEUE_LIMIT):
            world.create(pod(f"p{index}", labels=A100))
            await asyncio.sleep(0.05)
        # The full queue is then on its way, and the watch still waits for it to land.
        for _ in range(appends_that_land):
            leave.release()
        await asyncio.sleep(2 * IDLE_TICK_S)
        assert events(world, "Ticked") == []

        monkeypatch.setattr(stream, "append", append)
        leave.release()
        await asyncio.sleep(10)
        assert events(world, "Ticked")

    simulate(tell, pools=POOLS)


def test_an_informer_that_loses_one_pool_leaves_the_others_no_view_to_decide_on():
    async def tell(world):
        world.start_all()
        await world.settle()

        await claim_epoch(world.connect()[1].history, "default")
        await asyncio.sleep(5)

        assert not world.state("a100").current

    simulate(tell, pools=POOLS)


def test_late_news_of_a_move_leaves_the_new_pools_reason_standing():
    async def tell(world):
        world.create(node("fast", gpus=1, labels=A100), pod("p", gpus=2))
        world.start_all()
        await world.settle()
        world.store.update("pods", "p", {"metadata": {"labels": A100}})
        await world.settle()
        reason = told(world, "p")
        late = world.partition.commands[-1]
        assert b"It is moving" in late.value
        assert "0/1 nodes fit" in reason

        world.partition.append(world.partition.commands, [late])
        await asyncio.sleep(5)

        assert told(world, "p") == reason

    simulate(tell, pools=POOLS)
