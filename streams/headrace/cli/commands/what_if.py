"""`what-if`: a recorded history, run again with changes."""

import re
from dataclasses import asdict
from typing import Annotated, Any, Literal

from headrace.cli import logs, options
from headrace.cli.options import MOMENT, option
from headrace.cli.scheduler_options import with_policy_changes
from headrace.cli.terminal import complain, print_json, progress
from headrace.errors import HeadraceError
from headrace.history.what_if.scenario import CHANGEABLE_KINDS, Scenario
from headrace.kube.objects.validation import quote
from headrace_schemas.objects import AnyObject, Kind

_KINDS = ", ".join(CHANGEABLE_KINDS)
# An added queue is younger than every recorded one, whenever the command is run.
_APPLIED_MS = 2**53

MAX_MORE_NODES = 4096


@with_policy_changes
def what_if(
    *,
    log: options.Log,
    apply: Annotated[
        list[str] | None,
        option("apply", f"Manifests to add or replace: {_KINDS}. Repeatable.", "FILE"),
    ] = None,
    remove: Annotated[
        list[str] | None,
        option("remove", "Such as node/gpu-7 or 'node/t4-*'. Repeatable.", "KIND/NAME"),
    ] = None,
    since: Annotated[str | None, option("since", "Start from the state here.", MOMENT)] = None,
    until: Annotated[str | None, option("until", "Default: the end.", MOMENT)] = None,
    more_like: Annotated[
        str | None,
        option("more-like", "Find how many more nodes like this one reach --target.", "NODE"),
    ] = None,
    target: Annotated[
        str,
        option("target", "For --more-like: a wait such as 30m, or a share of today's.", "WAIT"),
    ] = "50%",
    of: Annotated[
        Literal["mean", "p50", "p95"], option("of", "For --more-like: which figure of jobs' waits.")
    ] = "p95",
    in_queue: Annotated[
        str | None, option("in-queue", "For --more-like: whose waits. Default: all.", "QUEUE")
    ] = None,
    max_nodes: Annotated[
        int,
        option("max-nodes", "For --more-like: the most to try.", "N", min=1, max=MAX_MORE_NODES),
    ] = 256,
    policy: dict[str, Any],
    pool: options.Pool = None,
    json: options.Json = False,
    csv: Annotated[bool, option("csv", "Print CSV instead of tables.")] = False,
) -> None:
    from headrace.cli.views.what_if import print_comparison, print_comparison_csv, print_search_csv
    from headrace.history.what_if import rerun
    from headrace.history.what_if.node_search import Question

    options.check_form(json, csv)
    question = Question(more_like or "", in_queue, of, *_parse_target(target), max_nodes)
    if not more_like and question != Question(""):
        raise HeadraceError(
            "--target, --of, --in-queue and --max-nodes belong to a search for nodes",
            "Add --more-like NODE.",
        )
    asked = question if more_like else None
    start, end = logs.moment(log, pool, since, "--since"), logs.moment(log, pool, until, "--until")
    scenario = Scenario(
        applied=_read_applied(apply) if apply else (),
        removed=[_kind_and_name(each) for each in remove or ()],
        scheduler_names=policy.pop("scheduler_names", None),
        policy=policy,
    )
    result = logs.read(
        log,
        pool,
        None,
        lambda opened, _: rerun.what_if(opened, scenario, start, end, progress, asked),
        from_origin=start is None,
    )
    if json:
        print_json(asdict(result))
    elif not csv:
        print_comparison(result)
    elif result.search:
        print_search_csv(result.search)
    else:
        print_comparison_csv(result)


def _parse_target(text: str) -> tuple[float, int | None]:
    """A percentage, or else a wait."""
    if share := re.fullmatch(r"(100|[0-9]{1,2}(?:\.[0-9]+)?) ?%", text.strip()):
        return float(share[1]), None
    if "%" in text or (wait_ms := options.duration_ms(text, "--target")) is None or wait_ms < 0:
        raise HeadraceError(
            f"--target {quote(text)} is neither a wait nor a share of today's",
            "Write it as 30m, or as a percentage from 0% to 100%.",
        )
    return 0, wait_ms


def _read_applied(files: list[str]) -> list[AnyObject]:
    from headrace.manifests.cluster import read_cluster

    manifests = read_cluster(files, _APPLIED_MS)
    # A rerun with a half-read queue would give figures that look like an answer.
    if manifests.problems:
        for problem in manifests.problems[:-1]:
            complain(problem)
        raise HeadraceError(manifests.problems[-1], "Correct the input of --apply.")
    if manifests.admission_rules:
        raise HeadraceError(
            f"--apply cannot add the {manifests.admission_rules[0]}, since the log holds pods as "
            "they were admitted",
            f"Give only {_KINDS}. `headrace plan` applies it to new pods.",
        )
    for item in manifests.objects:
        if item.collection not in (*CHANGEABLE_KINDS, "SelectorResults"):
            raise HeadraceError(
                f"--apply cannot change {item.collection} {item.key}", f"Give only {_KINDS}."
            )
    if not manifests.objects:
        cause = "; ".join(["--apply found nothing to change", *manifests.notes[:1]])
        raise HeadraceError(cause, f"Give manifests of {_KINDS}.")
    for note in manifests.notes:
        complain(note)
    return manifests.objects


def _kind_and_name(text: str) -> tuple[Kind, str]:
    written, _, name = text.strip().partition("/")
    kind = next((each for each in CHANGEABLE_KINDS if each.lower() == written.lower()), None)
    if not (kind and name):
        raise HeadraceError(
            f"--remove {quote(text)} is not KIND/NAME", f"The kinds are {_KINDS}, as in node/gpu-7."
        )
    return kind, name
