"""The processor's Faust app, on a real broker, when Faust lets it down."""

import asyncio
from types import SimpleNamespace

import pytest
from faust.tables.recovery import Recovery

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.records import batches
from headrace.pipeline.concurrency import BindLimiter
from headrace.pipeline.faust_apps import run_processor
from headrace.pipeline.follower import Follower
from headrace.pipeline.processor import MAX_DEFERRAL_S, Processor, Throttle
from headrace_schemas.events import ObjectUpserted
from headrace_schemas.objects import Node
from testbed.waiting import background, soon
from tests.pipeline.faust_threads import faust_has_stopped


async def add_node(log, name):
    await log.history.append(
        [*batches([ObjectUpserted(object=Node(name=name, uid=name))], None, 1)]
    )


async def test_the_watchdog_replaces_an_app_whose_recovery_hangs(kafka_url, monkeypatch):
    hung, on_rebalance = [], Recovery.on_rebalance

    async def hang_in_the_first_app(recovery, *arguments):
        hung[:] = hung or [recovery]
        if recovery is not hung[0]:
            await on_rebalance(recovery, *arguments)

    monkeypatch.setattr(Recovery, "on_rebalance", hang_in_the_first_app)
    monkeypatch.setattr("headrace.pipeline.faust_apps.FIRST_STALL_S", 2)
    address = parse_address(kafka_url)
    async with open_log(address, write=True) as log:
        await add_node(log, "n1")

        async with background(run_processor(address, log, BindLimiter())):
            assert [*await soon(lambda: log.rows("nodes"))] == ["n1"]
        await soon(faust_has_stopped)


async def test_rows_that_a_stop_cut_short_are_written_with_no_new_record(kafka_url, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.processor.WRITE_INTERVAL_S", 600)
    monkeypatch.setattr("headrace.pipeline.faust_apps.FIRST_STALL_S", 600)
    folded = []
    monkeypatch.setattr(
        "headrace.pipeline.processor.Follower",
        lambda log: Follower(log, folded.append),
    )
    address = parse_address(kafka_url)
    async with open_log(address, write=True) as log:
        await add_node(log, "n1")
        async with background(run_processor(address, log, BindLimiter())):
            await soon(lambda: log.rows("nodes"))
            await add_node(log, "n2")
            await soon(lambda: len(folded) == 2)
        await soon(faust_has_stopped)
        assert [*await log.rows("nodes")] == ["n1"]

        async def has_both():
            return sorted(await log.rows("nodes")) == ["n1", "n2"]

        async with background(run_processor(address, log, BindLimiter())):
            await soon(has_both)


async def test_tables_wait_for_binds_but_only_so_long(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.concurrency.SLOW_BIND_S", 600)
    monkeypatch.setattr("headrace.pipeline.processor.WRITE_INTERVAL_S", 0)
    limiter = BindLimiter()
    async with open_log(parse_address(str(tmp_path / "log.db")), write=True) as log:
        processor = Processor(log, limiter)

        async def write_node(name):
            await add_node(log, name)
            end = await log.history.end()
            (entry,) = [entry async for entry in log.history.read(end - 1, end)]
            await processor.take(entry)
            changes = processor.changes(lambda _: {})
            return [key async for table, key, _ in changes if table == "nodes"]

        async def is_deferring():
            return processor.throttle.deferring

        async with limiter.bind():
            writing = asyncio.create_task(write_node("n1"))
            await soon(is_deferring)
            assert not writing.done()
        assert await writing == ["n1"]

        monkeypatch.setattr("headrace.pipeline.processor.MAX_DEFERRAL_S", 0.01)
        async with limiter.bind():
            assert await write_node("n2") == ["n2"]


async def test_time_spent_working_is_not_taken_from_the_binds(monkeypatch):
    monkeypatch.setattr("headrace.pipeline.concurrency.SLOW_BIND_S", 600)
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("headrace.pipeline.processor.time", clock)
    limiter = BindLimiter()
    throttle = Throttle(limiter)
    throttle.begin()
    clock.monotonic = lambda: 2 * MAX_DEFERRAL_S

    async with limiter.bind():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(throttle.yield_to_binds(), 0.05)


async def test_tables_wait_for_a_backlog_of_events_while_it_moves(monkeypatch):
    limiter = BindLimiter()
    throttle = Throttle(limiter)
    throttle.begin()
    monkeypatch.setattr("headrace.pipeline.concurrency.SLOW_EVENTS_S", 600)
    limiter.note_event_backlog()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(throttle.yield_to_binds(), 0.05)

    monkeypatch.setattr("headrace.pipeline.concurrency.SLOW_EVENTS_S", 0.01)
    limiter.note_event_backlog()
    await throttle.yield_to_binds()


async def test_a_fold_that_raises_stops_the_role(kafka_url, monkeypatch):
    def broken(*_):
        raise AssertionError("a broken invariant")

    monkeypatch.setattr("headrace.log.cursor.fold", broken)
    address = parse_address(kafka_url)
    async with open_log(address, write=True) as log:
        await add_node(log, "n1")

        with pytest.raises(AssertionError, match="a broken invariant"):
            await asyncio.wait_for(run_processor(address, log, BindLimiter()), 60)
        await soon(faust_has_stopped)
