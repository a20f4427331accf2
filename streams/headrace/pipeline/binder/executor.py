"""Carrying out one command until it has an outcome."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import structlog

from headrace.backoff import Backoff
from headrace.kube import binding, eviction
from headrace.kube.api import Api, ApiError
from headrace.kube.binding import supply_volumes
from headrace.kube.dialects import delivery
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.revocation import REVOKED, Recheck, mark_pending_pods
from headrace.pipeline.binder.background_writes import persist
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.rechecks import Rechecks
from headrace.pipeline.lanes import AGENT_CALLS_IN_FLIGHT, Lanes
from headrace_schemas.commands import BindPod, CommandId, EvictPod, PartitionNode
from headrace_schemas.events import PartitionFailed, PartitionSucceeded

Order = BindPod | EvictPod | PartitionNode
Outcome = binding.Outcome | eviction.Outcome | PartitionSucceeded | PartitionFailed
T = TypeVar("T")

logger = structlog.get_logger()


@dataclass(slots=True)
class _Preparing:
    """The victims that one decision takes for one job, and that are still being detached."""

    count: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Executor:
    def __init__(
        self, api: Api, view: LogView, lanes: Lanes, agents: AgentSettings, evictions: bool
    ) -> None:
        self._api, self._lanes, self._agents, self._evictions = api, lanes, agents, evictions
        self.agent_api = api.limited(AGENT_CALLS_IN_FLIGHT)
        self._rechecks = Rechecks(self.agent_api, view, agents)
        self._preparing: dict[tuple[int, str | None], _Preparing] = {}

    async def outcome(self, command: Order) -> Outcome:
        return await _until_known(command, partial(self._attempt, command))

    async def revoke(self, command: BindPod | EvictPod) -> None:
        async def attempt() -> Outcome:
            async with self._lanes.bind():
                if isinstance(command, BindPod):
                    return await binding.give_up(self._api, command, REVOKED)
                return await eviction.give_up(self._api, command, REVOKED)

        await _until_known(command, attempt)

    async def revoke_unknown_binds(self, fence: CommandId, schedulers: Collection[str]) -> None:
        for name in schedulers:
            mark = partial(mark_pending_pods, self.agent_api, name, fence)
            await persist(mark, f"the pending pods of {name}")

    async def _attempt(self, command: Order) -> Outcome:
        recheck = partial(self._rechecks.lapse, command)
        if isinstance(command, BindPod):
            return await self._bind(command, recheck)
        if isinstance(command, EvictPod):
            return await self._evict(command, recheck)
        return await delivery.partition(self.agent_api, command, recheck, self._agents)

    async def _bind(self, command: BindPod, recheck: Recheck) -> Outcome:
        # Provisioning takes minutes, so it holds no lane.
        cause = await supply_volumes(self._api, command, recheck) if command.volumes else None
        if not cause and (deliver := delivery.DELIVERERS.get(command.dialect)):
            return await deliver(self.agent_api, command, recheck, self._agents)
        async with self._lanes.bind():
            if cause:
                return await binding.give_up(self._api, command, cause)
            return await binding.bind(self._api, command, recheck)

    async def _evict(self, command: EvictPod, recheck: Recheck) -> Outcome:
        async def attempt(step: Callable[[Api, EvictPod], Awaitable[T]]) -> T | eviction.Outcome:
            # A command from before a restart can outlive the setting that allowed it.
            forbidden = None if self._evictions else "evictions are turned off"
            async with self._lanes.bind():
                if cause := forbidden or await recheck():
                    return await eviction.give_up(self._api, command, cause)
                return await step(self._api, command)

        # A gang's other pods may crash as soon as one stops, so all are detached before any goes.
        group = command.id.seq, command.job
        preparing = self._preparing.setdefault(group, _Preparing())
        preparing.count += 1
        try:
            outcome = await attempt(eviction.prepare)
        finally:
            preparing.count -= 1
            if not preparing.count:
                self._preparing.pop(group).done.set()
        if outcome:
            return outcome
        await preparing.done.wait()
        return await attempt(eviction.evict)


def subject(command: Order) -> dict[str, str]:
    return {"node": command.node} if isinstance(command, PartitionNode) else {"pod": command.pod}


async def _until_known(command: Order, attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
    # A time-out alone settles nothing: the call may have landed, or may yet.
    backoff = Backoff()
    while True:
        try:
            return await attempt()
        except ApiError as error:
            logger.warning(
                f"{command.type} has no outcome yet", **subject(command), cause=str(error)
            )
        await backoff.pause()
