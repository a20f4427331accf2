import io
import json
import re
from unittest.mock import ANY

import pytest

from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.cli.inputs import EXAMPLE, EXAMPLES, manifests, write
from tests.core.engine.world import owner


def test_example_binds_the_job_and_the_deployment_and_leaves_one_pod_pending(headrace):
    result = headrace("plan", EXAMPLE, "--json")

    pods = result.json["pods"]
    assert (result.status, result.err) == (0, "")
    assert pods.pop("research/finetune") == {
        "outcome": "pending",
        "reason": "PodSchedulingErrors",
        "message": "0/3 nodes fit: 3 with insufficient GPUs (8 needed, at most 4 free). "
        "Nobody is evicted for it: none of Headrace's running pods is below its priority of 0",
        "position": 1,
        "expected_start": None,
        "no_basis": "UnknownRunTimes",
        "forecast": ANY,
    }
    assert {key: (each["outcome"], each["node"]) for key, each in pods.items()} == {
        "research/train-0": ("bind", "a100-1"),
        "research/train-1": ("bind", "a100-1"),
        "research/train-2": ("bind", "a100-2"),
        "serving/chat-0": ("bind", "t4-1"),
        "serving/chat-1": ("bind", "t4-1"),
    }


def test_queues_example_reclaims_for_the_gang_within_the_budget(headrace):
    result = headrace("plan", EXAMPLES / "queues.yaml", "--json")

    pods = result.json["pods"]
    assert (result.status, result.err) == (0, "")
    assert {k: (p["outcome"], p.get("node"), p.get("leaves")) for k, p in pods.items()} == {
        "vision/sweep-0": ("running", "gpu-1", None),
        "vision/sweep-1": ("evict", None, "gpu-1"),
        "vision/render-0": ("running", "gpu-2", None),
        "vision/render-1": ("evict", None, "gpu-2"),
        "research/train-0": ("wait", "gpu-2", None),
        "research/train-1": ("wait", "gpu-1", None),
    }
    assert [queue["allocated"]["gpu"] for queue in result.json["queues"].values()] == [4, 4]
    table = headrace("plan", EXAMPLES / "queues.yaml").out
    assert re.search(r"render-1 +evict +leaves gpu-2 +Reclaimed for job research/train", table)
    assert re.search(r"train-0 +wait +gpu-2 +2,3 +Nominated", table)


def test_queues_example_would_lose_both_guarded_pods_without_the_budget(headrace):
    lifted = (EXAMPLES / "queues.yaml").read_text().replace("minAvailable: 1", "minAvailable: 0")

    pods = headrace("plan", write("in.yaml", lifted), "--json").json["pods"]

    evicted = [key for key, each in pods.items() if each["outcome"] == "evict"]
    assert evicted == ["vision/render-0", "vision/render-1"]


def test_no_evictions_leaves_the_gang_pending(headrace):
    pods = headrace("plan", EXAMPLES / "queues.yaml", "--no-evictions", "--json").json["pods"]

    assert [each["outcome"] for each in pods.values()] == ["running"] * 4 + ["pending"] * 2


def test_moved_pod_shows_both_of_its_nodes(headrace):
    small = pod("small", nodeName="n1")
    small["metadata"]["ownerReferences"] = [owner("ReplicaSet", "web")]
    file = manifests(
        node("n1", gpus=2), node("n2", gpus=1), small, pod("big", gpus=2), queue("default-queue")
    )

    moved = headrace("plan", file, "--json").json["pods"]["default/small"]

    assert (moved["outcome"], moved["leaves"], moved["node"]) == ("move", "n1", "n2")
    assert re.search(r"small +move +n1 → n2", headrace("plan", file).out)
    assert "1 pending, 1 running" in headrace("plan", file, "--max-moved-jobs", 0).out


