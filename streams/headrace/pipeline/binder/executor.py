"""Carrying out one command until it has an outcome."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from headrace.backoff import retry
from headrace.kube import binding, eviction
from headrace.kube.api import Api, ApiError, cluster_scoped, namespaced, pods_on
from headrace.kube.binding import bind_volumes
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.device_plugins.delivery import DELIVERERS, Delivery
from headrace.kube.device_plugins.nos_delivery import partition
from headrace.kube.objects.kinds import sources_for
from headrace.kube.revocation import EXPIRED, REVOKED, Recheck, mark_pending_pods
from headrace.pipeline.binder.claims import ClaimBinder
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.status_updater import write_with_retries
from headrace.pipeline.concurrency import AGENT_CALLS_IN_FLIGHT, BindLimiter
from headrace_schemas.commands import BindPod, CommandId, EvictPod, PartitionNode
from headrace_schemas.events import BindFailed, PartitionFailed, PartitionSucceeded
from headrace_schemas.objects import Node

ClusterCommand = BindPod | EvictPod | PartitionNode
Outcome = binding.Outcome | eviction.Outcome | PartitionSucceeded | PartitionFailed
Lock = AbstractAsyncContextManager[None]
T = TypeVar("T")


# For so long, what the API server has confirmed is not asked again. It is as long again for every
# so many pods of a gang, or the asking would leave no time for its commands.
CONFIRMED_S = 1.0
PODS_PER_CONFIRMED_S = 512

_CLOSED = "the log no longer has this command open"


@dataclass(slots=True)
class _Preparing:
    """The victims that one decision takes for one job, and that are still being detached."""

    count: int = 0
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Executor:
    def __init__(
        self, api: Api, view: LogView, limiter: BindLimiter, agents: AgentSettings, evictions: bool
    ) -> None:
        self._api, self._limiter, self._agents, self._evictions = api, limiter, agents, evictions
        self.agent_api = api.limited(AGENT_CALLS_IN_FLIGHT)
        self._rechecks = Rechecks(self.agent_api, view, agents)
        self.claims = ClaimBinder(api, view, limiter)
        self._preparing: dict[tuple[int, str | None], _Preparing] = {}

    async def outcome(self, command: ClusterCommand, node_lock: Lock) -> Outcome:
        attempt = partial(_until_known, command, partial(self._attempt, command))
        if not (isinstance(command, BindPod) and command.claims):
            async with node_lock:
                return await attempt()
        async with self.claims.using_devices(command):
            # Outside the lock, whose holder may be a pod of its gang that waits for these claims.
            outcome = await _until_known(command, partial(self._write_claims, command))
            if outcome is None:
                async with node_lock:
                    outcome = await attempt()
            if isinstance(outcome, BindFailed):
                await self.claims.undo(command)
        return outcome

    async def revoke(self, command: BindPod | EvictPod) -> None:
        async def attempt() -> Outcome:
            async with self._limiter.bind():
                if isinstance(command, BindPod):
                    return await binding.give_up(self._api, command, REVOKED)
                return await eviction.give_up(self._api, command, REVOKED)

        await _until_known(command, attempt)
        if isinstance(command, BindPod):
            await self.claims.revoke(command)

    async def revoke_unknown_binds(self, fence: CommandId, schedulers: Collection[str]) -> None:
        for name in schedulers:
            mark = partial(mark_pending_pods, self.agent_api, name, fence)
            await write_with_retries(mark, f"the pending pods of {name}")

    async def _attempt(self, command: ClusterCommand) -> Outcome:
        recheck = partial(self._rechecks.why_withdrawn, command)
        if isinstance(command, BindPod):
            return await self._bind(command, recheck)
        if isinstance(command, EvictPod):
            return await self._evict(command, recheck)
        return await partition(self.agent_api, command, recheck, self._agents)

    async def _write_claims(self, command: BindPod) -> Outcome | None:
        recheck = partial(self._rechecks.why_withdrawn, command)
        if cause := await self.claims.write(command, recheck):
            async with self._limiter.bind():
                return await binding.give_up(self._api, command, cause)
        return None

    async def _bind(self, command: BindPod, recheck: Recheck) -> Outcome:
        # Drivers and provisioning take minutes, so they do not count as a bind in flight.
        cause = await self.claims.until_ready(command, recheck)
        if command.volumes and not cause:
            cause = await bind_volumes(self._api, command, recheck)
        if not cause and (deliver := DELIVERERS.get(command.dialect)):
            return await deliver(Delivery(self.agent_api, command, recheck, self._agents))
        async with self._limiter.bind():
            if cause:
                return await binding.give_up(self._api, command, cause)
            return await binding.bind(self._api, command, recheck)

    async def _evict(self, command: EvictPod, recheck: Recheck) -> Outcome:
        async def attempt(step: Callable[[Api, EvictPod], Awaitable[T]]) -> T | eviction.Outcome:
            # A command from before a restart can outlive the setting that allowed it.
            forbidden = None if self._evictions else "evictions are turned off"
            async with self._limiter.bind():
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


async def _until_known(command: ClusterCommand, call: Callable[[], Awaitable[T]]) -> T:
    # A time-out alone settles nothing: the call may have landed, or may yet.
    return await retry(call, ApiError, f"{command.type} has no outcome yet", **subject(command))


def subject(command: ClusterCommand) -> dict[str, str]:
    return {"node": command.node} if isinstance(command, PartitionNode) else {"pod": command.pod}


class StaleLogError(ApiError):
    """The cluster has changed unseen. The command waits for an informer, or until it expires."""


class Rechecks:
    """Whether a command may still be carried out, asked just before each write that it makes.

    The log answers that, so an ordinary bind costs no call to the API server. Only when no informer
    is known to be at work is the API server asked whether the log is still right.
    """

    def __init__(self, api: Api, view: LogView, agents: AgentSettings) -> None:
        self._api, self._view = api, view
        self._read_node = sources_for(agents)["Node"].read
        self._asking = asyncio.Lock()
        self._confirmed: dict[Hashable, float] = {}
        """By a node's name, a pod's key, or a decision and a job, until when."""

    async def why_withdrawn(self, command: ClusterCommand) -> str | None:
        """Why it must go no further. Raises `ApiError` if that cannot be told yet."""
        view = self._view
        await view.refresh(command.id.seq)
        if isinstance(command, PartitionNode):
            return self._partition_withdrawal(command)
        if (cause := self._pod_withdrawal(command)) or view.is_live:
            return cause
        await self._confirm(command)
        await view.refresh()
        return self._pod_withdrawal(command)

    def _partition_withdrawal(self, command: PartitionNode) -> str | None:
        state = self._view.state
        node = state.nodes.get(command.node)
        if command.id.log != state.chain.log_id or not (node and node.object):
            return _CLOSED
        plans = node.partitioning
        if plans and plans.wanted and plans.wanted.id == command.id:
            return self._expiry(plans.wanted)
        # It closes as soon as the node shows its geometry, which may be before we have seen that.
        # So only a failure is final.
        return _CLOSED if plans and plans.backoff else self._expiry(command)

    def _pod_withdrawal(self, command: BindPod | EvictPod) -> str | None:
        if pod := self._view.state.outstanding.get(command.pod):
            for each in (pod.command, pod.eviction):
                if each and vars(each.id) == vars(command.id):
                    return self._view.withdrawals.cause(pod, each) or self._expiry(each)
        return _CLOSED

    def _expiry(self, command: ClusterCommand) -> str | None:
        """Given the state's own copy, whose time moves when the log's is set."""
        return EXPIRED if self._view.now_ms() > command.expires_ms else None

    async def _confirm(self, command: BindPod | EvictPod) -> None:
        async with self._asking:
            state, now_s = self._view.state, time.monotonic()
            if self._view.is_live or (pod := state.pods.get(command.pod)) is None:
                return
            gang = command.id.seq, pod.job if isinstance(command, BindPod) else command.job
            if all(self._confirmed.get(key, 0) > now_s for key in (gang, pod.node)):
                return
            self._confirmed = {key: end for key, end in self._confirmed.items() if end > now_s}
            # All of a gang's, or it could be left half bound.
            if isinstance(command, BindPod):
                pods = [p for p in (pod.job.pods.values() if pod.job else [pod]) if p.command]
            else:
                preemptor = state.job_index.jobs.get(command.job or "")
                pods = [p for p in preemptor.placed() if p.nominated] if preemptor else []
            more_s = CONFIRMED_S * (len(pods) // PODS_PER_CONFIRMED_S)
            await self._ask(self._confirm_node, {p.node for p in (pod, *pods) if p.node}, more_s)
            waiting = (p.key for p in pods if p.nominated and not p.replaces)
            await self._ask(self._confirm_pod, waiting, more_s)
            self._confirmed.setdefault(gang, time.monotonic() + more_s)

    async def _ask(
        self, confirm: Callable[[str], Awaitable[None]], keys: Iterable[str], more_s: float
    ) -> None:
        due = sorted(key for key in keys if key not in self._confirmed)
        for answer in await asyncio.gather(*map(confirm, due), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
        self._confirmed |= dict.fromkeys(due, time.monotonic() + CONFIRMED_S + more_s)

    async def _confirm_node(self, name: str) -> None:
        raw = await self._api.find(cluster_scoped("nodes", name))
        there = {pod["metadata"]["uid"] for pod in await pods_on(self._api, name)}
        state = self._view.state
        node, described = state.nodes.get(name), self._read_node(raw).object if raw else None
        # A pool's log shows its own nodes without a pool.
        if isinstance(described, Node) and described.pool == state.pool:
            described = described.model_copy(update={"pool": None})
        if not (described and node and node.object == described):
            raise StaleLogError(f"the node {name} has changed, and no informer has logged it yet")
        if not there <= {pod.uid for pod in node.pods.values()}:
            raise StaleLogError(f"the node {name} has a pod that no informer has logged yet")

    async def _confirm_pod(self, key: str) -> None:
        raw = await self._api.find(namespaced("pods", key))
        metadata, pod = raw["metadata"] if raw else {}, self._view.state.pods.get(key)
        if pod and (metadata.get("uid") != pod.uid or "deletionTimestamp" in metadata):
            raise StaleLogError(f"the pod {key} is gone, and no informer has logged it yet")
