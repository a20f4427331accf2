"""One Faust app with one agent: it says which pools are ours, and delivers their records."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import faust
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread, Consumer
from faust.types import TP

from headrace.errors import HeadraceError
from headrace.log import kafka_security
from headrace.log.address import KafkaAddress
from headrace.log.interface import TABLES, Entry, Table
from headrace.log.kafka_clients import is_passing
from headrace.log.kafka_stream import TYPE_HEADER, type_header
from headrace.pipeline.tasks import until_first_ends

# The broker's minimum, and so the shortest time for which a dead worker can hold the pool.
SESSION_TIMEOUT_S = 6
STOP_TIMEOUT_S = 5
FETCH_PAUSE_S = 0.5
ROW_LINGER_S = 0.05
FETCHER_POLL_S = 1.0

_ROW_TYPES: dict[Table, bytes] = {"nodes": b"NodeRow", "jobs": b"JobRow", "queues": b"QueueRow"}

Handler = Callable[[Entry], Awaitable[None]]


class _Assignment:
    """Whether one pool is this worker's."""

    def __init__(self) -> None:
        self.ours, self.not_ours = asyncio.Event(), asyncio.Event()

    def set(self, ours: bool) -> None:
        (self.ours if ours else self.not_ours).set()
        (self.not_ours if ours else self.ours).clear()


class Worker:
    def __init__(
        self, address: KafkaAddress, pools: Sequence[str], role: str, folder: str, reset: str
    ) -> None:
        self._role, self.pools = role, pools
        app: Any = faust.App(
            f"{address.prefix}-{role}",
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
            broker_heartbeat_interval=SESSION_TIMEOUT_S / 3,
        )
        app.transport.Consumer = _CalmConsumer
        self.app, self._topic = app, address.topic("log")
        self.assignments = {pool: _Assignment() for pool in pools}
        self.app.on_partitions_assigned.connect(self._on_assigned)
        self._sends = _Sends()

    def _topic_named(self, name: str, **options: Any) -> Any:
        return self.app.topic(name, key_type=bytes, value_type=bytes, allow_empty=True, **options)

    def tables(self, address: KafkaAddress) -> dict[Table, Any]:
        """Call once, before `run`. Rows are not urgent, so the log is then read at leisure."""
        self.app.transport.Consumer = _UnhurriedConsumer
        self.app.sensors.add(self._sends)
        return {table: self._table(table, address.topic(table)) for table in TABLES}

    def _table(self, table: Table, topic_name: str) -> Any:
        topic = self._topic_named(topic_name, acks=False, maxsize=1 << 17)
        # Faust's tables take no headers.
        topic.send_soon = partial(topic.send_soon, headers={TYPE_HEADER: _ROW_TYPES[table]})
        count = len(self.pools)
        return self.app.Table(
            table, key_type=bytes, value_type=bytes, partitions=count, changelog_topic=topic
        )

    async def run(self, handlers: Sequence[Handler]) -> None:
        """`handlers` are in the order of the pools."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stopping = asyncio.Event()

        async def follow_log(stream: Any) -> None:
            try:
                # Faust's stop waits for the handler, which may itself be waiting for the broker.
                await until_first_ends(_deliver(stream, handlers), stopping.wait())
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
        topic, error = await self._sends.failure
        if not (isinstance(error, Exception) and is_passing(error)):
            raise HeadraceError(
                f"Kafka refused a row of {topic}: {error}",
                "Run `headrace doctor`, and check the ACLs in docs/security.md.",
            )

    async def deliver_again(self, pool: str, offset: int) -> None:
        if not self.app.rebalancing:
            # A rebalance or an outage may get in the way, and the caller will ask again.
            with suppress(RuntimeError, TimeoutError):
                await self.app.consumer.seek_wait({TP(self._topic, self.pools.index(pool)): offset})

    async def _serve(self) -> None:
        await self.app.start()
        await self.app.wait_until_stopped()
        raise HeadraceError(
            f"the {self._role}'s Faust app stopped: {self.app.crash_reason!r}",
            "Start it again, with --verbose if this repeats.",
        )

    async def _on_assigned(self, app: Any, partitions: set[Any], **_: Any) -> None:
        # This fires on every rebalance, even when nothing has moved.
        for partition, pool in enumerate(self.pools):
            self.assignments[pool].set((self._topic, partition) in partitions)


class _Sends(faust.Sensor):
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


class _CalmThread(AIOKafkaConsumerThread):
    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> Any:
        consumer = super()._create_consumer(loop)
        # The fetcher is woken when it has work, and five times a second besides. Faust has no
        # setting for that.
        consumer._consumer_timeout = FETCHER_POLL_S
        return consumer


class _CalmConsumer(Consumer):
    def _new_consumer_thread(self) -> AIOKafkaConsumerThread:
        return _CalmThread(self, loop=self.loop, beacon=self.beacon)


class _UnhurriedConsumer(_CalmConsumer):
    """Lets records gather once it has met a topic's end. Faust has no setting for that."""

    async def getmany(self, timeout: float) -> AsyncIterator[Any]:  # noqa: ASYNC109
        at_end = False
        async for partition, message in super().getmany(timeout):
            at_end = message.offset + 1 >= (self.highwater(partition) or 0)
            yield partition, message
        if at_end:
            await self.sleep(FETCH_PAUSE_S)


async def _deliver(stream: Any, handlers: Sequence[Handler]) -> None:
    async for event in stream.events():
        message = event.message
        if message.partition < len(handlers):
            kind = type_header(message.headers or ())
            await handlers[message.partition](Entry(message.offset, kind, message.value or b""))
