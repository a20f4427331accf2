"""Reservations and NextJobs in `plan`, `state`, `explain`, `events`, `audit` and `what-if`."""

import pytest

from headrace.clock import timestamp
from testbed.manifests import node, pod
from testbed.sharing import next_job, queue, reservation
from tests.cli.inputs import EXAMPLES, log_of, manifests
from tests.core.engine.world import START_MS, World

HOUR_S = 3600


def at(seconds):
    return timestamp(START_MS + 1000 * seconds)


def job(name, word="preemptible", **fields):
    labels = {"kai.scheduler/queue": "team", "kai.scheduler/preemptibility": word}
    return pod(name, labels=labels, **fields)


@pytest.fixture
def before_the_start():
    window = reservation("work", at(HOUR_S), at(2 * HOUR_S), nodeSelector={}, count=1)
    world = World(node("n1", gpus=2), queue("team", quota=2), window)
    world.add(job("spot"), job("long", "non-preemptible"))
    world.settle()
    return world


def test_plan_gives_the_outcomes_and_the_status(headrace):
    example = EXAMPLES / "reservations.yaml"

    plan = headrace("plan", example, "--now=2026-06-05T07:00:00Z", "--json").json

    assert {key: each["outcome"] for key, each in plan["pods"].items()} == {
        "research/train": "running",
        "research/eval": "bind",
        "research/sweep": "bind",
        "research/finetune": "pending",
    }
    assert "will be evicted at 2026-06-05T09:00:00Z" in plan["pods"]["research/sweep"]["message"]
    assert plan["pods"]["research/finetune"]["expected_start"] == "2026-06-05T17:00:00Z"
    status = plan["reservations"]["friday-demo"]
    assert status["expected_free"] == "2026-06-05T09:30:00Z"
    assert [each["job"] for each in status["in_the_way"]] == ["research/train"]


def test_plan_of_a_dump_evicts_only_the_pod_that_the_binder_annotated(headrace):
    told, other = job("told", nodeName="n1"), job("other", nodeName="n1")
    told["metadata"]["annotations"] = {"headrace.io/yields-to": "work"}
    window = reservation("work", at(0), at(HOUR_S), nodes=["n1"])
    files = manifests(node("n1", gpus=2), queue("team"), window, told, other)

    pods = headrace("plan", files, f"--now={at(1)}", "--json").json["pods"]

    assert [each["outcome"] for each in pods.values()] == ["evict", "running"]


def test_plan_keeps_the_nodes_that_a_status_names(headrace):
    window = reservation("work", at(0), at(HOUR_S), nodeSelector={}, count=1)
    files = manifests(node("n1"), node("n2"), window | {"status": {"nodes": ["n2"]}})

    plan = headrace("plan", files, f"--now={at(1)}", "--json").json

    assert plan["reservations"]["work"]["nodes"] == ["n2"]


def test_plan_refuses_a_misspelt_field(headrace):
    files = manifests(node("n1"), reservation("work", at(0), at(1), nodes=["n1"], queus=["a"]))

    result = headrace("plan", files)

    assert result.status != 0
    assert "spec.queus is an unknown field. Did you mean queues?" in result.out + result.err


def test_plan_puts_a_next_job_first_wherever_it_stands_in_the_file(headrace):
    objects = [job("a"), job("b"), job("c")]
    files = manifests(next_job("paper", "default/c"), node("n1", gpus=0), queue("team"), *objects)
    waiting = headrace("plan", files, "--json").json
    files = manifests(node("n1", gpus=1), queue("team"), *objects, next_job("paper", "default/c"))
    started = headrace("plan", files, "--json").json

    assert [each["position"] for each in waiting["pods"].values()] == [2, 3, 1]
    assert [each["outcome"] for each in started["pods"].values()] == ["pending", "pending", "bind"]
    assert [p["next_jobs"]["paper"]["phase"] for p in (waiting, started)] == ["Waiting", "Started"]


def test_a_later_job_of_the_same_name_is_not_put_first(headrace):
    old = next_job("paper", "default/b")
    old["metadata"]["creationTimestamp"] = at(-HOUR_S)
    files = manifests(node("n1", gpus=1), queue("team"), old, job("a"), job("b"))

    plan = headrace("plan", files, f"--now={at(0)}", "--json").json

    assert [each["outcome"] for each in plan["pods"].values()] == ["bind", "pending"]
    assert "was made later" in plan["next_jobs"]["paper"]["message"]


def test_explain_warns_beforehand_and_gives_the_cause_afterwards(headrace, before_the_start):
    world, last = before_the_start, before_the_start.state.chain.offset
    world.tick(HOUR_S)
    world.settle()
    log = log_of(world.sim.log)

    before = headrace("explain", "default/spot", "--log", log, "--at", last).out
    after = headrace("explain", "default/spot", "--log", log, "--json").json

    assert f"will be evicted at {at(HOUR_S)}, when Reservation work (maintenance)" in before
    assert after["eviction"]["rule"] == "reservation"
    assert "Reservation work had started" in after["eviction"]["message"]
    assert headrace("replay", "--log", log, "--json").json["diverged"] == 0


def test_explain_offers_both_ways_onto_the_nodes(headrace, before_the_start):
    log = log_of(before_the_start.sim.log)

    waiting = headrace("explain", "default/long", "--log", log, "--json").json["waiting"]

    changes = {each["changes"][0]["kind"]: each["changes"][0] for each in waiting["remedies"]}
    assert '"headrace.io/time-limit":"50m"' in changes["time_limit"]["command"]
    assert "preemptibility=preemptible" in changes["preemptible"]["command"]


def test_state_shows_the_chosen_nodes(headrace, before_the_start):
    log = log_of(before_the_start.sim.log)

    status = headrace("state", "--log", log, "--json").json["reservations"]["work"]

    assert (status["phase"], status["nodes"]) == ("Scheduled", ["n1"])
    assert "Nothing will be in its way" in headrace("state", "--log", log).out


def test_events_explain_and_the_audit_show_who_was_put_next(headrace):
    world = World(node("n1", gpus=1), queue("team"), job("a"), job("b"))
    world.add(next_job("paper", "default/b"))
    world.settle()
    log = log_of(world.sim.log)

    events = headrace("events", "--log", log).out
    audit = headrace("audit", "--log", log, "--json").json

    assert '"kind":"NextJob"' in events
    assert '"next_job":"paper"' in events
    explained = headrace("explain", "default/b", "--log", log).out
    assert "as NextJob paper had put it next in line" in explained
    assert audit["violations"] == []
    assert [(each["kind"], each["subject"]) for each in audit["notices"]] == [
        ("PutNext", "default/b")
    ]


def test_what_if_tries_a_maintenance_window(headrace):
    world = World(node("n1", gpus=1), queue("team", quota=1))
    world.tick(60)
    world.add(job("long", "non-preemptible"))
    world.settle()
    world.tick(3 * HOUR_S)
    files = manifests(reservation("work", at(HOUR_S), at(2 * HOUR_S), nodes=["n1"]))

    result = headrace("what-if", "--log", log_of(world.sim.log), "--apply", files, "--json").json

    waits_s = [result[run]["total"]["wait_p50_s"] for run in ("baseline", "rerun")]
    assert waits_s == [0, 2 * HOUR_S - 60]
