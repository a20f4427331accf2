"""Schedule a production trace on a real API server: `uv run python -m benchmarks.trace_cluster`."""

import csv
import signal
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import judge
from benchmarks.packing import NODE_LIST
from headrace_schemas.devices import WHOLE_CARD_MILLI
from testbed import manifests
from testbed.api import Api
from testbed.broker import kafka_broker
from testbed.chart import USER, authorize
from testbed.control_plane import control_plane
from testbed.headrace_run import ROLES, headrace_run, report, stop_cleanly, table
from testbed.manifests import GPU, Json
from testbed.placement import Placement
from testbed.processes import Process

POD_FILE = "openb_pod_list_default.csv"
PODS = 2_000
BIND_TIMEOUT_S = 180
TABLE_TIMEOUT_S = 30
POLL_S = 0.5


def main(
    traces: Annotated[Path, typer.Argument(help=f"The folder of {NODE_LIST} and {POD_FILE}.")],
) -> None:
    """Bind the trace's first 2,000 whole-GPU and CPU-only pods, on Kafka and then on SQLite.

    Fails if a pod is left unbound, a node is overcommitted, the nodes table disagrees with the
    API server, or replay does not reproduce every decision.
    """
    nodes = [_node(row) for row in _rows(traces / NODE_LIST)]
    pods = [_pod(row) for row in islice(filter(_shares_no_card, _rows(traces / POD_FILE)), PODS)]
    if len(pods) < PODS:
        raise typer.BadParameter(f"{POD_FILE} has only {len(pods)} whole-GPU and CPU-only pods")
    misses = []
    for setup, on_kafka in (("Kafka, four processes", True), ("SQLite", False)):
        print(f"{setup}: {len(nodes):,} nodes, {len(pods):,} pods", flush=True)
        misses += [f"{setup}: {miss}" for miss in _schedule(nodes, pods, on_kafka=on_kafka)]
    if misses:
        raise SystemExit("\n".join(misses))


def _schedule(nodes: list[Json], pods: list[Json], *, on_kafka: bool) -> list[str]:
    """Print the figures of one run on fresh servers, and return what it missed."""
    with kafka_broker() if on_kafka else nullcontext() as broker, control_plane([USER]) as plane:
        api, kubeconfig = Api(plane), authorize(plane)
        api.create(*nodes, *pods)
        log = f"kafka://{broker.address}" if broker else str(plane.folder / "headrace.db")
        watch, started = judge.BindWatch(plane), time.monotonic()
        with headrace_run(log, kubeconfig, plane.folder, *(ROLES if broker else ())) as processes:
            _wait(lambda: watch.count() == len(pods), processes, BIND_TIMEOUT_S)
            placed = Placement(api)
            _wait(lambda: not placed.disagreements(table(log, "nodes")), processes, TABLE_TIMEOUT_S)
            stop_cleanly(*processes)
        wrong_rows, replay = placed.disagreements(table(log, "nodes")), report("replay", log)

    bound_s = sorted(moment - started for moment in watch.bound_at.values()) or [float("nan")]
    gpus = sum(used[GPU] for used in placed.used.values())
    print(f"  {placed.bound:,} bound, from {bound_s[0]:.1f} s to {bound_s[-1]:.1f} s after start")
    print(f"  {len(placed.used):,} nodes and {gpus:,} GPUs in use")
    print(f"  {replay['decisions']:,} decisions in {replay['records']:,} records")
    faults = {
        "pods left unbound": len(pods) - placed.bound,
        "nodes overcommitted": len(placed.overcommitted()),
        "rows of the nodes table wrong": len(wrong_rows),
        "decisions diverged": replay["diverged"],
        "records unreadable": replay["unreadable"],
    }
    print(*(f"  {count:,} {fault}" for fault, count in faults.items()), sep="\n", flush=True)
    misses = [f"{count:,} {fault}" for fault, count in faults.items() if count]
    return misses if replay["decisions"] else [*misses, "no decision was recorded"]


def _wait(done: Callable[[], bool], processes: list[Process], timeout_s: float) -> None:
    """Running out of time is no error here: the figures then say what is missing."""
    deadline = time.monotonic() + timeout_s
    while not done() and time.monotonic() < deadline:
        for process in processes:
            process.check_alive()
        time.sleep(POLL_S)


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        raise typer.BadParameter(f"there is no {path}")
    return list(csv.DictReader(path.read_text().splitlines()))


def _shares_no_card(row: dict[str, str]) -> bool:
    return int(row["num_gpu"]) == 0 or int(row["gpu_milli"]) == WHOLE_CARD_MILLI


def _node(row: dict[str, str]) -> Json:
    labels = {"nvidia.com/gpu.product": row["model"]}
    return manifests.node(row["sn"], int(row["gpu"]), *_cpu_and_memory(row), labels=labels)


def _pod(row: dict[str, str]) -> Json:
    return manifests.pod(row["name"], int(row["num_gpu"]), *_cpu_and_memory(row))


def _cpu_and_memory(row: dict[str, str]) -> tuple[str, str]:
    return f"{row['cpu_milli']}m", f"{row['memory_mib']}Mi"


if __name__ == "__main__":
    # A terminated run unwinds like an interrupted one, and so stops its servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    typer.run(main)
