"""The log on Kafka, through aiokafka."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from headrace.log.address import KafkaAddress
from headrace.log.interface import (
    TABLES,
    Entry,
    Message,
    MissingRecordError,
    Table,
    refuse_oversized,
)
from headrace.log.kafka_clients import Clients, unusable
from headrace.log.kafka_shelf import KafkaShelf, NoShelf
from headrace.log.kafka_topics import (
    SNAPSHOT_PARTITIONS,
    SNAPSHOTS,
    create_topics,
    has_snapshot_topic,
    require_log_topic,
)

TYPE_HEADER = "type"
POOL_PARTITION = 0
CONNECT_TIMEOUT_S = 15
SILENCE_MS = 5_000


class _Stream:
    def __init__(
        self,
        clients: Clients,
        name: str,
        producer: AIOKafkaProducer,
        probe: AIOKafkaConsumer,
        partition: int = POOL_PARTITION,
    ) -> None:
        self._clients, self._producer, self._probe = clients, producer, probe
        self.partition = TopicPartition(clients.address.topic(name), partition)

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)
        offset = await self._clients.call(partial(self._send, messages))
        # A broker that has seen a retry before may acknowledge it without saying where it went.
        return offset if offset >= 0 else await self.end() - 1

    async def start(self) -> int:
        return await self._offset(self._probe.beginning_offsets)

    async def end(self) -> int:
        return await self._offset(self._probe.end_offsets)

    async def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        async with aclosing(self.records(start, stop)) as records:
            async for record in records:
                if record.offset != start:
                    raise self._missing(start)
                start += 1
                yield Entry(record.offset, type_header(record.headers), record.value or b"")

    async def records(self, start: int, stop: int | None) -> AsyncGenerator[ConsumerRecord]:
        if stop is not None and start >= stop:
            return
        clients = self._clients
        async with clients.follower() if stop is None else clients.reader() as reader:
            if reader.assignment() != {self.partition}:
                reader.assign([self.partition])
            reader.seek(self.partition, start)
            while stop is None or start < stop:
                for record in await clients.call(partial(self._fetch, reader, start)):
                    if stop is not None and record.offset >= stop:
                        return
                    start = record.offset + 1
                    yield record

    async def _fetch(self, reader: AIOKafkaConsumer, start: int) -> list[ConsumerRecord]:
        try:
            while not (fetched := await reader.getmany(timeout_ms=SILENCE_MS)):
                # Silence is either a quiet log or a dead broker, and only a question tells which.
                if start >= await self.end():
                    return []
        except OffsetOutOfRangeError:
            raise self._missing(start) from None
        return list(fetched[self.partition])

    async def _send(self, messages: Sequence[Message]) -> int:
        receipts = [
            await self._producer.send(
                self.partition.topic,
                message.value,
                key=message.key.encode() if message.key else None,
                partition=self.partition.partition,
                headers=[(TYPE_HEADER, message.type.encode())],
            )
            for message in messages
        ]
        return int((await asyncio.gather(*receipts))[-1].offset)

    async def _offset(self, query: Callable[[list[TopicPartition]], Awaitable[Any]]) -> int:
        offsets = await self._clients.call(partial(query, [self.partition]))
        return int(offsets[self.partition])

    def _missing(self, offset: int) -> MissingRecordError:
        return MissingRecordError(
            f"record {offset} of {self.partition.topic} is missing: the topic was trimmed or lost",
            "Restore it, or start a new log under another prefix.",
        )


class KafkaLog:
    def __init__(
        self, clients: Clients, producer: AIOKafkaProducer, probe: AIOKafkaConsumer, shelved: bool
    ) -> None:
        self._clients = clients
        self._committer: AIOKafkaConsumer | None = None
        self.history = _Stream(clients, "log", producer, probe)
        self.commands = _Stream(clients, "commands", producer, probe)
        labels, chunks = (
            _Stream(clients, SNAPSHOTS, producer, probe, partition)
            for partition in range(SNAPSHOT_PARTITIONS)
        )
        self.snapshots = KafkaShelf(labels, chunks) if shelved else NoShelf(clients.address)
        self._tables = {table: _Stream(clients, table, producer, probe) for table in TABLES}

    async def binder_position(self) -> int:
        group = await self._binder_group()
        return await self._clients.call(partial(group.committed, self.commands.partition)) or 0

    async def commit_binder_position(self, offset: int) -> None:
        group = await self._binder_group()
        await self._clients.call(partial(group.commit, {self.commands.partition: offset}))

    async def rows(self, table: Table) -> dict[str, bytes]:
        stream = self._tables[table]
        return await _rows_before(stream, await stream.end())

    async def follow(self, table: Table) -> AsyncGenerator[Mapping[str, bytes | None]]:
        stream = self._tables[table]
        end = await stream.end()
        yield await _rows_before(stream, end)
        async with aclosing(stream.records(end, None)) as records:
            async for record in records:
                yield {record.key.decode(): record.value}

    async def _binder_group(self) -> AIOKafkaConsumer:
        if self._committer is None:
            group = f"{self._clients.address.prefix}-binder"
            self._committer = await self._clients.call(partial(self._clients.consumer, group))
            # It only keeps the position. Assigned by hand, it never waits for a rebalance.
            self._committer.assign([self.commands.partition])
            self._committer.seek(self.commands.partition, 0)
            self._committer.pause(self.commands.partition)
        return self._committer


async def _rows_before(stream: _Stream, end: int) -> dict[str, bytes]:
    records = stream.records(await stream.start(), end)
    latest = {record.key.decode(): record.value async for record in records}
    return {key: value for key, value in latest.items() if value is not None}


def type_header(headers: Iterable[tuple[str, bytes | None]]) -> str:
    return (dict(headers).get(TYPE_HEADER) or b"").decode(errors="replace")


@asynccontextmanager
async def open_kafka(address: KafkaAddress, *, write: bool) -> AsyncIterator[KafkaLog]:
    clients = Clients(address, patient=write)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(clients.close)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                shelved = await _prepare_topics(address, write=write)
                producer = None
                if write:
                    producer = await clients.start(AIOKafkaProducer, enable_idempotence=True)
                probe = await clients.consumer()
        except (KafkaError, OSError) as error:
            raise unusable(address, error) from None
        yield KafkaLog(clients, producer, probe, shelved)


async def _prepare_topics(address: KafkaAddress, *, write: bool) -> bool:
    """Return whether the log has a topic for snapshots."""
    admin = AIOKafkaAdminClient(bootstrap_servers=list(address.servers))
    async with AsyncExitStack() as stack:
        stack.push_async_callback(admin.close)
        await admin.start()
        await (create_topics if write else require_log_topic)(admin, address)
        return await has_snapshot_topic(admin, address)
