"""A processor's rows go into Faust's tables."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.log.interface import TABLES, Entry, Log, Table
from headrace.pipeline.delivery.faust_worker import Worker
from headrace.pipeline.processor.role import Processor

REDELIVERY_S = 2


class TableWriter:
    """Writes one pool's rows. Faust sends each to the partition of the record in hand."""

    def __init__(
        self, worker: Worker, tables: Mapping[Table, Any], log: Log, processor: Processor
    ) -> None:
        self._worker, self._tables, self._log, self._processor = worker, tables, log, processor
        self._steps = 0
        self._written_through = -1
        self._generation: int | None = None
        self._stored: dict[Table, dict[str, bytes]] = {}

    async def handle(self, entry: Entry) -> None:
        self._steps += 1
        if self._generation != (generation := self._worker.app.consumer_generation_id):
            # Faust's own copy has one row to a key, and two pools may each have that key.
            await self._worker.app.producer.flush()
            self._stored = {table: await self._log.rows(table) for table in TABLES}
            self._generation = generation
            self._processor.forget_tables()
        if not await self._processor.take(entry):
            return
        async for table, key, value in self._processor.changes(self._stored.pop):
            rows = self._tables[table]
            if value is None:
                rows.data.pop(key.encode(), None)
                rows.on_key_del(key.encode())
            else:
                rows[key.encode()] = value
            self._steps += 1
        self._written_through = self._processor.follower.applied

    async def recall_the_last_record(self) -> None:
        """Only a delivery lets us write, and Faust may have none to make.

        It can skip the last record, and it acknowledges one whose handler a stop cut short.
        """
        while True:
            await self.until_stalled(REDELIVERY_S, [self])
            await self._worker.deliver_again(self._log.name, await self._log.history.end() - 1)

    async def until_stalled(self, patience_s: float, writers: Sequence["TableWriter"]) -> None:
        """Return when this pool is behind, and none of `writers` is getting anywhere."""
        assigned = self._worker.assignments[self._log.name].ours
        while True:
            await assigned.wait()
            last, before = await self._log.history.end() - 1, [each._progress for each in writers]
            await asyncio.sleep(patience_s)
            behind = assigned.is_set() and self._written_through < last
            deferring = any(each._processor.spare_time.deferring for each in writers)
            if behind and not deferring and before == [each._progress for each in writers]:
                return

    @property
    def _progress(self) -> tuple[int, int]:
        return self._processor.follower.applied, self._steps
