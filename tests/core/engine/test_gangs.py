import pytest

from headrace.core.engine.decide import decide
from headrace.core.engine.limits import MAX_DECISION_BINDS
from headrace_schemas import BindPod
from testbed.manifests import node
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running, terminating
from tests.core.fold.stories import append, fail, succeed


def cluster(*gpus):
    return World(*(node(f"n{i}", n) for i, n in enumerate(gpus, 1)), queue("q", quota=-1))


def test_gang_waits_for_its_missing_and_gated_pods_and_says_how_many():
    world = cluster(8)
    world.job("gang", "q", pending(2), pending(schedulingGates=[{"name": "a/b"}]), minimum=4)

    world.cycle()

    assert world.told("gang-0").reason == "NotReady"
    assert world.told("gang-0").message.endswith("2 of 4, and 1 more gated")
    assert world.told("gang-2").reason == "Gated"
    assert world.state.queue_tree().queues["q"].request[0] == 2000


def test_gang_that_half_fits_says_how_far_it_got_and_why():
    world = cluster(3)
    world.job("gang", "q", pending(4), minimum=4)

    world.cycle()

    assert world.told("gang-0").message == (
        "Job default/gang must start its pods together: room for 3 of 4, and none for gang-3. "
        "0/1 nodes fit: 1 with insufficient GPUs (1 needed, at most 0 free)"
    )


def test_pod_outside_every_leaf_subgroup_is_told_and_the_rest_start():
    world = cluster(8)
    parts = [{"name": "top"}, {"name": "leaf", "parent": "top", "minMember": 1}]
    world.job("gang", "q", pending(subgroup="leaf"), pending(subgroup="top"), subGroups=parts)

    world.cycle()

    assert (world.placed(), world.told("gang-1").reason) == (["gang-0"], "InvalidGroup")


def test_leader_then_task_priority_then_age():
    world = cluster(2)
    ranked = pending(labels={"kai.scheduler/task-priority": "5"})
    world.job("job", "q", pending(), ranked, pending(labels={"ray.io/node-type": "head"}))

    world.cycle()

    assert world.placed() == ["job-1", "job-2"]


def test_gang_is_not_split_across_decisions():
    size = MAX_DECISION_BINDS + 10
    world = World(*(node(f"n{i}", 0) for i in range(6)), queue("q"))
    world.job("first", "q", pending(gpus=0, cpu="1m"))
    world.job("gang", "q", pending(size, gpus=0, cpu="1m"), minimum=size)

    assert [len(group.steps) for group in decide(world.state).groups] == [1, size]


def test_gang_too_large_for_any_decision_is_told_so_and_blocks_nobody(monkeypatch):
    monkeypatch.setattr("headrace.core.engine.limits.MAX_DECISION_BYTES", 4096)
    world = cluster(64)
    world.job("huge", "q", pending(60), minimum=60)
    world.job("small", "q", pending())

    world.sim.schedule()

    assert (world.placed(), world.told("huge-0").reason) == (["small-0"], "Unsupported")


def test_pods_above_the_minimum_are_refused_with_it():
    world = cluster(2, 1)
    world.job("elastic", "q", pending(3), minimum=2)
    decision = decide(world.state)
    world.add(node("n1", 2, labels={"changed": "yes"}), node("n2", 1, labels={"changed": "yes"}))
    world.remove("elastic-0")

    assert append(world.sim, decision).refused_groups == (0, 1)


def test_waiting_gang_binds_together_once_all_its_room_is_free():
    world = cluster(2, 2)
    world.job("old", "q", terminating("n2", gpus=2))
    world.job("gang", "q", pending(2, gpus=2), minimum=2)
    world.job("small", "q", pending(), priority=10)
    assert world.sim.schedule() == []
    assert world.told("gang-0").reason == "WaitingForRoom"

    world.exit("old-0", recreate=False)

    assert [bind.pod for bind in world.sim.schedule()] == ["default/gang-0", "default/gang-1"]


def test_waiting_pod_takes_other_room_if_that_comes_first():
    world = cluster(1)
    world.job("stuck", "q", terminating("n1"))
    world.job("job", "q", pending())
    world.sim.schedule()

    world.add(node("n2", 1))

    assert [bind.node for bind in world.sim.schedule()] == ["n2"]


def test_room_is_given_up_when_its_node_is_cordoned():
    world = cluster(1, 1)
    world.job("old", "q", terminating("n2"))
    world.job("gang", "q", pending(2), minimum=2)
    world.job("small", "q", pending(), priority=10)
    world.sim.schedule()

    world.add(node("n2", 1, unschedulable=True))
    world.sim.schedule()

    assert world.placed() == ["small-0"]


def test_broken_gang_goes_for_a_waiting_job_after_the_grace_period_unless_it_recovers():
    world = cluster(2, 2)
    for name, host in (("doomed", "n1"), ("mended", "n2")):
        world.job(name, "q", running(host, 2), minimum=2, priority=125)
        world.remove(f"{name}-1")
    world.job("new", "q", pending(2, gpus=2))
    world.sim.schedule()
    world.tick(59)
    world.job("mended", "q", running("n2", 2), minimum=2, priority=125)
    world.sim.schedule()
    assert world.evicted() == []

    world.tick(1)
    (eviction, *_) = world.cycle()

    assert (world.evicted(), world.names("waiting")) == (["doomed-0"], ["new-0"])
    assert (eviction.action, eviction.job) == ("evict_stale", "default/new")


@pytest.mark.parametrize(
    "waiting", [[], pending(gpus=3), pending(preemptionPolicy="Never", gpus=2)]
)
def test_broken_gang_stays_while_nobody_would_gain(waiting):
    world = cluster(2)
    world.job("broken", "q", running("n1"), minimum=2)
    world.job("new", "q", waiting)

    world.tick(3600)
    world.settle()

    assert world.placed() == ["broken-0"]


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


def test_a_gang_that_adds_up_past_the_largest_unit_is_told_its_limit():
    capped = queue("q", quota=-1)
    capped["spec"]["resources"]["memory"]["limit"] = 1000
    world = World(node("n1", 1), capped)
    world.job("vast", "q", pending(512, memory="2Ei"), minimum=512)

    world.cycle()

    assert "1024Ei needed" in world.told("vast-0").message
