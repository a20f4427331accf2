"""Headrace's own client, with the simulated network where its HTTP would be."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from operator import attrgetter

import orjson

from headrace.kube.api import Api
from headrace.kube.liveness import Liveness
from testbed.faults.api_server import ApiServer, Request
from testbed.faults.network import Network
from testbed.faults.store import Change, merged
from testbed.manifests import Json

_VERSION = attrgetter("version")


class SimulatedApi(Api):
    def __init__(self, server: ApiServer, network: Network) -> None:
        self._server, self._store, self._network = server, server.store, network
        self._slot, self.liveness = nullcontext(), Liveness()

    async def _send(self, method, path, limit, body=None, content=None) -> "_Response":
        request, store = Request.of(method, path, orjson.loads(orjson.dumps(body))), self._store
        if method in ("POST", "PUT") and request.part and self._server.intercept:
            await self._server.intercept(request)

        def respond() -> _Response:
            if "watch" not in request.query or self._server.broken[request.resource]:
                return _Response(*self._server.answer(request), store.now_s())
            watch = self._watch(request, store.oldest_version, store.restarts)
            return _Response(HTTPStatus.OK, {}, store.now_s(), watch)

        return await self._network.call(store, respond, write=method != "GET")

    async def _watch(self, request: Request, oldest: int, restarts: int) -> AsyncIterator[bytes]:
        """From a version that is yet to come, it is silent until then, as the watch cache is."""
        store, loop = self._store, asyncio.get_running_loop()
        version, history = int(request.query["resourceVersion"]), store.history[request.resource]
        if version < oldest:
            store.expired_watches += 1
            yield _line("ERROR", {"code": HTTPStatus.GONE, "message": "too old resource version"})
            return

        def changes_since() -> tuple[int, list[Change]]:
            return store.version, history[bisect_right(history, version, key=_VERSION) :]

        ends = loop.time() + int(request.query["timeoutSeconds"])
        loop.after(ends - loop.time(), store.announce, request.resource)
        reached = 0
        while loop.time() < ends - 1e-6:
            if store.restarts == restarts and not changes_since()[1]:
                await store.news(request.resource)
            if store.restarts != restarts:
                raise ConnectionError("the server has restarted")
            reached, changes = await self._network.call(store, changes_since)
            version = max(version, reached)
            for change in changes:
                if request.selects(change.new or change.old):
                    yield _told(change)
        if reached == version:
            yield _line("BOOKMARK", {"metadata": {"resourceVersion": str(version)}})


class _Response(AbstractAsyncContextManager):
    def __init__(
        self, status: int, body: Json, date_s: int, content: AsyncIterator[bytes] | None = None
    ):
        self.status, self._body, self.content = status, body, content
        self.headers = {"Date": _http_date(date_s)}

    async def read(self) -> bytes:
        return orjson.dumps(self._body)

    async def __aexit__(self, *_: object) -> None:
        if self.content:
            await self.content.aclose()


@lru_cache(maxsize=1)
def _http_date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)


def _told(change: Change) -> bytes:
    if change.new:
        return _line("MODIFIED" if change.old else "ADDED", change.new)
    last = merged(change.old, {"metadata": {"resourceVersion": str(change.version)}})
    return _line("DELETED", last)


def _line(change: str, item: Json) -> bytes:
    return orjson.dumps({"type": change, "object": item})
