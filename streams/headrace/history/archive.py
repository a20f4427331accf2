"""A folder of exports, which together hold what was trimmed from a log."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from headrace.core.ledger.chain import GENESIS, Chain
from headrace.errors import HeadraceError
from headrace.history.export import ExportFile, lines_after
from headrace.log.fresh_starts import extend
from headrace.log.interface import Entry, Log

# As much as an interruption can cost.
MAX_FILE_RECORDS = 100_000


class _Part(NamedTuple):
    first: int
    last: int
    path: Path


class Archive:
    """One pool's files. Hold the folder with `locked`."""

    def __init__(self, folder: Path, log: Log, on_progress: Callable[[int], None]) -> None:
        self._folder, self._log, self._on_progress = folder, log, on_progress
        name = re.compile(rf"{re.escape(log.name)}\.([0-9]{{12,}})-([0-9]{{12,}})\.jsonl")
        found = ((name.fullmatch(path.name), path) for path in folder.iterdir())
        self._parts = sorted(_Part(int(at[1]), int(at[2]), path) for at, path in found if at)
        self.written: list[Path] = []

    def whole_from(self, stop: int) -> int:
        """The first offset of the unbroken run of files that leads up to `stop`, by their names."""
        first = stop
        for part in reversed(self._parts):
            if part.first < first <= part.last + 1:
                first = part.first
        return first

    def check_leads_to(self, chain: Chain) -> None:
        """A file that starts from no known hash says nothing of the log's."""
        for part in self._parts:
            if part.last == chain.offset and chain.log_hash != GENESIS:
                with _opened(part) as file:
                    for _ in _entries(file):
                        pass
                unanchored = part.first and file.heading.hash_before == GENESIS.hex()
                if not unanchored and file.chain.log_hash != chain.log_hash:
                    raise _of_another_log(part)

    async def store(self, chain: Chain, stop: int, *, split: bool = True) -> None:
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
        async with aclosing(self._log.history.read(chain.offset + 1, stop)) as held:
            with _opened(part) as file:
                for entry in _entries(file):
                    if chain.offset < entry.offset < stop:
                        if entry != await anext(held):
                            raise _of_another_log(part)
                        extend(chain, entry)
                        self._on_progress(entry.offset)

    def make_durable(self) -> None:
        """The files' names, and the folder's own."""
        for folder in (self._folder, self._folder.resolve().parent):
            with _descriptor_of(folder) as descriptor:
                os.fsync(descriptor)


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


def _entries(file: ExportFile) -> Iterator[Entry]:
    with _damage_explained():
        yield from file.entries()


@contextmanager
def _damage_explained() -> Iterator[None]:
    """An export can be made again, but the records of an archive may be gone from the log."""
    try:
        yield
    except HeadraceError as error:
        remedy = "Nothing was trimmed. Restore the file from a backup, or move it elsewhere."
        raise HeadraceError(error.cause, remedy) from None


def _of_another_log(part: _Part) -> HeadraceError:
    return HeadraceError(
        f"{part.path} is of another log", "Nothing was trimmed. Give each log a folder of its own."
    )
