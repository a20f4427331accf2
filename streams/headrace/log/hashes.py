"""The log's running hash, without folding it."""

from headrace.core.ledger.chain import GENESIS, Chain
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Stream


def extend(chain: Chain, entry: Entry) -> None:
    if is_fresh_start(entry):
        chain.log_hash = GENESIS
    chain.extend(entry.offset, entry.value)


async def extend_to(chain: Chain, history: Stream, stop: int) -> Chain:
    """Hash the records that follow the chain's last, up to but not including `stop`."""
    async for entry in history.read(chain.offset + 1, stop):
        extend(chain, entry)
    return chain
