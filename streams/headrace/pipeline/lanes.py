"""The binder's calls to the API server: many binds at once, and everything else behind them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

BINDS_IN_FLIGHT = 32
# Talk with node agents is mostly waiting, so it takes no lane and has a limit of its own.
AGENT_CALLS_IN_FLIGHT = 32
# A bind that hangs on a webhook for longer than this no longer holds other writes back.
SLOW_BIND_S = 1.0


class Lanes:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(BINDS_IN_FLIGHT)
        self._binds = 0
        self._last_start = 0.0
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

    async def behind_binds(self) -> None:
        # Yielding first lets a bind that was just read take its place.
        await asyncio.sleep(0)
        while self._binds and (left_s := self._last_start + SLOW_BIND_S - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    await self._quiet.wait()
