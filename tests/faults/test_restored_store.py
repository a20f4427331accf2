"""After etcd is restored, the books follow it, and what it has undone is done again."""

import asyncio
from itertools import count

import pytest

from testbed.faults.api_client import SimulatedApi
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group
from tests.faults.stories import events, ranked, story

A100 = {"kai.scheduler/node-pool": "a100"}


def move_on(world, writes):
    for index in range(writes):
        world.store.put("leases", {"metadata": {"name": "busy", "uid": "u"}, "spec": {"n": index}})


async def begin(world, *objects):
    world.create(*objects)
    roles = world.start_all()
    await world.settle()
    return roles


@pytest.mark.parametrize("writes", [0, 500], ids=["behind", "past the old version"])
@pytest.mark.parametrize("paused_s", [0, 45], ids=["", "informer paused"])
@story
async def test_what_came_back_and_what_came_since_is_seen(world, writes, paused_s):
    theirs = pod("old", scheduler="other", nodeName="n1")
    roles = await begin(world, node("n1", gpus=2), theirs)
    backup = world.store.back_up()
    world.store.remove("pods", "old")
    world.create(node("n2"))
    move_on(world, 100)
    await asyncio.sleep(40)

    world.freeze(roles["informer"], paused_s)
    world.restore(backup)
    world.create(pod("new", scheduler="other", nodeName="n1"))
    move_on(world, writes)
    world.create(pod("train"))
    await asyncio.sleep(paused_s)
    await world.settle(limit_s=10)

    assert world.places() == {"old": "n1", "new": "n1", "train": None}
    assert [name for name, host in world.state().nodes.items() if host.object] == ["n1"]


@pytest.mark.parametrize("watches_before", [0, 1], ids=["after the list", "between two watches"])
@story
async def test_a_restore_that_breaks_no_watch_of_pods(world, monkeypatch, watches_before):
    send, watches = SimulatedApi._send, count()
    world.create(node("n1", gpus=1))
    backup = world.store.back_up()
    move_on(world, 100)

    async def restore_first(api, method, path, *others):
        if path.startswith("/api/v1/pods?watch=1&resourceV") and next(watches) == watches_before:
            world.restore(backup)
            world.create(pod("new", scheduler="other"))
            move_on(world, 500)
            await asyncio.sleep(20)
        return await send(api, method, path, *others)

    monkeypatch.setattr(SimulatedApi, "_send", restore_first)
    world.start_all()
    await asyncio.sleep(60)

    assert "default/new" in world.state().pods


@story
async def test_a_restore_while_a_list_is_on_its_way(world, monkeypatch):
    send, lists = SimulatedApi._send, count()
    backup = world.store.back_up()
    world.create(node("lost"))

    async def restore_behind_it(api, method, path, *others):
        reply = await send(api, method, path, *others)
        if path.startswith("/api/v1/nodes?limit=500") and not next(lists):
            world.restore(backup)
            move_on(world, 500)
            await asyncio.sleep(8)
        return reply

    monkeypatch.setattr(SimulatedApi, "_send", restore_behind_it)
    world.start_all()
    await asyncio.sleep(20)

    assert not world.state().nodes


@story
async def test_a_server_that_is_always_slow_is_listed_in_the_end(world, monkeypatch):
    send = SimulatedApi._send

    async def slowly(api, method, path, *others):
        await asyncio.sleep(15 if path.startswith("/api/v1/nodes?limit=500") else 0)
        return await send(api, method, path, *others)

    monkeypatch.setattr(SimulatedApi, "_send", slowly)
    await begin(world, node("n1"), pod("train"))

    assert world.places() == {"train": "n1"}


