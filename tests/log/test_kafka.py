import asyncio
import itertools
import os
import sys
from asyncio.subprocess import PIPE
from contextlib import aclosing
from functools import partialmethod
from shutil import disk_usage
from tempfile import gettempdir
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.cluster import ClusterMetadata

from headrace.clock import now_ms
from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress, parse_address
from headrace.log.interface import TABLES, Message, MissingRecordError
from headrace.log.kafka_admin import SETTINGS, new_admin
from headrace.log.opening import open_log
from testbed.broker import kafka_broker
from testbed.headrace_run import BYTECODE
from testbed.waiting import soon

NOTE = Message("Note", b"note")
RACER = """
import asyncio, sys
import headrace.log.kafka
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.interface import Message

async def main():
    async with open_log(parse_address(sys.argv[1]), write=True) as log:
        print(await log.history.append([Message("Note", b"note")]))

input("ready\\n")
asyncio.run(main())
"""


@pytest.fixture
def address(kafka_url):
    return parse_address(kafka_url)


@pytest.fixture
async def admin(broker):
    client = AIOKafkaAdminClient(bootstrap_servers=broker.address)
    await client.start()
    yield client
    await client.close()


async def settings(admin, topic):
    (reply,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    return {name: value for name, value, *_ in reply.resources[0][-1]}


async def test_history_never_expires_and_tables_are_only_compacted(address, admin):
    async with open_log(address, write=True):
        history = await settings(admin, address.topic("log"))

    assert history["cleanup.policy"] == "delete"
    assert history["retention.ms"] == history["retention.bytes"] == "-1"
    for table in TABLES:
        assert (await settings(admin, address.topic(table)))["cleanup.policy"] == "compact"
    topics = await admin.describe_topics([*map(address.topic, ("log", "commands", *TABLES))])
    assert [len(topic["partitions"]) for topic in topics] == [1] * 5


async def test_a_clock_a_day_ahead_can_write_and_an_older_topic_names_it(
    address, admin, monkeypatch
):
    tomorrow = partialmethod(AIOKafkaProducer.send, timestamp_ms=now_ms() + 86_400_000)
    monkeypatch.setattr(AIOKafkaProducer, "send", tomorrow)
    await admin.create_topics([NewTopic(address.topic("commands"), 1, 1)])

    async with open_log(address, write=True) as log:
        assert await log.history.append([NOTE]) == 0
        with pytest.raises(HeadraceError, match="this host's clock"):
            await log.commands.append([NOTE])


async def test_segments_are_as_large_as_managed_brokers_demand(address, admin):
    async with open_log(address, write=True):
        assert int((await settings(admin, address.topic("jobs")))["segment.bytes"]) >= 50 * 2**20


async def test_a_tuning_that_the_broker_refuses_is_left_to_it(address, admin, monkeypatch):
    monkeypatch.setitem(SETTINGS["jobs"], "segment.bytes", "1")

    async with open_log(address, write=True):
        jobs = await settings(admin, address.topic("jobs"))

    assert (jobs["segment.bytes"], jobs["cleanup.policy"]) == (str(2**30), "compact")


async def test_a_cluster_that_lacks_brokers_gets_no_topic_with_one_replica(monkeypatch):
    # As the first broker of three is while the others are starting.
    with kafka_broker(settings={"offsets.topic.replication.factor": 3}) as broker:
        address = parse_address(f"kafka://{broker.address}")

        with pytest.raises(HeadraceError, match="too few brokers for 3 replicas"):
            async with open_log(address, write=True):
                pass

        # As for a client that may not see the brokers' settings.
        monkeypatch.setattr("headrace.log.kafka_admin._USUAL_REPLICAS", ["no.such.setting"])
        monkeypatch.setattr("headrace.log.kafka_clients.DEAD_BROKER_TIMEOUT_S", 1)
        with pytest.raises(HeadraceError, match="too few brokers for its offsets"):
            async with open_log(address, write=True):
                pass

        async with new_admin(address) as admin:
            assert (await admin.report()).topics == {}


async def test_the_brokers_tell_of_their_disk(address):
    async with open_log(address, write=True) as log:
        await log.history.append([Message("Note", b"x" * 500_000)])

        disk = await log.health.disk()

        assert 500_000 < disk.used_bytes < 510_000
        assert disk.free_bytes == pytest.approx(disk_usage(gettempdir()).free, abs=2**30)
        assert await log.health.replicas() == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("retention.ms", "60000"), ("retention.bytes", "1000000"), ("cleanup.policy", "compact")],
)
async def test_a_topic_that_would_drop_history_is_refused(address, admin, name, value):
    configs = {"retention.ms": "-1", name: value}
    await admin.create_topics([NewTopic(address.topic("log"), 1, 1, topic_configs=configs)])

    with pytest.raises(HeadraceError, match=f"has {name}={value}, so Kafka would drop history"):
        async with open_log(address, write=True):
            pass


