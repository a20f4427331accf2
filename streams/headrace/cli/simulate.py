"""`headrace simulate`"""

from pathlib import Path
from typing import Annotated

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

MAX_DEMAND_PERCENT = 1000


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
    preempt: Annotated[
        bool, option("preempt", "Take the qos column for priority, and let pods evict lower ones.")
    ] = False,
    policy: PlacementOption = Placement.BINPACK,
    placements: Annotated[
        Path | None, option("placements", "Write pod,node,gpus for each placed pod.", metavar="CSV")
    ] = None,
    plot: Annotated[
        Path | None, option("plot", "Draw the run, as SVG, PNG or PDF.", metavar="FILE")
    ] = None,
    log: NewLogOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.cli import logs
    from headrace.cli.simulate_files import check_outputs, draw, write_placements
    from headrace.simulation import plots, runs
    from headrace.simulation.cluster import Simulation
    from headrace.simulation.runs import check_timed, timed
    from headrace.simulation.trace import read_nodes, read_pods, resample, wanting_absent_models

    _check_mode(fill, preempt, seed, demand)
    cluster, arrivals = read_nodes(nodes), read_pods(pods)
    if not fill:
        check_timed(arrivals, evictions=preempt)
    if seed is not None or demand is not None:
        arrivals = resample(
            arrivals, seed or 0, _target_milli(runs.capacity_milli(cluster), demand)
        )
    # Finds out that an output is unusable before the run, not after it.
    inputs = {"--nodes": nodes, "--pods": pods, "--config": config}
    check_outputs({"--placements": placements, "--plot": plot}, inputs, log)
    if plot:
        plots.check_drawable(plot)
    if log is not None:
        asyncio.run(logs.record(log, []))
    if stranded := wanting_absent_models(cluster, arrivals):
        complain(
            f"no node has a model in the gpu_spec of {len(stranded)} of the pods, such as "
            f"{stranded[0].name}. Check the model column of {nodes}."
        )
    # Nothing in a trace says which pods could be moved.
    settings = policy_from(policy, evictions=preempt).model_copy(update={"max_moved_jobs": 0})
    simulation = Simulation(settings, keep_log=log is not None)
    with progress("Simulating") as on_progress:
        run = (runs.fill if fill else timed)(simulation, cluster, arrivals, on_progress)
    if placements:
        write_placements(placements, run.binds)
    if log is not None:
        asyncio.run(logs.record(log, simulation.log))
    if plot:
        draw(plot, policy.value, run)
    figures = {"policy": policy.value, **run.figures, "decisions": simulation.state.chain.seq}
    if json:
        print_json(figures)
    else:
        plain = ((k, v) for k, v in figures.items() if isinstance(v, str | int | float))
        print_table(
            "Result", ("Figure", "Value"), ((k.replace("_", " "), str(v)) for k, v in plain)
        )


def _check_mode(fill: bool, preempt: bool, seed: int | None, demand: float | None) -> None:
    if fill and preempt:
        raise HeadraceError("with --fill no pod ever leaves", "Drop --fill or --preempt.")
    if not fill and (seed is not None or demand is not None):
        raise HeadraceError("--seed and --demand would lose the recorded times", "Add --fill.")
    if demand is not None and not 0 < demand <= MAX_DEMAND_PERCENT:
        raise HeadraceError(
            f"--demand {demand:g} is out of range",
            f"Give a percentage above 0 and up to {MAX_DEMAND_PERCENT}, such as 130.",
        )


def _target_milli(capacity_milli: int, demand: float | None) -> int | None:
    if demand is None:
        return None
    if not capacity_milli:
        raise HeadraceError("--demand is a share of the GPUs, but the nodes have none", "Drop it.")
    return int(capacity_milli * demand / 100)
