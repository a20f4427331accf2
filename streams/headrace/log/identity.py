"""Which history a log holds now, found without folding it."""

from contextlib import suppress
from typing import NamedTuple

from headrace.core.chain import log_id
from headrace.log.commands import command_in
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Log, MissingRecordError, entry_at
from headrace.log.snapshot_reader import good_lines, refuse_newer
from headrace.log.snapshots import labels_before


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
    with suppress(MissingRecordError):
        if (end := await log.commands.end()) > await log.commands.start():
            entry = await entry_at(log.commands, end - 1)
            if command := command_in(entry):
                return command.id.log, command.id.seq
    return None
