"""What the commands that read a log share."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from headrace.cli.options import (
    option,
    parse_time,
)
from headrace.cli.terminal import complain, progress, say
from headrace.clock import timestamp
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.core.state import ClusterState

MAX_OFFSET = 2**63 - 1
MAX_OFFSET_DIGITS = len(str(MAX_OFFSET))

FromOption = Annotated[
    int | None, option("from", "The first offset.", min=0, max=MAX_OFFSET, metavar="N")
]
ToOption = Annotated[
    int | None, option("to", "The last offset.", min=0, max=MAX_OFFSET, metavar="N")
]


def check_range(start: int | None, last: int | None) -> None:
    if last is not None and (start or 0) > last:
        raise HeadraceError("--from is later than --to", "Swap them.")


async def read_state(log: str, pool: str | None, moment: int | datetime | None) -> "ClusterState":
    from headrace.cli import logs
    from headrace.log.cursor import Cursor

    async with logs.reading(log, pool) as opened:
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
