"""The commands, and how their errors reach the user."""

import logging
import sys

import typer

from headrace.cli.audit import audit
from headrace.cli.demo import demo
from headrace.cli.events import events
from headrace.cli.explain import explain
from headrace.cli.export import export, import_
from headrace.cli.plan import plan
from headrace.cli.queues import queues
from headrace.cli.replay import replay
from headrace.cli.run import run
from headrace.cli.shadow import shadow
from headrace.cli.simulate import simulate
from headrace.cli.state import state
from headrace.cli.terminal import complain
from headrace.cli.webhook import webhook
from headrace.cli.what_if import what_if
from headrace.errors import BAD_INPUT, HeadraceError
from headrace_schemas.records import NewerFormatError

app = typer.Typer(
    help="A GPU scheduler for Kubernetes whose every decision can be replayed.",
    epilog="Every option is also a HEADRACE_* variable, and a key in --config FILE.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, plan, run, simulate, events, state, queues, replay):
    app.command()(command)
app.command()(webhook)
app.command()(explain)
app.command()(audit)
app.command()(what_if)
app.command()(shadow)
app.command()(export)
app.command("import")(import_)


def exit_status_of_command() -> int:
    # Client libraries log each failed attempt, which would bury our one line about it.
    logging.basicConfig(handlers=[logging.NullHandler()])
    arguments = sys.argv[1:]
    try:
        status = app(arguments or ["--help"], prog_name="headrace", standalone_mode=False)
        return (status or 0) if arguments else BAD_INPUT
    except HeadraceError as error:
        complain(str(error))
    except NewerFormatError as error:
        complain(f"{error}. Upgrade Headrace.")
    except typer.TyperException as error:
        complain(_usage_fault(error))
    except OSError as error:
        # Left alone, it would exit with the status that means a check found a fault.
        complain(
            f"cannot use {error.filename or 'a file or connection'}: {error.strerror or error}"
        )
    return BAD_INPUT


def _usage_fault(error: typer.TyperException) -> str:
    cause = error.format_message().replace("Value error, ", "")
    context = getattr(error, "ctx", None)
    stop = "" if cause.endswith((".", "?", ")")) else "."
    return f"{cause}{stop} See `{context.command_path if context else 'headrace'} --help`."
