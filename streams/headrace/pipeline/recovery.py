"""Keeping the roles running when the log is trimmed or lost, or a follower's state is wrong."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, suppress
from functools import partial

import structlog

from headrace.backoff import Backoff, retry
from headrace.core.ledger.fold import fold
from headrace.errors import HeadraceError
from headrace.log.address import Address, KafkaAddress
from headrace.log.cursor import DivergedError
from headrace.log.fresh_starts import fence, fenced_id, is_fresh_start
from headrace.log.interface import (
    Entry,
    Log,
    LostLogError,
    Message,
    MissingRecordError,
    UnreachableLogError,
    entry_at,
)
from headrace.log.opening import open_log
from headrace.log.records import is_unused, new_claim
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import Identity, afresh, identity_of, labels_on, last_command
from headrace.pipeline.concurrency import Loop, until_first_ends
from headrace.pipeline.follower import DIVERGED_AT
from headrace.pipeline.health import HEALTH, Cause, StallMonitor
from headrace.pipeline.metrics import start_at_zero

# Each check is three calls, which an idle process would notice.
CHECK_INTERVAL_S = 4.0
# Kafka's client meets a deleted topic as it does a dead broker: it waits.
ANSWER_TIMEOUT_S = 5.0
# Time for a deleted topic to be made anew, and for the client to find it.
DIAGNOSIS_TIMEOUT_S = 20.0
# Longer than any command takes to expire.
MAX_SETTLING_S = 330
SETTLING_POLL_S = 0.2

Check = Callable[[], Loop]
Restart = MissingRecordError | DivergedError
"""A failure after which the roles start again."""

logger = structlog.get_logger()


class LogChecker:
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
        commanded, labels = await last_command(log.commands), await labels_on(log.snapshots)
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
        if found and (loss or (commanded and commanded[1].id.log != found.id)):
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
        async with aclosing(history.read(following, end)) as entries:
            async for entry in entries:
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


async def run_on_log(
    address: Address, pools: Sequence[str] | None, serve: Callable[[Log], Loop]
) -> None:
    """Run `serve`, and run it anew whenever the records or the state that it went by are gone."""
    checkers: defaultdict[str, LogChecker] = defaultdict(LogChecker)
    reopen = partial(open_log, address, write=True, pools=pools)
    backoff, stopped_by = Backoff(), None
    while True:
        async with AsyncExitStack() as stack:
            try:
                log = await stack.enter_async_context(reopen())
            except UnreachableLogError as error:
                # Only at the start can it be a wrong address.
                if not checkers:
                    raise
                logger.warning("cannot open the log again; retrying", cause=str(error))
                await backoff.pause()
                continue
            checks = []
            for pool in map(log.pool, log.pools):
                await checkers[pool.name].repair(pool)
                start_at_zero(pool.name)
                checks.append(partial(_check, checkers[pool.name], pool, reopen))
            try:
                with HEALTH.running(log):
                    loops = (
                        [_stay_stopped(log, stopped_by)]
                        if stopped_by
                        else [serve(log), StallMonitor(log).run()]
                    )
                    return await until_first_ends(*loops, *map(_keep_checking, checks))
            except Exception as error:
                if not (cause := _restart_in(error) or await _restart_found_by(checks)):
                    raise
        stopped_by = _note_restart(cause, checkers)
        await backoff.pause()


async def require_same_pools(address: Address, log: Log) -> None:
    """Have the roles start again if a pool was added after the log was opened."""
    if not isinstance(address, KafkaAddress):
        return

    async def stored() -> tuple[str, ...]:
        async with open_log(address) as reopened:
            return reopened.pools

    pools = await retry(stored, UnreachableLogError, "cannot open the log again; retrying")
    if pools != log.pools:
        raise MissingRecordError(f"the log's pools are now {','.join(pools)}", "Open it again.")


async def old_commands_settled(log: Log) -> None:
    """A list made sooner could miss a bind from before a fresh start, and overcommit its node."""
    commands = log.commands
    start, end = await commands.start(), await commands.end()
    position = await log.binder_position()
    fence = None
    async with aclosing(commands.read(position if start <= position <= end else start, end)) as due:
        async for entry in due:
            fence = entry.offset if fenced_id(entry) else fence
    if fence is not None:
        logger.info("waiting for a binder to settle the lost log's commands", pool=log.name)
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SETTLING_S):
                while not fence < await log.binder_position() <= await commands.end():  # noqa: ASYNC110
                    await asyncio.sleep(SETTLING_POLL_S)


def _note_restart(cause: Restart, checkers: Mapping[str, LogChecker]) -> DivergedError | None:
    """Return the cause if the roles must stay stopped."""
    if isinstance(cause, DivergedError):
        if cause.offset <= DIVERGED_AT.get(cause.log_id, -1):
            return cause
        DIVERGED_AT[cause.log_id] = cause.offset
        logger.error("a state is wrong; rebuilding it from the log", cause=cause.cause)
        return None
    if isinstance(cause, LostLogError):
        checkers[cause.pool].loss = cause.cause
    logger.warning("the log has changed beneath the roles; starting them again", why=str(cause))
    return None


async def _stay_stopped(log: Log, cause: DivergedError) -> None:
    """The process lives on to say why. Its Leases and pools are free for a replica that agrees."""
    logger.error("scheduling has stopped", cause=str(cause))
    HEALTH.stalls = {pool: {Cause.STATE_DIVERGED: str(cause)} for pool in log.pools}
    await asyncio.Future()


async def _keep_checking(check: Check) -> None:
    while True:
        await asyncio.sleep(CHECK_INTERVAL_S)
        await check()


async def _check(
    checker: LogChecker, log: Log, reopen: Callable[[], AbstractAsyncContextManager[Log]]
) -> None:
    async def remake_missing_topics() -> None:
        while True:
            await asyncio.sleep(ANSWER_TIMEOUT_S)
            with suppress(HeadraceError):
                async with reopen():
                    pass

    await until_first_ends(checker.check(log), remake_missing_topics())


def _restart_in(error: Exception) -> Restart | None:
    if isinstance(error, ExceptionGroup):
        return next(filter(None, map(_restart_in, error.exceptions)), None)
    return error if isinstance(error, Restart) else None


async def _restart_found_by(checks: Sequence[Check]) -> Restart | None:
    """A deleted topic can fail a role in any way, in Faust too, before a check has found it."""
    try:
        async with asyncio.timeout(DIAGNOSIS_TIMEOUT_S):
            for check in checks:
                await check()
    except (HeadraceError, TimeoutError) as error:
        return _restart_in(error)
    return None
