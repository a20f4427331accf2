"""`headrace demo`"""

import asyncio
import os
import shlex
from itertools import count

from headrace.cli import logs
from headrace.cli.cluster_view import print_cluster
from headrace.cli.options import (
    ConfigOption,
    NewLogOption,
    Placement,
    PlacementOption,
    policy_from,
)
from headrace.cli.terminal import print_table, say
from headrace.clock import now_ms, timestamp
from headrace.errors import HeadraceError
from headrace.simulation.cluster import Simulation
from headrace.simulation.demo import RECLAIM_SCENE, SCENE_MS, SCENES, play_demo


def demo(
    log: NewLogOption = None,
    policy: PlacementOption = Placement.BINPACK,
    config: ConfigOption = None,
) -> None:
    """Schedule a simulated cluster, and leave its log to explore."""
    start_ms = (now_ms() // SCENE_MS - SCENES) * SCENE_MS
    simulation = Simulation(policy_from(policy), start_ms, keep_log=True)
    played = list(play_demo(simulation))
    scenes = [
        (
            timestamp(scene.time_ms)[11:16],
            scene.story,
            *map(str, (len(scene.binds), scene.evicted, scene.waiting, scene.pending)),
        )
        for scene in played
    ]
    log = _unused_path() if log is None else log
    asyncio.run(logs.record(log, simulation.log))
    print_table("What happened", ("UTC", "Event", "Bound", "Evicted", "Waiting", "Pending"), scenes)
    print_cluster(simulation.state)
    say(f"The log holds {len(simulation.log)} records. Explore it:", "bold")
    waiting = max(key for key, pod in simulation.state.pods.items() if pod.stage == "pending")
    reclaim = f"state --at {played[RECLAIM_SCENE].offset}"
    for command in ("events", reclaim, "queues", f"explain {waiting}", "replay", "audit"):
        say(f"  headrace {command} --log {shlex.quote(log)}")


def _unused_path() -> str:
    if not os.access(os.curdir, os.W_OK):
        raise HeadraceError(
            "this folder is read-only, so the demo cannot leave its log here",
            "Run it in another, or give --log a file elsewhere.",
        )
    names = (f"headrace-demo{f'-{n}' if n > 1 else ''}.db" for n in count(1))
    return next(name for name in names if not os.path.lexists(name))
