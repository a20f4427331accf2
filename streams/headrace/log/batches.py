"""Packing events into records that a log will take."""

from collections.abc import Iterator, Sequence

from headrace.log.interface import Message
from headrace_schemas.events import Event
from headrace_schemas.records import FORMAT_VERSION, EventBatch, Version

MAX_BATCH_EVENTS = 500
MAX_BATCH_BYTES = 512 * 1024


def batches(events: Sequence[Event], epoch: int | None, time_ms: int) -> Iterator[Message]:
    # The binder claims nothing, so its outcomes may come before the format is raised.
    version: Version = 1 if epoch is None else FORMAT_VERSION
    for start in range(0, len(events), MAX_BATCH_EVENTS):
        part = tuple(events[start : start + MAX_BATCH_EVENTS])
        message = Message.of(EventBatch(version=version, epoch=epoch, time_ms=time_ms, events=part))
        if len(message.value) <= MAX_BATCH_BYTES or len(part) == 1:
            yield message
        else:
            yield from batches(part[: len(part) // 2], epoch, time_ms)
            yield from batches(part[len(part) // 2 :], epoch, time_ms)
