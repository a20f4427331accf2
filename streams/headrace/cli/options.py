"""The options that commands share. Each is also a HEADRACE_* variable and a key of --config."""

from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any

import typer

from headrace.errors import HeadraceError
from headrace.history.moments import MAX_OFFSET, length_ms
from headrace.kube.objects.validation import quote
from headrace_schemas.events import Placement

MAX_CONFIG_BYTES = 2**20
MAX_FACTOR = 1_000_000
MILLI = 1000
NEVER_SPELLED = "never"
MOMENT = "OFFSET|TIME"
LOG_HELP = "An SQLite file, or kafka://HOST:PORT[/PREFIX]."
PLACEMENT_HELP = "How to choose among the nodes that fit."


def option(name: str, about: str, metavar: str | None = None, **details: Any) -> Any:
    """A switch that is on by default is named `it/--no-it`."""
    variable = "HEADRACE_" + name.partition("/")[0].upper().replace("-", "_")
    return typer.Option(
        f"--{name}", help=about, metavar=metavar, envvar=variable, show_envvar=False, **details
    )


Log = Annotated[str, option("log", LOG_HELP, "LOG")]
NewLog = Annotated[str | None, option("log", f"Where to record. {LOG_HELP}", "LOG")]
Pool = Annotated[str | None, option("pool", "The node pool, if the log has several.")]
Json = Annotated[bool, option("json", "Print one JSON document instead of tables.")]
PlacementPolicy = Annotated[Placement, option("policy", PLACEMENT_HELP)]
At = Annotated[str | None, option("at", "Default: the end.", MOMENT)]
From = Annotated[int | None, option("from", "The first offset.", "N", min=0, max=MAX_OFFSET)]
To = Annotated[int | None, option("to", "The last offset.", "N", min=0, max=MAX_OFFSET)]


def words(values: list[str] | None) -> list[str]:
    """A repeatable option's values, which may also be joined by commas."""
    found = [word for value in values or () for word in value.replace(",", " ").split()]
    for word in found:
        if not word.isprintable():
            raise HeadraceError(f"{word!a} is not a name", "Type it again, in plain characters.")
    return found


def check_range(start: int | None, last: int | None) -> None:
    if last is not None and (start or 0) > last:
        raise HeadraceError("--from is later than --to", "Swap them.")


def duration_ms(text: str, flag: str, never: int | None = None) -> int | None:
    if text.strip().lower() == NEVER_SPELLED:
        return never
    try:
        return length_ms(text)
    except ValueError:
        raise HeadraceError(
            f"{flag} {quote(text)} is not a length of time",
            f"Write it as 90s, 5m, 1h30m, 7d or {NEVER_SPELLED}.",
        ) from None


def thousandths(text: str, flag: str) -> int:
    try:
        number = Decimal(text)
        if -MAX_FACTOR <= number <= MAX_FACTOR and number == round(number, 3):
            return int(number * MILLI)
    except InvalidOperation:
        pass
    raise HeadraceError(
        f"{flag} {quote(text)} is not a number up to {MAX_FACTOR} with at most three decimals",
        "Write it as 1 or 1.25.",
    )


def _apply_config(context: typer.Context, file: str | None) -> None:
    """Defaults for any option. Flags and variables both win over them."""
    if file is None:
        return
    from headrace.kube.documents import read_mapping

    remedy = "Give --config a file with a line such as `policy: spread` for each setting."
    mine, defaults, seen = _options(context.command), {}, set()
    for written, value in read_mapping(file, MAX_CONFIG_BYTES, remedy, verbatim=True).items():
        key = str(written).replace("_", "-")
        if key in seen:
            raise HeadraceError(f"{file} sets {key} twice", "Keep one of them.")
        seen.add(key)
        # One file may serve every command, so a key is wrong only if none of them has it.
        if key not in mine and key not in (known := _every_key(context)):
            hints = get_close_matches(key, known, 1)
            raise HeadraceError(
                f"{file}: there is no setting {quote(written)}",
                f"Did you mean {hints[0]}?" if hints else "Use the options' names, without dashes.",
            )
        if key in mine and value is not None:
            defaults[mine[key].name] = _as_typed(file, key, value, mine[key].multiple)
    context.default_map, context.meta["--config"] = defaults, file


def _options(command: Any) -> dict[str, Any]:
    flags = {p.opts[0]: p for p in command.params if p.name != "config"}
    return {flag[2:]: each for flag, each in flags.items() if flag.startswith("--")}


def _every_key(context: typer.Context) -> set[str]:
    group: Any = context.find_root().command
    return {key for name in group.commands for key in _options(group.load(name))}


def _as_typed(file: str, key: str, value: object, repeatable: bool) -> str | list[str]:
    """As it would stand on the command line, so that it meets the same checks."""
    values = value if repeatable and isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) for each in values):
        raise HeadraceError(f"{file}: {key} takes a plain value", "Write it on the key's own line.")
    return [str(each) for each in values] if repeatable else str(value)


def _use_kafka_config(context: typer.Context, file: str | None) -> None:
    if not context.resilient_parsing:
        from headrace.log.kafka_security import use_config

        use_config(file)


_CONFIG = option(
    "config", "A YAML file of these options.", "FILE", is_eager=True, callback=_apply_config
)
_KAFKA_CONFIG = option(
    "kafka-config", "TLS and SASL settings for Kafka.", "FILE", callback=_use_kafka_config
)


def implicit_options(
    config: Annotated[str | None, _CONFIG] = None,
    kafka_config: Annotated[str | None, _KAFKA_CONFIG] = None,
) -> None:
    """Commands get these without naming them, since each acts through its callback."""


def check_form(json: bool, csv: bool) -> None:
    if json and csv:
        raise HeadraceError("--json and --csv are both given", "Drop one of them.")
