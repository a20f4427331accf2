"""The binder role: apply the commands, and put every outcome in the log."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass, field

import structlog

from headrace.kube.api import Api
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.device_plugins.delivery import FOLLOW_UPS
from headrace.kube.device_plugins.reservation_sweeper import sweep_forever
from headrace.log.fresh_starts import fenced_id
from headrace.log.interface import Log
from headrace.log.records import command_in
from headrace.log.snapshots import id_of
from headrace.pipeline import metrics
from headrace.pipeline.binder.autoscalers import AutoscalerHints
from headrace.pipeline.binder.executor import ClusterCommand, Executor, subject
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.status_updater import EventRecorder, StatusUpdater
from headrace.pipeline.concurrency import BindLimiter, KeyedLocks, until_first_ends
from headrace.pipeline.health import HEALTH
from headrace.pipeline.publisher import Publisher
from headrace.pipeline.settings import Role
from headrace_schemas.commands import BindPod, Command, CommandId, EvictPod, ReportPending
from headrace_schemas.events import (
    BindFailed,
    BindSucceeded,
    Event,
    EvictionFailed,
    PartitionFailed,
    Policy,
)

# Past either limit, commands wait in the topic. Those that need a node's lock or wait for their
# claims count only towards the second, so that a stuck node or driver holds up no other. So do
# evictions, since all of a job's victims are detached before any goes.
MAX_AWAITED_OUTCOMES = 4_096
MAX_OPEN_COMMANDS = 200_000
COMMIT_INTERVAL_S = 1.0
LAST_COMMIT_TIMEOUT_S = 2

logger = structlog.get_logger()


class CommitTracker:
    """A crash repeats every command from the oldest one that is not finished."""

    def __init__(self) -> None:
        self.next_offset = 0
        self._open: dict[int, None] = {}
        """Oldest first."""

    def __len__(self) -> int:
        return len(self._open)

    @property
    def position(self) -> int:
        return next(iter(self._open), self.next_offset)

    def begin(self, offset: int) -> None:
        self._open[offset] = None
        self.next_offset = offset + 1

    def finish(self, offset: int) -> None:
        del self._open[offset]


@dataclass(frozen=True, slots=True)
class BinderContext:
    """What the binders of all pools in one process share."""

    api: Api
    policy: Policy
    agents: AgentSettings
    limiter: BindLimiter
    views: Mapping[str, LogView]
    node_locks: KeyedLocks = field(default_factory=KeyedLocks)


async def run_binders(context: BinderContext, logs: Sequence[Log]) -> None:
    binders = [Binder(context, log) for log in logs]
    with HEALTH.active_as(Role.BINDER, *(log.name for log in logs)):
        # The sweeper covers the whole cluster, so there is one for all pools.
        await until_first_ends(*(binder.run() for binder in binders), binders[0].sweep())


class Binder:
    def __init__(self, context: BinderContext, log: Log) -> None:
        self._context, self._log, view = context, log, context.views[log.name]
        api, limiter = context.api, context.limiter
        self._executor = Executor(api, view, limiter, context.agents, context.policy.evictions)
        self._outcomes = Publisher(
            log.history, epoch=None, can_linger=_confirms_a_bind, clock=view.now_ms
        )
        self._progress = CommitTracker()
        self._recorder = EventRecorder(api, view, limiter, self._progress.finish)
        self._statuses = StatusUpdater(api, log, limiter, context.views.values())
        self._hints = AutoscalerHints(api, context.views, context.agents, log.name)
        self._applying: set[CommandId] = set()
        self._unlimited = 0
        """How many of those do not count towards `MAX_AWAITED_OUTCOMES`."""
        self._in_follow_up: set[int] = set()
        """The offsets of binds whose follow-up a restart would have to make again."""
        self._committed = 0

    async def run(self) -> None:
        start = await self._log.binder_position()
        # The position outlives a topic that was made anew, and old commands expire from it.
        if not await self._log.commands.start() <= start <= await self._log.commands.end():
            start = await self._log.commands.start()
        self._progress.next_offset = self._committed = start
        logger.info("binder is active", position=start)
        try:
            await until_first_ends(
                self._read(start),
                self._outcomes.run(),
                self._recorder.run(),
                self._statuses.run(),
                self._hints.run(),
                self._executor.claims.sweep(),
                self._keep_committing(),
            )
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._commit(), LAST_COMMIT_TIMEOUT_S)

    async def sweep(self) -> None:
        agents, locks = self._context.agents, self._context.node_locks
        await sweep_forever(self._executor.agent_api, agents, locks.lock)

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
                elif (command := command_in(entry)) is None:
                    metrics.OUTCOMES.labels(self._log.name, "Unreadable").inc()
                    logger.warning("passed over an unreadable command", offset=entry.offset)
                    self._progress.finish(entry.offset)
                elif command.id.log == this_log:
                    self._take(entry.offset, command, tasks)
                elif isinstance(command, BindPod | EvictPod) and not fenced:
                    self._applying.add(command.id)
                    tasks.create_task(self._revoke(entry.offset, command))
                else:
                    self._progress.finish(entry.offset)
                await self._wait_below_limits()

    def _take(self, offset: int, command: Command, tasks: asyncio.TaskGroup) -> None:
        if command.id in self._applying:
            self._progress.finish(offset)
        elif isinstance(command, ReportPending):
            self._recorder.add(offset, command)
        else:
            self._applying.add(command.id)
            self._unlimited += _is_unlimited(command)
            # Tasks start in the order in which they are made, and so ask for locks in it.
            tasks.create_task(self._carry_out(offset, command))

    async def _revoke(self, offset: int, command: BindPod | EvictPod) -> None:
        """Its log is lost, and a paused binder of that log could still carry it out."""
        await self._executor.revoke(command)
        self._applying.discard(command.id)
        self._progress.finish(offset)

    async def _pass_fence(self, offset: int, fresh: str) -> None:
        """The old commands may be lost too, so any pending pod could have a bind under way."""
        fence = CommandId(log=fresh, pool=self._log.name, seq=0, index=0)
        await self._executor.revoke_unknown_binds(fence, self._context.policy.scheduler_names)
        self._progress.finish(offset)

    async def _wait_below_limits(self) -> None:
        while (  # noqa: ASYNC110 (only in a flood)
            len(self._applying) - self._unlimited - self._executor.claims.waiting
            >= MAX_AWAITED_OUTCOMES
            or len(self._progress) >= MAX_OPEN_COMMANDS
        ):
            await asyncio.sleep(0.05)

    async def _carry_out(self, offset: int, command: ClusterCommand) -> None:
        began, node = time.monotonic(), _node_to_lock(command)
        lock = self._context.node_locks.lock(node) if node else nullcontext()
        outcome = await self._executor.outcome(command, lock)
        metrics.OUTCOMES.labels(self._log.name, outcome.type).inc()
        if isinstance(outcome, BindSucceeded):
            metrics.BIND_SECONDS.labels(self._log.name).observe(time.monotonic() - began)
        await self._outcomes.publish(outcome)
        self._applying.remove(command.id)
        self._unlimited -= _is_unlimited(command)
        if isinstance(outcome, BindFailed | EvictionFailed):
            logger.warning(f"{command.type} failed", **subject(command), cause=outcome.cause)
            self._progress.finish(offset)
        elif isinstance(outcome, PartitionFailed):
            logger.warning(f"{command.type} failed", **subject(command), cause=outcome.cause)
            self._recorder.add(offset, command, outcome.cause)
        else:
            self._recorder.add(offset, command)
            if isinstance(command, BindPod) and command.dialect in FOLLOW_UPS:
                self._in_follow_up.add(offset)
                await FOLLOW_UPS[command.dialect](self._executor.agent_api, command)
                self._in_follow_up.remove(offset)

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL_S)
            await self._commit()

    async def _commit(self) -> None:
        if (position := min([self._progress.position, *self._in_follow_up])) != self._committed:
            await self._log.commit_binder_position(position)
            self._committed = position


def _confirms_a_bind(outcome: Event) -> bool:
    """Its resources have been reserved since the decision, so nothing waits for it."""
    return isinstance(outcome, BindSucceeded)


def _is_unlimited(command: ClusterCommand) -> bool:
    return isinstance(command, EvictPod) or _node_to_lock(command) is not None


def _node_to_lock(command: ClusterCommand) -> str | None:
    return None if isinstance(command, EvictPod) or command.dialect is None else command.node
