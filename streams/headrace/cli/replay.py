"""`headrace replay`"""

import asyncio
from dataclasses import asdict

import typer

from headrace.cli.history import FromOption, ToOption, check_range
from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption
from headrace.cli.terminal import complain, print_json, progress
from headrace.errors import FOUND_A_FAULT


def replay(
    log: LogOption,
    start: FromOption = None,
    last: ToOption = None,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    from headrace.cli import logs
    from headrace.cli.views.replay import print_replay
    from headrace.history.replay import Replay
    from headrace.history.replay import replay as replay_history
    from headrace.log.interface import MissingRecordError

    check_range(start, last)

    async def run() -> Replay:
        async with logs.reading(log, pool) as opened:
            with progress("Replaying") as on_progress:
                return await replay_history(opened, on_progress, start, last)

    try:
        result = asyncio.run(run())
    except MissingRecordError as gap:
        complain(str(gap))
        raise typer.Exit(FOUND_A_FAULT) from None
    if json:
        print_json(asdict(result))
    else:
        print_replay(result)
    if result.found_a_fault:
        raise typer.Exit(FOUND_A_FAULT)