async def test_trimmed_records_are_never_skipped(address, admin):
    async with open_log(address, write=True) as log:
        await log.history.append([NOTE] * 5)
        await admin.delete_records({TopicPartition(address.topic("log"), 0): RecordsToDelete(3)})

        with pytest.raises(MissingRecordError, match=r"record 0 of .* is missing"):
            await anext(log.history.read(0, 5))

        assert await log.history.start() == 3
        assert [entry.offset async for entry in log.history.read(3, 5)] == [3, 4]


async def test_a_log_without_a_usable_snapshot_topic_still_opens(address, admin):
    forever = {"retention.ms": "-1"}
    await admin.create_topics([NewTopic(address.topic("log"), 1, 1, topic_configs=forever)])
    async with open_log(address) as reader:
        assert (await reader.snapshots.labels(), await reader.snapshots.chunk(0)) == ([], b"")
    assert address.topic("snapshots") not in await admin.list_topics()

    await admin.create_topics([NewTopic(address.topic("snapshots"), 1, 1)])
    async with open_log(address) as log:
        with pytest.raises(HeadraceError, match="snapshots with 2 partitions"):
            await log.snapshots.add_chunk(b"x")


async def test_snapshots_may_be_trimmed(address, admin):
    async with open_log(address, write=True) as log:
        for value in (b"old", b"new"):
            await log.snapshots.add_chunk(value)
            await log.snapshots.add_label(value)
        partitions = (TopicPartition(address.topic("snapshots"), number) for number in (0, 1))
        await admin.delete_records(dict.fromkeys(partitions, RecordsToDelete(1)))

        assert await log.snapshots.labels() == [b"new"]
        assert [await log.snapshots.chunk(position) for position in (0, 1)] == [b"", b"new"]


async def test_a_wrong_prefix_is_told_of_the_logs_that_exist(address):
    async with open_log(address, write=True):
        with pytest.raises(HeadraceError, match=r"has no topic typo\.log.*found: (?!none)"):
            async with open_log(KafkaAddress(address.servers, "typo")):
                pass


async def test_four_processes_may_create_the_topics_at_once(kafka_url):
    options = {"stdin": PIPE, "stdout": PIPE, "env": os.environ | BYTECODE}
    racers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", RACER, kafka_url, **options)
        for _ in range(4)
    ]
    for racer in racers:
        await racer.stdout.readline()

    outputs = await asyncio.gather(*(racer.communicate(b"\n") for racer in racers))

    assert sorted(output for output, _ in outputs) == [b"0\n", b"1\n", b"2\n", b"3\n"]


async def test_an_append_outlasts_a_long_time_without_a_leader(address, monkeypatch):
    asked = []
    async with open_log(address, write=True) as log:
        await log.history.append([NOTE])
        with monkeypatch.context() as outage:
            hours = SimpleNamespace(monotonic=itertools.count(step=3600).__next__)
            outage.setattr("aiokafka.producer.message_accumulator.time", hours)
            outage.setattr(ClusterMetadata, "leader_for_partition", lambda *_: asked.append(1))
            appending = asyncio.create_task(log.history.append([NOTE]))
            await soon(lambda: len(asked) > 2)

        assert await appending == 1


async def test_pools_that_cannot_be_file_names_are_passed_over(address, broker):
    async with (
        open_log(address, write=True, pools=("default", "a")),
        AIOKafkaProducer(bootstrap_servers=broker.address) as stranger,
    ):
        await stranger.send_and_wait(address.topic("pools"), b'["default","a","../b"]', b"key")

    async with open_log(address) as log:
        assert log.pools == ("default", "a")


async def test_a_writer_waits_out_a_broker_restart_and_a_reader_gives_up(monkeypatch):
    with kafka_broker() as broker:
        address = parse_address(f"kafka://{broker.address}")
        async with open_log(address, write=True) as log, aclosing(log.history.read(0)) as entries:
            await log.history.append([NOTE])
            await log.commit_binder_position(0)
            await anext(entries)

            broker.kill()
            waiting = asyncio.gather(
                log.history.append([Message("Note", b"meanwhile")]),
                anext(entries),
                # The first reader is busy, so this one has to connect while the broker is down.
                anext(log.history.read(0, 1)),
                log.commands.end(),
                log.commit_binder_position(7),
            )
            await asyncio.to_thread(broker.start)
            offset, followed, first, end, _ = await waiting

            assert (offset, followed.value, first.value, end) == (1, b"meanwhile", b"note", 0)
            assert await log.binder_position() == 7

        async def follow_until_the_broker_dies():
            async with open_log(address) as reader:
                async for _ in reader.history.read(1):
                    monkeypatch.setattr("headrace.log.kafka_clients.READER_TIMEOUT_S", 1)
                    broker.kill()

        with pytest.raises(HeadraceError, match="cannot use the Kafka broker"):
            await follow_until_the_broker_dies()
