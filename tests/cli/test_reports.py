"""`jobs` and `usage`, and the Python API that they call."""

import asyncio
import csv
import io
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
import pytest

import headrace as api
from testbed import manifests, sharing
from testbed.jobs import job
from tests.core.engine.world import World, owner, pending
from tests.history.stored import store

LOG = ("--log", "log.db")
HOUR_S = 3600
PRODUCT = "nvidia.com/gpu.product"


def pod(name, queue, gpus=1, of=None, team=None, **spec):
    labels = {"kai.scheduler/queue": queue} | ({"team": team} if team else {})
    made = manifests.pod(name, gpus, labels=labels, **spec)
    made["metadata"]["ownerReferences"] = [owner("Job", of, "batch/v1")] if of else []
    return made


class Cluster(World):
    def _read(self, manifest):
        manifest["metadata"].setdefault("creationTimestamp", api_time(self.sim.now_ms))
        return super()._read(manifest)

    def end(self, name, phase):
        ended = self.pods[name] | {"status": {"phase": phase}}
        self.add(ended | {"spec": ended["spec"] | {"nodeName": self.pod(name).node}})

    def run_for(self, hours):
        self.settle(recreate=False)
        self.tick(hours * HOUR_S)


def api_time(time_ms):
    return pd.Timestamp(time_ms, unit="ms").strftime("%Y-%m-%dT%H:%M:%SZ")


@pytest.fixture(autouse=True)
def _four_hours():
    """They begin at 2023-11-14T22:13:20Z."""
    world = Cluster(
        manifests.node("h100-1", 2, labels={PRODUCT: "H100"}),
        manifests.node("a100-1", 2, labels={PRODUCT: "A100"}),
        sharing.queue("science", quota=4),
        *(sharing.queue(name, "science", quota=2) for name in ("vision", "speech")),
    )
    sweep = job("sweep", 2)
    sweep["metadata"]["uid"] = "sweep"
    on = {name: {"nodeSelector": {PRODUCT: name}} for name in ("H100", "A100")}
    world.add(sweep, *(pod(f"sweep-{n}", "vision", 1, "sweep", "=red", **on["H100"]) for n in "ab"))
    world.add(pod("borrower", "vision", 2, **on["A100"]), pod("too-large", "vision", 8))
    world.run_for(1)
    world.job("gang", "speech", pending(2, **on["A100"]), minimum=2)
    world.remove("too-large")
    world.run_for(1)
    world.end("sweep-a", "Succeeded")
    world.add(pod("next", "vision", 2, **on["H100"]))
    world.run_for(1)
    world.end("sweep-b", "Failed")
    world.settle()
    for name, queue in (("v1", "vision"), ("v2", "vision"), ("s1", "speech")):
        world.add(pod(name, queue))
        world.tick(1)
    world.run_for(1 - 3 / HOUR_S)
    asyncio.run(store(Path("log.db"), world.sim.log))


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_jobs_lists_those_that_wait_in_serving_order_and_then_those_that_run(headrace):
    jobs = headrace("jobs", *LOG, "--json").json["jobs"]

    assert [(j["name"], j["position"]) for j in jobs if j["status"] == "waiting"] in (
        [("default/v1", 1), ("default/s1", 1), ("default/v2", 2)],
        [("default/s1", 1), ("default/v1", 1), ("default/v2", 2)],
    )
    assert {j["reason"] for j in jobs[:3]} == {"PodSchedulingErrors"}
    assert columns(jobs[3:], "name", "status", "pods", "gpus", "wait_s", "gpu_hours") == [
        ("default/gang", "running", 2, 2, 0, 6),
        ("default/next", "running", 1, 2, HOUR_S, 2),
    ]


def test_all_adds_those_that_ended_and_how(headrace):
    jobs = headrace("jobs", *LOG, "--all", "--json").json["jobs"][5:]

    assert sorted(columns(jobs, "name", "outcome", "owner", "gpu_hours", "evictions")) == [
        ("default/borrower", "evicted", None, 2, 1),
        ("default/sweep-a", "succeeded", "Job/sweep", 2, 0),
        ("default/sweep-b", "failed", "Job/sweep", 3, 0),
        ("default/too-large", "cancelled", None, 0, 0),
    ]
    assert columns(jobs[-1:], "submitted", "started", "ended") == [
        ("2023-11-14T22:13:20Z", "2023-11-14T22:13:20Z", "2023-11-15T01:13:20Z")
    ]
    assert {j["started"]: j["wait_s"] for j in jobs}[None] == HOUR_S


