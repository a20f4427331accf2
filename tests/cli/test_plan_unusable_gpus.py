"""What a pod is told when a node has its GPUs, but cannot give them."""

import pytest

from testbed.agents.hami_mig import CARD
from tests.cli.test_gpu_books import AMD, SHARE, pods
from tests.cli.test_plan_devices import A100, mib, outcomes, running
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    GPU,
    MIG,
    VCUDA_CORES,
    VCUDA_MEMORY,
    gfd,
    gpu_node,
    gpu_pod,
    hami_node,
    nos_node,
)

UNHEALTHY = "0/1 nodes fit: 1 with too few healthy cards"
SMALL, MEDIA, SHARED = MIG + "1g.5gb", MIG + "1g.5gb.me", f"{GPU}.shared"
TKE = {VCUDA_CORES: 200, VCUDA_MEMORY: 128}
SICK = {"health": False}
BUSY = running(mib(15_000), annotations={ALLOCATED: "GPU-0,NVIDIA,15000,0:;"})


def losing(resource, listed, healthy, labels=None, node=None):
    node = node or gpu_node({resource: listed}, labels)
    node["status"]["capacity"] = node["status"]["capacity"] | {resource: listed}
    node["status"]["allocatable"] = node["status"]["allocatable"] | {resource: healthy}
    return node


def fraction(**annotations):
    return gpu_pod(annotations={key.replace("_", "-"): text for key, text in annotations.items()})


def message(plan, *objects):
    return plan(*objects)["pods"]["p"]["message"].partition(". ")[0]


KEPT_OUT = {
    "whole": (losing(GPU, 8, 7), gpu_pod({GPU: 8})),
    "the only card": (losing(GPU, 1, 0), gpu_pod({GPU: 1})),
    "the rest are busy": (losing(GPU, 2, 1), running({GPU: 1}), gpu_pod({GPU: 1})),
    "too few even once idle": (losing(GPU, 8, 7), running({GPU: 1}), gpu_pod({GPU: 8})),
    "fraction": (losing(GPU, 1, 0), fraction(gpu_fraction="0.5")),
    "by memory": (losing(GPU, 1, 0, gfd("T4", memory=16_000)), fraction(gpu_memory="4000")),
    "time-slicing": (losing(GPU, 4, 0, gfd("T4", replicas=4)), gpu_pod({GPU: 1})),
    "mps": (losing(GPU, 4, 0, gfd("T4", replicas=4, sharing_strategy="mps")), gpu_pod({GPU: 1})),
    "renamed": (losing(SHARED, 4, 0, gfd("T4", replicas=4)), gpu_pod({SHARED: 1})),
    "mig-single": (losing(GPU, 7, 6, gfd("A100-MIG-1g.5gb")), gpu_pod({GPU: 7})),
    "static mig": (losing(SMALL, 7, 0), gpu_pod({SMALL: 1})),
    "amd": (losing(AMD, 2, 1), gpu_pod({AMD: 2})),
    "tke": (losing(VCUDA_CORES, 200, 100, node=gpu_node(TKE)), gpu_pod({VCUDA_CORES: 200})),
    "hami": (hami_node({}, SICK), BUSY, gpu_pod(SHARE)),
    "hami, whole": (hami_node({}, SICK), BUSY, gpu_pod({GPU: 1})),
    "hami, by the kubelet": (losing(GPU, 10, 0, node=hami_node(SICK)), gpu_pod(SHARE)),
    "hami's mig": (hami_node(CARD, CARD | SICK), gpu_pod({GPU: 2})),
    "nos-mig": (
        losing(SMALL, 7, 0, node=nos_node(*A100, {"0-1g.5gb-free": 7})),
        gpu_pod({SMALL: 1}),
    ),
    "nos-mps": (
        losing(f"{GPU}-4gb", 2, 0, node=nos_node("mps", "T4", 16_000, {"0-4gb-free": 2})),
        gpu_pod({f"{GPU}-4gb": 1}),
    ),
}


@pytest.mark.parametrize("kind", KEPT_OUT)
def test_a_pod_kept_out_by_an_unhealthy_device_is_told_so(plan, kind):
    assert message(plan, *KEPT_OUT[kind]) == UNHEALTHY


