"""Each page's commands work in order. The demo's log stands in for a live cluster's."""

import json
import re
import shutil
from pathlib import Path

import pytest

from headrace.manifests.cluster import read_cluster
from testbed.manifests import node, pod
from testbed.sharing import queue
from tests.cli import shell
from tests.cli.inputs import write
from tests.docs.pages import (
    DEMO_END_MS,
    PAGES,
    ROOT,
    WALK_THROUGHS,
    blocks,
    not_printed,
    shell_lines,
    steps,
)

LIVE_LOG = "live.db"
ON_THE_DEMO = [page for page in PAGES if page not in WALK_THROUGHS]
# What a reader would have put in, as patterns.
STAND_INS = {
    r" \[--[^]]*\]": "",
    r"--log (L|LOG)\b": f"--log {LIVE_LOG}",
    r"NAMESPACE/(NAME|POD)": "vision/sweep-7",
    r"--from \d{4,}": "--from 100",
    r"--keep \d+d": "--keep 2h",
    r"--since [\d-]+T00": "--since 2026-01-15T14",
}


@pytest.fixture
def folder(played, monkeypatch):
    for command in ("demo", "plan"):
        monkeypatch.setattr(f"headrace.cli.commands.{command}.now_ms", lambda: DEMO_END_MS)
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(played, LIVE_LOG)
    shutil.copy(played, "headrace-demo.db")
    write("devices.json", json.dumps({"apiVersion": "v1", "kind": "List", "items": []}))
    write("cluster.json", json.dumps([node("n1"), pod("train", scheduler="kai-scheduler")]))
    write("storage.json", json.dumps({"apiVersion": "v1", "kind": "List", "items": []}))
    write("queues.yaml", json.dumps(queue("vision", "science", quota=16)))


def filled_in(line):
    for pattern, replacement in STAND_INS.items():
        line = re.sub(pattern, replacement, line)
    return line


def calls_of(page):
    return [filled_in(line) for line in shell_lines(page) if shell.calls_in(filled_in(line))]


def manifests(page):
    return [text for language, text in blocks(page) if language == "yaml" and "apiVersion:" in text]


def transcripts(page):
    return [
        step
        for language, text in blocks(page)
        if language != "sh"
        for step in steps(language, text)
    ]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in ON_THE_DEMO if calls_of(page)])
def test_commands_succeed_in_order_or_parse_if_they_need_a_server(page, reader):
    lines = calls_of(page)

    for line in lines:
        shell.parse(line)
        on_file = re.sub(r"kafka://\S+", LIVE_LOG, line)
        # Only Kafka has further pools.
        needs_pools = re.search(r"--pool (?!default)", line)
        if not (shell.needs_a_server(on_file) or needs_pools or line.startswith("kubectl")):
            assert all(result.out for result in shell.run(on_file, reader)), line


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in ON_THE_DEMO if transcripts(page)])
def test_each_line_of_a_transcript_is_printed(page, reader):
    for typed, shown in transcripts(page):
        assert not_printed(shown, shell.run(typed, reader)[-1].out) == []


@pytest.mark.usefixtures("folder")
def test_the_python_examples_print_what_is_shown(capsys):
    found = blocks("docs/python.md")
    assert [language for language, _ in found] == ["python", "text"] * 2

    for (_, program), (_, shown) in zip(found[::2], found[1::2], strict=True):
        exec(program, {})
        assert not_printed(shown.splitlines(), capsys.readouterr().out) == []


@pytest.mark.parametrize("page", [page for page in PAGES if manifests(page)])
def test_whole_manifests_have_no_unknown_fields_or_bad_values(page):
    for text in manifests(page):
        found = read_cluster([str(write("shown.yaml", text))], DEMO_END_MS)

        assert found.problems == []
        assert [note for note in found.notes if "unknown field" in note] == []


def test_every_page_is_in_the_index():
    linked = re.findall(r"\]\(([\w/-]+\.md)", (ROOT / "docs/README.md").read_text())

    assert {f"docs/{name}" for name in linked} == set(PAGES[2:]) - {"docs/README.md"}


def test_the_readme_leads_from_the_demo_to_an_explanation():
    commands = [words[0] for line in calls_of("README.md") for words in shell.calls_in(line)]

    assert commands.index("demo") < commands.index("explain")
