"""A last small story, which shows that binds, evictions and timers all work again."""

import asyncio
from collections.abc import Callable

from testbed.faults.referee import Violation
from testbed.faults.store import merged, node_of
from testbed.faults.workload import labelled
from testbed.faults.world import SETTLE_LIMIT_S, World
from testbed.manifests import node, pod
from testbed.sharing import queue

MIN_RUNTIME_S = 5
# Past a role's longest pause between two attempts at a server.
TIMER_SLACK_S = 15


async def probe(world: World, pool: str) -> None:
    """A pod is preempted once its minimum runtime is over. The referee sees if it is sooner."""

    def submit(name: str, priority: int) -> None:
        manifest = pod(name, gpus=0, priority=priority, nodeSelector={"probe": "yes"})
        world.create(merged(manifest, labelled(pool, "probe")))

    runtime = f"{MIN_RUNTIME_S}s"
    own_queue = queue("probe", preemptMinRuntime=runtime, reclaimMinRuntime=runtime)
    own_node = node("probe", gpus=0, cpu="1", labels={"probe": "yes"})
    world.create(merged(own_queue, labelled(pool)), merged(own_node, labelled(pool)))
    world.cluster.exit_s["first"] = 0.1
    submit("first", 10)
    # A standby with no Lease takes over only after a long silence.
    await _until(lambda: world.referee.binds["first"], SETTLE_LIMIT_S, "a new pod is not bound")
    submit("second", 90)
    await _until(
        lambda: node_of(world.store.pods["second"]),
        MIN_RUNTIME_S + TIMER_SLACK_S,
        f"a minimum runtime of {runtime} has not ended",
    )


async def _until(done: Callable[[], object], limit_s: int, complaint: str) -> None:
    for _ in range(limit_s * 4):
        if done():
            return
        await asyncio.sleep(0.25)
    raise Violation(f"after {limit_s} s without faults, {complaint}")
