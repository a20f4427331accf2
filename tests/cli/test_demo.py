import shlex
from pathlib import Path

from tests.cli.inputs import GANG_BOUND_AT, LAST_OFFSET, RECLAIMED_AT, write


def test_commands_that_it_suggests_all_work(headrace):
    out = headrace("demo", "--log", "my demo.db").out

    suggested = [shlex.split(line) for line in out.splitlines() if line.startswith("  headrace ")]

    assert [headrace(*words[1:]).status for words in suggested] == [0] * 6


def test_gang_reclaims_and_its_victims_come_back_pending(headrace, demo_log):
    before, after = (
        headrace("state", "--log", demo_log, "--at", offset, "--json").json["pods"]
        for offset in (RECLAIMED_AT, GANG_BOUND_AT)
    )

    victims = [key for key, pod in before.items() if pod["stage"] == "terminating"]
    assert [key.partition("-")[0] for key in victims] == ["vision/sweep"] * 4
    assert {after[key]["stage"] for key in victims} == {"pending"}
    for worker in ("research/finetune-0", "research/finetune-1"):
        assert (before[worker]["stage"], after[worker]["stage"]) == ("waiting", "bound")


def test_second_run_leaves_a_second_log_and_the_first_as_it_was(headrace):
    headrace("demo")
    first = Path("headrace-demo.db").read_bytes()

    again = headrace("demo")

    assert (again.status, "--log headrace-demo-2.db" in again.out) == (0, True)
    assert Path("headrace-demo.db").read_bytes() == first
    left = {path.name.removesuffix(".lock") for path in Path().iterdir()}
    assert left == {"headrace-demo.db", "headrace-demo-2.db"}


def test_it_never_writes_over_a_history_or_another_file(headrace, demo_log):
    write("notes.txt", "Some notes.\n" * 100)
    before = {name: Path(name).read_bytes() for name in (demo_log, "notes.txt")}

    assert "already holds a history" in headrace("demo", "--log", demo_log).refusal
    assert "not a Headrace log" in headrace("demo", "--log", "notes.txt").refusal
    assert {name: Path(name).read_bytes() for name in before} == before


def test_log_that_cannot_be_made(headrace):
    assert "missing/demo.db" in headrace("demo", "--log", "missing/demo.db").refusal
    assert "not a log's address" in headrace("demo", "--log", "").refusal


def test_on_kafka(headrace, kafka_url):
    assert "has no topic" in headrace("state", "--log", kafka_url).refusal

    assert headrace("demo", "--log", kafka_url).status == 0

    replayed = headrace("replay", "--log", kafka_url, "--json").json
    assert (replayed["decisions"], replayed["diverged"]) == (6, 0)
    assert headrace("state", "--log", kafka_url, "--at", 8, "--json").json["offset"] == 8
    last = headrace("events", "--log", kafka_url, "--from", LAST_OFFSET).json_lines
    assert [each["type"] for each in last] == ["BindSucceeded"] * 4
    assert "already holds a history" in headrace("demo", "--log", kafka_url).refusal
    assert list(Path().iterdir()) == []
