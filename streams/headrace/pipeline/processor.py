"""The processor role: fold the log, and keep the tables equal to the result."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from headrace.core.rows import job_key, job_row, node_row, queue_rows
from headrace.log.interface import Entry, Stream, Table
from headrace.pipeline.follower import Follower
from headrace_schemas.base import Model

# A row that changes many times in a rush is written once.
WRITE_INTERVAL_S = 1.0

Change = tuple[Table, str, bytes | None]


class Processor:
    def __init__(self, history: Stream) -> None:
        self.follower = Follower(history)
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
        await self.follower.catch_up()
        self._next_write = loop.time() + WRITE_INTERVAL_S
        return True

    def changes(self, stored: Callable[[Table], Mapping[str, bytes]]) -> Iterator[Change]:
        """What to write. `stored` is asked for a table's rows only when they are not known."""
        state = self.follower.state
        nodes = {
            name: (host.updated_at, partial(node_row, host, host.node))
            for name, host in state.ledger.nodes.items()
            if host.node
        }
        jobs = {
            job_key(state, job): (job.updated_at, partial(job_row, job))
            for job in state.roster.jobs.values()
        }
        # A Queue that was made anew has lost its status, so its row must be written again.
        queues = {
            name: (
                (state.catalog.queues.get(name), row.model_dump(exclude={"offset"})),
                row.model_copy,
            )
            for name, row in queue_rows(state).items()
        }
        yield from self._diff("nodes", nodes, stored)
        yield from self._diff("jobs", jobs, stored)
        yield from self._diff("queues", queues, stored)

    def _diff(
        self,
        table: Table,
        rows: Mapping[str, tuple[object, Callable[[], Model]]],
        stored: Callable[[Table], Mapping[str, bytes]],
    ) -> Iterator[Change]:
        recovered = {} if table in self._written else stored(table)
        written = self._written.setdefault(table, dict.fromkeys(recovered))
        for key in sorted(written.keys() - rows.keys()):
            yield table, key, None
            del written[key]
        for key, (stamp, build) in rows.items():
            if written.get(key) != stamp:
                if (value := build().encode()) != recovered.get(key):
                    yield table, key, value
                written[key] = stamp