@pytest.mark.parametrize("restart", [False, True], ids=["", "new informer"])
@pytest.mark.parametrize("pools", [("default",), ("default", "a100")], ids=len)
def test_a_pod_whose_bind_was_undone_is_bound_again(pools, restart):
    async def tell(world):
        labels = A100 if len(pools) > 1 else {}
        roles = await begin(world, pod("train", labels=labels))
        backup = world.store.back_up()
        world.create(node("lost", labels=labels))
        await world.settle()

        if restart:
            world.kill(roles["informer"])
            world.start("informer")
        world.restore(backup)
        world.create(node("n1", labels=labels))
        await world.settle(limit_s=10)

        assert (world.places(), world.referee.binds) == ({"train": "n1"}, {"train": 2})

    simulate(tell, pools=pools)


@pytest.mark.parametrize("late_s", [0, 20], ids=["", "outcome after the list"])
@story
async def test_a_bind_that_was_undone_before_any_watch_showed_it(world, late_s):
    roles = await begin(world, node("n1"))
    backups = []

    def before_the_bind(_):
        world.api_server.webhook = lambda _: None
        backups.append(world.store.back_up())
        world.freeze(roles["informer"], 3)

    async def delay_the_outcome(message):
        if b"BindSucceeded" in message.value:
            world.broker.intercept = None
            await asyncio.sleep(late_s)
        return message

    world.api_server.webhook, world.broker.intercept = before_the_bind, delay_the_outcome
    world.create(pod("train"))
    await asyncio.sleep(2)
    assert world.places() == {"train": "n1"}

    world.restore(backups[0])
    await world.settle(limit_s=200 if late_s else 10)

    assert (world.places(), world.referee.binds) == ({"train": "n1"}, {"train": 2})


@story
async def test_a_bind_that_succeeds_during_a_list_is_not_taken_for_undone(world, monkeypatch):
    roles = await begin(world, node("n1", gpus=1))
    world.freeze(roles["binder"], 5)
    world.create(pod("first"), pod("second"))
    await asyncio.sleep(1)
    # The binder would otherwise wait for the list.
    monkeypatch.setattr("headrace.core.state.ClusterState.current", True)

    async def delay_the_list(message):
        if b'"name":"first"' in message.value:
            world.broker.intercept = None
            await asyncio.sleep(10)
        return message

    world.broker.intercept = delay_the_list
    world.store.restart()
    monkeypatch.setattr("headrace.log.records.MAX_BATCH_EVENTS", 1)
    await asyncio.sleep(30)

    assert len(events(world, "BindSucceeded")) == 1
    assert sum(each.value.count(b'"step":"bind"') for each in world.partition.history) == 1


@story
async def test_a_victim_that_came_back_is_evicted_again(world):
    world.cluster.exit_s = {"low": 30}
    roles = await begin(world, node("n1", gpus=1), ranked("low", 1))
    world.freeze(roles["allocator"], 2)
    world.create(ranked("high", 9))
    backup = world.store.back_up()
    await asyncio.sleep(10)
    assert world.referee.evictions == {"low": 1}

    world.restore(backup)
    await asyncio.sleep(45)

    assert (world.places(), world.referee.evictions) == ({"high": "n1"}, {"low": 2})


@story
async def test_the_audit_follows_a_victim_whose_deletion_was_undone(world):
    world.cluster.exit_s = {"a": 30, "b": 30}
    gang = [member(ranked(name, 1), "low") for name in "ab"]
    await begin(world, pod_group("low", None, 2), *gang)
    backup = world.store.back_up()
    world.create(node("n1", gpus=2))
    await world.settle()
    world.create(ranked("high", 9))
    await asyncio.sleep(5)
    assert world.referee.evictions == {"a": 1, "b": 1}

    world.restore(backup)
    world.create(node("n1", gpus=2))
    await world.settle()

    assert world.places() == {"a": "n1", "b": "n1"}
    await world.check_logs()


@story
async def test_a_cluster_at_rest_is_listed_once(world):
    await begin(world, node("n1"), pod("train"))
    lists = len(events(world, "SyncFinished"))

    await asyncio.sleep(600)

    assert len(events(world, "SyncFinished")) == lists
