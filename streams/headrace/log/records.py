"""Making the records of the log topic, and reading both topics, which anybody may write to."""

import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from functools import cache
from importlib.metadata import version
from typing import Literal, get_args

from pydantic import ValidationError

from headrace.core.engine.decide import ENGINE_VERSION
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.log.interface import Entry, Message, Stream
from headrace_schemas.base import Model
from headrace_schemas.commands import Command, decode_command
from headrace_schemas.events import Event, ObjectsConfirmed
from headrace_schemas.records import (
    FORMAT_VERSION,
    Claimed,
    EventBatch,
    NewerFormatError,
    Record,
    Version,
    decode_record,
    require_known_format,
)

MAX_BATCH_EVENTS = 500
MAX_BATCH_BYTES = 512 * 1024
MAX_CAUSE_CHARS = 2_000

_TYPES = frozenset(model.__name__ for model in get_args(Command))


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
    """The same content in fewer bytes. Objects are limited where they are read."""
    # A server may send all its objects in one page.
    if isinstance(event, ObjectsConfirmed) and (half := len(event.keys) // 2):
        halves = event.keys[:half], event.keys[half:]
        return tuple(event.model_copy(update={"keys": keys}) for keys in halves)
    if len(cause := getattr(event, "cause", None) or "") > MAX_CAUSE_CHARS:
        return (event.model_copy(update={"cause": cause[:MAX_CAUSE_CHARS]}),)
    return ()


def new_claim(
    role: Literal["informer", "allocator"], pool: str = DEFAULT_POOL, owner: str | None = None
) -> Claimed:
    """The record with which this release takes over a role."""
    decides = role == "allocator"
    return Claimed(
        version=FORMAT_VERSION,
        role=role,
        owner=owner or f"{socket.gethostname()}-{uuid.uuid4().hex[:12]}",
        pool=None if pool == DEFAULT_POOL else pool,
        engine_version=ENGINE_VERSION if decides else None,
        release=this_release() if decides else None,
    )


@cache
def this_release() -> str:
    return version("headrace")


def record_in(value: bytes) -> Record | None:
    """None if it is unreadable. Raises `NewerFormatError`."""
    with suppress(ValidationError):
        return decode_record(value)
    return None


async def first_record(history: Stream) -> Entry | None:
    """The oldest that is kept, of those that some release of Headrace wrote."""
    async with aclosing(history.read(await history.start(), await history.end())) as entries:
        async for entry in entries:
            try:
                if record_in(entry.value):
                    return entry
            except NewerFormatError:
                return entry
    return None


async def is_unused(history: Stream) -> bool:
    return not await history.start() and not await first_record(history)


class _Versioned(Model):
    type: str
    version: int


def command_in(entry: Entry) -> Command | None:
    """None if it is unreadable. Raises `NewerFormatError`."""
    with suppress(ValidationError):
        return decode_command(entry.value)
    with suppress(ValidationError):
        # Another program's record may have a version too.
        if (command := _Versioned.model_validate_json(entry.value)).type in _TYPES:
            require_known_format(command.version)
    return None
