"""Reading the commands topic, which anybody may have written to."""

from contextlib import suppress

from pydantic import ValidationError

from headrace.log.interface import Entry
from headrace.log.records import record_in
from headrace_schemas.commands import Command, decode_command


def command_in(entry: Entry) -> Command | None:
    """None if it is unreadable. Raises `NewerFormatError`."""
    with suppress(ValidationError):
        return decode_command(entry.value)
    # Commands have the records' version, so this tells a later release's from a damaged one.
    record_in(entry.value)
    return None
