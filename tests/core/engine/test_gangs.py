from headrace.core.engine.decide import decide
from headrace.core.engine.decision_draft import MAX_DECISION_BINDS
from headrace.core.engine.demand import queue_tree
from headrace_schemas import BindPod
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending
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


def test_gang_too_large_for_any_decision_is_told_so_and_blocks_nobody(monkeypatch):
    monkeypatch.setattr("headrace.core.engine.decision_draft.MAX_DECISION_BYTES", 4096)
    world = cluster(64)
    world.job("huge", "q", pending(60), minimum=60)
    world.job("small", "q", pending())

    world.sim.schedule()

    assert (world.placed(), world.told("huge-0").reason) == (["small-0"], "Unsupported")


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
