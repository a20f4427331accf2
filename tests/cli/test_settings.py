"""Flags, variables, --config and mistakes in them."""

import pytest
import typer

from headrace.cli.app import app
from headrace.cli.catalog import Commands
from headrace.cli.options import MAX_CONFIG_BYTES
from testbed.manifests import node, pod
from tests.cli.inputs import EXAMPLE, manifests, write


@pytest.fixture
def served(headrace):
    """The scheduler names that a plan with these arguments serves."""
    names = ("headrace", "flag", "variable", "file")
    file = manifests(node("n1"), *(pod(name, scheduler=name) for name in names))

    def run(*arguments):
        pods = headrace("plan", file, "--json", *arguments).json["pods"]
        return {name for name in names if pods[f"default/{name}"]["outcome"] == "bind"}

    return run


def test_flag_wins_over_variable_over_file_over_default(served, monkeypatch):
    config = ("--config", write("c.yaml", "scheduler-name: file"))

    assert served() == {"headrace"}
    assert served(*config) == {"file"}
    monkeypatch.setenv("HEADRACE_SCHEDULER_NAME", "variable")
    assert served(*config) == {"variable"}
    assert served("--scheduler-name", "flag", *config) == {"flag"}


def test_repeatable_option_in_each_form(served, monkeypatch):
    both = {"flag", "file"}

    assert served("--scheduler-name", "flag", "--scheduler-name", "file") == both
    assert served("--config", write("c.yaml", "scheduler_name: [flag, file]")) == both
    monkeypatch.setenv("HEADRACE_SCHEDULER_NAME", "flag,file")
    assert served() == both


def test_one_file_serves_every_command(headrace, demo_log, monkeypatch):
    config = write("c.yaml", f"log: {demo_log}\njson: true\nat: 4\nfrom: 22\npolicy: spread")
    monkeypatch.setenv("HEADRACE_CONFIG", config)

    assert headrace("state").json["offset"] == 4
    assert headrace("events").json_lines[0]["offset"] == 22
    monkeypatch.setenv("HEADRACE_JSON", "false")
    assert headrace("state").out.startswith("At offset 4")


@pytest.mark.parametrize("name", ["2.10", "007", "no", "1e3", "1_0"])
def test_values_in_the_file_stay_as_they_were_typed(headrace, name):
    file = manifests(node("n1"), pod("a", scheduler=name))
    config = write("c.yaml", f"scheduler-name: {name}\nhami-scoring: 2.10\njson: yes\nnow:")

    assert headrace("plan", file, "--config", config).json["pods"]["default/a"]["outcome"] == "bind"


def test_every_option_has_its_variable():
    for name in typer.main.get_command(app).commands:
        for parameter in Commands.load(name).params:
            if (flag := parameter.opts[0]).startswith("--"):
                assert parameter.envvar == "HEADRACE_" + flag[2:].upper().replace("-", "_")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("polcy: spread", "Did you mean policy?"),
        ("policy: tightest", "'tightest' is not one of"),
        ("policy: [spread]", "takes a plain value"),
        ("policy: spread\npolicy: binpack", "line 2"),
        ("usage-window: 1d\nusage_window: 2d", "sets usage-window twice"),
        ("policy=spread", "not one YAML mapping"),
        ("policy: 'spread", "not valid YAML"),
        ("config: other.yaml", "no setting"),
        pytest.param("#" * (MAX_CONFIG_BYTES + 1), "over the limit", id="huge"),
    ],
)
def test_bad_config(headrace, content, cause):
    assert cause in headrace("plan", EXAMPLE, "--config", write("c.yaml", content)).refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan", "FILE"),
        ("plan x --config missing.yaml", "cannot read missing.yaml"),
        ("state", "Missing option '--log'. See `headrace state --help`."),
        ("state --log", "requires an argument"),
        ("stat", "state"),
        ("demo --polcy spread", "--policy"),
        ("events --log x --from -1", "--from"),
        (f"events --log x --from {10**30}", "--from"),
    ],
)
def test_bad_usage(headrace, arguments, cause):
    assert cause in headrace(*arguments.split()).refusal


@pytest.mark.parametrize(("arguments", "status"), [((), 2), (("--help",), 0), (("-h",), 0)])
def test_help_describes_each_command_in_full(headrace, arguments, status):
    result = headrace(*arguments)

    commands = result.out.partition("Commands:")[2]
    assert (result.status, "replay" in commands, "..." in commands) == (status, True, False)


@pytest.mark.parametrize("name", ["gpu\udcff", "gpu\u200b"])
def test_a_name_with_bytes_that_cannot_be_seen_is_refused(headrace, name):
    assert "is not a name" in headrace("plan", EXAMPLE, "--scheduler-name", name).refusal


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--mps-config-map", "configs"),
        ("--mps-config-map", "nos/configs/more"),
        ("--reservation-namespace", "Held Cards"),
        ("--reservation-namespace", ""),
    ],
)
def test_an_agents_object_that_cannot_exist_is_refused_at_the_start(headrace, flag, value):
    assert flag in headrace("doctor", "--log", "log.db", "--role", "allocator", flag, value).refusal
