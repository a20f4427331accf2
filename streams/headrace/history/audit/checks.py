"""The audit itself: one pass over every record that has a state before it."""

from collections.abc import Callable, Container
from contextlib import aclosing, suppress
from dataclasses import replace

from headrace.history.audit.auditor import Audit, Auditor, FreshStart, Unchecked
from headrace.history.audit.seals import Head
from headrace.history.audit.witness import earliest_witness, witness_at
from headrace.log.interface import Log, MissingRecordError, TrimmedError


async def audit(
    log: Log,
    kept: Head | None,
    on_progress: Callable[[int, int], None],
    acknowledged: Container[FreshStart] = (),
) -> Audit:
    """`kept` is a head from an earlier audit. No snapshot is trusted unless the log was trimmed."""
    auditor, from_snapshot, fresh_starts = Auditor(kept), None, []
    with suppress(MissingRecordError):
        witness, label = await earliest_witness(log)
        if kept and kept.offset < witness.next_offset:
            raise TrimmedError(witness.next_offset, ", after the head that was given")
        auditor, from_snapshot = Auditor(kept, witness), label.offset if label else None
        if label and label.began_at:
            # A trim acknowledges nothing.
            fresh_starts.append(FreshStart(label.began_at, label.log))
    first, end = auditor.next_offset, await log.history.end()
    start = min(first, await log.history.start())
    unchecked = [Unchecked(0, start - 1, "trimmed"), Unchecked(start, first - 1, "no_state")]
    while auditor.next_offset < end:
        try:
            async with aclosing(log.history.read(auditor.next_offset, end)) as entries:
                async for entry in entries:
                    auditor.read(entry)
                    on_progress(entry.offset + 1 - first, end - first)
        except MissingRecordError:
            gap = auditor.next_offset
            auditor.meet_gap()
            with suppress(MissingRecordError):
                if gap < (later := await witness_at(log, None, on_progress)).next_offset:
                    auditor.open(later)
            if auditor.next_offset == gap:
                unchecked.append(Unchecked(gap, end - 1, "gap"))
                break
            unchecked.append(Unchecked(gap, auditor.next_offset - 1, "gap"))
    ranges = tuple(each for each in unchecked if each.first <= each.last)
    found = auditor.finish()
    fresh_starts += found.unacknowledged
    return replace(
        found,
        unchecked=ranges,
        from_snapshot=from_snapshot,
        unacknowledged=tuple(each for each in fresh_starts if each not in acknowledged),
    )
