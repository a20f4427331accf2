"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

from headrace.cli.terminal import inert

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(cell: str) -> str:
    """A spreadsheet would otherwise run a name such as =SUM(A1) as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def csv_line(cells: Iterable[str]) -> str:
    """For standard output, which may be a terminal."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(as_text(inert(cell)) for cell in cells)
    return line.getvalue()
