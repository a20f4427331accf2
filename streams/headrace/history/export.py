"""A log as JSON Lines: exporting it, importing an export, and listing its events."""

import base64
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TextIO

from pydantic import ConfigDict, Field, ValidationError
from pydantic_core import to_json

from headrace.core.ledger.epochs_and_hashes import GENESIS, Chain
from headrace.errors import HeadraceError
from headrace.log.cursor import OnProgress, no_offset
from headrace.log.fresh_starts import extend, extend_to
from headrace.log.interface import (
    MAX_MESSAGE_BYTES,
    MAX_TYPE_CHARS,
    Entry,
    Log,
    LostLogError,
    Message,
    Stream,
    TrimmedError,
)
from headrace.log.records import record_in
from headrace.log.snapshots import Hash, oldest_chain
from headrace_schemas.base import Amount, Model
from headrace_schemas.records import EventBatch

EXPORT_FORMAT = 1

# Room for the largest record, even after a tool has escaped or spaced it out.
MAX_LINE_CHARS = 8 * MAX_MESSAGE_BYTES

_EXPORT_AGAIN = "Export the log again."
_UNEDITED = "Export the log again, and leave its values and the order of its keys alone."
_NOT_AN_EXPORT = "Give a file that `headrace export` wrote, with one JSON object on each line."

MAX_APPEND_RECORDS = 1_000
MAX_APPEND_BYTES = 4 * 2**20

_ELSEWHERE = "Nothing was written. Give --log a new file or topic prefix, or a copy of that log."


class Heading(Model):
    model_config = ConfigDict(strict=True, serialize_by_alias=True)

    type: Literal["HeadraceExport"]
    version: int
    start: Amount = Field(alias="from")
    records: Amount
    hash_before: Hash
    """The log's hash before the first of these records."""


class RecordLine(Model):
    model_config = ConfigDict(strict=True)

    offset: int
    type: str
    """The record's header, which no hash covers."""
    hash: str
    """The log's hash after it."""
    record: dict[str, Any] | None = None
    base64: str = ""
    """In the place of `record`, for bytes that are not compact JSON."""

    def value(self) -> bytes:
        """Raises `ValueError`."""
        if self.record is None:
            return base64.b64decode(self.base64, validate=True)
        return to_json(self.record, inf_nan_mode="null")


class _Versioned(Model):
    type: str
    version: int


async def export_lines(
    log: Log, start: int | None, last: int | None, on_progress: OnProgress
) -> AsyncIterator[bytes]:
    """`start` may be the log's end, so that a regular export can find that nothing is new."""
    oldest, end = await log.history.start(), await log.history.end()
    start = oldest if start is None else start
    if start > end or (last is not None and last >= end):
        raise no_offset(max(start, last or 0), end)
    stop = end if last is None else last + 1
    if start < oldest or stop < start:
        raise TrimmedError(oldest)
    chain = await _chain_before(log, start)
    async for line in lines_after(chain, log.history, stop):
        yield line
        on_progress(chain.offset + 1 - start, stop - start)


async def lines_after(chain: Chain, history: Stream, stop: int) -> AsyncIterator[bytes]:
    """One whole export of what follows the chain, which is extended on the way."""
    start = chain.offset + 1
    heading = {"type": "HeadraceExport", "version": EXPORT_FORMAT, "from": start}
    extent = {"records": stop - start, "hash_before": chain.log_hash.hex()}
    yield Heading.model_validate(heading | extent).encode()
    async for entry in history.read(start, stop):
        extend(chain, entry)
        yield _record_line(entry, chain.log_hash)


async def _chain_before(log: Log, start: int) -> Chain:
    with suppress(LostLogError):
        if (chain := await oldest_chain(log)).offset < start:
            return await extend_to(chain, log.history, start)
    # Nothing tells the hash here, but the records are still worth saving.
    return Chain(offset=start - 1)


def _record_line(entry: Entry, log_hash: bytes) -> bytes:
    start = to_json({"offset": entry.offset, "type": entry.type, "hash": log_hash.hex()})[:-1]
    line = b'%b,"record":%b}' % (start, entry.value)
    # Only if reading it gives back these very bytes.
    with suppress(ValueError):
        if RecordLine.model_validate_json(line).value() == entry.value:
            return line
    return b'%b,"base64":"%b"}' % (start, base64.b64encode(entry.value))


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


async def import_records(
    history: Stream, file: ExportFile, chain: Chain, on_progress: OnProgress
) -> int:
    """Return how many were new. Those that the log holds already must be the same.

    `chain` is the log's, from no later than the file's start.
    """
    heading, end = file.heading, await history.end()
    stop = heading.start + heading.records
    if end < heading.start:
        raise gap(heading.start, f"the log has only {end} records")
    if heading.start <= chain.offset:
        raise HeadraceError(
            f"the log was trimmed, and its records before {chain.offset + 1} cannot be put back",
            "Nothing was written. Import them into a new file or topic prefix.",
        )
    await extend_to(chain, history, heading.start)
    # What follows a loss starts from no hash.
    if heading.hash_before not in (chain.log_hash.hex(), GENESIS.hex()):
        raise HeadraceError(
            f"the export is of another log: the {heading.start} records before it differ",
            "Nothing was written. Import it into a copy of the log that it came from.",
        )
    entries = file.entries()
    async for logged in history.read(heading.start, min(end, stop)):
        if next(entries).value != logged.value:
            raise HeadraceError(
                f"the log holds another history: its record {logged.offset} differs", _ELSEWHERE
            )
    for batch in _batches(entries):
        last = await history.append([Message(entry.type, entry.value) for entry in batch])
        if last != batch[-1].offset:
            raise HeadraceError(
                f"something else wrote to the log after its record {batch[0].offset - 1}",
                "Import into a new topic prefix that nothing is running on.",
            )
        on_progress(last + 1 - end, stop - end)
    return max(0, stop - end)


def gap(start: int, cause: str) -> HeadraceError:
    return HeadraceError(
        f"the export starts at record {start}, but {cause}",
        "Nothing of it was written. Import the records before it first.",
    )


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.value)
        if len(batch) >= MAX_APPEND_RECORDS or size >= MAX_APPEND_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def lines_of(entry: Entry) -> Iterator[dict[str, object]]:
    if (record := record_in(entry.value)) is None:
        yield {"offset": entry.offset, "type": "Unreadable", "bytes": len(entry.value)}
        return
    # As stored, so that fields which a later release adds are shown too. NaN is not JSON.
    stored = json.loads(entry.value, parse_constant=str)
    # Goes first on the line, and no stored field may take its place.
    place = {"offset": entry.offset}
    if not isinstance(record, EventBatch):
        yield place | stored | place
        return
    for event in stored["events"]:
        yield place | event | place | {"time_ms": record.time_ms, "epoch": record.epoch}
