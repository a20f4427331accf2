"""Writes that only inform: made behind the binds, and only the latest for each object."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from http import HTTPStatus
from typing import Generic, TypeVar

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import ApiError
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.tasks import until_first_ends

# A server error may come from a webhook that never will answer, and news is not worth a jam.
MAX_DOUBTFUL_ANSWERS = 8

Write = TypeVar("Write")
logger = structlog.get_logger()


class BackgroundWrites(Generic[Write]):
    def __init__(self, lanes: Lanes, carry_out: Callable[[Write], Awaitable[None]]) -> None:
        self._lanes, self._carry_out = lanes, carry_out
        self._waiting: OrderedDict[Hashable, Write] = OrderedDict()
        self._under_way: set[Hashable] = set()
        self._wanted = asyncio.Event()

    def waiting(self, key: Hashable) -> Write | None:
        return self._waiting.get(key)

    def put(self, key: Hashable, item: Write) -> None:
        """It takes the place of one with the same key that has not been started."""
        self._waiting[key] = item
        self._wanted.set()

    async def run(self, writers: int) -> None:
        await until_first_ends(*(self._write() for _ in range(writers)))

    async def _write(self) -> None:
        while True:
            await self._wanted.wait()
            await self._lanes.behind_binds()
            # One writer to an object, or its older news could land last.
            key = next((key for key in self._waiting if key not in self._under_way), None)
            if key is None:
                self._wanted.clear()
                continue
            self._under_way.add(key)
            await self._carry_out(self._waiting.pop(key))
            self._under_way.remove(key)
            if key in self._waiting:
                self._wanted.set()


async def persist(write: Callable[[], Awaitable[None]], subject: str) -> None:
    """Try for as long as the server is away, and for a while if it may change its mind."""
    backoff, doubtful_answers = Backoff(), 0
    while True:
        try:
            return await write()
        except ApiError as error:
            doubtful_answers += not error.is_outage
            if _is_final(error) or doubtful_answers >= MAX_DOUBTFUL_ANSWERS:
                logger.warning("could not write the news", of=subject, cause=str(error))
                return None
        await backoff.pause()


def _is_final(error: ApiError) -> bool:
    # A server that has just started forbids everything until it has read the roles.
    if error.status == HTTPStatus.FORBIDDEN:
        return error.cause("NamespaceTerminating") is not None
    return error.is_refusal
