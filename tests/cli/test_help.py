"""What a new user meets first: help, its examples, the version and completion."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from headrace.cli import catalog
from headrace.cli.catalog import COMMANDS, Commands, examples_of
from testbed.headrace_run import PROGRAM
from tests.cli import shell
from tests.cli.inputs import EXAMPLES, trace

LOADED = """
import sys
from headrace.cli.app import exit_status_of_command
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    assert exit_status_of_command() == 0
print(*sys.modules, file=sys.stderr)
"""
CLIENTS = {"aiohttp", "aiokafka", "faust", "kubernetes", "matplotlib"}


def loaded_by(*lines):
    result = subprocess.run([sys.executable, "-c", LOADED, *lines], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_listing_the_commands_loads_no_large_library():
    assert loaded_by("--help", "--version").isdisjoint(CLIENTS | {"numpy", "pydantic"})


def test_no_commands_help_loads_a_client_or_the_core():
    assert loaded_by(*(f"{name} --help" for name in COMMANDS)).isdisjoint(CLIENTS | {"numpy"})


def test_help_offers_one_way_to_completion(headrace):
    shown = headrace("--help").out

    assert "--version" in shown
    assert re.findall(r"\S*completion", shown) == ["completion"]


def test_version(headrace):
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]

    assert headrace("--version").out == f"headrace {project['version']}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples_whole_and_they_parse(headrace, name):
    shown = headrace(name, "--help").out

    assert examples_of(name)
    for line in examples_of(name).values():
        assert f"\n    {line}\n" in shown
        assert name in [words[0] for words in shell.calls_in(line)]
        shell.parse(line)


def test_examples_that_need_no_server_work_in_order(headrace):
    Path("examples").symlink_to(EXAMPLES)
    trace()
    lines = [
        line
        for line in catalog.EXAMPLES.values()
        if line.startswith("headrace") and "| source" not in line and not shell.needs_a_server(line)
    ]

    assert len(lines) > len(COMMANDS)
    for line in lines:
        (result,) = shell.run(line, headrace)
        assert (result.err, bool(result.out)) == ("", True), line


def test_every_command_with_a_log_reads_the_kafka_config(headrace):
    named = [n for n in COMMANDS if any("--log" in p.opts for p in Commands.load(n).params)]

    assert {"run", "demo", "trim", "ui"} < set(named)
    for name in named:
        assert "cannot read absent" in headrace(name, "--kafka-config", "absent").refusal


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["replay"]),
        ("demo --po", ["--policy"]),
        ("demo --policy s", ["spread"]),
        ("demo --config absent --ka", ["--kafka-config"]),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        source <(headrace completion bash)
        COMP_WORDS=(headrace {typed}) COMP_CWORD={len(typed.split())}
        _headrace_completion headrace
        echo "${{COMPREPLY[@]}}"
    """
    variables = os.environ | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}

    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=variables)

    assert (result.stdout.split(), result.stderr) == (offered, "")


@pytest.mark.parametrize("name", ["zsh", "fish"])
def test_other_shells_get_an_answer_to_what_their_script_asks(headrace, monkeypatch, name):
    asked = re.search(r"(_HEADRACE_COMPLETE)=(\w+)", headrace("completion", name).out)
    monkeypatch.setenv(*asked.groups())
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", "headrace wh")
    monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")

    assert "what-if" in headrace().out


def test_colour_is_for_terminals_that_want_it(headrace, demo_log, monkeypatch):
    def is_coloured():
        return bool(re.search(r"\x1b\[[0-9;]*3[0-7]m", headrace("state", "--log", demo_log).out))

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" not in headrace("state", "--log", demo_log).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert is_coloured()
    monkeypatch.setenv("NO_COLOR", "1")
    assert not is_coloured()
