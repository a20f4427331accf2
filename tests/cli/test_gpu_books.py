"""What counts as a GPU, and as in use: from manifests through `plan`."""

import pytest

from testbed.sharing import queue
from tests.cli.test_plan_devices import outcomes, running
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    CORES,
    GPU,
    MEMORY,
    MIG,
    NOS,
    PERCENT,
    VCUDA_CORES,
    VCUDA_MEMORY,
    gfd,
    gpu_node,
    gpu_pod,
    hami_node,
    nos_node,
)

AMD = "amd.com/gpu"
IN_Q = {"labels": {"kai.scheduler/queue": "q"}}
EIGHT_CARDS = {"gpu-fraction": "0.001", "gpu-fraction-num-devices": "8"}
SHARE = {GPU: 1, MEMORY: 2048}


def stored(pod):
    pod["metadata"]["resourceVersion"] = "7"
    return pod


def pods(count, limits, **fields):
    return [gpu_pod(limits, name=f"p{index}", **fields) for index in range(count)]


def advertising(node, capacity, allocatable=None):
    node["status"]["capacity"] |= capacity
    node["status"]["allocatable"] |= capacity | (allocatable or {})
    return node


def test_amd_gpus_count_against_a_limit(plan):
    train = plan("amd-gpus")["pods"]["train"]

    assert (train["outcome"], train["reason"]) == ("pending", "OverLimit")
    assert "4 needed, 0 allocated, limit 2" in train["message"]


@pytest.mark.parametrize(
    ("resource", "each"),
    [
        (AMD, 1),
        ("gpu.intel.com/i915", 1),
        ("gpu.intel.com/xe", 1),
        ("metax-tech.com/gpu", 1),
        ("amd.com/spx_nps1", 1),
        ("amd.com/cpx_nps4", 8),
    ],
)
def test_other_vendors_gpus_are_shared_out_and_paid_for(plan, resource, each):
    made = plan(gpu_node({resource: 4 * each}), queue("q"), *pods(3, {resource: 2 * each}, **IN_Q))

    assert outcomes(made) == ["bind", "bind", "pending"]
    assert (made["pods"]["p0"]["gpus"], made["pods"]["p0"]["slices"]) == (2, {resource: 2 * each})
    figures = [made["queues"]["q"][name]["gpu"] for name in ("request", "fair_share", "allocated")]
    assert figures == [6, 4, 4]


@pytest.mark.parametrize("resource", ["example.com/fpga", "koordinator.sh/gpu", "amd.com/xilinx"])
def test_other_resources_are_no_gpus(plan, resource):
    made = plan(gpu_node({resource: 4}), queue("q", limit=0), gpu_pod({resource: 2}, **IN_Q))

    assert (outcomes(made), made["pods"]["p"]["gpus"]) == (["bind"], 0)


@pytest.mark.parametrize(
    ("offered", "limits", "annotations"),
    [(AMD, {GPU: 1}, {}), (AMD, {}, {"gpu-fraction": "0.5"}), (GPU, {AMD: 1}, {})],
)
def test_no_pod_gets_another_vendors_card(plan, offered, limits, annotations):
    made = plan(gpu_node({offered: 8}), gpu_pod(limits, annotations=annotations))

    assert outcomes(made) == ["pending"]


def test_one_node_may_have_two_vendors_cards(plan):
    asks = [gpu_pod(each, name=f"p{i}", **IN_Q) for i, each in enumerate([{AMD: 2}, {GPU: 1}] * 2)]

    made = plan(gpu_node({AMD: 2, GPU: 1}), queue("q"), *asks)

    assert outcomes(made) == ["bind", "bind", "pending", "pending"]
    assert made["queues"]["q"]["allocated"]["gpu"] == 3


def test_hami_cards_do_not_bring_other_gpus_for_free(plan):
    made = plan(advertising(hami_node({}), {AMD: 1}), gpu_pod({GPU: 1, AMD: 1}))

    assert "cannot be had together with other GPUs" in made["pods"]["p"]["message"]


def test_a_pod_pays_while_its_plugin_restarts(plan):
    node = advertising(gpu_node({}), {AMD: 8}, {AMD: 0})

    assert plan(node, queue("q"), running({AMD: 4}, **IN_Q))["queues"]["q"]["allocated"]["gpu"] == 4


def test_an_annotation_takes_no_cards(plan):
    assert plan("annotation-takes-cards")["pods"]["ours"]["outcome"] == "bind"


@pytest.mark.parametrize("scheduler", ["default-scheduler", "headrace"])
@pytest.mark.parametrize(
    ("limits", "annotations", "labels"),
    [
        ({}, EIGHT_CARDS, {}),
        ({}, {"gpu-fraction-num-devices": "8"}, {}),
        ({}, {"gpu-memory": "1", "gpu-fraction-num-devices": "8"}, {}),
        ({}, EIGHT_CARDS | {"headrace.io/gpu-cards": "0,1,2,3,4,5,6,7"}, {}),
        ({}, EIGHT_CARDS, {f"runai-gpu-group/{group}": group for group in "abcdefgh"}),
        (
            {},
            {"gpu-fraction": "0.1", "headrace.io/gpu-cards": "0", "headrace.io/gpu-uuids": "GPU-0"},
            {},
        ),
        ({MEMORY: 100}, {}, {}),
    ],
)
def test_nothing_that_an_author_writes_takes_a_card(plan, scheduler, limits, annotations, labels):
    claimant = running(limits, annotations=annotations, labels=labels, scheduler=scheduler)

    made = plan(gpu_node({GPU: 8}, gfd(memory=16000)), stored(claimant), gpu_pod({GPU: 8}))

    assert (outcomes(made), made["pods"]["old"]["gpus"]) == (["running", "bind"], 0)


