"""Events go to the log in batches: whatever arrived during the previous append."""

import asyncio
from collections.abc import Callable
from hashlib import sha256

from headrace.clock import now_ms
from headrace.log.interface import Stream
from headrace.log.records import MAX_BATCH_EVENTS, batches
from headrace_schemas.events import Event

MAX_QUEUED_EVENTS = 2_000
# A lone event goes at once. In a burst, fuller batches save more than this pause costs.
BURST_PAUSE_S = 0.02
# Every reader pays for each record, so what no decision waits for waits this long for other events.
LINGER_S = 0.25
# So many in that time mean that a backlog is draining, and they wait on for a fuller record.
BACKLOG_EVENTS = 50
BACKLOG_LINGER_S = 0.75
# Log time is only so exact.
NOTABLY_AHEAD_MS = 3_000


class Publisher:
    def __init__(
        self,
        history: Stream,
        epoch: int | None,
        can_linger: Callable[[Event], bool] = lambda _: False,
        clock: Callable[[], int] = now_ms,
    ) -> None:
        self._history, self._epoch, self._can_linger = history, epoch, can_linger
        self._clock, self._stepped_ms = clock, 0
        self._next_seq = 0
        self.landed_batches = 0
        self._unread: dict[bytes, int] = {}
        """By a hash of its bytes, the number of each batch that has not been read back."""
        self._queued: list[Event] = []
        self._urgent = 0
        self._filled_ms: int | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._wanted = asyncio.Event()
        self._landed = asyncio.Event()
        """Set once all that is now queued is in the log."""

    async def emit(self, event: Event) -> None:
        """Queue an event. Waits only when the log has fallen too far behind."""
        self.queue(event)
        await self.wait_if_full()

    async def wait_if_full(self) -> None:
        if len(self._queued) >= MAX_QUEUED_EVENTS:
            await self._landed.wait()

    async def until_landed(self) -> None:
        """Return once all that has been queued so far is in the log."""
        self._wanted.set()
        await self._landed.wait()

    async def publish(self, event: Event) -> None:
        """Return once the event is in the log."""
        self.queue(event)
        await self._landed.wait()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            is_burst = self._urgent > 1
            await self.flush()
            if is_burst:
                await asyncio.sleep(BURST_PAUSE_S)

    async def flush(self) -> None:
        events, landed = self._queued, self._landed
        self._queued, self._urgent, self._landed = [], 0, asyncio.Event()
        # A full queue has stopped the watches, so it shows the cluster as it was then.
        time_ms, self._filled_ms = self._filled_ms or self._clock(), None
        self._wanted.clear()
        if self._linger:
            self._linger.cancel()
        if events:
            await self._append(events, time_ms)
        landed.set()

    async def _append(self, events: list[Event], time_ms: int) -> None:
        stepped_ms, self._stepped_ms = self._stepped_ms or None, 0
        seq = None if self._epoch is None else self._next_seq
        for message in batches(events, self._epoch, time_ms, seq, stepped_ms, self._ahead_ms()):
            if seq is not None and stepped_ms is None:
                self._unread[sha256(message.value).digest()] = self._next_seq
            # First, since an append that is cancelled may land.
            self._next_seq += 1
            await self._history.append([message])
            self.landed_batches = self._next_seq

    def _ahead_ms(self) -> int | None:
        ahead_ms = now_ms() - self._clock()
        return ahead_ms if self._epoch is not None and ahead_ms > NOTABLY_AHEAD_MS else None

    def seq_of(self, value: bytes) -> int | None:
        """Once for each numbered batch of ours with no clock step, to save parsing it again."""
        return self._unread.pop(sha256(value).digest(), None)

    def discard(self) -> None:
        """Drop what is queued. Only for one that has stopped running."""
        self._queued, self._filled_ms = [], None

    def note_step(self, by_ms: int) -> None:
        """The clock was set, and the next batch must say that this was not time passing."""
        self._stepped_ms += by_ms
        if self._filled_ms:
            self._filled_ms += by_ms

    def queue(self, event: Event) -> None:
        self._queued.append(event)
        if len(self._queued) == MAX_QUEUED_EVENTS:
            self._filled_ms = self._clock()
        if not self._can_linger(event) or len(self._queued) >= MAX_BATCH_EVENTS:
            self._urgent += 1
            self._wanted.set()
        elif len(self._queued) == 1:
            self._linger_for(LINGER_S)
        elif len(self._queued) == BACKLOG_EVENTS:
            self._linger_for(BACKLOG_LINGER_S)

    def _linger_for(self, pause_s: float) -> None:
        if self._linger:
            self._linger.cancel()
        self._linger = asyncio.get_running_loop().call_later(pause_s, self._wanted.set)
