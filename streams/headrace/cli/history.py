"""`headrace events`, `state` and `replay`: the commands that read a log."""

import asyncio
import json as json_module
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

from headrace.cli import logs
from headrace.cli.cluster_view import print_cluster
from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption, option, parse_time
from headrace.cli.terminal import print_json, progress, say
from headrace.clock import timestamp
from headrace.core.rows import node_rows, pod_row, queue_rows
from headrace.core.state import ClusterState
from headrace.errors import FOUND_A_FAULT
from headrace.history.lines import lines_of
from headrace.history.moments import state_at
from headrace.history.replay import Replay
from headrace.history.replay import replay as replay_history
from headrace_schemas.base import Model

MAX_OFFSET_DIGITS = 19


def events(
    log: LogOption,
    start: Annotated[int, option("from", "The first offset.", min=0, max=2**62, metavar="N")] = 0,
    follow: Annotated[bool, option("follow", "Wait for new records.")] = False,
    pool: PoolOption = None,
    config: ConfigOption = None,
) -> None:
    """Print one JSON line for each event, claim and decision."""

    async def print_lines() -> None:
        async with logs.reading(log, pool) as history:
            end = await history.end()
            async for entry in history.read(min(start, end), None if follow else end):
                if entry.offset >= start:
                    for line in lines_of(entry):
                        print(json_module.dumps(line, separators=(",", ":")), flush=follow)

    asyncio.run(print_lines())


def state(
    log: LogOption,
    at: Annotated[str | None, option("at", "Default: the end.", metavar="OFFSET|TIME")] = None,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show the nodes, cards, pods and queue shares that the log adds up to."""
    moment = None
    if at is not None:
        is_offset = at.isdecimal() and len(at) <= MAX_OFFSET_DIGITS
        moment = int(at) if is_offset else parse_time(at, "--at")

    async def read() -> ClusterState:
        async with logs.reading(log, pool) as history:
            with progress("Reading") as on_progress:
                return await state_at(history, moment, on_progress)

    found = asyncio.run(read())
    if json:
        print_json(_state_document(found))
    elif not found.now_ms and not found.watches:
        say("No cluster has been recorded up to this point.")
    else:
        say(f"At offset {found.chain.offset}, {timestamp(found.now_ms)}")
        say()
        print_cluster(found)


def replay(
    log: LogOption, pool: PoolOption = None, json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Decide again at every recorded decision, and check that the results are the same."""

    async def run() -> Replay:
        async with logs.reading(log, pool) as history:
            with progress("Replaying") as on_progress:
                return await replay_history(history, on_progress)

    result = asyncio.run(run())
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
    else:
        say(f"All {result.decisions} decisions in {result.records} records reproduced.", "green")
    if result.unreadable:
        say(
            f"{result.unreadable} unreadable records were passed over; `events` shows where.", "red"
        )


def _state_document(found: ClusterState) -> dict[str, object]:
    rows: dict[str, Mapping[str, Model]] = {
        "nodes": node_rows(found),
        "pods": {key: pod_row(pod) for key, pod in sorted(found.pods.items())},
        "queues": queue_rows(found),
    }
    return {
        "pool": found.pool,
        "offset": found.chain.offset,
        "time_ms": found.now_ms,
        "current": found.current,
        **{
            name: {key: row.model_dump(exclude_none=True) for key, row in table.items()}
            for name, table in rows.items()
        },
    }
