"""What the brokers say of a log's topics and groups."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from headrace.log.address import KafkaAddress
from testbed.manifests import Json
from testbed.waiting import soon

# The testbed gives it one partition, whose leader coordinates every group.
GROUPS_TOPIC = "__consumer_offsets"


class Kafka:
    def __init__(self, address: KafkaAddress) -> None:
        self._address = address

    def log_leader(self) -> int:
        return self._partitions()[self._address.topic("log")][0]["leader"]

    def coordinator(self) -> int:
        return self._partitions()[GROUPS_TOPIC][0]["leader"]

    def is_in_sync(self) -> bool:
        parts = (part for parts in self._partitions().values() for part in parts)
        return all(len(part["isr"]) == len(part["replicas"]) for part in parts)

    def copies(self) -> set[tuple[int, int]]:
        """How many replicas the log's partitions have, and how many must be in sync."""
        return {
            (len(part["replicas"]), self._min_in_sync(topic))
            for topic, parts in self._partitions().items()
            if topic.startswith(self._address.topic(""))
            for part in parts
        }

    def members(self, role: str) -> int:
        """Zero while the role's group is rebalancing."""
        name = f"{self._address.prefix}-{role}"
        (reply,) = self._ask(lambda admin: admin.describe_consumer_groups([name]))
        (group,) = reply.to_object()["groups"]
        return len(group["members"]) if group["state"] == "Stable" else 0

    def _min_in_sync(self, topic: str) -> int:
        asked = ConfigResource(ConfigResourceType.TOPIC, topic, {"min.insync.replicas": None})
        (reply,) = self._ask(lambda admin: admin.describe_configs([asked]))
        *_, ((_, value, *_),) = reply.resources[0]
        return int(value)

    def _partitions(self) -> dict[str, list[Json]]:
        topics = self._ask(AIOKafkaAdminClient.describe_topics)
        return {topic["topic"]: topic["partitions"] for topic in topics}

    def _ask(self, question: Callable[[AIOKafkaAdminClient], Awaitable[Any]]) -> Any:
        async def attempt() -> Any:
            admin = AIOKafkaAdminClient(bootstrap_servers=list(self._address.servers))
            try:
                # The client picks a broker at random, and may pick a dead one.
                with suppress(KafkaError):
                    await admin.start()
                    return await question(admin)
            finally:
                await admin.close()

        return asyncio.run(soon(attempt))
