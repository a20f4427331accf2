"""The log on Kafka, through aiokafka, with its snapshots."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from headrace.core.state import DEFAULT_POOL
from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import TABLES, Entry, Message, MissingRecordError, Stream, Table
from headrace.log.kafka_clients import Clients, first_contact
from headrace.log.kafka_health import KafkaHealth
from headrace.log.kafka_pools import settle_pools, stored_pools
from headrace.log.kafka_stream import KafkaStream
from headrace.log.kafka_topics import SNAPSHOT_PARTITIONS, SNAPSHOTS, Topics
from headrace.log.pools import partition_of

CONNECT_TIMEOUT_S = 15


class KafkaSnapshotStore:
    def __init__(self, labels: Stream, chunks: Stream) -> None:
        self._labels, self._chunks = labels, chunks

    async def add_chunk(self, chunk: bytes) -> int:
        return await self._chunks.append([Message("SnapshotChunk", chunk)])

    async def add_label(self, label: bytes) -> None:
        await self._labels.append([Message("SnapshotLabel", label)])

    async def chunk(self, position: int) -> bytes:
        # A read past the end would wait.
        stop = min(position + 1, await self._chunks.end())
        with suppress(MissingRecordError):
            return b"".join([entry.value async for entry in self._chunks.read(position, stop)])
        return b""

    async def labels(self) -> list[bytes]:
        return [entry.value for entry in await self.label_entries()]

    async def label_entries(self) -> list[Entry]:
        labels = self._labels
        while True:
            # A trim may come between the question and the read.
            with suppress(MissingRecordError):
                start, end = await labels.start(), await labels.end()
                return [entry async for entry in labels.read(start, end)]


class NoSnapshotStore:
    """The topic is not there, or has too few partitions."""

    def __init__(self, address: KafkaAddress, partitions: int) -> None:
        self._topic, self._partitions = address.topic(SNAPSHOTS), partitions

    async def add_chunk(self, chunk: bytes) -> int:
        raise HeadraceError(
            f"there is no topic {self._topic} with {self._partitions} partitions",
            "Create it as docs/history.md says.",
        )

    async def add_label(self, label: bytes) -> None:
        await self.add_chunk(label)

    async def chunk(self, position: int) -> bytes:
        return b""

    async def labels(self) -> list[bytes]:
        return []


@dataclass(frozen=True, slots=True)
class _Shared:
    """What the views of one log's pools have in common."""

    clients: Clients
    producer: AIOKafkaProducer
    probe: AIOKafkaConsumer
    pools: tuple[str, ...]
    snapshot_partitions: int
    views: dict[str, "KafkaLog"] = field(default_factory=dict)


class KafkaLog:
    def __init__(self, shared: _Shared, name: str) -> None:
        self._shared, self._clients = shared, shared.clients
        self.pools, self.name = shared.pools, name
        self.partition = partition_of(name, shared.pools)
        """Of the log, the commands and the tables."""
        shared.views[name] = self
        self.health = KafkaHealth(shared.clients)
        self._committer: AIOKafkaConsumer | None = None
        self.history = self._stream("log", self.partition)
        self.commands = self._stream("commands", self.partition)
        self._tables = {table: self._stream(table, self.partition) for table in TABLES}
        first = self.partition * SNAPSHOT_PARTITIONS
        self.snapshots = (
            KafkaSnapshotStore(self._stream(SNAPSHOTS, first), self._stream(SNAPSHOTS, first + 1))
            if first + SNAPSHOT_PARTITIONS <= shared.snapshot_partitions
            else NoSnapshotStore(self._clients.address, len(self.pools) * SNAPSHOT_PARTITIONS)
        )

    def pool(self, name: str) -> "KafkaLog":
        return self._shared.views.get(name) or KafkaLog(self._shared, name)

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
                if record.key is not None:
                    yield {record.key.decode(errors="replace"): record.value}

    async def drop_before(self, record: int, command: int, label: bytes, chunk: int) -> None:
        cuts = [("log", self.partition, record), ("commands", self.partition, command)]
        if isinstance(self.snapshots, KafkaSnapshotStore):
            first = self.partition * SNAPSHOT_PARTITIONS
            kept = (e.offset for e in await self.snapshots.label_entries() if e.value == label)
            cuts += [(SNAPSHOTS, first, next(kept, 0)), (SNAPSHOTS, first + 1, chunk)]
        topics = await self._clients.call(partial(Topics.of, self._clients))
        for cut in cuts:
            await self._clients.call(partial(topics.delete_records, *cut))

    def _stream(self, name: str, partition: int) -> KafkaStream:
        shared = self._shared
        return KafkaStream(shared.clients, name, partition, shared.producer, shared.probe)

    async def _binder_group(self) -> AIOKafkaConsumer:
        if self._committer is None:
            group = f"{self._clients.address.prefix}-binder"
            self._committer = await self._clients.call(partial(self._clients.consumer, group))
            # It only keeps the position. Assigned by hand, it never waits for a rebalance.
            self._committer.assign([self.commands.partition])
            self._committer.seek(self.commands.partition, 0)
            self._committer.pause(self.commands.partition)
        return self._committer


async def _rows_before(stream: KafkaStream, end: int) -> dict[str, bytes]:
    records = stream.records(await stream.start(), end)
    latest = {record.key: record.value async for record in records if record.key is not None}
    return {
        key.decode(errors="replace"): value for key, value in latest.items() if value is not None
    }


@asynccontextmanager
async def open_kafka(
    address: KafkaAddress, *, write: bool, pools: Sequence[str]
) -> AsyncIterator[KafkaLog]:
    clients = Clients(address, patient=write)

    async def connect() -> KafkaLog:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            names, snapshot_partitions = await _prepare_topics(address, pools, write=write)
            producer = await clients.producer() if write else None
            probe = await clients.consumer()
        return KafkaLog(_Shared(clients, producer, probe, names, snapshot_partitions), names[0])

    try:
        yield await first_contact(address, connect)
    finally:
        await clients.close()


async def _prepare_topics(
    address: KafkaAddress, wanted: Sequence[str], *, write: bool
) -> tuple[tuple[str, ...], int]:
    """Return the pools, and how many partitions there are for snapshots."""
    # Clients of its own, since they remember how many partitions a topic had.
    clients = Clients(address, patient=write)
    try:
        topics = await Topics.of(clients)
        if write and wanted:
            pools = await settle_pools(clients, topics, wanted)
        else:
            pools = await stored_pools(clients, topics) or (DEFAULT_POOL,)
        await (topics.create_for(len(pools)) if write else topics.require_log())
        return pools, await topics.partitions(SNAPSHOTS)
    finally:
        await clients.close()
