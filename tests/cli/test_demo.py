import shlex
from pathlib import Path

from tests.cli.inputs import write


def test_commands_that_it_suggests_all_work(headrace):
    out = headrace("demo", "--log", "my demo.db").out

    suggested = [shlex.split(line) for line in out.splitlines() if line.startswith("  headrace ")]

    assert [headrace(*words[1:]).status for words in suggested] == [0, 0, 0]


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
    assert (replayed["decisions"], replayed["diverged"]) == (5, 0)
    assert headrace("state", "--log", kafka_url, "--at", 8, "--json").json["offset"] == 8
    assert headrace("events", "--log", kafka_url, "--from", 17).json["type"] == "BindSucceeded"
    assert "already holds a history" in headrace("demo", "--log", kafka_url).refusal
    assert list(Path().iterdir()) == []
