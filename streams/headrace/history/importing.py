"""Appending an export's records to a log. It writes no commands, so no binder hears of them."""

from collections.abc import Callable, Iterable, Iterator

from headrace.core.ledger.chain import GENESIS, Chain
from headrace.errors import HeadraceError
from headrace.history.export import ExportFile
from headrace.log.fresh_starts import extend_to
from headrace.log.interface import Entry, Message, Stream

MAX_APPEND_RECORDS = 1_000
MAX_APPEND_BYTES = 4 * 2**20

_ELSEWHERE = "Nothing was written. Give --log a new file or topic prefix, or a copy of that log."


async def import_records(
    history: Stream, file: ExportFile, chain: Chain, on_progress: Callable[[int, int], None]
) -> int:
    """Return how many were new. Those that the log holds already must be the same.

    `chain` is the log's, from no later than the file's start.
    """
    heading, end = file.heading, await history.end()
    stop = heading.start + heading.records
    if end < heading.start:
        raise gap(heading.start, f"the log has only {end} records")
    if heading.start <= chain.offset:
        raise HeadraceError(
            f"the log was trimmed, and its records before {chain.offset + 1} cannot be put back",
            "Nothing was written. Import them into a new file or topic prefix.",
        )
    await extend_to(chain, history, heading.start)
    # What follows a loss starts from no hash.
    if heading.hash_before not in (chain.log_hash.hex(), GENESIS.hex()):
        raise HeadraceError(
            f"the export is of another log: the {heading.start} records before it differ",
            "Nothing was written. Import it into a copy of the log that it came from.",
        )
    entries = file.entries()
    async for held in history.read(heading.start, min(end, stop)):
        if next(entries).value != held.value:
            raise HeadraceError(
                f"the log holds another history: its record {held.offset} differs", _ELSEWHERE
            )
    for batch in _batches(entries):
        last = await history.append([Message(entry.type, entry.value) for entry in batch])
        if last != batch[-1].offset:
            raise HeadraceError(
                f"something else wrote to the log after its record {batch[0].offset - 1}",
                "Import into a new topic prefix that nothing is running on.",
            )
        on_progress(last + 1 - end, stop - end)
    return max(0, stop - end)


def gap(start: int, cause: str) -> HeadraceError:
    return HeadraceError(
        f"the export starts at record {start}, but {cause}",
        "Nothing of it was written. Import the records before it first.",
    )


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += len(entry.value)
        if len(batch) >= MAX_APPEND_RECORDS or size >= MAX_APPEND_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
