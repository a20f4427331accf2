"""Another program writes to our topics: before the first start, meanwhile, and between starts."""

import asyncio

import pytest
from aiokafka import AIOKafkaProducer

from headrace.history.trimming import trim
from headrace.log.address import parse_address
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from headrace.log.snapshots import earliest, last_command
from headrace.pipeline.recovery import LogChecker
from testbed.headrace_run import headrace_run, report, stop_cleanly, table
from testbed.manifests import node, pod
from testbed.notices import node_of
from tests.core.fold import stories
from tests.history.stored import no_progress, space_snapshots

STRAYS = [
    b'{"type":"order.created","version":2}',
    b'{"type":"Paid","version":9}',
    b"\x00\xff",
    None,
]
AS_MESSAGES = [Message("", value or b"") for value in STRAYS]


def write_strays(url):
    async def write():
        address = parse_address(url)
        async with (
            open_log(address, write=True),
            AIOKafkaProducer(bootstrap_servers=list(address.servers)) as producer,
        ):
            for topic in ("log", "commands"):
                for value in STRAYS:
                    await producer.send_and_wait(address.topic(topic), value, b"key")

    asyncio.run(write())


def test_run_starts_and_starts_again_among_strays(api, kubeconfig, kafka_url, tmp_path):
    api.create(node("n1"))
    for name in ("first", "second"):
        write_strays(kafka_url)
        with headrace_run(kafka_url, kubeconfig, tmp_path) as (process,):
            for key in (name, f"{name}-again"):
                api.create(pod(key))
                process.wait_until(lambda key=key: node_of(api, key))
                write_strays(kafka_url)
            process.wait_until(lambda key=key: f"default/{key}" in table(kafka_url, "jobs"))
            stop_cleanly(process)
        assert "listing the cluster again" not in process.output()

    audit = report("audit", kafka_url)
    assert audit["violation_counts"] == {"UnreadableRecord": 6 * len(STRAYS)}
    assert audit["notices"] == []
    assert report("replay", kafka_url)["diverged"] == 0


async def test_strays_are_no_history_of_the_default_pool(kafka_url):
    await asyncio.to_thread(write_strays, kafka_url)

    async with open_log(parse_address(kafka_url), write=True, pools=["a100", "t4"]) as log:
        assert log.pools == ("a100", "t4")


@pytest.fixture
async def commanded(log):
    """A command is followed by many strays."""
    sim = stories.cluster(stories.node("n1"), stories.pod("a"))
    (bind,) = sim.reserve()
    await log.commands.append([Message.of(bind), *AS_MESSAGES * 20])
    return sim, (bind.id.log, bind.id.seq)


async def test_a_lost_log_is_noticed_behind_strays_on_both_topics(log, commanded):
    await log.history.append(AS_MESSAGES)

    await LogChecker().repair(log)

    entries = [each async for each in log.history.read(0, await log.history.end())]
    assert is_fresh_start(entries[-1])


async def test_a_trim_keeps_the_last_command(log, commanded, monkeypatch, tmp_path):
    sim, last = commanded
    space_snapshots(monkeypatch, 500)
    await log.history.append(sim.log)
    await write_snapshots(log, no_progress)
    await log.commit_binder_position(await log.commands.end())

    assert (await trim(log, tmp_path, 0, no_progress)).start

    found = await last_command(log.commands)
    assert (found and (found[1].id.log, found[1].id.seq)) == last


async def test_a_history_that_follows_strays_is_not_hidden_by_a_later_fresh_start(log, commanded):
    await log.history.append([*AS_MESSAGES, *commanded[0].log])
    watch = LogChecker()
    watch.loss = "for the test"
    await watch.repair(log)

    assert (await earliest(log)).first_offset == 0
