"""The command that prints a shell's completion script: `completion`."""

from typing import Annotated, Literal, get_args

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from headrace.cli.terminal import print_lines

Shell = Literal["bash", "zsh", "fish"]


def completion(shell: Annotated[Shell, typer.Argument(metavar="|".join(get_args(Shell)))]) -> None:
    variable = "_HEADRACE_COMPLETE"
    print_lines([get_completion_script(prog_name="headrace", complete_var=variable, shell=shell)])
