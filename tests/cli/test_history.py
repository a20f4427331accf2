"""`events`, `state` and `replay`."""

import re
from pathlib import Path

import pytest

from headrace.clock import timestamp
from headrace.core.engine.decide import decide
from headrace.log.interface import Message
from headrace.simulation.objects import gpu_queue
from headrace_schemas import Bind, Group, Membership, Owner, WatchLost
from tests.cli.inputs import GANG_BOUND_AT, LAST_OFFSET, RECLAIMED_AT, log_of, tamper, write
from tests.core.fold.stories import append, cluster, node, pod
from tests.history.stored import space_snapshots

every_reader = pytest.mark.parametrize("command", ["events", "state", "queues", "replay"])


def test_events_cover_every_record_in_order(headrace, demo_log):
    events = headrace("events", "--log", demo_log).json_lines

    offsets = [each["offset"] for each in events]
    records = headrace("replay", "--log", demo_log, "--json").json["records"]
    assert (offsets, set(offsets)) == (sorted(offsets), set(range(records)))
    assert {"Claimed", "ObjectUpserted", "Decision"} <= {each["type"] for each in events}


@pytest.mark.parametrize("start", [4, LAST_OFFSET, LAST_OFFSET + 1, 2**63 - 1])
def test_events_from_an_offset(headrace, demo_log, start):
    everything = headrace("events", "--log", demo_log).json_lines

    tail = headrace("events", "--log", demo_log, "--from", start).json_lines

    assert tail == [each for each in everything if each["offset"] >= start]


def test_state_has_nodes_with_cards_and_pods_and_queues(headrace, demo_log):
    state = headrace("state", "--log", demo_log, "--pool", "default", "--json").json

    assert [card["pods"] for card in state["nodes"]["t4-1"]["cards"]] == [["serving/chat-0"], []]
    assert state["pods"]["serving/chat-2"]["reason"] == "PodSchedulingErrors"
    assert [state["queues"][top]["allocated"]["gpu"] for top in ("science", "serving")] == [24, 2]
    gang = state["jobs"]["research/finetune"]
    assert (gang["queue"], gang["min_member"], gang["allocated"]["gpu"]) == ("research", 2, 8)


def test_state_shows_who_is_leaving_and_for_whom_room_is_held(headrace, demo_log):
    def at(offset, *arguments):
        return headrace("state", "--log", demo_log, "--at", offset, *arguments)

    decided, done = (" ".join(at(o).out.split()) for o in (RECLAIMED_AT - 1, RECLAIMED_AT))

    assert "vision/sweep-7 a100-3 Reclaimed for job research/finetune" in decided
    assert "vision/sweep-7 a100-3 Evicted" in done
    assert "research/finetune-0 a100-3 " in done.partition("Nominated")[2]
    held_for = at(RECLAIMED_AT, "--json").json["nodes"]["a100-3"]["held_for"]
    assert held_for == ["research/finetune-0", "research/finetune-1"]


def test_state_shows_room_held_for_the_replacement_of_a_moved_pod(headrace):
    owned = Membership(owner=Owner(collection="ReplicaSet.apps", name="web", uid="web"))
    small = pod("small", node="n1", membership=owned)
    sim = cluster(
        node("n1", gpus=2), node("n2"), small, pod("big", gpus=2), gpu_queue("default-queue", 0)
    )
    sim.schedule()
    log = log_of(sim.log)

    assert "ns/small n2 0 It was evicted to restart here" in " ".join(
        headrace("state", "--log", log).out.split()
    )
    jobs = headrace("state", "--log", log, "--json").json["jobs"]
    assert [each["stage"] for each in jobs["ns/small"]["pods"]] == ["terminating"]


def test_state_at_an_offset_and_at_its_time(headrace, demo_log):
    def at(moment):
        return headrace("state", "--log", demo_log, "--at", moment, "--json").json

    stages = [at(offset)["pods"]["research/loader-0"]["stage"] for offset in (4, 5, 6)]

    assert stages == ["pending", "reserved", "bound"]
    assert at(timestamp(at(4)["time_ms"])) == at(6)