@pytest.mark.parametrize("said", ["16000,100", "1,0", "0,0"])
@pytest.mark.parametrize("memory", [{MEMORY: 8000}, {PERCENT: 50}])
def test_a_hami_pod_has_what_it_requests_whatever_its_annotation_says(plan, said, memory):
    old = running({GPU: 1, CORES: 50} | memory, annotations={ALLOCATED: f"GPU-0,NVIDIA,{said}:;"})

    made = plan(hami_node({}), old, *pods(2, {GPU: 1, MEMORY: 8000}))

    assert (outcomes(made), made["pods"]["old"]["gpus"]) == (["running", "bind", "pending"], 0.5)


def test_a_leftover_hami_annotation_offers_no_shares(plan):
    made = plan("hami-leftover-annotation")

    assert outcomes(made) == ["pending"] * 3
    assert "1 without HAMi" in made["pods"]["p-0"]["message"]


@pytest.mark.parametrize(
    ("node", "limits", "fitting", "price"),
    [
        # HAMi's annotation, with NVIDIA's plugin for whole cards, replicas or MIG, or with TKE's.
        (advertising(hami_node({}, {}), {GPU: 2}), {GPU: 1}, 2, 1),
        (advertising(hami_node({}), {GPU: 0, MIG + "1g.5gb": 3}), {MIG + "1g.5gb": 1}, 3, 0.142),
        (
            advertising(hami_node({}), {GPU: 0, VCUDA_CORES: 100, VCUDA_MEMORY: 64}),
            {VCUDA_CORES: 50, VCUDA_MEMORY: 1},
            2,
            0.5,
        ),
        # HAMi's plugin, with fewer devices than it has registered slots.
        (advertising(hami_node({}), {GPU: 3}), SHARE, 3, 0.128),
        (advertising(hami_node({}), {GPU: 10}, {GPU: 1}), SHARE, 1, 0.128),
        # TKE's capacity, nos's label and the labels of replicas, with NVIDIA's plugin.
        (advertising(gpu_node({GPU: 1}), {VCUDA_CORES: 100}, {VCUDA_CORES: 0}), {GPU: 1}, 1, 1),
        (advertising(nos_node("mig", "NVIDIA-A100-SXM4-40GB", 40960), {GPU: 1}), {GPU: 1}, 1, 1),
        (gpu_node({GPU: 2}, gfd("T4-SHARED", count=2, replicas=4)), {GPU: 1}, 2, 1),
    ],
)
def test_a_node_offers_what_its_kubelet_has(plan, node, limits, fitting, price):
    made = plan(node, *pods(4, limits))

    assert outcomes(made) == ["bind"] * fitting + ["pending"] * (4 - fitting)
    assert made["pods"]["p0"]["gpus"] == price


def test_replicas_in_the_place_of_hami_are_no_slots(plan):
    node = advertising(hami_node({}), {GPU: 4})
    node["metadata"]["labels"] |= gfd("T4-SHARED", count=1, replicas=4)

    made = plan(node, gpu_pod(SHARE, name="share"), gpu_pod({GPU: 1}))

    assert (outcomes(made), made["pods"]["p"]["gpus"]) == (["pending", "bind"], 0.25)


def test_a_leftover_nos_label_has_no_card_cut(plan):
    node = advertising(nos_node("mig", "NVIDIA-A100-SXM4-40GB", 40960), {GPU: 1})
    assert NOS + "gpu-partitioning" in node["metadata"]["labels"]

    made = plan(node, gpu_pod({MIG + "1g.5gb": 1}))

    assert (outcomes(made), made["partitions"]) == (["pending"], {})


def test_pods_on_an_unhealthy_hami_card_still_use_up_the_kubelets_devices(plan):
    node = advertising(hami_node({"count": 2, "health": False}, {"count": 2}), {GPU: 4}, {GPU: 2})
    old = running(SHARE, annotations={ALLOCATED: "GPU-0,NVIDIA,2048,0:;"})

    assert outcomes(plan(node, old, *pods(2, SHARE))) == ["running", "bind", "pending"]


def test_a_container_gets_one_renamed_mps_replica_at_most(plan):
    assert "at most one MPS replica" in plan("mps-renamed-two-replicas")["pods"]["p"]["message"]


@pytest.mark.parametrize(("strategy", "counts"), [("mps", [1, 1]), ("time-slicing", [2])])
def test_a_pod_may_have_several_renamed_replicas_otherwise(plan, strategy, counts):
    node = gpu_node({f"{GPU}.shared": 4}, gfd("T4", replicas=4, sharing_strategy=strategy))

    made = plan(node, gpu_pod(*({f"{GPU}.shared": count} for count in counts)))

    assert (outcomes(made), made["pods"]["p"]["gpus"]) == (["bind"], 0.5)


def test_only_a_stored_fraction_needs_the_webhooks_variables(plan):
    plain, made = (gpu_pod(name=name, annotations={"gpu-fraction": "0.5"}) for name in "ab")

    found = plan(gpu_node({GPU: 1}), plain, stored(made))["pods"]

    assert (found["a"]["outcome"], found["b"]["reason"]) == ("bind", "Unsupported")
    assert "Install `headrace webhook` or bring it back up" in found["b"]["message"]
