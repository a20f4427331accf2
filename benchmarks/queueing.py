"""How long jobs wait on three of Microsoft's training clusters, against two textbook policies.

    uv run python -m benchmarks.queueing TRACES

`TRACES` is a folder with cluster02.csv, cluster03.csv and cluster06.csv, in the columns of
`simulate --jobs`. With no time limits the rival is first-fit, and with them EASY backfilling.
"""

import argparse
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from headrace.simulation.cluster import Simulation
from headrace.simulation.jobs import TraceJob, queued, read_jobs
from headrace_schemas import Card, Node, Policy
from headrace_schemas.events import DEFAULT_PLACEMENT

NODES = {"cluster02": 16, "cluster03": 26, "cluster06": 16}
CARDS = 8
LIMIT_STEP_S = 900

Starts = dict[str, int]


def with_limits(jobs: Sequence[TraceJob], looseness: float, seed: int) -> Iterator[TraceJob]:
    """From the run time to so many times that, in whole quarter hours."""
    chance = random.Random(seed)
    for job in jobs:
        steps = math.ceil(job.duration_s * chance.uniform(1, looseness) / LIMIT_STEP_S)
        yield replace(job, limit_s=steps * LIMIT_STEP_S)


def taken_by(job: TraceJob, free: Sequence[int]) -> list[int] | None:
    """By node, if each pod goes to the fullest one that it fits."""
    taken = [0] * len(free)
    for gpus in job.pod_gpus:
        left = [(room - taken[node], node) for node, room in enumerate(free)]
        if (best := min((each for each in left if each[0] >= gpus), default=None)) is None:
            return None
        taken[best[1]] += gpus
    return taken


def less(free: Sequence[int], taken: Sequence[int], times: int = 1) -> list[int]:
    return [room - times * gpus for room, gpus in zip(free, taken, strict=True)]


class Textbook:
    """In order of arrival, whatever fits. With limits, nobody may delay the first that waits."""

    def __init__(self, nodes: int) -> None:
        self.free, self.starts = [CARDS] * nodes, Starts()
        self.running: dict[TraceJob, list[int]] = {}

    def run(self, jobs: Sequence[TraceJob]) -> Starts:
        coming, waiting = sorted(jobs, key=lambda job: job.submitted_s)[::-1], list[TraceJob]()
        while coming or self.running:
            ends = {job: self.starts[job.name] + job.duration_s for job in self.running}
            now_s = min([*ends.values(), *(job.submitted_s for job in coming[-1:])])
            for job in (job for job, end_s in ends.items() if end_s == now_s):
                self.free = less(self.free, self.running.pop(job), -1)
            while coming and coming[-1].submitted_s == now_s:
                waiting.append(coming.pop())
            self._start(waiting, now_s)
            waiting = [job for job in waiting if job.name not in self.starts]
        return self.starts

    def _start(self, waiting: list[TraceJob], now_s: int) -> None:
        promised_s, spare, misfits = math.inf, self.free, set()
        for job in waiting if any(self.free) else ():
            is_late = now_s + (job.limit_s or 0) > promised_s
            if (job.pod_gpus, is_late) in misfits:
                continue
            usable = list(map(min, self.free, spare)) if is_late else self.free
            if (taken := taken_by(job, usable)) is None:
                misfits.add((job.pod_gpus, is_late))
                if job.limit_s and promised_s == math.inf:
                    promised_s, spare = self._promise(job)
                continue
            self.free, spare = less(self.free, taken), less(spare, taken, is_late)
            self.running[job], self.starts[job.name] = taken, now_s

    def _promise(self, job: TraceJob) -> tuple[int, list[int]]:
        """When limits will have made room for it, and what it will leave."""
        free = self.free
        ends = ((self.starts[j.name] + (j.limit_s or 0), j.name, j) for j in self.running)
        for end_s, _, other in sorted(ends):
            if taken := taken_by(job, free := less(free, self.running[other], -1)):
                return end_s, less(free, taken)
        raise AssertionError(f"{job.name} is larger than the cluster")


def waits_h(jobs: Sequence[TraceJob], starts: Starts) -> tuple[float, float, float]:
    waits = {job: (starts[job.name] - job.submitted_s) / 3600 for job in jobs}
    of_gangs = [hours for job, hours in waits.items() if len(job.pod_gpus) > 1]
    return fmean(waits.values()), fmean(of_gangs), max(waits.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="TRACES")
    parser.add_argument("--more-nodes", type=int, default=0)
    parser.add_argument("--looseness", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0, help="Of the limits.")
    parser.add_argument("--limits", choices=("no", "yes"), nargs="+", default=["no", "yes"])
    arguments = parser.parse_args()
    table = Table("Limits", "Trace", "Headrace", "Rival", "Lost GPU-h", "CPU s", box=box.MARKDOWN)
    for limits in arguments.limits:
        ratios = []
        for trace, count in NODES.items():
            cards = (Card(),) * CARDS
            names = [f"n{index:02}" for index in range(count + arguments.more_nodes)]
            nodes = [Node(name=n, uid=n, allocatable={"pods": 110}, cards=cards) for n in names]
            jobs = read_jobs(arguments.folder / f"{trace}.csv", nodes)
            if limits == "yes":
                jobs = list(with_limits(jobs, arguments.looseness, arguments.seed))
            began_s = time.process_time()
            run, schedule = queued(
                Simulation(Policy(placement=DEFAULT_PLACEMENT)),
                nodes,
                jobs,
                lambda done, total: None,
            )
            cpu_s, lost = time.process_time() - began_s, run.figures["lost_gpu_hours"]
            ours = waits_h(jobs, {each.job: each.start for each in schedule})
            theirs = waits_h(jobs, Textbook(len(nodes)).run(jobs))
            ratios.append([a / b for a, b in zip(ours, theirs, strict=True)])
            shown = (" / ".join(f"{hours:.1f}" for hours in each) for each in (ours, theirs))
            table.add_row(limits, trace, *shown, f"{lost:g}", f"{cpu_s:.0f}")
        means = " / ".join(f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True))
        table.add_row(limits, "Ratio", means)
    print(*machine.describe_host().values(), sep="\n")
    print("Hours of waiting, as the mean / the gangs' mean / the longest.")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