def test_a_long_table_shows_the_last_to_end_and_counts_the_rest(headrace, monkeypatch):
    ended = [row for row in headrace("jobs", *LOG, "--all", "--json").json["jobs"] if row["ended"]]
    monkeypatch.setattr("headrace.cli.views.reports.MAX_ROWS_SHOWN", 1)

    table = headrace("jobs", *LOG, "--all").out.partition("Ended\n")[2]

    assert [row["name"] for row in ended if f"{row['name']} " in table] == [ended[-1]["name"]]
    assert f"{len(ended) - 1} more are ended" in table


@pytest.mark.parametrize("form", ["--json", "--csv"])
def test_output_in_many_blocks_is_the_same(headrace, monkeypatch, form):
    def rows():
        printed = headrace("jobs", *LOG, "--all", form)
        return printed.json["jobs"] if form == "--json" else printed.out.splitlines()

    whole = rows()
    monkeypatch.setattr("headrace.cli.terminal.BLOCK_ROWS", 2)

    assert rows() == whole
    assert len(whole) > 4


def test_an_evicted_gang_waits_from_when_its_new_pods_were_made(headrace):
    world = Cluster(manifests.node("n1", 2), sharing.queue("q"))
    world.job("gang", "q", pending(2), minimum=2)
    world.run_for(1)
    world.job("urgent", "q", pending(gpus=2), priority=80)
    world.sim.schedule()
    world.add(*(sharing.member(pod(f"again-{n}", "q"), "gang") for n in "ab"))
    world.tick(20)
    asyncio.run(store(Path("evicted.db"), world.sim.log))

    jobs = headrace("jobs", "--log", "evicted.db", "--json").json["jobs"]

    assert world.names("terminating") == ["gang-0", "gang-1"]
    assert columns(jobs[1:], "name", "status", "position", "gpus", "wait_s") == [
        ("default/gang", "waiting", 1, 2, 20)
    ]


def test_a_job_has_one_name_in_decisions_tables_and_reports(headrace):
    log = api.open_log("log.db")
    names = {each["name"] for each in log.jobs(all=True)}
    groups = [g for e in headrace("events", *LOG).json_lines for g in e.get("groups", ())]

    assert {row["job"] for row in log.decisions()} == {group["job"] for group in groups}
    assert {group["job"] for group in groups} | log.state()["jobs"].keys() <= names


def test_a_workloads_name_sums_up_its_pods(headrace):
    (row,) = headrace("jobs", "default/sweep", *LOG, "--json").json["jobs"]
    explained = headrace("explain", "default/sweep", *LOG, "--json").json

    assert (row["name"], row["pods"], row["gpu_hours"]) == ("default/sweep", 2, 5)
    assert [each["name"] for each in explained["pods"]] == ["default/sweep-a", "default/sweep-b"]
    assert "1 succeeded, 1 failed. 5.00 GPU-hours" in headrace("jobs", "default/sweep", *LOG).out
    assert "no job or workload" in headrace("jobs", "default/swee", *LOG).refusal


@pytest.mark.parametrize(
    ("options", "hours"),
    [
        ([], {("speech",): 6, ("vision",): 9}),
        (["--by", "model"], {("A100",): 8, ("H100",): 7}),
        (["--by", "namespace,label:team"], {("default", "=red"): 5, ("default", None): 10}),
        (["--queue", "science"], {("speech",): 6, ("vision",): 9}),
        (["--queue", "speech"], {("speech",): 6}),
        (["--node", "h100-*"], {("vision",): 7}),
        (["--since", "1h"], {("speech",): 2, ("vision",): 2}),
        (["--since", "7d", "--until", "2023-11-14 23:13:20 UTC"], {("vision",): 4}),
    ],
)
def test_usage(headrace, options, hours):
    rows = headrace("usage", *LOG, "--json", *options).json["rows"]

    by = options[1].split(",") if "--by" in options else ["queue"]
    assert {tuple(row[name] for name in by): row["gpu_hours"] for row in rows} == hours


