"""Which events share a record."""

import asyncio

import pytest

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.records import MAX_BATCH_EVENTS
from headrace.pipeline.publisher import BACKLOG_EVENTS, Publisher
from headrace_schemas.events import SyncFinished, Ticked
from headrace_schemas.records import decode_record
from testbed.waiting import background, soon

PATIENT, PRESSING = Ticked(), SyncFinished(kind="Pod")


@pytest.fixture
async def history(tmp_path):
    async with open_log(parse_address(str(tmp_path / "log.db")), write=True) as log:
        yield log.history


@pytest.fixture
async def publisher(history):
    publisher = Publisher(history, None, can_linger=lambda event: event == PATIENT)
    async with background(publisher.run()):
        yield publisher


async def records(history):
    entries = history.read(0, await history.end())
    return [decode_record(entry.value).events async for entry in entries]


async def test_a_lingering_event_goes_with_the_next_pressing_one(history, publisher, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.publisher.LINGER_S", 600)
    await publisher.emit(PATIENT)
    await asyncio.sleep(0.01)

    await publisher.publish(PRESSING)

    assert await records(history) == [(PATIENT, PRESSING)]


async def test_a_lingering_event_goes_alone_in_the_end(history, publisher, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.publisher.LINGER_S", 0.01)

    await publisher.publish(PATIENT)
    await publisher.publish(PATIENT)

    assert await records(history) == [(PATIENT,), (PATIENT,)]


async def test_a_crowd_lingers_for_its_own_time(history, publisher, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.publisher.LINGER_S", 0)
    monkeypatch.setattr("headrace.pipeline.publisher.BACKLOG_LINGER_S", 600)
    for _ in range(BACKLOG_EVENTS):
        publisher.queue(PATIENT)
    await asyncio.sleep(0.01)

    await publisher.publish(PRESSING)

    assert await records(history) == [(*[PATIENT] * BACKLOG_EVENTS, PRESSING)]


async def test_a_full_batch_does_not_linger(history, publisher, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.publisher.BACKLOG_LINGER_S", 600)
    monkeypatch.setattr("headrace.pipeline.publisher.LINGER_S", 600)

    for _ in range(MAX_BATCH_EVENTS):
        await publisher.emit(PATIENT)

    assert await soon(lambda: records(history)) == [(PATIENT,) * MAX_BATCH_EVENTS]
