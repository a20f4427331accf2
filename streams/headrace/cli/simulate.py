"""`headrace simulate`"""

import asyncio
import csv
import os
from collections.abc import Iterable, Mapping, Sequence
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
from headrace.cli.terminal import complain, print_json, print_table, progress
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.simulation import runs
from headrace.simulation.arrivals import resample
from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import read_nodes, read_pods, wanting_absent_models
from headrace_schemas.commands import BindPod
from headrace_schemas.objects import Node

MAX_DEMAND_PERCENT = 1000
_FORMULA_STARTS = ("=", "+", "-", "@")


def simulate(
    nodes: Annotated[Path, option("nodes", "The node list, in openb format.", metavar="CSV")],
    pods: Annotated[Path, option("pods", "The pod list, in openb format.", metavar="CSV")],
    fill: Annotated[bool, option("fill", "Pods come one at a time, and never leave.")] = False,
    seed: Annotated[
        int | None, option("seed", "With --fill: shuffle the pods first.", min=0)
    ] = None,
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
        arrivals = resample(arrivals, seed or 0, _target_milli(cluster, demand))
    # Finds out that an output is unusable before the run, not after it.
    if placements:
        _check_placements(placements, {"--nodes": nodes, "--pods": pods, "--config": config}, log)
    if log is not None:
        asyncio.run(logs.record(log, []))
    if stranded := wanting_absent_models(cluster, arrivals):
        complain(
            f"no node has a model in the gpu_spec of {len(stranded)} of the pods, such as "
            f"{stranded[0].name}. Check the model column of {nodes}."
        )
    # A traced pod leaves at its recorded time or not at all, so no eviction would free its room.
    simulation = Simulation(policy_from(policy, evictions=False), keep_log=log is not None)
    with progress("Simulating") as on_progress:
        run = (runs.fill if fill else runs.timed)(simulation, cluster, arrivals, on_progress)
    if placements:
        _write_placements(placements, run.binds)
    if log is not None:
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


def _target_milli(cluster: Sequence[Node], demand: float | None) -> int | None:
    if demand is None:
        return None
    if not (capacity := runs.capacity_milli(cluster)):
        raise HeadraceError("--demand is a share of the GPUs, but the nodes have none", "Drop it.")
    return int(capacity * demand / 100)


def _check_placements(path: Path, inputs: Mapping[str, Path | str | None], log: str | None) -> None:
    taken = [
        flag for flag, file in inputs.items() if file and path.exists() and path.samefile(file)
    ]
    if log and isinstance(file := parse_address(log), Path) and file.resolve() == path.resolve():
        taken.append("--log")
    if taken:
        raise HeadraceError(f"{path} is also {taken[0]}", "Give --placements another file.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise HeadraceError(f"cannot write {path}", "Give --placements a writable file.")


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
