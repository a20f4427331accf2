"""Snapshots on Kafka."""

from contextlib import suppress

from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import Entry, Message, MissingRecordError, Stream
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
