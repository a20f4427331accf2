import pytest

from headrace.core.table_rows import queue_rows
from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.core.engine.world import World, pending, running

HOUR_S = 3600


def without_gpus(made):
    del made["spec"]["resources"]["gpu"]
    return made


@pytest.mark.parametrize(
    ("queues", "reason", "words"),
    [
        ([queue("other")], "QueueDoesNotExist", 'Queue "q" does not exist'),
        ([queue("q", "gone")], "InvalidQueue", 'the parent "gone" of queue "q" does not exist'),
        ([queue("q", "a"), queue("a", "b"), queue("b", "a")], "InvalidQueue", "cycle: a -> b -> a"),
        ([queue("q", "q")], "InvalidQueue", "cycle: q -> q"),
        ([queue("q"), queue("child", "q")], "InvalidQueue", "only leaves run jobs"),
        ([without_gpus(queue("q", quota=4))], "OverLimit", "has no resources.gpu"),
        ([queue("q", "top"), queue("top", limit=1)], "OverLimit", "2 needed, 0 allocated, limit 1"),
        ([queue("q", quota=1)], "NonPreemptibleOverQuota", "2 needed, 0 non-preemptible in use"),
    ],
)
def test_queue_fault_is_named(queues, reason, words):
    world = World(node("n1"), *queues)
    world.job("job", "q", pending(gpus=2), priority=100)

    world.cycle()

    assert world.told("job-0").reason == reason
    assert words in world.told("job-0").message


def test_cluster_with_no_queues_needs_none_until_it_has_one():
    world = World(node("n1"), pod("early", labels={"kai.scheduler/queue": "team"}))
    world.sim.schedule()
    assert (world.placed(), list(queue_rows(world.state))) == (["early"], ["default"])

    world.add(queue("team", quota=4), pod("late"))
    world.sim.schedule()
    assert queue_rows(world.state)["team"].allocated.gpu == 1
    assert 'Queue "default-queue" does not exist' in world.told("late").message


def test_tree_of_any_depth():
    chain = [queue(f"q{i}", f"q{i - 1}" if i else None, quota=1) for i in range(1500)]
    world = World(node("n1"), *chain)
    world.job("job", "q1499", pending())

    world.cycle()

    assert queue_rows(world.state)["q0"].allocated.gpu == 1


def test_total_leaves_out_other_schedulers_pods_and_nodes_that_take_none():
    world = World(node("n1", 8), node("n2", 8, unschedulable=True), queue("q"))
    world.add(pod("theirs", gpus=3, scheduler="other", nodeName="n1"))
    world.job("job", "q", pending(16))

    assert queue_rows(world.state)["q"].fair_share.gpu == 5


def after_hogging(idle_s=0, **policy):
    world = World(node("n1", 12), queue("hog"), queue("meek"), **policy)
    world.job("past", "hog", running("n1", gpus=12))
    world.tick(0)
    world.tick(HOUR_S)
    world.remove("past-0")
    world.tick(HOUR_S + idle_s)
    for name in ("hog", "meek"):
        world.job(name, name, pending(12))
    rows = queue_rows(world.state)
    return rows["hog"].usage.gpu, rows["hog"].fair_share.gpu, rows["meek"].fair_share.gpu


def test_past_use_is_taken_from_the_log_and_tilts_the_surplus():
    day_ms = 24 * HOUR_S * 1000

    assert after_hogging() == (0, 6, 6)
    assert after_hogging(usage_window_ms=day_ms) == (0.5, 4, 8)
    assert after_hogging(usage_window_ms=day_ms, usage_weight_milli=0) == (0.5, 6, 6)
    assert after_hogging(24 * HOUR_S, usage_window_ms=day_ms) == (0, 6, 6)


def test_half_life_weighs_the_older_hour_half():
    usage, *_ = after_hogging(usage_window_ms=3 * HOUR_S * 1000, usage_half_life_ms=HOUR_S * 1000)

    assert usage == pytest.approx(1 / 3, abs=0.005)
