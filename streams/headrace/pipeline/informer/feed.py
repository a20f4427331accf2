"""One tenure of an informer in one pool's log."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from pydantic import ValidationError

from headrace.kube.objects.kinds import SOURCES
from headrace.log.interface import Entry, Message, Stream
from headrace.pipeline.claims import new_claim
from headrace.pipeline.publisher import Publisher
from headrace_schemas.base import Model
from headrace_schemas.events import Event, WatchLost
from headrace_schemas.records import decode_record

FAREWELL_TIMEOUT_S = 2
# Nothing that it reads back is urgent, and a fetch for each record would be paid for each pod.
READ_PAUSE_S = 0.5


class _Wake(Model):
    """The little that the informer needs of a decision, which is costly to read in full."""

    wake_ms: int | None = None


class Feed:
    def __init__(self, history: Stream, epoch: int, can_linger: Callable[[Event], bool]) -> None:
        self._history, self.epoch = history, epoch
        self.publisher = Publisher(history, epoch, can_linger)
        self.wake_ms: int | None = None
        self._superseded = False

    async def follow_until_superseded(self) -> None:
        end = 0
        async with aclosing(self._history.read(self.epoch + 1)) as entries:
            async for entry in entries:
                if entry.type == "Decision":
                    with suppress(ValidationError):
                        wake_ms = _Wake.model_validate_json(entry.value).wake_ms
                        self.wake_ms = wake_ms or self.wake_ms
                elif _claimant(entry):
                    self._superseded = True
                    return
                if entry.offset + 1 >= end:
                    await asyncio.sleep(READ_PAUSE_S)
                    end = await self._history.end()

    async def bid_farewell(self) -> None:
        """Tell an allocator that outlives us not to decide on what we last saw."""
        if self._superseded:
            return
        publisher = Publisher(self._history, self.epoch)
        for source in SOURCES:
            await publisher.emit(WatchLost(kind=source.kind, cause="the informer stopped"))
        with suppress(TimeoutError):
            await asyncio.wait_for(publisher.flush(), FAREWELL_TIMEOUT_S)


async def claim_epoch(history: Stream, pool: str) -> int:
    claimed, epoch = new_claim("informer", pool), -1
    sought = await history.end()
    await history.append([Message.of(claimed)])
    # Read back, because a retried append may have landed twice, and the last one counts.
    async for entry in history.read(sought, await history.end()):
        if _claimant(entry) == claimed.owner:
            epoch = entry.offset
    return epoch


def _claimant(entry: Entry) -> str | None:
    """The informer whose claim this is, as the fold would read it."""
    if entry.type not in ("EventBatch", "Decision"):
        with suppress(ValidationError):
            record = decode_record(entry.value)
            if record.type == "Claimed" and record.role == "informer":
                return record.owner
    return None
