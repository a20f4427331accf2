"""CSV tables, as programs, spreadsheets and people save them."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.kube.documents import closest, read_bytes
from headrace.kube.objects.validation import quote

MAX_NUMBER_CHARS = 32

_BLANKS = frozenset(("", "-", "na", "n/a", "nan", "null", "none"))
_WHOLE = re.compile(r"\+?([0-9]+)(?:[.,]0*)?")
_GROUPED = re.compile(
    r"\+?([1-9][0-9]{0,2}([,.'\u2019\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]0+)?"
)
_SCIENTIFIC = re.compile(r"[0-9](?:\.[0-9]+)?[eE]\+?[0-9]{1,2}")

MAX_FILE_BYTES = 128 * 2**20
MAX_ROWS = 1_000_000
# With blank ones and comments.
MAX_LINES = 2 * MAX_ROWS
MAX_LINE_BYTES = 64 * 2**10
MAX_LINES_ABOVE_HEADER = 20

_DELIMITERS = ",;\t|"
_MISSPELT = 0.8
_SUMMARY_TITLES = frozenset(("total", "totals", "grand total", "subtotal", "sum"))
# A spreadsheet's error value, such as #N/A or #REF!, starts the same way.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    delimiter: str
    cells: dict[str, str]

    def fault(self, column: str, complaint: str, remedy: str) -> HeadraceError:
        value = quote(self.cells.get(column, ""))
        return HeadraceError(
            f"{self.path}, line {self.line}, column {column}: {value} {complaint}", remedy
        )

    def text(self, column: str) -> str | None:
        """Return the cell, or None if it is blank or the table has no such column."""
        cell = self.cells.get(column, "")
        return None if cell.lower() in _BLANKS else cell

    def number(self, column: str, most: int) -> int:
        number = self.optional_number(column, most)
        if number is None:
            raise self.fault(column, "is no number", "Give a whole number, or 0 for none.")
        return number

    def optional_number(self, column: str, most: int) -> int | None:
        cell = self.text(column)
        if cell is None:
            return None
        number = self._whole_number(column, cell) if len(cell) <= MAX_NUMBER_CHARS else None
        if number is None or number > most:
            raise self.fault(
                column,
                f"is not a whole number from 0 to {most:,}",
                "Write it in plain digits, with no unit.",
            )
        return number

    def signed_number(self, column: str, most: int) -> int | None:
        cell = self.text(column) or ""
        if not cell.startswith(("-", "\N{MINUS SIGN}")):
            return self.optional_number(column, most)
        number = self._whole_number(column, cell[1:]) if len(cell) <= MAX_NUMBER_CHARS else None
        if number is None or number > most:
            complaint = f"is not a whole number from -{most:,} to {most:,}"
            raise self.fault(column, complaint, "Write it in plain digits, with no unit.")
        return -number

    def _whole_number(self, column: str, cell: str) -> int | None:
        if cell.isascii() and cell.isdigit():
            return int(cell)
        if grouped := _GROUPED.fullmatch(cell):
            digits = grouped[1].replace(grouped[2], "")
            # Where commas part the cells, the decimal mark is a point; elsewhere it may be either.
            decimal_marks = "." if self.delimiter == "," else ".,"
            if grouped[2] in decimal_marks and len(cell.lstrip("+")) == len(digits) + 1:
                raise self.fault(
                    column,
                    "may have a thousands separator or a decimal mark",
                    f"Write {digits} or {digits[:-3]}, in plain digits.",
                )
            return int(digits)
        if whole := _WHOLE.fullmatch(cell):
            return int(whole[1])
        if _SCIENTIFIC.fullmatch(cell):
            return self._scientific(column, Decimal(cell))
        return None

    def _scientific(self, column: str, number: Decimal) -> int | None:
        if number and number.adjusted() >= len(number.as_tuple().digits):
            raise self.fault(
                column,
                "may have lost digits to rounding",
                "Format the column as plain numbers, and save it again.",
            )
        return int(number) if number == int(number) else None


def read_table(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    """Yield the rows under the header. The first required column names each row, uniquely."""
    lines = _lines(path)
    above, delimiter, header = _find_header(path, lines, required)
    positions = _positions(path, above + 1, header, (*required, *optional))
    named_on: dict[str, int] = {}
    for line, cells in _records(path, lines, above + 1, delimiter):
        if not any(cells) or _COMMENT.match(cells[0]):
            continue
        # Files that were joined end to end repeat their header.
        if _column_name(cells[0]) == header[0] and list(map(_column_name, cells)) == header:
            continue
        _check_width(path, line, cells, header, max(positions.values()) + 1)
        row = Row(path, line, delimiter, {name: cells[at] for name, at in positions.items()})
        _check_name(row, required[0], named_on)
        yield row


def _lines(path: Path) -> list[str]:
    content = read_bytes(path, MAX_FILE_BYTES, "Use part of it.")
    # Counted before they are split, which takes many times their size.
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise HeadraceError(f"{path} is over the limit of {MAX_LINES:,} lines", "Use part of it.")
    lines = []
    for number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(keepends=True), 1):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            raise HeadraceError(
                f"{path}, line {number}: not UTF-8 text", "Save it as CSV in UTF-8."
            ) from None
        if len(line) > MAX_LINE_BYTES:
            raise HeadraceError(
                f"{path}, line {number}: over the limit of {MAX_LINE_BYTES // 1024} KiB a line",
                "Check that it is the right file.",
            )
    return lines


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip("\ufeff# \t").lower())


def _find_header(
    path: Path, lines: list[str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, its delimiter and its column names."""
    missing = list(required)
    for above, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1]):
        for delimiter in _DELIMITERS:
            names = [_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            absent = [name for name in required if name not in names]
            if not absent:
                _, cells = next(_records(path, lines, above, delimiter))
                header = [_column_name(cell) for cell in cells]
                if set(required) <= set(header):
                    return above, delimiter, header
            else:
                missing = min(missing, absent, key=len)
    raise HeadraceError(
        f"{path} has no header with the column{'s' * (len(missing) > 1)} {', '.join(missing)}",
        f"Start it with a line that names {','.join(required)}.",
    )


def _positions(path: Path, line: int, header: list[str], wanted: Sequence[str]) -> dict[str, int]:
    for name in wanted:
        if header.count(name) > 1:
            raise HeadraceError(
                f"{path}, line {line}: the column {name} appears twice", "Remove or rename one."
            )
        # Other columns are passed over, and so would a misspelt optional one be.
        others = (each for each in header if each not in wanted)
        if name not in header and (written := closest(name, others, _MISSPELT)):
            raise HeadraceError(
                f"{path}, line {line}: the column {quote(written)} is unknown",
                f"Name it {name} or, if it holds something else, remove it.",
            )
    return {name: header.index(name) for name in wanted if name in header}


def _records(
    path: Path, lines: list[str], skipped: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the line on which it starts."""
    # Spaces after a line's closing quote would count as broken quoting.
    trimmed = (line.rstrip(" \r\n") + "\n" for line in lines[skipped:])
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise HeadraceError(
            f"{path}, line {line}: not valid CSV ({error})", "Check the quotes on that line."
        ) from None


def _check_width(path: Path, line: int, cells: list[str], header: list[str], least: int) -> None:
    if len(cells) < least or any(cells[len(header) :]):
        raise HeadraceError(
            f"{path}, line {line}: the row that starts with {quote(cells[0])} has "
            f"{len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(header)}",
            "Give it one cell a column, quoting any that holds the delimiter, or remove it.",
        )


def _check_name(row: Row, column: str, named_on: dict[str, int]) -> None:
    name = row.cells[column]
    if not name:
        raise row.fault(column, "is blank", "Name the row, or remove it.")
    if name.lower().rstrip(":") in _SUMMARY_TITLES:
        raise row.fault(column, "looks like a row of totals", "Remove the row, or rename it.")
    if name in named_on:
        raise row.fault(column, f"is also on line {named_on[name]}", "Give each row its own name.")
    named_on[name] = row.line
    if len(named_on) > MAX_ROWS:
        raise HeadraceError(f"{row.path} is over the limit of {MAX_ROWS:,} rows", "Use part of it.")
