"""Running loops side by side."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Loop = Coroutine[Any, Any, None]


async def until_first_ends(*loops: Coroutine[Any, Any, Any]) -> None:
    """When one returns or raises, stop the others, wait for them, and do as it did."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
