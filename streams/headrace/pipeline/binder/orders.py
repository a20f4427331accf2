"""Carrying out one command until it has an outcome."""

from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from headrace.backoff import Backoff
from headrace.clock import now_ms
from headrace.core.fold.decisions import BIND_LIFETIME_MS
from headrace.kube import binding, eviction
from headrace.kube.api import Api, ApiError
from headrace.kube.dialects import delivery
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.provisioning import supply_volumes
from headrace.kube.revocation import REVOKED, expiry
from headrace.pipeline.lanes import AGENT_CALLS_IN_FLIGHT, Lanes
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.events import PartitionFailed, PartitionSucceeded

# A bind that was decided on an older view, as across an outage, looks at its node first.
TRUSTED_VIEW_MS = 30_000

Order = BindPod | EvictPod | PartitionNode
Outcome = binding.Outcome | eviction.Outcome | PartitionSucceeded | PartitionFailed

logger = structlog.get_logger()


class Orders:
    def __init__(self, api: Api, lanes: Lanes, agents: AgentSettings, evictions: bool) -> None:
        self._api, self._lanes, self._agents, self._evictions = api, lanes, agents, evictions
        self.agent_api = api.limited(AGENT_CALLS_IN_FLIGHT)

    async def outcome(self, command: Order) -> Outcome:
        return await _until_known(command, partial(self._attempt, command))

    async def revoke(self, command: BindPod | EvictPod) -> None:
        async def attempt() -> Outcome:
            async with self._lanes.bind():
                if isinstance(command, BindPod):
                    return await binding.give_up(self._api, command, REVOKED)
                return await eviction.give_up(self._api, command, REVOKED)

        await _until_known(command, attempt)

    async def _attempt(self, command: Order) -> Outcome:
        if isinstance(command, BindPod):
            return await self._bind(command)
        if isinstance(command, EvictPod):
            return await self._evict(command)
        return await delivery.partition(self.agent_api, command, self._agents)

    async def _bind(self, command: BindPod) -> Outcome:
        # Provisioning takes minutes, so it holds no lane.
        cause = await supply_volumes(self._api, command) if command.volumes else None
        if deliver := delivery.DELIVERERS.get(command.dialect):
            cause = cause or await _overtaken(self.agent_api, command)
            if not cause:
                return await deliver(self.agent_api, command, self._agents)
        async with self._lanes.bind():
            if cause := cause or expiry(command) or await _overtaken(self._api, command):
                return await binding.give_up(self._api, command, cause)
            return await binding.bind(self._api, command)

    async def _evict(self, command: EvictPod) -> Outcome:
        # A command from before a restart can outlive the setting that allowed it.
        forbidden = None if self._evictions else "evictions are turned off"
        async with self._lanes.bind():
            if cause := forbidden or expiry(command):
                return await eviction.give_up(self._api, command, cause)
            return await eviction.evict(self._api, command)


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


async def _overtaken(api: Api, command: BindPod) -> str | None:
    """Why the node can no longer take the pod. An expired command fails without asking."""
    is_late = 0 <= command.expires_ms - now_ms() < BIND_LIFETIME_MS - TRUSTED_VIEW_MS
    return await binding.closure(api, command.node) if is_late else None
