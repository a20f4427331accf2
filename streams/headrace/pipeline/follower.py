"""A state that keeps up with the log, whatever Faust skips or repeats."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import structlog

from headrace.core.fold.records import Folded, fold
from headrace.core.ledger.chain import Rejection
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import is_fresh_start, state_before
from headrace.log.interface import Entry, Log, LostLogError, Stream
from headrace.log.snapshot_writer import SnapshotWriter
from headrace.log.snapshots import Start, last_command, nearest
from headrace_schemas.records import EventBatch

logger = structlog.get_logger()


class _Commanded(NamedTuple):
    """A decision that must be in the log by this offset, since its commands were sent."""

    offset: int
    log: str
    seq: int


class Follower:
    def __init__(self, history: Stream, on_folded: Callable[[Folded], None] | None = None) -> None:
        self.state = ClusterState()
        """A fresh start replaces it."""
        self.unreadable = 0
        """How many records it has passed over."""
        self.outcomes_at = -1
        """The offset of the binder's last record."""
        self._history, self._on_folded = history, on_folded
        self._filling = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._snapshots: SnapshotWriter | None = None
        self._commanded: _Commanded | None = None

    @property
    def applied(self) -> int:
        return self.state.chain.offset

    async def resume(self, log: Log, *, write_snapshots: bool = False) -> None:
        """Take the state of the newest good snapshot. Call it before anything is folded."""
        commanded, end = await last_command(log.commands), await self._history.end()
        start = await nearest(log, end)
        self.state = start.state
        self._commanded = (
            _Commanded(end - 1, commanded[1].id.log, commanded[1].id.seq) if commanded else None
        )
        self._check_nothing_was_cut_off()
        if start.label:
            logger.info("starting from a snapshot", offset=self.applied)
        if write_snapshots:
            self._snapshots = SnapshotWriter(log, start)

    async def advance(self, entry: Entry) -> None:
        """Fold every record up to this one, once and in order."""
        await self.reach(entry.offset - 1)
        await self._apply(entry.within_limits())

    async def catch_up(self) -> None:
        await self.reach(await self._history.end() - 1)

    async def reach(self, offset: int) -> None:
        if self.applied < offset:
            async with self._filling:
                async for missed in self._history.read(self.applied + 1, offset + 1):
                    await self._apply(missed)

    async def _apply(self, entry: Entry) -> None:
        async with self._changing:
            # Several tasks deliver records, so only offsets can be trusted.
            if entry.offset <= self.applied:
                return
            if is_fresh_start(entry):
                self.state = state_before(entry, self.state.pool)
                if self._snapshots:
                    self._snapshots.begin(Start(self.state, began_at=entry.offset))
            self._fold(entry)
            self._check_nothing_was_cut_off()
            if self._snapshots and self._snapshots.is_due_after(entry):
                try:
                    await self._snapshots.write()
                except HeadraceError as error:
                    logger.warning("a snapshot was not stored", cause=str(error))

    def _fold(self, entry: Entry) -> None:
        folded = fold(self.state, entry.offset, entry.value)
        if folded.rejection is Rejection.UNREADABLE:
            self.unreadable += 1
            logger.warning("passed over an unreadable record", offset=entry.offset)
        if has_outcomes(folded):
            self.outcomes_at = entry.offset
        if self._on_folded:
            self._on_folded(folded)

    def _check_nothing_was_cut_off(self) -> None:
        chain, sent = self.state.chain, self._commanded
        if sent and (chain.offset, chain.log_id) == (sent.offset, sent.log):
            if chain.seq < sent.seq:
                cause = f"it ends before decision {sent.seq}, whose commands were sent"
                raise LostLogError(self.state.pool, cause)
            self._commanded = None


def has_outcomes(folded: Folded) -> bool:
    record = folded.record
    return isinstance(record, EventBatch) and record.epoch is None and not folded.rejection
