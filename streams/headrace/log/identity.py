"""Which history a log holds now, found without folding it."""

from contextlib import suppress
from typing import NamedTuple

from headrace.core.ledger.chain import log_id
from headrace.log.commands import command_in
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Log, MissingRecordError, Stream, entry_at
from headrace.log.snapshot_reader import good_lines, refuse_newer
from headrace.log.snapshots import labels_before
from headrace_schemas.commands import Command


class Identity(NamedTuple):
    id: str
    began_at: int
    """Zero, or the offset of its fresh start."""


async def identity_of(log: Log, end: int) -> Identity | None:
    """None if the log is empty, or no state can be worked out for `end`."""
    found, start = None, await log.history.start()
    labels = await labels_before(log, end)
    for label in labels:
        if await good_lines(log, label):
            found, start = Identity(label.log, label.began_at), label.offset + 1
            break
    with suppress(MissingRecordError):
        async for entry in log.history.read(start, end):
            if entry.offset == 0 or is_fresh_start(entry):
                found = Identity(log_id(entry.value), entry.offset)
        if start and not found:
            refuse_newer(labels)
        return found
    return None


async def id_of(log: Log) -> str:
    """The `log` of its commands' ids. It waits for the first record."""
    while not (found := await identity_of(log, end := await log.history.end())):
        await entry_at(log.history, end)
    return found.id


async def last_commanded(log: Log) -> tuple[str, int] | None:
    """The log and the decision's `seq` that the latest command came from."""
    found = await last_command(log.commands)
    return (found[1].id.log, found[1].id.seq) if found else None


async def last_command(commands: Stream) -> tuple[int, Command] | None:
    """With its offset. Any number of another program's records may follow it."""
    with suppress(MissingRecordError):
        oldest, stop, span, found = await commands.start(), await commands.end(), 1, None
        while stop > oldest and not found:
            async for entry in commands.read(start := max(oldest, stop - span), stop):
                if command := command_in(entry):
                    found = entry.offset, command
            stop, span = start, span * 4
        return found
    return None
