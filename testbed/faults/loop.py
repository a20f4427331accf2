"""An event loop whose clock jumps to the next timer, and whose processes can be frozen."""

import asyncio
import heapq
import math
import random
import socket
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any
from unittest.mock import patch

from headrace.kube import leases

START_S = 1_800_000_000


@dataclass(slots=True)
class Period:
    start: float
    end: float = math.inf


class Process:
    """Tasks that stop together. While frozen they run no line, not even a `finally`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.frozen = self.killed = False
        self.held: list[asyncio.Handle] = []
        self.skew_s = 0.0
        """How far its wall clock is ahead of the true time."""
        self.delays: list[Period] = []
        """While it was frozen, or one of its calls was held up."""


PROCESS: ContextVar[Process | None] = ContextVar("process", default=None)


@contextmanager
def delayed() -> Iterator[None]:
    """The current process is held up meanwhile, through no fault of its own."""
    loop = asyncio.get_running_loop()
    period = Period(loop.time())
    if process := PROCESS.get():
        process.delays.append(period)
    try:
        yield
    finally:
        period.end = loop.time()


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._now = 0.0
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._order = count()
        self._processes: list[Process] = []
        # Or the collector would end a killed process's tasks, at a moment of its own choosing.
        self._tasks: list[asyncio.Task] = []
        self._error: BaseException | None = None
        self._ending = False

    def time(self) -> float:
        return self._now

    def spawn(self, process: Process, main: Coroutine[Any, Any, None]) -> None:
        """If it raises, so does `run`."""
        context = Context()
        context.run(PROCESS.set, process)
        self._processes.append(process)
        task = self.create_task(main, context=context)
        task.add_done_callback(lambda _: task.cancelled() or task.result())

    def after(self, seconds: float, act: Callable[..., object], *arguments: object) -> None:
        """Outside any process, so it happens whatever becomes of the caller."""
        self.call_at(self._now + seconds, act, *arguments, context=Context())

    def thaw(self, process: Process) -> None:
        if not process.killed:
            self._ready.extend(process.held)
            process.frozen, process.held = False, []

    def run(self, main: Coroutine[Any, Any, Any]) -> Any:
        """Stops at the first exception in any callback or process."""
        try:
            return self.run_until_complete(main)
        finally:
            self._end()

    def call_at(self, when, callback, *args, context=None) -> asyncio.TimerHandle:
        context = copy_context() if context is None else context
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def run_in_executor(self, executor, func, *args) -> asyncio.Future:
        """At once, since a thread would finish at a moment of its own choosing."""
        (future := self.create_future()).set_result(func(*args))
        return future

    def create_task(self, coro, **options) -> asyncio.Task:
        self._tasks.append(task := super().create_task(coro, **options))
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._ending:
            self._error = self._error or context.get("exception") or RuntimeError(context)

    def _run_once(self) -> None:
        while not self._ready:
            when, _, timer = heapq.heappop(self._timers)
            if not timer.cancelled():
                self._now = max(self._now, when)
                self._ready.append(timer)
        while self._ready:
            handle = self._ready.popleft()
            if (process := handle._context.get(PROCESS)) and process.frozen:
                process.held.append(handle)
            elif not handle.cancelled():
                handle._run()
                if error := self._error:
                    self._error = None
                    raise error

    def _write_to_self(self) -> None:
        """There is no other thread to wake."""

    def _end(self) -> None:
        self._ending = True
        for process in self._processes:
            process.killed = False
            self.thaw(process)
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            self.call_soon(self.stop)
            self.run_forever()
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()


@contextmanager
def sealed_off(loop: VirtualLoop, seed: int) -> Iterator[None]:
    """Make clocks, chance and names follow from the loop and the seed alone."""

    def wall_s() -> float:
        process = PROCESS.get()
        return START_S + loop.time() + (process.skew_s if process else 0)

    class VirtualDatetime(datetime):
        @classmethod
        def now(cls, tz=None) -> datetime:
            return datetime.fromtimestamp(wall_s(), tz)

    chance = random.Random(f"process {seed}")
    replacements = (
        (time, "monotonic", loop.time),
        (time, "time", wall_s),
        (time, "time_ns", lambda: round(wall_s() * 1e9)),
        (leases, "datetime", VirtualDatetime),
        (random, "uniform", chance.uniform),
        (uuid, "uuid4", lambda: uuid.UUID(int=chance.getrandbits(128))),
        (socket, "gethostname", lambda: "simulated"),
    )
    with ExitStack() as stack:
        for module, name, replacement in replacements:
            stack.enter_context(patch.object(module, name, replacement))
        yield
