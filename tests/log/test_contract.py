"""What every log does alike."""

import asyncio
from contextlib import aclosing

import pytest
from aiokafka import AIOKafkaProducer

from headrace.errors import HeadraceError
from headrace.log.address import KafkaAddress, parse_address
from headrace.log.interface import MAX_MESSAGE_BYTES, Entry, Message
from headrace.log.opening import open_log


@pytest.fixture(params=["sqlite", "kafka"])
def address(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "log.db"
    return parse_address(request.getfixturevalue("kafka_url"))


@pytest.fixture
async def log(address):
    async with open_log(address, write=True) as opened:
        yield opened


def notes(*values):
    return [Message("Note", str(value).encode()) for value in values]


async def values(stream, start, stop):
    return [entry.value.decode() async for entry in stream.read(start, stop)]


async def write_rows(address, log, changes):
    if not isinstance(address, KafkaAddress):
        return await log.write_rows(changes)
    async with AIOKafkaProducer(bootstrap_servers=list(address.servers)) as producer:
        for table, key, value in changes:
            await producer.send_and_wait(address.topic(table), value, key.encode())
    return None


async def test_each_stream_counts_from_zero_and_keeps_types_and_bytes(log):
    assert (await log.history.start(), await log.history.end()) == (0, 0)

    assert await log.history.append([Message("A", b"\xff\x00"), Message("B", b"")]) == 1
    assert await log.commands.append([Message("C", b"c", key="default/p")]) == 0
    assert await log.history.append([Message("D", b"d")]) == 2

    assert [entry async for entry in log.history.read(0, 3)] == [
        Entry(0, "A", b"\xff\x00"),
        Entry(1, "B", b""),
        Entry(2, "D", b"d"),
    ]
    assert [entry async for entry in log.commands.read(0, 1)] == [Entry(0, "C", b"c")]
    assert (await log.history.end(), await log.commands.end()) == (3, 1)


async def test_a_bounded_read_gives_exactly_its_range_whatever_was_read_before(log):
    await log.history.append(notes(*range(300)))

    for start, stop in [(0, 300), (250, 251), (3, 131), (7, 7), (9, 2), (300, 300), (0, 64)]:
        assert await values(log.history, start, stop) == [str(i) for i in range(start, stop)]


async def test_a_bounded_read_waits_for_its_last_record(log):
    await log.history.append(notes("early"))
    async with aclosing(log.history.read(0, 2)) as entries:
        await anext(entries)
        waiting = asyncio.ensure_future(anext(entries))

        await log.history.append(notes("late", "beyond"))

        assert await waiting == Entry(1, "Note", b"late")
        assert await anext(entries, None) is None


async def test_another_reader_follows_appends_as_they_come(address, log):
    async with open_log(address) as reader, aclosing(reader.history.read(0)) as entries:
        for offset in range(3):
            waiting = asyncio.ensure_future(anext(entries))
            await log.history.append(notes(offset))
            assert await waiting == Entry(offset, "Note", str(offset).encode())


async def test_concurrent_appenders_each_keep_their_order_and_learn_their_offsets(log):
    async def append(name):
        return [(await log.history.append(notes(f"{name}{i}")), f"{name}{i}") for i in range(20)]

    receipts = await asyncio.gather(*map(append, "abcde"))

    assert all(own == sorted(own) for own in receipts)
    assert sorted(each for own in receipts for each in own) == [
        *enumerate(await values(log.history, 0, await log.history.end()))
    ]


async def test_a_reopened_log_goes_on_where_it_was(address):
    async with open_log(address, write=True) as log:
        await log.history.append(notes("a", "b"))
        await log.commands.append(notes(*range(5)))
        assert await log.binder_position() == 0
        await log.commit_binder_position(4)
        await log.commit_binder_position(3)

    async with open_log(address, write=True) as log:
        assert await log.history.append(notes("c")) == 2
        assert await values(log.history, 0, 3) == ["a", "b", "c"]
        assert await log.binder_position() == 3


async def test_the_largest_message_fits_and_a_larger_one_refuses_its_whole_append(log):
    largest = "x" * MAX_MESSAGE_BYTES

    with pytest.raises(HeadraceError, match="1,000,001 bytes is over the limit"):
        await log.history.append(notes("small", largest + "x"))

    assert await log.history.append(notes(largest, largest)) == 1
    assert await values(log.history, 0, 2) == [largest, largest]


async def test_a_table_holds_the_last_value_of_each_row_that_was_not_deleted(address, log):
    assert await log.rows("nodes") == {}

    await write_rows(
        address, log, [("nodes", "a", b"1"), ("nodes", "b", b"2"), ("jobs", "a", b"3")]
    )
    await write_rows(address, log, [("nodes", "a", b"4"), ("nodes", "b", None)])

    assert await log.rows("nodes") == {"a": b"4"}
    assert await log.rows("jobs") == {"a": b"3"}


async def test_a_follower_gets_the_table_and_then_only_its_changes(address, log):
    await write_rows(address, log, [("jobs", key, b"0") for key in ("a", "b", "gone")])
    await write_rows(address, log, [("jobs", "a", b"1"), ("jobs", "gone", None)])

    async with open_log(address) as reader, aclosing(reader.follow("jobs")) as changes:
        assert await anext(changes) == {"a": b"1", "b": b"0"}
        for value in (b"2", b"3", None, b"4"):
            await write_rows(address, log, [("nodes", "b", b"other"), ("jobs", "a", value)])
            assert await anext(changes) == {"a": value}


async def test_a_follower_of_an_empty_table_ends_up_with_every_last_value(address, log):
    async with aclosing(log.follow("queues")) as changes:
        seen = dict(await anext(changes))
        assert seen == {}
        await write_rows(address, log, [("queues", f"q{i % 3}", b"%d" % i) for i in range(9)])
        await write_rows(address, log, [("queues", "q0", None), ("queues", "last", b"9")])
        while "last" not in seen:
            seen |= await anext(changes)

    assert seen == {"q0": None, "q1": b"7", "q2": b"8", "last": b"9"}


async def test_the_shelf_gives_back_its_labels_in_order_and_each_chunk_by_position(address, log):
    assert await log.snapshots.labels() == []

    positions = [await log.snapshots.add_chunk(chunk) for chunk in (b"\xff" * 600_000, b"b")]
    for label in (b"2", b"1"):
        await log.snapshots.add_label(label)

    async with open_log(address) as reader:
        assert await reader.snapshots.labels() == [b"2", b"1"]
        chunks = [await reader.snapshots.chunk(at) for at in (*positions[::-1], 99)]
    assert chunks == [b"b", b"\xff" * 600_000, b""]


def test_a_home_folder_that_does_not_exist_is_explained():
    with pytest.raises(HeadraceError, match="home folder that does not exist"):
        parse_address("~no-such-user/log.db")


async def test_a_reader_does_not_create_a_missing_log(address):
    for _ in range(2):
        with pytest.raises(HeadraceError, match=r"there is no log at|has no topic"):
            async with open_log(address):
                pass
