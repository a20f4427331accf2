"""The report on past forecasts, for people."""

from headrace.cli.terminal import length, print_table, say
from headrace.history.forecast_report import Accuracy, Report

_HEADINGS = ("Forecasts", "In range", "Early", "Late", "Range", "Error", "Recent mean", "Limits")


def print_report(report: Report) -> None:
    if every := report.recomputed_every:
        say(f"{report.rounds} rounds were recomputed, one each time {every} more jobs had to wait.")
    else:
        say(f"The log holds {report.rounds} rounds of forecasts.")
    say(
        f"{report.jobs_that_waited} jobs started after a wait. {report.jobs_started_at_once} "
        "started at once, and are in none of the figures."
    )
    for reason, count in report.no_basis.items():
        say(f"{count} forecasts gave no start ({reason}).")
    if report.unresolved:
        say(
            f"{report.unresolved} forecasts are for jobs that were deleted or still wait, and "
            f"{report.overdue} of those are overdue."
        )
    say()
    if not report.every.forecasts:
        again = "a lower --every" if every else "--every 25"
        say(f"No forecast can be judged yet. To compute some for the past, give {again}.", "yellow")
        return
    groups = {
        "Each job's first": report.first,
        "All": report.every,
        "Before an hour's wait or more": report.long_waits,
    }
    print_table("Forecasts and starts", ("", *_HEADINGS), map(_cells, groups, groups.values()))
    if len(queues := report.queues) > 1:
        print_table("Each job's first", ("Queue", *_HEADINGS), map(_cells, queues, queues.values()))
    say(
        "The range is meant to hold 80% of the starts. The last four columns are medians: the "
        "range's width, the error of the expected start, and the errors of guessing by the queue's "
        "recent mean wait and by time limits alone."
    )


def _cells(name: str, found: Accuracy) -> tuple[str, ...]:
    shares = found.in_range_percent, found.early_percent, found.late_percent
    errors = found.median_error_s, found.recent_mean_error_s, found.limits_alone_error_s
    return (
        name,
        str(found.forecasts),
        *("-" if share is None else f"{share:.0f}%" for share in shares),
        *map(length, (found.median_range_s, *errors)),
    )
