"""The informer role: the cluster's changes, and the passing of time, go into the log."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from headrace.clock import now_ms
from headrace.core.state import DEFAULT_POOL
from headrace.kube.api import Api
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.kube.discovery import Lookout
from headrace.kube.objects.kinds import SOURCES, sources_for
from headrace.kube.permissions import watched_sources
from headrace.kube.reflector import Reflector
from headrace.log.interface import Log, Stream
from headrace.pipeline.following.recovery import old_commands_settled
from headrace.pipeline.informer.feed import Feed, claim_epoch
from headrace.pipeline.informer.pools.switchboard import Switchboard
from headrace.pipeline.roles import Role
from headrace.pipeline.tasks import Loop, until_first_ends
from headrace.pipeline.telemetry.vitals import VITALS
from headrace_schemas.events import (
    Event,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
    Ticked,
)
from headrace_schemas.objects import Pod

BUSY_TICK_S = 1
IDLE_TICK_S = 60
# The active informer ticks each minute, so a log that is silent for longer has none.
TAKEOVER_SILENCE_S = IDLE_TICK_S + 15

logger = structlog.get_logger()


class Informer:
    def __init__(
        self, api: Api, history: Stream, policy: Policy, agents: AgentSettings = DEFAULT_AGENTS
    ) -> None:
        self._sources = sources_for(agents)
        self._api, self._history, self._policy = api, history, policy
        self._histories = {DEFAULT_POOL: history}
        self._feeds: dict[str, Feed] = {}

    @property
    def has_claimed(self) -> bool:
        return bool(self._feeds)

    async def claim(self) -> None:
        """From here until its lists finish, nothing is decided."""
        self._feeds = {
            pool: Feed(history, await claim_epoch(history, pool), self._echoes_a_bind)
            for pool, history in self._histories.items()
        }
        epochs = ",".join(str(feed.epoch) for feed in self._feeds.values())
        logger.info("informer is active", epoch=epochs)

    async def run(self) -> None:
        """For an informer without a Lease. Call after `claim`."""
        while True:
            await self.serve()
            logger.info("another informer has taken over; standing by")
            await self._until_silence()

    async def serve(self) -> None:
        """One tenure, until another informer claims the log. It claims unless `claim` just has."""
        if not self.has_claimed:
            await self.claim()
        try:
            with VITALS.on_duty(Role.INFORMER, *self._feeds):
                await self._feed()
        except asyncio.CancelledError:
            await self._bid_farewell()
            raise
        finally:
            self._feeds = {}

    async def _bid_farewell(self) -> None:
        await asyncio.gather(*(feed.bid_farewell() for feed in self._feeds.values()))

    async def _feed(self) -> None:
        await self._watch(self._feeds[DEFAULT_POOL].publisher.emit)

    async def _watch(self, emit: Callable[[Event], Awaitable[None]], *beside: Loop) -> None:
        lookout, watched = Lookout(self._api), watched_sources(self._policy)
        held_up = 0

        async def pass_on(event: Event) -> None:
            nonlocal held_up
            held_up += 1
            try:
                await emit(event)
            finally:
                held_up -= 1

        def view_is_fresh() -> bool:
            # A watch that waits for room in one pool's queue brings no news for any pool.
            return not held_up and all(reflector.healthy for reflector in reflectors)

        reflectors = [
            Reflector(self._api, self._sources[each.kind], pass_on, lookout) for each in watched
        ]
        await emit(PolicyChanged(policy=self._policy))
        # All kinds are named in the first batch, so that a quick list cannot pass for all of them.
        for source in SOURCES:
            await emit(SyncStarted(kind=source.kind))
            if source not in watched:
                # Drops what an earlier run saw of it.
                await emit(SyncFinished(kind=source.kind))
        feeds = self._feeds.values()
        await until_first_ends(
            *(feed.publisher.run() for feed in feeds),
            lookout.run(),
            *(_tick(feed, view_is_fresh) for feed in feeds),
            *(feed.follow_until_superseded() for feed in feeds),
            *(reflector.run() for reflector in reflectors),
            *beside,
        )
        # The rival that has claimed one pool may die before it claims the others.
        await self._bid_farewell()

    def _echoes_a_bind(self, event: Event) -> bool:
        """One of our own pods has its node, which the state has known since the decision."""
        pod = event.object if isinstance(event, ObjectUpserted) else None
        return (
            isinstance(pod, Pod)
            and pod.scheduler_name in self._policy.scheduler_names
            and pod.node is not None
            and pod.phase == "Pending"
            and not pod.terminating
        )

    async def _until_silence(self) -> None:
        end = None
        while end != (end := await self._history.end()):  # noqa: ASYNC110 (another process writes)
            await asyncio.sleep(TAKEOVER_SILENCE_S)


class LogInformer(Informer):
    """Watches once, for every pool of a log."""

    def __init__(
        self, api: Api, log: Log, policy: Policy, agents: AgentSettings = DEFAULT_AGENTS
    ) -> None:
        super().__init__(api, log.history, policy, agents)
        self._log = log
        self._histories = {pool: log.pool(pool).history for pool in log.pools}

    async def _feed(self) -> None:
        for pool in self._log.pools:
            await old_commands_settled(self._log.pool(pool))
        if self._log.pools == (DEFAULT_POOL,):
            await super()._feed()
            return
        switchboard = Switchboard(self._log, self._feeds)
        if await switchboard.open(self._policy):
            await self._watch(switchboard.emit, switchboard.run())


async def _tick(feed: Feed, view_is_fresh: Callable[[], bool]) -> None:
    last_ms = now_ms()
    while True:
        await asyncio.sleep(BUSY_TICK_S)
        awaited = feed.wake_ms is not None and last_ms < feed.wake_ms
        due = awaited or now_ms() - last_ms >= IDLE_TICK_S * 1000
        if due and view_is_fresh():
            last_ms = now_ms()
            await feed.publisher.emit(Ticked())
