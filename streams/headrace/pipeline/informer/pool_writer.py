"""An informer's epoch in one pool's log: its batches, which it reads back to notice a loss."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Literal

from pydantic import ValidationError

from headrace.core.ledger.epochs_and_hashes import Chain, Leader
from headrace.kube.objects.kinds import SOURCES
from headrace.log.fresh_starts import claim_in
from headrace.log.interface import Entry, Message, MissingRecordError, Stream
from headrace.log.records import new_claim, record_in
from headrace.pipeline.concurrency import until_first_ends
from headrace.pipeline.publisher import Publisher
from headrace_schemas.base import Model
from headrace_schemas.events import Event, Ticked, WatchLost
from headrace_schemas.records import FORMAT_VERSION, Claimed, EventBatch

LAST_APPEND_TIMEOUT_S = 2
# Nothing that it reads back is urgent, and a fetch for each record would be paid for each pod.
READ_PAUSE_S = 0.5
MISSING_POLL_S = 2
# In one read. The last informer's last batch is as a rule among so many before a claim.
LOOK_BACK_RECORDS = 16


class MustListAgainError(Exception):
    """The log no longer describes the cluster, and only a new epoch's lists can mend that."""


class _Wake(Model):
    """The little that the informer needs of a decision, which is costly to read in full."""

    type: Literal["Decision"]
    wake_ms: int | None = None


class _BatchClock(Model):
    epoch: int | None = None
    own_clock_ahead_ms: int | None = None


class PoolWriter:
    def __init__(
        self,
        history: Stream,
        epoch: int,
        can_linger: Callable[[Event], bool],
        clock: Callable[[], int],
    ) -> None:
        self._history, self.epoch = history, epoch
        self.publisher = Publisher(history, epoch, can_linger, clock)
        self.wake_ms: int | None = None
        self._superseded = False
        self._chain = Chain(offset=epoch, format=FORMAT_VERSION, informer=Leader(epoch))
        """It judges what is read back just as the fold does."""

    async def follow_until_superseded(self) -> None:
        """Raises `MustListAgainError`."""
        await until_first_ends(self._read_back(), self._look_for_missing_batches())

    async def last_clock_ahead_ms(self) -> int:
        """How far the last informer's own clock was ahead of log time, at its last batch."""
        start = await self._history.start()
        with suppress(MissingRecordError):
            for stop in range(self.epoch, start, -LOOK_BACK_RECORDS):
                entries = self._history.read(max(start, stop - LOOK_BACK_RECORDS), stop)
                for entry in reversed([each async for each in entries]):
                    with suppress(ValidationError):
                        batch = _BatchClock.model_validate_json(entry.value)
                        if entry.type == "EventBatch" and batch.epoch is not None:
                            return batch.own_clock_ahead_ms or 0
        return 0

    async def _read_back(self) -> None:
        end = 0
        async with aclosing(self._history.read(self.epoch + 1)) as entries:
            async for entry in entries:
                self._take(entry)
                if self._superseded:
                    return
                if self._chain.batches.lost:
                    raise MustListAgainError(f"a batch is lost at offset {entry.offset}")
                if entry.offset + 1 >= end:
                    await asyncio.sleep(READ_PAUSE_S)
                    end = await self._history.end()

    def _take(self, entry: Entry) -> None:
        chain = self._chain
        chain.offset = entry.offset
        if entry.type == "Decision":
            with suppress(ValidationError):
                self.wake_ms = _Wake.model_validate_json(entry.value).wake_ms or self.wake_ms
                return
        # If the fold cannot read what we wrote, the allocator asks for a new list.
        elif (seq := self.publisher.seq_of(entry.value)) is not None:
            chain.admit_numbered(self.epoch, seq)
            return
        match record := record_in(entry.value):
            case EventBatch():
                # Only now, since a decision from before the step may be read back after it.
                if not chain.admit(record) and self.wake_ms and record.stepped_ms:
                    self.wake_ms += record.stepped_ms
            case Claimed(role="informer"):
                self._superseded = True
            case Claimed(relist=True):
                raise MustListAgainError(f"the allocator asked for it at offset {entry.offset}")
            case None:
                was_in_doubt = chain.batches.in_doubt
                chain.pass_over(entry.value)
                # Decisions wait for the next batch, whose number shows that none was lost.
                if chain.batches.in_doubt and not was_in_doubt:
                    self.publisher.queue(Ticked())

    async def _look_for_missing_batches(self) -> None:
        """No later number shows the loss of the last one."""
        while True:
            landed = self.publisher.landed_batches
            await asyncio.sleep(MISSING_POLL_S)
            if self._chain.batches.next_seq < landed:
                end = await self._history.end()
                if self._chain.offset + 1 >= end and self._chain.batches.next_seq < landed:
                    raise MustListAgainError("a batch that the log acknowledged is not in it")

    async def mark_watches_lost(self) -> None:
        """Tell an allocator that outlives us not to decide on what we last saw."""
        if self._superseded or not self.publisher.landed_batches:
            return
        self.publisher.discard()
        for source in SOURCES:
            self.publisher.queue(WatchLost(kind=source.kind, cause="the informer stopped"))
        with suppress(TimeoutError):
            await asyncio.wait_for(self.publisher.flush(), LAST_APPEND_TIMEOUT_S)


async def claim_epoch(history: Stream, pool: str) -> int:
    claimed, epoch = new_claim("informer", pool), None
    while epoch is None:
        sought = await history.end()
        await history.append([Message.of(claimed)])
        # Read back, because a retried append may have landed twice, and the last one counts.
        async for entry in history.read(sought, await history.end()):
            if entry.type not in ("EventBatch", "Decision") and claim_in(entry) == claimed:
                epoch = entry.offset
    return epoch
