"""The commands that check recorded decisions: `audit`, `replay` and `shadow`."""

import asyncio
import re
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from headrace.cli.logs import MAX_OFFSET_DIGITS, parse_moment
from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption, option, words
from headrace.cli.terminal import print_json, progress
from headrace.errors import FOUND_A_FAULT, HeadraceError
from headrace.kube.objects.validation import quote
from headrace_schemas.decisions import Action

if TYPE_CHECKING:
    from headrace.history.audit.auditor import FreshStart
    from headrace.history.audit.hash_chain import Head
    from headrace.history.audit.listings import Period

from dataclasses import asdict

from headrace.cli.logs import FromOption, ToOption, check_range
from headrace.cli.options import duration_ms
from headrace.cli.terminal import complain
from headrace.history.shadow_policy import DEFAULT_PATIENCE_MS

_HEAD = re.compile(rf"([0-9]{{1,{MAX_OFFSET_DIGITS}}}):([0-9a-f]{{64}})")
_FRESH_START = re.compile(rf"([0-9]{{1,{MAX_OFFSET_DIGITS}}}):([0-9a-f]{{16}})")
_ACTIONS = sorted({*get_args(Action), "bind", "hold", "evict"})
_MOMENT = "OFFSET|TIME"

DEFAULT_LIMIT = 50
MAX_LIMIT = 1_000_000


class Listing(StrEnum):
    DECISIONS = "decisions"
    GPU_HOURS = "gpu-hours"


def _filter(name: str, about: str) -> object:
    return option(name, f"For --list: {about} Repeatable.", metavar="NAME")


def audit(
    log: LogOption,
    head: Annotated[
        str | None, option("head", "What an earlier audit printed.", metavar="OFFSET:HASH")
    ] = None,
    acknowledge: Annotated[
        list[str] | None,
        option("acknowledge", "A fresh start that you know of. Repeatable.", metavar="OFFSET:ID"),
    ] = None,
    listing: Annotated[Listing | None, option("list", "List these, and check nothing.")] = None,
    queue: Annotated[list[str] | None, _filter("queue", "this queue and those below.")] = None,
    namespace: Annotated[list[str] | None, _filter("namespace", "pods in this one.")] = None,
    node: Annotated[list[str] | None, _filter("node", "what is on this node.")] = None,
    action: Annotated[list[str] | None, _filter("action", f"{', '.join(_ACTIONS)}.")] = None,
    since: Annotated[str | None, option("since", "For --list: from then.", metavar=_MOMENT)] = None,
    until: Annotated[str | None, option("until", "For --list: to then.", metavar=_MOMENT)] = None,
    pool: PoolOption = None,
    json: JsonOption = False,
    csv: Annotated[bool, option("csv", "For --list: print CSV instead of a table.")] = False,
    config: ConfigOption = None,
) -> None:
    from headrace.cli import logs
    from headrace.cli.views.verify import Format, print_decisions, print_gpu_hours
    from headrace.history.audit.listings import Selection

    if listing is None:
        given = {"queue": queue, "namespace": namespace, "node": node, "action": action}
        _refuse_without_list(given | {"since": since, "until": until, "csv": csv})
        acknowledged = {_parse_fresh_start(each) for each in words(acknowledge)}
        _audit_checks(log, pool, None if head is None else _parse_head(head), acknowledged, json)
        return
    if head is not None:
        raise HeadraceError("--list checks nothing, so it takes no --head", "Drop one of them.")
    if json and csv:
        raise HeadraceError("--json and --csv are both given", "Drop one of them.")
    selection = Selection(*(frozenset(words(each)) for each in (queue, namespace, node, action)))
    _check_actions(selection.actions, listing)
    show = print_decisions if listing is Listing.DECISIONS else print_gpu_hours
    form: Format = "json" if json else "csv" if csv else "table"
    opened = logs.reading(log, pool) if since else logs.reading_from_origin(log, pool)
    asyncio.run(show(opened, _parse_period(since, until), selection, form))


