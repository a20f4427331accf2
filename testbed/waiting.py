"""Waiting for a condition, instead of sleeping for a guessed time."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.1


def eventually(check: Callable[[], T | None], timeout: float = 60) -> T:
    """Return the first truthy value of `check`. An exception from it is not retried."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := check()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"still {value!r} after {timeout} s")
        time.sleep(POLL_SECONDS)
    return value


async def soon(check: Callable[[], Any], seconds: float = 60) -> Any:
    """`eventually`, for a test whose subject runs in its own event loop. `check` may be async."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while True:
        value = check()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        if time.monotonic() >= deadline:
            raise AssertionError(f"still {value!r} after {seconds} s")
        await asyncio.sleep(POLL_SECONDS / 2)


@asynccontextmanager
async def background(*loops: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Run loops for the length of a block, which fails at once if one of them does."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop) for loop in loops]
        yield
        for task in tasks:
            task.cancel()
