"""The options that commands share. Each is also a HEADRACE_* variable and a key of --config."""

from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.config import apply_config
from headrace.clock import zoned_time
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace_schemas.events import Policy


def option(name: str, about: str, **details: Any) -> Any:
    """A switch that is on by default is named `it/--no-it`."""
    variable = "HEADRACE_" + name.partition("/")[0].upper().replace("-", "_")
    return typer.Option(f"--{name}", help=about, envvar=variable, show_envvar=False, **details)


class Placement(StrEnum):
    BINPACK = "binpack"
    SPREAD = "spread"
    VALUE = "value"


LOG_HELP = "An SQLite file, or kafka://HOST:PORT[/PREFIX]."

LogOption = Annotated[str, option("log", LOG_HELP, metavar="LOG")]
NewLogOption = Annotated[str | None, option("log", f"Where to record. {LOG_HELP}", metavar="LOG")]
PoolOption = Annotated[str | None, option("pool", "The node pool, if the log has several.")]
JsonOption = Annotated[bool, option("json", "Print one JSON document instead of tables.")]
PlacementOption = Annotated[Placement, option("policy", "How to choose among the nodes that fit.")]
AtOption = Annotated[str | None, option("at", "Default: the end.", metavar="OFFSET|TIME")]
ConfigOption = Annotated[
    str | None,
    option(
        "config", "A YAML file of these options.", metavar="FILE", is_eager=True,
        callback=apply_config,
    ),
]  # fmt: skip


def _use_kafka_config(context: typer.Context, file: str | None) -> None:
    if not context.resilient_parsing:
        from headrace.log.kafka_security import use_config

        use_config(file)


KafkaConfigOption = Annotated[
    str | None,
    option(
        "kafka-config", "TLS and SASL settings for Kafka.", metavar="FILE", expose_value=False,
        callback=_use_kafka_config,
    ),
]  # fmt: skip


def words(values: list[str] | None) -> list[str]:
    """A repeatable option's values, which may also be joined by commas."""
    found = [word for value in values or () for word in value.replace(",", " ").split()]
    for word in found:
        if not word.isprintable():
            raise HeadraceError(f"{word!a} is not a name", "Type it again, in plain characters.")
    return found


def policy_from(placement: Placement, *, evictions: bool = True) -> "Policy":
    from headrace_schemas.events import Policy

    return Policy.model_validate({"placement": placement.value, "evictions": evictions})


def parse_time(text: str, flag: str, alternative: str = "") -> datetime:
    from headrace.kube.objects.validation import quote

    if (moment := zoned_time(text)) is None:
        raise HeadraceError(
            f"{flag} {quote(text)} is not a time with a zone",
            f"Write it as 2026-01-15T10:00:00Z or 2026-01-15T11:00:00+01:00{alternative}.",
        )
    return moment
