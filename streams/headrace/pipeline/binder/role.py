"""The binder role: apply the commands, and put every outcome in the log."""

import asyncio
import time
from collections.abc import Collection
from contextlib import aclosing, suppress

import structlog

from headrace.kube.api import Api
from headrace.kube.dialects import delivery
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.log.fresh_starts import fenced_id
from headrace.log.interface import Entry, Log
from headrace.log.records import command_in
from headrace.log.snapshots import id_of
from headrace.pipeline import metrics
from headrace.pipeline.binder.executor import Executor, Order, subject
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.status_updater import Notifier, StatusWriter
from headrace.pipeline.concurrency import Lanes, NodeLocks, until_first_ends
from headrace.pipeline.publisher import Publisher
from headrace_schemas.commands import (
    BindPod,
    Command,
    CommandId,
    EvictPod,
    ReportPending,
)
from headrace_schemas.events import (
    BindFailed,
    BindSucceeded,
    Event,
    EvictionFailed,
    PartitionFailed,
    Policy,
)

# Past either limit, commands wait in the topic. Those that take turns count only towards the
# second, so that a line at a stuck node holds no other node up.
MAX_AWAITED_OUTCOMES = 4_096
MAX_OPEN_COMMANDS = 200_000
COMMIT_INTERVAL_S = 1.0
LAST_COMMIT_TIMEOUT_S = 2

logger = structlog.get_logger()


class Progress:
    """A crash repeats every command from the oldest one that is not finished."""

    def __init__(self, start: int) -> None:
        self._next = start
        self._open: dict[int, None] = {}
        """Oldest first."""

    def __len__(self) -> int:
        return len(self._open)

    @property
    def position(self) -> int:
        return next(iter(self._open), self._next)

    def begin(self, offset: int) -> None:
        self._open[offset] = None
        self._next = offset + 1

    def finish(self, offset: int) -> None:
        del self._open[offset]


