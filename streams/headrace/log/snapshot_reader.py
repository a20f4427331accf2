"""Reading a stored snapshot, and telling whether it is this log's."""

import zlib
from collections.abc import Iterable
from contextlib import aclosing, suppress
from hashlib import sha256

from headrace.core.ledger.chain import Chain, log_id
from headrace.core.snapshot import SNAPSHOT_FORMAT
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.hashes import extend, extend_to
from headrace.log.interface import Log, MissingRecordError, entry_at
from headrace.log.records import record_in
from headrace.log.snapshot_labels import Label
from headrace_schemas.records import Decision

# About a million pods.
MAX_STATE_BYTES = 2**30


async def good_lines(log: Log, label: Label) -> bytes | None:
    """None if they are another log's, or cannot be read."""
    with suppress(MissingRecordError):
        if await _belongs(log, label):
            return await stored_lines(log, label)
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


def refuse_newer(labels: Iterable[Label]) -> None:
    """Before a trimmed log is given up as lost: a later release may still have its state."""
    if (newest := max((label.format for label in labels), default=0)) > SNAPSHOT_FORMAT:
        raise HeadraceError(
            f"the log was trimmed, its snapshots have format {newest}, and this release reads up "
            f"to {SNAPSHOT_FORMAT}",
            "Upgrade Headrace. Or delete the snapshots, and `run` rebuilds from the cluster.",
        )


async def _belongs(log: Log, label: Label) -> bool:
    history, start = log.history, await log.history.start()
    if not label.began_at <= label.span_start <= label.offset:
        return False
    if label.span_start < start:
        return await _next_decision_agrees(log, label)
    first = await entry_at(history, label.began_at) if label.began_at >= start else None
    if first and log_id(first.value) != label.log:
        return False
    # Any decision in the span holds the hash of all before it, so those need not be read.
    chain = await extend_to(before_span(label), history, label.offset + 1)
    return chain.log_hash.hex() == label.log_hash


async def _next_decision_agrees(log: Log, label: Label) -> bool:
    """For a snapshot whose own records were trimmed."""
    chain = Chain(offset=label.offset, log_hash=bytes.fromhex(label.log_hash))
    hashes = {chain.offset: label.log_hash}
    async with aclosing(log.history.read(label.offset + 1, await log.history.end())) as entries:
        async for entry in entries:
            if is_fresh_start(entry):
                break
            record = record_in(entry.value) if entry.type == "Decision" else None
            if isinstance(record, Decision) and record.basis_offset in hashes:
                return hashes[record.basis_offset] == record.log_hash
            extend(chain, entry)
            hashes[chain.offset] = chain.log_hash.hex()
    return False


def before_span(label: Label) -> Chain:
    return Chain(offset=label.span_start - 1, log_hash=bytes.fromhex(label.span_hash))
