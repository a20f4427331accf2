"""Keeping reservations in step with their sharers, between binds.

One watch shows only those two sorts of pod, so a cluster without fractions sends it nothing.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

import structlog

from headrace.backoff import Backoff
from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError, Json
from headrace.kube.dialects.fractions.mending import mend
from headrace.kube.dialects.fractions.reservation_pod import WATCHED_LABEL
from headrace.kube.dialects.fractions.reservations import (
    PODS,
    Holder,
    Holdings,
    Reservations,
    read_holder,
)
from headrace.kube.dialects.settings import AgentSettings
from headrace.kube.permissions import Permission, permits
from headrace.kube.reflector import GONE, PAGE_SIZE, SETTLE_S, WATCH_TIMEOUT_S

# How long until another try at a lost card, or at a call that was refused.
RETRY_S = 60.0
_FOLLOWING = Permission("list", "pods"), Permission("watch", "pods")

TurnAt = Callable[[str], AbstractAsyncContextManager[object]]

logger = structlog.get_logger()


async def sweep_forever(api: Api, agents: AgentSettings, turn_at: TurnAt) -> None:
    async with asyncio.TaskGroup() as tasks:
        await _Sweeper(api, agents, turn_at, tasks).follow()


class _Sweeper:
    def __init__(
        self, api: Api, agents: AgentSettings, turn_at: TurnAt, tasks: asyncio.TaskGroup
    ) -> None:
        self._api, self._agents, self._turn_at, self._tasks = api, agents, turn_at, tasks
        self._seen: dict[str, dict[str, Holder]] = {}
        """By node and UID. It only says where to look: a sweep reads the node afresh."""
        self._changed: dict[str, asyncio.Event] = {}
        """For each node that is being tended."""

    async def follow(self) -> None:
        backoff, version, loop = Backoff(), None, asyncio.get_running_loop()
        while True:
            started = loop.time()
            try:
                version = await self._watch(version or await self._list())
            except ApiError as error:
                version = None
                # The informer tells of outages, and a bind tells of a missing permission.
                if error.is_refusal and error.status != GONE:
                    await self._await_permission()
            else:
                if loop.time() - started > SETTLE_S:
                    backoff.reset()
                    continue
            await backoff.pause()

    async def _await_permission(self) -> None:
        """By asking whether it has it, since every refused call is an alarm in an audit log."""
        while True:
            await asyncio.sleep(RETRY_S)
            with suppress(HeadraceError):
                if await permits(self._api, _FOLLOWING):
                    return

    async def _list(self) -> str:
        self._seen.clear()
        query: dict[str, str | int] = {"labelSelector": WATCHED_LABEL, "limit": PAGE_SIZE}
        while True:
            page = (await self._api.get(PODS, **query)).json()
            for pod in page["items"] or ():
                self._note(pod, gone=False)
            if not (token := page["metadata"].get("continue")):
                break
            query["continue"] = token
        for node in self._seen.keys() | self._changed.keys():
            self._consider(node)
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        async with self._api.watch(
            PODS,
            labelSelector=WATCHED_LABEL,
            resourceVersion=version,
            allowWatchBookmarks="true",
            timeoutSeconds=WATCH_TIMEOUT_S,
        ) as changes:
            async for change in changes:
                if change["type"] == "ERROR":
                    raise ApiError("the watch failed", GONE)
                pod = change["object"]
                version = pod["metadata"]["resourceVersion"]
                if change["type"] != "BOOKMARK" and self._note(pod, change["type"] == "DELETED"):
                    self._consider(pod["spec"]["nodeName"])
        return version

    def _note(self, pod: Json, gone: bool) -> bool:
        """Whether it is news."""
        node, uid = pod["spec"].get("nodeName", ""), pod["metadata"]["uid"]
        holders = self._seen.pop(node, {})
        old, new = holders.pop(uid, None), None if gone else read_holder(pod, self._agents)
        if new:
            holders[uid] = new
        if holders:
            self._seen[node] = holders
        return old != new

    def _needs_care(self, node: str) -> bool:
        holdings = Holdings(self._seen.get(node, {}).values())
        out_of_step = holdings.unused() or holdings.lost()
        return bool(out_of_step or holdings.misinformed() or holdings.unrecorded())

    def _consider(self, node: str) -> None:
        if node in self._changed:
            self._changed[node].set()
        elif self._needs_care(node):
            self._changed[node] = asyncio.Event()
            self._tasks.create_task(self._tend(node))

    async def _tend(self, node: str) -> None:
        changed, backoff = self._changed[node], Backoff()
        loop, reservations = asyncio.get_running_loop(), Reservations(self._api, self._agents, node)
        retry_at = loop.time()
        while self._needs_care(node):
            # An attempt changes pods itself, which must not set off the next one.
            if again := loop.time() >= retry_at:
                retry_at = loop.time() + RETRY_S
            try:
                async with self._turn_at(node):
                    changed.clear()
                    await reservations.release_unused()
                    await mend(self._api, reservations, again=again)
            except ApiError as error:
                logger.warning("cannot sweep the reservations", node=node, cause=str(error))
                if not error.is_refusal:
                    await backoff.pause()
                    continue
            # Not `wait_for`, which in Python 3.11 loses a cancellation that comes with the news.
            with suppress(TimeoutError):
                async with asyncio.timeout_at(retry_at):
                    await changed.wait()
        del self._changed[node]