def test_state_since_gives_only_the_rows_that_changed(headrace, demo_log):
    changes = headrace("state", "--log", demo_log, "--since", GANG_BOUND_AT, "--json").json

    assert changes["nodes"]["a100-1"]["pods"] == [f"vision/sweep-{i}" for i in (4, 5, 8, 9)]
    assert changes["since"]["nodes"]["a100-1"]["pods"] == ["research/pretrain-0"]
    assert list(changes["nodes"]) == ["a100-1"]
    assert changes["pods"]["research/pretrain-0"] is None
    assert changes["jobs"]["research/pretrain-0"] is None
    assert changes["since"]["jobs"]["research/pretrain-0"]["allocated"]["gpu"] == 8
    assert "research/finetune" not in changes["jobs"]


def test_state_since_for_people(headrace, demo_log):
    def since(*arguments):
        return " ".join(headrace("state", "--log", demo_log, "--since", *arguments).out.split())

    assert "research/pretrain-0 bound on a100-1 absent" in since(GANG_BOUND_AT)
    assert "research/pretrain-0 removed" in since(GANG_BOUND_AT)
    assert "a100-1 used, cards, pods 1 → 4" in since(GANG_BOUND_AT)
    assert "vision fair share 9 → 17, allocated 8 → 16," in since(GANG_BOUND_AT)
    assert "cpu-1 added" in since(0, "--at", 3)
    assert "Nothing changed" in since(5, "--at", 5)


def test_state_says_when_it_cannot_be_trusted(headrace):
    sim = cluster(node("n1"))
    sim.publish([WatchLost(kind="Node", cause="reset")])
    log = log_of(sim.log)

    assert "may be incomplete" in headrace("state", "--log", log).out
    assert "may be incomplete" not in headrace("state", "--log", log, "--at", 3).out
    assert "No cluster has been recorded" in headrace("state", "--log", log, "--at", 0).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--at", LAST_OFFSET + 1), f"no offset {LAST_OFFSET + 1}"),
        (("--at", -1), "or give an offset"),
        (("--at", "9" * 5000), "or give an offset"),
        (("--at", "2026-01-15"), "the log starts at 2"),
        (("--at", "0001-01-01T00:00:00+23:00"), "the log starts at 2"),
        (("--since", "soon"), "--since"),
        (("--since", 9, "--at", 8), "later than --at"),
        (("--pool", "other"), "no pool other"),
    ],
)
def test_state_at_a_point_that_is_not_there(headrace, demo_log, arguments, cause):
    assert cause in headrace("state", "--log", demo_log, "--json", *arguments).refusal


def test_replay_of_an_honest_log(headrace, demo_log):
    result = headrace("replay", "--log", demo_log, "--json")

    assert (result.status, result.json["decisions"], result.json["diverged"]) == (0, 6, 0)
    assert "covers the last 2" in headrace("replay", "--log", demo_log).out


@pytest.mark.parametrize(
    ("old", "new"),
    [('"priority":100', '"priority":101'), ('"engine_version":', '"engine_version":9')],
)
def test_replay_of_an_edited_log_finds_a_fault(headrace, demo_log, old, new):
    tamper(demo_log, f"UPDATE log SET value = replace(CAST(value AS TEXT), '{old}', '{new}')")

    for_scripts = headrace("replay", "--log", demo_log, "--json")
    for_people = headrace("replay", "--log", demo_log)

    assert for_scripts.status == for_people.status == 1
    assert for_scripts.json["diverged"] > 0
    assert "altered, dropped or inserted" in for_people.out


def misplaced(**changes):
    """A log whose one decision binds pod a to n2, where this engine chooses n1."""
    sim = cluster(node("n1"), node("n2", gpus=2), pod("a"))
    elsewhere = Group(job="ns/a", steps=(Bind(pod="ns/a", uid="uid-a", node="n2", cards=(1,)),))
    append(sim, decide(sim.state).model_copy(update={"groups": (elsewhere,), **changes}))
    return log_of(sim.log)


