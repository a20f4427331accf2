"""`headrace queues`"""

from typing import Annotated

import typer

from headrace.cli.options import LOG_HELP, AtOption, ConfigOption, JsonOption, PoolOption, option
from headrace.cli.terminal import complain, print_json
from headrace.cli.views.queues import Scale, print_queues
from headrace.errors import HeadraceError

_INPUT_SCALES = (
    Scale("gpu", "GPUs"),
    Scale("cpu", "CPU, in the input's unit"),
    Scale("memory", "memory, in the input's unit"),
)
_ONLY_IN_A_LOG = {"version", "offset", "implicit", "usage"}


def queues(
    context: typer.Context,
    log: Annotated[str | None, option("log", LOG_HELP, metavar="LOG")] = None,
    at: AtOption = None,
    pool: PoolOption = None,
    simulate: Annotated[
        str | None,
        option(
            "simulate",
            "Read no log, but the input of KAI-Scheduler's fair-share simulator: "
            "JSON or YAML, or - for stdin.",
            metavar="FILE",
        ),
    ] = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    # Variables and --config serve other commands too, so they give way to what was typed.
    typed = [name for name in ("log", "at", "pool") if _was_typed(context, name)]
    if typed and _was_typed(context, "simulate"):
        raise HeadraceError(f"--simulate reads no log, so --{typed[0]} means nothing", "Drop one.")
    if simulate is not None and not typed:
        _show_simulated(simulate, json)
    elif log is not None:
        _show_logged(log, pool, at, json)
    else:
        raise HeadraceError("there are no queues to show", "Give --log LOG or --simulate FILE.")


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _show_logged(log: str, pool: str | None, at: str | None, json: bool) -> None:
    import asyncio

    from headrace.cli.history import parse_moment, print_heading, read_state
    from headrace.core.rows import queue_rows

    state = asyncio.run(read_state(log, pool, parse_moment(at, "--at")))
    rows = queue_rows(state)
    if json:
        print_json({"queues": {k: row.model_dump(exclude_none=True) for k, row in rows.items()}})
    elif print_heading(state):
        print_queues(rows, with_usage=state.policy.usage_window_ms is not None)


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
