"""Starting the roles that call the API server, each behind a Lease where there can be one."""

from collections.abc import Mapping
from functools import partial

import structlog

from headrace.kube.api import Api
from headrace.kube.leases import Lease, lease_name, lease_needs
from headrace.kube.permissions import NEEDS_OF_ROLE, permits, require, spell_permissions
from headrace.log.address import KafkaAddress
from headrace.log.interface import Log
from headrace.pipeline.allocator import NONE_SHARED, SharedFollowers
from headrace.pipeline.binder.log_view import LogView
from headrace.pipeline.binder.node_turns import NodeTurns
from headrace.pipeline.binder.role import Binder
from headrace.pipeline.following.recovery import require_same_pools
from headrace.pipeline.informer.role import LogInformer
from headrace.pipeline.lanes import Lanes
from headrace.pipeline.process.leadership import Leadership
from headrace.pipeline.process.settings import RunSettings
from headrace.pipeline.roles import Role
from headrace.pipeline.tasks import Loop, until_first_ends
from headrace.pipeline.telemetry.vitals import VITALS

logger = structlog.get_logger()


async def check(api: Api, settings: RunSettings) -> dict[Role, Leadership]:
    """Require the roles' permissions. Return a way to elect each role that can have a Lease."""
    roles = [Role(role) for role in NEEDS_OF_ROLE if role in settings.roles]
    await require(api, settings.policy, [NEEDS_OF_ROLE[role] for role in roles])
    if not isinstance(settings.log, KafkaAddress):
        return {}
    namespace, elections = settings.lease_namespace or api.namespace, {}
    for role in roles:
        name = lease_name(settings.log.prefix, role)
        if await permits(api, needed := lease_needs(namespace, name)):
            elections[role] = Leadership(Lease(api, namespace, name), role)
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
    elections: dict[Role, Leadership],
    lanes: Lanes,
    shared: SharedFollowers = NONE_SHARED,
) -> list[Loop]:
    """Call before an allocator starts, or it could decide on what the last run saw."""
    loops: list[Loop] = []
    if Role.INFORMER in settings.roles:
        informer = LogInformer(api, log, settings.policy, settings.agents)
        election = elections.get(Role.INFORMER)
        if election is None or await election.contend(log):
            await informer.claim()

        async def tenure() -> None:
            # A standby that missed a new pool could open one of its nodes in an old pool too.
            if not informer.has_claimed:
                await require_same_pools(settings.log, log)
            await informer.serve()

        loops.append(election.run(log, tenure) if election else informer.run())
    if Role.BINDER in settings.roles:
        # A standby follows the log too, so that taking over has nothing to read.
        views = {pool: LogView(log.pool(pool), shared.get(pool)) for pool in log.pools}
        loops += (view.run() for view in views.values())
        bind = partial(_bind, api, log, settings, lanes, views)
        election = elections.get(Role.BINDER)
        loops.append(election.run(log, bind) if election else bind())
    return loops


async def _bind(
    api: Api, log: Log, settings: RunSettings, lanes: Lanes, views: Mapping[str, LogView]
) -> None:
    # The sweeper covers the whole cluster, and must take turns with every pool's binds.
    turns = NodeTurns()
    binders = (
        Binder(
            api,
            log.pool(pool),
            views[pool],
            evictions=settings.policy.evictions,
            agents=settings.agents,
            lanes=lanes,
            turns=turns,
            sweeps=pool == log.pools[0],
            all_views=views.values(),
            scheduler_names=settings.policy.scheduler_names,
        )
        for pool in log.pools
    )
    with VITALS.on_duty(Role.BINDER, *log.pools):
        await until_first_ends(*(binder.run() for binder in binders))
