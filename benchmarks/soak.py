"""An hour of churn with evictions on real servers, while leaders are frozen and killed.

    uv run python -m benchmarks.soak [--minutes 60]

Two replicas run all roles for two pools. In each round the first is frozen until the second has
taken over, and the second is then killed and replaced. So every kill meets a leader, and the first
replica lives through the whole run, where a leak would show in its memory.
"""

import argparse
import asyncio
import signal
import statistics
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import machine
from headrace.log.address import parse_address
from headrace.log.cursor import Cursor
from headrace.log.opening import open_log
from testbed.broker import kafka_broker
from testbed.chaos.trial import Trial, under_load
from testbed.chart import USER, authorize
from testbed.control_plane import control_plane
from testbed.processes import Process

POOLS = ("default", "a100")
ROUND_S = 180
RIVAL_LEADS_S = 20
# From the middle third of the rounds to the last. The first third fills the caches.
MOST_GROWTH = 0.02


def hand_over_and_back(trial: Trial, lasting: Process) -> None:
    rival = trial.start()
    trial.until_workers(2)
    lasting.send_signal(signal.SIGSTOP)
    trial.until_workers(1)
    trial.until_scheduling()
    lasting.send_signal(signal.SIGCONT)
    time.sleep(RIVAL_LEADS_S)
    trial.kill(rival)
    trial.until_scheduling()


async def commands_in(address: str) -> Counter[str]:
    counts = Counter[str]()
    async with open_log(parse_address(address)) as log:
        for pool in map(log.pool, log.pools):
            async for _, folded in Cursor(pool).read(await pool.history.end()):
                counts.update(command.type for command in folded.commands)
    return counts


def soak(trial: Trial, minutes: float) -> list[float]:
    """Return the lasting replica's MiB after each round."""
    lasting, began, resident = trial.start(), time.monotonic(), []
    trial.until_scheduling()
    while (spent_s := time.monotonic() - began) < 60 * minutes:
        hand_over_and_back(trial, lasting)
        time.sleep(max(0, began + spent_s + ROUND_S - time.monotonic()))
        resident.append(machine.resident_mib([lasting.pid]))
        print(
            f"Minute {(time.monotonic() - began) / 60:.0f}: {trial.load.submitted:,} jobs, "
            f"{resident[-1]:.1f} MiB",
            flush=True,
        )
    trial.check()
    return resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    arguments = parser.parse_args()
    if 60 * arguments.minutes < 3 * ROUND_S:
        parser.error(f"three rounds take {3 * ROUND_S // 60} minutes")
    print(*machine.describe().values(), sep="\n", flush=True)
    with TemporaryDirectory() as folder, kafka_broker() as broker, control_plane([USER]) as plane:
        authorize(plane)
        address = f"kafka://{broker.address}"
        with under_load(plane, address, Path(folder), POOLS, evicts=True) as trial:
            resident = soak(trial, arguments.minutes)
        counts = asyncio.run(commands_in(address))
    third = len(resident) // 3
    middle, last = map(statistics.median, (resident[-2 * third : -third], resident[-third:]))
    print(
        f"{len(resident)} freezes and kills, {counts['BindPod']:,} binds and "
        f"{counts['EvictPod']:,} evictions. No node was overcommitted, replay is exact, the audit "
        f"finds nothing, and the tables equal the fold. MiB: {middle:.1f}, then {last:.1f}."
    )
    if not counts["EvictPod"]:
        raise SystemExit("Nothing was evicted.")
    if last > middle * (1 + MOST_GROWTH):
        raise SystemExit(f"Memory grew by over {MOST_GROWTH:.0%}.")


if __name__ == "__main__":
    # A terminated run unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
