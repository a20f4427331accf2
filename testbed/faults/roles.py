"""Each role as a process runs it."""

from contextlib import aclosing
from pathlib import Path
from random import Random

from headrace.kube.api import Api
from headrace.kube.leases import Lease
from headrace.pipeline import cluster_roles
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.cluster_roles import LeaderElector
from headrace.pipeline.concurrency import BindLimiter, until_first_ends
from headrace.pipeline.settings import Role, RunSettings
from headrace_schemas.events import Policy
from testbed.faults.log import MemoryLog

ROLES = ("informer", "allocator", "binder")


async def run_informer_or_binder(
    role: str, api: Api, log: MemoryLog, policy: Policy, candidate: str | None
) -> None:
    """It contends for a Lease under the name `candidate`, if it has one."""
    settings, elections = RunSettings(Path("unused"), {Role(role)}, policy), {}
    if candidate:
        elections[Role(role)] = LeaderElector(Lease(api, "default", role, candidate), role)
    await until_first_ends(*await cluster_roles.start(api, log, settings, elections, BindLimiter()))


async def run_allocator(log: MemoryLog, chance: Random, misdelivery: float) -> None:
    """`misdelivery` is the chance that Faust skips a record, and that it repeats one."""
    await until_first_ends(*(_allocate(log.pool(pool), chance, misdelivery) for pool in log.pools))


async def _allocate(log: MemoryLog, chance: Random, misdelivery: float) -> None:
    allocator = Allocator(log)
    await allocator.follower.resume()

    async def deliver_as_faust_may() -> None:
        async with aclosing(log.history.read(await log.history.end())) as entries:
            async for entry in entries:
                if chance.random() >= misdelivery:
                    await allocator.follower.advance(entry)
                if chance.random() < misdelivery:
                    await allocator.follower.advance(chance.choice(log.partition.history))

    await until_first_ends(deliver_as_faust_may(), allocator.own())
