"""Running loops side by side, and limiting the binds that are under way."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

Loop = Coroutine[Any, Any, None]

# Longer than the roles' own limits on leaving a group, committing and their last append.
STOP_TIMEOUT_S = 10

BINDS_IN_FLIGHT = 32
# Talk with node agents is mostly waiting, so it has a limit of its own.
AGENT_CALLS_IN_FLIGHT = 32
# A bind that hangs on a webhook for longer than this no longer holds other writes back.
SLOW_BIND_S = 1.0
# The same for a backlog of Events, none of which has been written for this long.
SLOW_EVENTS_S = 0.25


async def until_first_ends(*loops: Coroutine[Any, Any, Any]) -> None:
    """When one returns or raises, stop the others, wait for them, and do as it did."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    has_failed = False
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        has_failed = any(task.cancelled() or task.exception() for task in done)
    finally:
        for task in tasks:
            task.cancel()
        stopped = asyncio.gather(*tasks, return_exceptions=True)
        # A loop that swallows its cancellation must not keep another's failure from being told.
        await (asyncio.wait([stopped], timeout=STOP_TIMEOUT_S) if has_failed else stopped)
    for task in sorted(done, key=asyncio.Task.cancelled):
        if task.cancelled():
            # Passed on as it is, it would look like our own, and end a task group without a word.
            raise RuntimeError(f"{task.get_coro()!r} was cancelled from within")
        task.result()


class Flag:
    """Like `asyncio.Event`, but either value can be waited for."""

    def __init__(self) -> None:
        self._events = {False: asyncio.Event(), True: asyncio.Event()}
        self.set(False)

    def is_set(self) -> bool:
        return self._events[True].is_set()

    def set(self, value: bool) -> None:
        self._events[value].set()
        self._events[not value].clear()

    async def until(self, value: bool) -> None:
        await self._events[value].wait()


class BindLimiter:
    """Lets many binds go at once, and makes other work wait behind them."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(BINDS_IN_FLIGHT)
        self._binds = 0
        self._last_start = self._events_until_s = 0.0
        self._quiet = asyncio.Event()

    @asynccontextmanager
    async def bind(self) -> AsyncIterator[None]:
        self._binds += 1
        self._quiet.clear()
        try:
            async with self._slots:
                self._last_start = time.monotonic()
                yield
        finally:
            self._binds -= 1
            if not self._binds:
                self._quiet.set()

    async def wait_for_binds(self) -> None:
        # Yielding first lets a bind that was just read take its place.
        await asyncio.sleep(0)
        while self._binds and (left_s := self._last_start + SLOW_BIND_S - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    await self._quiet.wait()

    def note_event_backlog(self) -> None:
        """An Event has been written, and many more are waiting."""
        self._events_until_s = time.monotonic() + SLOW_EVENTS_S

    async def wait_for_binds_and_events(self) -> None:
        await self.wait_for_binds()
        while (left_s := self._events_until_s - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
            await self.wait_for_binds()


class KeyedLocks:
    """One thing at a time for each key, such as a node whose agent takes part."""

    def __init__(self) -> None:
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def lock(self, key: str) -> asyncio.Lock:
        """It is granted in the order in which it was asked for."""
        return self._locks.setdefault(key, asyncio.Lock())
