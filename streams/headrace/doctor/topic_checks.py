"""A log's topics, against how `headrace run` would have created them."""

from collections.abc import Iterator
from functools import partial

from headrace.doctor.findings import Finding
from headrace.log.address import KafkaAddress
from headrace.log.health import FULL_REPLICATION
from headrace.log.interface import MAX_MESSAGE_BYTES
from headrace.log.kafka_survey import Survey, Topic
from headrace.log.kafka_topics import POOLS, SETTINGS, SNAPSHOT_PARTITIONS, SNAPSHOTS

# The others only tune it.
_VITAL = ("cleanup.policy", "retention.ms", "retention.bytes")
_RUN_MENDS = "`headrace run` mends that if it may create and alter topics. See docs/topics.md."


def check_topics(address: KafkaAddress, found: Survey, pools: int) -> Iterator[Finding]:
    if not found.topics:
        return
    for name in SETTINGS:
        check, topic = f"topic {address.topic(name)}", found.topics.get(name)
        if topic is None:
            # That one appears only once pools are named.
            if name != POOLS:
                yield Finding(check, "warning", "it is missing", _RUN_MENDS)
            continue
        needed = {POOLS: 1, SNAPSHOTS: pools * SNAPSHOT_PARTITIONS}.get(name, pools)
        yield from [
            *_settings(check, address, name, topic),
            *_partitions(check, topic, needed, found.brokers),
        ] or [Finding(check, "ok", "its settings and partitions are in order")]


def _settings(check: str, address: KafkaAddress, name: str, topic: Topic) -> Iterator[Finding]:
    def mend(key: str, value: object) -> str:
        return (
            f"kafka-configs.sh --bootstrap-server {address.servers[0]} --alter "
            f"--topic {address.topic(name)} --add-config {key}={value}"
        )

    for key, wanted in SETTINGS[name].items():
        if key in _VITAL and (value := topic.settings.get(key, wanted)) != wanted:
            message = f"it has {key}={value}, so Kafka would drop records that are needed"
            yield Finding(check, "fault", message, mend(key, wanted))
    if int(most := topic.settings.get("max.message.bytes", MAX_MESSAGE_BYTES)) < MAX_MESSAGE_BYTES:
        message = f"it has max.message.bytes={most}, and a record may have {MAX_MESSAGE_BYTES:,}"
        yield Finding(check, "fault", message, mend("max.message.bytes", 2**20))
    if topic.settings.get(key := "unclean.leader.election.enable") == "true":
        message = f"it has {key}=true, so a broker's loss could take accepted records with it"
        yield Finding(check, "warning", message, mend(key, "false"))


def _partitions(check: str, topic: Topic, needed: int, brokers: int) -> Iterator[Finding]:
    fault, warning = partial(Finding, check, "fault"), partial(Finding, check, "warning")
    parts, least = topic.partitions, int(topic.settings.get("min.insync.replicas", 1))
    if len(parts) < needed:
        yield warning(f"it has {len(parts)} of the {needed} partitions that it needs", _RUN_MENDS)
    restart = "Bring back the brokers that are down."
    if not all(each.has_leader for each in parts):
        yield fault("a partition has no leader", restart)
    elif any(each.in_sync < min(least, each.replicas) for each in parts):
        yield fault(f"fewer than {least} replicas are in sync, so it takes no records", restart)
    elif any(each.in_sync < each.replicas for each in parts):
        yield warning("some of its replicas are out of sync", restart)
    replicas = min((each.replicas for each in parts), default=FULL_REPLICATION)
    add = "Add some with kafka-reassign-partitions.sh."
    if replicas == 1 < brokers:
        yield fault(f"it has one replica on {brokers} brokers, and is lost with that one", add)
    elif replicas < min(brokers, FULL_REPLICATION):
        yield warning(f"it has fewer replicas than the {brokers} brokers allow", add)
    elif replicas >= FULL_REPLICATION and least == 1:
        yield warning(
            "it has min.insync.replicas=1, so a record may be accepted with no second copy",
            "Set min.insync.replicas=2 on the topic.",
        )
