"""Drawings of runs. Matplotlib is an optional extra, and slow to import, so it comes in late."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import HeadraceError
from headrace.simulation.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SUFFIXES = (".svg", ".png", ".pdf")
_PANEL_INCHES = 8, 2.6
# A line between so few would suggest figures that nobody measured.
_FEW_POINTS = 3
_TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def check_drawable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise HeadraceError(f"cannot draw into {path}", f"End its name in {', '.join(SUFFIXES)}.")
    if find_spec("matplotlib") is None:
        raise HeadraceError("drawing needs matplotlib", "Install Headrace with its `plot` extra.")


def draw_fill(path: Path, title: str, curves: Mapping[str, Mapping[int, float]]) -> None:
    """Allocation against demand, by label. The top, where policies differ, is enlarged."""
    knee = 0.85 * max(max(curve.values(), default=0) for curve in curves.values())
    with _panels(path, title, 2) as (whole, top):
        for label, curve in curves.items():
            style = "o" if len(curve) <= _FEW_POINTS else "-"
            whole.plot(list(curve), list(curve.values()), style, label=label)
            late = {demand: allocation for demand, allocation in curve.items() if demand >= knee}
            top.plot(list(late), list(late.values()), style)
        whole.legend()
        for panel in (whole, top):
            panel.set(xlabel="Demand, % of GPUs", ylabel="Allocated, % of GPUs")


def draw_timed(path: Path, title: str, run: Run) -> None:
    timeline = run.timeline
    span_s = timeline[-1].time_s - timeline[0].time_s if timeline else 0
    unit, unit_s = next((each for each in _TIME_UNITS if span_s > 2 * each[1]), _TIME_UNITS[-1])
    times = [sample.time_s / unit_s for sample in timeline]
    series: dict[str, list[float]] = {
        "Allocated, % of GPUs": [sample.allocation_percent for sample in timeline],
        "Pods waiting": [sample.pending for sample in timeline],
        "Evictions so far": [sample.evictions for sample in timeline],
    }
    with _panels(path, title, len(series) + 1) as (*over_time, waits):
        for panel, (label, values) in zip(over_time, series.items(), strict=True):
            panel.step(times, values, where="post", linewidth=0.8)
            panel.set(xlabel=f"Time, {unit}", ylabel=label, ylim=(0, 1.05 * max([1, *values])))
        waits.ecdf(run.waits_s or [0])
        waits.set(xlabel="Wait, seconds", ylabel="Share of starts", xscale="symlog", xlim=(0, None))


@contextmanager
def _panels(path: Path, title: str, count: int) -> Iterator[list["Axes"]]:
    from matplotlib.figure import Figure

    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width, height * count), layout="constrained")
    figure.suptitle(title)
    figure.subplots(count)
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    yield figure.axes
    figure.savefig(path)
