"""`headrace events`"""

import asyncio
from json import JSONEncoder
from typing import Annotated

from headrace.cli import logs
from headrace.cli.history import FromOption
from headrace.cli.options import (
    ConfigOption,
    LogOption,
    PoolOption,
    option,
)
from headrace.cli.terminal import print_lines
from headrace.history.lines import lines_of

_compact_json = JSONEncoder(separators=(",", ":")).encode


def events(
    log: LogOption,
    start: FromOption = 0,
    follow: Annotated[bool, option("follow", "Wait for new records.")] = False,
    pool: PoolOption = None,
    config: ConfigOption = None,
) -> None:
    """Print one JSON line for each event, claim and decision."""

    async def print_all() -> None:
        async with logs.reading(log, pool) as opened:
            end = await opened.history.end()
            async for entry in opened.history.read(min(start, end), None if follow else end):
                if entry.offset >= start:
                    print_lines(map(_compact_json, lines_of(entry)))

    asyncio.run(print_all())
