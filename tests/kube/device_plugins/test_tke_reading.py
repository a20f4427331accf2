import pytest

from headrace_schemas import Card, ContainerGpus, GpuRequest, Portion
from tests.kube.device_plugins.readings import (
    GPU,
    VCUDA_CORES,
    VCUDA_MEMORY,
    gpu_node,
    gpu_problem,
    refused,
    slim_node,
    slim_pod,
)

INDEXES = "tencent.com/predicate-gpu-idx-"


def vcuda(cores, units=0):
    return {VCUDA_CORES: cores, VCUDA_MEMORY: units}


def test_cards_come_from_capacity_and_the_resources_stay():
    raw = gpu_node(vcuda(400, 243) | {GPU: 4})
    raw["status"]["allocatable"][VCUDA_CORES] = 300

    node = slim_node(raw)

    assert (node.dialect, node.cards) == ("tke", (Card(memory_mib=15360, cores=100),) * 4)
    assert [node.allocatable.get(n) for n in (VCUDA_CORES, VCUDA_MEMORY, GPU)] == [300, 243, None]


def test_zeros_of_a_removed_agent_leave_a_plain_node():
    assert slim_node(gpu_node(vcuda(0) | {GPU: 1})).cards == (Card(),)


@pytest.mark.parametrize(
    ("capacity", "named"),
    [(vcuda(50, 4), VCUDA_CORES), (vcuda(200), VCUDA_MEMORY), (vcuda("1M", "1M"), "limit of 1024")],
)
def test_impossible_capacity_costs_only_the_cards(capacity, named):
    assert named in gpu_problem(gpu_node(capacity))


def test_shares_and_whole_cards():
    needs = slim_pod(vcuda(30, 16), {}, vcuda(200, 5)).needs

    containers = (ContainerGpus(count=1, memory_mib=4096, cores=30), ContainerGpus(count=2))
    assert needs.gpus == GpuRequest(count=3, dialect="tke", containers=containers)
    assert needs.requests == vcuda(230, 21)


@pytest.mark.parametrize(
    ("limits", "named", "held"),
    [
        (vcuda(150, 4), f"{VCUDA_CORES} is 150", {}),
        (vcuda(30), f"{VCUDA_CORES} is 30, but a share needs {VCUDA_MEMORY}", {"cores": 30}),
        (vcuda(0, 4), f"{VCUDA_MEMORY} is set", {"cores": 0, "memory_mib": 1024}),
        (vcuda(30, "16Gi"), f"{VCUDA_MEMORY} is 17,179,869,184", {"cores": 30}),
    ],
)
def test_refused_request_names_its_field_and_still_holds_room(limits, named, held):
    needs = refused(limits, nodeName="n1")

    assert f"spec.containers[0].resources.limits.{named}" in needs.obstacle.detail
    assert needs.gpus.containers == (ContainerGpus(count=1, **held),)


def test_init_containers_are_not_served():
    detail = refused(init=[vcuda(100)]).obstacle.detail

    assert f"spec.initContainers[0].resources.limits.{VCUDA_CORES} is set" in detail


def portions(whole):
    annotations = {INDEXES + "1": "3", INDEXES + "2": whole}
    return slim_pod({}, vcuda(30, 16), vcuda(200), annotations=annotations, nodeName="n1").portions


def test_indexes_go_by_position_among_all_containers():
    assert portions("2,0") == (
        Portion(card=3, memory_mib=4096, cores=30),
        Portion(container=1, card=2, cores=100),
        Portion(container=1, card=0, cores=100),
    )


@pytest.mark.parametrize("whole", [None, "0", "0,0", "0,-1", "0,x", "0,1,2"])
def test_garbled_indexes_leave_the_seats_to_the_core(whole):
    assert portions(whole) is None
