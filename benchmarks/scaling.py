"""What `plan` costs for each kind of constraint, claim and queue tree, at two sizes.

    uv run python -m benchmarks.scaling [--nodes 200] [CASE ...]

Each case in `scaling_cases.py` is written to a file, and is then read and planned in this process.
Reading is timed apart, since it would hide a part of planning that grows faster than its input.
"""

import argparse
import gc
import json
import statistics
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import machine
from benchmarks.scaling_cases import CASES, NOW_MS
from headrace.cli.main import collect_seldom
from headrace.manifests.cluster import read_cluster
from headrace.simulation.plan import make_plan
from headrace_schemas import Policy
from headrace_schemas.objects import AnyObject

GROWTH, MOST_COST = 10, 15
# The smaller size is the less steady, and costs little to repeat.
SMALL_ROUNDS = 3
# A machine's speed drifts. A case that seems to pass the bound is measured again, at both sizes.
MOST_ROUNDS = 3
# Every case has whole racks, and at least two of them.
NODES_STEP = 20


class Timing(NamedTuple):
    read_s: float
    plan_s: float
    outcomes: Counter[str]
    digest: str
    """Of the whole plan, to compare it with another commit's."""


def objects_of(case: str, nodes: int) -> tuple[list[AnyObject], float]:
    """With the CPU seconds that reading them took."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "cluster.json")
        file.write_text(json.dumps(list(CASES[case].manifests(nodes))))
        gc.collect()
        started = time.process_time()
        read = read_cluster([str(file)], NOW_MS)
        read_s = time.process_time() - started
    if read.problems:
        raise SystemExit(f"{case}: {read.problems[0]}")
    return read.objects, read_s


def measure(case: str, nodes: int) -> Timing:
    objects, read_s = objects_of(case, nodes)
    gc.collect()
    started = time.process_time()
    plan = make_plan(objects, Policy(), NOW_MS)
    plan_s = time.process_time() - started
    outcomes = Counter(pod.outcome for pod in plan.pods.values())
    if outcomes.keys() != CASES[case].outcomes:
        raise SystemExit(f"{case} on {nodes:,} nodes has the outcomes {dict(outcomes)}")
    return Timing(read_s, plan_s, outcomes, sha256(plan.encode()).hexdigest()[:8])


def median_of(timings: list[Timing]) -> Timing:
    return timings[0]._replace(
        read_s=statistics.median(each.read_s for each in timings),
        plan_s=statistics.median(each.plan_s for each in timings),
    )


def compare(case: str, nodes: int) -> bool:
    """Print its row, of medians, and return whether it is within the bound."""
    smalls, larges = [], []
    for rounds in (1, MOST_ROUNDS):
        while len(larges) < rounds:
            smalls += (measure(case, nodes) for _ in range(SMALL_ROUNDS))
            larges.append(measure(case, GROWTH * nodes))
        small, large = median_of(smalls), median_of(larges)
        if max(ratios := (large.read_s / small.read_s, large.plan_s / small.plan_s)) <= MOST_COST:
            break
    print(
        f"| {case} | {large.outcomes.total():,} | {small.read_s:.2f} | {large.read_s:.2f} | "
        f"{ratios[0]:.1f} | {small.plan_s:.2f} | {large.plan_s:.2f} | {ratios[1]:.1f} | "
        f"{len(larges)} | {large.digest} |",
        flush=True,
    )
    return max(ratios) <= MOST_COST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all, unless some are named")
    parser.add_argument("--nodes", type=int, default=200, help="of the smaller size")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case is called {min(unknown)}: choose from {', '.join(CASES)}")
    if arguments.nodes <= 0 or arguments.nodes % NODES_STEP:
        parser.error(f"--nodes must be a positive multiple of {NODES_STEP}")
    collect_seldom()
    print(*machine.describe_host().values(), sep="\n")
    print(f"CPU seconds on {arguments.nodes:,} nodes, and on {GROWTH * arguments.nodes:,}.\n")
    print("| Case | Pods | Read 1 | 10 | Ratio | Plan 1 | 10 | Ratio | Rounds | Digest |")
    print("|---|---|---|---|---|---|---|---|---|---|", flush=True)
    if over := [case for case in arguments.cases or CASES if not compare(case, arguments.nodes)]:
        raise SystemExit(f"More than {MOST_COST} times the cost: {', '.join(over)}")


if __name__ == "__main__":
    main()
