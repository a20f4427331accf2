"""A what-if comparison, for people."""

from collections.abc import Iterator, Mapping

from headrace.cli.terminal import print_table, say
from headrace.clock import timestamp
from headrace.history.what_if.lifecycle import Figures, Outcome
from headrace.history.what_if.rerun import Comparison

MAX_CHANGES_SHOWN = 10

_FIGURES = ("Pods", "Never started", "Wait p50", "Wait p95", "Evictions", "GPU-hours")
_NOTHING = Figures(0, 0, None, None, 0, 0.0)


def print_comparison(result: Comparison) -> None:
    say(f"From {timestamp(result.since_ms)} to {timestamp(result.until_ms)}")
    for change in result.changes[:MAX_CHANGES_SHOWN]:
        say(f"  {change}")
    if more := result.changes[MAX_CHANGES_SHOWN:]:
        say(f"  and {len(more)} more changes")
    say()
    runs = {"Recorded": result.recorded}
    if not (result.reproduced and result.changes):
        runs["Baseline"] = result.baseline
    if result.changes:
        runs["What if"] = result.rerun
    names = (*_FIGURES, "Mean allocation", "Final allocation")
    rows = zip(names, *map(_overall, runs.values()), strict=True)
    print_table("Overall", ("", *runs), rows)
    print_table("By queue", ("Queue", "Run", *_FIGURES), _queue_rows(runs))
    if result.reproduced:
        say(
            "A rerun with no change reproduces the record exactly: the same placements and "
            "evictions at the same times.",
            "green",
        )
    elif result.other_scheduler:
        say("Another scheduler made the record. The baseline is Headrace in its place.", "yellow")
    else:
        say(
            "The baseline is a rerun with no change. Its distance from the record is the model's "
            "error, so measure a change against the baseline.",
            "yellow",
        )
    say()
    say("Assumptions", "bold")
    for assumption in result.assumptions:
        say(f"- {assumption}")


def _overall(outcome: Outcome) -> tuple[str, ...]:
    shares = outcome.allocation_percent, outcome.final_allocation_percent
    return *_cells(outcome.total), *(f"{share:.1f}%" for share in shares)


def _queue_rows(runs: Mapping[str, Outcome]) -> Iterator[tuple[str, ...]]:
    for queue in sorted({name for outcome in runs.values() for name in outcome.queues}):
        for run, outcome in runs.items():
            yield queue, run, *_cells(outcome.queues.get(queue, _NOTHING))


def _cells(figures: Figures) -> tuple[str, ...]:
    return (
        str(figures.pods),
        str(figures.never_started),
        _length(figures.wait_p50_s),
        _length(figures.wait_p95_s),
        str(figures.evictions),
        f"{figures.gpu_hours:.1f}",
    )


def _length(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{whole_seconds:02}s"
