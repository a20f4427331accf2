"""The result of `what-if`, for people and for spreadsheets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, fields

from headrace.cli.terminal import csv_line, length, print_lines, print_table, say
from headrace.clock import timestamp
from headrace.history.what_if.figures import Figures, Outcome
from headrace.history.what_if.node_search import Answer
from headrace.history.what_if.rerun import Comparison

MAX_CHANGES_SHOWN = 10

_FIGURES = ("Pods", "Never started", "Wait p50", "Wait p95", "Evictions", "GPU-hours")
_JOB_FIGURES = ("Jobs", "Jobs never started", "Job wait mean", "Job wait p50", "Job wait p95")
_NOTHING = Figures(0, 0, None, None, 0, 0.0, 0, 0, None, None, None)


def print_comparison_csv(result: Comparison) -> None:
    """A row for each run and queue. The whole cluster's names no queue, and has its allocation."""
    shares = "allocation_percent", "final_allocation_percent"
    rows: list[tuple[object, ...]] = [
        ("run", "queue", "is_parent", *(each.name for each in fields(Figures)), *shares)
    ]
    for run in ("recorded", "baseline", "rerun"):
        outcome: Outcome = getattr(result, run)
        rows.append((run, "", 1, *astuple(outcome.total), *(getattr(outcome, s) for s in shares)))
        for is_parent, queues in ((1, outcome.parents), (0, outcome.queues)):
            rows += ((run, name, is_parent, *astuple(f), "", "") for name, f in queues.items())
    print_lines(csv_line("" if cell is None else str(cell) for cell in row) for row in rows)


def print_search_csv(answer: Answer) -> None:
    headings = "nodes", f"job_wait_{answer.statistic}_s", "allocation_percent", "meets_target"
    rows = ((*astuple(each), int(each.wait_s <= answer.target_s)) for each in answer.trials)
    print_lines(csv_line(map(str, row)) for row in (headings, *rows))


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
    names = (*_FIGURES, *_JOB_FIGURES, "Mean allocation", "Final allocation")
    rows = zip(names, *map(_overall, runs.values()), strict=True)
    print_table("Overall", ("", *runs), rows)
    print_table("Pods by queue", ("Queue", "Run", *_FIGURES), _queue_rows(runs, _figure_cells))
    print_table("Jobs by queue", ("Queue", "Run", *_JOB_FIGURES), _queue_rows(runs, _job_cells))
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
    if result.search:
        say()
        _print_search(result.search)


def _print_search(answer: Answer) -> None:
    rows = (
        (str(each.nodes), length(each.wait_s), f"{each.allocation_percent:.1f}%")
        for each in answer.trials
    )
    headings = "More nodes", f"Job wait {answer.statistic}", "Mean allocation"
    print_table(f"Nodes like {answer.like}", headings, rows)
    where = "all queues" if answer.queue is None else f"the queue {answer.queue}"
    wait, target = f"the {answer.statistic} wait of jobs in {where}", length(answer.target_s)
    if answer.nodes is None:
        say(
            f"Even {answer.trials[-1].nodes} more do not bring {wait} to {target}. A queue's "
            "limit or quota may be the cause, or the jobs may not fit such a node.",
            "yellow",
        )
    elif answer.nodes:
        reached = next(each.wait_s for each in answer.trials if each.nodes == answer.nodes)
        say(
            f"With {answer.nodes} more, {wait} falls from {length(answer.baseline_s)} to "
            f"{length(reached)}. The target is {target}.",
            "green",
        )
    else:
        say(f"No more are needed: {wait} is within {target}.", "green")


def _overall(outcome: Outcome) -> tuple[str, ...]:
    shares = outcome.allocation_percent, outcome.final_allocation_percent
    figures = *_figure_cells(outcome.total), *_job_cells(outcome.total)
    return *figures, *(f"{share:.1f}%" for share in shares)


def _queue_rows(
    runs: Mapping[str, Outcome], cells: Callable[[Figures], tuple[str, ...]]
) -> Iterator[tuple[str, ...]]:
    for queue in sorted({name for outcome in runs.values() for name in outcome.queues}):
        for run, outcome in runs.items():
            yield queue, run, *cells(outcome.queues.get(queue, _NOTHING))


def _figure_cells(figures: Figures) -> tuple[str, ...]:
    return (
        str(figures.pods),
        str(figures.never_started),
        length(figures.wait_p50_s),
        length(figures.wait_p95_s),
        str(figures.evictions),
        f"{figures.gpu_hours:.1f}",
    )


def _job_cells(figures: Figures) -> tuple[str, ...]:
    waits = figures.job_wait_mean_s, figures.job_wait_p50_s, figures.job_wait_p95_s
    return str(figures.jobs), str(figures.jobs_never_started), *map(length, waits)
