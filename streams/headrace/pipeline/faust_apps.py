"""The allocator and the processor as Faust apps, which assign the pools and deliver records."""

import asyncio
import math
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import faust
import structlog
from faust.tables import TableManager
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread, Consumer
from faust.types import TP

from headrace.errors import HeadraceError
from headrace.log import kafka_security
from headrace.log.address import KafkaAddress
from headrace.log.interface import TABLES, Entry, Log, Table
from headrace.log.kafka import TYPE_HEADER, KafkaLog, type_header
from headrace.log.kafka_clients import is_retriable
from headrace.pipeline.allocator import Allocator, SharedFollowers
from headrace.pipeline.concurrency import BindLimiter, Flag, until_first_ends
from headrace.pipeline.health import HEALTH
from headrace.pipeline.processor import Processor
from headrace.pipeline.settings import Role
from headrace.pipeline.standby import serve_pool

# The broker's minimum, and so the shortest time for which a dead worker stays in its group.
SESSION_TIMEOUT_S = 6
# Only a heartbeat tells a standby that the owner has left.
HEARTBEAT_S = {"allocator": 0.4, "processor": SESSION_TIMEOUT_S / 3}
STOP_TIMEOUT_S = 5
FETCH_PAUSE_S = 0.5
ROW_LINGER_S = 0.05
FETCHER_POLL_S = 1.0
REDELIVERY_S = 2
FIRST_STALL_S = 15

_ROW_TYPES: dict[Table, bytes] = {"nodes": b"NodeRow", "jobs": b"JobRow", "queues": b"QueueRow"}

Handler = Callable[[Entry], Awaitable[None]]

logger = structlog.get_logger()


async def run_allocator(address: KafkaAddress, log: KafkaLog, shared: SharedFollowers) -> None:
    """It has no tables, so that a slow or hung table recovery never stops scheduling."""
    allocators = {pool: Allocator(log.pool(pool)) for pool in log.pools}
    for allocator in allocators.values():
        # Before joining the group, which may take a pool from a worker that is serving it.
        await allocator.load(shared)

    async def follow_while_faust_does_not(pool: str) -> None:
        """As a standby, and while the app starts or rebalances."""
        delivering = worker.delivering[pool]
        while True:
            await until_first_ends(allocators[pool].follower.follow(), delivering.until(True))
            await delivering.until(False)

    async def follow_own_appends(pool: str) -> None:
        follower = allocators[pool].follower
        async with aclosing(log.pool(pool).history.own_appends()) as appends:
            async for entry, sent_s in appends:
                batches = follower.state.chain.batches
                await follower.take_own(entry, sent_s)
                # The informer is in this process, so Faust has little to deliver that is news.
                if follower.state.chain.batches != batches:
                    worker.fetch_in_batches_for(FETCH_PAUSE_S)

    is_alone = await log.health.has_allocator() is False
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        # Catching up is far quicker without Faust, so it need only deliver what is new.
        worker = Worker(address, log.pools, "allocator", folder, reset="latest")
        await until_first_ends(
            worker.run([allocator.follower.advance for allocator in allocators.values()]),
            *map(follow_while_faust_does_not, log.pools),
            *map(follow_own_appends, log.pools),
            *(
                serve_pool(allocator, log.pool(pool), worker.assigned[pool], is_alone)
                for pool, allocator in allocators.items()
            ),
        )


async def run_processor(address: KafkaAddress, log: Log, limiter: BindLimiter) -> None:
    """Table recovery can hang without a word, so a stalled app is replaced by a new one.

    So is one that lost a row in an outage: the next compares every row with what is stored.
    """
    processors = [Processor(log.pool(pool), limiter) for pool in log.pools]
    for processor in processors:
        await processor.load()

    async def report_assignment(pool: str) -> None:
        while True:
            await worker.assigned[pool].until(True)
            with HEALTH.active_as(Role.PROCESSOR, pool):
                await worker.assigned[pool].until(False)

    timeout_s = FIRST_STALL_S
    while True:
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            worker = Worker(address, log.pools, "processor", folder, reset="earliest")
            worker.create_tables()
            # Rows are not urgent.
            worker.fetch_in_batches_for(math.inf)
            writers = [TableWriter(worker, processor) for processor in processors]
            await until_first_ends(
                worker.run([writer.handle for writer in writers]),
                worker.until_a_row_is_lost(),
                *map(report_assignment, log.pools),
                *(writer.redeliver_the_last_record() for writer in writers),
                # One agent serves every pool, so a pool may be waiting for another's handler.
                *(writer.until_stalled(timeout_s, writers) for writer in writers),
            )
        logger.warning("the processor stalled; starting its Faust app again", after_s=timeout_s)
        # A recovery that is merely long must get to finish in the end.
        timeout_s *= 2


