"""The manual names the options that the program has, with their defaults."""

import re

import pytest

from headrace.cli.catalog import COMMANDS, Commands
from tests.cli.inputs import EXAMPLES, write
from tests.docs.pages import PAGES, ROOT, spans

DOCS = ROOT / "docs"
CONFIGURATION = (DOCS / "configuration.md").read_text()


def defaults_of(command):
    def spelled(default):
        return str(default).lower() if isinstance(default, bool) else str(default or "")

    return {each.opts[0]: spelled(each.default) for each in Commands.load(command).params}


def documented(command):
    """A table headed `Option of NAME` is for that command alone."""
    defaults = {"--config": ""}
    for only, rows in re.findall(r"\| Option(?: of `(.+?)`)? \|.*\n((?:\|.*\n)+)", CONFIGURATION):
        if only in ("", command):
            for _, flags, default, *_ in (row.split("|") for row in rows.splitlines()):
                defaults |= dict.fromkeys(re.findall(r"`(--.+?)`", flags), default.strip(" `"))
    return defaults


@pytest.mark.parametrize("command", ["run", "doctor", "ui", "webhook", "trim"])
def test_every_setting_is_there_with_its_default(command):
    actual = {flag: default for flag, default in defaults_of(command).items() if flag != "--json"}

    assert {flag: documented(command).get(flag) for flag in actual} == actual


@pytest.mark.parametrize("page", ["commands.md", "configuration.md"])
def test_every_option_that_it_names_exists(page):
    options = [each for command in COMMANDS for each in Commands.load(command).params]
    existing = {"--help"}.union(*((*each.opts, *each.secondary_opts) for each in options))

    assert set(re.findall(r"--[a-z][a-z-]+", (DOCS / page).read_text())) <= existing


@pytest.mark.parametrize("page", PAGES)
def test_a_command_is_shown_only_with_its_own_options(page):
    shown = re.findall(
        r"^(?:uv run )?headrace ([a-z][a-z-]*)([^|\n]*)", "\n".join(spans(page)), re.M
    )

    for command, rest in shown:
        assert command in COMMANDS
        own = {flag for p in Commands.load(command).params for flag in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[a-z][a-z-]+", rest)) <= own | {"--help"}, command


def test_every_command_is_listed():
    table = (DOCS / "commands.md").read_text().split("\n\n")[1]

    assert set(re.findall(r"(?:\| |, )`([a-z-]+)", table)) == set(COMMANDS)


def test_the_sample_file_is_read(headrace):
    sample = write("c.yaml", re.search(r"```yaml\n(.*?)```", CONFIGURATION, re.S)[1])

    def outcomes(*options):
        pods = headrace("plan", EXAMPLES / "queues.yaml", "--json", *options).json["pods"]
        return {each["outcome"] for each in pods.values()}

    assert ("evict" in outcomes(), "evict" in outcomes("--config", sample)) == (True, False)
