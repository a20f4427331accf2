"""Each page's commands work in order. The demo's log stands in for a live cluster's."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from headrace.cli.commands.simulation import demo
from headrace.clock import to_ms
from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.cli import shell
from tests.cli.inputs import write
from tests.docs.pages import PAGES, ROOT, blocks, shell_lines
from tests.history.stored import space_snapshots

# The manual's times are those of a demo that was played then.
NOW_MS = to_ms(datetime.fromisoformat("2026-01-15T19:00:00Z"))
LIVE_LOG = "live.db"
# What a reader would have put in, as patterns.
STAND_INS = {
    r" \[--[^]]*\]": "",
    r"--log (L|LOG)\b": f"--log {LIVE_LOG}",
    r"NAMESPACE/(NAME|POD)": "vision/sweep-7",
    r"--from \d{4,}": "--from 100",
    r"--keep \d+d": "--keep 2h",
    r"--since [\d-]+T00": "--since 2026-01-15T10",
}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """With snapshots close enough together for `trim` to have work."""
    log = tmp_path_factory.mktemp("demo") / LIVE_LOG
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.cli.commands.simulation.now_ms", lambda: NOW_MS)
        space_snapshots(patch, 20_000)
        demo(str(log))
    return log


@pytest.fixture
def folder(played, monkeypatch):
    monkeypatch.setattr("headrace.cli.commands.simulation.now_ms", lambda: NOW_MS)
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(played, LIVE_LOG)
    write("cluster.json", json.dumps([node("n1"), pod("train", scheduler="kai-scheduler")]))
    write("storage.json", json.dumps({"apiVersion": "v1", "kind": "List", "items": []}))
    write("queues.yaml", json.dumps(queue("vision", "science", quota=16)))


def filled_in(line):
    for pattern, replacement in STAND_INS.items():
        line = re.sub(pattern, replacement, line)
    return line


def calls_of(page):
    return [filled_in(line) for line in shell_lines(page) if shell.calls_in(filled_in(line))]


def transcripts(page):
    return [text.splitlines() for _, text in blocks(page) if text.startswith("$ ")]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if calls_of(page)])
def test_commands_succeed_in_order_or_parse_if_they_need_a_server(page, headrace):
    lines = calls_of(page)
    if not any(re.search(r"headrace demo *(#|$)", line) for line in lines):
        shutil.copy(LIVE_LOG, "headrace-demo.db")

    for line in lines:
        shell.parse(line)
        on_file = re.sub(r"kafka://\S+", LIVE_LOG, line)
        # Only Kafka has further pools.
        needs_pools = re.search(r"--pool (?!default)", line)
        if not (shell.needs_a_server(on_file) or needs_pools or line.startswith("kubectl")):
            assert all(result.out for result in shell.run(on_file, headrace)), line


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if transcripts(page)])
def test_each_line_of_a_transcript_is_printed(page, headrace):
    shutil.copy(LIVE_LOG, "headrace-demo.db")

    for typed, *shown in transcripts(page):
        printed = " ".join(shell.run(typed.removeprefix("$ "), headrace)[-1].out.split())
        assert [line for line in shown if " ".join(line.split()) not in printed] == []


def test_the_readme_leads_from_the_demo_to_an_explanation():
    commands = [words[0] for line in calls_of("README.md") for words in shell.calls_in(line)]

    assert commands.index("demo") < commands.index("explain")
