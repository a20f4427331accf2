"""The processor role: fold the log, and keep the tables equal to the state."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Sized
from contextlib import aclosing, suppress

from headrace.core.table_rows import job_key, job_row, node_row, queue_rows
from headrace.kube.event_recorder import MAX_MESSAGE_CHARS
from headrace.log.interface import MAX_MESSAGE_BYTES, TABLES, Entry, Log, Table
from headrace.log.sqlite import SqliteLog
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.follower import Follower
from headrace.pipeline.health import HEALTH
from headrace.pipeline.run_publisher import RunPublisher
from headrace.pipeline.settings import Role
from headrace_schemas.rows import JobRow, NodeRow, PodRow, QueueRow

SLICE_S = 0.003
# A pod's way to its bind takes many turns of the loop, so one turn between slices is too little.
REST_S = 0.001
MAX_DEFERRAL_S = 30.0

# A row that changes many times in a rush is written once.
WRITE_INTERVAL_S = 1.0

Change = tuple[Table, str, bytes | None]
Stored = Callable[[Table], Mapping[str, bytes]]

# Faust's producer counts the key and the framing towards the same limit.
MAX_ROW_BYTES = MAX_MESSAGE_BYTES - 10_000
# What a row that is over the limit keeps of each list.
MAX_LISTED_POD_BYTES = 256 * 1024
MAX_LISTED_NAMES = 250
MAX_SUMMED_RESOURCES = 16
# No pod or node can have this name.
SEVERAL = "*"

Row = JobRow | NodeRow | QueueRow


class Throttle:
    """Cuts long work into slices, and lets binds and their Events go first between them."""

    def __init__(self, limiter: BindLimiter) -> None:
        self._limiter = limiter
        self._slice_ends = self._may_defer_s = 0.0
        self.deferring = False

    def begin(self) -> None:
        """Start a piece of work, which binds may put off for `MAX_DEFERRAL_S` in all."""
        self._slice_ends, self._may_defer_s = 0.0, MAX_DEFERRAL_S

    async def yield_to_binds(self) -> None:
        """Call between short steps."""
        if time.monotonic() < self._slice_ends:
            return
        await asyncio.sleep(REST_S)
        self.deferring, since = True, time.monotonic()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._may_defer_s):
                    await self._limiter.wait_for_binds_and_events()
        finally:
            self.deferring = False
        self._may_defer_s -= time.monotonic() - since
        self._slice_ends = time.monotonic() + SLICE_S


class Processor:
    def __init__(self, log: Log, limiter: BindLimiter) -> None:
        """The tables are views, so they wait for the binds in `limiter`."""
        self.log, self.follower, self.throttle = log, Follower(log), Throttle(limiter)
        self._written: dict[Table, dict[str, object]] = {}
        """For each row, a stamp that differs whenever the row would."""
        self._next_write = 0.0
        self._runs = RunPublisher(log)

    async def load(self) -> None:
        await self.follower.resume(write_snapshots=True, runs=self._runs)
        HEALTH.followers[Role.PROCESSOR, self.log.name] = self.follower

    def forget_tables(self) -> None:
        """Another worker may have written them since, so compare every row again."""
        self._written = {}

    async def take(self, entry: Entry) -> bool:
        """Fold this record and all that follow it so far. False if there is nothing to write."""
        if entry.offset <= self.follower.applied and self._written:
            return False
        if not self._written:
            await self._runs.take_over()
        await self.follower.advance(entry)
        # Waiting here, not on a timer, because Faust lets only an agent's handler write to a table.
        loop = asyncio.get_running_loop()
        await asyncio.sleep(max(0, self._next_write - loop.time()))
        self.throttle.begin()
        await self._catch_up()
        await self._runs.publish()
        self._next_write = loop.time() + WRITE_INTERVAL_S
        return True

    async def _catch_up(self) -> None:
        await self.throttle.yield_to_binds()
        unread = self.log.history.read(self.follower.applied + 1, await self.log.history.end())
        async with aclosing(unread) as entries:
            async for entry in entries:
                await self.follower.advance(entry)
                await self.throttle.yield_to_binds()

    async def changes(self, stored: Stored) -> AsyncIterator[Change]:
        """What to write. `stored` is asked for a table's rows only when they are not known."""
        state = self.follower.state
        nodes, queues = state.nodes, queue_rows(state)
        for name, queue in state.catalog.queues.items():
            # Its row, and so its status, is for its own pool to write.
            if queue.pool and queue.pool in self.log.pools:
                del queues[name]
        jobs = {job_key(state, job): job for job in state.job_index.jobs.values()}
        objects = {name: node.object for name, node in nodes.items() if node.object}
        # A Queue that was made anew has lost its status, so its row must be written again.
        queue_stamps = {
            name: (state.catalog.queues.get(name), _queue_stamp(row))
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
                await self.throttle.yield_to_binds()
                yield table, key, None
                del written[key]
            for key in [key for key, stamp in stamps.items() if written.get(key) != stamp]:
                await self.throttle.yield_to_binds()
                if (value := row_value(row(key))) != recovered.get(key):
                    yield table, key, value
                written[key] = stamps[key]


def _queue_stamp(row: QueueRow) -> object:
    """What is spent of a budget changes all the time, so only each thousandth of it counts."""
    budget = row.budget
    spent = budget and int(1000 * budget.spent / (budget.gpu_hours or 1))
    return row.model_dump(exclude={"offset": True, "budget": {"spent", "left"}}), spent


async def run_processor(log: SqliteLog, limiter: BindLimiter) -> None:
    """On an SQLite file, a plain loop stands where Faust would."""
    processor = Processor(log, limiter)
    await processor.load()
    stored = {table: await log.rows(table) for table in TABLES}
    last = max(await log.history.start(), await log.history.end() - 1)
    with HEALTH.active_as(Role.PROCESSOR, log.name):
        async with aclosing(log.history.read(last)) as entries:
            async for entry in entries:
                if not await processor.take(entry):
                    continue
                if changes := [change async for change in processor.changes(stored.pop)]:
                    await log.write_rows(changes)


def row_value(row: Row) -> bytes:
    """A row that is too long for one Kafka record is shortened, with its totals intact."""
    if len(value := row.encode()) <= MAX_ROW_BYTES:
        return value
    match row:
        case JobRow():
            return _shortened_job(row).encode()
        case NodeRow():
            return _shortened_node(row).encode()
        case QueueRow():
            return _shortened_queue(row).encode()


def _shortened_job(job: JobRow) -> JobRow:
    """A consumer that adds up the entries of `pods` gets the same totals."""
    listed: list[PodRow] = []
    rest: dict[object, list[PodRow]] = {}
    room = MAX_LISTED_POD_BYTES
    for pod in job.pods:
        if room > 0 and (room := room - len(pod.encode())) > 0:
            listed.append(pod)
        else:
            rest.setdefault((pod.stage, pod.reason, pod.node is None), []).append(pod)
    return job.model_copy(update={"pods": (*listed, *map(_summed, rest.values()))})


def _summed(pods: Sequence[PodRow]) -> PodRow:
    requests: Counter[str] = Counter()
    for pod in pods:
        requests.update(pod.requests)
    # A PodGroup's status quotes the last pod that has each reason.
    last = pods[-1]
    names = sorted(requests, key=lambda name: (name not in ("cpu", "memory"), name))
    return PodRow(
        name=SEVERAL,
        uid=SEVERAL,
        count=len(pods),
        stage=last.stage,
        node=last.node and SEVERAL,
        gpu_milli=sum(pod.gpu_milli for pod in pods),
        requests={name: requests[name] for name in names[:MAX_SUMMED_RESOURCES]},
        reason=last.reason,
        message=last.message and last.message[:MAX_MESSAGE_CHARS],
        blocking_queue=last.blocking_queue,
    )


def _shortened_node(node: NodeRow) -> NodeRow:
    """What comes from the Node is limited already. Pods with a `nodeName` come in any number."""
    kept: dict[str, Sized] = {
        "pods": node.pods[:MAX_LISTED_NAMES],
        "held_for": node.held_for[:MAX_LISTED_NAMES],
        "used": {name: used for name, used in node.used.items() if name in node.allocatable},
    }
    omitted = Counter({name: len(getattr(node, name)) - len(part) for name, part in kept.items()})
    omitted["cards.pods"] = sum(len(card.pods) for card in node.cards)
    cards = tuple(card.model_copy(update={"pods": (), "claims": None}) for card in node.cards)
    return node.model_copy(update=kept | {"cards": cards, "omitted": dict(+omitted)})


def _shortened_queue(queue: QueueRow) -> QueueRow:
    children = queue.children[:MAX_LISTED_NAMES]
    omitted = {"children": len(queue.children) - len(children)}
    return queue.model_copy(update={"children": children, "omitted": omitted})
