"""The scenarios of cases/field-faults.json that take several steps, through the real roles."""

import asyncio
from itertools import pairwise

from headrace.core.table_rows import queue_rows
from testbed.agents.hami import ALLOCATED, CARD_MIB, LOCK, hami_node, hami_pod, shares_in
from testbed.faults.network import Weather
from testbed.manifests import node, pod
from testbed.sharing import UNLIMITED, member, pod_group, priority_class, queue
from tests.faults.stories import events, ranked, story, told


def card_of(world, name):
    annotation = world.store.pods[name]["metadata"]["annotations"][ALLOCATED]
    return shares_in(annotation.rstrip(";"))[0][0]


async def blind(world, informer, change):
    """The change is made while the watches are down, and they cannot resume."""
    world.store.cut(informer)
    await asyncio.sleep(1)
    change()
    world.store.compact()
    world.store.mend(informer)


@story
async def test_failover_double_booking(world):
    world.create(hami_node("n1", cards=2))
    leader = world.start_all()["allocator"]
    await world.settle()
    # The log hears nothing of the bind before the standby has taken over.
    world.store.observers.append(lambda _: world.referee.binds and world.broker.cut())
    world.create(hami_pod("a", mib=CARD_MIB))
    await asyncio.sleep(1)
    world.store.observers.pop()
    card = card_of(world, "a")

    world.kill(leader)
    world.start("allocator")
    world.create(hami_pod("b", mib=CARD_MIB), hami_pod("c", mib=CARD_MIB))
    world.broker.cuts.clear()
    await world.settle()

    assert world.places() == {"a": "n1", "b": "n1", "c": None}
    assert card == card_of(world, "a") != card_of(world, "b")


@story
async def test_leaked_allocation(world):
    world.create(node("n1", gpus=8), pod("old", gpus=8))
    informer = world.start_all()["informer"]
    await world.settle()

    await blind(world, informer, lambda: world.store.remove("pods", "old"))
    await world.settle()

    assert events(world, "ObjectDeleted") == []
    assert queue_rows(world.state())["default"].allocated.gpu == 0
    world.create(pod("replacement", gpus=8))
    await world.settle()
    assert world.places() == {"replacement": "n1"}


@story
async def test_stuck_node_lock(world):
    world.cluster.rejects.add("a")
    world.create(hami_node("n1", cards=4), hami_pod("a", cards=4, mib=CARD_MIB))
    world.start_all()
    await world.settle()
    assert world.store.pods["a"]["status"]["phase"] == "Failed"
    assert LOCK not in world.store.nodes["n1"]["metadata"]["annotations"]

    world.create(hami_pod("b", mib=CARD_MIB))
    await asyncio.sleep(1)

    assert world.places() == {"a": "n1", "b": "n1"}


@story
async def test_same_name_new_uid(world):
    world.create(node("n1", gpus=4), node("n2", gpus=4), pod("w-0", gpus=4, nodeName="n1"))
    informer = world.start_all()["informer"]
    await world.settle()

    def recreate():
        world.store.remove("pods", "w-0")
        world.create(pod("w-0", gpus=4, nodeName="n2"))

    await blind(world, informer, recreate)
    world.create(pod("next", gpus=4))
    await world.settle()

    assert events(world, "ObjectDeleted") == []
    assert world.places() == {"w-0": "n2", "next": "n1"}


@story
async def test_doomed_bind_starves(world):
    attempts = []

    def deny_a(request):
        if request.name == "a":
            attempts.append(world.loop.time())
            return "the webhook denied it"
        return None

    world.api_server.webhook = deny_a
    world.create(node("n1", gpus=1), pod("a"), pod("b"))
    world.start_all()
    await asyncio.sleep(1)
    assert world.places() == {"a": None, "b": "n1"}
    assert "the webhook denied it" in told(world, "a")

    world.store.remove("pods", "b")
    await asyncio.sleep(120)

    pauses = [round(later - earlier) for earlier, later in pairwise(attempts)]
    assert len(pauses) > 4
    assert pauses == sorted(pauses)
    assert pauses[-1] >= 30
    assert [each.pod for each in events(world, "BindSucceeded")] == ["default/b"]


@story
async def test_big_gang_starvation(world):
    # With a Queue, priority 100 cannot be preempted.
    world.create(queue("default-queue", quota=UNLIMITED))
    world.create(node("n1", gpus=8), *(ranked(f"old-{index}", 100) for index in range(8)))
    world.start_all()
    await world.settle()
    gang = [member(pod(f"gang-{index}"), "gang") for index in range(8)]
    world.create(priority_class("urgent", 200), pod_group("gang", None, 8, "urgent"), *gang)
    # Room is kept once the gang has waited a minute, so the first job ends just after that.
    await asyncio.sleep(2)

    for minute in range(8):
        await asyncio.sleep(60)
        world.store.update("pods", f"old-{minute}", {"status": {"phase": "Succeeded"}})
        world.create(ranked(f"new-{minute}", 100))
    await asyncio.sleep(1)

    started = [name for name in world.referee.binds if not name.startswith("old")]
    assert sorted(started) == [f"gang-{index}" for index in range(8)]


@story
async def test_freed_capacity_stolen(world):
    world.create(node("n1", gpus=8))
    world.cluster.keep(ranked("a", 10, gpus=4), ranked("b", 10, gpus=4))
    world.cluster.exit_s = {"a": 1, "b": 60}
    world.start_all()
    await world.settle()

    world.create(ranked("p", 90, gpus=8))
    await asyncio.sleep(59)
    assert world.places() == {"a": None, "b": "n1", "p": None}
    await asyncio.sleep(5)

    assert world.places() == {"a": None, "b": None, "p": "n1"}
    assert world.referee.evictions == {"a": 1, "b": 1}


@story
async def test_cursor_before_publish(world):
    world.create(node("n1", gpus=1), pod("job"))
    informer = world.start_all()["informer"]
    await world.settle()
    end = len(world.partition.history)

    world.broker.cut(informer)
    world.create(*(pod(f"next-{index}") for index in range(9)))
    world.store.update("pods", "job", {"status": {"phase": "Succeeded"}})
    await asyncio.sleep(1)
    assert len(world.partition.history) == end
    world.broker.mend(informer)
    world.network.weather = Weather(lost_reply=0.5)
    await world.settle()

    values = [entry.value for entry in world.partition.history]
    assert len(set(values)) < len(values)
    assert world.state().pods["default/job"].finished
    assert world.referee.binds == {"job": 1, "next-0": 1}