def test_a_parent_includes_its_children_in_the_table(headrace):
    lines = [line.split() for line in headrace("usage", *LOG).out.splitlines()]

    assert lines[3:6] == [
        ["science,", "with", "its", "children", "15.00", "2.00"],
        ["speech", "6.00", "0.00"],
        ["vision", "9.00", "2.00"],
    ]


def test_csv_keeps_text_as_text_and_numbers_as_numbers(headrace):
    text = headrace("usage", *LOG, "--by", "label:team", "--csv").out
    jobs = pd.read_csv(io.StringIO(headrace("jobs", *LOG, "--all", "--csv").out))

    assert list(csv.reader(io.StringIO(text)))[1] == ["'=red", "5.0", "0.0"]
    assert jobs["gpu_hours"].sum() == 15


@pytest.mark.parametrize(
    "command", [["jobs"], ["usage"], ["audit", "--list=gpu-hours"], ["audit", "--list=decisions"]]
)
def test_an_unknown_queue_is_refused(headrace, command):
    refusal = headrace(*command, *LOG, "--queue", "vison").refusal

    assert 'no queue "vison"' in refusal
    assert "Did you mean vision?" in refusal


def test_the_audit_matches_nodes_by_pattern(headrace):
    found = headrace("audit", *LOG, "--list=gpu-hours", "--node=h100-*", "--json").json

    assert found["gpu_hours"] == 7


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ("2h", "2023-11-15T00:13:20Z"),
        ("2023-11-15", "2023-11-15T00:00:00Z"),
        ("2023-11-15 00:13:20 UTC", "2023-11-15T00:13:20Z"),
        ("2023-11-15 00:13", "2023-11-15T00:13:00Z"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        ["state", "--at"],
        ["state", "--since"],
        ["explain", "default/gang", "--at"],
        ["audit", "--list=gpu-hours", "--since"],
        ["jobs", "--since"],
    ],
)
def test_every_command_takes_each_way_to_write_a_time(headrace, command, written, same):
    found = headrace(*command, written, *LOG, "--json")

    assert found.json == headrace(*command, same, *LOG, "--json").json


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--by", "team"], "cannot go by"),
        (["--by", "label:"], "cannot go by"),
        (["--since", "last week"], "such as 7d"),
        (["--since", "1h", "--until", "2h"], "begins after it ends"),
        (["--json", "--csv"], "both given"),
    ],
)
def test_bad_options_are_refused(headrace, options, words):
    assert words in headrace("usage", *LOG, *options).refusal


def test_python_gives_the_rows_of_the_commands(headrace):
    log = api.open_log(Path("log.db"))

    assert log.jobs() == headrace("jobs", *LOG, "--json").json["jobs"]
    assert log.usage(by=["model"]) == headrace("usage", *LOG, "--by=model", "--json").json["rows"]
    assert log.state(at=5) == headrace("state", *LOG, "--at=5", "--json").json
    assert log.explain("default/v1") == headrace("explain", "default/v1", *LOG, "--json").json
    listed = headrace("audit", *LOG, "--list=decisions", "--json").json["decisions"]
    assert log.decisions() == [row | {"pool": "default"} for row in listed]
    assert log.usage(since=timedelta(hours=1)) == log.usage(since="1h")
    assert log.usage(since=date(2023, 11, 15)) == log.usage(since="2023-11-15T00:00:00Z")


async def test_python_rows_go_into_pandas_in_a_notebooks_running_loop():
    frame = pd.DataFrame(api.open_log("log.db").jobs(all=True))

    assert frame.groupby("queue")["gpu_hours"].sum().to_dict() == {"speech": 6, "vision": 9}
    assert pd.to_datetime(frame["ended"]).notna().sum() == 4


def test_python_refuses_a_missing_log_at_once():
    with pytest.raises(api.HeadraceError, match=r"missing\.db"):
        api.open_log("missing.db")
