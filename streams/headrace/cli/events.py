"""`headrace events`"""

import asyncio
from json import JSONEncoder
from typing import Annotated

from headrace.cli.history import FromOption
from headrace.cli.options import (
    ConfigOption,
    LogOption,
    PoolOption,
    option,
)
from headrace.cli.terminal import print_lines

_compact_json = JSONEncoder(separators=(",", ":")).encode


def events(
    log: LogOption,
    start: FromOption = None,
    follow: Annotated[bool, option("follow", "Wait for new records.")] = False,
    pool: PoolOption = None,
    config: ConfigOption = None,
) -> None:
    from headrace.cli import logs
    from headrace.history.export import lines_of
    from headrace.log.interface import TrimmedError

    async def print_all() -> None:
        async with logs.reading(log, pool) as opened:
            oldest, end = await opened.history.start(), await opened.history.end()
            if start is None:
                logs.say_origin(oldest)
            elif start < oldest:
                raise TrimmedError(oldest)
            first = start or oldest
            async for entry in opened.history.read(min(first, end), None if follow else end):
                if entry.offset >= first:
                    print_lines(map(_compact_json, lines_of(entry)))

    asyncio.run(print_all())
