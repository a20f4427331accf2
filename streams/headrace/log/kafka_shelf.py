"""Snapshots on Kafka."""

from contextlib import suppress

from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import Message, MissingRecordError, Stream
from headrace.log.kafka_topics import SNAPSHOTS


class KafkaShelf:
    def __init__(self, labels: Stream, chunks: Stream) -> None:
        self._labels, self._chunks = labels, chunks

    async def add_chunk(self, chunk: bytes) -> int:
        return await self._chunks.append([Message("SnapshotChunk", chunk)])

    async def add_label(self, label: bytes) -> None:
        await self._labels.append([Message("SnapshotLabel", label)])

    async def chunk(self, position: int) -> bytes:
        # A read past the end would wait.
        stop = min(position + 1, await self._chunks.end())
        return b"".join(await _values(self._chunks, position, stop))

    async def labels(self) -> list[bytes]:
        return await _values(self._labels, await self._labels.start(), await self._labels.end())


class NoShelf:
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


async def _values(stream: Stream, start: int, stop: int) -> list[bytes]:
    # The operator may trim this topic at any time.
    with suppress(MissingRecordError):
        return [entry.value async for entry in stream.read(start, stop)]
    return []
