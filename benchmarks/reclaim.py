"""How long one decision takes when a large gang reclaims on a full cluster.

    uv run python -m benchmarks.reclaim

Every GPU runs a one-GPU job of a queue that is over its quota. The jobs' ages are shuffled over
the nodes, so the victims that come first in order never make up a free node by luck.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from benchmarks import machine
from headrace.core.decide import decide
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace_schemas import Card, GpuRequest, Needs, Node, Pod, Policy
from headrace_schemas.commands import EvictPod
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes
from headrace_schemas.queues import Allowance, Queue

GPUS_PER_NODE = 8
GROUPS = "PodGroup.scheduling.run.ai"


class Timing(NamedTuple):
    decide_s: float
    fold_s: float
    size_bytes: int


def queue(name: str, quota_gpus: int) -> Queue:
    free = Allowance(quota=-1, limit=-1, weight_milli=1000)
    gpu = Allowance(quota=quota_gpus * 1000, limit=-1, weight_milli=1000)
    return Queue(name=name, uid=name, gpu=gpu, cpu=free, memory=free)


def pod(name: str, gpus: int, membership: Membership, node: str | None = None, age: int = 0) -> Pod:
    return Pod(
        namespace="default",
        name=name,
        uid=name.rjust(36, "0"),
        created_ms=age,
        scheduler_name="headrace",
        node=node,
        needs=Needs(
            requests={"cpu": 4000 * gpus, "memory": gpus << 35}, gpus=GpuRequest(count=gpus)
        ),
        membership=membership,
    )


def full_cluster(nodes: int, gang_gpus: int, pod_gpus: int, seed: int) -> Simulation:
    simulation, gpus = Simulation(Policy()), nodes * GPUS_PER_NODE
    room = {"cpu": 96_000, "memory": 1 << 40, "pods": 110}
    cards = (Card(),) * GPUS_PER_NODE
    simulation.create([queue("borrower", gpus - gang_gpus), queue("owner", gang_gpus)])
    simulation.create(
        Node(name=f"n{i}", uid=f"n{i}", allocatable=room, cards=cards) for i in range(nodes)
    )
    borrows = Membership(wishes=Wishes(queue="borrower"))
    ages = random.Random(seed).sample(range(gpus), gpus)
    simulation.create(
        pod(f"small-{i}", 1, borrows, f"n{i % nodes}", age) for i, age in enumerate(ages)
    )
    size, wishes = gang_gpus // pod_gpus, Wishes(queue="owner")
    named = {"namespace": "default", "name": "gang", "uid": "gang", "source": GROUPS}
    member = Membership(group=Reference(collection=GROUPS, name="gang"))
    simulation.create([PodGroup(**named, min_member=size, wishes=wishes)])
    simulation.create(pod(f"gang-{i}", pod_gpus, member) for i in range(size))
    return simulation


def measure(nodes: int, gang_gpus: int, pod_gpus: int, seed: int) -> Timing:
    """With cold caches: it is the state's first decision."""
    simulation = full_cluster(nodes, gang_gpus, pod_gpus, seed)
    started = time.perf_counter()
    decision = decide(simulation.state)
    decided = time.perf_counter()
    assert decision is not None
    message = Message.of(decision)
    commands = simulation.append(message).commands
    folded = time.perf_counter()
    evicted = sum(isinstance(command, EvictPod) for command in commands)
    held = sum(each.shape.gpu_milli for each in simulation.state.pods.values() if each.held) // 1000
    if not evicted == held == gang_gpus:
        raise SystemExit(f"{evicted} evicted and {held} GPUs held, for a gang of {gang_gpus}")
    return Timing(decided - started, folded - decided, len(message.value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 250, 500, 1000])
    parser.add_argument("--gang-gpus", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    table = Table("Gang", "Nodes", "Decide ms, median (range)", "Fold ms", "Record KiB", box=None)
    for pod_gpus in (1, GPUS_PER_NODE):
        for nodes in arguments.nodes:
            seeds = range(arguments.rounds)
            timings = [measure(nodes, arguments.gang_gpus, pod_gpus, seed) for seed in seeds]
            spent_ms = [1000 * timing.decide_s for timing in timings]
            table.add_row(
                f"{arguments.gang_gpus // pod_gpus} pods of {pod_gpus}",
                str(nodes),
                f"{statistics.median(spent_ms):.0f} ({min(spent_ms):.0f}-{max(spent_ms):.0f})",
                f"{1000 * statistics.median(timing.fold_s for timing in timings):.0f}",
                str(timings[0].size_bytes // 1024),
            )
    print(*machine.describe_host().values(), sep="\n")
    Console().print(table)


if __name__ == "__main__":
    main()
