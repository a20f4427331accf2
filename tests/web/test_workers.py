import asyncio
from contextlib import nullcontext
from threading import Event

import pytest

from headrace.web.queries import RefusalError
from headrace.web.workers import working
from testbed.waiting import soon


async def test_the_server_goes_on_while_a_job_holds_its_thread():
    begun, freed = Event(), Event()

    async def heavy(log):
        begun.set()
        return freed.wait(60)

    async with working(nullcontext) as worker:
        job = asyncio.create_task(worker.run(heavy))
        await soon(begun.is_set)
        freed.set()

        assert await job


async def test_jobs_past_the_limit_are_refused_and_dropped_ones_make_way(monkeypatch):
    monkeypatch.setattr("headrace.web.workers.MAX_WAITING", 2)

    async with working(nullcontext) as worker:
        endless = [asyncio.create_task(worker.run(lambda _: asyncio.Event().wait())) for _ in "ab"]
        await soon(lambda: worker.jobs == 2)
        with pytest.raises(RefusalError, match="2 such requests are waiting"):
            await worker.run(lambda _: asyncio.sleep(0))
        for job in endless:
            job.cancel()
        await asyncio.wait(endless)

        assert await worker.run(lambda _: asyncio.sleep(0, "done")) == "done"
