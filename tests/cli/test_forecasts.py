"""Forecasts in `plan` and `explain`, and `headrace forecasts`."""

import pytest

from testbed.manifests import node, pod
from testbed.sharing import queue, queue_policy, reservation
from tests.cli.inputs import NODE_HEADER, manifests, write

NOW = "2026-06-01T12:00:00Z"
HOUR_S = 3600
TEAM = "default-queue"


def at(clock):
    return f"2026-06-01T{clock}:00Z"


def limited(name, hours, gpus=1, **spec):
    return pod(name, gpus, activeDeadlineSeconds=int(hours * HOUR_S), **spec)


def since(clock, running):
    running["spec"]["nodeName"] = "n1"
    return running | {"status": {"phase": "Running", "startTime": at(clock)}}


@pytest.fixture
def plan(headrace):
    def planned(*objects):
        pods = headrace("plan", manifests(*objects), "--now", NOW, "--json").json["pods"]
        return {key.removeprefix("default/"): each for key, each in pods.items()}

    return planned


def test_pods_start_as_the_limits_of_those_before_them_run_out(plan, headrace):
    running = since("11:00", limited("running", 3))

    pods = plan(node("n1", gpus=1), running, limited("a", 1), limited("b", 1), limited("c", 1))

    assert [(pods[name]["position"], pods[name]["expected_start"]) for name in "abc"] == [
        (1, at("14:00")),
        (2, at("15:00")),
        (3, at("16:00")),
    ]
    assert NOW <= pods["a"]["earliest_start"] < at("14:00") < pods["a"]["latest_start"]
    assert "expected_start" not in pods["running"]
    assert at("15:00") in headrace("plan", "in.yaml", "--now", NOW).out


def test_another_schedulers_pod_ends_at_its_limit_too(plan):
    theirs = since("11:30", limited("theirs", 1, scheduler="other"))

    assert plan(node("n1", gpus=1), theirs, pod("a"))["a"]["expected_start"] == at("12:30")


def test_a_pod_behind_one_with_no_limit_is_told_which_that_is(plan):
    running = since("11:00", limited("running", 3))

    pods = plan(node("n1", gpus=1), running, pod("a"), pod("b"))

    assert pods["a"]["expected_start"] == at("14:00")
    assert (pods["b"]["position"], pods["b"]["expected_start"]) == (2, None)
    assert pods["b"]["no_basis"] == "UnknownRunTimes"
    assert "such as default/a," in pods["b"]["forecast"]


def test_the_pod_that_is_named_is_in_its_way(plan):
    nodes = node("n1", 2), node("n2", 8), node("n3", 4)
    queues = queue(TEAM, quota=16), queue("small", quota=1, limit=1)
    small, on_n1 = {"kai.scheduler/queue": "small"}, {"kubernetes.io/hostname": "n1"}
    running = pod("here", 2, nodeName="n1"), pod("large", 8, nodeName="n2")
    limited_ones = pod("ours", nodeName="n3", labels=small), pod("b", labels=small)

    pods = plan(*nodes, *queues, *running, *limited_ones, pod("a", nodeSelector=on_n1))

    assert "such as default/here," in pods["a"]["forecast"]
    assert "such as default/ours," in pods["b"]["forecast"]


def test_a_pod_that_has_outlived_its_limit_gives_no_basis(plan):
    overdue = since("08:00", limited("overdue", 1))

    assert plan(node("n1", gpus=1), overdue, pod("a"))["a"]["no_basis"] == "UnknownRunTimes"


@pytest.mark.parametrize(
    "hopeless",
    [
        pod("a", 9),
        pod("a", 4, labels={"kai.scheduler/queue": "small"}),
        pod("a", labels={"kai.scheduler/queue": "absent"}),
        pod("a", schedulingGates=[{"name": "example.com/hold"}]),
        pod("a", nodeSelector={"zone": "none"}),
    ],
)
def test_a_pod_that_no_end_would_help_is_not_blamed_on_run_times(plan, hopeless):
    queues = queue(TEAM, quota=8), queue("small", limit=2)

    found = plan(node("n1"), *queues, since("11:00", pod("endless", 8)), hopeless)["a"]

    assert (found["position"], found["expected_start"]) == (1, None)
    assert found["no_basis"] == "NeedsChange"


