import pytest

from headrace.core.engine import decision_draft
from headrace.core.engine.decide import decide
from headrace.core.engine.decision_draft import MAX_DECISION_BINDS
from headrace.core.engine.demand import queue_tree
from headrace_schemas import BindPod
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running
from tests.core.fold.stories import fail, succeed


def cluster(*gpus):
    return World(*(node(f"n{i}", n) for i, n in enumerate(gpus, 1)), queue("q", quota=-1))


def test_gang_waits_for_its_missing_and_gated_pods_and_says_how_many():
    world = cluster(8)
    world.job("gang", "q", pending(2), pending(schedulingGates=[{"name": "a/b"}]), minimum=4)

    world.cycle()

    assert world.told("gang-0").reason == "NotReady"
    assert world.told("gang-0").message.endswith("2 of 4, and 1 more gated")
    assert world.told("gang-2").reason == "Gated"
    assert queue_tree(world.state).queues["q"].request[0] == 2000


def test_gang_is_not_split_across_decisions():
    size = MAX_DECISION_BINDS + 10
    world = World(*(node(f"n{i}", 0) for i in range(6)), queue("q"))
    world.job("first", "q", pending(gpus=0, cpu="1m"))
    world.job("gang", "q", pending(size, gpus=0, cpu="1m"), minimum=size)

    assert [len(group.steps) for group in decide(world.state).groups] == [1, size]


def test_gang_larger_than_a_record_ends_its_decision(monkeypatch):
    monkeypatch.setattr(decision_draft, "MAX_DECISION_BYTES", 4096)
    world = cluster(64)
    world.job("first", "q", pending())
    world.job("huge", "q", pending(60), minimum=60)
    world.job("last", "q", pending())

    assert [len(world.sim.cycle()) for _ in range(2)] == [61, 1]


@pytest.mark.parametrize(
    ("level", "limits", "message"),
    [
        (2, {"MAX_GANG_PODS": 59}, "needs 60 pods to start together, and the limit is 59"),
        (2, {"MAX_GANG_BYTES": 4096}, "too many pods for one decision, which is limited to 0 MiB"),
        (1, {}, "too many pods for one decision, which is limited to 4 KiB"),
    ],
)
def test_gang_too_large_for_any_decision_is_told_so_and_blocks_nobody(
    monkeypatch, level, limits, message
):
    for name, limit in ({"MAX_DECISION_BYTES": 4096} | limits).items():
        monkeypatch.setattr(decision_draft, name, limit)
    monkeypatch.setattr("headrace.log.records.FORMAT_VERSION", level)
    world = cluster(64)
    world.job("huge", "q", pending(60), minimum=60)
    world.job("small", "q", pending())

    world.sim.schedule()

    assert (world.placed(), world.told("huge-0").reason) == (["small-0"], "Unsupported")
    assert world.told("huge-0").message.endswith(message)


@pytest.mark.parametrize("victim_minimum", [1, 8], ids=["by counting", "by the search"])
def test_nobody_is_evicted_for_a_gang_that_needs_too_many_victims(monkeypatch, victim_minimum):
    monkeypatch.setattr("headrace.core.engine.preemption.search.MAX_VICTIMS", 4)
    world = cluster(8)
    world.job("low", "q", running("n1", 8), minimum=victim_minimum, priority=10)
    size = 5 if victim_minimum == 1 else 2
    world.job("high", "q", pending(size), minimum=size)

    world.sim.schedule()

    assert world.evicted() == []
    victims = max(size, victim_minimum)
    assert f"take {victims} victims or more, and the limit is 4" in world.told("high-0").message


def test_gang_whose_bind_keeps_failing_makes_way_for_a_waiting_job():
    world = cluster(2)
    world.job("gang", "q", pending(2), minimum=2)
    world.job("next", "q", pending(gpus=2))
    for _ in range(70):
        for command in world.cycle():
            if isinstance(command, BindPod):
                (succeed if command.pod.endswith("0") else fail)(world.sim, command)
        world.tick(1)

    assert world.evicted() == ["gang-0"]
