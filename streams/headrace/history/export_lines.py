"""The lines of an export: a heading, and then one for each record."""

import base64
from contextlib import suppress
from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import to_json

from headrace.log.interface import Entry
from headrace.log.snapshot_labels import Hash
from headrace_schemas.base import Amount, Model

EXPORT_FORMAT = 1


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


def record_line(entry: Entry, log_hash: bytes) -> bytes:
    start = to_json({"offset": entry.offset, "type": entry.type, "hash": log_hash.hex()})[:-1]
    line = b'%b,"record":%b}' % (start, entry.value)
    # Only if reading it gives back these very bytes.
    with suppress(ValueError):
        if RecordLine.model_validate_json(line).value() == entry.value:
            return line
    return b'%b,"base64":"%b"}' % (start, base64.b64encode(entry.value))