class Worker:
    """One Faust app with one agent."""

    def __init__(
        self, address: KafkaAddress, pools: Sequence[str], role: str, folder: str, reset: str
    ) -> None:
        self._address, self._role, self._pools = address, role, pools
        app: Any = faust.App(
            address.group(role),
            broker=[f"kafka://{server}" for server in address.servers],
            broker_credentials=_credentials(),
            loop=asyncio.get_running_loop(),
            datadir=folder,
            store="memory://",
            web_enabled=False,
            key_serializer="raw",
            value_serializer="raw",
            topic_allow_declare=False,
            topic_disable_leader=True,
            topic_partitions=len(pools),
            table_standby_replicas=0,
            producer_linger=ROW_LINGER_S,
            consumer_auto_offset_reset=reset,
            broker_session_timeout=SESSION_TIMEOUT_S,
            broker_heartbeat_interval=HEARTBEAT_S[role],
            TableManager=_TableManager,
        )
        app.transport.Consumer = _BatchingConsumer
        self.app, self._topic = app, address.topic("log")
        self.assigned = {pool: Flag() for pool in pools}
        self.delivering = {pool: Flag() for pool in pools}
        """A record has come since the last rebalance began."""
        self.app.on_partitions_revoked.connect(self._on_revoked)
        self.app.on_partitions_assigned.connect(self._on_assigned)
        self._send_errors = _SendErrors()

    def _topic_named(self, name: str, **options: Any) -> Any:
        return self.app.topic(name, key_type=bytes, value_type=bytes, allow_empty=True, **options)

    def fetch_in_batches_for(self, seconds: float) -> None:
        self.app.consumer.batches_until_s = time.monotonic() + seconds

    def create_tables(self) -> None:
        """Call once, before `run`."""
        self.app.sensors.add(self._send_errors)
        for table in TABLES:
            topic = self._topic_named(self._address.topic(table), acks=False, maxsize=1 << 17)
            # Faust's tables take no headers.
            topic.send_soon = partial(topic.send_soon, headers={TYPE_HEADER: _ROW_TYPES[table]})
            count = len(self._pools)
            self.app.Table(
                table, key_type=bytes, value_type=bytes, partitions=count, changelog_topic=topic
            )

    async def run(self, handlers: Sequence[Handler]) -> None:
        """`handlers` are in the order of the pools."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stopping = asyncio.Event()

        async def follow_log(stream: Any) -> None:
            try:
                # Faust's stop waits for the handler, which may itself be waiting for the broker.
                await until_first_ends(self._deliver(stream, handlers), stopping.wait())
            except Exception as error:
                # A stop has cancelled it, and a crash now would restart the agent under that stop.
                if not failure.done():
                    failure.set_exception(error)
            # Faust would start the agent again and carry on, past a state that is now wrong.
            await asyncio.Future()

        async def wait_for_failure() -> None:
            await failure

        self.app.agent(self._topic_named(self._topic), name=self._role)(follow_log)
        try:
            await until_first_ends(self._serve(), wait_for_failure())
        finally:
            stopping.set()
            # Leaving the group hands the pool over at once. It can hang if the broker is down,
            # and Faust swallows cancellation, so a slow stop is left to finish by itself.
            await asyncio.wait([asyncio.create_task(self.app.stop())], timeout=STOP_TIMEOUT_S)

    async def until_a_row_is_lost(self) -> None:
        """Return if that was an outage, which a new app makes up for. Raise for a refusal."""
        topic, error = await self._send_errors.failure
        if not (isinstance(error, Exception) and is_retriable(error)):
            raise HeadraceError(
                f"Kafka refused a row of {topic}: {error}",
                "Run `headrace doctor`, and check the ACLs in docs/security.md.",
            )

    async def deliver_again(self, pool: str, offset: int) -> None:
        if not self.app.rebalancing:
            # A rebalance or an outage may get in the way, and the caller will ask again.
            with suppress(RuntimeError, TimeoutError):
                await self.app.consumer.seek_wait(
                    {TP(self._topic, self._pools.index(pool)): offset}
                )

    async def _serve(self) -> None:
        await self.app.start()
        await self.app.wait_until_stopped()
        raise HeadraceError(
            f"the {self._role}'s Faust app stopped: {self.app.crash_reason!r}",
            "Start it again, with --verbose if this repeats.",
        )

    async def _deliver(self, stream: Any, handlers: Sequence[Handler]) -> None:
        async for event in stream.events():
            message = event.message
            if message.partition < len(handlers):
                self.delivering[self._pools[message.partition]].set(not self.app.rebalancing)
                kind = type_header(message.headers or ())
                await handlers[message.partition](Entry(message.offset, kind, message.value or b""))

    async def _on_revoked(self, app: Any, partitions: set[Any], **_: Any) -> None:
        for flag in self.delivering.values():
            flag.set(False)

    async def _on_assigned(self, app: Any, partitions: set[Any], **_: Any) -> None:
        # This fires on every rebalance, even when nothing has moved.
        for partition, pool in enumerate(self._pools):
            self.assigned[pool].set((self._topic, partition) in partitions)
            self.delivering[pool].set(False)


class _SendErrors(faust.Sensor):
    """Faust would only note a row that was not stored, and leave the table wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.failure: asyncio.Future[tuple[str, BaseException]]
        self.failure = asyncio.get_running_loop().create_future()

    def on_send_initiated(self, producer: Any, topic: str, *_: Any, **__: Any) -> str:
        return topic

    def on_send_error(self, producer: Any, exc: BaseException, state: str) -> None:
        if not self.failure.done():
            self.failure.set_result((state, exc))


