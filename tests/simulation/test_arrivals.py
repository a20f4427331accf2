import pytest

from headrace.errors import HeadraceError
from headrace.simulation.trace import TracePod, gpu_milli, resample
from headrace_schemas import GpuRequest, Needs

LARGEST_MILLI = 2000
REQUESTS = [None, GpuRequest(count=1, milli=500), GpuRequest(count=2)]
PODS = [TracePod(f"p{i}", Needs(gpus=gpus), None, None) for i, gpus in enumerate(REQUESTS * 20)]
TOTAL_MILLI = 50_000


def names(pods):
    return [pod.name for pod in pods]


def test_seed_alone_only_shuffles():
    shuffled = names(resample(PODS, 42, None))

    assert shuffled != names(PODS)
    assert sorted(shuffled) == sorted(names(PODS))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target_milli", [5000, TOTAL_MILLI, 3 * TOTAL_MILLI])
def test_demand_ends_within_one_pod_of_the_target(seed, target_milli):
    arrivals = resample(PODS, seed, target_milli)

    assert target_milli - LARGEST_MILLI < sum(map(gpu_milli, arrivals)) <= target_milli
    assert len(set(names(arrivals))) == len(arrivals)


def test_copies_follow_the_whole_shuffled_trace():
    assert resample(PODS, 42, 2 * TOTAL_MILLI)[: len(PODS)] == resample(PODS, 42, None)


@pytest.mark.parametrize(("pods", "target_milli"), [([], 1), (PODS[:1], 1), (PODS, 10**12)])
def test_demand_out_of_reach(pods, target_milli):
    with pytest.raises(HeadraceError, match="cannot reach that demand"):
        resample(pods, 42, target_milli)
