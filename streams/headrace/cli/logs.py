"""Opening and reading a log for a command."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, TypeVar

from headrace.cli.terminal import OnProgress, complain, progress
from headrace.errors import HeadraceError
from headrace.history.moments import before, parse_moment
from headrace.log.address import parse_address
from headrace.log.interface import Log, Message, chosen_pool
from headrace.log.opening import open_log

if TYPE_CHECKING:
    from headrace.core.state import ClusterState

RECORDS_PER_APPEND = 1_000

Result = TypeVar("Result")


def read(
    address: str,
    pool: str | None,
    label: str | None,
    work: Callable[[Log, OnProgress], Awaitable[Result]],
    *,
    from_origin: bool = False,
) -> Result:
    """Do the work behind a progress bar. `from_origin` says that it covers the whole history."""
    from headrace.log.snapshots import origin

    async def run() -> Result:
        async with reading(address, pool) as log:
            if from_origin:
                say_origin((await origin(log)).first_offset)
            with progress(label) as on_progress:
                return await work(log, on_progress)

    return asyncio.run(run())


def read_state(address: str, pool: str | None, moment: int | datetime | None) -> "ClusterState":
    from headrace.log.cursor import Cursor

    async def seek(log: Log, on_progress: OnProgress) -> Cursor:
        await (cursor := Cursor(log)).seek(moment, on_progress)
        return cursor

    cursor = read(address, pool, "Reading", seek)
    if count := cursor.unreadable:
        complain(f"Passed over {count} unreadable records, from offset {cursor.first_unreadable}.")
    return cursor.state


@asynccontextmanager
async def reading(address: str, pool: str | None) -> AsyncIterator[Log]:
    async with open_log(parse_address(address)) as log:
        yield chosen_pool(log, pool)


def moment(address: str, pool: str | None, text: str | None, flag: str) -> int | datetime | None:
    """Only a length of time, which counts back from the log's end, takes a look at the log."""
    written = None if text is None else parse_moment(text, flag)
    if isinstance(written, timedelta):
        return before(read_state(address, pool, None).now_ms, written)
    return written


def say_origin(first_offset: int) -> None:
    if first_offset:
        complain(f"Starting at offset {first_offset}: the rest precedes a trim or a fresh start.")


async def record(address: str, messages: Sequence[Message]) -> None:
    """Write a simulated history, but never on top of another."""
    from headrace.log.snapshot_writer import write_snapshots

    async with open_log(parse_address(address), write=True) as log:
        if await log.history.end():
            raise HeadraceError(
                f"{address} already holds a history", "Give --log a new file or topic prefix."
            )
        for start in range(0, len(messages), RECORDS_PER_APPEND):
            await log.history.append(messages[start : start + RECORDS_PER_APPEND])
        with progress("Taking snapshots") as on_progress:
            await write_snapshots(log, on_progress)
