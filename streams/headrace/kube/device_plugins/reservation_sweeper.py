"""Keeping reservations in step with their sharers, between binds.

One watch shows only those two sorts of pod, so a cluster without fractions sends it nothing.

When a reservation is lost under running sharers, the kubelet frees their card. It is reserved
again, unless another pod has been given it. Evictions are the core's to decide, so sharers that
stay without a reservation are told in a condition, and left running.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

import structlog

from headrace.backoff import Backoff
from headrace.clock import now_ms, timestamp
from headrace.errors import HeadraceError
from headrace.kube.api import Api, ApiError, Json, namespaced
from headrace.kube.device_plugins.adapter import AgentSettings, UndeliverableError, annotations_of
from headrace.kube.device_plugins.fractions import UNRESERVED_CONDITION, granted_condition
from headrace.kube.device_plugins.reservation_pods import (
    PODS,
    WATCHED_LABEL,
    Holder,
    ReservationPods,
    SharedCards,
    Sharer,
    read_holder,
    set_condition,
)
from headrace.kube.permissions import Permission, permits
from headrace.kube.reflector import GONE, PAGE_SIZE, SETTLE_S, WATCH_TIMEOUT_S

# How long until another try at a lost card, or at a call that was refused.
RETRY_S = 60.0
_FOLLOWING = Permission("list", "pods"), Permission("watch", "pods")

LockOf = Callable[[str], AbstractAsyncContextManager[object]]

_WARNING = "Nothing reserves this pod's GPU, so another pod may get it whole. Recreate this pod."

logger = structlog.get_logger()


async def sweep_forever(api: Api, agents: AgentSettings, lock_of: LockOf) -> None:
    async with asyncio.TaskGroup() as tasks:
        await _Sweeper(api, agents, lock_of, tasks).follow()


class _Sweeper:
    def __init__(
        self, api: Api, agents: AgentSettings, lock_of: LockOf, tasks: asyncio.TaskGroup
    ) -> None:
        self._api, self._agents, self._lock_of, self._tasks = api, agents, lock_of, tasks
        self._seen: dict[str, dict[str, Holder]] = {}
        """By node and UID. It only says where to look: a sweep reads the node afresh."""
        self._changed: dict[str, asyncio.Event] = {}
        """For each node that is being reconciled."""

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
            WATCH_TIMEOUT_S,
            labelSelector=WATCHED_LABEL,
            resourceVersion=version,
            allowWatchBookmarks="true",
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

    def _is_out_of_step(self, node: str) -> bool:
        shared = SharedCards(self._seen.get(node, {}).values())
        unmatched = shared.unused() or shared.lost()
        return bool(unmatched or shared.misinformed() or shared.unrecorded())

    def _consider(self, node: str) -> None:
        if node in self._changed:
            self._changed[node].set()
        elif self._is_out_of_step(node):
            self._changed[node] = asyncio.Event()
            self._tasks.create_task(self._reconcile(node))

    async def _reconcile(self, node: str) -> None:
        changed, backoff = self._changed[node], Backoff()
        loop, reservations = (
            asyncio.get_running_loop(),
            ReservationPods(self._api, self._agents, node),
        )
        retry_at = loop.time()
        while self._is_out_of_step(node):
            # An attempt changes pods itself, which must not set off the next one.
            if again := loop.time() >= retry_at:
                retry_at = loop.time() + RETRY_S
            try:
                async with self._lock_of(node):
                    changed.clear()
                    await reservations.release_unused()
                    await _restore_lost(self._api, reservations, again=again)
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


async def _restore_lost(api: Api, reservations: ReservationPods, *, again: bool) -> None:
    """Needs the node's lock. Only `again` tries for a card whose sharers have all been warned."""
    shared = await reservations.read()
    for sharer in shared.unrecorded():
        await _tell(api, sharer, lambda pod: granted_condition(annotations_of(pod)))
    unwarned = {card for each in shared.sharers if not each.warned for card in each.uuids}
    attempts = shared.lost() if again else shared.lost() & unwarned
    for card in sorted(attempts):
        try:
            await reservations.secure(card)
        except UndeliverableError as error:
            pods = [each.key for each in shared.sharers if card in each.uuids]
            logger.warning("a shared card is not reserved", pods=pods, cause=str(error))
        await reservations.release_unused()
        shared = await reservations.read()
    for sharer in shared.misinformed():
        await _tell(api, sharer, partial(_warning, lost=not sharer.warned))


def _warning(_pod: Json, *, lost: bool) -> Json:
    return {
        "type": UNRESERVED_CONDITION,
        "status": str(lost),
        "reason": "ReservationLost" if lost else "Reserved",
        "message": _WARNING if lost else "",
        "lastTransitionTime": timestamp(now_ms()),
    }


async def _tell(api: Api, sharer: Sharer, condition_for: Callable[[Json], Json]) -> None:
    path = namespaced("pods", sharer.key)
    while (pod := await api.find(path)) and pod["metadata"]["uid"] == sharer.uid:
        if await set_condition(api, pod, condition_for(pod)):
            return
