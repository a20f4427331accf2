"""Kafka's admin API: creating a log's topics, and asking about them and the brokers' disks."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    BrokerResponseError,
    CoordinatorNotAvailableError,
    GroupAuthorizationFailedError,
    InvalidConfigurationError,
    InvalidPartitionsError,
    InvalidReplicationFactorError,
    KafkaError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)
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
# For each pool, the labels and then the chunks: a search for a snapshot reads the first alone.
SNAPSHOT_PARTITIONS = 2

_NEVER_EXPIRES = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Compaction alone, and soon: Faust's recovery can hang on a changelog that was trimmed.
_COMPACTED = {"cleanup.policy": "compact", "segment.bytes": str(TABLE_SEGMENT_BYTES)}
SETTINGS: dict[str, dict[str, str]] = {"log": _NEVER_EXPIRES, "commands": {}}
SETTINGS.update(dict.fromkeys((*TABLES, POOLS), _COMPACTED))
SETTINGS[SNAPSHOTS] = _NEVER_EXPIRES
# Kafka's own default, for brokers that have a lower one.
_MESSAGE_LIMIT = {"max.message.bytes": "1048588"}
# Kafka 4 refuses a record that its writer's clock puts over an hour ahead.
_BROKER_TIME = {"message.timestamp.type": "LogAppendTime"}
# A managed Kafka may fix these itself. They are left to it one by one, the least missed first.
_DISPENSABLE = ("segment.bytes", "max.message.bytes", *_BROKER_TIME, "min.insync.replicas")
_REFUSED_SETTING = (InvalidConfigurationError, PolicyViolationError)
# What its administrator asks of other topics tells how many brokers a cluster is meant to have.
_USUAL_REPLICAS = ("offsets.topic.replication.factor", "default.replication.factor")

ANSWER_PATIENCE_S = 10

Answer = TypeVar("Answer")


class Admin(AIOKafkaAdminClient):  # type: ignore[misc]
    async def stop(self) -> None:
        """The name that the other clients have for it."""
        await self.close()


class Topics:
    """Its methods take a topic's name without the prefix."""

    def __init__(self, admin: AIOKafkaAdminClient, address: KafkaAddress) -> None:
        self._admin, self._address = admin, address
        self._replicas, self._settings_left_out = FULL_REPLICATION, 0

    @classmethod
    async def of(cls, clients: Clients) -> "Topics":
        return cls(await clients.start(Admin), clients.address)

    async def partitions(self, name: str) -> int:
        """Zero if there is no such topic."""
        # Listed first, since a broker may create a topic that it is asked about by name.
        if self._address.topic(name) not in await self._admin.list_topics():
            return 0
        (topic,) = await self._admin.describe_topics([self._address.topic(name)])
        return len(topic["partitions"])

    async def create_for(self, pools: int) -> None:
        await self.create(dict.fromkeys(("log", "commands", *TABLES), pools))
        # A client that may not create topics can still schedule, without snapshots.
        with suppress(HeadraceError):
            await self.create({SNAPSHOTS: pools * SNAPSHOT_PARTITIONS})
        await _check_retention(self._admin, self._address.topic("log"))

    async def create(self, partitions: Mapping[str, int]) -> None:
        """Create what is missing, and give each topic at least this many partitions."""
        existing = await self._admin.list_topics()
        for name, count in partitions.items():
            if self._address.topic(name) not in existing:
                await self._create(name, count)
        wanted = {self._address.topic(name): count for name, count in partitions.items()}
        while not all([await self._is_ready(*each) for each in wanted.items()]):  # noqa: ASYNC110
            await asyncio.sleep(LEADER_POLL_S)

    async def delete_records(self, name: str, partition: int, before: int) -> None:
        place = TopicPartition(self._address.topic(name), partition)
        await self._admin.delete_records({place: RecordsToDelete(before)})

    async def require_log(self) -> None:
        address, topics = self._address, await self._admin.list_topics()
        if address.topic("log") not in topics:
            others = sorted(each.removesuffix(".log") for each in topics if each.endswith(".log"))
            found = ", ".join(others[:5]) or "none"
            raise NoLogError(
                f"Kafka at {','.join(address.servers)} has no topic {address.topic('log')}",
                f"Check the prefix (found: {found}), or use `headrace run`.",
            )

    async def _create(self, name: str, partitions: int) -> None:
        topic = self._address.topic(name)
        while True:
            replicas, left_out = self._replicas, _DISPENSABLE[: self._settings_left_out]
            in_sync = {"min.insync.replicas": "2" if replicas == FULL_REPLICATION else "1"}
            wanted = (SETTINGS[name] | _MESSAGE_LIMIT | _BROKER_TIME | in_sync).items()
            settings = {key: value for key, value in wanted if key not in left_out}
            request = NewTopic(topic, partitions, replicas, topic_configs=settings)
            ((_, code, *detail),) = (await self._admin.create_topics([request])).topic_errors
            error = for_code(code)
            if error in (NoError, TopicAlreadyExistsError):
                return
            # Asking, and not counting, since only the controller knows of a broker that is down.
            if error is InvalidReplicationFactorError and replicas > 1:
                await self._refuse_if_brokers_are_missing(topic, replicas)
                self._replicas -= 1
            elif error in _REFUSED_SETTING and left_out != _DISPENSABLE:
                self._settings_left_out += 1
            elif error.retriable:
                raise error(topic)
            else:
                raise _refusal(f"create {topic}", next(filter(None, detail), error))

    async def _refuse_if_brokers_are_missing(self, topic: str, replicas: int) -> None:
        """A topic that is made while a cluster is starting would lack replicas for good."""
        broker = (await self._admin.describe_cluster())["brokers"][0]["node_id"]
        asked = dict.fromkeys(_USUAL_REPLICAS)
        (reply,) = await self._admin.describe_configs(
            [ConfigResource(ConfigResourceType.BROKER, str(broker), asked)]
        )
        if not (settings := reply.resources[0][-1]):
            await self._wait_for_groups()
        for key, value, *_ in settings:
            if int(value) >= replicas:
                raise UnreachableLogError(
                    f"Kafka has too few brokers for {replicas} replicas of {topic}, although it "
                    f"has {key}={value}",
                    "Start the other brokers. If there are none, lower that setting.",
                )

    async def _wait_for_groups(self) -> None:
        """For a client that may not see those settings: groups wait for the same brokers."""
        try:
            with suppress(GroupAuthorizationFailedError):
                await self._admin.find_coordinator(f"{self._address.prefix}-allocator")
        except CoordinatorNotAvailableError:
            # It is retried, since the first question is what makes the groups' topic.
            raise CoordinatorNotAvailableError(
                "it seems to have too few brokers for its offsets.topic.replication.factor"
            ) from None

    async def _is_ready(self, topic: str, count: int) -> bool:
        """Asks for the partitions that it lacks."""
        (described,) = await self._admin.describe_topics([topic])
        parts = described["partitions"]
        if 0 < len(parts) < count:
            try:
                # Another writer may have added them meanwhile.
                with suppress(InvalidPartitionsError):
                    await self._admin.create_partitions({topic: NewPartitions(count)})
            except BrokerResponseError as error:
                raise _refusal(f"give {topic} {count} partitions", error) from None
        return len(parts) >= count and any(part["leader"] >= 0 for part in parts)


