"""Which pending pods ask autoscalers for a node: those that one would start."""

import pytest

from headrace.kube.event_recorder import asks_for_node
from headrace.pipeline.binder.autoscalers import MAX_SCALING_PODS, wanted_scaling_pods
from testbed.agents.nvidia import fraction_pod
from testbed.manifests import node, pod
from testbed.sharing import member, queue
from tests.core.engine.world import World, pending

IN_TEAM = {"kai.scheduler/queue": "team"}


def asking(world):
    world.sim.schedule()
    return [name for name in world.names("pending", "waiting") if asks_for_node(world.told(name))]


def fractions(prefix, count, annotations):
    made = [fraction_pod(f"{prefix}{index}", annotations) for index in range(count)]
    for each in made:
        each["metadata"]["labels"] = IN_TEAM
    return made


@pytest.mark.parametrize("nodes", [[], [node("cpu", gpus=0)]])
def test_a_whole_gang_asks_even_in_a_cluster_without_gpus(nodes):
    world = World(*nodes, queue("team", quota=2))
    world.job("gang", "team", pending(2), minimum=2, preemptibility="non-preemptible")

    assert asking(world) == ["gang-0", "gang-1"]


def test_no_other_cause_asks():
    world = World(queue("team", quota=1, limit=2))
    world.job("limit", "team", pending(3), minimum=3)
    world.job("quota", "team", pending(2), minimum=2, preemptibility="non-preemptible")
    world.job("incomplete", "team", pending(), minimum=2)
    world.job("no-queue", "missing", pending())
    world.job("unmarked", "team", pending(), markUnschedulable=False)
    world.add(member(pod("no-group"), "missing"))
    world.add(pod("gated", labels=IN_TEAM, schedulingGates=[{"name": "example.com/gate"}]))

    assert asking(world) == []
    assert len(world.names("pending")) == 10


def test_only_as_many_ask_as_the_limit_lets_run():
    world = World(node("n1", gpus=1), queue("org", limit=3), queue("team", "org"))
    world.add(*(pod(name, labels=IN_TEAM) for name in "abcde"))
    assert asking(world) == ["b", "c"]
    assert world.told("d").message.endswith('will use up the limit or quota of queue "org"')

    world.remove("b")
    assert asking(world) == ["c", "d"]

    world.add(queue("org", limit=5))
    assert asking(world) == ["c", "d", "e"]


def test_gangs_ask_whole_and_before_the_pods_above_a_minimum():
    world = World(queue("team", limit=5))
    world.job("a", "team", pending(4), minimum=2)
    world.job("b", "team", pending(2), minimum=2)
    assert asking(world) == ["a-0", "a-1", "a-2", "b-0", "b-1"]

    world.job("c", "team", pending(2), minimum=2)
    assert asking(world) == ["a-0", "a-1", "b-0", "b-1"]


def test_non_preemptible_jobs_ask_only_within_the_quota():
    world = World(queue("team", quota=2))
    for name in "abc":
        world.job(name, "team", pending(), preemptibility="non-preemptible")

    assert asking(world) == ["a-0", "b-0"]


def test_a_pod_that_no_node_may_ever_fit_does_not_keep_others_from_asking():
    world = World(queue("team", limit=1))
    world.add(pod("odd", labels=IN_TEAM, nodeSelector={"no": "such"}), pod("usual", labels=IN_TEAM))

    assert asking(world) == ["odd", "usual"]


@pytest.mark.parametrize(
    ("annotations", "count", "limit", "cards"),
    [
        ({"gpu-fraction": "0.5"}, 3, -1, [1, 1]),
        ({"gpu-fraction": "0.6"}, 3, -1, [1, 1, 1]),
        ({"gpu-fraction": "0.5"}, 9, 1, [1]),
        ({"gpu-fraction": "0.5"}, 1, 0, []),
        ({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "4"}, 2, -1, [4]),
        ({"gpu-memory": "20000"}, 5, -1, [1, 1]),
        ({"gpu-memory": "100000"}, 1, -1, [1]),
        ({"gpu-fraction": "0.9"}, MAX_SCALING_PODS + 1, -1, [1] * MAX_SCALING_PODS),
    ],
)
def test_fractions_get_a_scaling_pod_for_the_cards_that_they_would_share(
    annotations, count, limit, cards
):
    world = World(node("cpu", gpus=0), queue("team", limit=limit), pod("whole", labels=IN_TEAM))
    world.add(*fractions("part", count, annotations))
    world.sim.schedule()

    assert [shape.card_count for _, shape in wanted_scaling_pods(world.state).values()] == cards


def test_a_fraction_leaves_the_idle_card_to_another_schedulers_nominee():
    world = World(node("n1", gpus=2), queue("team"), placement="spread")
    world.add(*fractions("old", 1, {"gpu-fraction": "0.5"}))
    world.sim.schedule()
    world.add(pod("theirs", scheduler="other") | {"status": {"nominatedNodeName": "n1"}})
    world.add(*fractions("new", 2, {"gpu-fraction": "0.5"}))

    assert asking(world) == ["new1"]
    assert world.pod("new0").cards == world.pod("old0").cards
