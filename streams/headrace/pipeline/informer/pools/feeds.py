"""The router at work: its events go to the pools' logs, and those tell it what may move."""

import asyncio
from collections.abc import Mapping

from headrace.core.state import ClusterState
from headrace.kube.objects.kinds import SOURCES
from headrace.log.interface import Log
from headrace.pipeline.following.follower import Follower
from headrace.pipeline.informer.feed import Feed
from headrace.pipeline.informer.pools.router import Router
from headrace_schemas.events import Event, Policy

MOVE_POLL_S = 0.25
# Pools' states are needed only while something moves. After this long they are let go.
KEEP_STATES_S = 300


class PoolFeeds:
    def __init__(self, log: Log, feeds: Mapping[str, Feed]) -> None:
        self._log, self._feeds = log, feeds
        self._followers: dict[str, Follower] = {}
        self._moving = asyncio.Event()
        self._router: Router

    async def open(self, policy: Policy) -> bool:
        """Call after claiming every pool. False if another informer has claimed one since."""
        states = {}
        for pool in self._feeds:
            if (state := await self._state_if_ours(pool)) is None:
                return False
            states[pool] = state
        kinds = (source.kind for source in SOURCES)
        self._router = Router(states, policy.scheduler_names, kinds, self._send)
        return True

    async def emit(self, event: Event) -> None:
        # All that it leads to is queued before any wait, so no other event can come between.
        self._router.route(event)
        if self._router.ownership.moves:
            self._moving.set()
        for feed in self._feeds.values():
            await feed.publisher.until_there_is_room()

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(KEEP_STATES_S):
                    await self._moving.wait()
            except TimeoutError:
                self._followers.clear()
            while self._router.ownership.moves:
                await asyncio.sleep(MOVE_POLL_S)
                await self._release_what_has_drained()
            self._moving.clear()

    async def _release_what_has_drained(self) -> None:
        ownership = self._router.ownership
        closed = dict(ownership.moves)
        for pool in sorted({pool for move in closed for pool in ownership.pools_to_leave(move)}):
            await self._feeds[pool].publisher.until_landed()
            # The batch that closed it must not be a lost one.
            if (state := await self._state_if_ours(pool)) and state.chain.batches.whole:
                ownership.release(pool, state, closed)

    async def _state_if_ours(self, pool: str) -> ClusterState | None:
        """A fenced informer's batches have not closed anything."""
        if pool not in self._followers:
            log = self._log.pool(pool)
            self._followers[pool] = Follower(log.history)
            await self._followers[pool].resume(log)
        await self._followers[pool].catch_up()
        state = self._followers[pool].state
        return state if state.chain.informer.epoch == self._feeds[pool].epoch else None

    def _send(self, pool: str, event: Event) -> None:
        self._feeds[pool].publisher.queue(event)
