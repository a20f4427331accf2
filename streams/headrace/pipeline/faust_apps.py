"""The two Faust apps. Faust assigns the pool and delivers records; the roles do the rest."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import faust
import structlog
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP

from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import TABLES, Entry, Log, Table
from headrace.log.kafka import POOL_PARTITION, TYPE_HEADER, type_header
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.processor import Processor
from headrace.pipeline.tasks import until_first_ends

# The broker's minimum, and so the shortest time for which a dead worker can hold the pool.
SESSION_TIMEOUT_S = 6
STOP_TIMEOUT_S = 5
REDELIVERY_S = 2
FIRST_STALL_S = 15
FETCH_PAUSE_S = 0.5
ROW_LINGER_S = 0.05

_ROW_TYPES: dict[Table, bytes] = {"nodes": b"NodeRow", "jobs": b"JobRow", "queues": b"QueueRow"}

logger = structlog.get_logger()


class _Worker:
    """One Faust app with one agent on the log topic."""

    def __init__(self, address: KafkaAddress, role: str, folder: str, reset: str) -> None:
        self._role = role
        app: Any = faust.App(
            f"{address.prefix}-{role}",
            broker=[f"kafka://{server}" for server in address.servers],
            loop=asyncio.get_running_loop(),
            datadir=folder,
            store="memory://",
            web_enabled=False,
            key_serializer="raw",
            value_serializer="raw",
            topic_allow_declare=False,
            topic_disable_leader=True,
            topic_partitions=1,
            table_standby_replicas=0,
            producer_linger=ROW_LINGER_S,
            consumer_auto_offset_reset=reset,
            broker_session_timeout=SESSION_TIMEOUT_S,
            broker_heartbeat_interval=SESSION_TIMEOUT_S / 3,
        )
        self.app, self._topic = app, address.topic("log")
        self.assigned, self.unassigned = asyncio.Event(), asyncio.Event()
        self.app.on_partitions_assigned.connect(self._on_assigned)

    def topic(self, name: str, **options: Any) -> Any:
        return self.app.topic(name, key_type=bytes, value_type=bytes, partitions=1, **options)

    async def run(self, handle: Callable[[Entry], Awaitable[None]]) -> None:
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stopping = asyncio.Event()

        async def follow_log(stream: Any) -> None:
            try:
                # Faust's stop waits for the handler, which may itself be waiting for the broker.
                await until_first_ends(_deliver(stream, handle), stopping.wait())
            except Exception as error:
                failure.set_exception(error)
            # Faust would start the agent again and carry on, past a state that is now wrong.
            await asyncio.Future()

        async def wait_for_failure() -> None:
            await failure

        self.app.agent(self.topic(self._topic, allow_empty=True), name=self._role)(follow_log)
        try:
            await until_first_ends(self._serve(), wait_for_failure())
        finally:
            stopping.set()
            # Leaving the group hands the pool over at once. It can hang if the broker is down,
            # and Faust swallows cancellation, so a slow stop is left to finish by itself.
            await asyncio.wait([asyncio.create_task(self.app.stop())], timeout=STOP_TIMEOUT_S)

    async def deliver_again(self, offset: int) -> None:
        if not self.app.rebalancing:
            # A rebalance or an outage may get in the way, and the caller will ask again.
            with suppress(RuntimeError, TimeoutError):
                await self.app.consumer.seek_wait({TP(self._topic, POOL_PARTITION): offset})

    async def _serve(self) -> None:
        await self.app.start()
        await self.app.wait_until_stopped()
        raise HeadraceError(
            f"the {self._role}'s Faust app stopped: {self.app.crash_reason!r}",
            "Start it again, with --verbose if this repeats.",
        )

    async def _on_assigned(self, app: Any, partitions: set[Any], **_: Any) -> None:
        # This fires on every rebalance, even when nothing has moved.
        ours = (self._topic, POOL_PARTITION) in partitions
        (self.assigned if ours else self.unassigned).set()
        (self.unassigned if ours else self.assigned).clear()


class _UnhurriedConsumer(Consumer):
    """Lets records gather once it has met a topic's end. Faust has no setting for that."""

    async def getmany(self, timeout: float) -> AsyncIterator[Any]:  # noqa: ASYNC109
        at_end = False
        async for partition, message in super().getmany(timeout):
            at_end = message.offset + 1 >= (self.highwater(partition) or 0)
            yield partition, message
        if at_end:
            await self.sleep(FETCH_PAUSE_S)


