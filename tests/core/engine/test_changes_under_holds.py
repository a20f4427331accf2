"""Room is held across cycles, and what made it the right room may change meanwhile."""

from testbed.manifests import node
from testbed.sharing import disruption_budget, pod_group, queue
from tests.core.engine.racks import racks, rule
from tests.core.engine.world import World, pending, running, terminating


def test_held_room_is_not_bound_once_its_nodes_are_in_two_racks():
    world = racks(a1x=1, a1y=1)
    world.job("old", "q", terminating("a1x"))
    world.job("gang", "q", pending(2), minimum=2, topologyConstraint=rule(required="rack"))
    world.sim.schedule()
    assert world.names("waiting") == ["gang-0", "gang-1"]

    world.add(node("a1y", 1, labels={"zone": "a", "rack": "2"}))
    world.settle(recreate=False)

    assert world.placed() == []
    assert "No topology domain of rack" in world.told("gang-0").message


def test_held_room_is_given_up_once_its_pod_is_in_no_subgroup():
    world = World(node("n", 2), queue("q", quota=-1))
    world.job("old", "q", terminating("n"))
    world.job("job", "q", running("n", subgroup="x"), pending())
    world.sim.schedule()
    assert world.names("waiting") == ["job-1"]

    world.add(pod_group("job", "q", 1, "p50", subGroups=[{"name": "x", "minMember": 1}]))
    world.remove("old-0")
    world.settle()

    assert world.told("job-1").reason == "InvalidGroup"


def test_a_bind_that_succeeds_wakes_the_allocator_since_a_budget_counts_it():
    budget = disruption_budget("web", {"app": "web"}, minAvailable=1)
    world = World(node("n", 2), queue("q", quota=-1), budget)
    world.job("web", "q", pending(2, labels={"app": "web"}))
    world.sim.reserve()
    world.job("urgent", "q", pending(), priority=75)
    world.sim.reserve()
    assert world.evicted() == []
    revision = world.state.revision

    world.sim.schedule()

    assert world.state.revision > revision
    world.cycle()
    assert world.evicted() == ["web-1"]


def test_room_for_a_replacement_lapses_though_the_moved_pod_ends_and_is_never_deleted():
    world = World(node("a", 2), node("b", 2), queue("q", quota=-1))
    world.job("left", "q", running("a"))
    world.job("right", "q", running("b"))
    world.job("wide", "q", pending(gpus=2))
    world.sim.schedule()
    (moved,) = world.evicted()

    world.add(world.pods[moved] | {"status": {"phase": "Failed"}})
    world.tick(60)
    world.sim.schedule()

    assert world.state.replacements == {}
