"""The commands that run the core without a cluster: `demo`, `plan`, `what-if` and `simulate`."""

import asyncio
import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from headrace.cli import logs, options
from headrace.cli.options import MOMENT, option
from headrace.cli.scheduler_options import (
    with_agent_options,
    with_policy_changes,
    with_policy_options,
)
from headrace.cli.terminal import as_text, complain, print_json, print_table, progress
from headrace.clock import now_ms, to_ms
from headrace.errors import BAD_INPUT, HeadraceError
from headrace.history.moments import parse_time
from headrace.history.what_if.scenario import CHANGEABLE_KINDS, Scenario
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.objects.validation import quote
from headrace.log.address import parse_address
from headrace_schemas.commands import BindPod, ReportPending
from headrace_schemas.events import DEFAULT_PLACEMENT, Policy
from headrace_schemas.objects import AnyObject, Kind

if TYPE_CHECKING:
    from headrace.simulation.runs import Run

_ROUND_TIME_MS = 10 * 60_000

_KINDS = ", ".join(CHANGEABLE_KINDS)
# An added queue is younger than every recorded one, whenever the command is run.
_APPLIED_MS = 2**53

MAX_DEMAND_PERCENT = 1000
MAX_MORE_NODES = 4096


def demo(
    log: options.NewLog = None,
    policy: options.PlacementPolicy = "binpack",
    ui: Annotated[bool, option("ui", "Then open the dashboard on it, until Ctrl-C.")] = False,
) -> None:
    from headrace.cli.views.simulation import print_demo
    from headrace.simulation.cluster import Simulation
    from headrace.simulation.demo import DAY_MINUTES, MINUTE_MS, play_demo

    log = _unused_path() if log is None else log
    start_ms = now_ms() // _ROUND_TIME_MS * _ROUND_TIME_MS - DAY_MINUTES * MINUTE_MS
    simulation = Simulation(Policy(placement=policy), start_ms, keep_log=True)
    scenes = play_demo(simulation)
    asyncio.run(logs.record(log, simulation.log))
    print_demo(scenes, simulation.state, log)
    if ui:
        from headrace.cli.commands.ui import serve_dashboard

        serve_dashboard(log, open_browser=True)


def _unused_path() -> str:
    if not os.access(os.curdir, os.W_OK):
        raise HeadraceError(
            "this folder is read-only, so the demo cannot leave its log here",
            "Run it in another, or give --log a file elsewhere.",
        )
    names = (f"headrace-demo{f'-{n}' if n > 1 else ''}.db" for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


@with_policy_options
@with_agent_options("mig_profiles", "reservation_namespace")
def plan(
    *,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="YAML or JSON files, folders, or - for stdin."),
    ],
    now: Annotated[str | None, option("now", "Plan as of this time.", "TIME")] = None,
    policy: Policy,
    agents: AgentSettings,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.simulation import print_plan
    from headrace.doctor.queue_checks import idle_rules
    from headrace.manifests.cluster import read_cluster
    from headrace.simulation.plan import make_plan

    time_ms = now_ms() if now is None else to_ms(parse_time(now, "--now"))
    with progress("Reading"):
        manifests = read_cluster(files, time_ms, agents)
    with progress("Planning"):
        made = make_plan(manifests.objects, policy, time_ms)
    if json:
        pods = {key: pod.document() for key, pod in made.pods.items()}
        print_json(made.model_dump(exclude={"pods"}) | {"pods": pods})
    else:
        print_plan(made, manifests.objects)
    for line in (*manifests.notes, *idle_rules(manifests.objects), *manifests.problems):
        complain(line)
    if manifests.problems:
        raise typer.Exit(BAD_INPUT)


