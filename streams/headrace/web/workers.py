"""Threads that read the log and do the heavy work, so that the server always answers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from headrace.log.interface import Log
from headrace.web.queries import RefusalError

MAX_WAITING = 32

Opener = Callable[[], AbstractAsyncContextManager[Log]]
Result = TypeVar("Result")


class Worker:
    """It has an event loop and a connection of its own, and does one job at a time."""

    def __init__(self, log: Log) -> None:
        self._log, self._loop = log, asyncio.get_running_loop()
        self._lock, self._stopped = asyncio.Lock(), asyncio.Event()
        self.jobs = 0

    async def run(self, job: Callable[[Log], Awaitable[Result]]) -> Result:
        """A caller that is cancelled takes its job with it, at the job's next read of the log."""
        if self.jobs >= MAX_WAITING:
            raise RefusalError(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"{MAX_WAITING} such requests are waiting already",
                "Try again in a moment.",
            )

        async def exclusively() -> Result:
            async with self._lock:
                return await job(self._log)

        self.jobs += 1
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(exclusively(), self._loop)
            )
        finally:
            self.jobs -= 1

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)

    async def until_stopped(self) -> None:
        await self._stopped.wait()
        # A job that was cancelled may still be unwinding, and needs the log for that.
        await self._lock.acquire()


@asynccontextmanager
async def working(opener: Opener) -> AsyncIterator[Worker]:
    started: Future[Worker] = Future()

    async def live() -> None:
        async with opener() as log:
            worker = Worker(log)
            started.set_result(worker)
            await worker.until_stopped()

    with ThreadPoolExecutor(1) as thread:
        life = asyncio.wrap_future(thread.submit(asyncio.run, live()))
        either: list[asyncio.Future[Any]] = [life, asyncio.wrap_future(started)]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not life.done():
                yield started.result()
        finally:
            started.add_done_callback(lambda _: started.result().stop())
            await life
