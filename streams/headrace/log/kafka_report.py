"""How a log's topics are set up. It only asks, and so creates nothing."""

import asyncio
from dataclasses import dataclass

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, NoError, for_code

from headrace.log.address import KafkaAddress
from headrace.log.kafka import CONNECT_TIMEOUT_S
from headrace.log.kafka_clients import Clients, unusable
from headrace.log.kafka_topics import SETTINGS, Admin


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
