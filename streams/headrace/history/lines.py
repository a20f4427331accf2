"""The log as one JSON line for each event, claim or decision."""

from collections.abc import Iterator

import orjson
from pydantic import ValidationError

from headrace.log.interface import Entry
from headrace_schemas.records import EventBatch, decode_record


def lines_of(entry: Entry) -> Iterator[dict[str, object]]:
    try:
        record = decode_record(entry.value)
    except ValidationError:
        yield {"offset": entry.offset, "type": "Unreadable", "bytes": len(entry.value)}
        return
    stored = orjson.loads(entry.value)
    if not isinstance(record, EventBatch):
        yield {"offset": entry.offset, **stored}
        return
    for event in stored["events"]:
        yield {"offset": entry.offset, **event, "time_ms": record.time_ms, "epoch": record.epoch}
