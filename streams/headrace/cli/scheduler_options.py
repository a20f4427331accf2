"""The options that configure the scheduler: its policy, and how the node agents are installed."""

import inspect
import re
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from headrace.cli.options import (
    MILLI,
    NEVER_SPELLED,
    Placement,
    PlacementOption,
    duration_ms,
    option,
    thousandths,
    words,
)
from headrace.cli.terminal import complain
from headrace.errors import HeadraceError
from headrace_schemas.events import NEVER, Policy

MAX_MOVED_JOBS = 1_000_000

_DEFAULT = Policy()
# The option that sets each field with a lower bound, and the bound in the option's terms.
_MINIMUMS = {
    "saturation_multiplier_milli": ("--saturation-multiplier", "1"),
    "usage_window_ms": ("--usage-window", "1m"),
    "usage_half_life_ms": ("--usage-half-life", "1ms"),
    "usage_weight_milli": ("--usage-weight", "0"),
}

_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


class MinRuntimeSource(StrEnum):
    LCA = "lca"
    QUEUE = "queue"


class HamiScoring(StrEnum):
    CURRENT = "2.10"
    CLASSIC = "classic"


class CardOrder(StrEnum):
    BINPACK = "binpack"
    SPREAD = "spread"


_DEFAULT_SCORING = HamiScoring(_DEFAULT.hami_scoring)
_DEFAULT_CARD_ORDER = CardOrder(_DEFAULT.hami_card_order)
_DEFAULT_SOURCE = MinRuntimeSource(_DEFAULT.reclaim_min_runtime_from)


def _duration_option(name: str, about: str) -> Any:
    return option(name, about, metavar=f"DURATION|{NEVER_SPELLED}")


def _spelled(length_ms: int | None) -> str:
    return NEVER_SPELLED if length_ms is None or length_ms == NEVER else f"{length_ms / MILLI:g}s"


def _policy_of_options(
    policy: PlacementOption = Placement.BINPACK,
    scheduler_name: Annotated[
        list[str] | None,
        option(
            "scheduler-name",
            "Serve pods with this schedulerName. Repeatable. Default: headrace; for run --shadow, "
            "default-scheduler; for what-if, as recorded.",
        ),
    ] = None,
    evictions: Annotated[
        bool, option("evictions/--no-evictions", "Whether any pod may be evicted, for any reason.")
    ] = _DEFAULT.evictions,
    stale_gang_grace: Annotated[
        str, _duration_option("stale-gang-grace", "After this, a broken gang yields its room.")
    ] = _spelled(_DEFAULT.stale_gang_grace_ms),
    starvation_after: Annotated[
        str, _duration_option("starvation-after", "Keep freed room for a job that waits this long.")
    ] = _spelled(_DEFAULT.starvation_ms),
    max_moved_jobs: Annotated[
        int,
        option(
            "max-moved-jobs",
            "How many jobs one consolidation may move. 0 turns it off.",
            min=0,
            max=MAX_MOVED_JOBS,
            metavar="N",
        ),
    ] = _DEFAULT.max_moved_jobs,
    saturation_multiplier: Annotated[
        str,
        option(
            "saturation-multiplier",
            "At least 1. Higher makes it harder to reclaim beyond a fair share.",
            metavar="NUMBER",
        ),
    ] = f"{_DEFAULT.saturation_multiplier_milli / MILLI:g}",
    reclaim_min_runtime_from: Annotated[
        MinRuntimeSource,
        option(
            "reclaim-min-runtime-from",
            "Look for a victim's reclaimMinRuntime upward from where its branch parts from the "
            "reclaimer's (lca), or from its own queue.",
        ),
    ] = _DEFAULT_SOURCE,
    usage_window: Annotated[
        str, _duration_option("usage-window", "Count this much past use in fair shares, as in 7d.")
    ] = _spelled(_DEFAULT.usage_window_ms),
    usage_half_life: Annotated[
        str, _duration_option("usage-half-life", "Past use of this age counts half.")
    ] = _spelled(_DEFAULT.usage_half_life_ms),
    usage_weight: Annotated[
        str,
        option("usage-weight", "How much past use counts: KAI's kValue.", metavar="NUMBER"),
    ] = f"{_DEFAULT.usage_weight_milli / MILLI:g}",
    hami_scoring: Annotated[
        HamiScoring, option("hami-scoring", "Which of HAMi's releases to score cards as.")
    ] = _DEFAULT_SCORING,
    hami_card_policy: Annotated[
        CardOrder, option("hami-card-policy", "How to choose among a HAMi node's cards.")
    ] = _DEFAULT_CARD_ORDER,
) -> Policy:
    names = tuple(sorted(set(words(scheduler_name))))
    return _validated(
        # Left unset if none is given, since some commands have a default of their own.
        **({"scheduler_names": names} if names else {}),
        placement=policy.value,
        evictions=evictions,
        stale_gang_grace_ms=duration_ms(stale_gang_grace, "--stale-gang-grace", NEVER),
        starvation_ms=duration_ms(starvation_after, "--starvation-after", NEVER),
        max_moved_jobs=max_moved_jobs,
        saturation_multiplier_milli=thousandths(saturation_multiplier, "--saturation-multiplier"),
        reclaim_min_runtime_from=reclaim_min_runtime_from.value,
        usage_window_ms=duration_ms(usage_window, "--usage-window"),
        usage_half_life_ms=duration_ms(usage_half_life, "--usage-half-life"),
        usage_weight_milli=thousandths(usage_weight, "--usage-weight"),
        hami_scoring=hami_scoring.value,
        hami_card_order=hami_card_policy.value,
    )


