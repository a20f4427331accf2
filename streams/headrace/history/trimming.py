"""Retention: archive a log's old records in a folder of exports, and then delete them."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from headrace.core.ledger.epochs_and_hashes import GENESIS, Chain
from headrace.errors import HeadraceError
from headrace.history.export import ExportFile, lines_after
from headrace.log.cursor import OnProgress, state_at
from headrace.log.fresh_starts import extend
from headrace.log.interface import Entry, Log
from headrace.log.snapshots import (
    Label,
    label_in,
    labels_before,
    last_command,
    oldest_chain,
    restored,
)

# As much as an interruption can cost.
MAX_FILE_RECORDS = 100_000


@dataclass(slots=True)
class Trimmed:
    pool: str
    start: int
    """The oldest record that is kept."""
    records: int = 0
    """How many were deleted."""
    snapshot: int | None = None
    """The offset of the oldest snapshot that is kept. None if no good one was old enough."""
    snapshots: int = 0
    commands: int = 0
    files: list[str] = field(default_factory=list)
    """Those that this trim wrote."""
    archived_from: int | None = None
    """From here the folder's files lead on to the log without a gap."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    if folder.is_file():
        raise HeadraceError(f"{folder} is a file", "Give --archive a folder.")
    # A volume that is not mounted must not be taken for a new archive.
    if not folder.parent.is_dir():
        raise HeadraceError(f"there is no folder {folder.parent}", "Check --archive, or create it.")
    folder.mkdir(exist_ok=True)
    with _descriptor_of(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadraceError(
                f"another trim is writing to {folder}", "Wait for it to finish."
            ) from None
        yield


async def trim(log: Log, folder: Path, keep_ms: int, on_progress: OnProgress) -> Trimmed:
    """Keep the log's last `keep_ms`, by its own clock."""
    start = await log.history.start()
    if not (kept := await _snapshot_to_keep(log, keep_ms)):
        return Trimmed(log.name, start)
    # The records since the snapshot before it stay, since readers check it against them.
    cut = max(start, kept.span_start)
    archive = _Archive(folder, log, lambda offset: on_progress(offset + 1 - start, cut - start))
    if start < cut:
        await archive.store_before(kept, start)
    labels = await log.snapshots.labels()
    dropped = _count_older(labels, kept)
    remaining = filter(None, map(label_in, labels[dropped:]))
    first_chunk = min(position for label in remaining for position in label.chunks)
    finished = await _finished_commands(log)
    await log.drop_before(cut, finished.stop, labels[dropped], first_chunk)
    files = [str(path) for path in archive.written]
    whole_from = archive.whole_from(cut)
    return Trimmed(
        log.name, cut, cut - start, kept.offset, dropped, len(finished), files, whole_from
    )


async def _snapshot_to_keep(log: Log, keep_ms: int) -> Label | None:
    present = await state_at(log, None)
    for label in await labels_before(log, present.chain.offset + 1):
        # One taken at a fresh start has no time yet, and may be a moment old.
        age_ms = present.now_ms - label.time_ms if label.time_ms else 0
        if age_ms >= keep_ms and await restored(log, label):
            return label
    return None


def _count_older(labels: list[bytes], kept: Label) -> int:
    """How many to drop from the store's front. Another trim may depend on any newer one."""
    for place, label in enumerate(map(label_in, labels)):
        if label and label.log == kept.log and label.offset >= kept.offset:
            return place
    raise HeadraceError(
        f"the snapshot at offset {kept.offset} was deleted meanwhile",
        "Nothing was trimmed. Run it again.",
    )


async def _finished_commands(log: Log) -> range:
    position, commands = await log.binder_position(), log.commands
    start, end = await commands.start(), await commands.end()
    # The last one stays: it tells a lost log's commands from this one's, and SQLite its end.
    last = found[0] if (found := await last_command(commands)) else end - 1
    return range(start, max(start, min(position, last)) if position <= end else start)


class _Part(NamedTuple):
    first: int
    last: int
    path: Path


class _Archive:
    """One pool's files. Hold the folder with `locked`."""

    def __init__(self, folder: Path, log: Log, on_progress: Callable[[int], None]) -> None:
        self._folder, self._log, self._on_progress = folder, log, on_progress
        name = re.compile(rf"{re.escape(log.name)}\.([0-9]{{12,}})-([0-9]{{12,}})\.jsonl")
        found = ((name.fullmatch(path.name), path) for path in folder.iterdir())
        self._parts = sorted(_Part(int(at[1]), int(at[2]), path) for at, path in found if at)
        self.written: list[Path] = []

    async def store_before(self, kept: Label, start: int) -> None:
        """Put the records from `start` up to the snapshot's span safely in files."""
        chain, cut = await oldest_chain(self._log), kept.span_start
        # Somebody else's trim may have left records whose hash nothing tells.
        await self._store(Chain(offset=start - 1), min(chain.offset + 1, cut), split=False)
        self._check_leads_to(chain)
        await self._store(chain, cut)
        if chain.offset + 1 == cut and kept.span_hash not in (chain.log_hash.hex(), GENESIS.hex()):
            raise HeadraceError(
                f"the records before offset {cut} are not those that its snapshots were taken of",
                "Nothing was trimmed. Run `headrace audit`.",
            )
        # The files' names must be durable too, and the folder's own.
        for folder in (self._folder, self._folder.resolve().parent):
            with _descriptor_of(folder) as descriptor:
                os.fsync(descriptor)

    def whole_from(self, stop: int) -> int:
        """The first offset of the unbroken run of files that leads up to `stop`, by their names."""
        first = stop
        for part in reversed(self._parts):
            if part.first < first <= part.last + 1:
                first = part.first
        return first

    def _check_leads_to(self, chain: Chain) -> None:
        """A file that starts from no known hash says nothing of the log's."""
        for part in self._parts:
            if part.last == chain.offset and chain.log_hash != GENESIS:
                with _opened(part) as file:
                    for _ in _entries(file):
                        pass
                unanchored = part.first and file.heading.hash_before == GENESIS.hex()
                if not unanchored and file.chain.log_hash != chain.log_hash:
                    raise _of_another_log(part)

    async def _store(self, chain: Chain, stop: int, *, split: bool = True) -> None:
        """See that the records between the chain and `stop` are in files, and extend it by them."""
        while (first := chain.offset + 1) < stop:
            part = next((each for each in self._parts if each.first <= first <= each.last), None)
            part = part or await self._write(
                chain, min(stop, first + MAX_FILE_RECORDS) if split else stop
            )
            await self._compare(part, chain, min(stop, part.last + 1))

    async def _write(self, chain: Chain, stop: int) -> _Part:
        first, pool = chain.offset + 1, self._log.name
        part = _Part(first, stop - 1, self._folder / f"{pool}.{first:012}-{stop - 1:012}.jsonl")
        before = Chain(offset=chain.offset, log_hash=chain.log_hash)
        with _written_whole(part.path, self._folder / f".{pool}.partial") as file:
            async for line in lines_after(before, self._log.history, stop):
                file.write(line + b"\n")
        self._parts = sorted([*self._parts, part])
        self.written.append(part.path)
        return part

    async def _compare(self, part: _Part, chain: Chain, stop: int) -> None:
        """Read the file back as `import` would, beside the records that are to be deleted."""
        async with aclosing(self._log.history.read(chain.offset + 1, stop)) as logged:
            with _opened(part) as file:
                for entry in _entries(file):
                    if chain.offset < entry.offset < stop:
                        if entry != await anext(logged):
                            raise _of_another_log(part)
                        extend(chain, entry)
                        self._on_progress(entry.offset)


@contextmanager
def _descriptor_of(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _written_whole(path: Path, unfinished: Path) -> Iterator[BinaryIO]:
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise HeadraceError(
            f"cannot write {path}: {error.strerror or error}",
            "Nothing was trimmed. See that the folder is writable and has room.",
        ) from None
    finally:
        # The log may be on the same disk.
        with suppress(OSError):
            unfinished.unlink()


@contextmanager
def _opened(part: _Part) -> Iterator[ExportFile]:
    with part.path.open(encoding="utf-8-sig") as text:
        with _damage_explained():
            file = ExportFile(text, str(part.path))
        if (file.heading.start, file.heading.records) != (part.first, part.last + 1 - part.first):
            raise HeadraceError(
                f"{part.path} does not hold the records that its name says",
                "Nothing was trimmed. Move it out of the folder.",
            )
        yield file


@contextmanager
def _damage_explained() -> Iterator[None]:
    """An export can be made again, but the records of an archive may be gone from the log."""
    try:
        yield
    except HeadraceError as error:
        remedy = "Nothing was trimmed. Restore the file from a backup, or move it elsewhere."
        raise HeadraceError(error.cause, remedy) from None


def _entries(file: ExportFile) -> Iterator[Entry]:
    with _damage_explained():
        yield from file.entries()


def _of_another_log(part: _Part) -> HeadraceError:
    return HeadraceError(
        f"{part.path} is of another log", "Nothing was trimmed. Give each log a folder of its own."
    )
