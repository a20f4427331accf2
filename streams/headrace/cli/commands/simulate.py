"""`simulate`: a trace, run through the real core."""

import asyncio
import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.cli import logs, options
from headrace.cli.options import option
from headrace.cli.terminal import as_text, complain, print_json, print_table, progress
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace_schemas.commands import BindPod, ReportPending
from headrace_schemas.events import DEFAULT_PLACEMENT, Policy

if TYPE_CHECKING:
    from headrace.simulation.runs import Run

MAX_DEMAND_PERCENT = 1000


def simulate(
    context: typer.Context,
    nodes: Annotated[Path, option("nodes", "The node list, in openb format.", "CSV")],
    pods: Annotated[Path | None, option("pods", "The pod list, in openb format.", "CSV")] = None,
    jobs: Annotated[
        Path | None, option("jobs", "Or jobs that queue, and then run for their duration.", "CSV")
    ] = None,
    fill: Annotated[bool, option("fill", "Pods come one at a time, and never leave.")] = False,
    seed: Annotated[
        int | None, option("seed", "With --fill: shuffle the pods first.", min=0)
    ] = None,
    demand: Annotated[
        float | None,
        option("demand", "With --fill: resample to this share of the GPUs.", "PERCENT"),
    ] = None,
    preempt: Annotated[
        bool, option("preempt", "Take the qos column for priority, and let pods evict lower ones.")
    ] = False,
    policy: options.PlacementPolicy = DEFAULT_PLACEMENT,
    placements: Annotated[
        Path | None, option("placements", "Write pod,node,gpus for each placed pod.", "CSV")
    ] = None,
    schedule: Annotated[
        Path | None, option("schedule", "With --jobs: write job,node,gpus,start,end.", "CSV")
    ] = None,
    plot: Annotated[
        Path | None, option("plot", "Draw the run, as SVG, PNG or PDF.", "FILE")
    ] = None,
    log: options.NewLog = None,
    json: options.Json = False,
) -> None:
    from headrace.simulation import plots, runs
    from headrace.simulation.cluster import Simulation
    from headrace.simulation.jobs import PodRun, queued, read_jobs
    from headrace.simulation.trace import read_nodes, read_pods, resample, wanting_absent_models

    of_pods = {"--fill": fill, "--preempt": preempt, "--placements": placements}
    of_pods |= {"--seed": seed is not None, "--demand": demand is not None}
    _check_trace(pods, jobs, schedule, [flag for flag, given in of_pods.items() if given])
    _check_mode(fill, preempt, seed, demand)
    cluster = read_nodes(nodes)
    arrivals, submitted = read_pods(pods) if pods else [], read_jobs(jobs, cluster) if jobs else []
    if not fill:
        runs.check_timed(arrivals, evictions=preempt)
    if seed is not None or demand is not None:
        target_milli = _target_milli(runs.capacity_milli(cluster), demand)
        arrivals = resample(arrivals, seed or 0, target_milli)
    # Finds out that an output is unusable before the run, not after it.
    inputs = {"--nodes": nodes, "--pods": pods, "--jobs": jobs}
    outputs = {"--placements": placements, "--schedule": schedule, "--plot": plot}
    _check_outputs(outputs, {**inputs, "--config": context.meta.get("--config")}, log)
    if plot:
        plots.check_drawable(plot)
    if log is not None:
        asyncio.run(logs.record(log, []))
    _note_absent_models([pod.name for pod in wanting_absent_models(cluster, arrivals)], nodes)
    # Nothing in a trace says which pods could be moved.
    settings = Policy(placement=policy, evictions=preempt or bool(jobs), max_moved_jobs=0)
    simulation = Simulation(settings, keep_log=log is not None)
    with progress("Simulating") as on_progress:
        if jobs:
            run, pod_runs = queued(simulation, cluster, submitted, on_progress)
        else:
            run = (runs.fill if fill else runs.timed)(simulation, cluster, arrivals, on_progress)
    _note_never_started(run, simulation.state.reports())
    if schedule:
        _write_csv(schedule, "--schedule", PodRun._fields, pod_runs)
    if placements:
        _write_csv(placements, "--placements", ("pod", "node", "gpus"), map(_placement, run.binds))
    if log is not None:
        asyncio.run(logs.record(log, simulation.log))
    if plot:
        _draw(plot, policy, run)
    _print_figures({"policy": policy, **run.figures, "decisions": simulation.state.chain.seq}, json)


def _note_absent_models(pods: list[str], nodes: Path) -> None:
    if pods:
        complain(
            f"no node has a model in the gpu_spec of {len(pods)} of the pods, such as "
            f"{pods[0]}. Check the model column of {nodes}."
        )


def _note_never_started(run: "Run", reports: Iterator[ReportPending]) -> None:
    if (count := run.figures.get("never_started")) and (report := next(reports, None)):
        complain(f"{count} of the jobs never started. {report.pod}: {report.message}")


def _print_figures(figures: Mapping[str, object], json: bool) -> None:
    if json:
        print_json(figures)
    else:
        plain = {k: v for k, v in figures.items() if isinstance(v, str | int | float)}
        rows = ((name.replace("_", " "), str(value)) for name, value in plain.items())
        print_table("Result", ("Figure", "Value"), rows)


def _check_trace(
    pods: Path | None, jobs: Path | None, schedule: Path | None, flags_of_pods: list[str]
) -> None:
    if bool(pods) == bool(jobs):
        raise HeadraceError("simulate takes one trace", "Give either --pods or --jobs.")
    if jobs and flags_of_pods:
        raise HeadraceError(f"{flags_of_pods[0]} is for --pods, and not for --jobs", "Drop it.")
    if pods and schedule:
        raise HeadraceError("--schedule is for --jobs", "With --pods, use --placements.")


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


def _check_outputs(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | str | None], log: str | None
) -> None:
    taken = {flag: Path(file) for flag, file in inputs.items() if file}
    if log and isinstance(log_file := parse_address(log), Path):
        taken["--log"] = log_file
    for flag, path in outputs.items():
        if path is None:
            continue
        for other, file in taken.items():
            exist = path.exists() and file.exists()
            if path.samefile(file) if exist else path.resolve() == file.resolve():
                raise HeadraceError(f"{path} is also {other}", f"Give {flag} another file.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise HeadraceError(f"cannot write {path}", f"Give {flag} a writable file.")
        taken[flag] = path


@contextmanager
def _writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(
            f"cannot write {path}: {error.strerror}", f"Give {flag} a writable path."
        ) from None


def _write_csv(
    path: Path, flag: str, header: Iterable[str], rows: Iterable[Iterable[str | int]]
) -> None:
    with _writing(path, flag), path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)


def _placement(bind: BindPod) -> tuple[str, str, str]:
    return bind.pod.partition("/")[2], bind.node, "|".join(map(str, bind.cards))


def _draw(plot: Path, policy: str, run: "Run") -> None:
    from headrace.simulation import plots

    work = "jobs" if "jobs" in run.figures else "pods"
    title = f"{run.figures[work]:,} {work} on {run.figures['gpus']:,} GPUs, under {policy}"
    with _writing(plot, "--plot"):
        if isinstance(curve := run.figures.get("allocation_at_demand"), dict):
            plots.draw_fill(plot, title, {policy: curve})
        else:
            plots.draw_timed(plot, title, run)
