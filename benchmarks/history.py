"""How fast a million-event log is folded, and how long questions about it take.

    uv run python -m benchmarks.history million.db

The log is written first if it is not there. Commands are timed whole, with Python's start.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import long_logs, machine
from headrace.cli.logs import collect_seldom
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.log.interface import Entry
from headrace_schemas import Decision, Policy, decode_record
from testbed.headrace_run import PROGRAM


def fold_seconds(entries: list[Entry]) -> tuple[float, int]:
    """From stored bytes to state, decisions included. Also the pods that are left."""
    state, started = ClusterState(), time.perf_counter()
    for entry in entries:
        fold(state, entry.offset, entry.value)
    state.digest.hex()
    return time.perf_counter() - started, len(state.pods)


def subjects(entries: list[Entry], kind: str, count: int) -> list[tuple[str, int]]:
    """Pods to which this was done, from all over the log, each with the decision's offset."""
    found = []
    for entry in entries:
        if entry.type == "Decision" and isinstance(record := decode_record(entry.value), Decision):
            pods = [s.pod for group in record.groups for s in group.steps if s.step == kind]
            if kind == "deferral":
                waits = (d for d in record.deferrals if d.verdict.reason != "WaitingForRoom")
                pods = [pod for deferral in waits for pod in deferral.pods]
            found += [(pod, entry.offset) for pod in pods[-1:]]
    return random.Random(0).sample(found, min(count, len(found)))


def seconds(log: Path, *arguments: str) -> float:
    started = time.perf_counter()
    done = subprocess.run(
        [PROGRAM, *arguments, "--log", log, "--json"], check=True, stdout=subprocess.PIPE
    )
    elapsed = time.perf_counter() - started
    json.loads(done.stdout)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=6)
    arguments = parser.parse_args()
    log, samples = arguments.log, arguments.samples
    collect_seldom()
    entries = long_logs.ensure(log, arguments.nodes, arguments.events, Policy())
    contents = long_logs.contents(entries)
    spent_s, pods = fold_seconds(entries)
    offsets = [*random.Random(0).sample(range(len(entries)), samples), len(entries) - 1]
    questions = {
        "state --at": [("state", f"--at={offset}") for offset in offsets],
        "jobs --all": [("jobs", "--all")] * 3,
        "usage": [("usage", f"--by={by}") for by in ("queue", "queue,model", "label:app")],
        "explain, placed, at the time": [
            ("explain", pod, f"--at={at}") for pod, at in subjects(entries, "bind", samples)
        ],
        "explain, pending, at the time": [
            ("explain", pod, f"--at={at}") for pod, at in subjects(entries, "deferral", samples)
        ],
        "explain, evicted, from the end": [
            ("explain", pod) for pod, _ in subjects(entries, "evict", samples)
        ],
    }
    table = Table("Command", "Runs", "Median s", "Slowest s", box=None)
    for name, commands in questions.items():
        spent = [seconds(log, *command) for command in commands]
        table.add_row(name, str(len(spent)), f"{statistics.median(spent):.1f}", f"{max(spent):.1f}")
    print(*machine.describe_host().values(), sep="\n")
    print(f"{log.stat().st_size >> 20} MiB, {pods:,} pods at the end, {dict(contents)}")
    print(f"Fold: {contents['events'] / spent_s:,.0f} events a second")
    Console().print(table)


if __name__ == "__main__":
    main()
