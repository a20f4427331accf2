"""`--config FILE`: defaults for any option. Flags and variables both win over it."""

from difflib import get_close_matches
from typing import Any

import typer

from headrace.errors import HeadraceError

MAX_CONFIG_BYTES = 2**20


def apply_config(context: typer.Context, file: str | None) -> str | None:
    if file is None:
        return None
    from headrace.kube.documents import read_mapping
    from headrace.kube.objects.validation import quote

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
    context.default_map = defaults
    return file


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
