"""`headrace simulate`"""

import asyncio
import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from headrace.cli import logs
from headrace.cli.options import (
    ConfigOption,
    JsonOption,
    NewLogOption,
    Placement,
    PlacementOption,
    option,
    policy_from,
)
from headrace.cli.terminal import print_json, print_table, progress
from headrace.errors import HeadraceError
from headrace.simulation import runs
from headrace.simulation.arrivals import resample
from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import read_nodes, read_pods
from headrace_schemas.commands import BindPod

MAX_DEMAND_PERCENT = 1000
_FORMULA_STARTS = ("=", "+", "-", "@")


def simulate(
    nodes: Annotated[Path, option("nodes", "The node list, in openb format.", metavar="CSV")],
    pods: Annotated[Path, option("pods", "The pod list, in openb format.", metavar="CSV")],
    fill: Annotated[bool, option("fill", "Pods come one at a time, and never leave.")] = False,
    seed: Annotated[int | None, option("seed", "With --fill: shuffle the pods first.")] = None,
    demand: Annotated[
        float | None,
        option("demand", "With --fill: resample to this share of the GPUs.", metavar="PERCENT"),
    ] = None,
    policy: PlacementOption = Placement.BINPACK,
    placements: Annotated[
        Path | None, option("placements", "Write pod,node,gpus for each placed pod.", metavar="CSV")
    ] = None,
    log: NewLogOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run a trace through the real scheduler core."""
    _check_resampling(fill, seed, demand)
    cluster, arrivals = read_nodes(nodes), read_pods(pods)
    if seed is not None or demand is not None:
        target_milli = None if demand is None else int(runs.capacity_milli(cluster) * demand / 100)
        arrivals = resample(arrivals, seed or 0, target_milli)
    if placements and placements.exists() and any(map(placements.samefile, (nodes, pods))):
        raise HeadraceError(f"{placements} is one of the inputs", "Give --placements another file.")
    if log:
        # Finds out that the log is unusable before the run, not after it.
        asyncio.run(logs.record(log, []))
    simulation = Simulation(policy_from(policy), keep_log=bool(log))
    with progress("Simulating") as on_progress:
        run = (runs.fill if fill else runs.timed)(simulation, cluster, arrivals, on_progress)
    if placements:
        _write_placements(placements, run.binds)
    if log:
        asyncio.run(logs.record(log, simulation.log))
    figures = {"policy": policy.value, **run.figures, "decisions": simulation.state.chain.seq}
    if json:
        print_json(figures)
    else:
        plain = ((k, v) for k, v in figures.items() if isinstance(v, str | int | float))
        print_table(
            "Result", ("Figure", "Value"), ((k.replace("_", " "), str(v)) for k, v in plain)
        )


def _check_resampling(fill: bool, seed: int | None, demand: float | None) -> None:
    if not fill and (seed is not None or demand is not None):
        raise HeadraceError("--seed and --demand would lose the recorded times", "Add --fill.")
    if demand is not None and not 0 < demand <= MAX_DEMAND_PERCENT:
        raise HeadraceError(
            f"--demand {demand:g} is out of range",
            f"Give a percentage above 0 and up to {MAX_DEMAND_PERCENT}, such as 130.",
        )


def _write_placements(path: Path, binds: Iterable[BindPod]) -> None:
    try:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("pod", "node", "gpus"))
            writer.writerows(
                (
                    _text(bind.pod.partition("/")[2]),
                    _text(bind.node),
                    "|".join(map(str, bind.cards)),
                )
                for bind in binds
            )
    except OSError as error:
        raise HeadraceError(
            f"cannot write {path}: {error.strerror}", "Give --placements a writable path."
        ) from None


def _text(cell: str) -> str:
    """A spreadsheet would otherwise run a name such as =SUM(A1) as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
