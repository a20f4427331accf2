"""Kafka's admin API: creating a log's topics, and asking about them and the brokers' disks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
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
from headrace.log.address import KafkaAddress
from headrace.log.interface import FULL_REPLICATION, TABLES, Disk, NoLogError, UnreachableLogError
from headrace.log.kafka_clients import CONNECT_TIMEOUT_S, Clients, unusable

# Confluent Cloud refuses less than 50 MiB.
TABLE_SEGMENT_BYTES = 64 * 2**20
LEADER_POLL_S = 0.05
POOLS = "pools"
SNAPSHOTS = "snapshots"
RUNS = "runs"
# For each pool, the labels and then the chunks: a search for a snapshot reads the first alone.
SNAPSHOT_PARTITIONS = 2

_NEVER_EXPIRES = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Compaction alone, and soon: Faust's recovery can hang on a changelog that was trimmed.
_COMPACTED = {"cleanup.policy": "compact", "segment.bytes": str(TABLE_SEGMENT_BYTES)}
SETTINGS: dict[str, dict[str, str]] = {"log": _NEVER_EXPIRES, "commands": {}}
SETTINGS.update(dict.fromkeys((*TABLES, POOLS), _COMPACTED))
SETTINGS[SNAPSHOTS] = SETTINGS[RUNS] = _NEVER_EXPIRES
# Kafka's own default, for brokers that have a lower one.
_MESSAGE_LIMIT = {"max.message.bytes": "1048588"}
# Kafka 4 refuses a record that its writer's clock puts over an hour ahead.
_BROKER_TIME = {"message.timestamp.type": "LogAppendTime"}
# A managed Kafka may fix these itself. They are left to it one by one, the least missed first.
_OPTIONAL = ("segment.bytes", "max.message.bytes", *_BROKER_TIME, "min.insync.replicas")
_REFUSED_SETTING = (errors.InvalidConfigurationError, errors.PolicyViolationError)
# What its administrator asks of other topics tells how many brokers a cluster is meant to have.
_USUAL_REPLICAS = ("offsets.topic.replication.factor", "default.replication.factor")

HEALTH_TIMEOUT_S = 10

Answer = TypeVar("Answer")


class Partition(NamedTuple):
    has_leader: bool
    replicas: int
    in_sync: int


class Topic(NamedTuple):
    partitions: list[Partition]
    settings: dict[str, str]


class TopicReport(NamedTuple):
    brokers: int
    topics: dict[str, Topic]
    """Those that exist, by their names without the prefix."""


class _Client(AIOKafkaAdminClient):  # type: ignore[misc]
    async def stop(self) -> None:
        """The name that the other clients have for it."""
        await self.close()


class Admin:
    """Its methods take a topic's name without the prefix."""

    def __init__(self, client: _Client, address: KafkaAddress) -> None:
        self._client, self._address = client, address
        self._replicas, self._settings_left_out = FULL_REPLICATION, 0

    @classmethod
    async def connect(cls, clients: Clients) -> "Admin":
        return cls(await clients.start(_Client), clients.address)

    async def partitions(self, name: str) -> list[Partition]:
        """Empty if there is no such topic."""
        return [
            Partition(each["leader"] >= 0, len(each["replicas"]), len(each["isr"]))
            for each in (await self._describe(name)).get(self._address.topic(name), ())
        ]

    async def require_log(self) -> None:
        address, topics = self._address, await self._client.list_topics()
        if address.topic("log") not in topics:
            others = sorted(each.removesuffix(".log") for each in topics if each.endswith(".log"))
            found = ", ".join(others[:5]) or "none"
            raise NoLogError(
                f"Kafka at {','.join(address.servers)} has no topic {address.topic('log')}",
                f"Check the prefix (found: {found}), or use `headrace run`.",
            )

    async def create_for(self, pools: int) -> None:
        await self.create(dict.fromkeys(("log", "commands", *TABLES), pools))
        # A client that may not create topics can still schedule, without these.
        with suppress(HeadraceError):
            await self.create({SNAPSHOTS: pools * SNAPSHOT_PARTITIONS, RUNS: pools})
        settings = await self._settings(ConfigResourceType.TOPIC, log := self._address.topic("log"))
        for key, wanted in _NEVER_EXPIRES.items():
            if settings.get(key, wanted) != wanted:
                raise HeadraceError(
                    f"{log} has {key}={settings[key]}, so Kafka would drop history",
                    f"Set {key}={wanted} on the topic.",
                )

    async def create(self, partitions: Mapping[str, int]) -> None:
        """Create what is missing, and give each topic at least this many partitions."""
        existing = await self._client.list_topics()
        for name, count in partitions.items():
            if self._address.topic(name) not in existing:
                await self._create(name, count)
        while not all([await self._is_ready(*each) for each in partitions.items()]):  # noqa: ASYNC110
            await asyncio.sleep(LEADER_POLL_S)

    async def delete_records(self, name: str, partition: int, before: int) -> None:
        place = TopicPartition(self._address.topic(name), partition)
        await self._client.delete_records({place: RecordsToDelete(before)})

    async def report(self) -> TopicReport:
        kind, address = ConfigResourceType.TOPIC, self._address
        topics = {
            name: Topic(partitions, await self._settings(kind, address.topic(name)))
            for name in SETTINGS
            if (partitions := await self.partitions(name))
        }
        return TopicReport(len((await self._client.describe_cluster())["brokers"]), topics)

    async def disk(self) -> Disk | None:
        topics = await self._describe(*SETTINGS)
        request = _DescribeLogDirs({name: len(parts) for name, parts in topics.items()})
        brokers = {broker for parts in topics.values() for part in parts for broker in part["isr"]}
        disks = []
        for broker in brokers:
            reply = await self._client._send_request(request, broker)
            # There are none for a client that may not describe the cluster.
            for code, _, stored, _, usable_bytes, _ in reply.results:
                sizes = [size for _, parts, _ in stored for _, size, *_ in parts]
                if not code and sizes and usable_bytes >= 0:
                    disks.append(Disk(sum(sizes), usable_bytes))
        return min(disks, key=lambda disk: disk.free_bytes, default=None)

    async def has_allocator(self) -> bool | None:
        (reply,) = await self._client.describe_consumer_groups([self._address.group("allocator")])
        (group,) = reply.to_object()["groups"]
        return None if group["error_code"] else bool(group["members"])

    async def _describe(self, *names: str) -> dict[str, list[dict[str, Any]]]:
        """The partitions of those that exist, by their full names."""
        # Listed first, since a broker may create a topic that it is asked about by name.
        there = set(map(self._address.topic, names)).intersection(await self._client.list_topics())
        topics = await self._client.describe_topics(sorted(there)) if there else ()
        return {topic["topic"]: topic["partitions"] for topic in topics}

    async def _settings(self, kind: ConfigResourceType, name: str) -> dict[str, str]:
        while True:
            (reply,) = await self._client.describe_configs([ConfigResource(kind, name)])
            code, *_, settings = reply.resources[0]
            if (error := errors.for_code(code)) is errors.NoError:
                return {key: value for key, value, *_ in settings}
            # The broker that answers may not have heard of a new topic yet.
            if not error.retriable:
                raise error(name)
            await asyncio.sleep(LEADER_POLL_S)

    async def _create(self, name: str, partitions: int) -> None:
        topic = self._address.topic(name)
        while True:
            replicas, left_out = self._replicas, _OPTIONAL[: self._settings_left_out]
            in_sync = {"min.insync.replicas": "2" if replicas == FULL_REPLICATION else "1"}
            wanted = (SETTINGS[name] | _MESSAGE_LIMIT | _BROKER_TIME | in_sync).items()
            settings = {key: value for key, value in wanted if key not in left_out}
            request = NewTopic(topic, partitions, replicas, topic_configs=settings)
            ((_, code, *detail),) = (await self._client.create_topics([request])).topic_errors
            error = errors.for_code(code)
            if error in (errors.NoError, errors.TopicAlreadyExistsError):
                return
            # Asking, and not counting, since only the controller knows of a broker that is down.
            if error is errors.InvalidReplicationFactorError and replicas > 1:
                await self._refuse_if_brokers_are_missing(topic, replicas)
                self._replicas -= 1
            elif error in _REFUSED_SETTING and left_out != _OPTIONAL:
                self._settings_left_out += 1
            elif error.retriable:
                raise error(topic)
            else:
                raise _refusal(f"create {topic}", next(filter(None, detail), error))

    async def _refuse_if_brokers_are_missing(self, topic: str, replicas: int) -> None:
        """A topic that is made while a cluster is starting would lack replicas for good."""
        broker, usual = (await self._client.describe_cluster())["brokers"][0]["node_id"], {}
        with suppress(errors.BrokerResponseError):
            settings = await self._settings(ConfigResourceType.BROKER, str(broker))
            usual = {key: settings[key] for key in _USUAL_REPLICAS if key in settings}
        if not usual:
            await self._wait_for_groups()
        for key, value in usual.items():
            if int(value) >= replicas:
                raise UnreachableLogError(
                    f"Kafka has too few brokers for {replicas} replicas of {topic}, although it "
                    f"has {key}={value}",
                    "Start the other brokers. If there are none, lower that setting.",
                )

    async def _wait_for_groups(self) -> None:
        """For a client that may not see those settings: groups wait for the same brokers."""
        try:
            with suppress(errors.GroupAuthorizationFailedError):
                await self._client.find_coordinator(self._address.group("allocator"))
        except errors.CoordinatorNotAvailableError:
            # It is retried, since the first question is what makes the groups' topic.
            raise errors.CoordinatorNotAvailableError(
                "it seems to have too few brokers for its offsets.topic.replication.factor"
            ) from None

    async def _is_ready(self, name: str, count: int) -> bool:
        """Asks for the partitions that it lacks."""
        topic, parts = self._address.topic(name), await self.partitions(name)
        if 0 < len(parts) < count:
            try:
                # Another writer may have added them meanwhile.
                with suppress(errors.InvalidPartitionsError):
                    await self._client.create_partitions({topic: NewPartitions(count)})
            except errors.BrokerResponseError as error:
                raise _refusal(f"give {topic} {count} partitions", error) from None
        return len(parts) >= count and any(part.has_leader for part in parts)


