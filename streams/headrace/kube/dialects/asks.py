"""A pod's containers as each dialect reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from headrace.core.ledger.devices.allocation import peak
from headrace.kube.dialects.other_vendors import is_other_gpu
from headrace.kube.objects.containers import Resources, SizedSpec
from headrace.kube.objects.quantities import MILLI, whole_units
from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.devices import MAX_CARDS_PER_NODE, MAX_GPU_CONTAINERS, ContainerGpus

_GPU_PREFIXES = ("nvidia.com/", "tencent.com/vcuda-")


def is_gpu_resource(resource: str) -> bool:
    return "/" in resource and (resource.startswith(_GPU_PREFIXES) or is_other_gpu(resource))


@dataclass(slots=True)
class Asker:
    """A container with resources."""

    init: bool
    passing: bool
    position: int
    """In its own list of the spec."""
    resources: Resources

    def amount(self, resource: str) -> int | None:
        """Null if it is not stated."""
        milli = self.resources.limits.get(resource, self.resources.requests.get(resource))
        return None if milli is None else whole_units(milli)

    def field(self, resource: str) -> str:
        listed = "initContainers" if self.init else "containers"
        side = "limits" if resource in self.resources.limits else "requests"
        return f"spec.{listed}[{self.position}].resources.{side}.{quote(resource)[1:-1]}"

    def cards(self, count: int, resource: str, findings: Findings) -> int:
        if count > MAX_CARDS_PER_NODE:
            findings.note_unsupported(
                f"{self.field(resource)} asks for {count:,} cards, "
                f"over the limit of {MAX_CARDS_PER_NODE} a node"
            )
        return min(count, MAX_CARDS_PER_NODE)


Asks = list[tuple[Asker, ContainerGpus]]
"""The containers that ask for cards, init containers first."""


def askers(spec: SizedSpec, findings: Findings) -> list[Asker]:
    found = [
        Asker(init, init and not container.is_sidecar, position, container.resources)
        for init, containers in ((True, spec.init_containers), (False, spec.containers))
        for position, container in enumerate(containers)
        if container.resources is not None
    ]
    # Two halves add up to a whole, so the pod's sum alone would hide them.
    for asker in found:
        for resource, milli in (asker.resources.limits | asker.resources.requests).items():
            if milli % MILLI and is_gpu_resource(resource):
                note_fraction(asker.field(resource), milli, findings)
    return found


def note_fraction(field: str, milli: int, findings: Findings) -> None:
    findings.note_malformed(f"{field} is {Decimal(milli) / MILLI}, but should be a whole number")


def listed(asks: Asks, findings: Findings) -> tuple[ContainerGpus, ...]:
    """Past the limit, the last entry holds whole cards for all the rest."""
    containers = [gpus for _, gpus in asks]
    if len(containers) > MAX_GPU_CONTAINERS:
        findings.note_unsupported(
            f"spec.containers and spec.initContainers have {len(containers):,} containers "
            f"with GPUs, over the limit of {MAX_GPU_CONTAINERS}"
        )
        last = MAX_GPU_CONTAINERS - 1
        most = min(peak_cards(containers[last:]), MAX_CARDS_PER_NODE)
        containers[last:] = [ContainerGpus(count=most)]
    return tuple(containers)


def peak_cards(containers: Sequence[ContainerGpus]) -> int:
    """The most cards that the containers use at one time, counted as Kubernetes counts."""
    return peak((each.count, each.passing) for each in containers)
