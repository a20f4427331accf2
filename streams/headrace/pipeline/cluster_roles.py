"""Starting the roles that call the API server, each in the one replica that holds its Lease."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from headrace.backoff import Backoff
from headrace.kube.api import Api, ApiError
from headrace.kube.leases import DURATION_S, Lease, lease_name, lease_needs
from headrace.kube.permissions import NEEDS_OF_ROLE, permits, require, spell_permissions
from headrace.log.interface import Log
from headrace.pipeline.allocator import NONE_SHARED, SharedFollowers
from headrace.pipeline.binder.forecaster import Forecaster
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.role import BinderContext, run_binders
from headrace.pipeline.concurrency import BindLimiter, Loop, until_first_ends
from headrace.pipeline.health import log_ends
from headrace.pipeline.informer.role import Informer
from headrace.pipeline.recovery import require_same_pools
from headrace.pipeline.settings import Role, RunSettings

RENEW_S = 2.0
POLL_S = 1.0
RELEASE_TIMEOUT_S = 1


logger = structlog.get_logger()


class LeaderElector:
    """Unlike the client's `leaderelection`, it lets a leader that cannot renew work on."""

    def __init__(self, lease: Lease, role: str) -> None:
        self._lease, self._role = lease, role
        self._is_ours = False
        self._unreachable = False
        self._log_answered_at = -math.inf

    async def try_acquire(self, log: Log) -> bool:
        """True once the role is ours, or False once another replica is seen to be at work in it."""
        while not await self._take(log) and not self._lease.holder_is_alive:  # noqa: ASYNC110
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
            if not (await self._take(log) or self._unreachable):
                return

    async def _take(self, log: Log) -> bool:
        if await log_ends(log):
            self._log_answered_at = time.monotonic()
        # A replica that has lost the log lets its Lease run out, for one that has not.
        can_work = time.monotonic() - self._log_answered_at < DURATION_S
        attempt = self._lease.take if can_work else self._lease.is_still_ours
        try:
            async with asyncio.timeout(DURATION_S):
                self._is_ours, self._unreachable = await attempt(), False
        except (ApiError, TimeoutError) as error:
            if not self._unreachable:
                cause = str(error) or "it did not answer in time"
                logger.warning("cannot reach the Lease", lease=self._lease.name, cause=cause)
            self._is_ours, self._unreachable = False, True
        return self._is_ours


async def check(api: Api, settings: RunSettings) -> dict[Role, LeaderElector]:
    """Require the roles' permissions. Return a way to elect each role that can have a Lease."""
    roles = [Role(role) for role in NEEDS_OF_ROLE if role in settings.roles]
    await require(api, settings.policy, [NEEDS_OF_ROLE[role] for role in roles])
    if not settings.lease_prefix:
        return {}
    namespace, elections = settings.lease_namespace or api.namespace, {}
    for role in roles:
        name = lease_name(settings.lease_prefix, role)
        if await permits(api, needed := lease_needs(namespace, name)):
            elections[role] = LeaderElector(Lease(api, namespace, name), role)
        else:
            logger.warning(
                f"the {role} runs without a Lease, so its replicas cannot elect a leader",
                needs=spell_permissions(needed),
            )
    return elections


async def start(
    api: Api,
    log: Log,
    settings: RunSettings,
    elections: dict[Role, LeaderElector],
    limiter: BindLimiter,
    shared: SharedFollowers = NONE_SHARED,
) -> list[Loop]:
    """Call before an allocator starts, or it could decide on what the last run saw."""
    loops: list[Loop] = []
    if Role.INFORMER in settings.roles:
        informer = Informer(api, log, settings.policy, settings.agents)
        election = elections.get(Role.INFORMER)
        if election is None or await election.try_acquire(log):
            await informer.claim()

        async def serve() -> None:
            # A standby that missed a new pool could open one of its nodes in an old pool too.
            if not informer.has_claimed:
                await require_same_pools(settings.log, log)
            await informer.serve()

        loops.append(election.run(log, serve) if election else informer.run())
    if Role.BINDER in settings.roles:
        # A standby follows the log too, so that taking over has nothing to read.
        views = {pool: LogView(log.pool(pool), shared.get(pool)) for pool in log.pools}
        loops += (view.run() for view in views.values())
        context = BinderContext(api, settings.policy, settings.agents, limiter, views)
        logs = [log.pool(pool) for pool in log.pools]

        async def bind() -> None:
            forecasters = (
                Forecaster(api, settings.log, each, views[each.name], limiter).run()
                for each in (logs if settings.forecasts else ())
            )
            await until_first_ends(run_binders(context, logs), *forecasters)

        election = elections.get(Role.BINDER)
        loops.append(election.run(log, bind) if election else bind())
    return loops
