"""The commands that move records out of a log and into one: `export`, `import` and `trim`."""

import asyncio
import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli import logs, options
from headrace.cli.options import check_range, duration_ms, option
from headrace.cli.terminal import OnProgress, complain, print_bytes, print_json, progress, say
from headrace.errors import HeadraceError
from headrace.log.address import Address, parse_address
from headrace.log.interface import Log, NoLogError, chosen_pool
from headrace.log.opening import open_log
from headrace_schemas.records import NewerFormatError

if TYPE_CHECKING:
    from headrace.history.export import ExportFile
    from headrace.history.trimming import Trimmed


def export(
    log: options.Log, start: options.From = None, last: options.To = None, pool: options.Pool = None
) -> None:
    from headrace.history.export import export_lines

    check_range(start, last)

    async def print_all(opened: Log, on_progress: OnProgress) -> None:
        if start is None:
            logs.say_origin(await opened.history.start())
        async for line in export_lines(opened, start, last, on_progress):
            print_bytes([line])

    # A bar would be drawn across the lines.
    logs.read(log, pool, None if sys.stdout.isatty() else "Exporting", print_all)


def import_(
    files: Annotated[
        list[str],
        typer.Argument(help="From `export` or `trim`. - is standard input.", metavar="FILE..."),
    ],
    log: options.Log,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    address = parse_address(log)
    with ExitStack() as stack:
        checked = [stack.enter_context(_checked(file)) for file in files]
        checked.sort(key=lambda file: file.heading.start)
        added, end = asyncio.run(_import(checked, address, pool))
    present = sum(file.heading.records for file in checked) - added
    if json:
        print_json({"imported": added, "already_present": present, "records": end})
    else:
        were_there = f"; {present} were there already" if present else ""
        say(f"Imported {added} records{were_there}. The log holds {end}.")


@contextmanager
def _checked(file: str) -> "Iterator[ExportFile]":
    """Reads it all once before the log is touched. A pipe is copied to a temporary file."""
    from headrace.history.export import ExportFile

    name = "standard input" if file == "-" else file
    with ExitStack() as stack:
        source = sys.stdin.buffer if file == "-" else stack.enter_context(Path(file).open("rb"))
        text = io.TextIOWrapper(source, encoding="utf-8-sig")
        stack.callback(text.detach)
        copy = None
        if file == "-" or not text.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
        trial = ExportFile(text, name, copy)
        with progress("Checking") as on_progress:
            for done, _ in enumerate(trial.entries(), 1):
                on_progress(done, trial.heading.records)
        if trial.wrong_types:
            complain(
                f"{name}: {len(trial.wrong_types):,} of its lines, the first at the offset "
                f"{trial.wrong_types[0]}, have another type than their record. They are imported "
                "so, and readers that go by the type will pass over them."
            )
        (copy or text).seek(0)
        yield ExportFile(copy or text, name)


async def _import(files: "list[ExportFile]", address: Address, pool: str | None) -> tuple[int, int]:
    from headrace.history.export import gap, import_records
    from headrace.log.snapshot_writer import write_snapshots
    from headrace.log.snapshots import oldest_chain

    start = files[0].heading.start
    pools: tuple[str, ...] = ()
    # As a reader first, so that a refusal leaves no empty log or pool behind.
    if start or pool:
        with suppress(NoLogError):
            async with open_log(address) as log:
                pools = log.pools
    if start and not (pool in pools if pool else pools):
        raise gap(start, f"the {'pool' if pools else 'log'} does not exist")
    if pool and pool not in pools:
        pools += (pool,)
    async with open_log(address, write=True, pools=pools) as whole:
        log = chosen_pool(whole, pool)
        chain, added = await oldest_chain(log), 0
        for file in files:
            with progress("Importing") as on_progress:
                added += await import_records(log.history, file, chain, on_progress)
        # The records are safe as they are, for a later release to read.
        with suppress(NewerFormatError), progress("Taking snapshots") as on_progress:
            if commands := (await write_snapshots(log, on_progress)).open_commands():
                complain(
                    f"{len(commands)} of the log's commands have no outcome. None was sent, but "
                    "`headrace run` on this log would take them over."
                )
        return added, await log.history.end()


def trim(
    log: options.Log,
    archive: Annotated[str, option("archive", "Where the old records go.", "FOLDER")],
    keep: Annotated[
        str, option("keep", "How much history stays in the log, such as 30d.", "DURATION")
    ],
    pool: Annotated[str | None, option("pool", "Only this node pool.")] = None,
    json: options.Json = False,
) -> None:
    from headrace.history import trimming

    if (keep_ms := duration_ms(keep, "--keep")) is None:
        raise HeadraceError("--keep needs a length of time", "Write it as 12h or 30d.")
    if not archive:
        raise HeadraceError("--archive is empty", "Give a folder.")
    results: list[Trimmed] = []

    async def trim_each(folder: Path) -> None:
        async with open_log(parse_address(log), trim=True) as opened:
            pools = [opened.pool(name) for name in (opened.pools if pool is None else [pool])]
            with trimming.locked(folder):
                for each in pools:
                    with progress(f"Archiving {each.name}") as on_progress:
                        results.append(await trimming.trim(each, folder, keep_ms, on_progress))
                    if not json:
                        _print_result(results[-1], archive)

    asyncio.run(trim_each(Path(archive)))
    if json:
        print_json({"pools": [asdict(each) for each in results]})


def _print_result(result: "Trimmed", folder: str) -> None:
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
