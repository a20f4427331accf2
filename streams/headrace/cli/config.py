"""`--config FILE`: defaults for any option. Flags and variables both win over it."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from headrace.cli.commands import load
from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote

MAX_CONFIG_BYTES = 2**20


def apply_config(context: typer.Context, file: str | None) -> str | None:
    if file is None:
        return None
    mine, defaults = _options(context.command), {}
    for written, value in _read(file).items():
        key = str(written).replace("_", "-")
        # One file may serve every command, so a key is wrong only if none of them has it.
        if key not in mine and key not in (known := _every_key(context)):
            hints = get_close_matches(key, known, 1)
            raise HeadraceError(
                f"{file}: there is no setting {quote(written)}",
                f"Did you mean {hints[0]}?" if hints else "Use the options' names, without dashes.",
            )
        if key in mine and value is not None:
            defaults[mine[key].name] = _as_typed(file, key, value, mine[key].multiple)
    context.default_map = defaults
    return file


def _options(command: Any) -> dict[str, Any]:
    flags = {p.opts[0]: p for p in command.params if p.name != "config"}
    return {flag[2:]: each for flag, each in flags.items() if flag.startswith("--")}


def _every_key(context: typer.Context) -> set[str]:
    names = getattr(context.find_root().command, "commands", {})
    return {key for name in names for key in _options(load(name))}


def _as_typed(file: str, key: str, value: object, repeatable: bool) -> str | list[str]:
    """As it would stand on the command line, so that it meets the same checks."""
    values = value if repeatable and isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) for each in values):
        raise HeadraceError(f"{file}: {key} takes a plain value", "Write it on the key's own line.")
    return [str(each) for each in values] if repeatable else str(value)


def _read(file: str) -> dict[object, object]:
    from headrace.manifests.yaml_documents import parse_yaml

    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise HeadraceError(f"cannot read {file}: {error.strerror}", "Check --config.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise HeadraceError(f"{file} is over the limit of 1 MiB", "Check --config.")
    match [each.value for each in parse_yaml(content, file) if each.value is not None]:
        case []:
            return {}
        case [dict(settings)]:
            return settings
    raise HeadraceError(
        f"{file} is not one YAML mapping", "Write a line such as `policy: spread` for each setting."
    )
