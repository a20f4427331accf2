"""The plain NVIDIA dialect: whole cards, counted by the device plugin as `nvidia.com/gpu`."""

import re
from decimal import Decimal

from headrace.kube.objects.quantities import MILLI, ResourceList, whole_units
from headrace.kube.objects.requests import SizedSpec
from headrace.kube.objects.validation import Findings
from headrace_schemas import Card, GpuRequest
from headrace_schemas.devices import MAX_CARDS_PER_NODE

RESOURCE = "nvidia.com/gpu"
PRODUCT_LABEL = "nvidia.com/gpu.product"
MEMORY_LABEL = "nvidia.com/gpu.memory"

_MEBIBYTES = re.compile(r"[1-9][0-9]{0,11}")


def take_request(requests: ResourceList, spec: SizedSpec, findings: Findings) -> GpuRequest | None:
    """Remove the GPUs from a pod's summed requests, and return them."""
    milli = requests.pop(RESOURCE, 0)
    if not milli:
        return None
    # Two halves add up to a whole, so the sum alone would hide them.
    for field, containers in (
        ("containers", spec.containers),
        ("initContainers", spec.init_containers),
    ):
        for index, container in enumerate(containers):
            if (own := container.resources) is not None:
                for side, listed in (("requests", own.requests), ("limits", own.limits)):
                    if (asked := listed.get(RESOURCE, 0)) % MILLI:
                        _note_fraction(f"spec.{field}[{index}].resources.{side}", asked, findings)
    if milli % MILLI:
        _note_fraction("the pod's total of requests", milli, findings)
    return GpuRequest(count=whole_units(milli))


def take_cards(
    allocatable: ResourceList, path: str, labels: dict[str, str], findings: Findings
) -> tuple[Card, ...]:
    """Remove the GPUs from a node's allocatable resources, and return them."""
    milli = allocatable.pop(RESOURCE, 0)
    if milli % MILLI:
        _note_fraction(path, milli, findings)
    count = milli // MILLI
    if count > MAX_CARDS_PER_NODE:
        findings.note_malformed(
            f"{path}.{RESOURCE} is {count}, over the limit of {MAX_CARDS_PER_NODE} cards a node"
        )
        return ()
    memory = labels.get(MEMORY_LABEL, "")
    card = Card(
        model=labels.get(PRODUCT_LABEL) or None,
        memory_mib=int(memory) if _MEBIBYTES.fullmatch(memory) else None,
    )
    return (card,) * count


def _note_fraction(path: str, milli: int, findings: Findings) -> None:
    findings.note_malformed(
        f"{path}.{RESOURCE} is {Decimal(milli) / MILLI}, but should be a whole number"
    )
