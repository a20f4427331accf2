"""The options that say how the node agents are installed."""

import re
from collections.abc import Callable
from typing import Annotated

import typer

from headrace.cli.options import option

_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


def _of_form(pattern: str, form: str) -> Callable[[str], str]:
    """Or the slip would show only when the first such pod fails to bind."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise typer.BadParameter(f"give {form}, in small letters, digits and dashes")
        return text

    return checked


def _checked_models(file: str | None) -> str | None:
    """While the options are read, so that a bad file leaves no empty log behind."""
    from headrace.kube.dialects.nvidia.mig_file import load_mig_models

    load_mig_models(file)
    return file


MigProfilesOption = Annotated[
    str | None,
    option(
        "mig-profiles",
        "MIG profiles of further GPU models.",
        metavar="FILE",
        callback=_checked_models,
    ),
]
MpsConfigMapOption = Annotated[
    str,
    option(
        "mps-config-map",
        "That of nos's device plugin.",
        metavar="NAMESPACE/NAME",
        callback=_of_form(f"{_NAMESPACE}/{_NAME}", "NAMESPACE/NAME"),
    ),
]
ReservationNamespaceOption = Annotated[
    str,
    option(
        "reservation-namespace",
        "For the pods that hold cards for fractions.",
        metavar="NAMESPACE",
        callback=_of_form(_NAMESPACE, "a namespace"),
    ),
]
ReservationImageOption = Annotated[
    str, option("reservation-image", "The image of those pods.", metavar="IMAGE")
]
ReservationRuntimeOption = Annotated[
    str | None,
    option("reservation-runtime-class", "Their runtime class, if GPUs need one.", metavar="NAME"),
]
