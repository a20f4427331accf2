"""The log's running hash, without folding it."""

from headrace.core.chain import Chain
from headrace.log.interface import Stream


async def extend_to(chain: Chain, history: Stream, stop: int) -> Chain:
    """Hash the records that follow the chain's last, up to but not including `stop`."""
    async for entry in history.read(chain.offset + 1, stop):
        chain.extend(entry.offset, entry.value)
    return chain


async def id_of(history: Stream) -> str:
    """It waits for the first record."""
    return (await extend_to(Chain(), history, 1)).log_id
