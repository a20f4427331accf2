"""Looking out for stalls and for the end of the log's disk, while the roles run."""

import asyncio
import math
import time
from collections.abc import Iterator

import structlog

from headrace.history.shadow.marking import is_marked
from headrace.log.health import FULL_REPLICATION
from headrace.log.interface import Log
from headrace.pipeline.following.follower import Follower
from headrace.pipeline.following.log_ends import log_ends
from headrace.pipeline.roles import Role
from headrace.pipeline.tasks import until_first_ends
from headrace.pipeline.telemetry import stalls
from headrace.pipeline.telemetry.stalls import Cause, StallTimer, Symptom
from headrace.pipeline.telemetry.vitals import VITALS

LOOK_S = 3.0
# On Kafka, each of these questions takes a connection.
GROUP_LOOK_S = 10.0
DISK_LOOK_S = 60.0
DISK_WARNING_S = 3600.0
# A processor lets binds go first for half of this.
FOLDING_PATIENCE_S = 60

logger = structlog.get_logger()


class Monitor:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._timers = {pool: StallTimer() for pool in log.pools}
        self._last_ends: dict[str, int] = {}
        self._applied: dict[str, int] = {}
        self._lacks_allocator = False

    async def run(self) -> None:
        await until_first_ends(self._watch_pools(), self._watch_group(), self._watch_store())

    async def _watch_pools(self) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            ends = await log_ends(self._log)
            for pool, timer in self._timers.items():
                found = timer.stalls(self._symptoms(pool, bool(ends)), time.monotonic())
                before, VITALS.stalls[pool] = VITALS.stalls.get(pool, {}), found
                for cause in found.keys() - before.keys():
                    logger.error("scheduling has stopped", pool=pool, cause=found[cause])
                if before and not found:
                    logger.info("scheduling is no longer seen to be stopped", pool=pool)
            self._last_ends = ends

    def _symptoms(self, pool: str, log_answers: bool) -> Iterator[Symptom]:
        if not log_answers:
            yield Symptom(Cause.LOG_UNREACHABLE, "the log has not answered", stalls.BRIEF_S)
        if (began := self._log.health.appends.oldest_began) is not None:
            message = "the log has not taken a record"
            yield Symptom(Cause.LOG_NOT_WRITABLE, message, stalls.PATIENCE_S, began)
        if follower := _follower_of(pool):
            yield from self._symptoms_in_state(pool, follower)
        elif VITALS.duties[Role.INFORMER, pool] and not VITALS.informer_sees_all():
            message = "the informer's view of the cluster has not been current"
            yield Symptom(Cause.VIEW_NOT_CURRENT, message, stalls.BRIEF_S)

    def _symptoms_in_state(self, pool: str, follower: Follower) -> Iterator[Symptom]:
        before, self._applied[pool] = self._applied.get(pool), follower.applied
        # A state that has stopped following would show stalls that the cluster does not have.
        if before == follower.applied < self._last_ends.get(pool, 0) - 1:
            message = "this process has folded none of the records that wait"
            yield Symptom(Cause.NOT_FOLDING, message, FOLDING_PATIENCE_S, follower.applied)
            return
        yield from stalls.symptoms_of(follower.state, follower.outcomes_at)
        if (
            self._lacks_allocator
            and follower.state.current
            and not is_marked(follower.state.policy)
        ):
            yield Symptom(Cause.NO_ALLOCATOR, "no allocator has been active", stalls.PATIENCE_S)

    async def _watch_group(self) -> None:
        """Pods that have their reason show no sign of it when nobody would place them."""
        while True:
            await asyncio.sleep(GROUP_LOOK_S)
            is_ours_to_ask = Role.ALLOCATOR not in VITALS.roles and any(
                map(_follower_of, self._log.pools)
            )
            self._lacks_allocator = (
                is_ours_to_ask and await self._log.health.has_allocator() is False
            )

    async def _watch_store(self) -> None:
        health, warned_at = self._log.health, -math.inf
        if (replicas := await health.replicas()) and replicas < FULL_REPLICATION:
            logger.warning(
                "the log has too few replicas to be safe from the loss of a broker",
                replicas=replicas,
            )
        while True:
            disk = VITALS.disk = await health.disk()
            if disk and disk.is_low and time.monotonic() - warned_at >= DISK_WARNING_S:
                warned_at = time.monotonic()
                logger.warning("the log's disk is running out of room", **disk._asdict())
            await asyncio.sleep(DISK_LOOK_S)


def _follower_of(pool: str) -> Follower | None:
    """A standby speaks for no pool, so that there is always a replica that is ready."""
    if not any(VITALS.duties[role, pool] for role in Role):
        return None
    # An allocator folds even while it stands by. A processor does so at leisure, so it comes last.
    folding = (role for role in (Role.BINDER, Role.PROCESSOR) if VITALS.duties[role, pool])
    followers = (VITALS.followers.get((role, pool)) for role in (Role.ALLOCATOR, *folding))
    return next(filter(None, followers), None)