@with_policy_changes
def what_if(
    *,
    log: options.Log,
    apply: Annotated[
        list[str] | None,
        option("apply", f"Manifests to add or replace: {_KINDS}. Repeatable.", "FILE"),
    ] = None,
    remove: Annotated[
        list[str] | None,
        option("remove", "Such as node/gpu-7 or 'node/t4-*'. Repeatable.", "KIND/NAME"),
    ] = None,
    since: Annotated[str | None, option("since", "Start from the state here.", MOMENT)] = None,
    until: Annotated[str | None, option("until", "Default: the end.", MOMENT)] = None,
    more_like: Annotated[
        str | None,
        option("more-like", "Find how many more nodes like this one reach --target.", "NODE"),
    ] = None,
    target: Annotated[
        str,
        option("target", "For --more-like: a wait such as 30m, or a share of today's.", "WAIT"),
    ] = "50%",
    of: Annotated[
        Literal["mean", "p50", "p95"], option("of", "For --more-like: which figure of jobs' waits.")
    ] = "p95",
    in_queue: Annotated[
        str | None, option("in-queue", "For --more-like: whose waits. Default: all.", "QUEUE")
    ] = None,
    max_nodes: Annotated[
        int,
        option("max-nodes", "For --more-like: the most to try.", "N", min=1, max=MAX_MORE_NODES),
    ] = 256,
    policy: dict[str, Any],
    pool: options.Pool = None,
    json: options.Json = False,
    csv: Annotated[bool, option("csv", "Print CSV instead of tables.")] = False,
) -> None:
    from headrace.cli.views.what_if import print_comparison, print_comparison_csv, print_search_csv
    from headrace.history.what_if import rerun
    from headrace.history.what_if.node_search import Question

    if json and csv:
        raise HeadraceError("--json and --csv are both given", "Drop one of them.")
    question = Question(more_like or "", in_queue, of, *_parse_target(target), max_nodes)
    if not more_like and question != Question(""):
        raise HeadraceError(
            "--target, --of, --in-queue and --max-nodes belong to a search for nodes",
            "Add --more-like NODE.",
        )
    asked = question if more_like else None
    start, end = logs.moment(log, pool, since, "--since"), logs.moment(log, pool, until, "--until")
    scenario = Scenario(
        applied=_read_applied(apply) if apply else (),
        removed=[_kind_and_name(each) for each in remove or ()],
        scheduler_names=policy.pop("scheduler_names", None),
        policy=policy,
    )
    result = logs.read(
        log,
        pool,
        None,
        lambda opened, _: rerun.what_if(opened, scenario, start, end, progress, asked),
        from_origin=start is None,
    )
    if json:
        print_json(asdict(result))
    elif not csv:
        print_comparison(result)
    elif result.search:
        print_search_csv(result.search)
    else:
        print_comparison_csv(result)


def _parse_target(text: str) -> tuple[float, int | None]:
    """A percentage, or else a wait."""
    if share := re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip()):
        return float(share[1]), None
    if "%" in text or (wait_ms := options.duration_ms(text, "--target")) is None or wait_ms < 0:
        raise HeadraceError(
            f"--target {quote(text)} is neither a wait nor a share of today's",
            "Write it as 30m, or as a percentage from 0% to 100%.",
        )
    return 0, wait_ms


def _read_applied(files: list[str]) -> list[AnyObject]:
    from headrace.manifests.cluster import read_cluster

    manifests = read_cluster(files, _APPLIED_MS)
    # A rerun with a half-read queue would give figures that look like an answer.
    if manifests.problems:
        for problem in manifests.problems[:-1]:
            complain(problem)
        raise HeadraceError(manifests.problems[-1], "Correct the input of --apply.")
    if manifests.admission_rules:
        raise HeadraceError(
            f"--apply cannot add the {manifests.admission_rules[0]}, since the log holds pods as "
            "they were admitted",
            f"Give only {_KINDS}. `headrace plan` applies it to new pods.",
        )
    for item in manifests.objects:
        if item.collection not in (*CHANGEABLE_KINDS, "SelectorResults"):
            raise HeadraceError(
                f"--apply cannot change {item.collection} {item.key}", f"Give only {_KINDS}."
            )
    if not manifests.objects:
        cause = "; ".join(["--apply found nothing to change", *manifests.notes[:1]])
        raise HeadraceError(cause, f"Give manifests of {_KINDS}.")
    for note in manifests.notes:
        complain(note)
    return manifests.objects


def _kind_and_name(text: str) -> tuple[Kind, str]:
    written, _, name = text.strip().partition("/")
    kind = next((each for each in CHANGEABLE_KINDS if each.lower() == written.lower()), None)
    if not (kind and name):
        raise HeadraceError(
            f"--remove {quote(text)} is not KIND/NAME", f"The kinds are {_KINDS}, as in node/gpu-7."
        )
    return kind, name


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
