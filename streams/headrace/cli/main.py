"""The entry point: the commands, and how their errors reach the user."""

import logging
import sys

import typer

from headrace.cli.demo import demo
from headrace.cli.history import events, replay, state
from headrace.cli.plan import plan
from headrace.cli.run import run
from headrace.cli.simulate import simulate
from headrace.cli.terminal import complain
from headrace.errors import BAD_INPUT, HeadraceError
from headrace_schemas.records import NewerFormatError

app = typer.Typer(
    help="A GPU scheduler for Kubernetes whose every decision can be replayed.",
    epilog="Every option is also a HEADRACE_* variable, and a key in --config FILE.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, plan, run, simulate, events, state, replay):
    app.command()(command)


def main() -> None:
    # Client libraries log each failed attempt, which would bury our one line about it.
    logging.basicConfig(handlers=[logging.NullHandler()])
    try:
        app()
    except HeadraceError as error:
        complain(str(error))
        sys.exit(BAD_INPUT)
    except NewerFormatError as error:
        complain(f"{error}. Upgrade Headrace.")
        sys.exit(BAD_INPUT)
