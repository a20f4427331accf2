"""HAMi's MIG mode, from manifests through `plan`."""

import json

import pytest

from testbed.agents.hami_mig import CARD, INSTANCES, PROFILES
from testbed.sharing import queue
from tests.cli.inputs import manifests
from tests.cli.test_gpu_books import IN_Q
from tests.cli.test_plan_devices import mib, outcomes, running
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    CORES,
    GPU,
    PERCENT,
    gpu_pod,
    gpu_problem,
    hami_node,
    slim_node,
)


def given(made, name="p"):
    devices = made["pods"][name]["devices"]
    return [(d["index"], d["instance"]["profile"], d["instance"]["start"]) for d in devices]


def holding(profile, start, size, name="old", limits=None, index=0, **fields):
    listed = {"containerIndex": index, "deviceIndex": 0, "gpuUUID": "GPU-0", "profile": profile}
    runtime = {"migUUID": "MIG-a", "gpuInstanceID": 1, "computeInstanceID": 0}
    instances = [listed | runtime | {"placement": {"start": start, "size": size}}]
    said = {ALLOCATED: "GPU-0,NVIDIA,1,1:;", INSTANCES: json.dumps(instances)}
    return running(limits or mib(1000), name=name, annotations=said, **fields)


@pytest.mark.parametrize(
    ("limits", "instances", "gpus"),
    [
        (mib(4864), [("1g.5gb", 6)], 0.142),
        (mib(4865), [("2g.10gb", 0)], 0.285),
        (mib(10_000), [("3g.20gb", 4)], 0.428),
        (mib(20_000), [("7g.40gb", 0)], 1),
        ({GPU: 1}, [("7g.40gb", 0)], 1),
        ({GPU: 1, PERCENT: 20}, [("2g.10gb", 0)], 0.285),
        ({GPU: 1, PERCENT: 99}, [("7g.40gb", 0)], 1),
        (mib(1000) | {CORES: 50}, [("1g.5gb", 6)], 0.142),
        (mib(8000) | {GPU: 2}, [("2g.10gb", 0), ("2g.10gb", 2)], 0.57),
    ],
)
def test_a_container_gets_the_smallest_profile_with_enough_memory(plan, limits, instances, gpus):
    made = plan(hami_node(CARD), gpu_pod(limits))

    assert given(made) == [(0, *each) for each in instances]
    assert made["pods"]["p"]["gpus"] == gpus


def test_a_card_holds_seven_although_their_cores_add_up_to_105(plan):
    made = plan(hami_node(CARD), *(gpu_pod(mib(1000), name=f"p{n}") for n in range(8)))

    assert outcomes(made) == ["bind"] * 7 + ["pending"]
    assert [given(made, f"p{n}")[0][2] for n in range(7)] == [6, 5, 4, 3, 2, 1, 0]


def test_free_memory_is_no_room_where_running_instances_are_in_the_way(plan):
    olds = holding("1g.5gb", 3, 1, "a"), holding("1g.5gb", 4, 1, "b")

    made = plan(hami_node(CARD), *olds, gpu_pod(mib(10_000)), gpu_pod(mib(9000), name="q"))

    assert given(made, "q") == [(0, "2g.10gb", 0)]
    assert made["pods"]["p"]["message"].startswith(
        "0/1 nodes fit: 1 with no room for a MIG instance of enough GPU memory "
        "(10000 MiB needed, at most 4864 MiB free)"
    )


def test_a_running_pod_pays_for_its_instance_and_not_for_its_request(plan):
    assert plan(hami_node(CARD), holding("3g.20gb", 0, 4))["pods"]["old"]["gpus"] == 0.428


@pytest.mark.parametrize(
    "said",
    [
        {ALLOCATED: "GPU-0[0-1],NVIDIA,4864,15:;"},
        {ALLOCATED: "GPU-0,NVIDIA,4864,15:;", INSTANCES: "[{]"},
    ],
)
def test_an_instance_that_could_be_anywhere_closes_only_its_card(plan, said):
    binpack = {"hami.io/gpu-scheduler-policy": "binpack"}
    old = running(mib(1000), annotations=said)

    made = plan(hami_node(CARD, CARD), old, gpu_pod(mib(1000), annotations=binpack))

    assert given(made) == [(1, "1g.5gb", 6)]


