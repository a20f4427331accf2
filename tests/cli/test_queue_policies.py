"""Policies and cordoned cards, from manifests to what `plan` shows."""

import pytest
import yaml

from testbed.manifests import node, pod
from testbed.sharing import queue, queue_policy
from tests.cli.inputs import EXAMPLES, log_of, manifests
from tests.core.engine.world import World
from tests.kube.device_plugins.readings import GPU, MEMORY, gpu_node, gpu_pod, hami_node

CORDON = "headrace.io/cordoned-gpus"
EVERY_PLUGIN = list(yaml.safe_load_all((EXAMPLES / "gpu-sharing.yaml").read_text()))


def in_default_queue(**spec):
    return queue("default-queue", quota=8), queue_policy("default-queue", **spec)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("L4", "hami"),
        ("A10", "plain"),
        ("T4*", "replicas"),
        ("A30", "static-mig"),
        ("A100*", "nos-mig"),
        ("V100*", "nos-mps"),
    ],
)
def test_a_limit_holds_whatever_the_device_plugin(plan, model, name):
    def nodes_used(limit):
        made = plan(*EVERY_PLUGIN, *in_default_queue(models={f"*{model}": {"limit": limit}}))
        used = made["queues"]["default-queue"]["models"][f"*{model}"]["allocated"]
        return {each.get("node") for each in made["pods"].values()}, used

    (free, used), (bounded, none) = nodes_used(8), nodes_used(0)

    assert (name in free, used > 0) == (True, True)
    assert (name in bounded, none) == (False, 0)


def test_a_budget_is_counted_from_the_starts_of_running_pods(plan):
    running = pod("old", 4, nodeName="n1") | {"status": {"startTime": "2026-06-01T10:00:00Z"}}

    made = plan(node("n1"), running, *in_default_queue(budget={"gpuHours": 10, "per": "day"}))

    budget = made["queues"]["default-queue"]["budget"]
    assert (budget["spent"], budget["left"], budget["standing"]) == (8, 2, "low")


@pytest.mark.parametrize("named", ["0", "GPU-0", " 0 , GPU-0"])
def test_a_cordoned_card_gets_no_pod(plan, named):
    pods = (gpu_pod({GPU: 1, MEMORY: 16000}, name=name) for name in "ab")

    made = plan(hami_node({}, {}, annotations={CORDON: named}), *pods)

    assert [each["id"] for each in made["pods"]["a"]["devices"]] == ["GPU-1"]
    assert "cordoned" in made["pods"]["b"]["message"]


@pytest.mark.parametrize(
    ("annotated", "said"),
    [
        (hami_node({}, annotations={CORDON: "7"}), "which is no card's index or UUID"),
        (gpu_node({GPU: 2}, annotations={CORDON: "0"}), "the kubelet chooses"),
    ],
)
def test_a_cordon_that_has_no_effect_says_so(headrace, annotated, said):
    shown = headrace("plan", manifests(annotated))

    assert said in " ".join(shown.out.split())


def test_a_node_that_lost_a_card_shows_the_pod_too_many(headrace):
    world = World(node("n1", 8), *(pod(f"p{index}") for index in range(8)))
    world.settle()

    world.add(node("n1", 7))

    shown = headrace("state", "--log", log_of(world.sim.log)).out
    assert ("8/7" in shown, "more pods than cards" in shown) == (True, True)
