"""`headrace events`, `state` and `replay`: the commands that read a log."""

import asyncio
from dataclasses import asdict
from datetime import datetime
from json import JSONEncoder
from typing import Annotated

import typer

from headrace.cli import logs
from headrace.cli.changes_view import print_changes
from headrace.cli.cluster_view import print_cluster
from headrace.cli.options import (
    AtOption,
    ConfigOption,
    JsonOption,
    LogOption,
    PoolOption,
    option,
    parse_time,
)
from headrace.cli.terminal import complain, print_json, print_lines, progress, say
from headrace.clock import timestamp
from headrace.core.state import ClusterState
from headrace.errors import FOUND_A_FAULT, HeadraceError
from headrace.history.changes import changed_rows, tables_of
from headrace.history.lines import lines_of
from headrace.history.moments import state_at
from headrace.history.replay import Replay
from headrace.history.replay import replay as replay_history
from headrace.log.interface import MissingRecordError

MAX_OFFSET = 2**63 - 1
MAX_OFFSET_DIGITS = len(str(MAX_OFFSET))

_compact_json = JSONEncoder(separators=(",", ":")).encode
# The first of these that differs explains the rest.
_CAUSES_OF_DIVERGENCE = {
    "log_hash": "A record before it has been altered, dropped or inserted.",
    "engine_version": "Another version of the engine made it. Replay it with that release.",
    "existence": "There was nothing to decide at the offset that it names as its basis.",
}


def events(
    log: LogOption,
    start: Annotated[
        int, option("from", "The first offset.", min=0, max=MAX_OFFSET, metavar="N")
    ] = 0,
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


def state(
    log: LogOption,
    at: AtOption = None,
    since: Annotated[
        str | None, option("since", "Only what changed after this.", metavar="OFFSET|TIME")
    ] = None,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show nodes, pods, jobs and queue shares at a point in the log."""
    end, start = parse_moment(at, "--at"), parse_moment(since, "--since")
    # The earlier first, since the log may be growing.
    earlier = None if start is None else asyncio.run(read_state(log, pool, start))
    found = asyncio.run(read_state(log, pool, end))
    if earlier:
        _show_changes(earlier, found, json)
    elif json:
        print_json(_heading(found) | tables_of(found))
    elif print_heading(found):
        print_cluster(found)


def replay(
    log: LogOption, pool: PoolOption = None, json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Make every recorded decision again, and compare the results."""

    async def run() -> Replay:
        async with logs.reading(log, pool) as opened:
            with progress("Replaying") as on_progress:
                return await replay_history(opened, on_progress)

    try:
        result = asyncio.run(run())
    except MissingRecordError as gap:
        complain(str(gap))
        raise typer.Exit(FOUND_A_FAULT) from None
    if json:
        print_json(asdict(result))
    else:
        _show_replay(result)
    if result.diverged or result.unreadable:
        raise typer.Exit(FOUND_A_FAULT)


def _show_replay(result: Replay) -> None:
    if first := result.first_divergence:
        say(f"{result.diverged} of {result.decisions} decisions came out differently.", "red")
        say(f"The first, at offset {first.offset}, differs in: {', '.join(first.fields)}.")
        if causes := [why for name, why in _CAUSES_OF_DIVERGENCE.items() if name in first.fields]:
            say(causes[0])
    else:
        say(f"All {result.decisions} decisions in {result.records} records reproduced.", "green")
        if result.unsealed:
            say(f"No decision's hash covers the last {result.unsealed} of the records yet.")
    if result.unreadable:
        say(
            f"{result.unreadable} unreadable records were passed over; `events` shows where.", "red"
        )


async def read_state(log: str, pool: str | None, moment: int | datetime | None) -> ClusterState:
    async with logs.reading(log, pool) as opened:
        with progress("Reading") as on_progress:
            return await state_at(opened, moment, on_progress)


def parse_moment(text: str | None, flag: str) -> int | datetime | None:
    if text is None:
        return None
    if text.strip().isdecimal() and len(text) <= MAX_OFFSET_DIGITS:
        return int(text)
    return parse_time(text, flag, ", or give an offset")


def print_heading(found: ClusterState) -> bool:
    """Say where in the log this is. False if there is no cluster to show."""
    if not found.now_ms and not found.watches:
        say("No cluster has been recorded up to this point.")
        return False
    say(f"At offset {found.chain.offset}, {timestamp(found.now_ms)}")
    if not found.current:
        say("A list was under way or a watch was lost, so this may be incomplete.", "yellow")
    say()
    return True


def _show_changes(earlier: ClusterState, later: ClusterState, json: bool) -> None:
    if earlier.chain.offset > later.chain.offset:
        raise HeadraceError("--since is later than --at", "Swap them.")
    before, after = tables_of(earlier), tables_of(later)
    if json:
        since = _heading(earlier) | changed_rows(before, after)
        print_json(_heading(later) | changed_rows(after, before) | {"since": since})
    else:
        say(f"From offset {earlier.chain.offset} to {later.chain.offset}")
        say()
        print_changes(before, after)


def _heading(found: ClusterState) -> dict[str, object]:
    return {
        "pool": found.pool,
        "offset": found.chain.offset,
        "time_ms": found.now_ms,
        "current": found.current,
    }
