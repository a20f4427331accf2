"""One partition of a Kafka topic."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from headrace.log.interface import Entry, Message, MissingRecordError, refuse_oversized
from headrace.log.kafka_clients import Clients

TYPE_HEADER = "type"
FOLLOWER_SILENCE_MS = 5_000
READER_SILENCE_MS = 500

# Records, and the offset to go on from.
_Page = tuple[list[ConsumerRecord], int]


class KafkaStream:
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

    async def append(self, messages: Sequence[Message]) -> int:
        refuse_oversized(messages)
        with self._clients.appends.under_way():
            offset = await self._clients.call(partial(self._send, messages))
        # A broker that has seen a retry before may acknowledge it without saying where it went.
        return offset if offset >= 0 else await self.end() - 1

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
            raise self._missing(start) from None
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

    def _missing(self, offset: int) -> MissingRecordError:
        return MissingRecordError(
            f"record {offset} of {self.partition.topic} is missing: the topic was trimmed or lost",
            "Ask again, or for a trimmed record, import the archive into a new log.",
        )


def type_header(headers: Iterable[tuple[str, bytes | None]]) -> str:
    return (dict(headers).get(TYPE_HEADER) or b"").decode(errors="replace")
