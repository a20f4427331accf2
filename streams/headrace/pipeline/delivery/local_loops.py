"""On an SQLite file, plain loops stand where Faust would."""

from contextlib import aclosing

from headrace.log.interface import TABLES
from headrace.log.sqlite import SqliteLog
from headrace.pipeline.allocator import NONE_SHARED, Allocator, SharedFollowers
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.processor.role import Processor
from headrace.pipeline.roles import Role
from headrace.pipeline.tasks import until_first_ends
from headrace.pipeline.telemetry.vitals import VITALS


async def run_allocator(log: SqliteLog, shared: SharedFollowers = NONE_SHARED) -> None:
    allocator = Allocator(log)
    await allocator.follower.resume(log)
    await allocator.follower.catch_up()
    VITALS.followers[Role.ALLOCATOR, log.name] = allocator.follower
    if log.name in shared:
        shared[log.name].set_result(allocator.follower)

    async def deliver() -> None:
        async with aclosing(log.history.read(await log.history.end())) as entries:
            async for entry in entries:
                await allocator.follower.advance(entry)

    await until_first_ends(deliver(), allocator.own())


async def run_processor(log: SqliteLog, lanes: Lanes | None = None) -> None:
    processor = Processor(log.history, lanes)
    await processor.follower.resume(log, write_snapshots=True)
    VITALS.followers[Role.PROCESSOR, log.name] = processor.follower
    stored = {table: await log.rows(table) for table in TABLES}
    last = max(await log.history.start(), await log.history.end() - 1)
    with VITALS.on_duty(Role.PROCESSOR, log.name):
        async with aclosing(log.history.read(last)) as entries:
            async for entry in entries:
                if not await processor.take(entry):
                    continue
                if changes := [change async for change in processor.changes(stored.pop)]:
                    await log.write_rows(changes)
