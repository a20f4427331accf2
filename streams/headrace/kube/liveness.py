"""Noticing an API server that has frozen, and so keeps its watches open with nothing in them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

TICK_S = 1.0
# Silence is counted in ticks, so that a pause of our own process is not held against the server.
PING_AFTER_TICKS = 5
FROZEN_AFTER_TICKS = 10

Abort = Callable[[Exception], None]


class Liveness:
    """Any answer to any call is a sign of life. A server that gives none is asked for one."""

    def __init__(self) -> None:
        self._silent_ticks = 0
        self._watches: set[Abort] = set()

    def note_answer(self) -> None:
        self._silent_ticks = 0

    @contextmanager
    def guarding(self, abort: Abort) -> Iterator[None]:
        self._watches.add(abort)
        try:
            yield
        finally:
            self._watches.remove(abort)

    async def run(self, ping: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with asyncio.TaskGroup() as pings:
            while True:
                await asyncio.sleep(TICK_S)
                self._silent_ticks = self._silent_ticks + 1 if self._watches else 0
                if self._silent_ticks >= FROZEN_AFTER_TICKS:
                    cause = f"the API server has not answered for {self._silent_ticks * TICK_S:g} s"
                    for abort in self._watches:
                        abort(TimeoutError(cause))
                # At each tick, since a connection may have died while the server lives.
                elif self._silent_ticks >= PING_AFTER_TICKS:
                    pings.create_task(ping())
