"""A gang whose decision spans records starts whole, whatever happens between them."""

import asyncio
from collections import Counter

import pytest

from headrace.log import decision_parts
from testbed.faults.loop import PROCESS
from testbed.faults.mishaps import FOREIGN
from testbed.faults.storm import QUICK_SEEDS, SMALL_PART_BYTES, SMALL_PARTS_EVERY, run_seed
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group
from tests.faults.stories import story

SIZE = 6


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(decision_parts, "MAX_PART_BYTES", SMALL_PART_BYTES)


async def start_gang(world, is_chosen, mishap):
    """The mishap meets the first record that is chosen."""
    struck = []

    async def intercept(message):
        if struck or not is_chosen(message):
            return message
        struck.append(message)
        assert not any(world.places().values())
        return await mishap(message) or message

    world.create(node("n1", gpus=SIZE), pod_group("gang", None, SIZE))
    world.create(*(member(pod(f"gang-{i}"), "gang") for i in range(SIZE)))
    world.broker.intercept = intercept
    world.start_all()
    await world.settle(limit_s=20)

    assert struck
    assert world.referee.binds == {f"gang-{i}": 1 for i in range(SIZE)}
    assert (world.state().chain.seq, world.state().chain.parts) == (1, {})


def is_second_part(message):
    return message.type == "DecisionPart" and b'"index":1,' in message.value


def is_last_record(message):
    return message.type == "Decision"


at_either = pytest.mark.parametrize("is_chosen", [is_second_part, is_last_record])


@at_either
@story
async def test_the_allocator_dies(world, is_chosen):
    async def die(_):
        world.kill(PROCESS.get())
        world.loop.after(1, world.replace, "allocator")
        await asyncio.sleep(0)

    await start_gang(world, is_chosen, die)


@at_either
@story
async def test_the_allocator_is_replaced_and_writes_on(world, is_chosen):
    async def pause(_):
        world.start("allocator")
        world.loop.after(1.5, world.kill, PROCESS.get())
        await asyncio.sleep(1)

    await start_gang(world, is_chosen, pause)

    assert world.referee.counts["fenced decisions"] == 1


@at_either
@story
async def test_a_record_is_lost_without_a_trace(world, is_chosen):
    async def lose(message):
        world.strays.add(FOREIGN[1])
        return message._make((*FOREIGN, None))

    await start_gang(world, is_chosen, lose)


def test_storms_with_small_parts_break_no_promise():
    seeds = range(QUICK_SEEDS, QUICK_SEEDS + 3 * SMALL_PARTS_EVERY, SMALL_PARTS_EVERY)

    counts = sum((run_seed(seed, only=["races", "strays"]).counts for seed in seeds), Counter())

    assert counts["decisions in parts"] > counts["incomplete decisions"] > 0
