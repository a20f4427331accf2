"""Reading an export, and refusing one that is damaged or cut short."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from pydantic import ValidationError

from headrace.core.ledger.chain import Chain
from headrace.errors import HeadraceError
from headrace.history.export_lines import EXPORT_FORMAT, Heading, RecordLine
from headrace.log.hashes import extend
from headrace.log.interface import MAX_MESSAGE_BYTES, MAX_TYPE_CHARS, Entry
from headrace_schemas.base import Model

# Room for the largest record, even after a tool has escaped or spaced it out.
MAX_LINE_CHARS = 8 * MAX_MESSAGE_BYTES

_EXPORT_AGAIN = "Export the log again."
_UNEDITED = "Export the log again, and leave its values and the order of its keys alone."
_NOT_AN_EXPORT = "Give a file that `headrace export` wrote, with one JSON object on each line."


class _Versioned(Model):
    type: str
    version: int


class ExportFile:
    """One pass over the text. Whatever is read is also written to `copy`."""

    def __init__(self, text: TextIO, name: str, copy: TextIO | None = None) -> None:
        self._text, self._name, self._copy = text, name, copy
        self._line_number = 0
        self.wrong_types: list[int] = []
        """The offsets whose `type` is not their record's. No hash covers it, so it is kept."""
        self._lines = self._filled_lines()
        self.heading = heading = self._heading()
        self.chain = Chain(offset=heading.start - 1, log_hash=bytes.fromhex(heading.hash_before))
        """Up to the last record that was read."""

    def entries(self) -> Iterator[Entry]:
        heading = self.heading
        for offset in range(heading.start, heading.start + heading.records):
            if (text := next(self._lines, None)) is None:
                raise HeadraceError(
                    f"{self._name} is cut short: it ends after {offset - heading.start} of its "
                    f"{heading.records} records",
                    _EXPORT_AGAIN,
                )
            yield self._entry(text, self.chain)
        if next(self._lines, None) is not None:
            raise self._fault(
                f"more follows the {heading.records} records that the heading announces",
                "Import each export as a file of its own.",
            )

    def _heading(self) -> Heading:
        if (text := next(self._lines, None)) is None:
            raise HeadraceError(f"{self._name} is empty", _NOT_AN_EXPORT)
        try:
            found = _Versioned.model_validate_json(text)
            if found.type == "HeadraceExport" and found.version > EXPORT_FORMAT:
                raise self._fault(
                    f"the export has a newer format than {EXPORT_FORMAT}", "Upgrade Headrace."
                )
            return Heading.model_validate_json(text)
        except ValidationError:
            raise self._fault("this is not an export's heading", _NOT_AN_EXPORT) from None

    def _entry(self, text: str, chain: Chain) -> Entry:
        offset = chain.offset + 1
        try:
            line = RecordLine.model_validate_json(text)
            value = line.value()
        except ValueError:
            cause = "damaged" if text.endswith("\n") else "cut short"
            raise self._fault(f"record {offset} is {cause}", _EXPORT_AGAIN) from None
        if line.offset != offset:
            raise self._fault(f"record {offset} is missing or out of order", _EXPORT_AGAIN)
        if len(value) > MAX_MESSAGE_BYTES or len(line.type) > MAX_TYPE_CHARS:
            raise self._fault(
                f"record {offset} is over the limit of {MAX_MESSAGE_BYTES:,} bytes, or its type "
                f"over {MAX_TYPE_CHARS} characters",
                "No log can take it.",
            )
        extend(chain, entry := Entry(offset, line.type, value))
        if chain.log_hash.hex() != line.hash:
            raise self._fault(f"record {offset} does not match its hash", _UNEDITED)
        if line.record and line.record.get("type", line.type) != line.type:
            self.wrong_types.append(offset)
        return entry

    def _filled_lines(self) -> Iterator[str]:
        try:
            for text in iter(partial(self._text.readline, MAX_LINE_CHARS + 1), ""):
                self._line_number += 1
                if len(text) > MAX_LINE_CHARS:
                    limit = f"the line is over the limit of {MAX_LINE_CHARS:,} characters"
                    raise self._fault(limit, _NOT_AN_EXPORT)
                if not text.isspace():
                    if self._copy:
                        self._copy.write(text)
                    yield text
        except UnicodeDecodeError:
            raise HeadraceError(
                f"{self._name} is not UTF-8 text", "Unpack it, or save it as UTF-8."
            ) from None

    def _fault(self, cause: str, remedy: str) -> HeadraceError:
        return HeadraceError(f"{self._name}, line {self._line_number}: {cause}", remedy)
