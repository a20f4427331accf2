"""Race Headrace against a tuned kube-scheduler: `uv run python -m benchmarks.race --help`."""

import json
import signal
from dataclasses import asdict
from typing import Annotated, Literal

import typer
from rich.console import Console
from typer import Option

from benchmarks import machine, summary
from benchmarks.contenders import Contender, Headrace, KubeScheduler
from benchmarks.course import GPUS_PER_NODE, Workload, course_for
from benchmarks.heat import Figures, HeatError, run_heat

BACKLOG_PODS = 5000
STEADY_PODS = 500
NODES = 1000
DRA_NODES, DRA_PODS = 500, 3000
# Nodes, pods and pods a second.
WHOLE_TABLE = ((NODES, BACKLOG_PODS, None), (5000, 10_000, None), (NODES, STEADY_PODS, 20))


def main(
    nodes: Annotated[
        int | None, Option(min=1, help=f"Nodes of {GPUS_PER_NODE} GPUs: {NODES}.")
    ] = None,
    pods: Annotated[
        int | None,
        Option(min=2, help=f"One-GPU pods: {BACKLOG_PODS}, or {STEADY_PODS} with --steady."),
    ] = None,
    steady: Annotated[
        float | None,
        Option(min=0.1, help="Create this many pods a second, instead of a backlog beforehand."),
    ] = None,
    dra: Annotated[
        bool,
        Option("--dra", help=f"One-GPU claims: {DRA_PODS} on {DRA_NODES} nodes, unless told."),
    ] = False,
    rounds: Annotated[int, Option(min=1, help="Heats for each scheduler.")] = 2,
    process_per_role: Annotated[
        bool, Option("--process-per-role", help="Run Headrace as four processes.")
    ] = False,
    sqlite: Annotated[bool, Option("--sqlite", help="Keep Headrace's log in a file.")] = False,
    warm_broker: Annotated[
        bool, Option("--warm-broker", help="Use a broker that has served, and has the topics.")
    ] = False,
    only: Annotated[
        Literal["headrace", "kube-scheduler"] | None, Option(help="Run just this scheduler.")
    ] = None,
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for binds or Events.")] = 300,
    as_json: Annotated[bool, Option("--json", help="Print every heat's figures as JSON.")] = False,
) -> None:
    """Race Headrace against a tuned kube-scheduler, each heat on a fresh control plane.

    With none of --nodes, --pods, --steady and --dra, it runs two backlogs and a steady flow.
    Fails if a pod is left unbound or without its Event, or if a node is overcommitted.
    """
    pods_by_default = STEADY_PODS if steady else DRA_PODS if dra else BACKLOG_PODS
    chosen = [(nodes or (DRA_NODES if dra else NODES), pods or pods_by_default, steady)]
    table = chosen if nodes or pods or steady or dra else WHOLE_TABLE
    workloads = [Workload(*each, timeout, dra) for each in table]
    if any(each.total_pods > each.nodes * GPUS_PER_NODE for each in workloads):
        raise typer.BadParameter(f"the pods do not fit on nodes of {GPUS_PER_NODE} GPUs")
    if sqlite and process_per_role:
        raise typer.BadParameter("on SQLite, one process runs all roles")
    if sqlite and warm_broker:
        raise typer.BadParameter("SQLite has no broker")
    both: list[Contender] = [Headrace(sqlite, process_per_role, warm_broker), KubeScheduler()]
    contenders = [contender for contender in both if only in (None, contender.name)]
    conditions = machine.describe() | {each.name: each.setup for each in contenders}

    if not as_json:
        print(*(f"{key}: {value}" for key, value in conditions.items()), sep="\n")

    races, overcommitted = [], False
    for workload in workloads:
        heats = race(contenders, workload, rounds)
        spreads = summary.summarise(heats)
        races.append({"workload": asdict(workload), "summary": spreads, "heats": heats})
        overcommitted |= any(
            heat["overcommitted_nodes"] for each in heats.values() for heat in each
        )
        if not as_json:
            print(f"workload: {workload.title}; rounds: {rounds}")
            Console(width=110).print(summary.table(spreads))
    if as_json:
        report = races[0] if len(races) == 1 else {"races": races}
        print(json.dumps({"conditions": conditions} | report, indent=2))
    if overcommitted:
        raise SystemExit("A node was overcommitted.")


def race(contenders: list[Contender], workload: Workload, rounds: int) -> dict[str, list[Figures]]:
    heats: dict[str, list[Figures]] = {contender.name: [] for contender in contenders}
    typer.echo(f"Creating {workload.title}", err=True)
    with course_for(workload) as course:
        for index in range(rounds):
            # They take turns to go first, so that a drift in the machine's speed favours neither.
            for contender in reversed(contenders) if index % 2 else contenders:
                typer.echo(f"Round {index + 1} of {rounds}: {contender.name}", err=True)
                try:
                    heats[contender.name].append(run_heat(contender, course))
                except HeatError as failure:
                    raise SystemExit(f"{contender.name} did not finish: {failure}") from failure
    return heats


if __name__ == "__main__":
    # A terminated race unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.run(main)
