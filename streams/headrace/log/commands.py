"""Reading the commands topic, which anybody may have written to."""

from contextlib import suppress

from pydantic import ValidationError

from headrace.log.interface import Entry
from headrace_schemas.commands import Command, decode_command
from headrace_schemas.records import decode_record


def command_in(entry: Entry) -> Command | None:
    """None if it is unreadable. Raises `NewerFormatError`."""
    with suppress(ValidationError):
        return decode_command(entry.value)
    # Commands have the records' version, so this tells a later release's from a damaged one.
    with suppress(ValidationError):
        decode_record(entry.value)
    return None
