"""Reading the log topic, which anybody may have written to."""

from contextlib import aclosing, suppress

from pydantic import ValidationError

from headrace.log.interface import Entry, Stream
from headrace_schemas.records import NewerFormatError, Record, decode_record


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
