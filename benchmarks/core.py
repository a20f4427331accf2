"""The core alone, on a made-up cluster: a backlog, one new pod, a restore, and memory under churn.

    uv run python -m benchmarks.core [backlog] [arrival] [restore] [memory]

Each table is made in a process of its own, which collects garbage as `headrace run` does.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from os import getpid

from benchmarks import machine
from benchmarks.clusters import GPUS_PER_NODE, Cluster
from headrace.cli.main import collect_seldom
from headrace.core.engine.decide import decide
from headrace.core.fork import fork
from headrace.core.snapshot import encode, restore
from headrace.log.interface import Message
from headrace_schemas import BindPod, Policy

QUEUES = 100
PODS_PER_NODE = 10
UNFIT_PER_NODE = 2
ARRIVALS = 200
ARRIVAL_GAP_MS = 50
DENSE_PODS_PER_NODE = 30
DENSE_GPUS_PER_NODE = 6
CHURN_PER_HOUR = 0.04
STEPS_PER_HOUR = 4
HOUR_MS = 3_600_000

Table = Callable[[int, Policy], Iterator[str]]


def backlog(nodes: int, policy: Policy) -> Iterator[str]:
    cluster, pods = Cluster(nodes, QUEUES, policy), nodes * PODS_PER_NODE
    cluster.simulation.create(cluster.mixed_pods(pods))
    deciding_s = folding_s = placed = 0
    while True:
        started = time.process_time()
        if (decision := decide(cluster.state)) is None:
            break
        message, decided = Message.of(decision), time.process_time()
        commands = cluster.simulation.append(message).commands
        folding_s += time.process_time() - decided
        deciding_s += decided - started
        placed += sum(isinstance(command, BindPod) for command in commands)
    if placed != pods:
        raise SystemExit(f"{placed} of {pods} pods were placed")
    subject = f"{nodes:,} nodes, {pods:,} pending: placements a CPU second"
    yield f"{subject}, deciding: {placed / deciding_s:,.0f}"
    yield f"{subject}, deciding and folding: {placed / (deciding_s + folding_s):,.0f}"


def arrival(nodes: int, policy: Policy) -> Iterator[str]:
    """Every GPU is in use. Those that wait are larger than any node, or need a whole one."""
    for size in (nodes // 10, nodes):
        cluster = Cluster(size, QUEUES, policy)
        cluster.fill(PODS_PER_NODE, GPUS_PER_NODE)
        for unfit, cards in (("too large", 2 * GPUS_PER_NODE), ("crowded out", GPUS_PER_NODE)):
            waiting = [cluster.pod(cards) for _ in range(size * UNFIT_PER_NODE)]
            cluster.simulation.create(waiting)
            cluster.simulation.schedule()
            spent_ms = list(_replace_one_at_a_time(cluster))
            if any(cluster.state.pods[pod.key].node for pod in waiting):
                raise SystemExit(f"a pod that was {unfit} was placed")
            cluster.simulation.delete(waiting)
            figures = statistics.median(spent_ms), statistics.mean(spent_ms), max(spent_ms)
            yield (
                f"One new pod, {len(cluster.state.pods):,} running, {len(waiting):,} {unfit}: "
                f"ms, median / mean / most: {' / '.join(f'{each:.1f}' for each in figures)}"
            )


def _replace_one_at_a_time(cluster: Cluster) -> Iterator[float]:
    """A pod leaves its GPU and a new one wants it. Yields the milliseconds spent deciding."""
    simulation, state = cluster.simulation, cluster.state
    running = [pod for pod in state.pods.values() if pod.cards]
    for leaving in random.Random(0).sample(running, min(ARRIVALS, len(running))):
        simulation.now_ms += ARRIVAL_GAP_MS
        (pod,) = cluster.replace([leaving])
        started = time.process_time()
        decision = decide(state)
        yield 1000 * (time.process_time() - started)
        simulation.append(Message.of(decision))
        if state.pods[pod.key].node is None:
            raise SystemExit(f"{pod.key} was not placed")
        simulation.schedule()


def restoring(nodes: int, policy: Policy) -> Iterator[str]:
    """What a takeover asks of the core, with one pod waiting."""
    cluster = Cluster(nodes, QUEUES, policy)
    cluster.fill(PODS_PER_NODE, DENSE_GPUS_PER_NODE)
    subject = f"{nodes:,} nodes, {len(cluster.state.pods):,} running: CPU seconds"
    cluster.simulation.create([cluster.pod(1)])
    started = time.process_time()
    fork(cluster.state)
    yield f"{subject} to fork the state: {time.process_time() - started:.2f}"
    started = time.process_time()
    lines = list(encode(cluster.state))
    yield f"{subject} to make a snapshot: {time.process_time() - started:.2f}"
    del cluster
    started = time.process_time()
    state = restore(lines)
    yield f"{subject} to restore it: {time.process_time() - started:.2f}"
    started = time.process_time()
    decision = decide(state)
    yield f"{subject} for the first decision: {time.process_time() - started:.2f}"
    if not (decision and decision.groups):
        raise SystemExit("the restored state placed nothing")


def memory(nodes: int, policy: Policy) -> Iterator[str]:
    """At each step some pods are replaced, and a node's labels change."""
    cluster, chance = Cluster(nodes, QUEUES, policy), random.Random(0)
    simulation, pods = cluster.simulation, cluster.state.pods
    cluster.fill(DENSE_PODS_PER_NODE, DENSE_GPUS_PER_NODE)
    for step in range(24 * STEPS_PER_HOUR + 1):
        if step:
            simulation.now_ms += HOUR_MS // STEPS_PER_HOUR
            node = chance.choice(cluster.nodes)
            simulation.create([node.model_copy(update={"labels": node.labels | {"at": str(step)}})])
            leaving = int(len(pods) * CHURN_PER_HOUR / STEPS_PER_HOUR)
            cluster.replace(chance.sample(list(pods.values()), leaving))
            simulation.schedule()
        if step % (6 * STEPS_PER_HOUR) == 0:
            bound = sum(pod.stage == "bound" for pod in pods.values())
            hours, resident = step // STEPS_PER_HOUR, machine.resident_mib([getpid()])
            yield f"{nodes:,} nodes, {bound:,} pods: MiB after {hours} h of churn: {resident:.0f}"


TABLES: dict[str, Table] = {
    "backlog": backlog,
    "arrival": arrival,
    "restore": restoring,
    "memory": memory,
}


def _print(name: str, nodes: int, policy: Policy) -> None:
    for row in TABLES[name](nodes, policy):
        print(row, flush=True)
    print(f"({name} took {time.process_time():.0f} CPU seconds)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="all, unless some are named")
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--policy", default="binpack")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"no table is called {min(unknown)}: choose from {', '.join(TABLES)}")
    print(*machine.describe_host().values(), sep="\n", flush=True)
    for name in arguments.tables or TABLES:
        with ProcessPoolExecutor(1, get_context("spawn"), initializer=collect_seldom) as process:
            process.submit(
                _print, name, arguments.nodes, Policy(placement=arguments.policy)
            ).result()


if __name__ == "__main__":
    main()
