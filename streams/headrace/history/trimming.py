"""Retention: archive a log's old records, and then delete them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from headrace.core.ledger.chain import GENESIS, Chain
from headrace.errors import HeadraceError
from headrace.history.archive import Archive
from headrace.log.cursor import state_at
from headrace.log.interface import Log, TrimmableLog
from headrace.log.snapshots import (
    Label,
    label_in,
    labels_before,
    last_command,
    oldest_chain,
    restored,
)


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


async def trim(
    log: TrimmableLog, folder: Path, keep_ms: int, on_progress: Callable[[int, int], None]
) -> Trimmed:
    """Keep the log's last `keep_ms`, by its own clock."""
    start = await log.history.start()
    if not (kept := await _snapshot_to_keep(log, keep_ms)):
        return Trimmed(log.name, start)
    # The records since the snapshot before it stay, since readers check it against them.
    cut = max(start, kept.span_start)
    archive = Archive(folder, log, lambda offset: on_progress(offset + 1 - start, cut - start))
    await _archive(log, archive, start, kept)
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
    """How many to drop from the shelf's front. Another trim may depend on any newer one."""
    for place, label in enumerate(map(label_in, labels)):
        if label and label.log == kept.log and label.offset >= kept.offset:
            return place
    raise HeadraceError(
        f"the snapshot at offset {kept.offset} was deleted meanwhile",
        "Nothing was trimmed. Run it again.",
    )


async def _archive(log: Log, archive: Archive, start: int, kept: Label) -> None:
    if start >= (cut := kept.span_start):
        return
    chain = await oldest_chain(log)
    # Somebody else's trim may have left records whose hash nothing tells.
    await archive.store(Chain(offset=start - 1), min(chain.offset + 1, cut), split=False)
    archive.check_leads_to(chain)
    await archive.store(chain, cut)
    if chain.offset + 1 == cut and kept.span_hash not in (chain.log_hash.hex(), GENESIS.hex()):
        raise HeadraceError(
            f"the records before offset {cut} are not those that its snapshots were taken of",
            "Nothing was trimmed. Run `headrace audit`.",
        )
    archive.make_durable()


async def _finished_commands(log: Log) -> range:
    position, commands = await log.binder_position(), log.commands
    start, end = await commands.start(), await commands.end()
    # The last one stays: it tells a lost log's commands from this one's, and SQLite its end.
    last = found[0] if (found := await last_command(commands)) else end - 1
    return range(start, max(start, min(position, last)) if position <= end else start)
