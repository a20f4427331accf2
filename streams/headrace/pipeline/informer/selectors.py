"""Logging what the CEL selectors come to, beside the watches that bring slices and selectors."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from headrace.backoff import retry
from headrace.errors import HeadraceError
from headrace.kube.cel.results import SelectorCache
from headrace.kube.objects.kinds import DRA_KINDS
from headrace.kube.objects.resource_claims import Expressions
from headrace_schemas.dra import SelectorResults
from headrace_schemas.events import Event, ObjectUpserted, SyncFinished, SyncStarted
from headrace_schemas.objects import Kind

RESULTS = SelectorResults.__name__
# How long a slice, or the end of a list, waits for its results. It is well below a watch's limits.
PATIENCE_S = 2.0
# While other selectors are being evaluated, finished ones are logged this often.
LOG_EVERY_S = 0.05


class SelectorRunner:
    def __init__(self, emit: Callable[[Event], Awaitable[None]], expressions: Expressions) -> None:
        self._emit, self._cache = emit, SelectorCache(expressions)
        self._listed: dict[Kind, set[str]] = {}
        """For the lists that are under way."""
        self._unlisted = set(DRA_KINDS)
        self._wanted, self._logged = asyncio.Event(), asyncio.Event()
        self._is_behind = False
        self._has_replaced_old = False

    async def emit(self, event: Event) -> None:
        """Pass on an event about one of `DRA_KINDS`."""
        cache, comes_after_results = self._cache, False
        match event.type:
            case "ObjectUpserted":
                cache.put(item := event.object)
                if item.collection in self._listed:
                    self._listed[item.collection].add(item.key)
                else:
                    # Its node would take no claims meanwhile, and lose its nominations.
                    comes_after_results = item.kind == "ResourceSlice"
            case "ObjectDeleted":
                cache.remove(event.kind, event.key)
            case "SyncStarted":
                self._listed[event.kind] = set()
            case "ObjectsConfirmed":
                self._listed[event.kind].update(event.keys)
            case "SyncFinished":
                cache.keep_only(event.kind, self._listed.pop(event.kind))
                self._unlisted.discard(event.kind)
                self._wanted.set()
                comes_after_results = True
        if not cache.is_complete and self._knows_all_slices:
            self._wanted.set()
            if comes_after_results and not self._is_behind:
                await self._wait_for_results()
        await self._emit(event)

    @property
    def _knows_all_slices(self) -> bool:
        return "ResourceSlice" not in self._unlisted and "ResourceSlice" not in self._listed

    async def _wait_for_results(self) -> None:
        self._logged.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                await self._logged.wait()
                return
        self._is_behind = True

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            while self._knows_all_slices and not self._cache.is_complete:
                await self._evaluate_for(LOG_EVERY_S)
                for results in self._cache.take_new():
                    await self._emit(ObjectUpserted(object=results))
            self._is_behind = False
            self._logged.set()
            # An earlier informer's results serve until ours are all in the log.
            is_due = self._cache.is_cluttered if self._has_replaced_old else not self._unlisted
            if is_due and self._cache.is_complete:
                await self._replace_all()

    async def _evaluate_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and (call := self._cache.next_call()):
            selector, slices = call
            attempt = partial(asyncio.to_thread, selector.evaluate, slices)
            verdicts = await retry(attempt, HeadraceError, "pods with claims wait")
            self._cache.note(selector, verdicts)

    async def _replace_all(self) -> None:
        self._has_replaced_old, objects = True, self._cache.take_all()
        await self._emit(SyncStarted(kind=RESULTS))
        for results in objects:
            await self._emit(ObjectUpserted(object=results))
        await self._emit(SyncFinished(kind=RESULTS))
