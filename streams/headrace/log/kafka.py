"""The log on Kafka, through aiokafka: its partitions, its snapshots and its pools."""

import asyncio
import time
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError
from pydantic import TypeAdapter, ValidationError

from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress, check_pool_names, partition_of
from headrace.log.interface import Entry, Log, Message, MissingRecordError, Table, refuse_oversized
from headrace.log.kafka_admin import POOLS, RUNS, SNAPSHOT_PARTITIONS, SNAPSHOTS, Admin, KafkaHealth
from headrace.log.kafka_clients import CONNECT_TIMEOUT_S, Clients, first_contact
from headrace.log.records import is_unused

TYPE_HEADER = "type"
FOLLOWER_SILENCE_MS = 5_000
READER_SILENCE_MS = 500
# A listener that is further behind misses some, and has to fetch those.
MAX_UNHEARD_APPENDS = 16

# Records, and the offset to go on from.
_Page = tuple[list[ConsumerRecord], int]

_NAMES = TypeAdapter(tuple[str, ...])


class KafkaStream:
    """One partition of a topic."""

    def __init__(
        self,
        clients: Clients,
        name: str,
        partition: int,
        producer: AIOKafkaProducer,
        probe: AIOKafkaConsumer,
    ) -> None:
        self._clients, self._producer, self._probe = clients, producer, probe
        self.partition = TopicPartition(clients.address.topic(name), partition)
        self._listeners: list[asyncio.Queue[tuple[Entry, float]]] = []

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)
        sent_s = time.monotonic()
        with self._clients.appends.in_flight():
            offset = await self._clients.call(partial(self._send, messages))
        # A broker that has seen a retry before may acknowledge it without saying where it went.
        if offset < 0:
            return await self.end() - 1
        for listener in self._listeners:
            with suppress(asyncio.QueueFull):
                listener.put_nowait((Entry(offset, messages[-1].type, messages[-1].value), sent_s))
        return offset

    async def own_appends(self) -> AsyncGenerator[tuple[Entry, float]]:
        """This process's records as they are acknowledged, which is sooner than a fetch has them.

        Each comes with the monotonic time at which it was sent. All that was in the log then is
        before it.
        """
        self._listeners.append(listener := asyncio.Queue[tuple[Entry, float]](MAX_UNHEARD_APPENDS))
        try:
            while True:
                yield await listener.get()
        finally:
            self._listeners.remove(listener)

    async def start(self) -> int:
        return await self._offset(self._probe.beginning_offsets)

    async def end(self) -> int:
        return await self._offset(self._probe.end_offsets)

    async def read(self, start: int, stop: int | None = None) -> AsyncGenerator[Entry]:
        async with aclosing(self._pages(start, stop)) as pages:
            async for records, after in pages:
                found = {record.offset: record for record in records}
                for offset in range(start, after):
                    if record := found.get(offset):
                        kind = type_header(record.headers)
                        yield Entry(offset, kind, record.value or b"").within_limits()
                    else:
                        # The end of a foreign transaction takes an offset, and holds no record.
                        yield Entry(offset, "", b"")
                start = after

    async def records(self, start: int, stop: int | None) -> AsyncGenerator[ConsumerRecord]:
        """For a compacted topic, where most offsets may be unused."""
        async with aclosing(self._pages(start, stop)) as pages:
            async for records, after in pages:
                for record in records:
                    if record.offset < after:
                        yield record

    async def _pages(self, start: int, stop: int | None) -> AsyncGenerator[_Page]:
        if stop is not None and start >= stop:
            return
        clients = self._clients
        async with clients.follower() if stop is None else clients.reader() as reader:
            if reader.assignment() != {self.partition}:
                reader.assign([self.partition])
            reader.seek(self.partition, start)
            while stop is None or start < stop:
                records, start = await clients.call(partial(self._fetch, reader, start, stop))
                yield records, start if stop is None else min(start, stop)

    async def _fetch(self, reader: AIOKafkaConsumer, start: int, stop: int | None) -> _Page:
        silence_ms = FOLLOWER_SILENCE_MS if stop is None else READER_SILENCE_MS
        try:
            while not (fetched := await reader.getmany(timeout_ms=silence_ms)):
                if (position := await reader.position(self.partition)) > start:
                    return [], position
                # Silence is either a quiet log or a dead broker, and only a question tells which.
                if start >= await self.end():
                    return [], start
        except OffsetOutOfRangeError:
            topic = self.partition.topic
            raise MissingRecordError(
                f"record {start} of {topic} is missing: the topic was trimmed or lost",
                "Ask again, or for a trimmed record, import the archive into a new log.",
            ) from None
        return fetched[self.partition], fetched[self.partition][-1].offset + 1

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


def type_header(headers: Iterable[tuple[str, bytes | None]]) -> str:
    return (dict(headers).get(TYPE_HEADER) or b"").decode(errors="replace")


class KafkaSnapshotStore:
    def __init__(self, labels: KafkaStream, chunks: KafkaStream) -> None:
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
        while True:
            # A trim may come between the question and the read.
            with suppress(MissingRecordError):
                start, end = await self._labels.start(), await self._labels.end()
                return [entry async for entry in self._labels.read(start, end)]


