"""`headrace completion`"""

from enum import StrEnum
from typing import Annotated

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from headrace.cli.terminal import print_lines


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def completion(shell: Annotated[Shell, typer.Argument(metavar="|".join(Shell))]) -> None:
    variable = "_HEADRACE_COMPLETE"
    print_lines([get_completion_script(prog_name="headrace", complete_var=variable, shell=shell)])
