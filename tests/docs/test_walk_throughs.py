"""The pages that are followed from top to bottom: each manifest is applied, and each output shown
is printed."""

import re
import shlex
from datetime import datetime
from pathlib import Path

import pytest

from headrace.clock import to_ms
from tests.cli import shell
from tests.docs.cluster import Cluster
from tests.docs.pages import ROOT, WALK_THROUGHS, blocks, not_printed, steps

START_MS = to_ms(datetime.fromisoformat("2026-06-01T08:59:00Z"))
LOG = "cluster.db"
# These act on an installation, which the tests of the chart have.
LEFT_OUT = ("helm ", "alias ", "uv sync", "source ")


@pytest.mark.parametrize("page", WALK_THROUGHS)
def test_a_reader_who_follows_the_page_sees_what_it_shows(page, reader, monkeypatch):
    Path("examples").symlink_to(ROOT / "examples")
    cluster = Cluster(Path(LOG), START_MS)
    cluster.kubectl("apply", "-f", str(ROOT / "deploy/priority-classes.yaml"))
    cluster.kubectl("apply", "-f", "examples/manual/nodes.yaml")
    saved, used = set(), set()

    def run(line):
        # The plugin prints what the command does.
        if line.startswith("kubectl headrace "):
            line = f"{line.removeprefix('kubectl ')} --log {LOG}"
        words = shlex.split(line, comments=True)
        used.update(words)
        if line.startswith("export HEADRACE_LOG="):
            return monkeypatch.setenv("HEADRACE_LOG", LOG) or ""
        if line.startswith(LEFT_OUT) or not words:
            return ""
        if words[0] == "kubectl":
            return cluster.kubectl(*words[1:]) or ""
        shell.parse(line)
        return "" if shell.needs_a_server(line) else shell.run(line, reader)[-1].out

    missing = []
    for language, text in blocks(page):
        if language == "yaml":
            saved.add(name := re.match(r"# (\S+\.yaml)\n", text)[1])
            Path(name).write_text(text)
        for typed, shown in steps(language, text):
            printed = run(typed)
            missing += [(typed, line) for line in not_printed(shown, printed)]

    assert missing == []
    assert saved <= used
