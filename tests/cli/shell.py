"""Command lines as help and the manual show them, run through the `headrace` fixture."""

import io
import json
import re
import shlex
import sys
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import typer

from headrace.cli.app import app
from headrace.cli.catalog import Commands

# These never end, or need a cluster.
_SERVING = {"run", "doctor", "ui", "webhook", "shadow"}
_WAITING = {"--ui", "--follow"}


def calls_in(line):
    """The arguments of each `headrace` in the line."""
    starts = r"(?:^|\| |<\(|uv run )(?:\w+=\S+ )*headrace "
    calls = re.findall(starts + r"([^|>]+?)\)?(?=[|>]|$)", line)
    return [shlex.split(each, comments=True) for each in calls]


def parse(line):
    """Raises as the program would for a wrong command, flag or value, but runs nothing."""
    root = typer.Context(typer.main.get_command(app))
    for command, *arguments in calls_in(line):
        Commands.load(command).make_context(command, arguments, root)


def needs_a_server(line):
    return "kafka://" in line or any(
        command in _SERVING or _WAITING & set(arguments) for command, *arguments in calls_in(line)
    )


def run(line, headrace):
    """Require that each command succeeds, and return the results of those that are ours.

    It knows `|`, `>`, `*`, `$(cat FILE)` and `jq -r .FIELD`: a real shell would load Python anew
    for each command.
    """
    line = re.sub(r"\$\(cat (\S+)\)", lambda cat: Path(cat[1]).read_text().strip(), line)
    results, output = [], ""
    for is_pipe, stage in groupby(shlex.split(line, comments=True), "|".__eq__):
        if is_pipe:
            continue
        words, file = list(stage), None
        if words[-2:-1] == [">"]:
            *words, _, file = words
        match words[2:] if words[:2] == ["uv", "run"] else words:
            case ["headrace", *arguments]:
                with patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(output.encode()))):
                    results.append(result := headrace(*_expanded(arguments)))
                assert result.status == 0, f"{line}\n{result.err or result.out}"
                output = result.out
            case ["jq", "-r", field]:
                output = json.loads(output)[field.removeprefix(".")]
            case _:
                raise AssertionError(f"cannot stand in for {words[0]} in: {line}")
        if file:
            Path(file).write_text(output)
    return results


def _expanded(words):
    for word in words:
        yield from ("*" in word and sorted(Path().glob(word))) or [word]
