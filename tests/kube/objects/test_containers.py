import pytest

from tests.kube.objects.raw import container, needs, read_pod, sidecar


def test_requests_default_to_limits_one_resource_at_a_time():
    main = container({"cpu": "0", "memory": "1Ki"}, {"cpu": 4, "memory": "2Ki", "a.io/fpga": 2})

    assert needs(containers=[main]).requests == {"a.io/fpga": 2, "memory": 1024}


def test_each_entry_is_rounded_to_milli_and_the_sum_to_whole_bytes():
    tiny = container({"cpu": "100u", "memory": "400m"})

    assert needs(containers=[tiny, tiny]).requests == {"cpu": 2, "memory": 1}


def test_init_container_runs_beside_only_the_sidecars_before_it():
    requests = needs(
        initContainers=[
            sidecar({"cpu": 1, "memory": 10}),
            container({"cpu": 8, "memory": 1}),
            sidecar({"cpu": 2, "memory": 20}),
        ],
        containers=[container({"cpu": 1, "memory": 40})],
        overhead={"cpu": "250m"},
    ).requests

    assert requests == {"cpu": 9250, "memory": 70}


@pytest.mark.parametrize(
    ("pod_level", "expected"),
    [
        ({}, {"cpu": 1000, "hugepages-2Mi": 2}),
        ({"requests": {"cpu": 3}}, {"cpu": 3000, "hugepages-2Mi": 2}),
        ({"limits": {"cpu": 3, "memory": 9}}, {"cpu": 1000, "hugepages-2Mi": 2, "memory": 9}),
        ({"limits": {"hugepages-2Mi": 8}}, {"cpu": 1000, "hugepages-2Mi": 8}),
        ({"requests": {"a.io/fpga": 8}}, {"cpu": 1000, "hugepages-2Mi": 2}),
    ],
)
def test_pod_level_resources_and_their_defaults(pod_level, expected):
    main = container({"cpu": 1}, {"hugepages-2Mi": 2})

    assert needs(containers=[main], resources=pod_level).requests == expected


@pytest.mark.parametrize(("reason", "cpu"), [("Deferred", 8000), ("Infeasible", 2000)])
def test_resize_holds_the_larger_size_unless_the_kubelet_refused_it(reason, cpu):
    report = container({"cpu": 1, "memory": 50}, allocatedResources={"cpu": 2})
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        "containerStatuses": [report],
    }

    requests = needs(status=status, containers=[container({"cpu": 8, "memory": 5})]).requests

    assert requests == {"cpu": cpu, "memory": 50}


def test_gpus_are_summed_apart_from_the_other_requests():
    one = container(limits={"nvidia.com/gpu": 1})

    asked = needs(containers=[one, one])

    assert (asked.gpus.count, asked.requests) == (2, {})


def test_half_gpus_are_malformed_even_if_they_add_up():
    half = container(limits={"nvidia.com/gpu": "500m"})

    pod, problem = read_pod(containers=[half, half])

    assert "spec.containers[0].resources.limits.nvidia.com/gpu is 0.5" in problem
    assert pod.needs.gpus.count == 2
