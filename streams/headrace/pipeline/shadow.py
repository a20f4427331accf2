"""Shadow mode: following a cluster that another scheduler runs, and judging its placements."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import replace

import structlog

from headrace.errors import HeadraceError
from headrace.history.shadow import ShadowCounts, ShadowScheduler
from headrace.history.shadow_policy import is_marked, marked
from headrace.kube.api import connect
from headrace.kube.permissions import informer_needs, require
from headrace.log.cursor import state_at
from headrace.log.interface import Log, Stream
from headrace.pipeline.allocator import SharedFollowers
from headrace.pipeline.concurrency import BindLimiter, Loop, until_first_ends
from headrace.pipeline.informer.role import Informer
from headrace.pipeline.recovery import run_on_log
from headrace.pipeline.settings import RunSettings

SUMMARY_INTERVAL_S = 60

logger = structlog.get_logger()


async def run_shadow(
    settings: RunSettings, processor: Callable[[Log, BindLimiter, SharedFollowers], Iterable[Loop]]
) -> None:
    """Only the informer is given the API server, and no allocator runs: there are no commands."""
    policy, agents = marked(settings.policy), replace(settings.agents, delivers_fractions=False)

    async def serve(log: Log) -> None:
        await _refuse_foreign_log(log)
        start, informer = await log.history.end(), Informer(api, log, policy, agents)
        await informer.claim()
        logger.info("shadowing", schedulers=",".join(settings.policy.scheduler_names))
        tables = processor(log, BindLimiter(), {})
        await until_first_ends(informer.run(), _report(log.history, start), *tables)

    async with connect(settings.kubeconfig, settings.context) as api:
        await require(api, policy, [informer_needs], "deploy/rbac-shadow.yaml")
        await run_on_log(settings.log, None, serve)


async def _refuse_foreign_log(log: Log) -> None:
    """The shadow's informer would fence that log's own, and all scheduling would stop."""
    state = await state_at(log, None)
    used = state.watches or state.now_ms or state.chain.allocator.owner
    if used and not is_marked(state.policy):
        raise HeadraceError(
            "this log holds a history that is not a shadow's",
            "Give --log a new file or topic prefix.",
        )


async def _report(history: Stream, start: int) -> None:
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
        reported = ShadowCounts()
        while True:
            await asyncio.sleep(SUMMARY_INTERVAL_S)
            if judge.counts != reported:
                reported = judge.counts.model_copy()
                logger.info("shadow summary", **reported.model_dump())

    try:
        await until_first_ends(follow(), summarise())
    finally:
        logger.info("shadow summary", **judge.counts.model_dump())
