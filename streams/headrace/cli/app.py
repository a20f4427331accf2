"""The program's own options, and how errors reach the user."""

import logging
import sys
from typing import Annotated

import typer

from headrace.cli.catalog import Commands
from headrace.cli.terminal import complain, print_lines
from headrace.errors import BAD_INPUT, HeadraceError

app = typer.Typer(
    cls=Commands,
    help="A GPU scheduler for Kubernetes whose every decision can be replayed.",
    epilog="Start with `headrace demo`. `headrace COMMAND --help` has examples. Every option of a "
    "command is also a HEADRACE_* variable, and a key in --config FILE.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print_lines([f"headrace {version('headrace')}"])
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_print_version),
    ] = False,
) -> None:
    pass


def exit_status_of_command(program: typer.Typer = app, name: str = "headrace") -> int:
    # Client libraries log each failed attempt, which would bury our one line about it.
    logging.basicConfig(handlers=[logging.NullHandler()])
    arguments = sys.argv[1:]
    try:
        status = program(arguments or ["--help"], prog_name=name, standalone_mode=False)
        return (status or 0) if arguments else BAD_INPUT
    except HeadraceError as error:
        complain(str(error))
    except typer.TyperException as error:
        complain(_usage_fault(error))
    except OSError as error:
        # Left alone, it would exit with the status that means a check found a fault.
        complain(
            f"cannot use {error.filename or 'a file or connection'}: {error.strerror or error}"
        )
    except MemoryError:
        complain("there is not enough memory for this input. Allow more, or use part of it.")
    except Exception as error:
        # Only now, since the schemas take long to load.
        from headrace_schemas.records import NewerFormatError

        if not isinstance(error, NewerFormatError):
            raise
        complain(f"{error}. Upgrade Headrace.")
    return BAD_INPUT


def _usage_fault(error: typer.TyperException) -> str:
    cause = error.format_message().replace("Value error, ", "")
    context = getattr(error, "ctx", None)
    stop = "" if cause.endswith((".", "?", ")")) else "."
    return f"{cause}{stop} See `{context.command_path if context else 'headrace'} --help`."
