"""Where nobody has made a Queue, pods are treated as kube-scheduler treats them."""

import pytest

from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running


@pytest.mark.parametrize("order", [(0, 100), (100, 0)])
def test_a_gang_is_as_safe_as_its_highest_pod_and_as_strong_as_its_lowest(order):
    victims = World(node("n1", 2))
    victims.job("gang", None, *(running("n1", priority=each) for each in order), minimum=2)
    victims.add(pod("middle", priority=50))
    takers = World(node("n1", 2), pod("middle", 2, nodeName="n1", priority=50))
    takers.job("gang", None, *(pending(priority=each) for each in order), minimum=2)

    for world in (victims, takers):
        world.cycle()
        assert world.evicted() == []


@pytest.mark.parametrize("queues", [[], [queue("q", quota=2)]], ids=["plain", "queues"])
@pytest.mark.parametrize("polite", [0, 1])
def test_one_pod_that_never_preempts_holds_its_gang_back(queues, polite):
    world = World(node("n1", 2), *queues)
    world.job("low", "q", running("n1", gpus=2), priority=10)
    pods = pending(2)
    pods[polite]["spec"]["preemptionPolicy"] = "Never"
    world.job("high", "q", pods, minimum=2, priority=60)

    world.cycle()

    assert world.evicted() == []


@pytest.mark.parametrize("queues", [[], [queue("default-queue")]], ids=["plain", "queues"])
@pytest.mark.parametrize(
    ("theirs", "ours", "evicted"),
    [(-1, 7, ["other"]), (0, 7, []), (-1, -1, []), (-2, -1, ["other"])],
)
def test_another_schedulers_pod_goes_only_if_its_priority_is_negative(
    queues, theirs, ours, evicted
):
    other = pod("other", nodeName="n1", scheduler="default-scheduler", priority=theirs)
    world = World(node("n1", 1), *queues, other, pod("new", priority=ours))

    world.cycle()

    assert world.evicted() == evicted
    world.settle(recreate=False)
    assert ("new" in world.placed()) == bool(evicted)


@pytest.mark.parametrize("order", [(-5, 0), (0, -5)])
def test_a_gang_takes_a_placeholder_only_by_its_lowest_priority(order):
    spare = pod("spare", 2, nodeName="n1", scheduler="default-scheduler", priority=-1)
    world = World(node("n1", 2), spare)
    world.job("gang", None, *(pending(priority=each) for each in order), minimum=2)

    world.cycle()

    assert world.evicted() == []


@pytest.mark.parametrize("order", [1, -1])
def test_a_running_pod_that_never_preempts_holds_its_gang_back_too(order):
    world = World(node("n1", 2), pod("low", nodeName="n1"))
    world.job("gang", None, *(running("n1", preemptionPolicy="Never"), pending())[::order])

    world.cycle()

    assert world.evicted() == []
