"""The commands that check what was recorded: `audit`, `replay`, `shadow` and `forecasts`."""

import re
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import typer

from headrace.cli import logs, options
from headrace.cli.options import (
    MOMENT,
    check_range,
    duration_ms,
    option,
    words,
)
from headrace.cli.terminal import complain, print_json
from headrace.errors import FOUND_A_FAULT, HeadraceError
from headrace.history.moments import MAX_OFFSET_DIGITS
from headrace.history.shadow_policy import DEFAULT_PATIENCE_MS
from headrace.kube.objects.validation import quote
from headrace.log.interface import MissingRecordError
from headrace_schemas.decisions import Action

if TYPE_CHECKING:
    from headrace.history.audit.listings import Period


_ACTIONS = sorted({*get_args(Action), "bind", "hold", "evict"})

DEFAULT_LIMIT = 50
MAX_LIMIT = 1_000_000

Listing = Literal["decisions", "gpu-hours"]


def _filter(name: str, about: str) -> object:
    return option(name, f"For --list: {about} Repeatable.", "NAME")


def audit(
    log: options.Log,
    head: Annotated[
        str | None, option("head", "What an earlier audit printed.", "OFFSET:HASH")
    ] = None,
    acknowledge: Annotated[
        list[str] | None,
        option("acknowledge", "A fresh start that you know of. Repeatable.", "OFFSET:ID"),
    ] = None,
    listing: Annotated[Listing | None, option("list", "List these, and check nothing.")] = None,
    queue: Annotated[list[str] | None, _filter("queue", "this queue and those below.")] = None,
    namespace: Annotated[list[str] | None, _filter("namespace", "pods in this one.")] = None,
    node: Annotated[list[str] | None, _filter("node", "on this node; * matches anything.")] = None,
    action: Annotated[list[str] | None, _filter("action", f"{', '.join(_ACTIONS)}.")] = None,
    since: Annotated[str | None, option("since", "For --list: from then.", MOMENT)] = None,
    until: Annotated[str | None, option("until", "For --list: to then.", MOMENT)] = None,
    pool: options.Pool = None,
    json: options.Json = False,
    csv: Annotated[bool, option("csv", "For --list: print CSV instead of a table.")] = False,
) -> None:
    from headrace.cli.views.verify import Format, print_decisions, print_gpu_hours
    from headrace.history.audit.listings import Selection, check_actions

    if listing is None:
        given = {"queue": queue, "namespace": namespace, "node": node, "action": action}
        named = given | {"since": since, "until": until, "csv": csv}
        if name := next((name for name, value in named.items() if value), None):
            raise HeadraceError(
                f"--{name} is for listings, and the checks always cover the whole log",
                "Add --list decisions or --list gpu-hours, or drop it.",
            )
        _run_checks(log, pool, head, words(acknowledge), json)
        return
    if head is not None:
        raise HeadraceError("--list checks nothing, so it takes no --head", "Drop one of them.")
    options.check_form(json, csv)
    selection = Selection(*(frozenset(words(each)) for each in (queue, namespace, node, action)))
    if selection.actions and listing == "gpu-hours":
        raise HeadraceError("GPU-hours do not go by action", "Drop --action.")
    check_actions(selection.actions)
    if selection.queues:
        from headrace.api import check_queues

        logs.read(log, pool, None, lambda opened, _: check_queues([opened], selection.queues))
    show = print_decisions if listing == "decisions" else print_gpu_hours
    form: Format = "json" if json else "csv" if csv else "table"
    read = partial(logs.read, log, pool, "Reading", from_origin=not since)
    show(read, _parse_period(log, pool, since, until), selection, form)


def _run_checks(log: str, pool: str | None, head: str | None, known: list[str], json: bool) -> None:
    from headrace.cli.views.verify import audit_document, print_audit
    from headrace.history.audit.auditor import FreshStart, audit
    from headrace.history.audit.hash_chain import Head

    starts = {FreshStart(*_offset_and_hash("--acknowledge", each, 16)) for each in known}
    kept = None if head is None else Head(*_offset_and_hash("--head", head, 64))
    result = logs.read(log, pool, "Auditing", lambda log, tell: audit(log, kept, tell, starts))
    if json:
        print_json(audit_document(result))
    else:
        print_audit(result, kept)
    if result.found_a_fault:
        raise typer.Exit(FOUND_A_FAULT)


def _offset_and_hash(flag: str, text: str, digits: int) -> tuple[int, str]:
    form = rf"([0-9]{{1,{MAX_OFFSET_DIGITS}}}):([0-9a-f]{{{digits}}})"
    if found := re.fullmatch(form, text.strip().lower()):
        return int(found[1]), found[2]
    raise HeadraceError(
        f"{flag} {quote(text)} is not an offset, a colon and {digits} hex digits",
        "Give it just as `headrace audit` printed it.",
    )


def _parse_period(log: str, pool: str | None, since: str | None, until: str | None) -> "Period":
    from headrace.history.audit.listings import Period

    period = Period(
        logs.moment(log, pool, since, "--since"), logs.moment(log, pool, until, "--until")
    )
    for ends in ((period.since, period.until), (period.since_ms, period.until_ms)):
        if isinstance(ends[0], int) and isinstance(ends[1], int) and ends[0] > ends[1]:
            raise HeadraceError("--since is later than --until", "Swap them.")
    return period


def replay(
    log: options.Log,
    start: options.From = None,
    last: options.To = None,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.verify import print_replay
    from headrace.history.replay import replay as replay_history

    check_range(start, last)
    try:
        result = logs.read(
            log, pool, "Replaying", lambda log, tell: replay_history(log, tell, start, last)
        )
    except MissingRecordError as gap:
        complain(str(gap))
        raise typer.Exit(FOUND_A_FAULT) from None
    if json:
        print_json(asdict(result))
    else:
        print_replay(result)
    if result.found_a_fault:
        raise typer.Exit(FOUND_A_FAULT)


def shadow(
    log: options.Log,
    pending_for: Annotated[
        str,
        option(
            "pending-for",
            "How long the other scheduler has to place a pod that we would place.",
            "DURATION",
        ),
    ] = f"{DEFAULT_PATIENCE_MS // 1000}s",
    latest: Annotated[
        int, option("latest", "How many differences to list.", "N", min=0, max=MAX_LIMIT)
    ] = DEFAULT_LIMIT,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.verify import print_shadow
    from headrace.history.shadow import report

    patience_ms = duration_ms(pending_for, "--pending-for")
    if not patience_ms:
        raise HeadraceError("--pending-for must be a time above zero", "Write it as 15s or 2m.")
    found = logs.read(
        log, pool, "Judging", lambda log, tell: report(log, patience_ms, latest, tell)
    )
    logs.say_origin(found.first_offset)
    if json:
        print_json(asdict(found))
    else:
        print_shadow(found)


def forecasts(
    log: options.Log,
    since: Annotated[str | None, option("since", "Judge those made after this.", MOMENT)] = None,
    every: Annotated[
        int | None,
        option("every", "Compute them again, each time N more jobs have had to wait.", "N", min=1),
    ] = None,
    pool: options.Pool = None,
    json: options.Json = False,
) -> None:
    from headrace.cli.views.forecasts import print_report
    from headrace.history.forecast_report import report

    start = logs.moment(log, pool, since, "--since")
    result = logs.read(
        log,
        pool,
        "Reading",
        lambda opened, tell: report(opened, start, every, tell),
        from_origin=start is None,
    )
    if json:
        print_json(asdict(result))
    else:
        print_report(result)
