"""How many events are folded in a second of CPU, from stored bytes, with their decisions.

    uv run python -m benchmarks.folding busy.db

The log is written first if it is not there. Its events come in full records, as at a heavy load.
"""

import argparse
import time
from pathlib import Path

from benchmarks import long_logs, machine
from headrace.cli.main import collect_seldom
from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace_schemas import Policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--events", type=int, default=100_000)
    arguments = parser.parse_args()
    collect_seldom()
    entries = long_logs.ensure(arguments.log, arguments.nodes, arguments.events, Policy())
    contents, state, started = long_logs.contents(entries), ClusterState(), time.process_time()
    for entry in entries:
        fold(state, entry.offset, entry.value)
    state.digest.hex()
    spent_s = time.process_time() - started
    print(*machine.describe_host().values(), sep="\n")
    print(f"{len(state.pods):,} pods at the end, {dict(contents)}")
    print(f"{contents['events'] / spent_s:,.0f} events a second")


if __name__ == "__main__":
    main()
