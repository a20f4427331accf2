"""Pauses between attempts at something that is down."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

FIRST_PAUSE_S = 0.2
MAX_PAUSE_S = 10.0

Result = TypeVar("Result")
logger = structlog.get_logger()


class Backoff:
    def __init__(self, first_s: float = FIRST_PAUSE_S) -> None:
        self._first_s = self._next_s = first_s

    async def pause(self) -> None:
        # Jitter keeps workers that failed together from retrying together.
        await asyncio.sleep(self._next_s * random.uniform(0.5, 1))
        self._next_s = min(self._next_s * 2, MAX_PAUSE_S)

    def reset(self) -> None:
        self._next_s = self._first_s


async def retry(
    attempt: Callable[[], Awaitable[Result]], outage: type[Exception], warning: str, **about: str
) -> Result:
    backoff = Backoff()
    while True:
        try:
            return await attempt()
        except outage as error:
            logger.warning(warning, **about, cause=str(error))
        await backoff.pause()
