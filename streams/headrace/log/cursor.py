"""Folding a log up to an offset or a time, for every reader that needs a state."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from copy import copy
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from headrace.clock import timestamp, to_ms
from headrace.core.ledger.epochs_and_hashes import GENESIS
from headrace.core.ledger.fold import Folded, fold
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Entry, Log, TrimmedError
from headrace.log.snapshots import Start, afresh, labels_on, nearest
from headrace_schemas.base import Model
from headrace_schemas.records import decode_record

# Folding from one snapshot to the next takes about as long as restoring one.
MAX_SNAPSHOTS_PASSED = 1

Moment = int | datetime | None
"""After the record at this offset, or the last one up to this time, or the last of all."""
OnProgress = Callable[[int, int], None]
"""Told how much is done, and of how much."""


class TooEarlyError(HeadraceError):
    """A question about a time before the log began."""


class DivergedError(HeadraceError):
    """A decision's digest is not that of the reader's ledger."""

    def __init__(self, log_id: str, offset: int) -> None:
        self.log_id, self.offset = log_id, offset
        super().__init__(
            f"the decision at offset {offset} was made from another state than the records "
            "before it give",
            f"`headrace replay --to {offset}` shows why. Earlier offsets can still be read.",
        )


def no_progress(done: int, total: int) -> None:
    """For work whose progress nobody shows."""


class Cursor:
    """A state, and the place in the log that it has been folded to."""

    def __init__(
        self,
        log: Log,
        start: Start | None = None,
        on_fresh_start: Callable[[Start], None] | None = None,
        *,
        check_digests: bool = True,
    ) -> None:
        """`on_fresh_start` is given the empty state, before the claim is folded into it."""
        self._log, self._on_fresh_start = log, on_fresh_start
        self._check_digests = check_digests
        self._diverged_at: int | None = None
        self.start = start or Start(ClusterState(log.name))
        """Where the state came from. A seek or a fresh start replaces both."""
        self.unreadable = 0
        """How many records it has passed over."""
        self.first_unreadable: int | None = None

    @property
    def state(self) -> ClusterState:
        return self.start.state

    @property
    def offset(self) -> int:
        """Of the last record that was folded."""
        return self.start.state.chain.offset

    async def seek(self, moment: Moment, on_progress: OnProgress = no_progress) -> ClusterState:
        """Fold on if that is quick, and else from a snapshot. The former state is used up."""
        stop = await stop_after(self._log, moment)
        until_ms = to_ms(moment) if isinstance(moment, datetime) else None
        if until_ms is not None or not await self.is_near(stop - 1):
            # Let go first, so that two states are never in memory.
            self.close()
            self.start = await nearest(self._log, stop, until_ms)
        return await self.advance(stop, on_progress, until_ms)

    async def advance(
        self, stop: int, on_progress: OnProgress = no_progress, until_ms: int | None = None
    ) -> ClusterState:
        """Like `read`, for a reader that needs only the last state."""
        async for _ in self.read(stop, on_progress, until_ms):
            pass
        return self.state

    async def is_near(self, offset: int) -> bool:
        """False if a snapshot is the quicker way to this offset, or the only one."""
        if self.state.chain.log_hash == GENESIS or self._diverged_at or offset < self.offset:
            return False
        if self.offset == offset:
            return True
        labels = await labels_on(self._log.snapshots)
        passed = sum(self.offset < label.offset <= offset for label in labels)
        return passed <= MAX_SNAPSHOTS_PASSED and await self._log.history.start() <= self.offset + 1

    async def read(
        self, stop: int, on_progress: OnProgress = no_progress, until_ms: int | None = None
    ) -> AsyncGenerator[tuple[Entry, Folded]]:
        """Fold and yield each record before the offset `stop`, and not after this time."""
        self._refuse_if_diverged()
        first = self.offset + 1
        async with aclosing(self._log.history.read(first, stop)) as entries:
            async for entry in entries:
                if until_ms is not None and self._is_after(until_ms, entry):
                    return
                folded = self.apply(entry)
                if folded.diverged and self._check_digests:
                    self._diverged_at = entry.offset
                    self._refuse_if_diverged()
                yield entry, folded
                on_progress(entry.offset + 1 - first, stop - first)

    def apply(self, entry: Entry) -> Folded:
        """Fold the next record, for a reader that has it already."""
        # A state that nothing was folded into is the one that a fresh start asks for.
        if self.state.chain.log_hash != GENESIS and is_fresh_start(entry):
            self.start = afresh(self._log, entry)
            if self._on_fresh_start:
                self._on_fresh_start(self.start)
        folded = fold(self.state, entry.offset, entry.value)
        if folded.record is None:
            if not self.unreadable:
                self.first_unreadable = entry.offset
            self.unreadable += 1
        return folded

    def close(self) -> None:
        break_cycles(self.state)
        self.start, self._diverged_at = Start(ClusterState(self._log.name)), None

    def _refuse_if_diverged(self) -> None:
        if offset := self._diverged_at:
            raise DivergedError(self.state.chain.log_id, offset)

    def _is_after(self, until_ms: int, entry: Entry) -> bool:
        """Raises if the log has nothing to show up to that time."""
        if (time_ms := _time_past(until_ms, self.state, entry)) is None:
            return False
        if self.state.now_ms or self.state.watches:
            return True
        # Rounded up, so that the time shown is one that works.
        earliest = timestamp(time_ms + 999)
        if self.start.began_at:
            raise TrimmedError(self.start.began_at, f", at {earliest}")
        raise TooEarlyError(f"the log starts at {earliest}", "Give that or a later time.")


async def state_at(log: Log, moment: Moment, on_progress: OnProgress = no_progress) -> ClusterState:
    return await Cursor(log).seek(moment, on_progress)


async def stop_after(log: Log, moment: Moment) -> int:
    """The offset at which to stop reading: the next, or for a time, the log's end."""
    end = await log.history.end()
    if not isinstance(moment, int):
        return end
    if moment >= end:
        raise no_offset(moment, end, ", or a time such as 2026-01-15T10:00:00Z")
    return moment + 1


def refuse_fresh_start(start: Start) -> None:
    """The `on_fresh_start` of a reader whose answer is about one unbroken history."""
    raise HeadraceError(
        f"the log starts afresh at offset {start.began_at}, after a loss",
        "Ask about a period that ends before that, or begins after it.",
    )


def no_offset(offset: int, end: int, alternative: str = "") -> HeadraceError:
    return HeadraceError(
        f"the log has {end} records, so there is no offset {offset}",
        f"Give a lower offset{alternative}.",
    )


def break_cycles(state: ClusterState) -> None:
    """Let a state's memory be freed at once. The state is of no use afterwards.

    Pods and their jobs refer to each other, as do the ledger and its digest. Left to the garbage
    collector, dead states would pile up, and then stop every thread for seconds.
    """
    for job in state.job_index.jobs.values():
        for pod in job.pods.values():
            pod.job = None
    state.digest.clear()


class _BatchTime(Model):
    type: Literal["EventBatch"]
    epoch: int
    time_ms: int


def _time_past(until_ms: int, state: ClusterState, entry: Entry) -> int | None:
    """The record's time, if it would move the log's past this one."""
    with suppress(ValidationError):
        head = _BatchTime.model_validate_json(entry.value)
        if head.epoch == state.chain.informer.epoch and head.time_ms > until_ms:
            # One that the fold cannot read, or does not admit, moves nothing.
            batch = decode_record(entry.value)
            if batch.type == "EventBatch" and not copy(state.chain).admit(batch):
                return head.time_ms
    return None