class KafkaHealth:
    def __init__(self, clients: Clients) -> None:
        self._address, self.appends = clients.address, clients.appends

    async def disk(self) -> Disk | None:
        return await self._ask(Admin.disk)

    async def replicas(self) -> int | None:
        partitions = await self._ask(lambda admin: admin.partitions("log"))
        return min((each.replicas for each in partitions or ()), default=None)

    async def has_allocator(self) -> bool | None:
        return await self._ask(Admin.has_allocator)

    async def _ask(self, question: Callable[[Admin], Awaitable[Answer]]) -> Answer | None:
        # The second is aiokafka's word for a request that the broker is too old for.
        with suppress(HeadraceError, NotImplementedError):
            async with new_admin(self._address, HEALTH_TIMEOUT_S) as admin:
                return await question(admin)
        return None


@asynccontextmanager
async def new_admin(
    address: KafkaAddress, timeout_s: float = CONNECT_TIMEOUT_S
) -> AsyncIterator[Admin]:
    """A client of its own, which knows the brokers as they are now."""
    try:
        async with aclosing(Clients(address, retries=False)) as clients, asyncio.timeout(timeout_s):
            yield await Admin.connect(clients)
    except (errors.KafkaError, OSError) as error:
        raise unusable(address, error) from None


def _refusal(action: str, cause: object) -> HeadraceError:
    return HeadraceError(
        f"Kafka would not {action}: {cause}",
        "Allow this client to create and alter topics, or create them as docs/topics.md says.",
    )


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


class _LogDirsRequest(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 35, 4, True, _LogDirsReply
    SCHEMA = Schema(
        ("topics", CompactArray(("name", _TEXT), ("partitions", CompactArray(Int32)), _TAGS)), _TAGS
    )


class _DescribeLogDirs(Request[_LogDirsRequest]):  # type: ignore[misc]
    API_KEY = 35

    def __init__(self, partitions: dict[str, int]) -> None:
        self._partitions = partitions

    def build(self, request: type[_LogDirsRequest]) -> _LogDirsRequest:
        return request([(name, range(count), {}) for name, count in self._partitions.items()], {})
