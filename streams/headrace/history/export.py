"""A log, or a range of it, as JSON Lines."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from headrace.core.ledger.chain import Chain
from headrace.history.export_lines import EXPORT_FORMAT, Heading, record_line
from headrace.history.moments import no_offset
from headrace.log.hashes import extend, extend_to
from headrace.log.interface import Log, LostLogError, Stream, TrimmedError
from headrace.log.snapshots import oldest_chain


async def export_lines(
    log: Log, start: int | None, last: int | None, on_progress: Callable[[int, int], None]
) -> AsyncIterator[bytes]:
    """`start` may be the log's end, so that a regular export can find that nothing is new."""
    oldest, end = await log.history.start(), await log.history.end()
    start = oldest if start is None else start
    if start > end or (last is not None and last >= end):
        raise no_offset(max(start, last or 0), end)
    stop = end if last is None else last + 1
    if start < oldest or stop < start:
        raise TrimmedError(oldest)
    chain = await _chain_before(log, start)
    async for line in lines_after(chain, log.history, stop):
        yield line
        on_progress(chain.offset + 1 - start, stop - start)


async def _chain_before(log: Log, start: int) -> Chain:
    with suppress(LostLogError):
        if (chain := await oldest_chain(log)).offset < start:
            return await extend_to(chain, log.history, start)
    # Nothing tells the hash here, but the records are still worth saving.
    return Chain(offset=start - 1)


async def lines_after(chain: Chain, history: Stream, stop: int) -> AsyncIterator[bytes]:
    """One whole export of what follows the chain, which is extended on the way."""
    start = chain.offset + 1
    heading = {"type": "HeadraceExport", "version": EXPORT_FORMAT, "from": start}
    extent = {"records": stop - start, "hash_before": chain.log_hash.hex()}
    yield Heading.model_validate(heading | extent).encode()
    async for entry in history.read(start, stop):
        extend(chain, entry)
        yield record_line(entry, chain.log_hash)