def test_every_pod_appears_with_its_outcome(headrace):
    file = manifests(
        node("n1", gpus=2),
        pod("placed", nodeName="n1"),
        pod("first"),
        pod("a-second"),
        pod("theirs", scheduler="default-scheduler"),
        pod("done", nodeName="n1") | {"status": {"phase": "Succeeded"}},
    )

    plan = headrace("plan", file, "--json").json

    assert {key: each["outcome"] for key, each in plan["pods"].items()} == {
        "default/placed": "running",
        "default/first": "bind",
        "default/a-second": "pending",
        "default/theirs": "ignored",
        "default/done": "ignored",
    }
    assert plan["pods"]["default/first"]["devices"] == [
        {"index": 1, "id": None, "memory_mib": None, "cores": 100, "container": None}
    ]
    assert plan["queues"]["default"]["allocated"] == {"gpu": 2, "cpu": 2000, "memory": 2**31}
    assert plan["queues"]["default"]["fair_share"]["gpu"] == 2
    assert plan["partitions"] == {}


def test_dump_on_standard_input_joins_the_files(headrace, monkeypatch):
    dump = json.dumps({"kind": "List", "apiVersion": "v1", "items": [pod("a")]})
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(dump.encode())))

    plan = headrace("plan", manifests(node("n1")), "-", "--json").json

    assert plan["pods"]["default/a"]["node"] == "n1"


@pytest.mark.parametrize(("year", "winner"), [(2019, "undated"), (2021, "dated")])
def test_now_is_the_age_of_undated_pods(headrace, year, winner):
    dated = pod("dated")
    dated["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    file = manifests(node("n1", gpus=1), dated, pod("undated"))

    plan = headrace("plan", file, "--now", f"{year}-01-01T00:00:00Z", "--json").json

    assert plan["pods"][f"default/{winner}"]["outcome"] == "bind"


def test_malformed_pod_is_named_and_the_rest_still_planned(headrace):
    result = headrace("plan", manifests(node("n1"), pod("bad", cpu="lots"), pod("good")), "--json")

    assert result.status == 2
    assert all(word in result.err for word in ("in.yaml", "bad", "lots"))
    assert result.json["pods"]["default/bad"]["reason"] == "Malformed"
    assert result.json["pods"]["default/good"]["outcome"] == "bind"


def test_misspelt_field_is_named_and_its_pod_is_not_placed(headrace):
    misspelt = pod("bad")
    misspelt["spec"]["containers"][0]["resources"] = {"limit": {"nvidia.com/gpu": 8}}

    result = headrace("plan", manifests(node("n1"), misspelt), "--json")

    assert result.status == 2
    assert result.err == (
        "headrace: in.yaml: Pod default/bad: spec.containers[0].resources.limit is an unknown "
        "field. Did you mean limits?\n"
    )
    assert result.json["pods"]["default/bad"]["reason"] == "Malformed"


def test_note_stays_out_of_the_json(headrace):
    result = headrace("plan", write("empty.yaml", ""), "--json")

    assert (result.status, result.json["pods"]) == (0, {})
    assert "empty.yaml is empty" in result.err


@pytest.mark.parametrize("file", ["missing.yaml", "."])
def test_input_that_is_not_there(headrace, file):
    assert f" {file}" in headrace("plan", file, "--json").refusal


@pytest.mark.parametrize("time", ["", "noon", "2026-01-15T10:00:00", "2026-02-30T10:00:00Z", "17"])
def test_bad_time(headrace, time):
    assert "not a time with a zone" in headrace("plan", EXAMPLE, "--now", time).refusal


def test_the_default_pool_may_be_named(headrace):
    named = {"kai.scheduler/node-pool": "default"}
    unlimited = {each: {"quota": -1, "limit": -1} for each in ("gpu", "cpu", "memory")}
    queue = {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": "q", "labels": named},
        "spec": {"resources": unlimited},
    }
    asking = pod("a", labels=named | {"kai.scheduler/queue": "q"})

    plan = headrace("plan", manifests(node("n1", labels=named), queue, asking), "--json").json

    assert plan["pods"]["default/a"]["outcome"] == "bind"
