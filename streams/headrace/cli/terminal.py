"""Printing tables, JSON, CSV and log lines. Text from the cluster is never read as markup."""

import csv
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, TypeVar

import typer
from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from headrace.errors import HeadraceError

# In a pipe, a row stays on one line for grep.
PIPE_WIDTH = 100_000
# What a shell reports of any other program whose reader has left.
PIPE_CLOSED = 128 + signal.SIGPIPE

Cell = str | Text | Table
OnProgress = Callable[[int, int], None]

_FORMULA_STARTS = ("=", "+", "-", "@")
BLOCK_ROWS = 1000
# Fitting the columns to the terminal takes half a millisecond for each row.
MAX_FITTED_ROWS = 200
_Row = TypeVar("_Row")


def print_lines(lines: Iterable[str]) -> None:
    print_bytes(line.encode(sys.stdout.encoding, "replace") for line in lines)


def print_bytes(lines: Iterable[bytes]) -> None:
    """All standard output goes through here, so that a failed write is met in one place."""
    try:
        for line in lines:
            sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(PIPE_CLOSED) from None
        raise HeadraceError(
            f"cannot write the output: {error.strerror}", "Free some space, or send it elsewhere."
        ) from None


def _show(content: RenderableType, *, soft_wrap: bool = False) -> None:
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as drawn:
        console.print(content, soft_wrap=soft_wrap)
    print_lines(line.rstrip() for line in drawn.get().splitlines())


def inert(text: str) -> str:
    """Spell out whatever could move the cursor, change colours or start a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def rounded(number: float, decimals: int) -> str:
    digits = f"{number:.{decimals}f}"
    return digits.rstrip("0").rstrip(".") if decimals else digits


def length(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{whole_seconds:02}s"


def styled(text: str, style: str) -> Text:
    return Text(inert(text), style)


def say(text: str = "", style: str = "") -> None:
    _show(styled(text, style), soft_wrap=True)


def complain(text: str) -> None:
    print(f"headrace: {inert(text)}", file=sys.stderr)


def print_json(document: object) -> None:
    print_lines([json.dumps(document, indent=2)])


def print_table(
    title: str,
    headings: Sequence[str | Column],
    rows: Iterable[Sequence[Cell]],
    *,
    tight: bool = False,
) -> None:
    if not (cells := list(rows)):
        return
    say(title, "bold")
    lines: list[Any] = [headings, *cells]
    if len(cells) > MAX_FITTED_ROWS and all(isinstance(c, str | Text) for c in chain(*lines)):
        _show_aligned(lines, gap=2 if tight else 3)
    else:
        columns = (Column(c, overflow="fold") if isinstance(c, str) else c for c in headings)
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.padding = (0, 1, 0, 0) if tight else (0, 1)
        for row in cells:
            table.add_row(*(styled(cell, "") if isinstance(cell, str) else cell for cell in row))
        _show(table)
    say()


def _show_aligned(rows: Sequence[Sequence[str | Text]], gap: int) -> None:
    """Headings and rows as a table has them, but a line that is too wide is left to wrap."""
    texts = [[inert(c) if isinstance(c, str) else c.plain for c in row] for row in rows]
    widths = [max(map(cell_len, column)) + gap for column in zip(*texts, strict=True)]
    lines = ["".join(map(set_cell_size, row, widths)).rstrip() for row in texts]
    lines.insert(1, box.SIMPLE_HEAD.head_row_horizontal * (sum(widths) - gap))
    if not sys.stdout.isatty():
        print_lines(lines)
        return
    drawn = [Text(lines[0], "bold"), Text(lines[1][: Console().width])]
    for row, plain in zip(rows[1:], texts[1:], strict=True):
        drawn.append(line := Text())
        for cell, text, width in zip(row, plain, widths, strict=True):
            line.append(text if isinstance(cell, str) else cell).append(
                " " * (width - cell_len(text))
            )
        line.rstrip()
    _show(Text("\n").join(drawn), soft_wrap=True)


@contextmanager
def progress(label: str | None) -> Iterator[OnProgress]:
    """Yields a function of the amount done and the total. Needs a terminal and a label to show."""
    errors = Console(stderr=True)
    is_shown = label and errors.is_terminal
    with Progress(console=errors, transient=True, disable=not is_shown) as bar:
        task = bar.add_task(label or "", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def as_text(cell: str) -> str:
    """A spreadsheet would otherwise run a name such as =SUM(A1) as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def csv_line(cells: Iterable[str]) -> str:
    """For standard output, which may be a terminal."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(as_text(inert(cell)) for cell in cells)
    return line.getvalue()


def blocks_of(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Long output is made and written by blocks, which is quick and takes little memory."""
    rest = iter(rows)
    return iter(lambda: list(islice(rest, BLOCK_ROWS)), [])


def csv_lines(rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """As `csv_line`, in blocks of lines. Numbers stay numbers, and None is an empty cell."""
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="")
    for block in blocks_of(rows):
        # Most of the texts come many times.
        texts = {c: as_text(inert(c)) for c in {*chain(*block)} if isinstance(c, str)}
        if any(cell != text for cell, text in texts.items()):
            block = [[texts.get(cell, cell) for cell in row] for row in block]
        writer.writerows(block)
        yield "\n".join(lines)
        lines.clear()


def log_to_stderr(form: str = "text", *, verbose: bool = False) -> None:
    """`verbose` adds the libraries' own lines, in the same form."""
    import structlog
    from structlog.typing import Processor

    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    rendering: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if form == "json"
        # Values are quoted, since they hold the cluster's text.
        else [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
                repr_native_str=True,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    )
    structlog.configure(
        processors=[*stamps, *rendering], logger_factory=structlog.PrintLoggerFactory(sys.stderr)
    )
    if verbose:
        formatter, handler = structlog.stdlib.ProcessorFormatter, logging.StreamHandler()
        handler.setFormatter(
            formatter(
                foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
                processors=[formatter.remove_processors_meta, *rendering],
            )
        )
        logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
