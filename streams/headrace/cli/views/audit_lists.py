"""`audit --list`, as a table, JSON or CSV."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import Literal

from headrace.cli.spreadsheets import csv_line
from headrace.cli.terminal import print_json, print_lines, print_table, progress, say
from headrace.clock import timestamp
from headrace.history.audit.listings import (
    Period,
    QueueHours,
    Selection,
    StepRow,
    gpu_hours,
    list_decisions,
)
from headrace.log.interface import Log

MAX_BYTES_IN_MEMORY = 8 * 2**20
# A table is laid out whole, so a long list is several.
ROWS_PER_TABLE = 500

Format = Literal["table", "json", "csv"]
Opening = AbstractAsyncContextManager[Log]


async def print_decisions(
    opening: Opening, period: Period, selection: Selection, form: Format
) -> None:
    # Printed only at the end, so that a failure leaves no list that looks complete.
    with SpooledTemporaryFile(MAX_BYTES_IN_MEMORY, "w+") as spool:
        async with opening as log:
            with progress("Reading") as on_progress:
                async for row in list_decisions(log, period, selection, on_progress):
                    spool.write(f"{json.dumps(row._asdict())}\n")
        spool.seek(0)
        rows = (_cells(json.loads(line).values()) for line in spool)
        if form == "json":
            print_lines(_json_list("decisions", (line.rstrip() for line in spool)))
        elif form == "csv":
            _print_csv(StepRow._fields, rows)
        else:
            _print_pages(rows)


async def print_gpu_hours(
    opening: Opening, period: Period, selection: Selection, form: Format
) -> None:
    async with opening as log:
        with progress("Reading") as on_progress:
            found = await gpu_hours(log, period, selection, on_progress)
    total = round(sum(row.gpu_hours for row in found.queues), 6)
    if form == "json":
        queues = {
            row.queue: {"parent": row.parent, "gpu_hours": row.gpu_hours} for row in found.queues
        }
        ends = {"since_ms": found.since_ms, "until_ms": found.until_ms}
        print_json(ends | {"gpu_hours": total, "queues": queues})
    elif form == "csv":
        _print_csv(QueueHours._fields, map(_cells, found.queues))
    elif found.since_ms is None or found.until_ms is None:
        say("The log has no time in that period.")
    else:
        rows = ((row.queue, row.parent or "", f"{row.gpu_hours:,.2f}") for row in found.queues)
        print_table("GPU-hours", ("Queue", "Parent", "GPU-hours"), rows)
        say(
            f"{total:,.2f} in all, from {timestamp(found.since_ms)} to {timestamp(found.until_ms)}."
        )


def _cells(values: Iterable[object]) -> list[str]:
    return [_cell(value) for value in values]


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6f}"
        case list():
            return "|".join(map(str, value))
    return str(value)


def _print_csv(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print_lines([csv_line(headings)])
    print_lines(map(csv_line, rows))


def _json_list(name: str, items: Iterator[str]) -> Iterator[str]:
    yield f'{{"{name}": ['
    if last := next(items, None):
        for item in items:
            yield f"  {last},"
            last = item
        yield f"  {last}"
    yield "]}"


def _print_pages(rows: Iterator[list[str]]) -> None:
    headings = [name.replace("_", " ").capitalize() for name in StepRow._fields]
    count = 0
    while page := list(islice(rows, ROWS_PER_TABLE)):
        print_table("Decisions, continued" if count else "Decisions", headings, page, tight=True)
        count += len(page)
    say(f"{count:,} step{'s' * (count != 1)}." if count else "No decision matches.")