class NoSnapshotStore:
    """The topic is not there, or has too few partitions."""

    def __init__(self, address: KafkaAddress, partitions: int) -> None:
        self._cause = f"there is no topic {address.topic(SNAPSHOTS)} with {partitions} partitions"

    async def add_chunk(self, chunk: bytes) -> int:
        raise HeadraceError(self._cause, "Create it as docs/history.md says.")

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
    run_partitions: int
    views: dict[str, "KafkaLog"] = field(default_factory=dict)


class KafkaLog(Log):
    history: KafkaStream
    commands: KafkaStream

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
        has_runs = self.partition < shared.run_partitions
        self.runs = self._stream(RUNS, self.partition) if has_runs else None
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
        stream = self._stream(table, self.partition)
        return await _rows_before(stream, await stream.end())

    async def follow(self, table: Table) -> AsyncGenerator[Mapping[str, bytes | None]]:
        stream = self._stream(table, self.partition)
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
        admin = await self._clients.call(partial(Admin.connect, self._clients))
        for cut in cuts:
            await self._clients.call(partial(admin.delete_records, *cut))

    def _stream(self, name: str, partition: int) -> KafkaStream:
        shared = self._shared
        return KafkaStream(shared.clients, name, partition, shared.producer, shared.probe)

    async def _binder_group(self) -> AIOKafkaConsumer:
        if self._committer is None:
            group = self._clients.address.group("binder")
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
    async def connect() -> KafkaLog:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            names, for_snapshots, for_runs = await _prepare_topics(address, pools, write=write)
            producer = await clients.producer() if write else None
            probe = await clients.consumer()
        return KafkaLog(_Shared(clients, producer, probe, names, for_snapshots, for_runs), names[0])

    async with aclosing(Clients(address, retries=write)) as clients:
        yield await first_contact(address, connect)


async def _prepare_topics(
    address: KafkaAddress, wanted: Sequence[str], *, write: bool
) -> tuple[tuple[str, ...], int, int]:
    """Return the pools, and how many partitions there are for snapshots and for runs."""
    # Clients of its own, since they remember how many partitions a topic had.
    async with aclosing(Clients(address, retries=write)) as clients:
        admin = await Admin.connect(clients)
        if write and wanted:
            pools = await _agree_on_pools(clients, admin, wanted)
        else:
            pools = await _stored_pools(clients, admin) or (DEFAULT_POOL,)
        await (admin.create_for(len(pools)) if write else admin.require_log())
        return pools, len(await admin.partitions(SNAPSHOTS)), len(await admin.partitions(RUNS))


async def _stored_pools(clients: Clients, admin: Admin) -> tuple[str, ...]:
    """Which pool each partition holds. Empty if none were ever named.

    Each record of `PREFIX.pools` proposes a list, and counts only if it starts with the list before
    it. So writers that race agree on the result, and a partition never changes its pool.
    """
    pools: tuple[str, ...] = ()
    if await admin.partitions(POOLS):
        stream = KafkaStream(clients, POOLS, 0, None, await clients.consumer())
        async for record in stream.records(await stream.start(), await stream.end()):
            with suppress(ValidationError, HeadraceError):
                proposed = _NAMES.validate_json(record.value or b"")
                # They become the names of files.
                check_pool_names(proposed)
                pools = proposed if _starts_with(proposed, pools) else pools
    return pools


async def _agree_on_pools(clients: Clients, admin: Admin, wanted: Sequence[str]) -> tuple[str, ...]:
    # Looked at first, since another writer stores its list before it writes to any pool.
    unnamed = (DEFAULT_POOL,) if await _only_the_first_has_records(clients, admin) else ()
    pools = await _stored_pools(clients, admin) or unnamed
    if _starts_with(wanted, pools) and tuple(wanted) not in (pools, (DEFAULT_POOL,)):
        await admin.create({POOLS: 1})
        producer = await clients.producer()
        stream = KafkaStream(clients, POOLS, 0, producer, await clients.consumer())
        # The topic is compacted, which no trim can touch, and no key is used twice.
        await stream.append([Message("Pools", _NAMES.dump_json(tuple(wanted)), uuid.uuid4().hex)])
        pools = await _stored_pools(clients, admin)
    if pools and pools != tuple(wanted):
        raise HeadraceError(
            f"the log's pools are {','.join(pools)}, and {','.join(wanted)} would move or drop one",
            "A pool keeps its partition. Name them in that order, and add new ones at the end.",
        )
    return tuple(wanted)


async def _only_the_first_has_records(clients: Clients, admin: Admin) -> bool:
    probe = await clients.consumer()
    numbers = range(len(await admin.partitions("log")))
    used = [not await is_unused(KafkaStream(clients, "log", each, None, probe)) for each in numbers]
    return any(used[:1]) and not any(used[1:])


def _starts_with(pools: Sequence[str], first: tuple[str, ...]) -> bool:
    return tuple(pools[: len(first)]) == first
