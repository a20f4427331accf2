"""How long questions take about a month of history with a million events.

    uv run python -m benchmarks.history million.db [reports] [moments] [audit]

The log is written first if it is not there. Each of the informer's events has a record of its own,
and the processor's own code stores the snapshots. Commands are timed whole, with Python's start.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import orjson
from rich.console import Console
from rich.table import Table

from benchmarks import long_logs, machine
from headrace.cli.main import collect_seldom
from headrace.log.interface import Entry
from headrace_schemas import Policy
from testbed.headrace_run import PROGRAM

DAY_MS = 86_400_000
RUNS = 3
# Each row is rounded to a millionth of an hour.
ROUNDING_HOURS = 5e-7

Questions = dict[str, list[tuple[str, ...]]]


def reports() -> Questions:
    typed = (
        *("jobs --all", "jobs --all --json", "jobs --all --csv"),
        *("usage", "usage --by queue,model --since 7d", "usage --by label:app --json"),
    )
    return {command: [tuple(command.split())] * RUNS for command in typed}


def moments(entries: list[Entry], samples: int) -> Questions:
    chance, subjects = random.Random(0), dict[str, list[tuple[str, int]]]()
    for entry in entries:
        if entry.type == "Decision":
            for kind, pod in dict(_subjects_in(entry)).items():
                subjects.setdefault(kind, []).append((pod, entry.offset))

    def some(kind: str) -> list[tuple[str, int]]:
        found = subjects.get(kind, [])
        return chance.sample(found, min(samples, len(found)))

    def at_the_time(kind: str) -> list[tuple[str, ...]]:
        return [("explain", pod, f"--at={offset}") for pod, offset in some(kind)]

    offsets = [*chance.sample(range(len(entries)), samples), len(entries) - 1]
    return {
        "state --at --json": [("state", f"--at={offset}", "--json") for offset in offsets],
        "state --at": [("state", f"--at={offset}") for offset in offsets],
        "explain, placed, at the time": at_the_time("bind"),
        "explain, pending, at the time": at_the_time("deferral"),
        "explain, evicted, from the end": [("explain", pod) for pod, _ in some("evict")],
    }


def _subjects_in(entry: Entry) -> Iterator[tuple[str, str]]:
    decision = orjson.loads(entry.value)
    for group in decision["groups"]:
        yield from ((step["step"], step.get("pod")) for step in group["steps"])
    for deferral in decision["deferrals"]:
        if deferral["verdict"]["reason"] != "WaitingForRoom":
            yield "deferral", deferral["pods"][-1]


def describe(entries: list[Entry]) -> str:
    events, times_ms = 0, []
    for entry in entries:
        if entry.type == "EventBatch":
            batch = orjson.loads(entry.value)
            events += len(batch["events"])
            times_ms.append(batch["time_ms"])
    decisions = sum(entry.type == "Decision" for entry in entries)
    days = (times_ms[-1] - times_ms[0]) / DAY_MS
    return (
        f"{events:,} events and {decisions:,} decisions, {len(entries):,} records, {days:.1f} days"
    )


def run(log: Path, *arguments: str) -> tuple[float, float, bytes]:
    """Its seconds by the clock and of CPU, and what it printed."""
    started, cpu_before = time.perf_counter(), _children_cpu_s()
    done = subprocess.run([PROGRAM, *arguments, "--log", log], check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - started, _children_cpu_s() - cpu_before, done.stdout


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def print_times(log: Path, questions: Questions) -> None:
    table = Table("Command", "Runs", "Median s", "Slowest s", "Most CPU s", box=None)
    for name, commands in questions.items():
        if commands:
            spent, cpu = zip(*(run(log, *command)[:2] for command in commands), strict=True)
            figures = statistics.median(spent), max(spent), max(cpu)
            table.add_row(name, str(len(spent)), *(f"{each:.1f}" for each in figures))
    Console().print(table)


def check_against_the_audit(log: Path) -> None:
    *_, cpu_s, printed = run(log, "audit", "--list=gpu-hours", "--json")
    audit = json.loads(printed)
    print(f"The audit has {audit['gpu_hours']:,.6f} GPU-hours, and took {cpu_s:.0f} CPU seconds")
    for command, name in (("usage", "rows"), ("jobs --all", "jobs")):
        rows, hours = json.loads(run(log, *command.split(), "--json")[-1])[name], Counter[str]()
        for row in rows:
            hours[row["queue"]] += row["gpu_hours"]
        hours.subtract({queue: row["gpu_hours"] for queue, row in audit["queues"].items()})
        off = max(map(abs, hours.values()))
        print(f"{command}: {len(rows):,} rows, and no queue differs by over {off:.6f} GPU-hours")
        if off > ROUNDING_HOURS * (len(rows) + 1):
            raise SystemExit(f"{command} does not agree with the audit")


def main() -> None:
    every = "reports", "moments", "audit"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all, unless some are named")
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=31)
    parser.add_argument("--samples", type=int, default=6)
    arguments = parser.parse_args()
    log, parts = arguments.log, arguments.parts or every
    if unknown := set(parts) - set(every):
        parser.error(f"no part is called {min(unknown)}: choose from {', '.join(every)}")
    collect_seldom()
    span_ms = int(arguments.days * DAY_MS)
    entries = long_logs.ensure(log, arguments.nodes, arguments.events, Policy(), span_ms)
    print(*machine.describe_host().values(), sep="\n")
    print(f"{describe(entries)}, {log.stat().st_size >> 20} MiB", flush=True)
    # An installed program has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run(log, "usage")
    if "reports" in parts:
        print_times(log, reports())
    if "moments" in parts:
        print_times(log, moments(entries, arguments.samples))
    if "audit" in parts:
        check_against_the_audit(log)


if __name__ == "__main__":
    main()
