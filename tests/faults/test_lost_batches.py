"""A lost batch stops decisions until the cluster is listed again. A stray record stops nothing."""

import asyncio

import pytest

from headrace.log.interface import Entry, Message
from headrace.log.records import record_in
from headrace.pipeline.informer.role import TAKEOVER_SILENCE_S
from headrace_schemas import EventBatch, ObjectDeleted
from testbed.faults.store import uid_of
from testbed.manifests import node, pod
from tests.faults.stories import story

DAMAGE = {
    "cut short": lambda value: value[:-40],
    "with an unknown event": lambda value: value.replace(b"ObjectUpserted", b"ObjectUpset"),
    "no JSON": lambda value: b"\xff" * len(value),
    "empty": lambda value: b"",
    "like another program's": lambda value: b'{"type":"order.created","version":2}',
}
STRAYS = {"JSON": b'{"type":"order.created","version":2}', "binary": b"\x00\x01order"}


def foreign(name):
    return pod(name, scheduler="other", nodeName="n1")


async def begin(world):
    world.create(node("n1", gpus=1))
    roles = world.start_all()
    await world.settle()
    return roles


def damage_once(world, mark, damage):
    async def intercept(message):
        if mark not in message.value:
            return message
        world.broker.intercept = None
        world.strays.add(damaged := damage(message.value))
        return message._replace(value=damaged)

    world.broker.intercept = intercept


def append(world, value):
    world.strays.add(value)
    world.partition.append(world.partition.history, [Message("EventBatch", value)])


@pytest.mark.parametrize("then_s", [0.1, 20], ids=["amid others", "the last"])
@pytest.mark.parametrize("damage", DAMAGE)
@story
async def test_a_damaged_batch_is_made_up_for_and_nothing_is_overbooked(world, damage, then_s):
    await begin(world)
    damage_once(world, b'"intruder"', DAMAGE[damage])

    world.create(foreign("intruder"))
    await asyncio.sleep(then_s)
    assert ("default/intruder" in world.state().pods) == (then_s > 1)
    world.create(pod("train"))
    await world.settle(limit_s=6)

    assert world.places() == {"intruder": "n1", "train": None}
    assert not any(b'"step":"bind"' in each.value for each in world.partition.history)


@pytest.mark.parametrize("damage", list(DAMAGE)[:-1])
@story
async def test_the_view_is_stale_after_a_last_batch_that_is_damaged(world, damage):
    informer = (await begin(world))["informer"]
    damage_once(world, b'"intruder"', DAMAGE[damage])
    history = world.partition.history

    world.create(foreign("intruder"))
    await world.broker.news(id(history))
    world.kill(informer)
    await asyncio.sleep(20)

    assert not world.state().current


@story
async def test_a_last_batch_that_is_acknowledged_and_never_stored_is_made_up_for(
    world, monkeypatch
):
    await begin(world)
    with monkeypatch.context() as patch:
        patch.setattr(world.partition, "append", lambda entries, _: len(entries))
        world.create(foreign("intruder"))
        await asyncio.sleep(0.5)

    await world.settle(limit_s=8)


@story
async def test_a_batch_that_rots_once_the_informer_has_read_it_back_is_made_up_for(world):
    allocator = (await begin(world))["allocator"]
    world.create(foreign("intruder"))
    await asyncio.sleep(70)
    history = world.partition.history
    entry = next(each for each in history if b'"intruder"' in each.value)

    async def leave_the_broken_chain_alone():
        pass

    world.check_logs = leave_the_broken_chain_alone
    history[entry.offset] = Entry(entry.offset, entry.type, b"\xff")
    world.kill(allocator)
    world.start("allocator")
    world.create(pod("train"), pod("small", gpus=0))
    await asyncio.sleep(10)

    assert world.places() == {"intruder": "n1", "train": None, "small": "n1"}


@story
async def test_an_informer_does_not_parse_the_batches_that_it_wrote(world, monkeypatch):
    parsed = []
    monkeypatch.setattr(
        "headrace.pipeline.informer.pool_writer.record_in",
        lambda value: parsed.append(record := record_in(value)) or record,
    )
    await begin(world)
    world.create(pod("train"))
    await world.settle()

    assert {each.epoch for each in parsed if isinstance(each, EventBatch)} == {None}


@story
async def test_a_damaged_claim_is_made_again(world):
    informer = (await begin(world))["informer"]
    damage_once(world, b'"role":"informer"', lambda value: b'{"type":"Claimed"}')

    world.kill(informer)
    world.start("informer")
    world.create(pod("train"))

    await world.settle(limit_s=6)


@story
async def test_a_list_with_a_lost_batch_drops_nothing(world, monkeypatch):
    informer = (await begin(world))["informer"]
    world.create(pod("train"))
    await world.settle()
    monkeypatch.setattr("headrace.log.records.MAX_BATCH_EVENTS", 1)
    damage_once(world, b'"name":"train"', DAMAGE["no JSON"])

    world.kill(informer)
    world.start("informer")

    for _ in range(100):
        await asyncio.sleep(0.05)
        assert "default/train" in world.state().pods
    assert world.broker.intercept is None


@pytest.mark.parametrize("stray", STRAYS)
@story
async def test_strays_that_keep_coming_stop_nothing_and_cost_no_list(world, stray):
    await begin(world)
    epoch, stale_looks = world.state().chain.informer.epoch, 0

    for index in range(1000):
        append(world, STRAYS[stray])
        await asyncio.sleep(0.01)
        stale_looks += not world.state().current
        if index % 100 == 0:
            world.create(pod(f"p{index}", gpus=0))

    assert (len(world.referee.binds), world.state().chain.informer.epoch) == (10, epoch)
    assert stale_looks <= (60 if stray == "binary" else 0)


@story
async def test_a_damaged_batch_among_strays_is_still_made_up_for(world):
    await begin(world)
    append(world, STRAYS["binary"])
    await asyncio.sleep(2)
    damage_once(world, b'"intruder"', DAMAGE["no JSON"])

    world.create(foreign("intruder"), pod("train", gpus=2))

    await world.settle(limit_s=8)


@story
async def test_strays_do_not_pass_for_an_active_informer(world):
    await begin(world)
    rival = world.start("informer")
    await world.settle()
    world.kill(rival)
    world.create(pod("train"))

    for _ in range(2 * TAKEOVER_SILENCE_S + 10):
        append(world, STRAYS["JSON"])
        await asyncio.sleep(1)

    assert world.places() == {"train": "n1"}


@pytest.mark.parametrize("with_epoch", [False, True])
@story
async def test_only_the_informers_own_batches_describe_the_cluster(world, with_epoch):
    await begin(world)
    world.create(foreign("intruder"), pod("train"))
    await world.settle()
    state, uid = world.state(), uid_of(world.store.pods["intruder"])
    before_ms, epoch = state.now_ms, state.chain.informer.epoch if with_epoch else None
    gone = ObjectDeleted(kind="Pod", key="default/intruder", uid=uid)

    append(world, EventBatch(epoch=epoch, time_ms=2 * before_ms, events=(gone,)).encode())
    await asyncio.sleep(5)

    assert world.state().now_ms - before_ms < 10_000
    assert "default/intruder" in world.state().pods
