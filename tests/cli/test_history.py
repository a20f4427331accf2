"""`events`, `state` and `replay`."""

from pathlib import Path

import pytest

from headrace.clock import timestamp
from headrace.log.interface import Message
from headrace_schemas import WatchLost
from tests.cli.inputs import log_of, tamper, write
from tests.core.fold.stories import cluster, node

every_reader = pytest.mark.parametrize("command", ["events", "state", "replay"])


def test_events_cover_every_record_in_order(headrace, demo_log):
    events = headrace("events", "--log", demo_log).json_lines

    offsets = [each["offset"] for each in events]
    records = headrace("replay", "--log", demo_log, "--json").json["records"]
    assert (offsets, set(offsets)) == (sorted(offsets), set(range(records)))
    assert {"Claimed", "ObjectUpserted", "Decision"} <= {each["type"] for each in events}


@pytest.mark.parametrize("start", [4, 17, 18, 2**63 - 1])
def test_events_from_an_offset(headrace, demo_log, start):
    everything = headrace("events", "--log", demo_log).json_lines

    tail = headrace("events", "--log", demo_log, "--from", start).json_lines

    assert tail == [each for each in everything if each["offset"] >= start]


def test_state_has_nodes_with_cards_and_pods_and_queues(headrace, demo_log):
    state = headrace("state", "--log", demo_log, "--pool", "default", "--json").json

    assert [card["pods"] for card in state["nodes"]["t4-1"]["cards"]] == [["serving/chat-0"], []]
    assert state["pods"]["serving/chat-2"]["reason"] == "NoNodeFits"
    assert state["queues"]["default"]["allocated"]["gpu"] == 26


def test_state_at_an_offset_and_at_its_time(headrace, demo_log):
    def at(moment):
        return headrace("state", "--log", demo_log, "--at", moment, "--json").json

    stages = [at(offset)["pods"]["research/loader-0"]["stage"] for offset in (4, 5, 6)]

    assert stages == ["pending", "reserved", "bound"]
    assert at(timestamp(at(4)["time_ms"])) == at(6)


def test_state_since_gives_only_the_rows_that_changed(headrace, demo_log):
    changes = headrace("state", "--log", demo_log, "--since", 14, "--json").json

    assert changes["nodes"]["a100-1"]["pods"] == ["research/finetune-0"]
    assert changes["since"]["nodes"]["a100-1"]["pods"] == ["research/pretrain-0"]
    assert list(changes["nodes"]) == ["a100-1"]
    assert changes["pods"]["research/pretrain-0"] is None


def test_state_since_for_people(headrace, demo_log):
    def since(*arguments):
        return " ".join(headrace("state", "--log", demo_log, "--since", *arguments).out.split())

    assert "research/pretrain-0 bound on a100-1 absent" in since(14)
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
        (("--at", 18), "no offset 18"),
        (("--at", -1), "or give an offset"),
        (("--at", "9" * 5000), "or give an offset"),
        (("--at", "2026-01-15"), "with a zone"),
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

    assert (result.status, result.json["decisions"], result.json["diverged"]) == (0, 5, 0)
    assert "covers the last 2" in headrace("replay", "--log", demo_log).out


@pytest.mark.parametrize(
    ("old", "new", "explanation"),
    [
        ('"priority":100', '"priority":101', "altered, dropped or inserted"),
        ('"engine_version":', '"engine_version":9', "Another version of the engine"),
    ],
)
def test_replay_of_an_edited_log_finds_a_fault(headrace, demo_log, old, new, explanation):
    tamper(demo_log, f"UPDATE log SET value = replace(CAST(value AS TEXT), '{old}', '{new}')")

    for_scripts = headrace("replay", "--log", demo_log, "--json")
    for_people = headrace("replay", "--log", demo_log)

    assert for_scripts.status == for_people.status == 1
    assert for_scripts.json["diverged"] > 0
    assert explanation in for_people.out


def test_unreadable_record_is_shown_passed_over_and_a_fault(headrace, demo_log):
    log_of([Message("Decision", b"\xff")], demo_log)

    replayed = headrace("replay", "--log", demo_log, "--json")

    assert (replayed.status, replayed.json["unreadable"], replayed.json["diverged"]) == (1, 1, 0)
    assert headrace("events", "--log", demo_log).json_lines[-1]["type"] == "Unreadable"
    assert headrace("state", "--log", demo_log, "--json").json["offset"] == 18


@every_reader
def test_missing_record(headrace, demo_log, command):
    tamper(demo_log, "DELETE FROM log WHERE offset = 0")

    assert "record 0 is missing" in headrace(command, "--log", demo_log).refusal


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
