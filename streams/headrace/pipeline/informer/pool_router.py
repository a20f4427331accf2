"""Turning the one stream of the cluster's events into one for each pool."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from headrace.core.state import ClusterState
from headrace.kube.objects.kinds import SOURCES
from headrace.log.interface import Log
from headrace.pipeline.follower import Follower
from headrace.pipeline.informer.pool_ownership import KnownObjects, Ownership, Send, shown_to
from headrace.pipeline.informer.pool_writer import PoolWriter
from headrace_schemas.events import (
    Event,
    ObjectDeleted,
    ObjectsConfirmed,
    ObjectUpserted,
    Policy,
    SyncFinished,
    SyncStarted,
    WatchLost,
    WatchResumed,
)
from headrace_schemas.groups import Collected
from headrace_schemas.objects import AnyObject, Kind, Node, Pod

# Every pool is told of all other kinds.
DIVIDED: tuple[Kind, ...] = ("Node", "Pod")

MOVE_POLL_S = 0.25
# Pools' states are needed only while something moves. After this long they are let go.
KEEP_STATES_S = 300


class Router:
    def __init__(
        self,
        states: Mapping[str, ClusterState],
        scheduler_names: Sequence[str],
        kinds: Iterable[Kind],
        send: Send,
    ) -> None:
        self._pools, self._send, self._seen = tuple(states), send, KnownObjects()
        self.ownership = Ownership(states, scheduler_names, self._seen, send)
        self._listed: dict[Kind, set[str]] = {}
        self._unlisted = set(kinds)
        """A pod's pool is not known until all of these have been listed once."""
        self._withheld: dict[Kind, list[Event]] = {kind: [] for kind in DIVIDED}
        """Events about their watches, which must follow the nodes and pods that wait for that."""

    def route(self, event: Event) -> None:
        match event:
            case ObjectUpserted():
                self._upsert(event.object)
            case ObjectDeleted():
                self._forget(event.kind, event.key)
                if event.kind not in DIVIDED:
                    self._broadcast(event)
            case SyncStarted():
                self._listed[event.kind] = set()
                self._withheld.get(event.kind, []).clear()
                self._broadcast(event)
            case ObjectsConfirmed():
                self._listed[event.kind].update(event.keys)
                if event.kind not in self._withheld:
                    self._broadcast(event)
            case SyncFinished():
                self._finish_list(event)
            case WatchLost(isolated=True):
                self._broadcast_watch_event(event)
                # Its pods wait in whichever pool they are put, and move once it has been listed.
                self._stop_waiting_for(event.kind)
            case WatchLost() | WatchResumed():
                self._broadcast_watch_event(event)
            case _:
                self._broadcast(event)

    def _upsert(self, item: AnyObject) -> None:
        kind, key = item.collection, item.key
        if kind in self._listed:
            self._listed[kind].add(key)
        if isinstance(item, Node | Pod | Collected):
            known = self._seen.collections[kind]
            if isinstance(item, Pod) and key in known and known[key].uid != item.uid:
                self._forget(kind, key)
            known[key] = item
            if not self._unlisted:
                self._place(item)
        # Only now, or a pod could start in the pool that its group is taking it out of.
        if kind not in DIVIDED:
            for pool in self._pools:
                self._send(pool, ObjectUpserted(object=shown_to(pool, item)))

    def _place(self, item: Node | Pod | Collected) -> None:
        if isinstance(item, Node):
            self.ownership.place_node(item)
            return
        if isinstance(item, Pod):
            self.ownership.place_pod(item, changed=True)
        self.ownership.place_dependents(item.collection, item.key)

    def _forget(self, kind: Kind, key: str) -> None:
        item = self._seen.collections[kind].pop(key, None)
        if item is None or self._unlisted:
            return
        if isinstance(item, Node):
            self.ownership.drop_node(item)
            return
        if isinstance(item, Pod):
            self.ownership.drop_pod(item)
        self.ownership.place_dependents(kind, key)

    def _finish_list(self, event: SyncFinished) -> None:
        kind = event.kind
        for key in sorted(self._seen.collections[kind].keys() - self._listed.pop(kind)):
            self._forget(kind, key)
        self._broadcast_watch_event(event)
        self._stop_waiting_for(kind)

    def _stop_waiting_for(self, kind: Kind) -> None:
        if self._unlisted == {kind}:
            for node in self._seen.nodes.values():
                self.ownership.place_node(node)
            for pod in self._seen.pods.values():
                self.ownership.place_pod(pod, changed=True)
            for withheld in self._withheld.values():
                for each in withheld:
                    self._broadcast(each)
            self._withheld = {}
        self._unlisted.discard(kind)

    def _broadcast_watch_event(self, event: SyncFinished | WatchLost | WatchResumed) -> None:
        if event.kind in self._withheld:
            self._withheld[event.kind].append(event)
        else:
            self._broadcast(event)

    def _broadcast(self, event: Event) -> None:
        for pool in self._pools:
            self._send(pool, event)


class PoolDispatcher:
    """Runs the router: its events go to the pools' logs, and those tell it what may move."""

    def __init__(self, log: Log, writers: Mapping[str, PoolWriter]) -> None:
        self._log, self._writers = log, writers
        self._followers: dict[str, Follower] = {}
        self._moving = asyncio.Event()
        self._router: Router

    async def open(self, policy: Policy) -> bool:
        """Call after claiming every pool. False if another informer has claimed one since."""
        states = {}
        for pool in self._writers:
            if (state := await self._state_if_ours(pool)) is None:
                return False
            states[pool] = state
        kinds = (source.kind for source in SOURCES)
        self._router = Router(states, policy.scheduler_names, kinds, self._send)
        return True

    async def emit(self, event: Event) -> None:
        # All that it leads to is queued before any wait, so no other event can come between.
        self._router.route(event)
        if self._router.ownership.moves:
            self._moving.set()
        for writer in self._writers.values():
            await writer.publisher.wait_if_full()

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(KEEP_STATES_S):
                    await self._moving.wait()
            except TimeoutError:
                self._followers.clear()
            while self._router.ownership.moves:
                await asyncio.sleep(MOVE_POLL_S)
                await self._release_what_has_drained()
            self._moving.clear()

    async def _release_what_has_drained(self) -> None:
        ownership = self._router.ownership
        closed = dict(ownership.moves)
        for pool in sorted({pool for move in closed for pool in ownership.pools_to_leave(move)}):
            await self._writers[pool].publisher.until_landed()
            # The batch that closed it must not be a lost one.
            if (state := await self._state_if_ours(pool)) and state.chain.batches.whole:
                ownership.release(pool, state, closed)

    async def _state_if_ours(self, pool: str) -> ClusterState | None:
        """A fenced informer's batches have not closed anything."""
        if pool not in self._followers:
            log = self._log.pool(pool)
            self._followers[pool] = Follower(log)
            await self._followers[pool].resume()
        await self._followers[pool].catch_up()
        state = self._followers[pool].state
        return state if state.chain.informer.epoch == self._writers[pool].epoch else None

    def _send(self, pool: str, event: Event) -> None:
        self._writers[pool].publisher.queue(event)
