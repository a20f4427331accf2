"""A command that waits for the binder is not carried out once events have overtaken it."""

import asyncio
from itertools import product

import pytest

from headrace.clock import timestamp
from headrace.kube.device_plugins.hami import LOCK_ANNOTATION
from headrace.kube.objects.metadata import POOL_LABEL
from testbed.agents.hami import hami_node, hami_pod
from testbed.faults.loop import START_S
from testbed.faults.world import simulate
from testbed.manifests import node, pod
from testbed.sharing import member, pod_group
from tests.faults.stories import events, ranked, story

SKEWS_S = [360, -360, 86_400, -86_400]


def fill(world, name="n1"):
    world.create(pod("other", gpus=8, scheduler="other", nodeName=name))


def remake(world):
    world.store.remove("nodes", "n1")
    world.create(node("n1", gpus=0))


EVENTS = {
    "filled": fill,
    "tainted": lambda world: world.store.update(
        "nodes", "n1", {"spec": {"taints": [{"key": "bad", "effect": "NoSchedule"}]}}
    ),
    "made anew": remake,
}


async def without_a_binder(world, *objects):
    """Return the other roles, once they have decided all that they can."""
    world.create(*objects)
    roles = {role: world.start(role) for role in ("informer", "allocator")}
    await asyncio.sleep(2)
    assert world.state().open_commands()
    return roles


def failures(world, kind="BindFailed"):
    return {each.pod.removeprefix("default/"): each.cause for each in events(world, kind)}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("down", [(), ("allocator",), ("allocator", "informer")], ids=len)
@story
async def test_a_binder_that_starts_late_withdraws_the_bind(world, event, down):
    roles = await without_a_binder(world, node("n1"), pod("train", gpus=8))
    for role in down:
        world.kill(roles[role])

    EVENTS[event](world)
    await asyncio.sleep(1)
    world.start("binder")
    await asyncio.sleep(30)
    assert not world.referee.binds
    for role in down:
        world.start(role)
    world.create(node("n2"))
    await world.settle()

    assert failures(world)["train"].startswith("the node n1 ")
    assert world.places()["train"] == "n2"


@pytest.mark.parametrize("event", EVENTS)
@story
async def test_a_binder_that_was_paused_for_two_seconds_withdraws_the_bind(world, event):
    world.create(node("n1"))
    binder = world.start_all()["binder"]
    await world.settle()

    world.freeze(binder, 2)
    world.create(pod("train", gpus=8))
    await asyncio.sleep(1)
    EVENTS[event](world)
    await asyncio.sleep(10)

    assert (list(failures(world)), world.referee.binds.total()) == (["train"], 0)


@story
async def test_a_bind_that_waits_for_a_node_agents_lock_is_withdrawn(world):
    locked = hami_node("n1", cards=1)
    locked["metadata"]["annotations"][LOCK_ANNOTATION] = timestamp(START_S * 1000)
    world.create(locked, hami_pod("train"))
    world.start_all()
    await asyncio.sleep(20)

    EVENTS["tainted"](world)
    await asyncio.sleep(5)

    assert "taint" in failures(world)["train"]


@pytest.mark.parametrize("informer", ["up", "down"])
@story
async def test_no_pod_of_a_gang_is_bound_if_one_has_lost_its_node(world, informer):
    members = [member(pod(f"p{index}", gpus=8), "gang") for index in range(3)]
    nodes = map(node, ("n1", "n2", "n3"))
    roles = await without_a_binder(world, *nodes, pod_group("gang", "", 3), *members)
    if informer == "down":
        world.kill(roles["informer"])

    fill(world, "n3")
    await asyncio.sleep(1)
    world.start("binder")
    await asyncio.sleep(30)
    if informer == "down":
        world.start("informer")
    await world.settle()
    assert (len(failures(world)), world.referee.binds.total()) == (3, 0)

    world.create(node("n4"))
    await world.settle()
    assert {world.places()[f"p{index}"] for index in range(3)} == {"n1", "n2", "n4"}


