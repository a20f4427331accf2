"""Opening a log for a command."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from headrace.cli.collector import collect_seldom
from headrace.cli.terminal import complain, progress
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.log.interface import Log, Message
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import origin

RECORDS_PER_APPEND = 1_000


@asynccontextmanager
async def reading(address: str, pool: str | None) -> AsyncIterator[Log]:
    collect_seldom()
    async with open_log(parse_address(address)) as log:
        yield chosen_pool(log, pool)


def chosen_pool(log: Log, pool: str | None) -> Log:
    if pool is None and len(log.pools) > 1:
        raise HeadraceError(
            f"the log has the pools {', '.join(log.pools)}", "Choose one with --pool."
        )
    return log if pool is None else log.pool(pool)


@asynccontextmanager
async def reading_from_origin(address: str, pool: str | None) -> AsyncIterator[Log]:
    """For a command that goes through the whole history."""
    async with reading(address, pool) as log:
        say_origin((await origin(log)).first_offset)
        yield log


def say_origin(first_offset: int) -> None:
    if first_offset:
        complain(f"Starting at offset {first_offset}: the rest precedes a trim or a fresh start.")


async def record(address: str, messages: Sequence[Message]) -> None:
    """Write a simulated history, but never on top of another."""
    async with open_log(parse_address(address), write=True) as log:
        if await log.history.end():
            raise HeadraceError(
                f"{address} already holds a history", "Give --log a new file or topic prefix."
            )
        for start in range(0, len(messages), RECORDS_PER_APPEND):
            await log.history.append(messages[start : start + RECORDS_PER_APPEND])
        with progress("Taking snapshots") as on_progress:
            await write_snapshots(log, on_progress)
