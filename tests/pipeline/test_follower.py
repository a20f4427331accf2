import asyncio

import pytest

from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.log.interface import Message
from headrace.pipeline.claims import new_claim
from headrace.pipeline.follower import Follower


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "delivered", [[0, 1, 2, 3, 4, 5], [5], [0, 1, 0, 1, 2, 5, 5], [3, 1, 5, 4]], ids=str
)
async def test_every_record_is_folded_once_and_in_order(log, delivered, at_once):
    claims = [new_claim("allocator") for _ in range(5)]
    await log.history.append([*map(Message.of, claims), Message("Junk", b"{")])
    entries = [entry async for entry in log.history.read(0, 6)]
    folded = []
    follower = Follower(log.history, folded.append)

    deliveries = [follower.advance(entries[offset]) for offset in delivered]
    if at_once:
        await asyncio.gather(follower.catch_up(), *deliveries)
    else:
        for delivery in deliveries:
            await delivery

    expected = ClusterState()
    assert folded == [fold(expected, entry.offset, entry.value) for entry in entries]
    assert follower.state.chain == expected.chain
