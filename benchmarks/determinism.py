"""Whether a long log replays exactly under other hash seeds, Pythons and CPU features.

    uv run python -m benchmarks.determinism long.db

The log is written first if it is not there. The other Python comes from uv.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

from benchmarks import long_logs, machine
from headrace_schemas import Policy

NEEDED = ("gangs", "evict steps", "partition steps", "running fractions")


def without_cpu_features() -> dict[str, str]:
    """The environment in which numpy uses none of this CPU's optional instructions."""
    return {
        "NPY_DISABLE_CPU_FEATURES": " ".join(f for f in __cpu_dispatch__ if __cpu_features__[f])
    }


def replay(log: Path, python: list[str], environment: dict[str, str]) -> dict[str, object]:
    command = [*python, "-m", "headrace", "replay", "--log", str(log), "--json"]
    done = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, check=False
    )
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--nodes", type=int, default=300)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--policy", default="value")
    parser.add_argument("--other-python", default="3.13")
    arguments = parser.parse_args()
    policy = Policy(placement=arguments.policy)
    contents = long_logs.contents(
        long_logs.ensure(arguments.log, arguments.nodes, arguments.events, policy)
    )
    if missing := [name for name in NEEDED if not contents[name]]:
        raise SystemExit(f"the log has no {', '.join(missing)}")
    other = [
        "uv",
        "run",
        "--quiet",
        "--isolated",
        "--no-dev",
        "--python",
        arguments.other_python,
        "python",
    ]
    runs = {
        "Hash seed 1, numpy's CPU features on": ([sys.executable], {"PYTHONHASHSEED": "1"}),
        f"Hash seed 2, {without_cpu_features()}": (
            [sys.executable],
            {"PYTHONHASHSEED": "2"} | without_cpu_features(),
        ),
        f"Hash seed 3, Python {arguments.other_python}": (other, {"PYTHONHASHSEED": "3"}),
    }
    print(*machine.describe_host().values(), dict(contents), sep="\n")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda run: replay(arguments.log, *run), runs.values()))
    for name, result in zip(runs, results, strict=True):
        print(f"{name}: {result['diverged']} of {result['decisions']} decisions diverged")
    if any(each["diverged"] or each["decisions"] != contents["decisions"] for each in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
