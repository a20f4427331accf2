"""Running a role in one replica at a time."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import ApiError
from headrace.kube.leases import DURATION_S, Lease
from headrace.log.interface import Log
from headrace.pipeline.following.log_ends import log_ends
from headrace.pipeline.tasks import Loop, until_first_ends

RENEW_S = 2.0
POLL_S = 1.0
RELEASE_TIMEOUT_S = 1

logger = structlog.get_logger()


class Leadership:
    def __init__(self, lease: Lease, role: str) -> None:
        self._lease, self._role = lease, role
        self._is_ours = False
        self._cut_off = False
        self._log_answered_at = -math.inf

    async def contend(self, log: Log) -> bool:
        """True once the role is ours, or False once another replica is seen to be at work in it."""
        while not await self._take(log) and not self._lease.rival_is_alive:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        return self._is_ours

    async def run(self, log: Log, work: Callable[[], Loop]) -> None:
        """`work` returns if it finds that another has taken over."""
        backoff = Backoff(RENEW_S)
        try:
            while True:
                if not (self._is_ours or await self._take(log)):
                    logger.info(f"{self._role} is standing by", holder=self._lease.holder)
                    while not await self._take(log):  # noqa: ASYNC110 (another process writes)
                        await asyncio.sleep(POLL_S)
                await until_first_ends(work(), self._renew_until_lost(log))
                self._is_ours = False
                logger.warning(f"another {self._role} has taken over")
                await backoff.pause()
        finally:
            self._is_ours = False
            with suppress(ApiError, TimeoutError):
                await asyncio.wait_for(self._lease.release(), RELEASE_TIMEOUT_S)

    async def _renew_until_lost(self, log: Log) -> None:
        # Two at once are safe, so an outage of the API server is no reason to stop.
        while True:
            await asyncio.sleep(RENEW_S)
            if not (await self._take(log) or self._cut_off):
                return

    async def _take(self, log: Log) -> bool:
        if await log_ends(log):
            self._log_answered_at = time.monotonic()
        # A replica that has lost the log lets its Lease run out, for one that has not.
        can_work = time.monotonic() - self._log_answered_at < DURATION_S
        attempt = self._lease.take if can_work else self._lease.is_still_ours
        try:
            async with asyncio.timeout(DURATION_S):
                self._is_ours, self._cut_off = await attempt(), False
        except (ApiError, TimeoutError) as error:
            if not self._cut_off:
                cause = str(error) or "it did not answer in time"
                logger.warning("cannot reach the Lease", lease=self._lease.name, cause=cause)
            self._is_ours, self._cut_off = False, True
        return self._is_ours
