"""The log as one JSON line for each event, claim or decision."""

import json
from collections.abc import Iterator

from headrace.log.interface import Entry
from headrace.log.records import record_in
from headrace_schemas.records import EventBatch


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
