"""`headrace trim`"""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from headrace.cli.options import ConfigOption, JsonOption, LogOption, option
from headrace.cli.quantities import duration_ms
from headrace.cli.terminal import print_json, progress, say
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.history import trimming


def trim(
    log: LogOption,
    archive: Annotated[str, option("archive", "Where the old records go.", metavar="FOLDER")],
    keep: Annotated[
        str, option("keep", "How much history stays in the log, such as 30d.", metavar="DURATION")
    ],
    pool: Annotated[str | None, option("pool", "Only this node pool.")] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    from headrace.history import trimming
    from headrace.history.trimming import locked
    from headrace.log.address import parse_address
    from headrace.log.opening import open_log

    if (keep_ms := duration_ms(keep, "--keep")) is None:
        raise HeadraceError("--keep needs a length of time", "Write it as 12h or 30d.")
    if not archive:
        raise HeadraceError("--archive is empty", "Give a folder.")
    results: list[trimming.Trimmed] = []

    async def trim_each(folder: Path) -> None:
        async with open_log(parse_address(log), trim=True) as opened:
            pools = [opened.pool(name) for name in (opened.pools if pool is None else [pool])]
            with locked(folder):
                for each in pools:
                    with progress(f"Archiving {each.name}") as on_progress:
                        results.append(await trimming.trim(each, folder, keep_ms, on_progress))
                    if not json:
                        _print_result(results[-1], archive)

    asyncio.run(trim_each(Path(archive)))
    if json:
        print_json({"pools": [asdict(each) for each in results]})


def _print_result(result: "trimming.Trimmed", folder: str) -> None:
    if result.snapshot is None:
        say(f"Pool {result.pool}: nothing was trimmed, since no good snapshot is that old.")
        return
    say(
        f"Pool {result.pool}: deleted {result.records:,} archived records, {result.snapshots:,} "
        f"snapshots and {result.commands:,} finished commands."
    )
    for name in result.files:
        say(f"  Wrote {name}")
    if result.start:
        say(f"  Its history now starts after the snapshot at offset {result.snapshot}.")
    if result.archived_from:
        say(f"  {folder} lacks records before offset {result.archived_from}.", "yellow")
