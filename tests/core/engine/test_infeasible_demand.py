"""A job that could not run even in an empty cluster earns its queue no share."""

import pytest

from headrace.core.engine.demand import queue_tree
from testbed.manifests import node
from testbed.sharing import queue, topology
from tests.core.engine.world import World, pending, running

HOST = "kubernetes.io/hostname"
IN_A_RACK = {"topologyConstraint": {"topology": "racks", "requiredTopologyLevel": "rack"}}


def cluster(**limits):
    """Two nodes of 8 GPUs in two racks, which queue b has filled. A third is tainted."""
    world = World(
        *(node(name, labels={"rack": name}) for name in ("n1", "n2")),
        node("n3", 0, taints=[{"key": "serving", "effect": "NoSchedule"}]),
        topology("racks", "rack"),
        queue("a", **limits),
        queue("b"),
        queue("c"),
    )
    for n in range(4):
        world.job(f"b{n}", "b", running(f"n{n // 2 + 1}", gpus=4))
    return world


def sized(*gpus, **details):
    return [pod for each in gpus for pod in pending(gpus=each, **details)]


def related(kind, key, app="own"):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    rules = {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return {"affinity": rules, "labels": {"app": "own"}}


def with_host_port(pods):
    for pod in pods:
        pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return pods


def asked_by_a(world):
    return queue_tree(world.state, reuse=True).queues["a"].request.gpu // 1000


MISSING_CLAIM = [{"name": "v", "persistentVolumeClaim": {"claimName": "gone"}}]
# Each has a gang that can never run, one just like it that can, and what else both say.
GANGS = {
    "a pod larger than any node": (sized(9), sized(8), {}),
    "more pods than the cluster holds": (sized(5, 5, 5), sized(5, 5), {}),
    "unlike pods that each need a node": (sized(5, 5, 6), sized(3, 5, 6), {}),
    "unlike pods that add up to too much": (sized(1, 2, 6, 8), sized(2, 6, 8), {}),
    "unlike pods that cannot fill a node": (sized(3, 3, 4, 6), sized(2, 3, 5, 6), {}),
    "too much CPU in all": (
        sized(1, cpu="90") * 2 + sized(2, cpu="20"),
        sized(1, cpu="70") * 2 + sized(2, cpu="20"),
        {},
    ),
    "a selector": (sized(1, nodeSelector={"rack": "x"}), sized(1, nodeSelector={"rack": "n1"}), {}),
    "a gang too large for the selected nodes": (
        sized(8, 1, nodeSelector={"rack": "n1"}),
        sized(7, 1, nodeSelector={"rack": "n1"}),
        {},
    ),
    "a domain": (sized(8, 8), sized(4, 4), IN_A_RACK),
    "anti-affinity to itself": (
        sized(1, 1, 2, **related("podAntiAffinity", HOST)),
        sized(1, 2, **related("podAntiAffinity", HOST)),
        {},
    ),
    "affinity to itself": (
        sized(5, 5, **related("podAffinity", "rack")),
        sized(4, 4, **related("podAffinity", "rack")),
        {},
    ),
    "affinity to a pod that is not there": (
        sized(1, **related("podAffinity", "rack", "other")),
        sized(1, **related("podAffinity", "rack")),
        {},
    ),
    "a host port": (with_host_port(sized(1, 1, 1)), with_host_port(sized(1, 1)), {}),
    "a missing volume claim": (sized(1, volumes=MISSING_CLAIM), sized(1), {}),
}


@pytest.mark.parametrize("cause", GANGS)
def test_only_a_gang_that_could_run_adds_to_demand(cause):
    infeasible, feasible, spec = GANGS[cause]
    world = cluster()

    world.job("never", "a", infeasible, minimum=len(infeasible), **spec)
    assert asked_by_a(world) == 0

    world.remove(*(name for name in list(world.pods) if name.startswith("never")))
    world.job("some-day", "a", feasible, minimum=len(feasible), **spec)
    limits = (pod["spec"]["containers"][0]["resources"]["limits"] for pod in feasible)
    assert asked_by_a(world) == sum(int(each["nvidia.com/gpu"]) for each in limits)


@pytest.mark.parametrize(
    ("limits", "priority"), [({"limit": 6}, 50), ({"quota": 6}, 100)], ids=["limit", "quota"]
)
def test_a_job_too_large_for_its_queue_adds_nothing(limits, priority):
    world = cluster(**limits)

    world.job("large", "a", sized(4, 4), minimum=2, priority=priority)
    world.job("small", "a", sized(2), priority=priority)

    assert asked_by_a(world) == 2


def test_an_elastic_job_asks_for_the_pods_that_could_run():
    world = cluster()

    world.job("elastic", "a", sized(64, 2, 1))

    assert asked_by_a(world) == 3


def test_its_demand_counts_for_as_long_as_a_node_could_hold_it():
    world = cluster()
    world.job("large", "a", sized(16))
    assert asked_by_a(world) == 0

    world.add(node("n4", 16))
    assert asked_by_a(world) == 16

    world.remove(node("n4"))
    assert asked_by_a(world) == 0


def test_the_others_reclaim_its_share_and_it_still_asks_for_nodes():
    world = cluster()
    world.job("huge", "a", sized(8, 8, 8), minimum=3)
    world.job("fair", "c", sized(8))

    world.settle(recreate=False)

    assert world.placed() == ["b0-0", "b1-0", "fair-0"]
    told = world.told("huge-0")
    assert (told.reason, told.marks_unschedulable) == ("PodSchedulingErrors", True)
    assert told.blocking_queue is None
    assert told.message.endswith("It would not fit even if the cluster were empty")
