"""Packing events into records that a log will take."""

from collections.abc import Iterator, Sequence

from headrace.log.interface import Message
from headrace_schemas.events import Event, ObjectsConfirmed
from headrace_schemas.records import FORMAT_VERSION, EventBatch, Version

MAX_BATCH_EVENTS = 500
MAX_BATCH_BYTES = 512 * 1024
MAX_CAUSE_CHARS = 2_000


def batches(
    events: Sequence[Event],
    epoch: int | None,
    time_ms: int,
    seq: int | None = None,
    stepped_ms: int | None = None,
    own_clock_ahead_ms: int | None = None,
) -> Iterator[Message]:
    """`seq` and `stepped_ms` are the first one's."""
    # The binder claims nothing, so its outcomes may come before the format is raised.
    version: Version = 1 if epoch is None else FORMAT_VERSION
    starts = range(0, len(events), MAX_BATCH_EVENTS)
    parts = [tuple(events[start : start + MAX_BATCH_EVENTS]) for start in reversed(starts)]
    while parts:
        part = parts.pop()
        batch = EventBatch(
            version=version,
            epoch=epoch,
            seq=seq,
            time_ms=time_ms,
            stepped_ms=stepped_ms,
            own_clock_ahead_ms=own_clock_ahead_ms,
            events=part,
        )
        message = Message.of(batch)
        if len(message.value) > MAX_BATCH_BYTES and len(part) == 1 and (less := _smaller(*part)):
            parts.append(less)
        elif len(message.value) <= MAX_BATCH_BYTES or len(part) == 1:
            yield message
            seq, stepped_ms = None if seq is None else seq + 1, None
        else:
            parts += part[len(part) // 2 :], part[: len(part) // 2]


def _smaller(event: Event) -> tuple[Event, ...]:
    """The same news in less room. Objects are limited where they are read."""
    # A server may send all its objects in one page.
    if isinstance(event, ObjectsConfirmed) and (half := len(event.keys) // 2):
        halves = event.keys[:half], event.keys[half:]
        return tuple(event.model_copy(update={"keys": keys}) for keys in halves)
    if len(cause := getattr(event, "cause", None) or "") > MAX_CAUSE_CHARS:
        return (event.model_copy(update={"cause": cause[:MAX_CAUSE_CHARS]}),)
    return ()