@pytest.mark.parametrize("pool", ["default", "other"])
def test_a_bind_that_nothing_has_overtaken_needs_neither_informer_nor_allocator(pool):
    async def tell(world):
        labels = {POOL_LABEL: pool}
        world.create(node("n1", labels=labels), pod("train", labels=labels))
        roles = [world.start(role) for role in ("informer", "allocator")]
        await asyncio.sleep(5)
        for process in roles:
            world.kill(process)

        world.start("binder")
        await asyncio.sleep(2)

        assert world.places() == {"train": "n1"}

    simulate(tell, pools=("default", "other"))


@story
async def test_an_ordinary_bind_reads_nothing_from_the_api_server(world, monkeypatch):
    world.create(node("n1"))
    world.start_all()
    await asyncio.sleep(100)
    calls, answer = [], world.api_server.answer
    monkeypatch.setattr(world.api_server, "answer", lambda call: calls.append(call) or answer(call))

    world.create(pod("train"))
    await asyncio.sleep(2)

    assert calls[0].part == "binding"
    assert [each for each in calls if each.resource == "nodes" or "n1" in str(each.query)] == []


@pytest.mark.parametrize(
    ("event", "down"),
    [
        *product(["gone", "other room"], [(), ("allocator",)]),
        ("gone", ("allocator", "informer")),
    ],
)
@story
async def test_an_eviction_that_nobody_needs_any_more_is_withdrawn(world, event, down):
    victim = pod("low", gpus=8, priority=1, nodeName="n1")
    roles = await without_a_binder(world, node("n1"), victim, ranked("high", 9, gpus=8))
    for role in down:
        world.kill(roles[role])

    world.store.remove("pods", "high") if event == "gone" else world.create(node("n2"))
    await asyncio.sleep(1)
    world.start("binder")
    await asyncio.sleep(30)
    for role in down:
        world.start(role)
    await world.settle()

    assert "no longer needs" in failures(world, "EvictionFailed")["low"]
    assert world.places()["low"] == "n1"


@pytest.mark.parametrize("skew_s", SKEWS_S)
@pytest.mark.parametrize("role", ["binder", "informer"])
@story
async def test_binds_and_evictions_work_with_clocks_apart(world, role, skew_s):
    world.start_all()[role].skew_s = skew_s
    world.create(node("n1"), ranked("low", 1, gpus=8))
    await world.settle()

    world.create(ranked("high", 9, gpus=8))
    await world.settle(limit_s=60)

    assert world.places()["high"] == "n1"
    assert events(world, "BindFailed") + events(world, "EvictionFailed") == []


@pytest.mark.parametrize("skew_s", SKEWS_S)
@story
async def test_a_node_lock_lasts_its_five_minutes_whatever_the_binders_clock_says(world, skew_s):
    locked = hami_node("n1", cards=1)
    locked["metadata"]["annotations"][LOCK_ANNOTATION] = timestamp((START_S - 200) * 1000)
    world.create(locked, hami_pod("train"))
    world.start_all()["binder"].skew_s = skew_s

    await asyncio.sleep(95)
    assert world.places() == {"train": None}
    await asyncio.sleep(10)
    assert (world.places(), failures(world)) == ({"train": "n1"}, {})


@pytest.mark.parametrize("skew_s", [0, *SKEWS_S])
@story
async def test_a_paused_binder_finds_its_command_expired_whatever_its_clock_says(world, skew_s):
    """The wait after a lost log relies on that, and there the log's time stands still."""
    world.create(node("n1"))
    roles = world.start_all()
    await world.settle()
    world.freeze(roles["binder"], 310)
    world.create(pod("train"))
    await asyncio.sleep(1)

    world.kill(roles["informer"])
    roles["binder"].skew_s = skew_s
    await asyncio.sleep(320)

    assert "expired" in failures(world)["train"]
