"""Reading the log topic, which anybody may have written to."""

from contextlib import suppress

from pydantic import ValidationError

from headrace_schemas.records import Record, decode_record


def record_in(value: bytes) -> Record | None:
    """None if it is unreadable. Raises `NewerFormatError`."""
    with suppress(ValidationError):
        return decode_record(value)
    return None
