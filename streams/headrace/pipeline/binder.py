"""The binder role: apply the commands, and put every outcome in the log."""

import asyncio
from contextlib import aclosing, suppress

import structlog
from pydantic import ValidationError

from headrace.backoff import Backoff
from headrace.core.chain import log_id
from headrace.kube import binding, eviction
from headrace.kube.api import Api, ApiError
from headrace.kube.dialects import delivery
from headrace.kube.dialects.settings import DEFAULT_AGENTS, AgentSettings
from headrace.kube.provisioning import supply_volumes
from headrace.kube.revocation import expiry
from headrace.log.interface import Entry, Log
from headrace.pipeline.announcer import Announcer
from headrace.pipeline.lanes import AGENT_CALLS_IN_FLIGHT, Lanes
from headrace.pipeline.node_turns import NodeTurns
from headrace.pipeline.progress import Progress
from headrace.pipeline.publisher import Publisher
from headrace.pipeline.status_writer import StatusWriter
from headrace.pipeline.tasks import until_first_ends
from headrace_schemas.commands import (
    BindPod,
    Command,
    CommandId,
    EvictPod,
    PartitionNode,
    ReportPending,
    decode_command,
)
from headrace_schemas.events import (
    BindFailed,
    BindSucceeded,
    Event,
    EvictionFailed,
    PartitionFailed,
    PartitionSucceeded,
)

# Past either limit, commands wait in the topic. Those that take turns count only towards the
# second, so that a line at a stuck node holds no other node up.
MAX_AWAITED_OUTCOMES = 4_096
MAX_OPEN_COMMANDS = 200_000
COMMIT_INTERVAL_S = 1.0
LAST_COMMIT_TIMEOUT_S = 2

Order = BindPod | EvictPod | PartitionNode
Outcome = binding.Outcome | eviction.Outcome | PartitionSucceeded | PartitionFailed

logger = structlog.get_logger()


class Binder:
    def __init__(
        self,
        api: Api,
        log: Log,
        *,
        evictions: bool = True,
        agents: AgentSettings = DEFAULT_AGENTS,
        lanes: Lanes | None = None,
        turns: NodeTurns | None = None,
        sweeps: bool = True,
    ) -> None:
        """The binders of one process share `lanes` and `turns`, and only one of them `sweeps`."""
        self._agents, self._sweeps = agents, sweeps
        self._api, self._log, self._evictions = api, log, evictions
        self._lanes, self._turns = lanes or Lanes(), turns or NodeTurns()
        self._agent_api = api.limited(AGENT_CALLS_IN_FLIGHT)
        self._outcomes = Publisher(log.history, epoch=None, can_linger=_confirms_a_bind)
        self._progress = Progress(0)
        self._announcer = Announcer(api, self._lanes, lambda offset: self._progress.finish(offset))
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
                self._announcer.run(),
                StatusWriter(self._api, self._log, self._lanes).run(),
                self._keep_place(),
                *([self._sweep()] if self._sweeps else []),
            )
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._commit(), LAST_COMMIT_TIMEOUT_S)

    async def _sweep(self) -> None:
        await delivery.sweep_forever(self._agent_api, self._agents, self._turns.turn_at)

    async def _read(self, start: int) -> None:
        (first,) = [entry async for entry in self._log.history.read(0, 1)]
        this_log = log_id(first.value)
        async with (
            asyncio.TaskGroup() as tasks,
            aclosing(self._log.commands.read(start)) as entries,
        ):
            async for entry in entries:
                self._progress.begin(entry.offset)
                command = _decoded(entry)
                if command is None or command.id.log != this_log or command.id in self._applying:
                    self._progress.finish(entry.offset)
                elif isinstance(command, ReportPending):
                    self._announcer.add(entry.offset, command)
                else:
                    self._applying.add(command.id)
                    self._taking_turns += _turn_of(command) is not None
                    # Tasks start in the order in which they are made, and so join the lines in it.
                    tasks.create_task(self._carry_out(entry.offset, command))
                await self._until_there_is_room()

    async def _until_there_is_room(self) -> None:
        while (  # noqa: ASYNC110 (only in a flood)
            len(self._applying) - self._taking_turns >= MAX_AWAITED_OUTCOMES
            or len(self._progress) >= MAX_OPEN_COMMANDS
        ):
            await asyncio.sleep(0.05)

    async def _carry_out(self, offset: int, command: Order) -> None:
        if node := _turn_of(command):
            async with self._turns.turn_at(node):
                outcome = await self._outcome(command)
        else:
            outcome = await self._outcome(command)
        await self._outcomes.publish(outcome)
        self._applying.remove(command.id)
        self._taking_turns -= node is not None
        if isinstance(outcome, BindFailed | EvictionFailed):
            logger.warning(f"{command.type} failed", **_subject(command), cause=outcome.cause)
            self._progress.finish(offset)
        elif isinstance(outcome, PartitionFailed):
            logger.warning(f"{command.type} failed", **_subject(command), cause=outcome.cause)
            self._announcer.add(offset, command, outcome.cause)
        else:
            self._announcer.add(offset, command)
            if isinstance(command, BindPod) and command.dialect in delivery.FOLLOW_UPS:
                self._following.add(offset)
                await delivery.FOLLOW_UPS[command.dialect](self._agent_api, command)
                self._following.remove(offset)

    async def _outcome(self, command: Order) -> Outcome:
        # A time-out alone settles nothing: the call may have landed, or may yet.
        backoff = Backoff()
        while True:
            try:
                if isinstance(command, BindPod):
                    return await self._bind(command)
                if isinstance(command, EvictPod):
                    return await self._evict(command)
                return await delivery.partition(self._agent_api, command, self._agents)
            except ApiError as error:
                logger.warning(
                    f"{command.type} has no outcome yet", **_subject(command), cause=str(error)
                )
            await backoff.pause()

    async def _bind(self, command: BindPod) -> Outcome:
        cause = None
        if command.volumes:
            # Provisioning takes minutes, so it holds no lane.
            cause = await supply_volumes(self._api, command)
        if not cause and (deliver := delivery.DELIVERERS.get(command.dialect)):
            return await deliver(self._agent_api, command, self._agents)
        async with self._lanes.bind():
            if cause := cause or expiry(command):
                return await binding.give_up(self._api, command, cause)
            return await binding.bind(self._api, command)

    async def _evict(self, command: EvictPod) -> Outcome:
        # A command from before a restart can outlive the setting that allowed it.
        forbidden = None if self._evictions else "evictions are turned off"
        async with self._lanes.bind():
            if cause := forbidden or expiry(command):
                return await eviction.give_up(self._api, command, cause)
            return await eviction.evict(self._api, command)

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


def _subject(command: Order) -> dict[str, str]:
    return {"node": command.node} if isinstance(command, PartitionNode) else {"pod": command.pod}


def _decoded(entry: Entry) -> Command | None:
    try:
        return decode_command(entry.value)
    except ValidationError:
        logger.warning("passed over an unreadable command", offset=entry.offset)
        return None
