"""Judging the log as it grows, and saying so in the process's own log."""

import asyncio
from contextlib import aclosing

import structlog

from headrace.history.shadow.findings import Tally
from headrace.history.shadow.judge import Judge
from headrace.log.interface import Stream
from headrace.pipeline.tasks import until_first_ends

SUMMARY_INTERVAL_S = 60

logger = structlog.get_logger()


async def comment(history: Stream, start: int) -> None:
    """An informer must claim the log at or after `start`, and so list everything again."""
    judge = Judge()

    async def follow() -> None:
        async with aclosing(history.read(start)) as entries:
            async for entry in entries:
                for found in judge.read(entry):
                    logger.info(found.kind, subject=found.subject, message=found.message)
                # The informer shares this loop, and stamps events with the time that it logs them.
                await asyncio.sleep(0)

    async def summarise() -> None:
        told = Tally()
        while True:
            await asyncio.sleep(SUMMARY_INTERVAL_S)
            if judge.tally != told:
                told = judge.tally.model_copy()
                logger.info("shadow summary", **told.model_dump())

    try:
        await until_first_ends(follow(), summarise())
    finally:
        logger.info("shadow summary", **judge.tally.model_dump())
