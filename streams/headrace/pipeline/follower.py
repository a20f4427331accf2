"""A state that keeps up with the log, whatever Faust skips or repeats."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing
from typing import Protocol

import structlog

from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.cursor import Cursor, DivergedError
from headrace.log.interface import Entry, Log, LostLogError
from headrace.log.runs import Labels, PodRun
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import last_command, nearest, origin, under_way_at
from headrace_schemas.commands import CommandId
from headrace_schemas.events import OUTCOMES
from headrace_schemas.records import Decision, EventBatch

DIVERGED_AT: dict[str, int] = {}
"""By a log's id, the last decision that a follower of this process differed from."""

logger = structlog.get_logger()


class RunHandler(Protocol):
    def note(
        self, state: ClusterState, started: list[PodRun], ended: list[tuple[PodRun, Labels]]
    ) -> None: ...

    async def publish(self) -> None: ...


class Follower:
    def __init__(self, log: Log, on_folded: Callable[[Folded], None] | None = None) -> None:
        self._log, self._on_folded = log, on_folded
        self.cursor = Cursor(log)
        self.outcomes_at = -1
        """The offset of the binder's last record."""
        self.complete_at_s = -math.inf
        """All that was in the log at this monotonic time is known to have been folded."""
        self._filling = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._snapshots: SnapshotWriter | None = None
        self._runs: RunHandler | None = None
        self._last_sent: tuple[int, CommandId] | None = None
        """The last command, and the offset by which its decision must be in the log."""
        self._diverged: DivergedError | LostLogError | None = None

    @property
    def state(self) -> ClusterState:
        """A fresh start replaces it. Once it is known to be wrong, no task may act on it."""
        self._refuse_if_diverged()
        return self.cursor.state

    @property
    def applied(self) -> int:
        return self.cursor.offset

    async def resume(
        self, *, write_snapshots: bool = False, runs: RunHandler | None = None
    ) -> None:
        """Take the state of the newest valid snapshot. Call it before anything is folded."""
        self._runs = runs
        log = self._log
        sent, end = await last_command(log.commands), await log.history.end()
        start = await nearest(log, end)
        # The difference may have come from any snapshot, since each is folded on from an earlier.
        if start.state.chain.log_id in DIVERGED_AT:
            start = await origin(log, end)
        if write_snapshots:
            self._snapshots = SnapshotWriter(log, start, await under_way_at(log, start.label))
        self.cursor = Cursor(log, start, self._snapshots.begin if self._snapshots else None)
        self._last_sent = (end - 1, sent[1].id) if sent else None
        self._check_nothing_was_cut_off()
        if start.label:
            logger.info("starting from a snapshot", offset=self.applied)

    async def follow(self) -> None:
        """Fold each record as it comes, where Faust does not deliver them."""
        async with aclosing(self._log.history.read(self.applied + 1)) as entries:
            async for entry in entries:
                await self.advance(entry)

    async def advance(self, entry: Entry) -> None:
        """Fold every record up to this one, once and in order."""
        await self.reach(entry.offset - 1)
        await self._apply(entry.within_limits())

    async def take_own(self, entry: Entry, sent_s: float) -> None:
        """A record that this process sent at that time, and that the log has acknowledged."""
        await self.advance(entry)
        # In a log that was made anew, its offset says nothing of the records that we have.
        if self.applied == entry.offset:
            self.complete_at_s = sent_s

    async def catch_up(self) -> None:
        await self.reach(await self._log.history.end() - 1)

    async def reach(self, offset: int) -> None:
        if self.applied < offset:
            async with self._filling:
                async for missed in self._log.history.read(self.applied + 1, offset + 1):
                    await self._apply(missed)
        self._refuse_if_diverged()

    async def _apply(self, entry: Entry) -> None:
        async with self._changing:
            self._refuse_if_diverged()
            # Several tasks deliver records, so only offsets can be trusted.
            if entry.offset <= self.applied:
                return
            self._fold(entry)
            self._check_nothing_was_cut_off()
            if self._snapshots is None:
                return
            ended = self._snapshots.runs.observe()
            if self._runs:
                self._runs.note(self.cursor.state, self._snapshots.runs.started, ended)
            if self._snapshots.is_due_after(entry):
                try:
                    # Whoever goes on from the snapshot knows of no run that ended before it.
                    if self._runs:
                        await self._runs.publish()
                    await self._snapshots.write()
                except HeadraceError as error:
                    logger.warning("a snapshot was not stored", cause=str(error))

    def _fold(self, entry: Entry) -> None:
        log_hash = self.state.chain.log_hash
        folded = self.cursor.apply(entry)
        if folded.diverged and isinstance(decision := folded.record, Decision):
            # No rebuild mends a damaged record, and one must not stop scheduling for good.
            cause = f"a record before offset {entry.offset} is not what the allocator read"
            self._diverged = (
                DivergedError(self.state.chain.log_id, entry.offset)
                if decision.log_hash == log_hash.hex()
                else LostLogError(self._log.name, cause)
            )
            raise self._diverged
        if folded.record is None:
            logger.warning("passed over an unreadable record", offset=entry.offset)
        if has_outcomes(folded):
            self.outcomes_at = entry.offset
        if self._on_folded:
            self._on_folded(folded)

    def _refuse_if_diverged(self) -> None:
        if self._diverged:
            raise self._diverged

    def _check_nothing_was_cut_off(self) -> None:
        chain, (offset, sent) = self.state.chain, self._last_sent or (None, None)
        if sent and (chain.offset, chain.log_id) == (offset, sent.log):
            if chain.seq < sent.seq:
                cause = f"it ends before decision {sent.seq}, whose commands were sent"
                raise LostLogError(self.state.pool, cause)
            self._last_sent = None


def has_outcomes(folded: Folded) -> bool:
    record = folded.record
    if not isinstance(record, EventBatch) or record.epoch is not None or folded.rejection:
        return False
    # Forecasts go on while binds are stuck.
    return any(isinstance(event, OUTCOMES) for event in record.events)
