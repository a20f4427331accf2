"""`headrace state`"""

import asyncio
from typing import TYPE_CHECKING, Annotated

from pydantic_core import to_json

from headrace.cli.history import parse_moment, print_heading, read_state
from headrace.cli.options import (
    AtOption,
    ConfigOption,
    JsonOption,
    LogOption,
    PoolOption,
    option,
)
from headrace.cli.terminal import print_bytes, say
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.core.state import ClusterState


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
    from headrace.cli.views.cluster import print_cluster
    from headrace.history.state_diff import tables_of

    end, start = parse_moment(at, "--at"), parse_moment(since, "--since")
    # The earlier first, since the log may be growing.
    earlier = None if start is None else asyncio.run(read_state(log, pool, start))
    found = asyncio.run(read_state(log, pool, end))
    if earlier:
        _show_changes(earlier, found, json)
    elif json:
        _print_tables(_heading(found) | tables_of(found))
    elif print_heading(found):
        print_cluster(found)


def _show_changes(earlier: "ClusterState", later: "ClusterState", json: bool) -> None:
    from headrace.cli.views.changes import print_changes
    from headrace.history.state_diff import changed_rows, tables_of

    if earlier.chain.offset > later.chain.offset:
        raise HeadraceError("--since is later than --at", "Swap them.")
    before, after = tables_of(earlier), tables_of(later)
    if json:
        since = _heading(earlier) | changed_rows(before, after)
        _print_tables(_heading(later) | changed_rows(after, before) | {"since": since})
    else:
        say(f"From offset {earlier.chain.offset} to {later.chain.offset}")
        say()
        print_changes(before, after)


def _print_tables(document: dict[str, object]) -> None:
    # Python's own encoder takes a second to indent ten thousand pods.
    print_bytes([to_json(document, indent=2, ensure_ascii=True)])


def _heading(found: "ClusterState") -> dict[str, object]:
    return {
        "pool": found.pool,
        "offset": found.chain.offset,
        "time_ms": found.now_ms,
        "current": found.current,
    }
