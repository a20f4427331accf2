"""How right the forecasts of starts are, on traces of jobs that really queue.

    uv run python -m benchmarks.forecasts cluster02.csv:16 cluster03.csv:26 cluster06.csv:16

Each trace is simulated on so many nodes of 8 GPUs, with and without time limits, and is judged as
`headrace forecasts --every N` would judge its log.
"""

import argparse
import time
from pathlib import Path

from benchmarks.queueing import CARDS, with_limits
from headrace.cli.main import collect_seldom
from headrace.history.forecast_report import Accuracy, Judge, Report
from headrace.log.cursor import no_progress
from headrace.simulation.cluster import Simulation
from headrace.simulation.jobs import queued, read_jobs
from headrace_schemas import Card, Node, Policy
from headrace_schemas.events import DEFAULT_PLACEMENT

LOOSENESS = 3
HOUR_S = 3600


def judged(trace: Path, count: int, has_limits: bool, every: int) -> Report:
    nodes = [
        Node(name=f"n{n:03}", uid=f"n{n}", allocatable={"pods": 10**6}, cards=(Card(),) * CARDS)
        for n in range(count)
    ]
    jobs = read_jobs(trace, nodes)
    jobs = list(with_limits(jobs, LOOSENESS, seed=0)) if has_limits else jobs
    # With a log, pods get their reasons, which is how the judge sees that a job has to wait.
    simulation = Simulation(Policy(placement=DEFAULT_PLACEMENT), keep_log=True)
    judge = Judge(simulation.state, every)
    simulation.on_append = lambda _, folded: judge.read(folded)
    queued(simulation, nodes, [j for j in jobs if sum(j.pod_gpus) <= count * CARDS], no_progress)
    return judge.close()


def cells(found: Accuracy) -> str:
    lengths_s = (
        found.median_range_s,
        found.median_error_s,
        found.limits_alone_error_s,
        found.recent_mean_error_s,
    )
    hours = " | ".join("-" if each is None else f"{each / HOUR_S:.1f}" for each in lengths_s)
    shares = f"{found.in_range_percent}% | {found.early_percent}% | {found.late_percent}%"
    return f"{found.forecasts} | {shares} | {hours}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", metavar="CSV:NODES")
    parser.add_argument("--every", type=int, default=40, help="jobs that wait between two rounds")
    parser.add_argument("--limits", choices=("yes", "no"), help="only this half of the runs")
    options = parser.parse_args()
    collect_seldom()
    print("Of | Forecasts | In range | Early | Late | Range | Error | Limits alone | Recent mean")
    for limits in [options.limits] if options.limits else ("yes", "no"):
        for trace, _, count in (each.rpartition(":") for each in options.traces):
            began_s = time.process_time()
            report = judged(Path(trace), int(count), limits == "yes", options.every)
            print(
                f"{Path(trace).stem}, limits: {limits}. {report.jobs_that_waited} jobs waited and "
                f"{report.jobs_started_at_once} did not, {report.rounds} rounds, no basis: "
                f"{report.no_basis}, {time.process_time() - began_s:.0f} CPU s"
            )
            for name in ("first", "every", "long_waits"):
                print(f"{name} | {cells(getattr(report, name))}", flush=True)


if __name__ == "__main__":
    main()
