"""Running loops side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Loop = Coroutine[Any, Any, None]

# Longer than the roles' own limits on leaving a group, committing and saying farewell.
STOP_PATIENCE_S = 10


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
        await (asyncio.wait([stopped], timeout=STOP_PATIENCE_S) if has_failed else stopped)
    for task in sorted(done, key=asyncio.Task.cancelled):
        if task.cancelled():
            # Passed on as it is, it would look like our own, and end a task group without a word.
            raise RuntimeError(f"{task.get_coro()!r} was cancelled from within")
        task.result()
