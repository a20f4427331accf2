"""The API of each pool: opened when it is first asked for, and anew when its log is replaced."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus

from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote
from headrace.log.interface import Log, NoLogError
from headrace.web.api import ROUTES, Api, ReplacedError, open_api
from headrace.web.queries import Query, RefusalError, report_bug
from headrace.web.views import encode
from headrace.web.workers import Opener

# A connection sees neither a file that has taken the place of its own, nor a pool that was added.
REOPEN_S = 5


class Pools:
    def __init__(self, opener: Opener, only: str | None) -> None:
        self._opener, self._only = opener, only
        self._names: tuple[str, ...] = ()
        self._open: dict[str, tuple[Api, AsyncExitStack]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        self.is_healthy = True

    async def answer(self, path: str, parameters: Iterable[tuple[str, str]]) -> bytes:
        query = ROUTES[path][0].read(parameters)
        with suppress(ReplacedError):
            return await self._answer(path, query)
        return await self._answer(path, query)

    async def _answer(self, path: str, query: Query) -> bytes:
        api = await self.api_of(query.pool)
        with api.in_use():
            found = await ROUTES[path][1](api, query)
        return found if isinstance(found, bytes) else encode(found | {"pools": self._names})

    async def api_of(self, pool: str | None) -> Api:
        name = pool or self._names[0]
        if name not in self._names:
            raise RefusalError(
                HTTPStatus.NOT_FOUND,
                f"the dashboard has no pool {quote(name)}",
                f"It shows {', '.join(self._names)}.",
            )
        if name in self._open and self._open[name][0].is_replaced:
            self._retire(name)
        if name not in self._open:
            async with self._lock:
                if name not in self._open:
                    stack = AsyncExitStack()
                    opening = open_api(self._opener_of(name))
                    self._open[name] = await stack.enter_async_context(opening), stack
        return self._open[name][0]

    def _opener_of(self, name: str) -> Opener:
        @asynccontextmanager
        async def opener() -> AsyncIterator[Log]:
            async with self._opener() as log:
                yield log.pool(name)

        return opener

    async def look_again(self) -> None:
        """Through a new connection."""
        async with self._opener() as log:
            self._names = (log.pool(self._only).name,) if self._only else log.pools
            for name, (api, _) in list(self._open.items()):
                with api.in_use():
                    if name not in self._names or not await api.shows(log.pool(name)):
                        self._retire(name, api)
        await self.api_of(None)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(REOPEN_S)
            try:
                await self.look_again()
            except Exception as error:
                if not isinstance(error, HeadraceError):
                    report_bug(error)
                # What was read stays true through an outage, but not of a log that has gone.
                for name in list(self._open) if isinstance(error, NoLogError) else ():
                    self._retire(name)
                self.is_healthy = False
            else:
                self.is_healthy = True

    def _retire(self, name: str, only: Api | None = None) -> None:
        if name not in self._open or only not in (None, self._open[name][0]):
            return
        api, stack = self._open.pop(name)

        async def close() -> None:
            await api.until_unused()
            await stack.aclose()

        self._closing.add(task := asyncio.create_task(close()))
        task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        for name in list(self._open):
            self._retire(name)
        await asyncio.gather(*self._closing)


@asynccontextmanager
async def open_pools(opener: Opener, only: str | None) -> AsyncIterator[Pools]:
    async with AsyncExitStack() as stack:
        pools = Pools(opener, only)
        stack.push_async_callback(pools.aclose)
        await pools.look_again()
        watching = asyncio.create_task(pools.watch())
        stack.push_async_callback(asyncio.wait, [watching])
        stack.callback(watching.cancel)
        yield pools
