"""A role's failure ends the process with its cause, whatever the others do about it."""

import asyncio
import gc
import sys
import weakref
from unittest.mock import AsyncMock, Mock

import pytest

from headrace.log.address import parse_address
from headrace.pipeline.faust_apps import Worker
from headrace.pipeline.runner import keep_collecting_garbage
from testbed.headrace_run import BYTECODE
from testbed.processes import running
from testbed.waiting import background, soon

PROGRAM = """
import asyncio, contextlib, threading
from headrace.cli.main import main
from headrace.errors import HeadraceError
from headrace.pipeline import concurrency
from headrace.pipeline import runner

concurrency.STOP_TIMEOUT_S = runner.STOP_DEADLINE_S = 0.2

async def deaf():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()

async def stuck_thread():
    threading.Thread(target=threading.Event().wait).start()
    await asyncio.Future()

async def fails(error):
    await asyncio.sleep(0.01)
    raise error

async def within_groups(loop):
    async with asyncio.TaskGroup() as outer, asyncio.TaskGroup() as inner:
        inner.create_task(loop)

FAULT = HeadraceError("the disk broke", "Mend it.")
runner.run_roles = lambda _: concurrency.until_first_ends(%s)
main()
"""
PLAIN = "headrace: the disk broke. Mend it."


@pytest.mark.parametrize(
    ("roles", "cause"),
    [
        ("fails(FAULT), deaf()", PLAIN),
        ("fails(FAULT), stuck_thread()", PLAIN),
        ("within_groups(fails(FAULT))", PLAIN),
        ("fails(KeyError('a bug')), deaf(), stuck_thread()", "KeyError: 'a bug'"),
        ("fails(asyncio.CancelledError())", "was cancelled from within"),
        ("asyncio.sleep(0)", "a role ended although nobody stopped it"),
    ],
)
def test_the_cause_is_the_last_line(tmp_path, roles, cause):
    command = [sys.executable, "-c", PROGRAM % roles, "run", "--log", tmp_path / "log.db"]
    with running(command, tmp_path / "out", BYTECODE) as run:
        assert run.wait(60) != 0

    assert run.output().splitlines()[-1].endswith(cause)


async def test_a_handler_that_fails_during_a_stop_does_not_make_faust_restart_it(tmp_path):
    address, agents = parse_address("kafka://127.0.0.1:9092"), []
    worker = Worker(address, ["default"], "processor", str(tmp_path), "earliest")
    worker.app = Mock(start=asyncio.Event().wait, stop=AsyncMock())
    worker.app.agent.return_value = agents.append
    async with background(worker.run([])):
        await soon(lambda: agents)

    broken = Mock(events=Mock(side_effect=RuntimeError("the topic has 0 partitions")))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(agents[0](broken), 0.1)


async def test_garbage_that_had_lived_long_is_collected_in_time(monkeypatch):
    class Connection:
        pass

    monkeypatch.setattr("headrace.pipeline.runner.MIN_COLLECTION_PAUSE_S", 0.01)
    connection = Connection()
    connection.itself, is_alive = connection, weakref.ref(connection)
    gc.collect()
    del connection
    assert is_alive()

    async with background(keep_collecting_garbage()):
        await asyncio.sleep(0.05)

    assert not is_alive()
