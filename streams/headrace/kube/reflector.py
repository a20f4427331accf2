"""Following one kind of object: list, watch, and list again whenever the watch is broken.

A broken watch is never resumed. The store may have been restored meanwhile, and a server takes
the old version for one of its own, without a word, whether or not it has reached it again.
`kubernetes.informer` resumes its watches, and so will not serve.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from http import HTTPStatus

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import MAX_MESSAGE_CHARS, Api, ApiError, Json, collection
from headrace.kube.discovery import CrdWatcher, served_versions
from headrace.kube.objects.kinds import Source
from headrace_schemas.events import (
    Event,
    ObjectDeleted,
    ObjectsConfirmed,
    ObjectUpserted,
    SyncFinished,
    SyncStarted,
    WatchLost,
)
from headrace_schemas.objects import AnyObject, Node, Pod

PAGE_SIZE = 500
# A connection that has died silently is found out when the server fails to end the watch.
# It is below the idle limit of common load balancers, whose cut would cost a list.
WATCH_TIMEOUT_S = 30
# From one page or watch to the next. No store is restored in so short a time.
MAX_GAP_S = 5.0
# A watch that has lasted this long was no mere answer followed by an error.
SETTLE_S = 1.0
# A change that waits this long for the log has others behind it, which the state lacks.
HELD_UP_S = 5.0
GONE = 410

logger = structlog.get_logger()


class Reflector:
    def __init__(
        self,
        api: Api,
        source: Source,
        emit: Callable[[Event], Awaitable[None]],
        crd_watcher: CrdWatcher,
    ) -> None:
        self._api, self.source, self._emit, self._crd_watcher = api, source, emit, crd_watcher
        self._path = ""
        self._absent = False
        """The log last heard that the kind is not served."""
        self._logged: dict[str, bytes] = {}
        """A fingerprint of each object as the log last saw it."""
        self.watching_since = math.inf
        """Since when one watch has followed another without a break."""
        self._continues_at = math.inf
        """When the last page was asked for, or the last watch was to end."""
        self._allowed_gap_s = MAX_GAP_S
        self.version = ""
        self.healthy = False
        self.failure: str | None = None
        """Why the last attempt failed."""
        self.has_listed = False

    @property
    def is_watching(self) -> bool:
        return self.watching_since < math.inf

    @property
    def is_settled(self) -> bool:
        return asyncio.get_running_loop().time() - self.watching_since > SETTLE_S

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            try:
                if not self._path:
                    await self._locate()
                await self._list()
                await self._follow()
            except ApiError as error:
                # Only failures in a row lengthen the pause.
                if self.is_settled:
                    backoff.reset()
                # Discovery lags in a server that has just started, so it is asked only then.
                if error.status == HTTPStatus.NOT_FOUND:
                    self._path = ""
                self.failure, self.watching_since, self._absent = str(error), math.inf, False
                logger.warning("lost the watch of " + self.source.kind, cause=self.failure)
                if self.healthy:
                    self.healthy = False
                    await self._emit(WatchLost(kind=self.source.kind, cause=self.failure))
            await backoff.pause()

    async def _locate(self) -> None:
        """Wait until the kind is served. Until then it counts as having no objects."""
        source = self.source
        while not (version := (await served_versions(self._api, [source])).get(source.kind)):
            if not self._absent:
                await self._emit(SyncStarted(kind=source.kind))
                self._logged, self._absent, self.healthy = {}, True, True
                await self._emit(SyncFinished(kind=source.kind))
            self.watching_since = -math.inf
            await self._crd_watcher.until_served(source)
            self.watching_since, self.failure = math.inf, None
        self._path = collection(version, source.resource)

    async def _page(self, token: str, size: int = PAGE_SIZE) -> Json:
        if token:
            self._require_no_gap()
        # Not when it came: a reply can wait, on its way or while we are paused, through a restore.
        self._continues_at = asyncio.get_running_loop().time()
        return (await self._api.get(self._path, limit=size, **{"continue": token})).json()

    def _require_no_gap(self) -> None:
        if asyncio.get_running_loop().time() > self._continues_at + self._allowed_gap_s:
            # Or a server that is always slow could never be listed.
            self._allowed_gap_s *= 2
            raise ApiError("too long has passed to go on from the last version")

    async def _list(self) -> None:
        kind, seen, token = self.source.kind, set(), ""
        # The list must be younger than its announcement, and an outage must not fill the log.
        await self._page("", size=1)
        self._absent = self.healthy = False
        await self._emit(SyncStarted(kind=kind))
        while True:
            page, unchanged = await self._page(token), []
            for raw in page["items"] or ():
                item, changed = await self._observe(raw, listed=True)
                seen.add(item.key)
                if not changed:
                    unchanged.append(item.key)
            if unchanged:
                await self._emit(ObjectsConfirmed(kind=kind, keys=tuple(unchanged)))
            if not (token := page["metadata"].get("continue", "")):
                break
        self._logged = {key: self._logged[key] for key in seen}
        self.version, self.healthy = page["metadata"]["resourceVersion"], True
        self.has_listed = True
        await self._emit(SyncFinished(kind=kind))

    async def _follow(self) -> None:
        """One watch after another, for as long as each ends when it was asked to."""
        loop = asyncio.get_running_loop()
        while True:
            asked = loop.time()
            async with self._api.watch(
                self._path,
                WATCH_TIMEOUT_S,
                resourceVersion=self.version,
                allowWatchBookmarks="true",
            ) as changes:
                self._require_no_gap()
                self._continues_at, self._allowed_gap_s = loop.time() + WATCH_TIMEOUT_S, MAX_GAP_S
                self.watching_since = min(self.watching_since, loop.time())
                async for change in changes:
                    taken = loop.time()
                    await self._apply(change["type"], change["object"])
                    if loop.time() - taken > HELD_UP_S:
                        raise ApiError("the watch fell behind while the log took no events")
            if loop.time() - asked < WATCH_TIMEOUT_S - SETTLE_S:
                raise ApiError("the server ended the watch early")

    async def _apply(self, change: str, raw: Json) -> None:
        if change == "ERROR":
            raise ApiError(str(raw.get("message", "the watch failed"))[:MAX_MESSAGE_CHARS])
        if change == "DELETED":
            item = self.source.read(raw).object
            self._logged.pop(item.key, None)
            await self._emit(ObjectDeleted(kind=item.collection, key=item.key, uid=item.uid))
        elif change != "BOOKMARK":
            await self._observe(raw)
        self.version = raw["metadata"]["resourceVersion"]

    async def _observe(self, raw: Json, *, listed: bool = False) -> tuple[AnyObject, bool]:
        item, problem = self.source.read(raw)
        kept = item.model_dump_json(exclude={"resource_version"}, exclude_none=True)
        fingerprint = blake2b(kept.encode(), digest_size=16).digest()
        # The log may hold it as bound, by a bind that a restore has undone before we saw it.
        is_unbound = listed and isinstance(item, Pod) and item.node is None
        if self._logged.get(item.key) == fingerprint and not is_unbound:
            return item, False
        if problem:
            logger.warning("malformed object", kind=item.collection, key=item.key, problem=problem)
        if isinstance(item, Node) and item.gpu_problem:
            logger.warning("GPUs out of use", node=item.key, problem=item.gpu_problem)
        self._logged[item.key] = fingerprint
        await self._emit(ObjectUpserted(object=item))
        return item, True
