"""Folding the whole log in the background and then following it, for the charts and previews."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import aclosing

from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor, DivergedError
from headrace.log.interface import Entry, Log, entry_at
from headrace.log.snapshots import origin
from headrace.web.queries import report_bug
from headrace.web.timeline import Timeline
from headrace.web.views import Answers, Colours
from headrace_schemas.commands import EvictPod
from headrace_schemas.decisions import Partition
from headrace_schemas.devices import Geometry
from headrace_schemas.records import Decision, NewerFormatError

POLL_S = 0.25
# Threads share one interpreter, so without rests this one would halve the others' speed.
REST_PER_WORK = 9
RETRY_S = 2
MAX_REFUSALS = 100_000
MAX_REPARTITIONS = 100_000
SAMPLES_PER_PREVIEW = 8

# Only a hint of when to take a sample, so it does no harm if the fold goes on to ignore the batch.
_BATCH_TIME = re.compile(rb'\{"type":"EventBatch",[^\[]*?"time_ms":(\d{1,18})')


class LogIndexer:
    """It fills in the timeline and the previews, and learns what became of each decision."""

    def __init__(
        self, colours: Colours, answers: Answers, is_somebody_waiting: Callable[[], bool]
    ) -> None:
        self._colours, self._answers = colours, answers
        self._is_somebody_waiting = is_somebody_waiting
        self._cursor: Cursor | None = None
        self._start = 0
        self._last: Entry | None = None
        self._refusals: dict[int, Rejection | frozenset[int]] = {}
        self._geometries: dict[tuple[int, str], tuple[Geometry, ...]] = {}
        self._known_after = -1
        self._growing = self.timeline = Timeline(colours)
        """After a trim, the former one is shown until the new one has come as far."""
        self.offset = -1
        """How far it has come."""
        self.problem: str | None = None
        self.is_replaced = False
        """The log is no longer the one that it has read."""

    def took_effect(self, offset: int, position: int) -> bool | None:
        """Of a decision's group. None if that is not known."""
        refusal = self._refusals.get(offset, frozenset())
        if not self._known_after < offset <= self.offset:
            return None
        return not isinstance(refusal, Rejection) and position not in refusal

    def geometry_before(self, offset: int, node: str) -> tuple[Geometry, ...] | None:
        """Of each card of a node that this decision repartitions, if that is known."""
        return self._geometries.get((offset, node))

    async def has_read(self, log: Log) -> bool:
        """Whether this log has what was read last. Decisions hash all that came before them."""
        if (last := self._last) is None or last.offset < await log.history.start():
            return True
        is_there = last.offset < await log.history.end()
        return is_there and await entry_at(log.history, last.offset) == last

    async def run(self, log: Log) -> None:
        while not self.is_replaced:
            try:
                await self._catch_up(log)
                self.problem = None
            except (HeadraceError, NewerFormatError) as error:
                self.problem = str(error)
                if isinstance(error, DivergedError):
                    return
            except Exception as error:
                self.problem = report_bug(error)
                return
            await asyncio.sleep(RETRY_S if self.problem else POLL_S)

    async def _catch_up(self, log: Log) -> None:
        start, last = await log.history.start(), await log.history.end() - 1
        if self._cursor and (start, last) == (self._start, self._cursor.offset):
            return
        if not await self.has_read(log):
            self.is_replaced = True
            return
        # After a trim, the hours must be those of what is left.
        if self._cursor is None or start != self._start:
            self._cursor, self._start = Cursor(log, await origin(log)), start
            self._growing = Timeline(self._colours)
            self._growing.take(self._cursor.state, is_last=True)
            if self._cursor.offset > self.offset:
                self._known_after = self._cursor.offset
            self._reach(self._cursor.offset)
        self._growing.cover(last + 1 - start)
        cursor, began_s = self._cursor, time.thread_time()
        async with aclosing(log.history.read(cursor.offset + 1, last + 1)) as entries:
            async for entry in entries:
                if batch := _BATCH_TIME.match(entry.value):
                    self._growing.before_time_passes(cursor.state, int(batch[1]))
                folded, self._last = cursor.apply(entry), entry
                if folded.diverged:
                    raise DivergedError(cursor.state.chain.log_id, entry.offset)
                self._take(cursor.state, folded, is_last=entry.offset == last)
                rest_s = REST_PER_WORK * (time.thread_time() - began_s)
                await asyncio.sleep(rest_s if self._is_somebody_waiting() else 0)
                began_s = time.thread_time()

    def _take(self, state: ClusterState, folded: Folded, *, is_last: bool) -> None:
        offset = state.chain.offset
        if isinstance(folded.record, Decision):
            self._take_decision(state, folded.record, folded)
        self._growing.take(state, is_last=is_last)
        if self._has_preview(offset):
            self._answers.add_preview(state, self._has_preview)
        self._reach(offset)

    def _reach(self, offset: int) -> None:
        if offset >= self.offset:
            self.timeline, self.offset = self._growing, offset

    def _take_decision(self, state: ClusterState, decision: Decision, folded: Folded) -> None:
        offset = state.chain.offset
        if folded.rejection or folded.refused_groups:
            self._refusals[offset] = folded.rejection or frozenset(folded.refused_groups)
            if len(self._refusals) > MAX_REFUSALS:
                self._known_after = next(iter(self._refusals))
                del self._refusals[self._known_after]
        if evicted := sum(isinstance(command, EvictPod) for command in folded.commands):
            self._growing.note_evictions(offset, evicted)
        for step in (step for group in decision.groups for step in group.steps):
            node = state.nodes.get(step.node) if isinstance(step, Partition) else None
            if node and node.partitioning:
                self._geometries[offset, node.name] = node.partitioning.present
                if len(self._geometries) > MAX_REPARTITIONS:
                    del self._geometries[next(iter(self._geometries))]

    def _has_preview(self, offset: int) -> bool:
        return self._growing.is_due(offset, SAMPLES_PER_PREVIEW)