def _audit_checks(
    log: str, pool: str | None, kept: "Head | None", acknowledged: "set[FreshStart]", json: bool
) -> None:
    from headrace.cli import logs
    from headrace.cli.views.verify import audit_document, print_audit
    from headrace.history.audit.auditor import Audit
    from headrace.history.audit.auditor import audit as audit_log

    async def run() -> Audit:
        async with logs.reading(log, pool) as opened:
            with progress("Auditing") as on_progress:
                return await audit_log(opened, kept, on_progress, acknowledged)

    result = asyncio.run(run())
    if json:
        print_json(audit_document(result))
    else:
        print_audit(result, kept)
    if result.found_a_fault:
        raise typer.Exit(FOUND_A_FAULT)


def _refuse_without_list(options: dict[str, object]) -> None:
    if name := next((name for name, value in options.items() if value), None):
        raise HeadraceError(
            f"--{name} is for listings, and the checks always cover the whole log",
            "Add --list decisions or --list gpu-hours, or drop it.",
        )


def _parse_head(text: str) -> "Head":
    from headrace.history.audit.hash_chain import Head

    if found := _HEAD.fullmatch(text.strip().lower()):
        return Head(int(found[1]), found[2])
    raise HeadraceError(
        f"--head {quote(text)} is not an offset, a colon and 64 hex digits",
        "Give the head just as `headrace audit` printed it.",
    )


def _parse_fresh_start(text: str) -> "FreshStart":
    from headrace.history.audit.auditor import FreshStart

    if found := _FRESH_START.fullmatch(text.lower()):
        return FreshStart(int(found[1]), found[2])
    raise HeadraceError(
        f"--acknowledge {quote(text)} is not an offset, a colon and 16 hex digits",
        "Give the fresh start just as `headrace audit` printed it.",
    )


def _parse_period(since: str | None, until: str | None) -> "Period":
    from headrace.history.audit.listings import Period

    period = Period(parse_moment(since, "--since"), parse_moment(until, "--until"))
    for ends in ((period.since, period.until), (period.since_ms, period.until_ms)):
        if isinstance(ends[0], int) and isinstance(ends[1], int) and ends[0] > ends[1]:
            raise HeadraceError("--since is later than --until", "Swap them.")
    return period


def _check_actions(actions: frozenset[str], listing: Listing) -> None:
    if actions and listing is Listing.GPU_HOURS:
        raise HeadraceError("GPU-hours do not go by action", "Drop --action.")
    if unknown := sorted(actions.difference(_ACTIONS)):
        raise HeadraceError(
            f"there is no action {quote(unknown[0])}", f"Give one of {', '.join(_ACTIONS)}."
        )


def replay(
    log: LogOption,
    start: FromOption = None,
    last: ToOption = None,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    from headrace.cli import logs
    from headrace.cli.views.verify import print_replay
    from headrace.history.replay import Replay
    from headrace.history.replay import replay as replay_history
    from headrace.log.interface import MissingRecordError

    check_range(start, last)

    async def run() -> Replay:
        async with logs.reading(log, pool) as opened:
            with progress("Replaying") as on_progress:
                return await replay_history(opened, on_progress, start, last)

    try:
        result = asyncio.run(run())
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
    log: LogOption,
    pending_for: Annotated[
        str,
        option(
            "pending-for",
            "How long the other scheduler has to place a pod that we would place.",
            metavar="DURATION",
        ),
    ] = f"{DEFAULT_PATIENCE_MS // 1000}s",
    latest: Annotated[
        int, option("latest", "How many differences to list.", min=0, max=MAX_LIMIT, metavar="N")
    ] = DEFAULT_LIMIT,
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.cli import logs
    from headrace.cli.views.verify import print_shadow
    from headrace.history.shadow import ShadowReport, report

    patience_ms = duration_ms(pending_for, "--pending-for")
    if not patience_ms:
        raise HeadraceError("--pending-for must be a time above zero", "Write it as 15s or 2m.")

    async def read(patience_ms: int) -> ShadowReport:
        async with logs.reading(log, pool) as opened:
            with progress("Judging") as on_progress:
                return await report(opened, patience_ms, latest, on_progress)

    found = asyncio.run(read(patience_ms))
    logs.say_origin(found.first_offset)
    if json:
        print_json(asdict(found))
    else:
        print_shadow(found)
