"""Reading the commands topic, which anybody may have written to."""

from contextlib import suppress
from typing import get_args

from pydantic import ValidationError

from headrace.log.interface import Entry
from headrace_schemas.base import Model
from headrace_schemas.commands import Command, decode_command
from headrace_schemas.records import require_known_format

_TYPES = frozenset(model.__name__ for model in get_args(Command))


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
