"""The two Faust apps. Faust assigns the pools and delivers records; the roles do the rest."""

import tempfile

import structlog

from headrace.log.address import KafkaAddress
from headrace.log.interface import Log
from headrace.pipeline.allocator import NONE_SHARED, Allocator, SharedFollowers
from headrace.pipeline.delivery.faust_worker import Worker
from headrace.pipeline.delivery.table_writer import TableWriter
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.processor.role import Processor
from headrace.pipeline.roles import Role
from headrace.pipeline.tasks import until_first_ends
from headrace.pipeline.telemetry.vitals import VITALS

FIRST_STALL_S = 15

logger = structlog.get_logger()


async def run_allocator(
    address: KafkaAddress, log: Log, shared: SharedFollowers = NONE_SHARED
) -> None:
    """It has no tables, so that a slow or hung table recovery never stops scheduling."""
    allocators = {pool: Allocator(log.pool(pool)) for pool in log.pools}
    for pool, allocator in allocators.items():
        await allocator.follower.resume(log.pool(pool))
        # Before joining the group, which may take a pool from a worker that is serving it.
        await allocator.follower.catch_up()
        VITALS.followers[Role.ALLOCATOR, pool] = allocator.follower
        if pool in shared:
            shared[pool].set_result(allocator.follower)

    async def own_while_assigned(pool: str) -> None:
        allocator, assignment = allocators[pool], worker.assignments[pool]
        while True:
            await until_first_ends(allocator.stand_by(), assignment.ours.wait())
            await until_first_ends(allocator.own(), assignment.not_ours.wait())
            logger.info("the pool has moved to another allocator", pool=pool)

    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        # Catching up is far quicker without Faust, so it need only deliver what is new.
        worker = Worker(address, log.pools, "allocator", folder, reset="latest")
        handlers = [allocator.follower.advance for allocator in allocators.values()]
        await until_first_ends(worker.run(handlers), *map(own_while_assigned, log.pools))


async def run_processor(address: KafkaAddress, log: Log, lanes: Lanes | None = None) -> None:
    """Table recovery can hang without a word, so a stalled app is replaced by a new one.

    So is one that lost a row in an outage: the next compares every row with what is stored.
    """
    processors = {pool: Processor(log.pool(pool).history, lanes, log.pools) for pool in log.pools}
    for pool, processor in processors.items():
        await processor.follower.resume(log.pool(pool), write_snapshots=True)
        VITALS.followers[Role.PROCESSOR, pool] = processor.follower

    async def report_turns(pool: str) -> None:
        while True:
            await worker.assignments[pool].ours.wait()
            with VITALS.on_duty(Role.PROCESSOR, pool):
                await worker.assignments[pool].not_ours.wait()

    patience_s = FIRST_STALL_S
    while True:
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            worker = Worker(address, log.pools, "processor", folder, reset="earliest")
            tables = worker.tables(address)
            writers = [
                TableWriter(worker, tables, log.pool(pool), processor)
                for pool, processor in processors.items()
            ]
            await until_first_ends(
                worker.run([writer.handle for writer in writers]),
                worker.until_a_row_is_lost(),
                *map(report_turns, log.pools),
                *(writer.recall_the_last_record() for writer in writers),
                # One agent serves every pool, so a pool may be waiting for another's turn to end.
                *(writer.until_stalled(patience_s, writers) for writer in writers),
            )
        logger.warning("the processor stalled; starting its Faust app again", after_s=patience_s)
        # A recovery that is merely long must get to finish in the end.
        patience_s *= 2
