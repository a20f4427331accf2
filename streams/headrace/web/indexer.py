"""Folding the whole log behind the scenes, and then following it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

from headrace.core.fold.records import Folded
from headrace.core.ledger.chain import Rejection
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor
from headrace.log.interface import Log
from headrace.log.snapshots import origin
from headrace.web.answers import Answers
from headrace.web.refusals import report_bug
from headrace.web.timeline import Timeline
from headrace_schemas.records import Decision, NewerFormatError

POLL_S = 0.25
# Threads share one interpreter, so without rests this one would halve the others' speed.
REST_PER_WORK = 9
RETRY_S = 2
MAX_REFUSALS = 100_000
SAMPLES_PER_PREVIEW = 16


class LogIndexer:
    """It fills in the timeline and the previews, and learns which decisions took effect."""

    def __init__(
        self, timeline: Timeline, answers: Answers, is_somebody_waiting: Callable[[], bool]
    ) -> None:
        self._timeline, self._answers = timeline, answers
        self._is_somebody_waiting = is_somebody_waiting
        self._cursor: Cursor | None = None
        self._refusals: dict[int, Rejection | frozenset[int]] = {}
        self._known_after = -1
        self.offset = -1
        """How far it has come."""
        self.problem: str | None = None

    def took_effect(self, offset: int, position: int) -> bool | None:
        """Of a decision's group. None if that is not known."""
        refusal = self._refusals.get(offset, frozenset())
        if not self._known_after < offset <= self.offset:
            return None
        return not isinstance(refusal, Rejection) and position not in refusal

    async def run(self, log: Log) -> None:
        while True:
            try:
                await self._catch_up(log)
                self.problem = None
            except (HeadraceError, NewerFormatError) as error:
                self.problem = str(error)
            except Exception as error:
                self.problem = report_bug(error)
                return
            await asyncio.sleep(RETRY_S if self.problem else POLL_S)

    async def _catch_up(self, log: Log) -> None:
        start, last = await log.history.start(), await log.history.end() - 1
        if last <= self.offset:
            return
        self._timeline.cover(last + 1 - start)
        if self._cursor is None or self.offset + 1 < start:
            self._cursor = Cursor(log, await origin(log))
            self._known_after = self.offset = self._cursor.offset
            self._timeline.add(self._cursor.state)
        began_s = time.thread_time()
        async with aclosing(self._cursor.read(last + 1)) as records:
            async for entry, folded in records:
                self._take(self._cursor.state, folded, is_last=entry.offset == last)
                rest_s = REST_PER_WORK * (time.thread_time() - began_s)
                await asyncio.sleep(rest_s if self._is_somebody_waiting() else 0)
                began_s = time.thread_time()

    def _take(self, state: ClusterState, folded: Folded, *, is_last: bool) -> None:
        offset = state.chain.offset
        if isinstance(folded.record, Decision) and (folded.rejection or folded.refused_groups):
            self._refusals[offset] = folded.rejection or frozenset(folded.refused_groups)
            if len(self._refusals) > MAX_REFUSALS:
                self._known_after = next(iter(self._refusals))
                del self._refusals[self._known_after]
        if is_last or self._timeline.is_due(offset):
            self._timeline.add(state)
        if self._has_preview(offset):
            self._answers.add_preview(state, self._has_preview)
        self.offset = offset

    def _has_preview(self, offset: int) -> bool:
        return self._timeline.is_due(offset, SAMPLES_PER_PREVIEW)
