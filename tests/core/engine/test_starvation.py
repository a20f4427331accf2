import pytest

from headrace_schemas.events import NEVER
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running

FIRM = {"priority": 50, "preemptibility": "non-preemptible"}


def crowded(small_queue="q", **policy):
    """Eight jobs that cannot be evicted fill the node, and a gang wants all of it."""
    world = World(node("n1", 8), queue("q", quota=8), queue("other", quota=8), **policy)
    for index in range(8):
        world.job(f"old{index}", small_queue, running("n1"), **FIRM)
    world.job("gang", "q", pending(8), minimum=8, priority=90)
    world.settle()
    return world


def eight_minutes(world, small_queue, **small):
    """Each minute one old job ends, and a new small one arrives."""
    for minute in range(8):
        world.tick(60)
        world.remove(f"old{minute}-0")
        world.job(f"new{minute}", small_queue, pending(), **small)
        world.settle()


@pytest.mark.parametrize("small_queue", ["q", "other"])
@pytest.mark.parametrize("small", [FIRM, {"priority": 50}], ids=["firm", "preemptible"])
def test_big_gang_starts_by_minute_eight(small_queue, small):
    world = crowded(small_queue)

    eight_minutes(world, small_queue, **small)

    assert world.names("bound") == [f"gang-{index}" for index in range(8)]
    assert not world.evictions


def test_without_the_setting_it_starves():
    world = crowded(starvation_ms=NEVER)

    eight_minutes(world, "q", **FIRM)

    assert world.nodes_of("gang") == []
