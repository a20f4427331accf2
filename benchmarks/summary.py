"""Medians, ranges and ratios over the heats of a race."""

from statistics import median

from rich import box
from rich.table import Table

from benchmarks.contenders import Headrace, KubeScheduler
from benchmarks.heat import Figures

Spreads = dict[str, dict[str, float]]

RATIO = "ratio"
LABELS = {
    "pods_per_s": "Pods a second, first bind to last",
    "first_bind_s": "Launch to first bind, s",
    "last_bind_s": "Launch to last bind, s",
    "last_event_s": "Launch to last Event, s",
    "p50_ms": "Created to bound, p50 ms",
    "p99_ms": "Created to bound, p99 ms",
    "scheduler_cpu_s": "Scheduler CPU s",
    "broker_cpu_s": "Broker CPU s",
    "scheduler_and_broker_cpu_s": "Scheduler and broker CPU s",
    "scheduler_idle_percent": "Scheduler when idle, % of a core",
    "broker_idle_percent": "Broker when idle, % of a core",
    "apiserver_cpu_s": "API server CPU s",
    "etcd_cpu_s": "etcd CPU s",
    "judge_cpu_s": "Benchmark's own CPU s",
    "other_cpu_s": "Unrelated load, CPU s",
    "scheduler_peak_mib": "Scheduler peak memory, MiB",
    "nodes_used": "Nodes used",
    "overcommitted_nodes": "Nodes overcommitted",
}


def summarise(heats: dict[str, list[Figures]]) -> dict[str, Spreads]:
    """Each contender's figures and, if both ran, Headrace's over kube-scheduler's."""
    summary = {name: _spreads(rounds) for name, rounds in heats.items()}
    if Headrace.name in heats and KubeScheduler.name in heats:
        # Taken within each round, because a machine's speed drifts between rounds.
        ratios = [
            {figure: ours[figure] / theirs[figure] for figure in ours if theirs[figure] > 0}
            for ours, theirs in zip(heats[Headrace.name], heats[KubeScheduler.name], strict=True)
        ]
        summary[RATIO] = _spreads(ratios)
    return summary


def table(summary: dict[str, Spreads]) -> Table:
    result = Table("Median (range)", *summary, box=box.SIMPLE_HEAD)
    for figure, label in LABELS.items():
        cells = [_cell(column[figure]) if figure in column else "" for column in summary.values()]
        if any(cells):
            result.add_row(label, *cells)
    return result


def _spreads(rounds: list[Figures]) -> Spreads:
    samples = {
        figure: [figures[figure] for figures in rounds]
        for figure in rounds[0]
        if all(figure in figures for figures in rounds)
    }
    return {
        figure: {"median": median(values), "min": min(values), "max": max(values)}
        for figure, values in samples.items()
    }


def _cell(spread: dict[str, float]) -> str:
    middle, low, high = (_number(spread[key]) for key in ("median", "min", "max"))
    return middle if low == high else f"{middle} ({low}-{high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 2):.3g}"
