"""Shadow mode: following a cluster that another scheduler runs, and judging its placements."""

import asyncio
from contextlib import aclosing

import structlog

from headrace.errors import HeadraceError
from headrace.history.shadow import ShadowCounts, ShadowScheduler
from headrace.history.shadow_policy import is_marked
from headrace.log.cursor import state_at
from headrace.log.interface import Log, Stream
from headrace.pipeline.concurrency import until_first_ends

SUMMARY_INTERVAL_S = 60

logger = structlog.get_logger()


async def refuse_foreign_log(log: Log) -> None:
    """The shadow's informer would fence that log's own, and all scheduling would stop."""
    state = await state_at(log, None)
    used = state.watches or state.now_ms or state.chain.allocator.owner
    if used and not is_marked(state.policy):
        raise HeadraceError(
            "this log holds a history that is not a shadow's",
            "Give --log a new file or topic prefix.",
        )


async def comment(history: Stream, start: int) -> None:
    """An informer must claim the log at or after `start`, and so list everything again."""
    judge = ShadowScheduler()

    async def follow() -> None:
        async with aclosing(history.read(start)) as entries:
            async for entry in entries:
                for found in judge.read(entry):
                    logger.info(found.kind, subject=found.subject, message=found.message)
                # The informer shares this loop, and stamps events with the time that it logs them.
                await asyncio.sleep(0)

    async def summarise() -> None:
        told = ShadowCounts()
        while True:
            await asyncio.sleep(SUMMARY_INTERVAL_S)
            if judge.tally != told:
                told = judge.tally.model_copy()
                logger.info("shadow summary", **told.model_dump())

    try:
        await until_first_ends(follow(), summarise())
    finally:
        logger.info("shadow summary", **judge.tally.model_dump())
