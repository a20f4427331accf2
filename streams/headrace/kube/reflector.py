"""Following one kind of object: list, watch, resume, and list again when that is the only way."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from hashlib import blake2b

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import Api, ApiError, Json
from headrace.kube.discovery import Lookout, served_versions
from headrace.kube.objects.kinds import Source
from headrace.kube.paths import collection
from headrace_schemas.events import (
    Event,
    ObjectDeleted,
    ObjectsConfirmed,
    ObjectUpserted,
    SyncFinished,
    SyncStarted,
    WatchLost,
    WatchResumed,
)
from headrace_schemas.objects import AnyObject, Node

PAGE_SIZE = 500
# A connection that has died silently is found out when the server fails to end the watch.
WATCH_TIMEOUT_S = 60
# A resumed watch gets this long to deliver what was missed, or to be told that it is too late.
SETTLE_S = 1.0
# A change that waits this long for the log has others behind it, which the state lacks.
HELD_UP_S = 5.0
NOT_FOUND = 404
GONE = 410

logger = structlog.get_logger()


class Reflector:
    def __init__(
        self, api: Api, source: Source, emit: Callable[[Event], Awaitable[None]], lookout: Lookout
    ) -> None:
        self._api, self._source, self._emit, self._lookout = api, source, emit, lookout
        self._path = ""
        self._absent = False
        """The log last heard that the kind is not served."""
        self._logged: dict[str, bytes] = {}
        """A fingerprint of each object as the log last saw it."""
        self._version: str | None = None
        self.healthy = False

    async def run(self) -> None:
        backoff, loop = Backoff(), asyncio.get_running_loop()
        while True:
            opened = math.inf
            try:
                if self._version is None:
                    await self._locate()
                    await self._list()
                opened = loop.time()
                await self._watch()
                if loop.time() - opened > SETTLE_S:
                    backoff.reset()
                    continue
            except ApiError as error:
                # Only failures in a row lengthen the pause.
                if self.healthy and loop.time() - opened > SETTLE_S:
                    backoff.reset()
                if error.status in (GONE, NOT_FOUND):
                    self._version = None
                logger.warning("lost sight of " + self._source.kind, cause=str(error))
                # A new CRD that we may not read must not stop all scheduling.
                if self.healthy and not self._absent:
                    self.healthy = False
                    await self._emit(WatchLost(kind=self._source.kind, cause=str(error)))
            await backoff.pause()

    async def _locate(self) -> None:
        """Wait until the kind is served. Until then it counts as having no objects."""
        source = self._source
        while not (version := (await served_versions(self._api, [source])).get(source.kind)):
            if not self._absent:
                await self._emit(SyncStarted(kind=source.kind))
                self._logged, self._absent, self.healthy = {}, True, True
                await self._emit(SyncFinished(kind=source.kind))
            await self._lookout.until_served(source)
        self._path = collection(version, source.resource)

    async def _page(self, token: str) -> Json:
        return (await self._api.get(self._path, limit=PAGE_SIZE, **{"continue": token})).json()

    async def _list(self) -> None:
        kind, seen, page = self._source.kind, set(), await self._page("")
        self._absent = self.healthy = False
        await self._emit(SyncStarted(kind=kind))
        while True:
            unchanged = []
            for raw in page["items"] or ():
                item, changed = await self._observe(raw)
                seen.add(item.key)
                if not changed:
                    unchanged.append(item.key)
            if unchanged:
                await self._emit(ObjectsConfirmed(kind=kind, keys=tuple(unchanged)))
            if not (token := page["metadata"].get("continue", "")):
                break
            page = await self._page(token)
        self._logged = {key: self._logged[key] for key in seen}
        self._version, self.healthy = page["metadata"]["resourceVersion"], True
        await self._emit(SyncFinished(kind=kind))

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._api.watch(
            self._path,
            resourceVersion=self._version or "",
            allowWatchBookmarks="true",
            timeoutSeconds=WATCH_TIMEOUT_S,
        ) as changes:
            settling = asyncio.create_task(self._resume_once_settled())
            try:
                async for change in changes:
                    taken = loop.time()
                    await self._apply(change["type"], change["object"])
                    if loop.time() - taken > HELD_UP_S:
                        raise ApiError("the watch fell behind while the log took no events")
            finally:
                settling.cancel()

    async def _resume_once_settled(self) -> None:
        if not self.healthy:
            await asyncio.sleep(SETTLE_S)
            self.healthy = True
            logger.info("resumed the watch of " + self._source.kind)
            await self._emit(WatchResumed(kind=self._source.kind))

    async def _apply(self, change: str, raw: Json) -> None:
        if change == "ERROR":
            # Whatever the code, the server cannot go on from our version.
            raise ApiError(raw.get("message", "the watch failed"), GONE)
        if change == "DELETED":
            item = self._source.read(raw).object
            self._logged.pop(item.key, None)
            await self._emit(ObjectDeleted(kind=item.collection, key=item.key, uid=item.uid))
        elif change != "BOOKMARK":
            await self._observe(raw)
        # Only now: a watch resumed from here must not skip anything that was not passed on.
        self._version = raw["metadata"]["resourceVersion"]

    async def _observe(self, raw: Json) -> tuple[AnyObject, bool]:
        item, problem = self._source.read(raw)
        kept = item.model_dump_json(exclude={"resource_version"}, exclude_none=True)
        fingerprint = blake2b(kept.encode(), digest_size=16).digest()
        if self._logged.get(item.key) == fingerprint:
            return item, False
        if problem:
            logger.warning("malformed object", kind=item.collection, key=item.key, problem=problem)
        if isinstance(item, Node) and item.gpu_problem:
            logger.warning("GPUs out of use", node=item.key, problem=item.gpu_problem)
        self._logged[item.key] = fingerprint
        await self._emit(ObjectUpserted(object=item))
        return item, True