_OPTIONS = list(inspect.signature(_policy_of_options).parameters.values())
# The field that each option sets, where their names differ.
_FIELDS = {
    "policy": "placement",
    "scheduler_name": "scheduler_names",
    "stale_gang_grace": "stale_gang_grace_ms",
    "starvation_after": "starvation_ms",
    "saturation_multiplier": "saturation_multiplier_milli",
    "usage_window": "usage_window_ms",
    "usage_half_life": "usage_half_life_ms",
    "usage_weight": "usage_weight_milli",
    "hami_card_policy": "hami_card_order",
}


def with_policy_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put the options in the place of the command's `policy` parameter, and pass it the result."""

    def whole(given: dict[str, Any]) -> Policy:
        policy = _policy_of_options(**given)
        tuned = (
            policy.usage_half_life_ms or policy.usage_weight_milli != _DEFAULT.usage_weight_milli
        )
        if tuned and policy.usage_window_ms is None:
            complain("--usage-half-life and --usage-weight have no effect without --usage-window")
        return policy

    return _with_options(command, _OPTIONS, whole)


def with_policy_changes(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise, but no option has a default, and `policy` is a dict of the fields that were set."""

    def changes(given: dict[str, Any]) -> dict[str, object]:
        given = {name: value for name, value in given.items() if value is not None}
        fields = {_FIELDS.get(name, name) for name in given}
        return _policy_of_options(**given).model_dump(include=fields, exclude_unset=True)

    return _with_options(command, [each.replace(default=None) for each in _OPTIONS], changes)


def _with_options(
    command: Callable[..., None],
    options: Sequence[inspect.Parameter],
    build: Callable[[dict[str, Any]], object],
) -> Callable[..., None]:
    @wraps(command)
    def with_options(**given: Any) -> None:
        policy = build({each.name: given.pop(each.name) for each in options})
        command(policy=policy, **given)

    parameters = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own in inspect.signature(command).parameters.items()
        for each in (options if name == "policy" else [own])
    ]
    # Typer reads both of these.
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _validated(**fields: object) -> Policy:
    try:
        return Policy.model_validate(fields)
    except ValidationError as failure:
        field = str(failure.errors()[0]["loc"][0])
        if field not in _MINIMUMS:
            raise
        flag, least = _MINIMUMS[field]
        raise HeadraceError(f"{flag} is too small", f"Give at least {least}.") from None


def _of_form(pattern: str, form: str) -> Callable[[str], str]:
    """Or the slip would show only when the first such pod fails to bind."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise typer.BadParameter(f"give {form}, in small letters, digits and dashes")
        return text

    return checked


def _checked_models(file: str | None) -> str | None:
    """While the options are read, so that a bad file leaves no empty log behind."""
    from headrace.kube.dialects.nvidia.mig_file import load_mig_models

    load_mig_models(file)
    return file


MigProfilesOption = Annotated[
    str | None,
    option(
        "mig-profiles",
        "MIG profiles of further GPU models.",
        metavar="FILE",
        callback=_checked_models,
    ),
]
MpsConfigMapOption = Annotated[
    str,
    option(
        "mps-config-map",
        "That of nos's device plugin.",
        metavar="NAMESPACE/NAME",
        callback=_of_form(f"{_NAMESPACE}/{_NAME}", "NAMESPACE/NAME"),
    ),
]
ReservationNamespaceOption = Annotated[
    str,
    option(
        "reservation-namespace",
        "For the pods that hold cards for fractions.",
        metavar="NAMESPACE",
        callback=_of_form(_NAMESPACE, "a namespace"),
    ),
]
ReservationImageOption = Annotated[
    str, option("reservation-image", "The image of those pods.", metavar="IMAGE")
]
ReservationRuntimeOption = Annotated[
    str | None,
    option("reservation-runtime-class", "Their runtime class, if GPUs need one.", metavar="NAME"),
]
