"""How long decisions take on a full cluster, when one large gang reclaims, and when many jobs do.

    uv run python -m benchmarks.reclaim

Every GPU runs a one-GPU job. The jobs' ages are shuffled over the nodes, so the victims that come
first in order never make up a free node by luck. The gang takes from one queue that is over its
quota. The many jobs need a node each, and wait in every team of a tree whose use is uneven.
"""

import argparse
import random
import statistics
import time
from typing import NamedTuple

from benchmarks import machine
from benchmarks.clusters import GPUS_PER_NODE, Cluster
from headrace.cli.main import collect_seldom
from headrace.core.engine.decide import decide
from headrace.core.engine.demand import queue_tree
from headrace.kube.objects.pod_groups import KAI
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import gpu_queue
from headrace_schemas import Card, GpuRequest, Needs, Node, Pod, Policy
from headrace_schemas.commands import EvictPod
from headrace_schemas.groups import Membership, PodGroup, Reference, Wishes

QUEUES = 100
WAITING_PER_NODE = 0.6
# A team's use is drawn between these, against its quota, and then scaled to fill the cluster.
LEAST_USE, MOST_USE = 0.4, 1.6
DECISIONS_PER_LINE = 10


class Timing(NamedTuple):
    decide_s: float
    fold_s: float
    size_bytes: int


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
    simulation.create(
        [gpu_queue("borrower", (gpus - gang_gpus) * 1000), gpu_queue("owner", gang_gpus * 1000)]
    )
    simulation.create(
        Node(name=f"n{i}", uid=f"n{i}", allocatable=room, cards=cards) for i in range(nodes)
    )
    borrows = Membership(wishes=Wishes(queue="borrower"))
    ages = random.Random(seed).sample(range(gpus), gpus)
    simulation.create(
        pod(f"small-{i}", 1, borrows, f"n{i % nodes}", age) for i, age in enumerate(ages)
    )
    size, wishes = gang_gpus // pod_gpus, Wishes(queue="owner")
    named = {"namespace": "default", "name": "gang", "uid": "gang", "source": KAI}
    member = Membership(group=Reference(collection=KAI, name="gang"))
    simulation.create([PodGroup(**named, min_member=size, wishes=wishes)])
    simulation.create(pod(f"gang-{i}", pod_gpus, member) for i in range(size))
    return simulation


def measure(nodes: int, gang_gpus: int, pod_gpus: int, seed: int) -> Timing:
    """With cold caches: it is the state's first decision."""
    simulation = full_cluster(nodes, gang_gpus, pod_gpus, seed)
    started = time.process_time()
    decision = decide(simulation.state)
    decided = time.process_time()
    assert decision is not None
    commands = simulation.append_decision(decision).commands
    folded = time.process_time()
    evicted = sum(isinstance(command, EvictPod) for command in commands)
    held = (
        sum(each.shape.gpu_milli for each in simulation.state.pods.values() if each.nominated)
        // 1000
    )
    if not evicted == held == gang_gpus:
        raise SystemExit(f"{evicted} evicted and {held} GPUs held, for a gang of {gang_gpus}")
    return Timing(decided - started, folded - decided, len(decision.encode()))


def one_gang(nodes: int, gang_gpus: int, pod_gpus: int, rounds: int) -> None:
    timings = [measure(nodes, gang_gpus, pod_gpus, seed) for seed in range(rounds)]
    spent_ms = [1000 * timing.decide_s for timing in timings]
    print(
        f"A gang of {gang_gpus // pod_gpus} pods of {pod_gpus}, {nodes:,} nodes: "
        f"decide {statistics.median(spent_ms):.0f} ms ({min(spent_ms):.0f}-{max(spent_ms):.0f}), "
        f"fold {1000 * statistics.median(timing.fold_s for timing in timings):.0f} ms, "
        f"{timings[0].size_bytes // 1024} KiB",
        flush=True,
    )


def uneven_cluster(nodes: int) -> Simulation:
    cluster, chance = Cluster(nodes, QUEUES, Policy()), random.Random(0)
    state, gpus = cluster.state, nodes * GPUS_PER_NODE
    teams = [name for name, each in queue_tree(state).queues.items() if not each.children]
    owners = chance.choices(teams, [chance.uniform(LEAST_USE, MOST_USE) for _ in teams], k=gpus)
    members = {team: Membership(wishes=Wishes(queue=team)) for team in teams}
    names, ages = sorted(state.nodes), chance.sample(range(gpus), gpus)
    cluster.simulation.create(
        pod(f"small-{i}", 1, members[team], names[i % nodes], ages[i])
        for i, team in enumerate(owners)
    )
    cluster.simulation.create(
        pod(f"large-{i}", GPUS_PER_NODE, members[teams[i % len(teams)]], age=gpus + i)
        for i in range(int(nodes * WAITING_PER_NODE))
    )
    return cluster.simulation


def many_jobs(nodes: int) -> None:
    """The victims never leave, so every decision also pays for all the nominations."""
    simulation, spent_s, evicted = uneven_cluster(nodes), list[float](), 0
    state, subject = simulation.state, f"Many jobs, {nodes:,} nodes"
    while True:
        started = time.process_time()
        decision = decide(state)
        spent_s.append(time.process_time() - started)
        if decision is None:
            break
        commands = simulation.append_decision(decision).commands
        evicted += sum(isinstance(command, EvictPod) for command in commands)
        if len(spent_s) % DECISIONS_PER_LINE == 1:
            print(f"  decision {len(spent_s)}: {spent_s[-1]:.2f} s, {evicted:,} gone", flush=True)
    held = len(state.job_index.nominated)
    if not held or evicted != held * GPUS_PER_NODE or state.unreported:
        raise SystemExit(f"{evicted} evicted for {held} pods; {len(state.unreported)} lack reasons")
    if (rest := decide(state, whole_cycle=True)) and rest.groups:
        raise SystemExit(f"{len(rest.groups)} reclaims are still due")
    print(
        f"{subject}: first decision {spent_s[0]:.2f} s, longest {max(spent_s):.2f} s; {held:,} "
        f"nodes reclaimed and no more due after {len(spent_s) - 1} decisions, {sum(spent_s):.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[100, 1000], help="for the gang")
    parser.add_argument("--gang-gpus", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--many-nodes", type=int, nargs="*", default=[5000], help="for many jobs")
    arguments = parser.parse_args()
    collect_seldom()
    print(*machine.describe_host().values(), "Times are CPU time.", sep="\n", flush=True)
    for pod_gpus in (1, GPUS_PER_NODE):
        for nodes in arguments.nodes:
            one_gang(nodes, arguments.gang_gpus, pod_gpus, arguments.rounds)
    for nodes in arguments.many_nodes:
        many_jobs(nodes)


if __name__ == "__main__":
    main()
