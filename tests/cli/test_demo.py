import os
import shlex
import signal
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from headrace import open_log
from headrace.simulation import demo as demo_story
from tests.cli.inputs import write
from tests.docs.pages import DEMO_END_MS


@pytest.fixture(autouse=True)
def _in_the_middle_of_a_month(monkeypatch):
    """A new month would renew the budgets, and the day would go otherwise."""
    monkeypatch.setattr("headrace.cli.commands.demo.now_ms", lambda: DEMO_END_MS)


def test_commands_that_it_suggests_all_work(headrace):
    out = headrace("demo", "--log", "my demo.db").out

    lines = [line for line in out.splitlines() if line.startswith("  headrace ")]
    dashboard, *rest = (shlex.split(line)[1:] for line in lines)
    results = {words[0]: headrace(*words) for words in rest}

    assert dashboard == ["ui", "--log", "my demo.db"]
    assert [each.status for each in results.values()] == [0] * 5
    assert "reproduces the record exactly" in results["what-if"].out
    assert "Reclaimed for job research/finetune" in results["state"].out
    for part in ("Pod vision/sweep-7: pending", "Evicted: vision/sweep-7", "Add 1 node like a100"):
        assert part in results["explain"].out


@pytest.mark.parametrize("policy", ["binpack", "spread", "value"])
def test_it_tells_the_whole_story(headrace, policy):
    out = headrace("demo", "--policy", policy).out

    for part in (
        "Queue vision borrows: it has 16 GPUs, on a quota of 8.",
        "Reclaimed for job research/finetune",
        "Bound 2 pods together to a100-",
        "Bound 6 pods to a10-1, sharing",
        "Bound 6 pods to t4-1",
        "from 1 x 7g.80gb into 7 x 1g.10gb.",
        "Bound 3 pods to mig-1.",
        "Bound 2 pods together to gb200-1, gb200-2, with channel-0, gpu-0, gpu-1, gpu-2, gpu-3",
        "Reserved h100-",
        "Evicted because Reservation launch has started: speech/",
        "Bound 2 pods to h100-",
        "insufficient GPU memory (20000 MiB needed",
    ):
        assert part in out


def test_it_tells_what_happened_and_not_what_was_meant_to(headrace, monkeypatch):
    without_mig = [each for each in demo_story.cluster() if each.name != "mig-1"]
    monkeypatch.setattr("headrace.simulation.demo.cluster", lambda: without_mig)

    out = headrace("demo").out

    assert ("Left 7 pods pending." in out, "Repartitioned card" in out) == (True, False)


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
    assert (replayed["decisions"] > 50, replayed["diverged"]) == (True, 0)
    assert headrace("state", "--log", kafka_url, "--at", 8, "--json").json["offset"] == 8
    assert headrace("events", "--log", kafka_url, "--from", 99).json_lines[0]["offset"] == 99
    assert "already holds a history" in headrace("demo", "--log", kafka_url).refusal
    assert list(Path().iterdir()) == []


def test_ui_opens_the_dashboard_on_its_log(headrace, monkeypatch):
    def browse(url):
        try:
            with build_opener(ProxyHandler({})).open(url) as page:
                pages.append(page.read())
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    pages = []
    monkeypatch.setattr("webbrowser.open", browse)
    monkeypatch.setattr("headrace.cli.commands.ui.DEFAULT_PORT", 0)

    result = headrace("demo", "--ui")

    assert (result.status, b"Headrace" in pages[0]) == (0, True)
    assert result.out.index("Explore it") < result.out.index("The dashboard is at")


def test_its_jobs_succeed_and_the_one_that_no_card_can_hold_asks_for_a_gpu(headrace):
    headrace("demo", "--log", "demo.db")

    jobs = {job["name"]: job for job in open_log("demo.db").jobs(all=True)}

    assert jobs["research/pretrain-0"]["outcome"] == "succeeded"
    assert jobs["speech/train1-0"]["outcome"] == "succeeded"
    assert "deleted" not in {job["outcome"] for job in jobs.values()}
    translate = jobs["serving/translate-0"]
    assert (translate["status"], translate["gpus"], translate["gpu_hours"]) == ("waiting", 1, 0)
