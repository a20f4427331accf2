"""Opening and reading a log for a command."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from headrace.cli.options import (
    option,
    parse_time,
)
from headrace.cli.terminal import complain, progress, say
from headrace.clock import timestamp
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.log.interface import Log, Message
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import origin

if TYPE_CHECKING:
    from headrace.core.state import ClusterState

import gc

RECORDS_PER_APPEND = 1_000

MAX_OFFSET = 2**63 - 1
MAX_OFFSET_DIGITS = len(str(MAX_OFFSET))

FromOption = Annotated[
    int | None, option("from", "The first offset.", min=0, max=MAX_OFFSET, metavar="N")
]
ToOption = Annotated[
    int | None, option("to", "The last offset.", min=0, max=MAX_OFFSET, metavar="N")
]

# At Python's default, looking for garbage takes longer than restoring a large state.
ALLOCATIONS_PER_COLLECTION = 100_000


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


def check_range(start: int | None, last: int | None) -> None:
    if last is not None and (start or 0) > last:
        raise HeadraceError("--from is later than --to", "Swap them.")


async def read_state(log: str, pool: str | None, moment: int | datetime | None) -> "ClusterState":

    from headrace.log.cursor import Cursor

    async with reading(log, pool) as opened:
        cursor = Cursor(opened)
        with progress("Reading") as on_progress:
            state = await cursor.seek(moment, on_progress)
    if count := cursor.unreadable:
        complain(f"Passed over {count} unreadable records, from offset {cursor.first_unreadable}.")
    return state


def parse_moment(text: str | None, flag: str) -> int | datetime | None:
    if text is None:
        return None
    if text.strip().isdecimal() and len(text) <= MAX_OFFSET_DIGITS:
        return int(text)
    return parse_time(text, flag, ", or give an offset")


def print_heading(found: "ClusterState") -> bool:
    """Say where in the log this is. False if there is no cluster to show."""
    if not found.now_ms and not found.watches:
        say("No cluster has been recorded up to this point.")
        return False
    say(f"At offset {found.chain.offset}, {timestamp(found.now_ms)}")
    if not found.current:
        say("A list was under way or a watch was lost, so this may be incomplete.", "yellow")
    say()
    return True


def collect_seldom() -> None:
    """A state is large and long-lived, and what dies young is freed by its reference count."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
