"""The commands. Only the one that is asked for is loaded, since each brings large libraries."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from headrace.cli.catalog import COMMANDS, Entry
from headrace.cli.options import KafkaConfigOption


class Commands(TyperGroup):
    def __init__(self, **details: Any) -> None:
        # These stand in wherever commands are only listed: in help, hints and completion.
        details["commands"] = [TyperCommand(n, short_help=e.summary) for n, e in COMMANDS.items()]
        super().__init__(**details)

    def get_params(self, ctx: Any) -> Any:
        params = super().get_params(ctx)
        for each in params:
            # Typer's own two options still work, but help shows only our `completion` command.
            each.hidden = each.name in ("install_completion", "show_completion")  # type: ignore[attr-defined]
        return params

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        return name, self.load(name) if name else None, rest

    @staticmethod
    @cache
    def load(name: str) -> Any:
        entry = COMMANDS[name]
        module, _, function = entry.code.partition(".")
        code = getattr(import_module(f"headrace.cli.{module}"), function)
        command = _command(code, name=name, help=entry.summary, epilog=_examples(entry))
        flags = [each.opts[0] for each in command.params]
        if "--log" in flags:
            after = flags.index("--log") + 1
            command.params[after:after] = _command(_beside_a_log).params
        return command


def _beside_a_log(kafka_config: KafkaConfigOption = None) -> None:
    """The options of every command that takes --log. Each acts through its callback."""


def _command(code: Callable[..., None], **details: Any) -> Any:
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(**details)(code)
    return typer.main.get_command(alone)


def _examples(entry: Entry) -> str:
    # A paragraph that starts with \b is not wrapped.
    paragraphs = [f"  # {about}\n  {line}" for about, line in entry.examples.items()]
    return "\b\nExamples:\n" + "\n\n\b\n".join(paragraphs)
