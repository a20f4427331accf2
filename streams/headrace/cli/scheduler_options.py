"""The options that configure the scheduler: its policy, and how the node agents are installed.

A command names one parameter, `policy` or `agents`, and a decorator puts the options in its place.
"""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple

import typer
from pydantic import ValidationError

from headrace.cli.options import (
    MILLI,
    NEVER_SPELLED,
    PLACEMENT_HELP,
    duration_ms,
    option,
    thousandths,
    words,
)
from headrace.cli.terminal import complain
from headrace.errors import HeadraceError
from headrace.kube.device_plugins.adapter import AgentSettings
from headrace_schemas.events import DEFAULT_PLACEMENT, NEVER, Policy

MAX_MOVED_JOBS = 1_000_000

_DEFAULT = Policy(placement=DEFAULT_PLACEMENT)
_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"

Command = Callable[..., None]


class _Option(NamedTuple):
    name: str
    about: str
    least: str = "0"
    """The field's lower bound, as it would be typed."""


# By field of `Policy`, which gives the type and the default.
_POLICY_OPTIONS = {
    "placement": _Option("policy", PLACEMENT_HELP),
    "scheduler_names": _Option(
        "scheduler-name",
        "Serve pods with this schedulerName. Repeatable. Default: headrace; for run --shadow, "
        "default-scheduler; for what-if, as recorded.",
    ),
    "evictions": _Option(
        "evictions/--no-evictions", "Whether any pod may be evicted, for any reason."
    ),
    "stale_gang_grace_ms": _Option(
        "stale-gang-grace", "After this, a gang below its minimum may be evicted."
    ),
    "starvation_ms": _Option(
        "starvation-after", "Keep nodes for a large job that waits this long, or sooner by limits."
    ),
    "max_moved_jobs": _Option(
        "max-moved-jobs", "How many jobs may be evicted and restarted elsewhere so that one fits."
    ),
    "saturation_multiplier_milli": _Option(
        "saturation-multiplier",
        "At least 1. Higher makes it harder to reclaim beyond a fair share.",
        least="1",
    ),
    "reclaim_min_runtime_from": _Option(
        "reclaim-min-runtime-from",
        "Look for a victim's reclaimMinRuntime upward from where its branch parts from the "
        "reclaimer's (lca), or from its own queue.",
    ),
    "usage_window_ms": _Option(
        "usage-window", "Count this much past use in fair shares, as in 7d.", least="1m"
    ),
    "usage_half_life_ms": _Option("usage-half-life", "Past use of this age counts half.", "1ms"),
    "usage_weight_milli": _Option("usage-weight", "How much past use counts: KAI's kValue."),
    "hami_scoring": _Option("hami-scoring", "Which of HAMi's releases to score cards as."),
    "hami_card_order": _Option("hami-card-policy", "How to choose among a HAMi node's cards."),
}


def with_policy_options(command: Command) -> Command:
    def build(**given: Any) -> Policy:
        policy = _policy(given)
        is_weighted = policy.usage_weight_milli != _DEFAULT.usage_weight_milli
        if (policy.usage_half_life_ms or is_weighted) and policy.usage_window_ms is None:
            complain("--usage-half-life and --usage-weight have no effect without --usage-window")
        return policy

    return _expand(command, "policy", list(map(_policy_parameter, _POLICY_OPTIONS)), build)


def with_policy_changes(command: Command) -> Command:
    """No option has a default, and `policy` is a dict of the fields that were set."""
    options = [_policy_parameter(field).replace(default=None) for field in _POLICY_OPTIONS]
    return _expand(
        command, "policy", options, lambda **given: _policy(given).model_dump(exclude_unset=True)
    )


def with_agent_options(*fields: str) -> Callable[[Command], Command]:
    """For these fields of `AgentSettings`, or for all that have an option."""
    declared = signature(AgentSettings).parameters
    options = [
        declared[field].replace(annotation=Annotated[declared[field].annotation, details])
        for field, details in _agent_options().items()
        if field in fields or not fields
    ]
    return lambda command: _expand(command, "agents", options, AgentSettings)


def _expand(
    command: Command, name: str, options: Sequence[Parameter], build: Callable[..., object]
) -> Command:
    @wraps(command)
    def with_options(**given: Any) -> None:
        built = build(**{each.name: given.pop(each.name) for each in options})
        command(**given, **{name: built})

    parameters = [
        each.replace(kind=Parameter.KEYWORD_ONLY)
        for own in signature(command).parameters.values()
        for each in (options if own.name == name else [own])
    ]
    # Typer reads both of these.
    with_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def _policy_parameter(field: str) -> Parameter:
    name, about, _ = _POLICY_OPTIONS[field]
    kind: Any = Policy.model_fields[field].annotation
    default, details = getattr(_DEFAULT, field), option(name, about)
    if field.endswith("_ms"):
        default = NEVER_SPELLED if default in (None, NEVER) else f"{default / MILLI:g}s"
        kind, details = str, option(name, about, f"DURATION|{NEVER_SPELLED}")
    elif field.endswith("_milli"):
        kind, default, details = str, f"{default / MILLI:g}", option(name, about, "NUMBER")
    elif field == "max_moved_jobs":
        details = option(name, about, "N", min=0, max=MAX_MOVED_JOBS)
    elif field == "scheduler_names":
        # Left unset if none is given, since some commands have a default of their own.
        kind, default = list[str] | None, None
    annotation = Annotated[kind, details]
    return Parameter(field, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _policy(given: dict[str, Any]) -> Policy:
    given["scheduler_names"] = tuple(sorted(set(words(given["scheduler_names"])))) or None
    fields = {field: value for field, value in given.items() if value is not None}
    for field, text in fields.items():
        flag = f"--{_POLICY_OPTIONS[field].name}"
        if field.endswith("_ms"):
            # A field that is null by default takes null for never.
            fields[field] = duration_ms(text, flag, getattr(_DEFAULT, field) and NEVER)
        elif field.endswith("_milli"):
            fields[field] = thousandths(text, flag)
    try:
        return Policy.model_validate(fields)
    except ValidationError as failure:
        name, _, least = _POLICY_OPTIONS[str(failure.errors()[0]["loc"][0])]
        raise HeadraceError(f"--{name} is too small", f"Give at least {least}.") from None


def _agent_options() -> dict[str, Any]:
    return {
        "mig_profiles": option(
            "mig-profiles", "MIG profiles of further GPU models.", "FILE", callback=_checked_models
        ),
        "mps_config_map": option(
            "mps-config-map",
            "That of nos's device plugin.",
            "NAMESPACE/NAME",
            callback=_of_form(f"{_NAMESPACE}/{_NAME}", "NAMESPACE/NAME"),
        ),
        "reservation_namespace": option(
            "reservation-namespace",
            "For the pods that reserve cards for fractions.",
            "NAMESPACE",
            callback=_of_form(_NAMESPACE, "a namespace"),
        ),
        "reservation_image": option("reservation-image", "The image of those pods.", "IMAGE"),
        "reservation_runtime_class": option(
            "reservation-runtime-class", "Their runtime class, if GPUs need one.", "NAME"
        ),
    }


def _of_form(pattern: str, form: str) -> Callable[[str], str]:
    """Or the slip would show only when the first such pod fails to bind."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise typer.BadParameter(f"give {form}, in small letters, digits and dashes")
        return text

    return checked


def _checked_models(file: str | None) -> str | None:
    """While the options are read, so that a bad file leaves no empty log behind."""
    from headrace.kube.device_plugins.mig_models import load_mig_models

    load_mig_models(file)
    return file
