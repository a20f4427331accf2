import asyncio
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from headrace.cli import logs
from headrace.cli.main import main
from tests.cli.inputs import manifests
from tests.cli.morning import morning_log

FAULTS = Path(__file__).parents[1] / "cases/faults"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        """Fails unless standard output is one document and nothing else."""
        return json.loads(self.out)

    @property
    def json_lines(self):
        assert (self.status, self.err) == (0, "")
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        """The one line with which bad input must be met."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        assert self.err.startswith("headrace: ")
        return self.err


@pytest.fixture(autouse=True)
def _own_folder_and_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("HEADRACE_") or name in ("FORCE_COLOR", "COLUMNS", "PYTHONUNBUFFERED"):
            monkeypatch.delenv(name)


@pytest.fixture
def headrace(monkeypatch, capsys):
    """Runs the entry point in this process, which spares a second of loading each time."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["headrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def on_terminal(headrace, monkeypatch):
    def run(*arguments):
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        return re.sub(r"\x1b\[[0-9;]*m", "", headrace(*arguments).out)

    return run


@pytest.fixture
def demo_log():
    asyncio.run(logs.record("demo.db", morning_log()))
    return "demo.db"


@pytest.fixture
def plan(headrace):
    """Plans manifests, or the fault case of a name. Pods are keyed by their names."""

    def run(*objects):
        file = FAULTS / f"{objects[0]}.yaml" if isinstance(objects[0], str) else manifests(*objects)
        result = headrace("plan", file, "--now", "2026-06-01T12:00:00Z", "--json")
        assert result.status == 0
        made = result.json
        return made | {"pods": {key.partition("/")[2]: pod for key, pod in made["pods"].items()}}

    return run
