"""Nothing is decided from the objects of a kind that cannot be followed."""

import pytest

from headrace.core.snapshot import encode, restore
from headrace_schemas import SyncFinished, SyncStarted, WatchLost, WatchResumed
from testbed.manifests import node, pod
from testbed.sharing import member, queue, topology
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import claim
from tests.core.snapshot.likeness import likeness

GROUPS = "PodGroup.scheduling.run.ai"


def isolate(world, kind):
    world.sim.publish([WatchLost(kind=kind, cause="its webhook is down", isolated=True)])
    world.sim.schedule()


def readmit(world, kind):
    world.sim.publish([WatchResumed(kind=kind)])
    world.sim.schedule()


def queued(name, queue, **spec):
    return pod(name, labels={"kai.scheduler/queue": queue}, **spec)


@pytest.mark.parametrize("kind", [GROUPS, "Topology", "Queue"])
def test_only_the_pods_that_depend_on_it_wait_and_are_told_why(kind):
    world = World(node("n1", labels={"rack": "r1"}), topology("racks", "rack"))
    isolate(world, kind)
    in_a_rack = {"topology": "racks", "requiredTopologyLevel": "rack"}
    world.job("gang", "team", pending(), topologyConstraint=in_a_rack)
    world.add(pod("plain"))
    world.sim.schedule()

    assert world.placed() == ["plain"]
    assert f"{kind}, which cannot be read: its webhook is down" in world.told("gang-0").message
    assert likeness(restore(encode(world.state))) == likeness(world.state)
    readmit(world, kind)
    assert world.placed() == ["gang-0", "plain"]


def test_where_there_are_queues_every_pod_depends_on_them():
    world = World(node("n1"), queue("default-queue"))
    isolate(world, "Queue")

    world.add(pod("plain"))
    world.sim.schedule()

    assert "It depends on Queue" in world.told("plain").message


def test_its_lists_stop_nothing_until_it_is_followed_again():
    world = World(node("n1"))
    isolate(world, GROUPS)
    lost = WatchLost(kind=GROUPS, cause="forbidden")

    for event in (SyncStarted(kind=GROUPS), SyncFinished(kind=GROUPS), lost):
        world.sim.publish([event])
        assert (world.state.current, list(world.state.unavailable)) == (True, [GROUPS])

    claim(world.sim, "informer")
    assert not world.state.unavailable


def test_its_running_pods_are_no_victims_but_others_are():
    world = World(node("n1", gpus=2), pod("lone", nodeName="n1", priority=20))
    world.job("gang", None, running("n1"), priority=10)
    isolate(world, GROUPS)

    world.add(pod("urgent", priority=90), pod("urgent-too", priority=90))
    world.sim.schedule()

    assert world.evicted() == ["lone"]
    readmit(world, GROUPS)
    assert world.evicted() == ["gang-0", "lone"]


def test_a_gang_is_not_evicted_for_a_minimum_that_may_have_been_lowered():
    world = World(node("n1", gpus=2))
    world.job("gang", None, running("n1", 2), minimum=2)
    isolate(world, GROUPS)
    world.remove("gang-1")
    world.add(pod("big", gpus=2, priority=50))

    world.tick(3600)
    world.sim.schedule()

    assert world.evicted() == []
    readmit(world, GROUPS)
    assert world.evicted() == ["gang-0"]


def test_nobody_is_preempted_while_it_is_unknown_whether_there_are_queues():
    world = World(node("n1", gpus=1), pod("low", nodeName="n1"))
    isolate(world, "Queue")

    world.add(pod("urgent", priority=90))
    world.sim.schedule()

    assert world.evicted() == []
    assert "Nobody is evicted while Queue cannot be read" in world.told("urgent").message
    readmit(world, "Queue")
    assert world.evicted() == ["low"]


def test_nothing_is_reclaimed_while_a_running_pods_queue_is_unknown():
    """The unseen group may well put it in the queue that seems to be owed a GPU."""
    unseen = member(pod("unseen", nodeName="n1"), "group")
    borrowers = [queued(f"b{index}", "b", nodeName="n1") for index in range(2)]
    world = World(node("n1", gpus=3), queue("a", quota=1), queue("b", quota=1), unseen, *borrowers)
    isolate(world, GROUPS)

    world.add(queued("a0", "a"))
    world.sim.schedule()

    assert world.evicted() == []
    readmit(world, GROUPS)
    assert len(world.evicted()) == 1
