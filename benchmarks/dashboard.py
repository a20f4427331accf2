"""How long the dashboard takes over a move of its slider in a large cluster, and its memory.

    uv run python -m benchmarks.dashboard large.db

The log is written first if it is not there. A move is the requests that the Cluster view makes, for
an offset in the log's second half, where the cluster is full. The browser's drawing is left out.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from benchmarks import long_logs, machine
from headrace.cli.main import collect_seldom
from headrace_schemas import Policy
from testbed.headrace_run import PROGRAM


def get(url: str, route: str) -> Any:
    with build_opener(ProxyHandler({})).open(f"{url}/api/{route}") as answer:
        return json.load(answer)


def move(url: str, offset: int) -> int:
    """Return how many pods there are."""
    state = get(url, f"state?at={offset}")
    with ThreadPoolExecutor() as threads:
        list(
            threads.map(partial(get, url), (f"nodes?at={offset}", f"decisions?at={offset}&limit=8"))
        )
    return sum(state["pods"].values())


def print_moves(title: str, url: str, pid: int, offsets: list[int]) -> None:
    spent, pods, cpu_before = [], [], machine.cpu_seconds([pid])
    for offset in offsets:
        started = time.perf_counter()
        pods.append(move(url, offset))
        spent.append(time.perf_counter() - started)
    cpu_s = (machine.cpu_seconds([pid]) - cpu_before) / len(offsets)
    print(
        f"{title}: {len(spent)} moves, {min(pods):,} to {max(pods):,} pods. Seconds: median "
        f"{statistics.median(spent):.1f}, slowest {max(spent):.1f}, mean CPU {cpu_s:.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--moves", type=int, default=6)
    parser.add_argument(
        "--program", default=PROGRAM, help="another release's, for a log of its own"
    )
    arguments = parser.parse_args()
    collect_seldom()
    end = len(long_logs.ensure(arguments.log, arguments.nodes, arguments.events, Policy()))
    offsets = random.Random(0).sample(range(end // 2, end), 2 * arguments.moves)
    print(*machine.describe_host().values(), sep="\n")
    command = [arguments.program, "ui", "--log", arguments.log, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1].rstrip("/")
            print_moves("While history fills in", url, server.pid, offsets[::2])
            while get(url, "log")["surveyed"] < end - 1:
                time.sleep(1)
            print_moves("Afterwards", url, server.pid, offsets[1::2])
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            print(f"Peak memory: {int(peak[1]) * 1024 / 1e6:,.0f} MB")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
