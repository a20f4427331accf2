import pytest

from headrace_schemas.queues import Allowance
from tests.kube.objects.raw import expression, read

UNTOUCHED = {"disruptionsAllowed": 0, "currentHealthy": 0, "desiredHealthy": 0, "expectedPods": 0}


def gpu(**allowance):
    return {"resources": {"gpu": allowance}}


def test_amounts_are_converted_and_a_missing_limit_is_none():
    resources = {
        "gpu": {"quota": 1.1, "limit": -1, "overQuotaWeight": 0.0001},
        "cpu": {"quota": -1.0, "limit": 0},
        "memory": {"quota": 1.5, "overQuotaWeight": 2},
    }

    queue, problem = read("Queue", spec={"resources": resources})

    assert problem is None
    assert queue.gpu == Allowance(quota=1100, limit=-1, weight_milli=1)
    assert queue.cpu == Allowance(quota=-1, limit=0)
    assert queue.memory == Allowance(quota=1_500_000, limit=-1, weight_milli=2000)
    assert (queue.priority, queue.parent, queue.preempt_min_runtime_ms) == (100, None, None)


@pytest.mark.parametrize("resources", [{}, {"gpu": {}, "cpu": {}, "memory": None}])
def test_unnamed_gpus_are_refused_and_unnamed_cpu_and_memory_are_ungoverned(resources):
    queue, _ = read("Queue", spec={"resources": resources})

    assert queue.gpu == Allowance(quota=0, limit=None)
    assert queue.cpu == queue.memory == Allowance(quota=-1, limit=-1)


@pytest.mark.parametrize("kind", ["Queue", "Node"])
def test_pool_comes_from_the_label(kind):
    assert read(kind, {"labels": {"kai.scheduler/node-pool": "a100"}}).object.pool == "a100"
    assert read(kind, {"labels": {"kai.scheduler/node-pool": ""}}).object.pool is None


@pytest.mark.parametrize(
    ("text", "ms"),
    [("0", 0), ("0s", 0), ("1h30m", 5_400_000), ("1.5s", 1500), ("1m5ms", 60_005), ("1µs", 1)],
)
def test_durations(text, ms):
    assert read("Queue", spec={"reclaimMinRuntime": text}).object.reclaim_min_runtime_ms == ms


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (gpu(quota="8"), 'spec.resources.gpu.quota is "8", but should be a number'),
        (gpu(limit=-2), "limit is -2, but should be at least 0, or -1"),
        (gpu(limit=True), "limit is true"),
        (gpu(overQuotaWeight=-1), "should not be negative"),
        ({"preemptMinRuntime": "1d"}, 'preemptMinRuntime is "1d", but should be a duration'),
        ({"preemptMinRuntime": 30}, "should be a duration"),
        ({"preemptMinRuntime": "-1s"}, "should not be negative"),
    ],
)
def test_unreadable_queue_says_why(spec, cause):
    queue, problem = read("Queue", spec=spec)

    assert cause in problem
    assert queue.problem == problem


def test_priority_class():
    polite = read("PriorityClass", value=7, globalDefault=True, preemptionPolicy="Never").object

    assert (polite.value, polite.global_default, polite.preempts) == (7, True, False)
    assert read("PriorityClass", value=7).object.preempts


@pytest.mark.parametrize("levels", [[], [{"nodeLabel": "a"}] * 2, [{"nodeLabel": "a"}, {}]])
def test_unreadable_topology_has_no_levels(levels):
    topology, problem = read("Topology", spec={"levels": levels})

    assert topology.levels == ()
    assert "spec.levels" in problem


@pytest.mark.parametrize(
    ("generation", "status", "allowed"),
    [
        (None, None, None),
        (1, UNTOUCHED, None),
        (None, {"disruptionsAllowed": 0}, 0),
        (None, {"disruptionsAllowed": 2}, 2),
        (1, UNTOUCHED | {"observedGeneration": 1}, 0),
        (2, {"observedGeneration": 2, "disruptionsAllowed": 3}, 3),
        (3, {"observedGeneration": 2, "disruptionsAllowed": 3}, 0),
    ],
)
def test_disruptions_allowed(generation, status, allowed):
    budget, problem = read("DisruptionBudget", {"generation": generation}, status=status)

    assert (budget.allowed, problem) == (allowed, None)


def test_budget_without_a_selector_matches_nothing_and_an_empty_one_everything():
    absent = read("DisruptionBudget", spec={"minAvailable": 2}).object
    empty = read("DisruptionBudget", spec={"maxUnavailable": "50%", "selector": {}}).object

    assert (absent.selector, absent.min_available) == (None, "2")
    assert (empty.selector, empty.max_unavailable) == ((), "50%")


@pytest.mark.parametrize(
    "spec",
    [
        {"selector": "app=web"},
        {"selector": {"matchExpressions": [expression("app", "Like", "w")]}},
        {"selector": {}, "minAvailable": "half"},
        {"selector": {}, "maxUnavailable": "150%"},
        {"selector": {}, "minAvailable": 1, "maxUnavailable": 1},
    ],
)
def test_unreadable_budget_protects(spec):
    budget, problem = read("DisruptionBudget", spec=spec, status={"disruptionsAllowed": 5})

    assert problem.startswith("spec")
    assert (budget.selector, budget.allowed) == ((), 0)
