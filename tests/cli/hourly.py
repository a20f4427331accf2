"""A short history that spans many hours, and ways to store and to damage it."""

import asyncio
import sqlite3
from contextlib import closing
from functools import cache

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.log.snapshot_writer import write_snapshots
from tests.core.fold.stories import cluster, node, pod, tick
from tests.history.stored import no_progress

HOURS = 12
LOG = "log.db"


@cache
def history(prefix="p"):
    """A pod comes each hour, and is bound."""
    sim = cluster(node("n1", gpus=HOURS))
    for hour in range(HOURS):
        tick(sim, 3_600_000)
        sim.create([pod(f"{prefix}{hour}")])
        sim.schedule()
    return sim.log


def on_log(address, work, **options):
    async def run():
        async with open_log(parse_address(address), write=True, **options) as log:
            return await work(log.pool(log.pools[-1]))

    return asyncio.run(run())


def fill(address, messages, **options):
    async def work(log):
        await log.history.append(messages)
        await write_snapshots(log, no_progress)

    on_log(address, work, **options)


def sql(statement, *arguments):
    with closing(sqlite3.connect(LOG)) as db, db:
        return db.execute(statement, arguments).fetchall()
