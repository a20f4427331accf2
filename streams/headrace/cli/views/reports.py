"""Jobs and GPU-hours, for people and for programs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from pydantic_core import to_json
from rich.table import Column

from headrace.cli.terminal import (
    blocks_of,
    csv_lines,
    length,
    print_bytes,
    print_lines,
    print_table,
    rounded,
    say,
)

# Of each table. Drawing one takes about a second for each thousand.
MAX_ROWS_SHOWN = 500

Row = dict[str, Any]


def print_rows(name: str, rows: Iterable[Row]) -> None:
    """One JSON document, with a line for each block of rows."""

    def lines() -> Iterator[bytes]:
        yield b'{"%s":[' % name.encode()
        for index, block in enumerate(blocks_of(rows)):
            yield b"," * (index > 0) + to_json(block, ensure_ascii=True)[1:-1]
        yield b"]}"

    print_bytes(lines())


def print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    print_lines(csv_lines(chain([columns], map(itemgetter(*columns), rows))))


def print_jobs(rows: list[Row], *, with_ended: bool, ended_before: int = 0) -> None:
    """`ended_before` counts the jobs that ended before these, and have no rows."""
    for whole in (row for row in rows if len(row.get("jobs", ())) > 1):
        counts = Counter(part["outcome"] or part["status"] for part in whole["jobs"])
        parts = ", ".join(f"{count} {what}" for what, count in counts.items())
        say(f"{whole['name']}: {parts}. {whole['gpu_hours']:,.2f} GPU-hours in all.", "bold")
        say()
    rows = [part for row in rows for part in row.get("jobs", [row])]
    pools = ["pool"] if len({row["pool"] for row in rows}) > 1 else []
    tables = {
        "waiting": ("position", "gpus", "wait_s", "expected_start", "reason"),
        "running": ("gpus", "started", "wait_s", "gpu_hours"),
        "ended": ("gpus", "submitted", "started", "ended", "wait_s", "gpu_hours", "outcome"),
    }
    for status, own in tables.items():
        found = [row for row in rows if row["status"] == status]
        shown = found[-MAX_ROWS_SHOWN:] if status == "ended" else found[:MAX_ROWS_SHOWN]
        wanted = ("name", *pools, "queue", "owner", *own)
        columns = [name for name in wanted if any(row[name] is not None for row in shown)]
        title = "Waiting, in serving order" if status == "waiting" else status.capitalize()
        cells = ([_cell(name, row[name]) for name in columns] for row in shown)
        print_table(title, [_heading(name) for name in columns], cells)
        if more := len(found) - len(shown) + ended_before * (status == "ended"):
            say(f"{more:,} more are {status}. Narrow them down, or give --csv.", "yellow")
    if not rows:
        say("No jobs." if with_ended else "No job waits or runs. --all lists those that ended.")


def print_usage(columns: list[str], rows: list[Row]) -> None:
    """A parent queue gets a line of its own, which includes its children."""
    if not rows:
        say("No GPU was used in that period.")
        return
    figures, total = ("gpu_hours", "evicted_gpu_hours"), sum(row["gpu_hours"] for row in rows)
    if columns[0] == "queue":
        rows = _with_parents(rows, figures)
    shown = rows[:MAX_ROWS_SHOWN]
    cells = ([_cell(name, row.get(name, "")) for name in (*columns, *figures)] for row in shown)
    print_table("GPU-hours", [_heading(name) for name in (*columns, *figures)], cells)
    if more := len(rows) - len(shown):
        say(f"There are {more:,} more rows. Narrow them down, or give --csv.", "yellow")
    say(f"{total:,.2f} GPU-hours in all.")


def _with_parents(rows: list[Row], figures: Sequence[str]) -> list[Row]:
    sums: dict[tuple[str, ...], Counter[str]] = {}
    lines: list[tuple[tuple[str, ...], bool, Row]] = []
    for row in rows:
        path = tuple(row["queue_path"].split("/"))
        lines.append((path, True, row | {"queue": "  " * (len(path) - 1) + row["queue"]}))
        for depth in range(1, len(path) + 1):
            sums.setdefault(path[:depth], Counter()).update({name: row[name] for name in figures})
    for path in {path[:-1] for path in sums} - {()}:
        name = f"{'  ' * (len(path) - 1)}{path[-1]}, with its children"
        lines.append((path, False, {"queue": name, **sums[path]}))
    return [row for *_, row in sorted(lines, key=lambda line: line[:2])]


_HEADINGS = {
    "name": "Job",
    "gpus": "GPUs",
    "wait_s": "Wait",
    "gpu_hours": "GPU-hours",
    "evicted_gpu_hours": "Of those, evicted",
}
_NUMBERS = ("position", "gpus", "wait_s", "gpu_hours", "evicted_gpu_hours")


def _heading(name: str) -> Column:
    title = _HEADINGS.get(name) or (name if ":" in name else name.replace("_", " ").capitalize())
    return Column(title, justify="right" if name in _NUMBERS else "left", overflow="fold")


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name == "wait_s":
        return length(value)
    if name.endswith("gpu_hours"):
        return f"{value:,.2f}"
    return rounded(value, 3) if name == "gpus" else str(value)
