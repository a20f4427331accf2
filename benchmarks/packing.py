"""How much of the GPUs a policy gets used, against the published figures of FGD.

    uv run python -m benchmarks.packing TRACES --plot docs/packing.svg

TRACES is the folder of the `openb` files. Each run is `headrace simulate --fill --demand 130` in a
process of its own, one to a core. The figures are worked out again from its placements.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.fgd import DEMANDS, PUBLISHED
from benchmarks.packing_referee import CARD, FoulError, allocation_at_demand, rows_by
from headrace.simulation.plots import draw_fill
from headrace.simulation.trace import read_pods, resample
from headrace_schemas.events import Placement

NODE_LIST = "openb_node_list_gpu_node.csv"
# The command rounds to hundredths.
TOLERANCE = 0.006

Curve = dict[int, float]


@dataclass(frozen=True)
class Fill:
    trace: str
    policy: str
    seed: int


def pod_list(folder: Path, trace: str) -> Path:
    return folder / f"openb_pod_list_{trace}.csv"


def measure(folder: Path, fill: Fill) -> tuple[Curve, float]:
    """Allocation by demand, and the seconds that the command took from start to exit."""
    pods_file = pod_list(folder, fill.trace)
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "placements.csv")
        command = [sys.executable, "-m", "headrace", "simulate", "--fill", "--json"]
        command += ["--nodes", folder / NODE_LIST, "--pods", pods_file, "--placements", output]
        command += [f"--policy={fill.policy}", f"--seed={fill.seed}", f"--demand={DEMANDS[-1]}"]
        started = time.perf_counter()
        reported = json.loads(subprocess.check_output(command))["allocation_at_demand"]
        seconds, placements = time.perf_counter() - started, rows_by(output, "pod")
    nodes, pods = rows_by(folder / NODE_LIST, "sn"), rows_by(pods_file, "name")
    target = CARD * sum(int(node["gpu"]) for node in nodes.values()) * DEMANDS[-1] // 100
    names = (pod.name for pod in resample(read_pods(pods_file), fill.seed, target))
    arrivals = ((name, pods[name.partition("-copy-")[0]]) for name in names)
    try:
        curve = allocation_at_demand(nodes, arrivals, placements)
    except FoulError as foul:
        raise SystemExit(f"{fill}: {foul}") from None
    if any(abs(curve[demand] - reported[str(demand)]) > TOLERANCE for demand in curve):
        raise SystemExit(f"{fill}: the command's figures are not those of its placements")
    print(f"{fill}: {curve[DEMANDS[-1]]:.2f}% in {seconds:.1f} s", file=sys.stderr)
    return curve, seconds


def mean_curve(results: dict[Fill, tuple[Curve, float]], trace: str, policy: str) -> Curve:
    curves = [c for fill, (c, _) in results.items() if (fill.trace, fill.policy) == (trace, policy)]
    shared = sorted(set.intersection(*map(set, curves)))
    return {demand: fmean(curve[demand] for curve in curves) for demand in shared}


def table(curves: dict[str, Curve], policy: str) -> Table:
    headings = (f"{name} {demand}%" for demand in DEMANDS for name in (policy, "FGD", "Gain"))
    result, rows = Table("Trace", *headings, box=box.MARKDOWN), {}
    for trace, curve in curves.items():
        pairs = zip((curve[demand] for demand in DEMANDS), PUBLISHED[trace], strict=True)
        rows[trace] = [each for ours, theirs in pairs for each in (ours, theirs, ours - theirs)]
    rows["Mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    for name, figures in rows.items():
        result.add_row(name, *map(format, figures, (".2f", ".2f", "+.2f") * len(DEMANDS)))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="TRACES")
    parser.add_argument("--traces", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 43, 44])
    parser.add_argument("--policy", choices=get_args(Placement), default="value")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--plot", type=Path, help="draw the first trace, under every policy")
    arguments = parser.parse_args()
    traces, policy, seeds = arguments.traces, arguments.policy, arguments.seeds
    fills = [Fill(trace, policy, seed) for trace in traces for seed in seeds]
    rivals = [each for each in get_args(Placement) if arguments.plot and each != policy]
    fills += [Fill(traces[0], rival, seed) for rival in rivals for seed in seeds]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = dict(zip(fills, pool.map(partial(measure, arguments.folder), fills), strict=True))

    seconds = [spent for fill, (_, spent) in results.items() if fill.policy == policy]
    print(*machine.describe_host().values(), sep="\n")
    print(f"GPUs allocated at each demand, in percent, as the mean of the seeds {seeds}.")
    print(f"A run took {min(seconds):.1f} to {max(seconds):.1f} s, {arguments.jobs} at a time.")
    Console(width=120).print(table({t: mean_curve(results, t, policy) for t in traces}, policy))
    if arguments.plot:
        curves = {each: mean_curve(results, traces[0], each) for each in (policy, *rivals)}
        published = {"FGD, published": dict(zip(DEMANDS, PUBLISHED[traces[0]], strict=True))}
        draw_fill(arguments.plot, f"The {traces[0]} trace", curves | published)


if __name__ == "__main__":
    main()