class Binder:
    def __init__(
        self,
        api: Api,
        log: Log,
        view: LogView | None = None,
        *,
        evictions: bool = True,
        agents: AgentSettings = DEFAULT_AGENTS,
        lanes: Lanes | None = None,
        turns: NodeLocks | None = None,
        sweeps: bool = True,
        all_views: Collection[LogView] = (),
        scheduler_names: Collection[str] = Policy().scheduler_names,
    ) -> None:
        """The binders of one process share `lanes` and `turns`, and only one of them `sweeps`.

        Whoever gives it a `view` runs that. `all_views` are every pool's, if there are several.
        """
        self._view, self._runs_view = view or LogView(log), view is None
        self._all_views, self._scheduler_names = all_views or [self._view], scheduler_names
        self._agents, self._sweeps = agents, sweeps
        self._api, self._log = api, log
        self._lanes, self._turns = lanes or Lanes(), turns or NodeLocks()
        self._executor = Executor(api, self._view, self._lanes, agents, evictions)
        self._outcomes = Publisher(
            log.history, epoch=None, can_linger=_confirms_a_bind, clock=self._view.now_ms
        )
        self._progress = Progress(0)
        self._notifier = Notifier(
            api, self._view, self._lanes, lambda offset: self._progress.finish(offset)
        )
        self._applying: set[CommandId] = set()
        self._taking_turns = 0
        self._following: set[int] = set()
        """The offsets of binds whose follow-up a restart would have to make again."""
        self._committed = 0

    async def run(self) -> None:
        start = await self._log.binder_position()
        # The position outlives a topic that was made anew, and old commands expire from it.
        if not await self._log.commands.start() <= start <= await self._log.commands.end():
            start = await self._log.commands.start()
        self._progress, self._committed = Progress(start), start
        logger.info("binder is active", position=start)
        try:
            await until_first_ends(
                self._read(start),
                self._outcomes.run(),
                self._notifier.run(),
                StatusWriter(self._api, self._log, self._lanes, self._all_views).run(),
                self._keep_place(),
                *([self._view.run()] if self._runs_view else []),
                *([self._sweep()] if self._sweeps else []),
            )
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._commit(), LAST_COMMIT_TIMEOUT_S)

    async def _sweep(self) -> None:
        await delivery.sweep_forever(self._executor.agent_api, self._agents, self._turns.turn_at)

    async def _read(self, start: int) -> None:
        this_log, fenced = await id_of(self._log), False
        async with (
            asyncio.TaskGroup() as tasks,
            aclosing(self._log.commands.read(start)) as entries,
        ):
            async for entry in entries:
                self._progress.begin(entry.offset)
                if fresh := fenced_id(entry):
                    this_log, fenced = fresh, True
                    tasks.create_task(self._pass_fence(entry.offset, fresh))
                elif (command := self._decoded(entry)) and command.id.log == this_log:
                    self._take(entry.offset, command, tasks)
                elif isinstance(command, BindPod | EvictPod) and not fenced:
                    self._applying.add(command.id)
                    tasks.create_task(self._revoke(entry.offset, command))
                else:
                    self._progress.finish(entry.offset)
                await self._until_there_is_room()

    def _decoded(self, entry: Entry) -> Command | None:
        if (command := command_in(entry)) is None:
            metrics.OUTCOMES.labels(self._log.name, "Unreadable").inc()
            logger.warning("passed over an unreadable command", offset=entry.offset)
        return command

    def _take(self, offset: int, command: Command, tasks: asyncio.TaskGroup) -> None:
        if command.id in self._applying:
            self._progress.finish(offset)
        elif isinstance(command, ReportPending):
            self._notifier.add(offset, command)
        else:
            self._applying.add(command.id)
            self._taking_turns += _turn_of(command) is not None
            # Tasks start in the order in which they are made, and so join the lines in it.
            tasks.create_task(self._carry_out(offset, command))

    async def _revoke(self, offset: int, command: BindPod | EvictPod) -> None:
        """Its log is lost, and a paused binder of that log could still carry it out."""
        await self._executor.revoke(command)
        self._applying.discard(command.id)
        self._progress.finish(offset)

    async def _pass_fence(self, offset: int, fresh: str) -> None:
        """The old commands may be lost too, so any pending pod could have a bind under way."""
        fence = CommandId(log=fresh, pool=self._log.name, seq=0, index=0)
        await self._executor.revoke_unknown_binds(fence, self._scheduler_names)
        self._progress.finish(offset)

    async def _until_there_is_room(self) -> None:
        while (  # noqa: ASYNC110 (only in a flood)
            len(self._applying) - self._taking_turns >= MAX_AWAITED_OUTCOMES
            or len(self._progress) >= MAX_OPEN_COMMANDS
        ):
            await asyncio.sleep(0.05)

    async def _carry_out(self, offset: int, command: Order) -> None:
        began = time.monotonic()
        if node := _turn_of(command):
            async with self._turns.turn_at(node):
                outcome = await self._executor.outcome(command)
        else:
            outcome = await self._executor.outcome(command)
        metrics.OUTCOMES.labels(self._log.name, outcome.type).inc()
        if isinstance(outcome, BindSucceeded):
            metrics.BIND_SECONDS.labels(self._log.name).observe(time.monotonic() - began)
        await self._outcomes.publish(outcome)
        self._applying.remove(command.id)
        self._taking_turns -= node is not None
        if isinstance(outcome, BindFailed | EvictionFailed):
            logger.warning(f"{command.type} failed", **subject(command), cause=outcome.cause)
            self._progress.finish(offset)
        elif isinstance(outcome, PartitionFailed):
            logger.warning(f"{command.type} failed", **subject(command), cause=outcome.cause)
            self._notifier.add(offset, command, outcome.cause)
        else:
            self._notifier.add(offset, command)
            if isinstance(command, BindPod) and command.dialect in delivery.FOLLOW_UPS:
                self._following.add(offset)
                await delivery.FOLLOW_UPS[command.dialect](self._executor.agent_api, command)
                self._following.remove(offset)

    async def _keep_place(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await self._commit()

    async def _commit(self) -> None:
        if (position := min([self._progress.position, *self._following])) != self._committed:
            await self._log.commit_binder_position(position)
            self._committed = position


def _confirms_a_bind(outcome: Event) -> bool:
    """Its room has been reserved since the decision, so nothing waits for it."""
    return isinstance(outcome, BindSucceeded)


def _turn_of(command: Order) -> str | None:
    """The node whose turn it must wait for."""
    return None if isinstance(command, EvictPod) or command.dialect is None else command.node
