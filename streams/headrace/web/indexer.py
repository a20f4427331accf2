"""Folding the whole log in the background and then following it, for the charts and previews."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from headrace.core.engine.demand import queue_tree
from headrace.core.ledger.epochs_and_hashes import Rejection
from headrace.core.ledger.fold import Folded
from headrace.core.ledger.resources import UNLIMITED
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor
from headrace.log.interface import Log
from headrace.log.snapshots import origin
from headrace.web.queries import HistoryQuery, Resource, report_bug
from headrace.web.views import Answers, Colours, totals
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.records import Decision, NewerFormatError

MAX_SAMPLES = 600
MAX_QUEUES_STACKED = 10

_TOTALS = ("capacity", "allocated", "request")
_SHARES = ("allocated", "request", "fair_share", "deserved")

POLL_S = 0.25
# Threads share one interpreter, so without rests this one would halve the others' speed.
REST_PER_WORK = 9
RETRY_S = 2
MAX_REFUSALS = 100_000
SAMPLES_PER_PREVIEW = 16


class _Sample(NamedTuple):
    offset: int
    time_ms: int
    pending: int
    totals: NDArray[np.float64]
    """By `_TOTALS`, then by resource."""
    rows: dict[str, int]
    leaves: tuple[str, ...]
    shares: NDArray[np.float64]
    """By row, then by `_SHARES`, then by resource."""


class Timeline:
    """One thread adds to it. Others may read meanwhile, since the list is replaced whole."""

    def __init__(self, colours: Colours) -> None:
        self._colours = colours
        self._samples: list[_Sample] = []
        self._stride = 1

    def cover(self, records: int) -> None:
        """Space the samples for a log that has grown to this length."""
        while records > self._stride * MAX_SAMPLES:
            self._stride *= 2

    def is_due(self, offset: int, every: int = 1) -> bool:
        return offset % (self._stride * every) == 0

    def add(self, state: ClusterState) -> None:
        """One that is not due stays only until the next comes."""
        tree = queue_tree(state, reuse=True)
        rows = {name: row for row, name in enumerate(tree.queues)}
        leaves = tuple(name for name in self._colours.of(tree) if name in rows)
        last = self._samples[-1] if self._samples else None
        if last and (last.rows, last.leaves) == (rows, leaves):
            rows, leaves = last.rows, last.leaves
        shares = [
            [getattr(queue, name).basic for name in _SHARES] for queue in tree.queues.values()
        ]
        sample = _Sample(
            state.chain.offset,
            state.now_ms,
            sum(
                job.unplaced_count for line in state.job_index.job_classes.values() for job in line
            ),
            np.array(
                [each.basic for each in (state.allocations.shareable, *totals(state))], np.float64
            ),
            rows,
            leaves,
            np.array(shares, np.float64),
        )
        kept = (each for each in self._samples[1:] if self.is_due(each.offset))
        self._samples = [*self._samples[:1], *kept, sample]

    def series(self, query: HistoryQuery, first: int) -> dict[str, object]:
        samples = [each for each in self._samples if each.offset >= first and each.time_ms]
        resource = get_args(Resource).index(query.resource)
        unit = WHOLE_CARD_MILLI if query.resource == "gpu" else 1

        def of_queue(name: str, figure: int) -> list[float | None]:
            """None while there was no such queue, and for an unlimited quota."""
            amounts = (
                each.shares[each.rows[name], figure, resource] if name in each.rows else UNLIMITED
                for each in samples
            )
            return [None if amount >= UNLIMITED else float(amount) / unit for amount in amounts]

        names = sorted({name for leaves in {each.leaves for each in samples} for name in leaves})
        used = {name: of_queue(name, 0) for name in names}
        ever_used = (name for name in names if any(used[name]))
        largest = sorted(ever_used, key=lambda name: -sum(filter(None, used[name])))
        queue = query.queue
        return {
            "offset": [each.offset for each in samples],
            "time_ms": [each.time_ms for each in samples],
            "pending": [each.pending for each in samples],
            **{
                name: [float(each.totals[figure, resource]) / unit for each in samples]
                for figure, name in enumerate(_TOTALS)
            },
            "queues": [
                {"name": name, "colour": self._colours.number(name), "allocated": used[name]}
                for name in sorted(largest[:MAX_QUEUES_STACKED], key=self._colours.number)
            ],
            "queue": queue and {name: of_queue(queue, at) for at, name in enumerate(_SHARES)},
        }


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
