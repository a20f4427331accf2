"""The informer role: the cluster's changes, and the passing of time, go into the log."""

import asyncio
from contextlib import aclosing, suppress

import structlog
from pydantic import ValidationError

from headrace.clock import now_ms
from headrace.kube.api import Api
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.kube.discovery import Lookout
from headrace.kube.objects.kinds import SOURCES, sources_for
from headrace.kube.permissions import watched_sources
from headrace.kube.reflector import Reflector
from headrace.log.interface import Entry, Message, Stream
from headrace.pipeline.claims import new_claim
from headrace.pipeline.publisher import Publisher
from headrace.pipeline.tasks import until_first_ends
from headrace_schemas.base import Model
from headrace_schemas.events import (
    Event,
    ObjectUpserted,
    Policy,
    PolicyChanged,
    SyncFinished,
    SyncStarted,
    Ticked,
    WatchLost,
)
from headrace_schemas.objects import Pod

BUSY_TICK_S = 1
IDLE_TICK_S = 60
# The active informer ticks each minute, so a log that is silent for longer has none.
TAKEOVER_SILENCE_S = IDLE_TICK_S + 15
FAREWELL_TIMEOUT_S = 2
# Nothing that it reads back is urgent, and a fetch for each record would be paid for each pod.
READ_PAUSE_S = 0.5

logger = structlog.get_logger()


class _Heading(Model):
    """The little that the informer needs of other workers' records."""

    role: str | None = None
    owner: str | None = None
    wake_ms: int | None = None


class Informer:
    def __init__(
        self, api: Api, history: Stream, policy: Policy, agents: AgentSettings = DEFAULT_AGENTS
    ) -> None:
        self._sources = sources_for(agents)
        self._api, self._history, self._policy = api, history, policy
        self._claimed = new_claim("informer")
        self._epoch = -1
        self._wake_ms: int | None = None

    async def claim(self) -> None:
        """From here until its lists finish, nothing is decided."""
        self._claimed = new_claim("informer")
        sought = await self._history.end()
        await self._history.append([Message.of(self._claimed)])
        # Read back, because a retried append may have landed twice, and the last one counts.
        async for entry in self._history.read(sought, await self._history.end()):
            if _heading(entry).owner == self._claimed.owner:
                self._epoch = entry.offset
        logger.info("informer is active", epoch=self._epoch)

    async def run(self) -> None:
        """Call after `claim`."""
        while True:
            await self._serve()
            logger.info("another informer has taken over; standing by")
            await self._until_silence()
            await self.claim()

    async def _serve(self) -> None:
        publisher = Publisher(self._history, self._epoch, self._echoes_a_bind)
        lookout, watched = Lookout(self._api), watched_sources(self._policy)
        reflectors = [
            Reflector(self._api, self._sources[each.kind], publisher.emit, lookout)
            for each in watched
        ]
        await publisher.emit(PolicyChanged(policy=self._policy))
        # All kinds are named in the first batch, so that a quick list cannot pass for all of them.
        for source in SOURCES:
            await publisher.emit(SyncStarted(kind=source.kind))
            if source not in watched:
                # Drops what an earlier run saw of it.
                await publisher.emit(SyncFinished(kind=source.kind))
        try:
            await until_first_ends(
                publisher.run(),
                lookout.run(),
                self._tick(publisher, reflectors),
                self._follow_until_superseded(),
                *(reflector.run() for reflector in reflectors),
            )
        except asyncio.CancelledError:
            await _bid_farewell(self._history, self._epoch)
            raise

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

    async def _tick(self, publisher: Publisher, reflectors: list[Reflector]) -> None:
        last_ms = now_ms()
        while True:
            await asyncio.sleep(BUSY_TICK_S)
            awaited = self._wake_ms is not None and last_ms < self._wake_ms
            due = awaited or now_ms() - last_ms >= IDLE_TICK_S * 1000
            if due and all(reflector.healthy for reflector in reflectors):
                last_ms = now_ms()
                await publisher.emit(Ticked())

    async def _follow_until_superseded(self) -> None:
        end = 0
        async with aclosing(self._history.read(self._epoch + 1)) as entries:
            async for entry in entries:
                heading = _heading(entry)
                if heading.role == "informer":
                    return
                if heading.wake_ms is not None:
                    self._wake_ms = heading.wake_ms
                if entry.offset + 1 >= end:
                    await asyncio.sleep(READ_PAUSE_S)
                    end = await self._history.end()

    async def _until_silence(self) -> None:
        end = None
        while end != (end := await self._history.end()):  # noqa: ASYNC110 (another process writes)
            await asyncio.sleep(TAKEOVER_SILENCE_S)


async def _bid_farewell(history: Stream, epoch: int) -> None:
    """Tell an allocator that outlives us not to decide on what we last saw."""
    publisher = Publisher(history, epoch)
    for source in SOURCES:
        await publisher.emit(WatchLost(kind=source.kind, cause="the informer stopped"))
    with suppress(TimeoutError):
        await asyncio.wait_for(publisher.flush(), FAREWELL_TIMEOUT_S)


def _heading(entry: Entry) -> _Heading:
    if entry.type != "EventBatch":
        with suppress(ValidationError):
            return _Heading.model_validate_json(entry.value)
    return _Heading()