def test_a_job_that_would_run_into_a_maintenance_window_starts_after_it(plan):
    window = reservation("window", at("15:00"), at("17:00"), nodes=["n1"])
    running = since("11:00", limited("running", 2))
    long = limited("long", 4)
    long["metadata"]["labels"] = {"kai.scheduler/preemptibility": "non-preemptible"}

    pods = plan(node("n1", gpus=1), queue(TEAM, quota=1), window, running, limited("a", 1), long)

    assert (pods["a"]["expected_start"], pods["long"]["expected_start"]) == (
        at("13:00"),
        at("17:00"),
    )


def test_the_end_of_a_window_is_certain(plan):
    window = reservation("window", at("11:00"), at("17:00"), nodes=["n1"])

    found = plan(node("n1"), window, limited("a", 1))["a"]

    assert found["earliest_start"] == found["expected_start"] == at("17:00")
    assert found["latest_start"] < at("18:00")


def test_protected_work_starts_when_a_spent_budget_is_renewed(plan):
    budget = queue_policy(TEAM, budget={"gpuHours": 2, "per": "day"})
    protected = pod("a", labels={"kai.scheduler/preemptibility": "non-preemptible"})
    running = since("11:00", limited("running", 3))

    pods = plan(node("n1", gpus=1), queue(TEAM, quota=1), budget, running, protected)

    assert pods["a"]["expected_start"] == "2026-06-02T00:00:00Z"


def test_a_queue_is_reclaimed_from_when_its_budget_runs_out(plan):
    budget = queue_policy("rich", budget={"gpuHours": 3, "per": "day"})
    running = since("11:00", pod("running", labels={"kai.scheduler/queue": "rich"}))
    queues = queue("rich", quota=1, weight=0), queue(TEAM, quota=0)

    assert plan(node("n1", gpus=1), *queues, budget, running, pod("a"))["a"][
        "expected_start"
    ] == at("14:00")


@pytest.mark.parametrize(("has_controller", "start"), [(False, "13:00"), (True, "16:00")])
def test_a_victim_comes_back_and_starts_over_if_it_has_a_controller(plan, has_controller, start):
    victim = since("11:00", limited("victim", 3, priority=5))
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "r"}
    victim["metadata"]["ownerReferences"] = [owner | {"controller": True}] * has_controller

    pods = plan(node("n1", gpus=1), victim, limited("urgent", 1, priority=9), pod("last"))

    assert (pods["victim"]["outcome"], pods["urgent"]["expected_start"]) == ("evict", NOW)
    assert pods["last"]["expected_start"] == at(start)


@pytest.fixture
def simulated(headrace):
    """Six jobs come at once for one GPU, and each runs for half of its two hours."""
    rows = (f"j{number},60,{HOUR_S},1,{2 * HOUR_S}" for number in range(6))
    write("jobs.csv", "\n".join(["job_id,submission_time,duration,num_gpu,time_limit", *rows]))
    write("nodes.csv", f"{NODE_HEADER}\nn1,8000,8192,1,T4")
    assert headrace("simulate", "--nodes=nodes.csv", "--jobs=jobs.csv", "--log=l.db").status == 0
    return "--log=l.db"


def test_explain_gives_the_forecast_as_of_its_moment(headrace, simulated):
    asked = "explain", "trace/j2", simulated, "--at", "1970-01-01T00:30:00Z"

    found = headrace(*asked, "--json").json["waiting"]["forecast"]

    assert (found["position"], found["expected_ms"]) == (2, (60 + 4 * HOUR_S) * 1000)
    assert "Expected to start at 1970-01-01T04:01:00Z" in headrace(*asked).out


def test_the_report_compares_forecasts_with_the_starts_that_followed(headrace, simulated):
    report = headrace("forecasts", simulated, "--every=5", "--json").json

    assert (report["jobs_started_at_once"], report["jobs_that_waited"]) == (1, 5)
    assert (report["rounds"], report["first"]["forecasts"]) == (1, 5)
    # The five were expected after 2, 4, 6, 8 and 10 hours, and started after half as long.
    assert (
        report["first"]["median_error_s"] == report["first"]["limits_alone_error_s"] == 3 * HOUR_S
    )
    assert "Each job's first" in headrace("forecasts", simulated, "--every=5").out


def test_a_report_with_nothing_to_judge_says_so(headrace, simulated):
    assert "No forecast can be judged yet" in headrace("forecasts", simulated).out
