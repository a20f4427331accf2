"""The JSON API: what each route answers, and which thread works it out."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from functools import partial
from http import HTTPStatus
from secrets import token_hex
from typing import Any, NamedTuple

from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.explain.explanation import explain
from headrace.history.moments import before
from headrace.log.cursor import Cursor, TooEarlyError, no_offset, no_progress
from headrace.log.interface import Log, TrimmedError
from headrace.log.snapshots import labels_before
from headrace.web import queries
from headrace.web.decisions import decisions, neighbour
from headrace.web.indexer import LogIndexer
from headrace.web.queries import MomentQuery, Query, RefusalError
from headrace.web.views import MAX_RECENT, Answers, Colours, encode, view_of
from headrace.web.workers import Opener, Worker, working

MAX_STATES = 3
# In all of them together, unless there is only one. A pod takes about 4 KB.
MAX_PODS_KEPT = 150_000


class Extent(NamedTuple):
    first: int
    """The oldest offset that has a state."""
    last: int
    """-1 in an empty log."""


class ReplacedError(HeadraceError):
    """The log's offsets are being used again, so all that is kept is of another history."""


class Api:
    """Of one pool."""

    def __init__(self, log: Log, folder: Worker, searcher: Worker, explainer: Worker) -> None:
        self._log, self._folder, self._searcher, self._explainer = log, folder, searcher, explainer
        self._colours, self._states = Colours(), States()
        self._answers = Answers(self._colours)
        self._times: dict[datetime, tuple[int, int]] = {}
        """The offset that each was found at, and the log's last one then."""
        self._last, self._has_shrunk, self._session = -1, False, token_hex(8)
        self._users, self._unused = 0, asyncio.Event()
        self.indexer = LogIndexer(
            self._colours, self._answers, lambda: bool(folder.jobs or explainer.jobs)
        )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    async def until_unused(self) -> None:
        if self._users:
            await self._unused.wait()

    @property
    def is_replaced(self) -> bool:
        return self._has_shrunk or self.indexer.is_replaced

    async def shows(self, log: Log) -> bool:
        """Whether a log that has just been opened is the one that it has been reading."""
        seen, end = self._last, await log.history.end()
        return seen < end <= await self._log.history.end() and await self.indexer.has_read(log)

    async def log(self, _: Query) -> dict[str, object]:
        indexed, previews = self.indexer.offset, self._answers.previews
        extent = await self._extent()
        return extent._asdict() | {
            "surveyed": indexed,
            "previews": [offset for offset in previews if offset >= extent.first],
            "problem": self.indexer.problem,
            "session": self._session,
        }

    async def view(self, query: MomentQuery) -> bytes:
        async def read(log: Log, offset: int) -> bytes:
            return view_of(await self._states.at_offset(log, offset), query, self._colours)

        return await self._cached(self._folder, read, query)

    async def history(self, query: queries.HistoryQuery) -> bytes:
        first = (await self._extent()).first

        async def read(_: Log) -> bytes:
            return encode(self.indexer.timeline.series(query, first))

        return await self._searcher.run(read)

    async def decisions(self, query: queries.DecisionsQuery) -> bytes:
        extent, offset = await self._locate(query)
        found = await self._searcher.run(
            lambda log: decisions(log, extent.first, offset, query, self.indexer)
        )
        return encode({"offset": offset} | found)

    async def step(self, query: queries.StepQuery) -> bytes:
        extent, offset = await self._locate(query)
        end = extent.last if query.to == "next" else min(extent.first, offset)
        found = await self._searcher.run(lambda log: neighbour(log, offset, end))
        return encode({"offset": found})

    async def explain(self, query: queries.ExplainQuery) -> bytes:
        async def read(log: Log, offset: int) -> bytes:
            name = query.name.strip()
            return encode(await explain(log, name, offset, no_progress, as_job=query.job))

        return await self._cached(self._explainer, read, query)

    async def _cached(
        self, worker: Worker, read: Callable[[Log, int], Awaitable[bytes]], query: MomentQuery
    ) -> bytes:
        _, offset = await self._locate(query)
        if (answer := self._answers.find(offset, query)) is None:
            answer = await worker.run(lambda log: read(log, offset))
            self._answers.keep(offset, query, answer)
        return answer

    async def _locate(self, query: MomentQuery) -> tuple[Extent, int]:
        extent, at = await self._extent(), query.at
        if isinstance(at, timedelta):
            at = before(
                await self._folder.run(partial(self._states.time_at, offset=extent.last)), at
            )
        if isinstance(at, datetime):
            offset = await self._offset_at(at, extent.last)
            # It is past the extent if the log has grown meanwhile.
            at = offset if offset < extent.last else None
        if at is not None and at > extent.last:
            error = no_offset(at, extent.last + 1)
            raise RefusalError(HTTPStatus.BAD_REQUEST, error.cause, error.remedy)
        if at is not None and at < extent.first:
            raise TrimmedError(extent.first)
        return extent, extent.last if at is None else at

    async def _offset_at(self, time: datetime, last: int) -> int:
        """A time that the log has not passed yet may still move to a later record."""
        offset, end_then = self._times.get(time, (None, None))
        if offset is None or offset == end_then != last:
            offset = await self._folder.run(partial(self._states.offset_at, time=time))
            if len(self._times) >= MAX_RECENT:
                self._times.clear()
            self._times[time] = offset, max(offset, last)
        return offset

    async def _extent(self) -> Extent:
        seen = max(self._last, self.indexer.offset)
        extent = await extent_of(self._log)
        self._has_shrunk |= extent.last < seen
        self._last = max(self._last, extent.last)
        if self.is_replaced:
            raise ReplacedError("the log is being replaced", "Try again in a moment.")
        return extent


