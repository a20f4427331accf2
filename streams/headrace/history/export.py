"""A log, or a range of it, as JSON Lines."""

from collections.abc import AsyncIterator, Callable

from headrace.core.chain import Chain
from headrace.history.export_lines import EXPORT_FORMAT, Heading, record_line
from headrace.history.moments import no_offset
from headrace.log.hashes import extend_to
from headrace.log.interface import Stream


async def export_lines(
    history: Stream, start: int, last: int | None, on_progress: Callable[[int, int], None]
) -> AsyncIterator[bytes]:
    """`start` may be the log's end, so that a regular export can find that nothing is new."""
    end = await history.end()
    if start > end or (last is not None and last >= end):
        raise no_offset(max(start, last or 0), end)
    stop = end if last is None else last + 1
    chain = await extend_to(Chain(), history, start)
    heading = {"type": "HeadraceExport", "version": EXPORT_FORMAT, "from": start}
    extent = {"records": stop - start, "hash_before": chain.log_hash.hex()}
    yield Heading.model_validate(heading | extent).encode()
    async for entry in history.read(start, stop):
        chain.extend(entry.offset, entry.value)
        yield record_line(entry, chain.log_hash)
        on_progress(entry.offset + 1 - start, stop - start)
