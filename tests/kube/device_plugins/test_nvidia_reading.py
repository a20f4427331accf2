import pytest

from headrace.kube.objects.pods import read_pod
from headrace_schemas import Card, ContainerGpus, GpuRequest, Slice
from tests.kube.device_plugins.readings import (
    GPU,
    MEMORY,
    MIG,
    VCUDA_CORES,
    gfd,
    gpu_node,
    gpu_pod,
    gpu_problem,
    refused,
    slim_node,
    slim_pod,
)

A100 = "NVIDIA-A100-SXM4-40GB"


@pytest.mark.parametrize(
    ("labels", "dialect", "milli", "memory_mib"),
    [
        (gfd("T4", replicas=1, sharing_strategy="none"), None, None, 16000),
        (gfd(A100, replicas=0) | {"nvidia.com/mig.strategy": "single"}, None, None, 16000),
        (gfd("T4-SHARED", replicas=3), "time-slicing", 333, 16000),
        (
            gfd("T4-SHARED", replicas=5000, sharing_strategy="time-slicing"),
            "time-slicing",
            1,
            16000,
        ),
        (gfd("T4-SHARED", replicas=4, sharing_strategy="mps"), "nvidia-mps", 250, 4000),
        (gfd(f"{A100}-MIG-1g.5gb"), "mig-single", 142, 16000),
        (gfd(f"{A100}-MIG-1c.3g.20gb"), "mig-single", 142, 16000),
        (gfd("NVIDIA-A30-MIG-2g.12gb"), "mig-single", 500, 16000),
        (gfd(f"{A100}-MIG-3g.20gb-SHARED", replicas=2), "mig-single", 214, 16000),
    ],
)
def test_what_one_gpu_resource_stands_for(labels, dialect, milli, memory_mib):
    node = slim_node(gpu_node({GPU: 6}, labels | gfd(memory=16000)))

    card = Card(model=labels[f"{GPU}.product"], milli=milli, memory_mib=memory_mib)
    assert (node.dialect, node.cards, node.slice_milli) == (dialect, (card,) * 6, None)


@pytest.mark.parametrize(
    ("labels", "prices"),
    [
        (gfd("T4", replicas=4), {f"{GPU}.shared": 250}),
        (gfd("Unheard-of"), {MIG + "1g.5gb.me": 142, MIG + "3g.20gb": 428, MIG + "7g.40gb": 1000}),
        (gfd("NVIDIA-A30"), {MIG + "1g.6gb": 250}),
        ({MIG + "2g.10gb.replicas": "2"}, {MIG + "2g.10gb.shared": 142}),
        (gfd(memory=16384), {f"{GPU}-4gb": 250}),
    ],
)
def test_slices_stay_resources_with_a_price_beside_whole_cards(labels, prices):
    node = slim_node(gpu_node(dict.fromkeys(prices, 3) | {GPU: 1}, labels))

    assert (node.dialect, node.slice_milli) == (None, prices)
    assert [card.milli for card in node.cards] == [None]
    assert all(node.allocatable[name] == 3 for name in prices)


@pytest.mark.parametrize(
    ("count", "labels", "named"),
    [
        (0, gfd(f"{A100}-MIG-INVALID"), f"{GPU}.product"),
        (4, gfd(replicas="four"), f'{GPU}.replicas is "four"'),
        (4, gfd(replicas=4, sharing_strategy="turns"), f"{GPU}.sharing-strategy"),
        (2000, gfd(replicas=250), "limit of 1024"),
    ],
)
def test_garbled_labels_cost_only_the_gpus(count, labels, named):
    assert named in gpu_problem(gpu_node({GPU: count, MIG + "1g.5gb": 1}, labels))


def test_containers_of_a_bare_count_are_listed_only_if_they_matter():
    two, passing = {GPU: 2}, ContainerGpus(count=2, passing=True)

    assert slim_pod({}, two).needs.gpus == GpuRequest(count=2)
    assert slim_pod(sidecars=[two]).needs.gpus == GpuRequest(count=2)
    assert slim_pod(init=[two]).needs.gpus == GpuRequest(count=2, containers=(passing,))
    assert slim_pod({GPU: 1}, init=[two]).needs.gpus == GpuRequest(
        count=2, containers=(passing, ContainerGpus(count=1))
    )


def test_slices_are_listed_and_stay_in_requests():
    mig, mps, other = {MIG + "1g.5gb": 2}, {f"{GPU}-10gb": 1}, {"nvidia.com/hostdev": 1}

    needs = slim_pod(mig, mig | other | {GPU: 1}).needs

    assert needs.slices == (Slice(resource=MIG + "1g.5gb", count=4),)
    assert (needs.requests, needs.gpus.count) == ({MIG + "1g.5gb": 4} | other, 1)
    assert slim_pod(mps, mps).needs.slices == (
        Slice(resource=f"{GPU}-10gb", count=2, memory_mib=10240),
    )


@pytest.mark.parametrize("limits", [{f"{GPU}-4gb": 2}, {f"{GPU}-4gb": 1, f"{GPU}-10gb": 1}])
def test_a_container_gets_one_mps_slice(limits):
    assert f"limits.{GPU}-4gb brings the container to 2" in refused(limits).obstacle.detail


@pytest.mark.parametrize(
    ("one", "other"),
    [(GPU, VCUDA_CORES), (MEMORY, MIG + "1g.5gb"), (MIG + "1g.5gb", VCUDA_CORES)],
)
def test_clashing_resources_are_both_named(one, other):
    assert f"both by {one} and by {other}," in refused({one: 100}, {other: 100}).obstacle.detail


def test_bound_pod_with_a_fraction_too_holds_its_whole_cards():
    needs = refused({GPU: 2}, annotations={"gpu-fraction": "0.1"}, nodeName="n1")

    assert "the annotation gpu-fraction" in needs.obstacle.detail
    assert needs.gpus == GpuRequest(count=2)


@pytest.mark.parametrize("resource", [MEMORY, VCUDA_CORES, MIG + "1g.5gb"])
def test_fractional_amounts_are_malformed(resource):
    _, problem = read_pod(gpu_pod({resource: "0.5"}))

    assert f"limits.{resource} is 0.5, but should be a whole number" in problem
