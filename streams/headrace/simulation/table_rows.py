"""One row of a table, and the ways in which spreadsheets write its blanks and numbers."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote

MAX_NUMBER_CHARS = 32

_BLANKS = frozenset(("", "-", "na", "n/a", "nan", "null", "none"))
_WHOLE = re.compile(r"\+?([0-9]+)(?:[.,]0*)?")
_GROUPED = re.compile(
    r"\+?([1-9][0-9]{0,2}([,.'\u2019\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]0+)?"
)
_SCIENTIFIC = re.compile(r"[0-9](?:\.[0-9]+)?[eE]\+?[0-9]{1,2}")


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