@pytest.mark.parametrize(
    ("pod", "instances", "gpus"),
    [
        (gpu_pod(mib(1000), init=[mib(15_000)]), [("3g.20gb", 4)] * 2, 0.428),
        (gpu_pod(mib(15_000), init=[mib(1000)]), [("3g.20gb", 4)] * 2, 0.428),
        (gpu_pod(mib(1000), init=[{GPU: 1}]), [("7g.40gb", 0)] * 2, 1),
        (gpu_pod(mib(1000), mib(1000)), [("1g.5gb", 6), ("1g.5gb", 5)], 0.284),
        (
            gpu_pod(mib(1000), sidecars=[mib(1000)], init=[mib(1000)]),
            [("1g.5gb", 6), ("1g.5gb", 5), ("1g.5gb", 5)],
            0.284,
        ),
    ],
)
def test_containers_share_an_instance_only_in_turn(plan, pod, instances, gpus):
    made = plan(hami_node(CARD), pod)

    assert given(made) == [(0, *each) for each in instances]
    assert made["pods"]["p"]["gpus"] == gpus


def test_an_init_containers_instance_stays_after_it_has_ended(plan):
    old = holding("7g.40gb", 0, 8, init=[mib(30_000)], limits={"cpu": 1})

    assert outcomes(plan(hami_node(CARD), old, gpu_pod(mib(1000)))) == ["running", "pending"]


@pytest.mark.parametrize(("mode", "index"), [("mig", 1), ("hami-core", 0)])
def test_a_pod_can_choose_its_mode(plan, mode, index):
    made = plan(hami_node({}, CARD), gpu_pod(mib(1000), annotations={"nvidia.com/vgpu-mode": mode}))

    [device] = made["pods"]["p"]["devices"]
    assert (device["index"], "instance" in device) == (index, mode == "mig")


def test_instances_keep_to_one_numa_node_if_asked(plan):
    pod = gpu_pod({GPU: 2}, annotations={"nvidia.com/numa-bind": "true"})
    cards = [CARD | {"numa": numa} for numa in (0, 1, 1)]

    assert [index for index, *_ in given(plan(hami_node(*cards), pod))] == [1, 2]
    assert "one NUMA node" in plan(hami_node(*cards[:2]), pod)["pods"]["p"]["message"]


def test_a_queues_limit_counts_the_profiles(plan):
    pods = [gpu_pod(mib(5000), name=f"p{n}", **IN_Q) for n in range(2)]

    made = plan(hami_node(CARD), queue("q", limit=0.5), *pods)

    assert (outcomes(made), made["pods"]["p1"]["reason"]) == (["bind", "pending"], "OverLimit")


def test_the_table_names_the_instances(headrace):
    result = headrace("plan", manifests(hami_node(CARD), gpu_pod(mib(10_000))))

    assert "0 (3g.20gb at 4)" in result.out
    assert "MIG on demand: 1g.5gb, 2g.10gb" in result.out


@pytest.mark.parametrize(
    ("changes", "milli"),
    [
        ({"sliceCount": 1, "core": 25}, 250),
        ({"sliceCount": 3, "core": 48}, 428),
        ({"core": 13}, 142),
    ],
)
def test_a_profiles_part_is_known_without_the_profile_of_the_whole_gpu(changes, milli):
    [card] = slim_node(hami_node(CARD | {"migProfiles": [PROFILES[0] | changes]})).cards

    assert card.profiles[0].milli == milli


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"placements": [{"start": 7, "size": 2}]}, "within 8 positions"),
        ({"placements": [{"start": 0, "size": 1}, {"start": 2, "size": 2}]}, "one size"),
        ({"memoryMB": "5"}, "memoryMB"),
        ({"name": "a\nb"}, "name"),
    ],
)
def test_a_garbled_profile_is_named(changes, named):
    assert named in gpu_problem(hami_node(CARD | {"migProfiles": [PROFILES[0] | changes]}))
