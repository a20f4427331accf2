"""The binder's calls to the API server: many binds at once, and everything else behind them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

BINDS_IN_FLIGHT = 32
# Talk with node agents is mostly waiting, so it takes no lane and has a limit of its own.
AGENT_CALLS_IN_FLIGHT = 32
# A bind that hangs on a webhook for longer than this no longer holds other writes back.
SLOW_BIND_S = 1.0
QUIET_POLL_S = 0.02


class Lanes:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(BINDS_IN_FLIGHT)
        self._binds = 0
        self._last_start = 0.0

    @asynccontextmanager
    async def bind(self) -> AsyncIterator[None]:
        self._binds += 1
        try:
            async with self._slots:
                self._last_start = time.monotonic()
                yield
        finally:
            self._binds -= 1

    async def behind_binds(self) -> None:
        # Yielding first lets a bind that was just read take its place.
        await asyncio.sleep(0)
        while self._binds and time.monotonic() - self._last_start < SLOW_BIND_S:  # noqa: ASYNC110
            await asyncio.sleep(QUIET_POLL_S)
