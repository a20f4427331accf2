"""Keeping a CRD that cannot be followed from holding up more than its own pods."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import structlog

from headrace.kube.reflector import Reflector
from headrace_schemas.events import Event, WatchLost, WatchResumed
from headrace_schemas.objects import Kind

POLL_S = 1.0
# An ordinary new list is over by then, and nobody's pods need to hear of it.
PATIENCE_POLLS = 3
UNFINISHED = "the API server has not finished listing it"

logger = structlog.get_logger()


class Isolation:
    def __init__(
        self, reflectors: Sequence[Reflector], emit: Callable[[Event], Awaitable[None]]
    ) -> None:
        self._reflectors, self._emit = reflectors, emit
        self._misses = Counter[Kind]()
        self._causes: dict[Kind, str] = {}
        """Of the kinds that are isolated."""

    @property
    def all_others_are_healthy(self) -> bool:
        return all(each.healthy or each.source.kind in self._causes for each in self._reflectors)

    async def run(self) -> None:
        built_in = [each for each in self._reflectors if not each.source.optional]
        custom = [each for each in self._reflectors if each.source.optional]
        while True:
            await asyncio.sleep(POLL_S)
            # Otherwise the fault is the server's, and nothing is decided anyway.
            server_is_well = all(each.healthy for each in built_in)
            for each in custom:
                if each.is_settled:
                    await self._readmit(each.source.kind)
                elif server_is_well and not each.is_watching:
                    await self._note_miss(each.source.kind, each.failure or UNFINISHED)

    async def _note_miss(self, kind: Kind, cause: str) -> None:
        self._misses[kind] += 1
        # An error's words may differ each time, so only the first is logged.
        is_news = kind not in self._causes or self._causes[kind] == UNFINISHED != cause
        if self._misses[kind] >= PATIENCE_POLLS and is_news:
            self._causes[kind] = cause
            logger.error(f"cannot follow {kind}; the pods that depend on it wait", cause=cause)
            await self._emit(WatchLost(kind=kind, cause=cause, isolated=True))

    async def _readmit(self, kind: Kind) -> None:
        self._misses.pop(kind, None)
        if self._causes.pop(kind, None):
            logger.info(f"following {kind} again")
            await self._emit(WatchResumed(kind=kind))
