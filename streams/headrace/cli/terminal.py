"""Printing. Names and messages come from the cluster, so they are never read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

# In a pipe, a row stays on one line for grep.
PIPE_WIDTH = 100_000

Cell = str | Text


def console() -> Console:
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def inert(text: str) -> str:
    """Spell out whatever could move the cursor, change colours or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def styled(text: str, style: str) -> Text:
    return Text(inert(text), style)


def say(text: str = "", style: str = "") -> None:
    console().print(styled(text, style), soft_wrap=True)


def complain(text: str) -> None:
    print(f"headrace: {inert(text)}", file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(styled(cell, "") if isinstance(cell, str) else cell for cell in row))
    if table.row_count:
        say(title, "bold")
        console().print(table)
        say()


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the amount done and the total. Shown only on a terminal."""
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