@pytest.mark.parametrize(
    ("objects", "phrase"),
    [
        ((losing(GPU, 2, 1), gpu_pod({GPU: 3})), "insufficient GPUs"),
        ((losing(GPU, 2, 1), gpu_pod({GPU: 1, "cpu": 9000})), "insufficient cpu"),
        ((losing(GPU, 2, 1), gpu_pod({AMD: 1})), f"insufficient {AMD}"),
        ((losing(GPU, 4, 0, gfd("T4", replicas=4)), fraction(gpu_fraction="0.5")), "insufficient"),
        ((losing(SMALL, 7, 0, node=gpu_node(TKE)), gpu_pod({SMALL: 1})), f"insufficient {SMALL}"),
        ((hami_node({}, SICK), gpu_pod(mib(17_000))), "insufficient GPU memory"),
    ],
)
def test_an_unhealthy_device_that_would_not_help_is_not_blamed(plan, objects, phrase):
    assert phrase in message(plan, *objects)


def test_the_slices_of_an_earlier_geometry_are_not_unhealthy(plan):
    node = losing(SMALL, 7, 0, node=nos_node(*A100, {"0-7g.40gb-used": 1}))

    assert "no MIG geometry" in message(
        plan, node, running({MIG + "7g.40gb": 1}), gpu_pod({SMALL: 1})
    )


def test_a_cordoned_card_is_named_as_such(plan):
    node = hami_node({}, {}, annotations={"hami.io/device-cordon": "GPU-1"})

    assert message(plan, node, BUSY, gpu_pod(SHARE)) == f"{UNHEALTHY}, as some are cordoned"


def test_the_healthy_devices_go_on_taking_pods(plan):
    assert outcomes(plan(losing(GPU, 3, 2), *pods(3, {GPU: 1}))) == ["bind", "bind", "pending"]


def test_static_mig_on_a_hami_node_is_refused_by_name(plan):
    assert f"{MIG}3g.20gb is not supported beside HAMi" in message(plan, "hami-static-mig-hidden")


@pytest.mark.parametrize(
    ("node", "resource", "agent"),
    [
        (hami_node({}), SHARED, "HAMi"),
        (hami_node(CARD), SMALL, "HAMi"),
        (gpu_node(TKE), SMALL, "TKE's gpu-manager"),
        (gpu_node(TKE), GPU, "TKE's gpu-manager"),
        (nos_node(*A100, {"0-7g.40gb-free": 1}, count=2), GPU, "nos"),
        (nos_node(*A100), AMD, "nos"),
        (nos_node("mps", "T4", 16_000), SMALL, "nos"),
    ],
)
def test_no_advertised_resource_is_said_to_be_missing(plan, node, resource, agent):
    said = message(plan, losing(resource, 1, 1, node=node), gpu_pod({resource: 1}))

    assert said == f"0/1 nodes fit: 1 whose {resource} is not supported beside {agent}"


def test_nos_is_not_asked_for_a_media_profile(plan):
    made = plan("nos-media-profile")

    assert (outcomes(made), made["partitions"]) == (["pending"], {})
    assert f"nos's agent cannot make {MIG}1g.10gb.me" in made["pods"]["p"]["message"]


def test_a_media_instance_that_is_there_is_used_and_no_other_is_made(plan):
    made = plan(nos_node(*A100, {"0-1g.5gb.me-free": 1}, count=2), *pods(2, {MEDIA: 1}))

    assert (outcomes(made), made["partitions"]) == (["bind", "pending"], {})


@pytest.mark.parametrize("product", ["T4", "T4-SHARED"])
@pytest.mark.parametrize("pod", [gpu_pod({SHARED: 2}), gpu_pod({SHARED: 1}, init=[{SHARED: 2}])])
def test_no_container_gets_two_renamed_mps_replicas(plan, product, pod):
    node = gpu_node({SHARED: 4}, gfd(product, replicas=4, sharing_strategy="mps"))

    assert "at most one MPS replica" in message(plan, node, pod)