ROUTES: dict[
    str, tuple[type[Query], Callable[[Api, Any], Awaitable[bytes | dict[str, object]]]]
] = {
    "/api/log": (Query, Api.log),
    "/api/state": (MomentQuery, Api.view),
    "/api/nodes": (queries.NodesQuery, Api.view),
    "/api/node": (queries.NodeQuery, Api.view),
    "/api/pending": (queries.PendingQuery, Api.view),
    "/api/history": (queries.HistoryQuery, Api.history),
    "/api/decisions": (queries.DecisionsQuery, Api.decisions),
    "/api/step": (queries.StepQuery, Api.step),
    "/api/explain": (queries.ExplainQuery, Api.explain),
}


@asynccontextmanager
async def open_api(opener: Opener) -> AsyncIterator[Api]:
    async with AsyncExitStack() as stack:
        log = await stack.enter_async_context(opener())
        background, folder, searcher, explainer = [
            await stack.enter_async_context(working(opener)) for _ in range(4)
        ]
        api = Api(log, folder, searcher, explainer)
        indexing = asyncio.create_task(background.run(api.indexer.run))
        stack.push_async_callback(asyncio.wait, [indexing])
        stack.callback(indexing.cancel)
        yield api


async def extent_of(log: Log) -> Extent:
    """It goes by the snapshots' labels, since it is asked too often to restore one."""
    start, end = await log.history.start(), await log.history.end()
    labels = await labels_before(log, end) if start else []
    starts = (each.began_at if each.began_at >= start else each.offset for each in labels)
    return Extent(min(starts, default=start), end - 1)


class States:
    """A state that it returns is valid until the next call."""

    def __init__(self) -> None:
        self._kept: list[Cursor] = []
        """The one that was used last comes last."""

    async def at_offset(self, log: Log, offset: int) -> ClusterState:
        earlier = (cursor for cursor in self._kept if cursor.offset <= offset)
        cursor = max(earlier, key=lambda cursor: cursor.offset, default=None)
        if cursor is None or not await cursor.is_near(offset):
            return await self._restore(log, offset)
        self._kept.remove(cursor)
        self._kept.append(cursor)
        # A request that is dropped half way leaves the state nearer to the next one.
        return await cursor.seek(offset)

    async def time_at(self, log: Log, offset: int) -> int:
        return (await self.at_offset(log, offset)).now_ms

    async def offset_at(self, log: Log, time: datetime) -> int:
        try:
            return (await self._restore(log, time)).chain.offset
        except TooEarlyError as error:
            raise RefusalError(HTTPStatus.BAD_REQUEST, error.cause, error.remedy) from None

    async def _restore(self, log: Log, moment: int | datetime) -> ClusterState:
        # First, so that the new one can have their memory. It is about as large as the last.
        pods = len(self._kept[-1].state.pods) if self._kept else 0
        while len(self._kept) >= max(1, min(MAX_STATES, MAX_PODS_KEPT // max(pods, 1))):
            self._kept.pop(0).close()
        state = await (cursor := Cursor(log)).seek(moment)
        self._kept.append(cursor)
        return state