def _refusal(deed: str, cause: object) -> HeadraceError:
    return HeadraceError(
        f"Kafka would not {deed}: {cause}",
        "Allow this client to create and alter topics, or create them as docs/topics.md says.",
    )


async def _check_retention(admin: AIOKafkaAdminClient, topic: str) -> None:
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, dict.fromkeys(_NEVER_EXPIRES))
    while True:
        (reply,) = await admin.describe_configs([resource])
        code, *_, settings = reply.resources[0]
        if for_code(code) is NoError:
            break
        # The broker that answers may not have heard of a new topic yet.
        if not for_code(code).retriable:
            raise for_code(code)(topic)
        await asyncio.sleep(LEADER_POLL_S)
    for name, value, *_ in settings:
        if value != _NEVER_EXPIRES[name]:
            raise HeadraceError(
                f"{topic} has {name}={value}, so Kafka would drop history",
                f"Set {name}={_NEVER_EXPIRES[name]} on the topic.",
            )


@dataclass(frozen=True, slots=True)
class Partition:
    has_leader: bool
    replicas: int
    in_sync: int


@dataclass(frozen=True, slots=True)
class Topic:
    partitions: list[Partition]
    settings: dict[str, str]


@dataclass(frozen=True, slots=True)
class TopicReport:
    brokers: int
    topics: dict[str, Topic]
    """Those that exist, by their names without the prefix."""


async def survey(address: KafkaAddress) -> TopicReport:
    clients = Clients(address, patient=False)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            admin = await clients.start(Admin)
            # Listed first, since a broker may create a topic that it is asked about by name.
            existing = await admin.list_topics()
            names = [name for name in SETTINGS if address.topic(name) in existing]
            return TopicReport(
                brokers=len((await admin.describe_cluster())["brokers"]),
                topics={name: await _topic(admin, address.topic(name)) for name in names},
            )
    except (KafkaError, OSError) as error:
        raise unusable(address, error) from None
    finally:
        await clients.close()


async def _topic(admin: AIOKafkaAdminClient, name: str) -> Topic:
    (described,) = await admin.describe_topics([name])
    (reply,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    code, *_, settings = reply.resources[0]
    if for_code(code) is not NoError:
        raise for_code(code)(name)
    return Topic(
        [
            Partition(each["leader"] >= 0, len(each["replicas"]), len(each["isr"]))
            for each in described["partitions"]
        ],
        {key: value for key, value, *_ in settings},
    )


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
