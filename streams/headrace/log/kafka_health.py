"""Asking the brokers about their disks, the log's replicas and the allocators' group."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokafka.errors import KafkaError
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    TaggedFields,
)

from headrace.errors import HeadraceError
from headrace.log.health import Disk
from headrace.log.kafka_clients import Clients
from headrace.log.kafka_topics import SETTINGS, Admin

ANSWER_PATIENCE_S = 10

Answer = TypeVar("Answer")


class KafkaHealth:
    def __init__(self, clients: Clients) -> None:
        self._address, self.appends = clients.address, clients.appends

    async def disk(self) -> Disk | None:
        return await self._ask(self._disk)

    async def replicas(self) -> int | None:
        return await self._ask(self._replicas)

    async def has_allocator(self) -> bool | None:
        return await self._ask(self._has_allocator)

    async def _ask(self, question: Callable[[Admin], Awaitable[Answer]]) -> Answer | None:
        # A client of its own, which knows the brokers as they are now.
        clients = Clients(self._address, patient=False)
        try:
            async with asyncio.timeout(ANSWER_PATIENCE_S):
                return await question(await clients.start(Admin))
        # The last is aiokafka's word for a request that the broker is too old for.
        except (KafkaError, OSError, HeadraceError, NotImplementedError):
            return None
        finally:
            await clients.close()

    async def _disk(self, admin: Admin) -> Disk | None:
        # Listed first, since a broker may create a topic that it is asked about by name.
        names = set(map(self._address.topic, SETTINGS)).intersection(await admin.list_topics())
        topics = {t["topic"]: t["partitions"] for t in await admin.describe_topics(sorted(names))}
        request = _DescribeLogDirs({name: len(parts) for name, parts in topics.items()})
        brokers = {broker for parts in topics.values() for part in parts for broker in part["isr"]}
        disks = []
        for broker in brokers:
            reply = await admin._send_request(request, broker)
            # There are none for a client that may not describe the cluster.
            for code, _, stored, _, usable_bytes, _ in reply.results:
                sizes = [size for _, parts, _ in stored for _, size, *_ in parts]
                if not code and sizes and usable_bytes >= 0:
                    disks.append(Disk(sum(sizes), usable_bytes))
        return min(disks, key=lambda disk: disk.free_bytes, default=None)

    async def _replicas(self, admin: Admin) -> int | None:
        if (name := self._address.topic("log")) not in await admin.list_topics():
            return None
        (topic,) = await admin.describe_topics([name])
        return min((len(part["replicas"]) for part in topic["partitions"]), default=None)

    async def _has_allocator(self, admin: Admin) -> bool | None:
        (reply,) = await admin.describe_consumer_groups([f"{self._address.prefix}-allocator"])
        (group,) = reply.to_object()["groups"]
        return None if group["error_code"] else bool(group["members"])


# aiokafka lacks DescribeLogDirs. Version 4, of Kafka 3.3, is the first that tells of free space.
_TAGS = ("tags", TaggedFields)
_TEXT = CompactString("utf-8")
_PARTITIONS = CompactArray(
    ("index", Int32), ("size", Int64), ("offset_lag", Int64), ("is_future", Boolean), _TAGS
)
_FOLDERS = CompactArray(
    ("error_code", Int16),
    ("path", _TEXT),
    ("topics", CompactArray(("name", _TEXT), ("partitions", _PARTITIONS), _TAGS)),
    ("total_bytes", Int64),
    ("usable_bytes", Int64),
    _TAGS,
)


class _LogDirsReply(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 35, 4
    SCHEMA = Schema(("throttle_ms", Int32), ("error_code", Int16), ("results", _FOLDERS), _TAGS)


class _LogDirsQuestion(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 35, 4, True, _LogDirsReply
    SCHEMA = Schema(
        ("topics", CompactArray(("name", _TEXT), ("partitions", CompactArray(Int32)), _TAGS)), _TAGS
    )


class _DescribeLogDirs(Request[_LogDirsQuestion]):  # type: ignore[misc]
    API_KEY = 35

    def __init__(self, partitions: dict[str, int]) -> None:
        self._partitions = partitions

    def build(self, question: type[_LogDirsQuestion]) -> _LogDirsQuestion:
        return question([(name, range(count), {}) for name, count in self._partitions.items()], {})
