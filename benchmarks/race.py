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
from benchmarks.heat import GPUS_PER_NODE, Figures, HeatError, Workload, run_heat

BACKLOG_PODS = 5000
STEADY_PODS = 500


def main(
    nodes: Annotated[int, Option(min=1, help=f"Nodes of {GPUS_PER_NODE} GPUs.")] = 1000,
    pods: Annotated[
        int | None,
        Option(min=2, help=f"One-GPU pods: {BACKLOG_PODS}, or {STEADY_PODS} with --steady."),
    ] = None,
    steady: Annotated[
        float | None,
        Option(min=0.1, help="Create this many pods a second, instead of a backlog beforehand."),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Heats for each scheduler.")] = 3,
    process_per_role: Annotated[
        bool, Option("--process-per-role", help="Run Headrace as four processes.")
    ] = False,
    sqlite: Annotated[bool, Option("--sqlite", help="Keep Headrace's log in a file.")] = False,
    only: Annotated[
        Literal["headrace", "kube-scheduler"] | None, Option(help="Run just this scheduler.")
    ] = None,
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for binds or Events.")] = 300,
    as_json: Annotated[bool, Option("--json", help="Print every heat's figures as JSON.")] = False,
) -> None:
    """Race Headrace against a tuned kube-scheduler, each heat on a fresh control plane.

    Fails if a pod is left unbound or without its Event, or if a node is overcommitted.
    """
    workload = Workload(nodes, pods or (STEADY_PODS if steady else BACKLOG_PODS), steady, timeout)
    if workload.total_pods > nodes * GPUS_PER_NODE:
        raise typer.BadParameter(f"{workload.total_pods} pods do not fit on {nodes} nodes")
    if sqlite and process_per_role:
        raise typer.BadParameter("on SQLite, one process runs all roles")
    both: list[Contender] = [Headrace(sqlite, process_per_role), KubeScheduler()]
    contenders = [contender for contender in both if only in (None, contender.name)]
    conditions = machine.describe() | {each.name: each.setup for each in contenders}

    heats = race(contenders, workload, rounds)

    spreads = summary.summarise(heats)
    if as_json:
        report = {"conditions": conditions, "workload": asdict(workload)}
        print(json.dumps(report | {"summary": spreads, "heats": heats}, indent=2))
    else:
        arrival = f"arriving at {steady:g} a second" if steady else "as a backlog"
        print(f"workload: {nodes:,} nodes, {workload.pods:,} pods {arrival}; rounds: {rounds}")
        print(*(f"{key}: {value}" for key, value in conditions.items()), sep="\n")
        Console(width=110).print(summary.table(spreads))
    if any(heat["overcommitted_nodes"] for figures in heats.values() for heat in figures):
        raise SystemExit("A node was overcommitted.")


def race(contenders: list[Contender], workload: Workload, rounds: int) -> dict[str, list[Figures]]:
    heats: dict[str, list[Figures]] = {contender.name: [] for contender in contenders}
    for index in range(rounds):
        # They take turns to go first, so that a drift in the machine's speed favours neither.
        for contender in reversed(contenders) if index % 2 else contenders:
            typer.echo(f"Round {index + 1} of {rounds}: {contender.name}", err=True)
            try:
                heats[contender.name].append(run_heat(contender, workload))
            except HeatError as failure:
                raise SystemExit(f"{contender.name} did not finish: {failure}") from failure
    return heats


if __name__ == "__main__":
    # A terminated race unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.run(main)
