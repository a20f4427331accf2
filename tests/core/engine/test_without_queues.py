"""Where nobody has made a Queue, pods are treated as kube-scheduler treats them."""

import pytest

from testbed.manifests import node, pod
from testbed.sharing import priority_class, queue
from tests.core.engine.world import World, as_if_large, owner, pending, running


def owned(made, kind="ReplicaSet"):
    made["metadata"]["ownerReferences"] = [owner(kind, made["metadata"]["name"])]
    return made


@pytest.mark.parametrize(
    ("theirs", "ours", "evicted"),
    [(0, 0, []), (0, 1, ["old"]), (1000, 1001, ["old"]), (1001, 1000, []), (-5, 0, ["old"])],
)
def test_any_higher_priority_preempts_any_lower(theirs, ours, evicted):
    world = World(node("n1", 1), pod("old", nodeName="n1", priority=theirs))
    world.add(pod("new", priority=ours))

    world.cycle()

    assert world.evicted() == evicted


def test_labels_neither_raise_a_pod_nor_protect_one():
    firm = {"kai.scheduler/preemptibility": "non-preemptible"}
    world = World(node("n1", 1), priority_class("high", 90), pod("old", nodeName="n1", labels=firm))
    world.add(pod("labelled", labels={"priorityClassName": "high"}))
    world.cycle()
    assert world.evicted() == []

    world.add(pod("higher", priority=1))
    world.cycle()
    assert world.evicted() == ["old"]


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


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("wanted", "evicted"), [(1, ["work"]), (2, ["daemon", "work"])])
def test_a_daemon_sets_pod_is_the_last_victim(monkeypatch, large, wanted, evicted):
    if large:
        as_if_large(monkeypatch)
    world = World(node("n1", 2), pod("work", nodeName="n1", priority=5))
    world.add(owned(pod("daemon", nodeName="n1"), "DaemonSet"), pod("new", wanted, priority=9))

    world.cycle()

    assert world.evicted() == evicted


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


def test_a_placeholder_goes_before_real_work_and_with_it_if_need_be():
    spare = pod("spare", nodeName="n1", scheduler="default-scheduler", priority=-1)
    for gpus, evicted in ((1, ["spare"]), (2, ["spare", "work"])):
        world = World(node("n1", 2), spare, pod("work", nodeName="n1"))
        world.add(pod("new", gpus, priority=1))

        world.cycle()

        assert world.evicted() == evicted


@pytest.mark.parametrize(("priority", "evicted"), [(9, []), (10, ["gang-0", "gang-1"])])
def test_a_broken_gang_never_goes_for_a_lower_priority(priority, evicted):
    world = World(node("n1", 2))
    world.job("gang", None, running("n1", priority=10), running("n1", priority=0), minimum=3)
    world.add(pod("new", priority=priority))
    world.tick(600)

    world.cycle()

    assert world.evicted() == evicted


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
