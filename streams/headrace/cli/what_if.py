"""`headrace what-if`"""

from dataclasses import asdict
from typing import Annotated, Any

from headrace.cli.options import ConfigOption, JsonOption, LogOption, PoolOption, option
from headrace.cli.policy import with_policy_changes
from headrace.cli.terminal import complain, print_json, progress
from headrace.errors import HeadraceError
from headrace.history.what_if.scenario import CHANGEABLE_KINDS, Scenario
from headrace.kube.objects.validation import quote
from headrace_schemas.objects import AnyObject, Kind

_KINDS = ", ".join(CHANGEABLE_KINDS)
# An added queue is younger than every recorded one, whenever the command is run.
_APPLIED_MS = 2**53


@with_policy_changes
def what_if(
    *,
    log: LogOption,
    apply: Annotated[
        list[str] | None,
        option("apply", f"Manifests to add or replace: {_KINDS}. Repeatable.", metavar="FILE"),
    ] = None,
    remove: Annotated[
        list[str] | None,
        option("remove", "Such as node/gpu-7 or 'node/t4-*'. Repeatable.", metavar="KIND/NAME"),
    ] = None,
    since: Annotated[
        str | None, option("since", "Start from the state here.", metavar="OFFSET|TIME")
    ] = None,
    until: Annotated[
        str | None, option("until", "Default: the end.", metavar="OFFSET|TIME")
    ] = None,
    policy: dict[str, Any],
    pool: PoolOption = None,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    import asyncio

    from headrace.cli import logs
    from headrace.cli.history import parse_moment
    from headrace.cli.views.what_if import print_comparison
    from headrace.history.what_if import rerun

    start, end = parse_moment(since, "--since"), parse_moment(until, "--until")
    scenario = Scenario(
        applied=_read(apply) if apply else (),
        removed=[_kind_and_name(each) for each in remove or ()],
        scheduler_names=policy.pop("scheduler_names", None),
        policy=policy,
    )

    async def run() -> rerun.Comparison:
        reading = logs.reading_from_origin if start is None else logs.reading
        async with reading(log, pool) as opened:
            return await rerun.what_if(opened, scenario, start, end, progress)

    result = asyncio.run(run())
    if json:
        print_json(asdict(result))
    else:
        print_comparison(result)


def _read(files: list[str]) -> list[AnyObject]:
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
        if item.collection not in CHANGEABLE_KINDS:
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
