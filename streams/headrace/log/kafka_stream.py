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
SILENCE_MS = 5_000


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


def type_header(headers: Iterable[tuple[str, bytes | None]]) -> str:
    return (dict(headers).get(TYPE_HEADER) or b"").decode(errors="replace")