def test_replay_shows_the_recorded_decision_beside_the_remade_one(headrace):
    log = misplaced()

    for_people, for_scripts = (headrace("replay", "--log", log, *more) for more in ([], ["--json"]))

    assert (for_people.status, for_scripts.status) == (1, 1)
    assert re.search(
        r"pod ns/a +bind.*node n2, cards \[1].* bind.*node n1, cards \[0]", for_people.out
    )
    (difference,) = for_scripts.json["first_divergence"]["differences"]
    assert [difference[side][0]["node"] for side in ("recorded", "remade")] == ["n2", "n1"]


def test_replay_of_a_range(headrace, demo_log):
    def replay(*arguments):
        return headrace("replay", "--log", demo_log, "--json", *arguments)

    early, late = replay("--to", 9).json, replay("--from", 10).json

    assert (early["records"], late["records"]) == (10, LAST_OFFSET - 9)
    assert 0 < early["decisions"] == replay().json["decisions"] - late["decisions"]
    assert "later than --to" in replay("--from", 3, "--to", 2).refusal
    assert f"no offset {LAST_OFFSET + 1}" in replay("--to", LAST_OFFSET + 1).refusal


def test_snapshots_change_no_answer_and_replay_confirms_them(headrace, monkeypatch):
    space_snapshots(monkeypatch, 3000)
    headrace("demo", "--log", "demo.db")
    question = ("state", "--log", "demo.db", "--since", RECLAIMED_AT, "--json")

    answer = headrace(*question).json

    assert re.search(r"\d+ snapshots match", headrace("replay", "--log", "demo.db").out)
    assert "from the snapshot" in headrace("replay", "--log", "demo.db", "--from", 20).out
    tamper("demo.db", "UPDATE snapshot_chunks SET value = 'x'")
    assert headrace(*question).json == answer
    damaged = headrace("replay", "--log", "demo.db")
    assert (damaged.status, "snapshots are damaged" in damaged.out) == (0, True)


def test_unreadable_record_is_shown_passed_over_and_a_fault(headrace, demo_log):
    log_of([Message("Decision", b"\xff")], demo_log)

    replayed = headrace("replay", "--log", demo_log, "--json")

    assert (replayed.status, replayed.json["unreadable"], replayed.json["diverged"]) == (1, 1, 0)
    assert headrace("events", "--log", demo_log).json_lines[-1]["type"] == "Unreadable"
    assert headrace("state", "--log", demo_log, "--json").json["offset"] == LAST_OFFSET + 1


@every_reader
def test_missing_record(headrace, demo_log, command):
    tamper(demo_log, "DELETE FROM log WHERE offset = 1")

    result = headrace(command, "--log", demo_log, *(["--from", 1] if command == "events" else []))

    # To replay it is a fault found, and to the others an unusable input.
    assert (result.status, result.out) == (1 if command == "replay" else 2, "")
    assert ("record 1 is missing" in result.err, result.err.count("\n")) == (True, 1)


@every_reader
def test_record_of_a_newer_format(headrace, command):
    log = log_of([Message("Claimed", b'{"type":"Claimed","version":99}')])

    assert "Upgrade Headrace" in headrace(command, "--log", log).refusal


@every_reader
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("notes.txt", "not a Headrace log"),
        ("empty.db", "not a Headrace log"),
        (".", "is a folder"),
        ("missing.db", "there is no log"),
        pytest.param("x" * 300, "too long", id="long"),
        ("", "not a log's address"),
        ("kafka://no-port", "not a log's address"),
        ("kafka:/one-slash:9092", "not a log's address"),
    ],
)
def test_what_is_no_log_is_refused_and_left_as_it_was(headrace, command, address, cause):
    files = {"notes.txt": "Some notes.\n" * 100, "empty.db": ""}
    for name, text in files.items():
        write(name, text)

    assert cause in headrace(command, "--log", address).refusal
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_time_beyond_any_calendar_is_shown_as_the_last_second():
    assert timestamp(10**30) == "9999-12-31T23:59:59Z"