class _TableManager(TableManager):
    async def on_start(self) -> None:
        """Faust's own first waits a second for tables to be declared. Ours have been."""
        await self._update_channels()
        await self.recovery.start()


def _credentials() -> Any:
    security = kafka_security.in_use()
    if security.username:
        return faust.SASLCredentials(
            username=security.username,
            password=security.password,
            ssl_context=security.tls,
            mechanism=security.mechanism,
        )
    return faust.SSLCredentials(security.tls) if security.tls else None


class _SlowPollThread(AIOKafkaConsumerThread):
    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> Any:
        consumer = super()._create_consumer(loop)
        # The fetcher is woken when it has work, and five times a second besides. Faust has no
        # setting for that.
        consumer._consumer_timeout = FETCHER_POLL_S
        return consumer


class _BatchingConsumer(Consumer):
    """It can let records gather once it has met a topic's end. Faust has no setting for that."""

    batches_until_s = -math.inf

    def _new_consumer_thread(self) -> AIOKafkaConsumerThread:
        return _SlowPollThread(self, loop=self.loop, beacon=self.beacon)

    async def getmany(self, timeout: float) -> AsyncIterator[Any]:  # noqa: ASYNC109
        at_end = False
        async for partition, message in super().getmany(timeout):
            at_end = message.offset + 1 >= (self.highwater(partition) or 0)
            yield partition, message
        if at_end and time.monotonic() < self.batches_until_s:
            await self.sleep(FETCH_PAUSE_S)


class TableWriter:
    """Writes one pool's rows. Faust sends each to the partition of the record in hand."""

    def __init__(self, worker: Worker, processor: Processor) -> None:
        self._worker, self._processor, self._log = worker, processor, processor.log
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
            rows = self._worker.app.tables[table]
            if value is None:
                rows.data.pop(key.encode(), None)
                rows.on_key_del(key.encode())
            else:
                rows[key.encode()] = value
            self._steps += 1
        self._written_through = self._processor.follower.applied

    async def redeliver_the_last_record(self) -> None:
        """Only a delivery lets us write, and Faust may have none to make.

        It can skip the last record, and it acknowledges one whose handler a stop cut short.
        """
        while True:
            await self.until_stalled(REDELIVERY_S, [self])
            await self._worker.deliver_again(self._log.name, await self._log.history.end() - 1)

    async def until_stalled(self, timeout_s: float, writers: Sequence["TableWriter"]) -> None:
        """Return when this pool is behind, and none of `writers` is getting anywhere."""
        assigned = self._worker.assigned[self._log.name]
        while True:
            await assigned.until(True)
            last, before = await self._log.history.end() - 1, [each._progress for each in writers]
            await asyncio.sleep(timeout_s)
            behind = assigned.is_set() and self._written_through < last
            deferring = any(each._processor.throttle.deferring for each in writers)
            if behind and not deferring and before == [each._progress for each in writers]:
                return

    @property
    def _progress(self) -> tuple[int, int]:
        return self._processor.follower.applied, self._steps
