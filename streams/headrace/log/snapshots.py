"""Finding the nearest good snapshot of a log's state."""

import zlib
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from headrace.core.chain import Chain
from headrace.core.snapshot.lines import SNAPSHOT_FORMAT
from headrace.core.snapshot.restore import restore
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.hashes import extend_to, id_of
from headrace.log.interface import Log, MissingRecordError
from headrace.log.snapshot_labels import Label, labels_on

# About a million pods.
MAX_STATE_BYTES = 2**30


class Start(NamedTuple):
    """A state to fold on from."""

    state: ClusterState
    label: Label | None = None
    """None for the empty state before the log's first record."""


async def nearest(log: Log, stop: int, time_ms: int | None = None) -> Start:
    """The newest good snapshot before the offset `stop`, and not after this time.

    `stop` must not be past the log's end.
    """
    # If the fault is the log's and not just the shelf's, the fold will meet it too.
    with suppress(HeadraceError):
        for label in await labels_on(log.snapshots):
            early_enough = label.offset < stop and (time_ms is None or label.time_ms <= time_ms)
            if early_enough and (state := await _restored(log, label)):
                return Start(state, label)
    return Start(ClusterState(log.name))


async def good_lines(log: Log, label: Label) -> bytes | None:
    """None if they are another log's, or cannot be read."""
    with suppress(MissingRecordError):
        if await id_of(log.history) == label.log:
            lines = await stored_lines(log, label)
            return lines if lines and await _span_matches(log, label) else None
    return None


async def stored_lines(log: Log, label: Label) -> bytes | None:
    """None if they are damaged, incomplete or of a newer format."""
    if label.format > SNAPSHOT_FORMAT:
        return None
    packed = b"".join([await log.snapshots.chunk(position) for position in label.chunks])
    with suppress(zlib.error):
        lines = zlib.decompressobj().decompress(packed, MAX_STATE_BYTES)
        if sha256(lines).hexdigest() == label.state_hash:
            return lines
    return None


async def _restored(log: Log, label: Label) -> ClusterState | None:
    if lines := await good_lines(log, label):
        with suppress(ValueError, LookupError):
            state = restore(lines.splitlines())
            found = state.chain.offset, state.chain.log_hash.hex(), state.now_ms
            return state if found == (label.offset, label.log_hash, label.time_ms) else None
    return None


async def _span_matches(log: Log, label: Label) -> bool:
    """Any decision in the span holds the hash of all before it, so those need not be read."""
    chain = Chain(offset=label.span_start - 1, log_hash=bytes.fromhex(label.span_hash))
    await extend_to(chain, log.history, label.offset + 1)
    return (chain.offset, chain.log_hash.hex()) == (label.offset, label.log_hash)
