"""Nothing is decided from the objects of a kind that cannot be followed."""

import pytest

from headrace.core.snapshot import encode, restore
from headrace_schemas import SyncFinished, SyncStarted, WatchLost, WatchResumed
from testbed.manifests import node, pod
from testbed.sharing import topology
from tests.core.engine.world import World, pending
from tests.core.fold.stories import claim
from tests.core.snapshot.likeness import likeness

GROUPS = "PodGroup.scheduling.run.ai"


def isolate(world, kind):
    world.sim.publish([WatchLost(kind=kind, cause="its webhook is down", isolated=True)])
    world.sim.schedule()


def readmit(world, kind):
    world.sim.publish([WatchResumed(kind=kind)])
    world.sim.schedule()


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


def test_its_lists_stop_nothing_until_it_is_followed_again():
    world = World(node("n1"))
    isolate(world, GROUPS)
    lost = WatchLost(kind=GROUPS, cause="forbidden")

    for event in (SyncStarted(kind=GROUPS), SyncFinished(kind=GROUPS), lost):
        world.sim.publish([event])
        assert (world.state.current, list(world.state.unavailable)) == (True, [GROUPS])

    claim(world.sim, "informer")
    assert not world.state.unavailable
