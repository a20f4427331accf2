"""The options that say how the node agents are installed."""

from typing import Annotated

from headrace.cli.options import option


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
    str, option("mps-config-map", "That of nos's device plugin.", metavar="NAMESPACE/NAME")
]
ReservationNamespaceOption = Annotated[
    str,
    option(
        "reservation-namespace", "For the pods that hold cards for fractions.", metavar="NAMESPACE"
    ),
]
ReservationImageOption = Annotated[
    str, option("reservation-image", "The image of those pods.", metavar="IMAGE")
]
ReservationRuntimeOption = Annotated[
    str | None,
    option("reservation-runtime-class", "Their runtime class, if GPUs need one.", metavar="NAME"),
]
