"""Creating a log's topics, and checking those that are there."""

import asyncio

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import NoError, TopicAlreadyExistsError, for_code

from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress
from headrace.log.interface import TABLES, NoLogError

FULL_REPLICATION = 3
TABLE_SEGMENT_BYTES = 16 * 2**20
LEADER_POLL_S = 0.05
SNAPSHOTS = "snapshots"
# The labels, and then the chunks: a search for the nearest snapshot reads the first alone.
SNAPSHOT_PARTITIONS = 2

_NEVER_EXPIRES = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Compaction alone, and soon: Faust's recovery can hang on a changelog that was trimmed.
_COMPACTED = {"cleanup.policy": "compact", "segment.bytes": str(TABLE_SEGMENT_BYTES)}
_SETTINGS: dict[str, dict[str, str]] = {"log": _NEVER_EXPIRES, "commands": {}}
_SETTINGS.update(dict.fromkeys(TABLES, _COMPACTED))
_SETTINGS[SNAPSHOTS] = _NEVER_EXPIRES
_PARTITIONS = {SNAPSHOTS: SNAPSHOT_PARTITIONS}


async def create_topics(admin: AIOKafkaAdminClient, address: KafkaAddress) -> None:
    existing = set(await admin.list_topics())
    # The client refuses to leave the replication factor to the broker.
    replicas = min(FULL_REPLICATION, len((await admin.describe_cluster())["brokers"]))
    in_sync = {"min.insync.replicas": "2" if replicas == FULL_REPLICATION else "1"}
    missing = [
        NewTopic(
            address.topic(name),
            _PARTITIONS.get(name, 1),
            replicas,
            topic_configs=settings | in_sync,
        )
        for name, settings in _SETTINGS.items()
        if address.topic(name) not in existing
    ]
    if missing:
        for topic, code, *detail in (await admin.create_topics(missing)).topic_errors:
            if for_code(code) in (NoError, TopicAlreadyExistsError):
                existing.add(topic)
            # A client that may not create topics can still schedule, without snapshots.
            elif topic != address.topic(SNAPSHOTS):
                raise HeadraceError(
                    f"Kafka would not create {topic}: {next(filter(None, detail), for_code(code))}",
                    "Allow this client to create topics, or create them as docs/topics.md says.",
                )
    await _until_led(admin, [*existing.intersection(map(address.topic, _SETTINGS))])
    await _check_retention(admin, address.topic("log"))


async def require_log_topic(admin: AIOKafkaAdminClient, address: KafkaAddress) -> None:
    topics = await admin.list_topics()
    if address.topic("log") not in topics:
        others = sorted(topic.removesuffix(".log") for topic in topics if topic.endswith(".log"))
        raise NoLogError(
            f"Kafka at {','.join(address.servers)} has no topic {address.topic('log')}",
            f"Check the prefix (found: {', '.join(others[:5]) or 'none'}), or use `headrace run`.",
        )


async def has_snapshot_topic(admin: AIOKafkaAdminClient, address: KafkaAddress) -> bool:
    # Listed first, since a broker may create a topic that it is asked about by name.
    if address.topic(SNAPSHOTS) not in await admin.list_topics():
        return False
    (topic,) = await admin.describe_topics([address.topic(SNAPSHOTS)])
    return len(topic["partitions"]) >= SNAPSHOT_PARTITIONS


async def _until_led(admin: AIOKafkaAdminClient, topics: list[str]) -> None:
    while True:
        described = await admin.describe_topics(topics)
        if all(any(part["leader"] >= 0 for part in topic["partitions"]) for topic in described):
            return
        await asyncio.sleep(LEADER_POLL_S)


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
