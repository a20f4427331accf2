"""What another producer writes to the log is passed over by every reader alike."""

import asyncio
from pathlib import Path

import pytest
from aiokafka import AIOKafkaProducer
from structlog.testing import capture_logs

from headrace.log.address import parse_address
from headrace.log.interface import MAX_MESSAGE_BYTES, Entry, Message
from headrace.log.opening import open_log
from headrace.log.records import command_in
from headrace.pipeline.follower import Follower
from headrace_schemas.records import NewerFormatError
from tests.core.fold.stories import cluster, node, pod

CLAIM = b'{"type":"Claimed","version":1,"role":"informer","owner":"x","more":%b}'
OVERSIZED = CLAIM % (b'"%b"' % (b"x" * MAX_MESSAGE_BYTES))
JUNK = [
    None,
    b"\xff{",
    b'{"role":"informer","afresh":true}',
    b'{"type":"EventBatch","version":1,"time_ms":1,"events":[7]}',
    CLAIM % (b"[" * 5_000 + b"]" * 5_000),
    CLAIM % (b"9" * 5_000),
    OVERSIZED,
]
CODECS = ("gzip", "snappy", "lz4", "zstd")
# Two transactions of one record, and the mark that ends each.
FOREIGN = len(JUNK) + len(CODECS) + 4
NEWER = b'{"type":"Claimed","version":3}'


async def write_foreign_records(address):
    servers, topic = list(address.servers), address.topic("log")
    async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
        for value in JUNK:
            await producer.send_and_wait(topic, value, b"key", headers=[("type", b"\xff" * 300)])
    for codec in CODECS:
        async with AIOKafkaProducer(bootstrap_servers=servers, compression_type=codec) as producer:
            await producer.send_and_wait(topic, b"junk" * 100)
    async with AIOKafkaProducer(bootstrap_servers=servers, transactional_id=topic) as producer:
        for finish in (producer.abort_transaction, producer.commit_transaction):
            await producer.begin_transaction()
            await producer.send_and_wait(topic, b"junk")
            await finish()


def test_all_readers_agree_on_what_is_unreadable(headrace, kafka_url):
    sim = cluster(node("n1"), pod("a"))
    sim.schedule()
    address, end = parse_address(kafka_url), len(sim.log) + FOREIGN

    async def follow():
        async with open_log(address, write=True) as log:
            await log.history.append(sim.log)
            await write_foreign_records(address)
            follower = Follower(log)
            # As Faust would deliver it.
            await follower.advance(Entry(len(sim.log) + JUNK.index(OVERSIZED), "", OVERSIZED))
            await follower.reach(end - 1)
            return follower

    with capture_logs() as warnings:
        follower = asyncio.run(follow())
    Path("all.jsonl").write_text(headrace("export", "--log", kafka_url).out)
    assert headrace("import", "all.jsonl", "--log", "copy.db", "--json").json["records"] == end

    assert follower.cursor.unreadable == len(warnings) == FOREIGN
    audit = headrace("audit", "--log", kafka_url, "--json").json
    assert audit["violation_counts"] == {"UnreadableRecord": FOREIGN}
    assert audit["head"] == f"{end - 1}:{follower.state.chain.log_hash.hex()}"
    copy = ("--log", "copy.db")
    assert headrace("audit", *copy, "--json").json == audit
    lines = headrace("events", *copy).json_lines
    unreadable = [line["offset"] for line in lines if line["type"] == "Unreadable"]
    assert unreadable == list(range(len(sim.log), end))
    replay = headrace("replay", *copy, "--json").json
    assert (replay["unreadable"], replay["diverged"]) == (FOREIGN, 0)
    state = headrace("state", *copy, "--json")
    assert (state.json["offset"], state.json["current"]) == (end - 1, True)
    assert f"{FOREIGN} unreadable records" in state.err
    assert "n1" in headrace("explain", "ns/a", *copy).out
    assert headrace("what-if", *copy, "--json").json["reproduced"]


@pytest.mark.parametrize(
    "command", ["audit", "audit --list gpu-hours", "explain ns/a", "what-if", "shadow"]
)
def test_a_newer_format_stops_the_reader(headrace, command):
    async def write():
        async with open_log(Path("log.db"), write=True) as log:
            await log.history.append([*cluster(pod("a")).log, Message("Prophecy", NEWER)])
            with pytest.raises(NewerFormatError):
                await Follower(log).catch_up()

    asyncio.run(write())

    assert "Upgrade Headrace" in headrace(*command.split(), "--log", "log.db").refusal


def test_junk_is_no_command_and_a_newer_one_stops_the_binder():
    assert [command_in(Entry(0, "BindPod", value or b"")) for value in JUNK] == [None] * len(JUNK)
    with pytest.raises(NewerFormatError):
        command_in(Entry(0, "BindPod", b'{"type":"BindPod","version":3}'))
