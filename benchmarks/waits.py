"""How long pods wait under `value` and under `binpack`, where pods also leave.

    uv run python -m benchmarks.waits TRACES

Traces run at their recorded times on a few of their nodes, drawn anew for each seed, so that pods
have to wait. Gangs come from the made-up workload, with its queues and evictions.
"""

import argparse
import os
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.packing import NODE_LIST, pod_list
from headrace.log.interface import Message
from headrace.simulation.cluster import Simulation
from headrace.simulation.runs import percentile, timed
from headrace.simulation.trace import read_nodes, read_pods
from headrace_schemas import EventBatch, Policy, decode_record
from headrace_schemas.events import BindSucceeded, EvictionSucceeded, ObjectDeleted, ObjectUpserted
from headrace_schemas.objects import Pod
from testbed.workload.history import generate

POLICIES = ("binpack", "value")
TIMED_TRACES = (("default", 32), ("default", 48), ("gpushare60", 32))
GANG_NODES = 20
GANG_EVENTS = 8_000

Figures = dict[str, float]


def timed_trace(folder: Path, trace: str, gpus: int, policy: str, seed: int) -> Figures:
    everything, nodes = read_nodes(folder / NODE_LIST), []
    for node in random.Random(seed).sample(everything, len(everything)):
        if sum(len(each.cards) for each in (*nodes, node)) <= gpus:
            nodes.append(node)
    pods = read_pods(pod_list(folder, trace))
    simulation = Simulation(Policy(placement=policy, evictions=False))
    run = timed(simulation, nodes, pods, lambda done, total: None)
    started = {bind.pod.partition("/")[2] for bind in run.binds}
    large = [pod for pod in pods if pod.needs.gpus and pod.needs.gpus.count > 1]
    return {
        "Mean time pending, s": run.figures["mean_pending_s"],
        "Wait p95, s": run.figures["wait_p95_s"],
        "Pods never started": run.figures["unplaced"],
        "Of those, with several GPUs": sum(pod.name not in started for pod in large),
        "Mean allocation, %": run.figures["mean_allocation_percent"],
    }


def gangs(policy: str, seed: int) -> Figures:
    """A pod that gives up counts for the time that it waited."""
    waiting: dict[str, Pod] = {}
    waits_s: dict[bool, list[int]] = {True: [], False: []}
    gave_up = evictions = 0

    def listen(message: Message) -> None:
        nonlocal gave_up, evictions
        record = decode_record(message.value)
        for event in record.events if isinstance(record, EventBatch) else ():
            match event:
                case ObjectUpserted(object=Pod(node=None, phase="Pending", terminating=False)):
                    waiting[event.object.key] = event.object
                case BindSucceeded(pod=key) | ObjectDeleted(kind="Pod", key=key) if key in waiting:
                    pod = waiting.pop(key)
                    in_gang = pod.membership.group is not None
                    waits_s[in_gang].append((record.time_ms - pod.created_ms) // 1000)
                    gave_up += in_gang and isinstance(event, ObjectDeleted)
                case EvictionSucceeded():
                    evictions += 1

    generate(
        listen, seed=seed, nodes=GANG_NODES, events=GANG_EVENTS, policy=Policy(placement=policy)
    )
    return {
        "Gang pods' mean wait, s": fmean(waits_s[True]),
        "Gang pods' wait p95, s": percentile(waits_s[True], 95),
        "Gang pods that gave up": gave_up,
        "Other pods' mean wait, s": fmean(waits_s[False]),
        "Evictions": evictions,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="TRACES")
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 43, 44])
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    cases = {
        f"{trace}, {gpus} GPUs": partial(timed_trace, arguments.folder, trace, gpus)
        for trace, gpus in TIMED_TRACES
    } | {f"Gangs, {GANG_NODES} nodes": partial(gangs)}
    table = Table("Case", "Figure", *POLICIES, box=box.MARKDOWN)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        started = {
            name: [[pool.submit(case, each, seed) for seed in arguments.seeds] for each in POLICIES]
            for name, case in cases.items()
        }
        for name, by_policy in started.items():
            results = [[future.result() for future in seeds] for seeds in by_policy]
            for figure in results[0][0]:
                means = (fmean(each[figure] for each in seeds) for seeds in results)
                table.add_row(name, figure, *(f"{mean:,.1f}" for mean in means))
    print(*machine.describe_host().values(), sep="\n")
    print(f"The mean of the seeds {arguments.seeds}.")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
