"""The processor role: fold the log, and keep the tables equal to the state."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Container, Mapping
from contextlib import aclosing, suppress

from headrace.core.rows import job_key, job_row, node_row, queue_rows
from headrace.log.interface import Entry, Stream, Table
from headrace.pipeline.following.follower import Follower
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.processor.row_limits import Row, row_value

SLICE_S = 0.003
# A pod's way to its bind takes many turns of the loop, so one turn between slices is too little.
REST_S = 0.001
MAX_DEFERRAL_S = 30.0

# A row that changes many times in a rush is written once.
WRITE_INTERVAL_S = 1.0

Change = tuple[Table, str, bytes | None]
Stored = Callable[[Table], Mapping[str, bytes]]


class SpareTime:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._slice_ends = self._patience_s = 0.0
        self.deferring = False

    def begin(self) -> None:
        """Start a piece of work, which binds may put off for `MAX_DEFERRAL_S` in all."""
        self._slice_ends, self._patience_s = 0.0, MAX_DEFERRAL_S

    async def give_way(self) -> None:
        """Call between short steps."""
        if time.monotonic() < self._slice_ends:
            return
        await asyncio.sleep(REST_S)
        self.deferring, since = True, time.monotonic()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience_s):
                    await self._lanes.behind_binds()
        finally:
            self.deferring = False
        self._patience_s -= time.monotonic() - since
        self._slice_ends = time.monotonic() + SLICE_S


class Processor:
    def __init__(
        self, history: Stream, lanes: Lanes | None = None, pools: Container[str] = ()
    ) -> None:
        """The tables are views, so they wait for the binds in `lanes`."""
        self._pools = pools
        self._history, self.follower = history, Follower(history)
        self.spare_time = SpareTime(lanes or Lanes())
        self._written: dict[Table, dict[str, object]] = {}
        """For each row, a stamp that differs whenever the row would."""
        self._next_write = 0.0

    def forget_tables(self) -> None:
        """Another worker may have written them since, so compare every row again."""
        self._written = {}

    async def take(self, entry: Entry) -> bool:
        """Fold this record and all that follow it so far. False if there is nothing to write."""
        if entry.offset <= self.follower.applied and self._written:
            return False
        await self.follower.advance(entry)
        # Waiting here, not on a timer, because Faust lets only an agent's handler write to a table.
        loop = asyncio.get_running_loop()
        await asyncio.sleep(max(0, self._next_write - loop.time()))
        self.spare_time.begin()
        await self._catch_up()
        self._next_write = loop.time() + WRITE_INTERVAL_S
        return True

    async def _catch_up(self) -> None:
        await self.spare_time.give_way()
        unread = self._history.read(self.follower.applied + 1, await self._history.end())
        async with aclosing(unread) as entries:
            async for entry in entries:
                await self.follower.advance(entry)
                await self.spare_time.give_way()

    async def changes(self, stored: Stored) -> AsyncIterator[Change]:
        """What to write. `stored` is asked for a table's rows only when they are not known."""
        state = self.follower.state
        nodes, queues = state.nodes, queue_rows(state)
        for name, queue in state.catalog.queues.items():
            # Its row, and so its status, is for its own pool to write.
            if queue.pool and queue.pool in self._pools:
                del queues[name]
        jobs = {job_key(state, job): job for job in state.job_index.jobs.values()}
        objects = {name: node.object for name, node in nodes.items() if node.object}
        # A Queue that was made anew has lost its status, so its row must be written again.
        queue_stamps = {
            name: (state.catalog.queues.get(name), row.model_dump(exclude={"offset"}))
            for name, row in queues.items()
        }
        tables: dict[Table, tuple[Mapping[str, object], Callable[[str], Row]]] = {
            "nodes": (
                {name: nodes[name].updated_at for name in objects},
                lambda name: node_row(nodes[name], objects[name]),
            ),
            "jobs": (
                {key: job.updated_at for key, job in jobs.items()},
                lambda key: job_row(jobs[key]),
            ),
            "queues": (queue_stamps, queues.__getitem__),
        }
        for table, (stamps, row) in tables.items():
            recovered = {} if table in self._written else stored(table)
            written = self._written.setdefault(table, dict.fromkeys(recovered))
            for key in sorted(written.keys() - stamps.keys()):
                await self.spare_time.give_way()
                yield table, key, None
                del written[key]
            for key in [key for key, stamp in stamps.items() if written.get(key) != stamp]:
                await self.spare_time.give_way()
                if (value := row_value(row(key))) != recovered.get(key):
                    yield table, key, value
                written[key] = stamps[key]
