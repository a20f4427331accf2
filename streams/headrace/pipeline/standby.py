"""When an allocator on Kafka claims a pool.

Kafka's group assigns the pools, but is slow to start and takes 6 s to miss a dead member. So an
allocator also claims a pool that nobody is serving. That is safe at any time, since the log's
epochs fence the loser, and the pool goes back to its assignee as soon as that one claims it.
"""

import asyncio
import time

import structlog

from headrace.core.engine.decide import ENGINE_VERSION, decide, wake_is_due
from headrace.core.state import ClusterState
from headrace.log.interface import Log
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.concurrency import Flag, until_first_ends
from headrace.pipeline.follower import Follower

POLL_S = 0.4
# The owner has this long for a decision that is due, and a multiple of what that took here.
PATIENCE_S = 2.5
PATIENCE_PER_CYCLE = 2

logger = structlog.get_logger()


async def serve_pool(allocator: Allocator, log: Log, assigned: Flag, is_vacant: bool) -> None:
    """`is_vacant` says that there is no other allocator. The caller keeps the follower current."""

    async def until_revoked() -> None:
        await assigned.until(True)
        await assigned.until(False)

    while True:
        if not is_vacant:
            await until_first_ends(assigned.until(True), _until_overdue(allocator.follower))
            if not assigned.is_set():
                logger.warning("a decision is overdue; claiming the pool", pool=log.name)
        is_vacant = False
        await until_first_ends(allocator.own(assigned.is_set), until_revoked())
        logger.info("the pool has moved to another allocator", pool=log.name)


async def _until_overdue(follower: Follower) -> None:
    """`decide` is pure, so a standby can tell whether the owner has something to say."""
    seen_revision, last_cycle_ms = -1, 0
    while True:
        last = _last_word(follower.state)
        await asyncio.sleep(POLL_S)
        state, began = follower.state, time.monotonic()
        has_changed = state.revision != seen_revision or wake_is_due(state, last_cycle_ms)
        # Another engine may rightly have nothing to say where this one would.
        is_comparable = state.chain.allocator.engine_version == ENGINE_VERSION
        if _last_word(state) != last or not (has_changed and is_comparable):
            continue
        seen_revision, last_cycle_ms = state.revision, state.now_ms
        if decide(state):
            await asyncio.sleep(PATIENCE_S + PATIENCE_PER_CYCLE * (time.monotonic() - began))
            await follower.catch_up()
            if _last_word(follower.state) == last and decide(follower.state):
                return


def _last_word(state: ClusterState) -> tuple[int, int]:
    return state.chain.allocator.epoch, state.chain.seq