async def _deliver(stream: Any, handle: Callable[[Entry], Awaitable[None]]) -> None:
    async for event in stream.events():
        message = event.message
        if message.partition == POOL_PARTITION:
            kind = type_header(message.headers or ())
            await handle(Entry(message.offset, kind, message.value or b""))


async def run_allocator(address: KafkaAddress, log: Log) -> None:
    """It has no tables, so that a slow or hung table recovery never stops scheduling."""
    allocator = Allocator(log)
    await allocator.follower.resume(log)

    async def own_while_assigned() -> None:
        while True:
            await worker.assigned.wait()
            await until_first_ends(allocator.own(), worker.unassigned.wait())
            logger.info("the pool has moved to another allocator")

    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        # Catching up is far quicker without Faust, so it need only deliver what is new.
        worker = _Worker(address, "allocator", folder, reset="latest")
        await until_first_ends(worker.run(allocator.follower.advance), own_while_assigned())


async def run_processor(address: KafkaAddress, log: Log, lanes: Lanes | None = None) -> None:
    """Table recovery can hang without a word, so a stalled app is replaced by a new one."""
    processor, patience_s = Processor(log.history, lanes), FIRST_STALL_S
    await processor.follower.resume(log, write_snapshots=True)
    while True:
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            worker = _Worker(address, "processor", folder, reset="earliest")
            worker.app.transport.Consumer = _UnhurriedConsumer
            writer = _TableWriter(worker, address, processor)
            await until_first_ends(
                worker.run(writer.handle),
                writer.recall_the_last_record(log),
                writer.until_stalled(log, patience_s),
            )
        logger.warning("the processor stalled; starting its Faust app again", after_s=patience_s)
        # A recovery that is merely long must get to finish in the end.
        patience_s *= 2


def _table(worker: _Worker, address: KafkaAddress, table: Table) -> Any:
    topic = worker.topic(address.topic(table), acks=False, allow_empty=True, maxsize=1 << 17)
    # Faust's tables take no headers.
    topic.send_soon = partial(topic.send_soon, headers={TYPE_HEADER: _ROW_TYPES[table]})
    return worker.app.Table(
        table, key_type=bytes, value_type=bytes, partitions=1, changelog_topic=topic
    )


class _TableWriter:
    def __init__(self, worker: _Worker, address: KafkaAddress, processor: Processor) -> None:
        self._worker, self._processor = worker, processor
        self._tables = {table: _table(worker, address, table) for table in TABLES}
        self._steps = 0
        self._written_through = -1
        self._generation: int | None = None

    async def handle(self, entry: Entry) -> None:
        self._steps += 1
        if self._generation != (generation := self._worker.app.consumer_generation_id):
            self._generation = generation
            self._processor.forget_tables()
        if not await self._processor.take(entry):
            return
        async for table, key, value in self._processor.changes(self._stored):
            if value is None:
                self._tables[table].pop(key.encode(), None)
            else:
                self._tables[table][key.encode()] = value
            self._steps += 1
        self._written_through = self._processor.follower.applied

    async def recall_the_last_record(self, log: Log) -> None:
        """Only a delivery lets us write, and Faust may have none to make.

        It can skip the last record, and it acknowledges one whose handler a stop cut short.
        """
        while True:
            await self.until_stalled(log, REDELIVERY_S)
            await self._worker.deliver_again(await log.history.end() - 1)

    async def until_stalled(self, log: Log, patience_s: float) -> None:
        follower, assigned = self._processor.follower, self._worker.assigned
        while True:
            await assigned.wait()
            last, before = await log.history.end() - 1, (follower.applied, self._steps)
            await asyncio.sleep(patience_s)
            behind = assigned.is_set() and self._written_through < last
            at_work = self._processor.spare_time.deferring or before != (
                follower.applied,
                self._steps,
            )
            if behind and not at_work:
                return

    def _stored(self, table: Table) -> Mapping[str, bytes]:
        return {key.decode(): value for key, value in self._tables[table].items() if value}
