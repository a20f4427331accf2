"""The commands that show what a log holds: `state`, `queues`, `explain` and `events`."""

import asyncio
from json import JSONEncoder
from typing import Annotated

import typer

from headrace.cli import logs, options
from headrace.cli.options import LOG_HELP, MOMENT, option
from headrace.cli.terminal import complain, print_json, print_lines
from headrace.cli.views.queues import Scale, print_queues
from headrace.errors import HeadraceError
from headrace.log.interface import TrimmedError

_INPUT_SCALES = (
    Scale("gpu", "GPUs"),
    Scale("cpu", "CPU, in the input's unit"),
    Scale("memory", "memory, in the input's unit"),
)
_ONLY_IN_A_LOG = {"version", "offset", "implicit", "usage"}

_compact_json = JSONEncoder(separators=(",", ":")).encode


def state(
    log: options.Log,
    at: options.At = None,
    since: Annotated[str | None, option("since", "Only what changed after this.", MOMENT)] = None,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.cluster import print_changes, print_state

    end, start = logs.moment(log, pool, at, "--at"), logs.moment(log, pool, since, "--since")
    # The earlier first, since the log may be growing.
    earlier = None if start is None else logs.read_state(log, pool, start)
    found = logs.read_state(log, pool, end)
    if earlier is None:
        print_state(found, json)
    elif earlier.chain.offset > found.chain.offset:
        raise HeadraceError("--since is later than --at", "Swap them.")
    else:
        print_changes(earlier, found, json)


def queues(
    context: typer.Context,
    log: Annotated[str | None, option("log", LOG_HELP, "LOG")] = None,
    at: options.At = None,
    pool: options.Pool = None,
    simulate: Annotated[
        str | None,
        option(
            "simulate",
            "Read no log, but the input of KAI-Scheduler's fair-share simulator: "
            "JSON or YAML, or - for stdin.",
            "FILE",
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    # Variables and --config serve other commands too, so they give way to what was typed.
    typed = [name for name in ("log", "at", "pool") if _was_typed(context, name)]
    if typed and _was_typed(context, "simulate"):
        raise HeadraceError(f"--simulate reads no log, so --{typed[0]} means nothing", "Drop one.")
    if simulate is not None and not typed:
        _show_simulated(simulate, json)
    elif log is not None:
        from headrace.cli.views.cluster import print_shares

        print_shares(logs.read_state(log, pool, logs.moment(log, pool, at, "--at")), json)
    else:
        raise HeadraceError("there are no queues to show", "Give --log LOG or --simulate FILE.")


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _show_simulated(path: str, json: bool) -> None:
    from headrace.manifests.entries import Remarks, read_documents
    from headrace.simulation.fair_shares import simulate_shares

    documents = [each for each in read_documents([path], Remarks()) if each[1].value is not None]
    if len(documents) != 1:
        raise HeadraceError(
            f"--simulate {path} holds {len(documents)} documents",
            "Give it one, with totalResource and queues.",
        )
    file, document = documents[0]
    notes: list[str] = []
    try:
        simulated = simulate_shares(document.value, notes)
    except ValueError as fault:
        raise HeadraceError(f"{file}: {fault}", "Correct it there.") from None
    if json:
        rows = {
            name: {"uid": simulated.uids[name]}
            | row.model_dump(exclude=_ONLY_IN_A_LOG, exclude_none=True)
            for name, row in simulated.queues.items()
        }
        print_json({"queues": rows})
    else:
        print_queues(simulated.queues, _INPUT_SCALES)
    for note in dict.fromkeys(notes):
        complain(f"{file}: {note}")


def explain(
    name: Annotated[str, typer.Argument(metavar="NAMESPACE/NAME", help="A pod, or a job.")],
    log: options.Log,
    at: options.At = None,
    job: Annotated[bool, option("job", "Take the job, where a pod has the same name.")] = False,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.explain import print_explanation
    from headrace.history.explain.explanation import explain as explain_history

    moment = logs.moment(log, pool, at, "--at")
    found = logs.read(
        log,
        pool,
        "Explaining",
        lambda opened, tell: explain_history(opened, name.strip(), moment, tell, as_job=job),
        from_origin=True,
    )
    if json:
        print_json(found.model_dump(mode="json", exclude_none=True))
    else:
        print_explanation(found)


def events(
    log: options.Log,
    start: options.From = None,
    follow: Annotated[bool, option("follow", "Wait for new records.")] = False,
    pool: options.Pool = None,
) -> None:
    from headrace.history.export import lines_of

    async def print_all() -> None:
        async with logs.reading(log, pool) as opened:
            oldest, end = await opened.history.start(), await opened.history.end()
            if start is None:
                logs.say_origin(oldest)
            elif start < oldest:
                raise TrimmedError(oldest)
            first = start or oldest
            async for entry in opened.history.read(min(first, end), None if follow else end):
                if entry.offset >= first:
                    print_lines(map(_compact_json, lines_of(entry)))

    asyncio.run(print_all())
