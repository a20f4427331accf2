"""The core alone, on a made-up cluster: a backlog, one new pod, and memory under churn.

    uv run python -m benchmarks.core

Each measure runs in a process of its own, which collects garbage as `headrace run` does.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from os import getpid

from benchmarks import machine
from benchmarks.clusters import GPUS_PER_NODE, Cluster
from headrace.cli.collector import collect_seldom
from headrace.core.decide import decide
from headrace.log.interface import Message
from headrace_schemas import BindPod, Pod, Policy

QUEUES = 100
PODS_PER_NODE = 10
UNFIT_PER_NODE = 2
ARRIVALS = 200
ARRIVAL_GAP_MS = 50
DENSE_PODS_PER_NODE = 30
CHURN_PER_HOUR = 0.04
HOUR_MS = 3_600_000

Row = tuple[str, str]


def backlog(nodes: int, policy: Policy) -> list[Row]:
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
    return [
        (f"{subject}, deciding", f"{placed / deciding_s:,.0f}"),
        (f"{subject}, deciding and folding", f"{placed / (deciding_s + folding_s):,.0f}"),
    ]


def one_new_pod(nodes: int, policy: Policy, unfit: str) -> list[Row]:
    """The pods that wait are larger than any node, or would fit one if it were empty."""
    cluster, running = Cluster(nodes, QUEUES, policy), nodes * PODS_PER_NODE
    simulation, state = cluster.simulation, cluster.state
    if unfit == "too large":
        simulation.create(cluster.mixed_pods(running))
    else:
        # Eight of each node's ten pods have a GPU each.
        simulation.create(
            cluster.pod(int(i % PODS_PER_NODE < GPUS_PER_NODE)) for i in range(running)
        )
    simulation.schedule()
    cards = GPUS_PER_NODE * (2 if unfit == "too large" else 1)
    waiting = nodes * UNFIT_PER_NODE
    simulation.create(cluster.pod(cards, cpu=1000 + i % 3 * 1000) for i in range(waiting))
    simulation.schedule()
    spent_ms = []
    for _ in range(ARRIVALS):
        simulation.now_ms += ARRIVAL_GAP_MS
        simulation.create([pod := cluster.pod(0)])
        started = time.process_time()
        decision = decide(state)
        spent_ms.append(1000 * (time.process_time() - started))
        simulation.append(Message.of(decision))
        if state.pods[pod.key].node is None:
            raise SystemExit(f"{pod.key} was not placed")
        simulation.schedule()
    pending = sum(pod.stage == "pending" for pod in state.pods.values())
    figures = statistics.median(spent_ms), statistics.mean(spent_ms), max(spent_ms)
    return [
        (
            f"One new pod, {running:,} running, {pending:,} {unfit}: ms, median / mean / most",
            " / ".join(f"{each:.1f}" for each in figures),
        )
    ]


def memory(nodes: int, policy: Policy) -> list[Row]:
    cluster, chance = Cluster(nodes, QUEUES, policy), random.Random(0)
    simulation, live = cluster.simulation, list[Pod]()

    def arrive(number: int) -> None:
        for start in range(0, number, 1000):
            # A fifth of a GPU each on average, so that all of them fit.
            pods = [cluster.pod(int(i % 5 == 0)) for i in range(start, min(number, start + 1000))]
            simulation.create(pods)
            simulation.schedule()
            live.extend(
                Pod.model_construct(namespace=p.namespace, name=p.name, uid=p.uid) for p in pods
            )

    arrive(nodes * DENSE_PODS_PER_NODE)
    resident = [machine.resident_mib([getpid()])]
    for _ in range(24):
        simulation.now_ms += HOUR_MS
        chance.shuffle(live)
        leaving = int(len(live) * CHURN_PER_HOUR)
        simulation.delete(live.pop() for _ in range(leaving))
        arrive(leaving)
        resident.append(machine.resident_mib([getpid()]))
    bound = sum(pod.stage == "bound" for pod in cluster.state.pods.values())
    subject = f"{nodes:,} nodes, {bound:,} pods: MiB at 0, 12 and 24 hours of churn"
    return [(subject, " / ".join(f"{each:.0f}" for each in resident[::12]))]


def _alone(measure: Callable[..., list[Row]], *arguments: object) -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=collect_seldom) as process:
        for subject, result in process.submit(measure, *arguments).result():
            print(f"{subject}: {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--policy", default="binpack")
    arguments = parser.parse_args()
    nodes, policy = arguments.nodes, Policy(placement=arguments.policy)
    print(*machine.describe_host().values(), sep="\n")
    _alone(backlog, nodes, policy)
    for unfit in ("too large", "crowded out"):
        for size in (nodes, nodes // 10):
            _alone(one_new_pod, size, policy, unfit)
    _alone(memory, nodes, policy)


if __name__ == "__main__":
    main()
