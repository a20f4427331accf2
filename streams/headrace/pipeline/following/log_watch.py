"""Noticing that a pool's history is no longer what it was, and starting the pool afresh."""

from contextlib import aclosing, suppress

import structlog

from headrace.core.fold.records import fold
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import fence, is_fresh_start
from headrace.log.identity import Identity, identity_of, last_commanded
from headrace.log.interface import Entry, Log, LostLogError, Message, MissingRecordError, entry_at
from headrace.log.records import is_unused
from headrace.log.snapshot_labels import labels_on
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import afresh
from headrace.pipeline.claims import new_claim

logger = structlog.get_logger()


class LogWatch:
    """It outlives a connection, so that it can tell a log that was made anew from the old one."""

    def __init__(self) -> None:
        self.loss: str | None = None
        """Why the history that it last saw cannot go on."""
        self._id: str | None = None
        self._start = 0
        self._last: Entry | None = None

    async def repair(self, log: Log) -> None:
        """Leave the pool with a state that every reader can reach. Call it before `check`."""
        history = log.history
        # These are read before the log's end, so that they can be ahead of it only by a loss.
        commanded, labels = await last_commanded(log), await labels_on(log.snapshots)
        self._start, end = await history.start(), await history.end()
        found = await identity_of(log, end)
        if found is None and end:
            loss: str | None = "records are missing, and no snapshot covers them"
        elif (commanded or labels) and (found is None or await is_unused(history)):
            loss = "it is empty, but has commands or snapshots"
        elif found and any(each.log == found.id and each.offset >= end for each in labels):
            loss = f"it ends at offset {end}, before one of its snapshots"
        elif found and found.began_at and found.id != self._id:
            # Whatever was seen to be lost, another worker has dealt with it.
            loss = None
        else:
            loss = self.loss or await self._change(log, end)
        if loss:
            found = await _start_afresh(log, loss)
            end = found.began_at + 1
        if found and (loss or (commanded and commanded[0] != found.id)):
            await log.commands.append([fence(found.id, log.name)])
        self.loss, self._id = None, found.id if found else None
        self._last = await entry_at(history, end - 1) if end else None

    async def check(self, log: Log) -> None:
        """Raise `MissingRecordError` if the roles must start again."""
        history = log.history
        start, end = await history.start(), await history.end()
        # Only so that a deleted topic holds the check up, and is made anew.
        await log.commands.end()
        following = self._last.offset + 1 if self._last else 0
        if (start, end) == (self._start, following):
            return
        if change := await self._change(log, end):
            raise LostLogError(log.name, change)
        if start != self._start and not await identity_of(log, end):
            raise LostLogError(log.name, f"no snapshot covers its trim to offset {start}")
        self._start = start
        async with aclosing(history.read(following, end)) as news:
            async for entry in news:
                if is_fresh_start(entry):
                    raise MissingRecordError(
                        f"the pool {log.name} starts afresh at offset {entry.offset}",
                        "Its state is being rebuilt from the cluster.",
                    )
                self._last = entry

    async def _change(self, log: Log, end: int) -> str | None:
        if (last := self._last) is None:
            return None
        if end <= last.offset:
            return f"it has {end} records, and had {last.offset + 1}"
        # One that was trimmed says nothing either way.
        with suppress(MissingRecordError):
            if await entry_at(log.history, last.offset) != last:
                return f"its record {last.offset} is not what it was"
        return None


async def _start_afresh(log: Log, cause: str) -> Identity:
    claim = new_claim("informer", log.name).model_copy(update={"cause": cause, "afresh": True})
    entry = await entry_at(log.history, await log.history.append([Message.of(claim)]))
    logger.error(
        "the log was trimmed or lost; rebuilding the state from the cluster",
        pool=log.name,
        cause=cause,
        offset=entry.offset,
    )
    start = afresh(log, entry)
    writer = SnapshotWriter(log, start)
    fold(start.state, entry.offset, entry.value)
    # Its label tells readers where to begin. Without one, they search the log.
    with suppress(HeadraceError):
        await writer.write()
    return Identity(start.state.chain.log_id, entry.offset)
