"""The demo's day, for people."""

import shlex
from collections.abc import Iterator, Sequence

from rich.text import Text

from headrace.cli.terminal import print_table, say, styled
from headrace.cli.views.cluster import print_nodes
from headrace.cli.views.queues import CLUSTER_SCALES, print_queues
from headrace.clock import timestamp
from headrace.core.rows import queue_rows
from headrace.core.state import ClusterState
from headrace.simulation.demo import Scene
from headrace_schemas.commands import EvictPod


def print_demo(scenes: Sequence[Scene], state: ClusterState, log: str) -> None:
    print_table("A day in a simulated cluster", ("UTC", "What happened"), map(_cells, scenes))
    print_nodes(state)
    print_queues(queue_rows(state), CLUSTER_SCALES[:1])
    say(f"The log holds {state.chain.offset + 1} records. Explore it:", "bold")
    for command in _worth_trying(scenes, state):
        say(f"  headrace {command} --log {shlex.quote(log)}")


def _cells(scene: Scene) -> tuple[str, Text]:
    lines = [styled(scene.job.story, "bold"), *(styled(f"→ {each}", "") for each in scene.outcome)]
    return timestamp(scene.time_ms)[11:16], Text("\n").join(lines)


def _worth_trying(scenes: Sequence[Scene], state: ClusterState) -> Iterator[str]:
    evictions = [
        (offset, command.pod)
        for scene in scenes
        for offset, command in scene.commands
        if isinstance(command, EvictPod)
    ]
    yield "ui"
    pending = {key for key, pod in state.pods.items() if pod.stage == "pending"}
    # One that was evicted first has the most to tell.
    if telling := pending.intersection(pod for _, pod in evictions) or pending:
        yield f"explain {max(telling)}"
    if evictions:
        yield f"state --at {evictions[0][0]}"
    other = "binpack" if state.policy.placement == "spread" else "spread"
    yield from (f"what-if --policy {other}", "replay", "audit")
