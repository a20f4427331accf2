"""Events go to the log in batches: whatever arrived during the previous append."""

import asyncio

from headrace.clock import now_ms
from headrace.log.batches import batches
from headrace.log.interface import Stream
from headrace_schemas.events import Event

MAX_QUEUED_EVENTS = 2_000
# A lone event goes at once. In a rush, fuller batches save more than this pause costs.
RUSH_PAUSE_S = 0.02


class Publisher:
    def __init__(self, history: Stream, epoch: int | None) -> None:
        self._history, self._epoch = history, epoch
        self._queued: list[Event] = []
        self._wanted = asyncio.Event()
        self._landed = asyncio.Event()
        """Set once all that is now queued is in the log."""

    async def emit(self, event: Event) -> None:
        """Queue an event. Waits only when the log has fallen too far behind."""
        landed = self._queue(event)
        if len(self._queued) >= MAX_QUEUED_EVENTS:
            await landed.wait()

    async def publish(self, event: Event) -> None:
        """Return once the event is in the log."""
        await self._queue(event).wait()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            if await self.flush() > 1:
                await asyncio.sleep(RUSH_PAUSE_S)

    async def flush(self) -> int:
        events, landed = self._queued, self._landed
        self._queued, self._landed = [], asyncio.Event()
        self._wanted.clear()
        for message in batches(events, self._epoch, now_ms()):
            await self._history.append([message])
        landed.set()
        return len(events)

    def _queue(self, event: Event) -> asyncio.Event:
        self._queued.append(event)
        self._wanted.set()
        return self._landed
