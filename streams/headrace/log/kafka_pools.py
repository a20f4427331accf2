"""Which pool each partition holds.

Each record of `PREFIX.pools` proposes a list, and counts only if it starts with the list before
it. So writers that race agree on the result, and a partition never changes its pool.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from headrace.core.state import DEFAULT_POOL
from headrace.errors import HeadraceError
from headrace.log.interface import Message
from headrace.log.kafka_clients import Clients
from headrace.log.kafka_stream import KafkaStream
from headrace.log.kafka_topics import POOLS, Topics
from headrace.log.pools import check_pool_names
from headrace.log.records import is_unused

_NAMES = TypeAdapter(tuple[str, ...])


async def stored_pools(clients: Clients, topics: Topics) -> tuple[str, ...]:
    """Empty if none were ever named."""
    pools: tuple[str, ...] = ()
    if await topics.partitions(POOLS):
        stream = KafkaStream(clients, POOLS, 0, None, await clients.consumer())
        async for record in stream.records(await stream.start(), await stream.end()):
            with suppress(ValidationError, HeadraceError):
                proposed = _NAMES.validate_json(record.value or b"")
                # They become the names of files.
                check_pool_names(proposed)
                pools = proposed if _starts_with(proposed, pools) else pools
    return pools


async def settle_pools(clients: Clients, topics: Topics, wanted: Sequence[str]) -> tuple[str, ...]:
    # Looked at first, since a rival stores its list before it writes to any pool.
    unnamed = (DEFAULT_POOL,) if await _only_the_first_has_records(clients, topics) else ()
    pools = await stored_pools(clients, topics) or unnamed
    if _starts_with(wanted, pools) and tuple(wanted) not in (pools, (DEFAULT_POOL,)):
        await topics.create({POOLS: 1})
        producer = await clients.producer()
        stream = KafkaStream(clients, POOLS, 0, producer, await clients.consumer())
        # The topic is compacted, which no trim can touch, and no key is used twice.
        await stream.append([Message("Pools", _NAMES.dump_json(tuple(wanted)), uuid.uuid4().hex)])
        pools = await stored_pools(clients, topics)
    if pools and pools != tuple(wanted):
        raise HeadraceError(
            f"the log's pools are {','.join(pools)}, and {','.join(wanted)} would move or drop one",
            "A pool keeps its partition. Name them in that order, and add new ones at the end.",
        )
    return tuple(wanted)


async def _only_the_first_has_records(clients: Clients, topics: Topics) -> bool:
    probe = await clients.consumer()
    numbers = range(await topics.partitions("log"))
    used = [not await is_unused(KafkaStream(clients, "log", each, None, probe)) for each in numbers]
    return any(used[:1]) and not any(used[1:])


def _starts_with(pools: Sequence[str], first: tuple[str, ...]) -> bool:
    return tuple(pools[: len(first)]) == first
