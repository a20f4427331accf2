"""Keeping the roles running on a log that may be trimmed, cut short or lost beneath them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any

import structlog

from headrace.backoff import Backoff
from headrace.errors import HeadraceError
from headrace.log.address import Address, KafkaAddress
from headrace.log.fresh_starts import fenced_id
from headrace.log.interface import Log, LostLogError, MissingRecordError, UnreachableLogError
from headrace.log.opening import open_log
from headrace.pipeline.following.log_watch import LogWatch
from headrace.pipeline.tasks import until_first_ends
from headrace.pipeline.telemetry.monitor import Monitor
from headrace.pipeline.telemetry.vitals import VITALS

# Each look is three calls, which an idle process would notice.
WATCH_INTERVAL_S = 4.0
# Kafka's client meets a deleted topic as it does a dead broker: it waits.
ANSWER_PATIENCE_S = 5.0
# Longer than any command takes to expire.
MAX_SETTLING_S = 330
SETTLING_POLL_S = 0.2

Check = Callable[[], Coroutine[Any, Any, None]]

logger = structlog.get_logger()


async def run_on_log(
    address: Address,
    pools: Sequence[str] | None,
    serve: Callable[[Log], Coroutine[Any, Any, None]],
) -> None:
    """Run `serve`, and run it anew whenever the records that it went by are gone."""
    watches: defaultdict[str, LogWatch] = defaultdict(LogWatch)
    backoff = Backoff()
    while True:
        async with AsyncExitStack() as stack:
            try:
                log = await stack.enter_async_context(open_log(address, write=True, pools=pools))
            except UnreachableLogError as error:
                # Only at the start can it be a wrong address.
                if not watches:
                    raise
                logger.warning("cannot open the log again; retrying", cause=str(error))
                await backoff.pause()
                continue
            checks = []
            for pool in map(log.pool, log.pools):
                await watches[pool.name].repair(pool)
                checks.append(partial(watches[pool.name].check, pool))
            try:
                with VITALS.running(log):
                    return await until_first_ends(
                        serve(log),
                        Monitor(log).run(),
                        *(_keep_checking(address, pools, check) for check in checks),
                    )
            except (HeadraceError, ExceptionGroup) as error:
                if not (gap := _gap_in(error) or await _gap_found_by(checks)):
                    raise
        if isinstance(gap, LostLogError):
            watches[gap.pool].loss = gap.cause
        logger.warning("the log has changed beneath the roles; starting them again", why=str(gap))
        await backoff.pause()


async def require_same_pools(address: Address, log: Log) -> None:
    """Have the roles start again if a pool was added after the log was opened."""
    if not isinstance(address, KafkaAddress):
        return
    backoff, pools = Backoff(), None
    while pools is None:
        try:
            async with open_log(address) as reopened:
                pools = reopened.pools
        except UnreachableLogError:
            await backoff.pause()
    if pools != log.pools:
        raise MissingRecordError(f"the log's pools are now {','.join(pools)}", "Open it again.")


async def old_commands_settled(log: Log) -> None:
    """A list made sooner could miss a bind from before a fresh start, and its room be rebooked."""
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


async def _keep_checking(address: Address, pools: Sequence[str] | None, check: Check) -> None:
    async def remake_missing_topics() -> None:
        while True:
            await asyncio.sleep(ANSWER_PATIENCE_S)
            with suppress(HeadraceError):
                async with open_log(address, write=True, pools=pools):
                    pass

    while True:
        await asyncio.sleep(WATCH_INTERVAL_S)
        await until_first_ends(check(), remake_missing_topics())


def _gap_in(error: Exception) -> MissingRecordError | None:
    if isinstance(error, ExceptionGroup):
        return next(filter(None, map(_gap_in, error.exceptions)), None)
    return error if isinstance(error, MissingRecordError) else None


async def _gap_found_by(checks: Sequence[Check]) -> MissingRecordError | None:
    """A topic that was made anew can fail a role in other ways before the watch has looked."""
    try:
        async with asyncio.timeout(ANSWER_PATIENCE_S):
            for check in checks:
                await check()
    except (HeadraceError, TimeoutError) as error:
        return _gap_in(error)
    return None
