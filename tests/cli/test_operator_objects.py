"""Plans for objects that the real controllers made, as `testbed/operators/` has saved them."""

from collections import Counter
from pathlib import Path

import pytest
import yaml

from testbed.manifests import pod
from testbed.operators.cluster import FIXTURES, NODES, QUEUE, nodes_and_queues

ALL = " ".join(NODES)

# By fixture and the nodes that are not cordoned, how many pods have each outcome.
PLANS = {
    ("jobset-new", "a0 b0"): {"pending": 3},
    ("jobset-new", ALL): {"bind": 3},
    ("jobset-reclaimed", ALL): {"running": 2, "pending": 4},
    ("jobset-exclusive-new", "b0 b1"): {"pending": 2},
    ("jobset-exclusive-new", ALL): {"bind": 2},
    ("jobset-exclusive-rack-lost", ALL): {"running": 2, "bind": 1},
    ("jobset-second-stage", "a0"): {"pending": 2},
    ("jobset-second-stage", ALL): {"bind": 2},
    ("jobset-in-order", "a0 b0"): {"running": 1, "pending": 2},
    ("jobset-in-order", ALL): {"running": 1, "bind": 2},
    ("lws-new", "a0"): {"pending": 2},
    ("lws-new", ALL): {"bind": 2},
    ("lws-leader-ready-new", "a0"): {"bind": 1},
    ("lws-exclusive-new", ALL): {"bind": 1},
    ("lws-resized", "b0 b1 c0 c1"): {"running": 2, "pending": 3},
    ("lws-resized", ALL): {"running": 2, "bind": 3},
    ("ray-new", "a0"): {"pending": 3},
    ("ray-new", ALL): {"bind": 3},
    ("ray-autoscaled", ALL): {"running": 3, "bind": 1},
    ("ray-cleanup", ALL): {"bind": 1},
    ("ray-job", ALL): {"running": 4},
}


def plan(headrace, fixture, open_nodes=ALL, *more):
    objects = nodes_and_queues()
    for each in objects[: len(NODES)]:
        each["spec"]["unschedulable"] = each["metadata"]["name"] not in open_nodes
    Path("cluster.yaml").write_text(yaml.safe_dump_all([*objects, *more]))
    files = "cluster.yaml", FIXTURES / f"{fixture}.yaml"
    options = "--now", "2040-01-01T00:00:00Z", "--stale-gang-grace", "0s", "--json"
    pods = headrace("plan", *files, *options).json["pods"]
    # Less those that have ended.
    return [each for each in pods.values() if each["outcome"] != "ignored"]


def outcomes(pods):
    return Counter(each["outcome"] for each in pods)


def test_every_fixture_has_a_plan():
    assert {path.stem for path in FIXTURES.iterdir()} == {fixture for fixture, _ in PLANS}


@pytest.mark.parametrize(("fixture", "open_nodes"), PLANS)
def test_a_gang_starts_whole_or_not_at_all(headrace, fixture, open_nodes):
    assert outcomes(plan(headrace, fixture, open_nodes)) == PLANS[fixture, open_nodes]


@pytest.mark.parametrize(
    ("fixture", "racks"),
    [
        ("jobset-exclusive-new", "bc"),
        ("jobset-exclusive-rack-lost", "c"),
        ("lws-exclusive-new", "b"),
    ],
)
def test_each_leader_gets_a_rack_of_its_own_that_holds_its_followers(headrace, fixture, racks):
    bound = [each for each in plan(headrace, fixture) if each["outcome"] == "bind"]

    assert "".join(sorted(each["node"][0] for each in bound)) == racks


@pytest.mark.parametrize(
    ("fixture", "gpus", "evicted"), [("ray-job", 4, 3), ("ray-autoscaled", 4, 1)]
)
def test_a_reclaim_takes_a_ray_cluster_whole_unless_it_can_shrink(headrace, fixture, gpus, evicted):
    hosts = [pod(f"host-{i}", labels={QUEUE: "host"}) for i in range(gpus)]

    assert outcomes(plan(headrace, fixture, ALL, *hosts))["evict"] == evicted
