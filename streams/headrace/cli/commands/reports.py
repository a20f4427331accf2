"""The commands that report on jobs and their GPU-hours: `jobs` and `usage`."""

from typing import Annotated

import typer

from headrace.cli import logs, options
from headrace.cli.options import MOMENT, option, words
from headrace.cli.terminal import progress, say
from headrace.clock import timestamp

_Queues = Annotated[
    list[str] | None, option("queue", "Only this queue and those below it. Repeatable.", "NAME")
]
_Namespaces = Annotated[
    list[str] | None, option("namespace", "Only this namespace. Repeatable.", "NAME")
]
_Pool = Annotated[str | None, option("pool", "Only this node pool. Default: all.")]
_Csv = Annotated[bool, option("csv", "Print CSV instead of a table.")]


def jobs(
    log: options.Log,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAMESPACE/NAME]", help="A job, or a workload such as a Job."),
    ] = None,
    ended: Annotated[bool, option("all", "List the jobs that have ended too.")] = False,
    queue: _Queues = None,
    namespace: _Namespaces = None,
    since: Annotated[
        str | None, option("since", "List the jobs that have ended since then too.", MOMENT)
    ] = None,
    pool: _Pool = None,
    json: options.Json = False,
    csv: _Csv = False,
) -> None:
    from headrace.api import LogReader
    from headrace.cli.views.reports import MAX_ROWS_SHOWN, print_csv, print_jobs, print_rows
    from headrace.history.reports.jobs import COLUMNS

    options.check_form(json, csv)
    with progress("Reading") as on_progress:
        listing = (reader := LogReader(log, pool, on_progress)).job_listing(
            name and name.strip(), ended, words(queue), words(namespace), since
        )
    logs.say_origin(reader.first_offset)
    if json:
        print_rows("jobs", listing.rows())
    elif csv:
        print_csv(COLUMNS, listing.rows())
    else:
        left_out = max(0, len(listing.ended) - MAX_ROWS_SHOWN)
        rows = list(listing.rows(left_out))
        print_jobs(rows, with_ended=ended or since is not None, ended_before=left_out)
        if reader.time_ms:
            say(f"As of {timestamp(reader.time_ms)}, the log's last record.")


def usage(
    log: options.Log,
    by: Annotated[
        list[str] | None,
        option(
            "by",
            "Some of queue, namespace, model, owner, job, node, pool, label:KEY. Default: queue.",
            "COLUMNS",
        ),
    ] = None,
    queue: _Queues = None,
    namespace: _Namespaces = None,
    node: Annotated[
        list[str] | None, option("node", "Only these nodes; * matches anything.", "PATTERN")
    ] = None,
    since: Annotated[str | None, option("since", "From then.", MOMENT)] = None,
    until: Annotated[str | None, option("until", "To then.", MOMENT)] = None,
    pool: _Pool = None,
    json: options.Json = False,
    csv: _Csv = False,
) -> None:
    from headrace.api import LogReader
    from headrace.cli.views.reports import print_csv, print_rows, print_usage

    options.check_form(json, csv)
    columns = list(dict.fromkeys(words(by))) or ["queue"]
    with progress("Reading") as on_progress:
        rows = (reader := LogReader(log, pool, on_progress)).usage(
            columns,
            queue=words(queue),
            namespace=words(namespace),
            node=words(node),
            since=since,
            until=until,
        )
    logs.say_origin(reader.first_offset)
    if json:
        print_rows("rows", rows)
    elif csv:
        path = ["queue_path"] if "queue" in columns else []
        print_csv([*columns, *path, "gpu_hours", "evicted_gpu_hours"], rows)
    else:
        print_usage(columns, rows)
