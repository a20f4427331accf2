"""The informer role: the cluster's changes, and the passing of time, go into the log."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

import structlog

from headrace.backoff import Backoff, retry
from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.history.shadow_policy import is_marked
from headrace.kube.api import Api, ApiError
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS, AgentSettings
from headrace.kube.discovery import CrdWatcher, Probe, probe
from headrace.kube.objects.kinds import DRA_KINDS, SOURCES, sources_for
from headrace.kube.permissions import watched_sources
from headrace.kube.reflector import Reflector
from headrace.log.interface import Log, Stream
from headrace.log.records import record_in
from headrace.pipeline.concurrency import Loop, until_first_ends
from headrace.pipeline.health import HEALTH
from headrace.pipeline.informer.monitors import CrdIsolation, LogClock, keep_probing
from headrace.pipeline.informer.pool_router import PoolDispatcher
from headrace.pipeline.informer.pool_writer import MustListAgainError, PoolWriter, claim_epoch
from headrace.pipeline.informer.selectors import SelectorRunner
from headrace.pipeline.recovery import old_commands_settled
from headrace.pipeline.settings import Role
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
from headrace_schemas.records import Claimed, EventBatch

BUSY_TICK_S = 1
IDLE_TICK_S = 60
# The active informer ticks each minute, so a log that is silent for longer has none.
TAKEOVER_SILENCE_S = IDLE_TICK_S + 15

logger = structlog.get_logger()


class Informer:
    """Watches once, for every pool of a log."""

    def __init__(
        self, api: Api, log: Log, policy: Policy, agents: AgentSettings = DEFAULT_AGENTS
    ) -> None:
        self._api, self._log, self._policy = api, log, policy
        self._expressions: dict[str, str] = {}
        self._sources = sources_for(agents, policy.scheduler_names, self._expressions)
        self._pools = {pool: log.pool(pool) for pool in log.pools}
        # A shadow judges the cluster as a whole.
        if is_marked(policy):
            self._pools = {DEFAULT_POOL: log}
        self._writers: dict[str, PoolWriter] = {}
        self._clock = LogClock()

    @property
    def has_claimed(self) -> bool:
        return bool(self._writers)

    async def claim(self) -> None:
        """From here until its lists finish, nothing is decided."""
        can_linger, clock = self._echoes_a_bind, self._clock.now_ms
        self._writers = {
            pool: PoolWriter(log.history, await claim_epoch(log.history, pool), can_linger, clock)
            for pool, log in self._pools.items()
        }
        epochs = ",".join(str(writer.epoch) for writer in self._writers.values())
        logger.info("informer is active", epoch=epochs)

    async def run(self) -> None:
        """For an informer without a Lease. Call after `claim`."""
        while True:
            await self.serve()
            logger.info("another informer has taken over; standing by")
            await self._until_silence()

    async def serve(self) -> None:
        """One epoch, until another informer claims the log. It claims unless `claim` just has."""
        if not self.has_claimed:
            await self.claim()
        try:
            with HEALTH.active_as(Role.INFORMER, *self._writers):
                await self._run_until_superseded()
        except asyncio.CancelledError:
            await self._mark_watches_lost()
            raise
        finally:
            self._writers = {}

    async def _run_until_superseded(self) -> None:
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                return await self._run_epoch()
            except MustListAgainError as error:
                logger.warning("listing the cluster again", cause=str(error))
            # The claim stops all decisions, so it does not wait for the pause.
            await self.claim()
            if time.monotonic() - began > IDLE_TICK_S:
                backoff.reset()
            await backoff.pause()

    async def _mark_watches_lost(self) -> None:
        await asyncio.gather(*(writer.mark_watches_lost() for writer in self._writers.values()))

    async def _run_epoch(self) -> None:
        # A shadow has no binder to wait for.
        if not is_marked(self._policy):
            for log in self._pools.values():
                await old_commands_settled(log)
        if tuple(self._pools) == (DEFAULT_POOL,):
            await self._watch(self._writers[DEFAULT_POOL].publisher.emit)
        elif await (dispatcher := PoolDispatcher(self._log, self._writers)).open(self._policy):
            await self._watch(dispatcher.emit, dispatcher.run)

    async def _watch(
        self, emit: Callable[[Event], Awaitable[None]], *beside: Callable[[], Loop]
    ) -> None:
        crd_watcher, watched = CrdWatcher(self._api), watched_sources(self._policy)
        writers, held_up = self._writers.values(), 0

        async def pass_on(event: Event) -> None:
            nonlocal held_up
            held_up += 1
            try:
                await emit(event)
                # The fold takes the list for younger than every outcome before this event.
                if isinstance(event, SyncStarted) and event.kind == "Pod":
                    await asyncio.gather(*(writer.publisher.until_landed() for writer in writers))
            finally:
                held_up -= 1

        def view_is_fresh() -> bool:
            # A watch that waits for one pool's full queue brings no events for any pool.
            return not held_up and isolation.all_others_are_healthy

        selectors = SelectorRunner(pass_on, self._expressions)
        emits = dict.fromkeys(DRA_KINDS, selectors.emit)
        reflectors = [
            Reflector(self._api, self._sources[s.kind], emits.get(s.kind, pass_on), crd_watcher)
            for s in watched
        ]
        isolation = CrdIsolation(reflectors, pass_on)
        pods = next(each for each in reflectors if each.source.kind == "Pod")

        await self._start_clock()
        await emit(PolicyChanged(policy=self._policy))
        # All kinds are named in the first batch, so that a quick list cannot pass for all of them.
        for source in SOURCES:
            await emit(SyncStarted(kind=source.kind))
            if source not in watched:
                # Drops what an earlier run saw of it.
                await emit(SyncFinished(kind=source.kind))
        with HEALTH.watching(view_is_fresh):
            await until_first_ends(
                *(writer.publisher.run() for writer in writers),
                crd_watcher.run(),
                *(_tick(writer, self._clock, view_is_fresh) for writer in writers),
                *(writer.follow_until_superseded() for writer in writers),
                self._clock.report_own_clock(),
                *(reflector.run() for reflector in reflectors),
                isolation.run(),
                selectors.run(),
                keep_probing(self._api, pods, self._compare_clocks, pass_on),
                *(run() for run in beside),
            )
        # Another informer that has claimed one pool may die before it claims the others.
        await self._mark_watches_lost()

    async def _start_clock(self) -> None:
        """The time since the last informer's batch counts as far as both clocks say it passed."""
        writers = self._writers.values()
        were_behind_ms = [await writer.last_clock_ahead_ms() for writer in writers]
        found = await retry(lambda: probe(self._api), ApiError, "cannot reach the API server")
        ahead_ms = self._clock.start(found)
        for writer, was_behind_ms in zip(writers, were_behind_ms, strict=True):
            writer.publisher.note_step(max(0, was_behind_ms + ahead_ms))

    def _compare_clocks(self, found: Probe) -> None:
        if by_ms := self._clock.compare(found):
            for writer in self._writers.values():
                writer.publisher.note_step(by_ms)
                writer.publisher.queue(Ticked())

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
        end = await self._log.history.end()
        while True:
            await asyncio.sleep(TAKEOVER_SILENCE_S)
            start, end = end, await self._log.history.end()
            if not await _has_informers_record(self._log.history, start, end):
                return


async def _has_informers_record(history: Stream, start: int, stop: int) -> bool:
    async with aclosing(history.read(start, stop)) as entries:
        async for entry in entries:
            match record_in(entry.value):
                case EventBatch(epoch=int()) | Claimed(role="informer"):
                    return True
    return False


async def _tick(writer: PoolWriter, clock: LogClock, view_is_fresh: Callable[[], bool]) -> None:
    last = time.monotonic()
    while True:
        await asyncio.sleep(BUSY_TICK_S)
        silent_s = time.monotonic() - last
        wake_ms = writer.wake_ms
        # A Reservation may be weeks away, and a record each second until then would fill the log.
        left_ms = math.inf if wake_ms is None else wake_ms - clock.now_ms()
        awaited = -silent_s * 1000 - 1 < left_ms < IDLE_TICK_S * 1000
        if (awaited or silent_s >= IDLE_TICK_S) and view_is_fresh():
            last = time.monotonic()
            await writer.publisher.emit(Ticked())
