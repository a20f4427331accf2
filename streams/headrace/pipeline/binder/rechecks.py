"""Whether a command may still be carried out, asked just before each write that it makes.

The log answers that, so an ordinary bind costs no call to the API server. Only when no informer is
known to be at work is the API server asked whether the log is still right.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from headrace.core.ledger.pods import PodState
from headrace.kube.api import Api, ApiError, cluster_scoped, namespaced, pods_on
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.objects.kinds import sources_for
from headrace.kube.revocation import EXPIRED
from headrace.pipeline.binder.log_view import LogView
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.objects import Node

# For so long, what the API server has confirmed is not asked again.
CONFIRMED_S = 1.0

_CLOSED = "the log no longer has this command open"


class StaleLogError(ApiError):
    """The cluster has changed unseen. The command waits for an informer, or until it expires."""


class Rechecks:
    def __init__(self, api: Api, view: LogView, agents: AgentSettings) -> None:
        self._api, self._view = api, view
        self._read_node = sources_for(agents)["Node"].read
        self._asking = asyncio.Lock()
        self._confirmed: dict[str, float] = {}
        """By a node's name or a pod's key, until when."""

    async def lapse(self, command: BindPod | EvictPod | PartitionNode) -> str | None:
        """Why it must go no further. Raises `ApiError` if that cannot be told yet."""
        view = self._view
        await view.refresh(command.id.seq)
        if isinstance(command, PartitionNode):
            return self._partition_lapse(command)
        if (cause := self._pod_lapse(command)) or view.is_live:
            return cause
        await self._confirm(command)
        await view.refresh()
        return self._pod_lapse(command)

    def _partition_lapse(self, command: PartitionNode) -> str | None:
        state = self._view.state
        node = state.nodes.get(command.node)
        if command.id.log != state.chain.log_id or not (node and node.object):
            return _CLOSED
        cutting = node.partitioning
        if cutting and cutting.wanted and cutting.wanted.id == command.id:
            return self._expiry(cutting.wanted)
        # It closes as soon as the node shows its geometry, which may be before we have seen that.
        # So only a failure is final.
        return _CLOSED if cutting and cutting.backoff else self._expiry(command)

    def _pod_lapse(self, command: BindPod | EvictPod) -> str | None:
        if pod := self._view.state.outstanding.get(command.pod):
            for each in (pod.command, pod.eviction):
                if each and vars(each.id) == vars(command.id):
                    return self._view.withdrawals.cause(pod, each) or self._expiry(each)
        return _CLOSED

    def _expiry(self, command: BindPod | EvictPod | PartitionNode) -> str | None:
        """Given the state's own copy, whose time moves when the log's is set."""
        return EXPIRED if self._view.now_ms() > command.expires_ms else None

    async def _confirm(self, command: BindPod | EvictPod) -> None:
        async with self._asking:
            state, now_s = self._view.state, time.monotonic()
            if self._view.is_live or (pod := state.pods.get(command.pod)) is None:
                return
            self._confirmed = {key: end for key, end in self._confirmed.items() if end > now_s}
            # All of a gang's, or it could be left half bound.
            if isinstance(command, BindPod):
                pods = [p for p in (pod.job.pods.values() if pod.job else [pod]) if p.command]
            else:
                gainer = state.job_index.jobs.get(command.job or "")
                pods = [p for p in gainer.placed() if p.nominated] if gainer else []
            await self._ask(self._confirm_node, {p.node for p in (pod, *pods) if p.node})
            await self._ask(self._confirm_pod, (p.key for p in pods if _awaits_room(p)))

    async def _ask(self, confirm: Callable[[str], Awaitable[None]], keys: Iterable[str]) -> None:
        due = sorted(key for key in keys if key not in self._confirmed)
        for answer in await asyncio.gather(*map(confirm, due), return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
        self._confirmed |= dict.fromkeys(due, time.monotonic() + CONFIRMED_S)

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


def _awaits_room(pod: PodState) -> bool:
    return pod.nominated and not pod.replaces
