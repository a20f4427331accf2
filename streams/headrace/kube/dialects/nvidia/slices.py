"""Resources that are parts of a GPU: MIG instances, MPS slices and renamed replicas."""

import re

from headrace.kube.dialects.asks import Asker
from headrace.kube.dialects.nos.names import MPS_GB_MIB, MPS_PREFIX
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE, MIG_PREFIX, SHARED_SUFFIX
from headrace.kube.dialects.other_vendors import is_other_gpu, price_milli
from headrace.kube.objects.quantities import ResourceList, whole_units
from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_MILLI, Slice

SHARED_RESOURCE = GPU_RESOURCE + SHARED_SUFFIX

# `1c.3g.20gb` has one of the three compute slices of a `3g.20gb`.
_MIG_PROFILE = re.compile(r"(?:([1-9])c\.)?([1-9])g\.[0-9]{1,4}gb[a-zA-Z.+-]{0,32}")
_MPS_SLICE = re.compile(re.escape(MPS_PREFIX) + r"([1-9][0-9]{0,3})gb")


def compute_slices(profile: str) -> int | None:
    """Of a name such as `3g.20gb`. Null if it names no MIG profile."""
    parts = _MIG_PROFILE.fullmatch(profile)
    return int(parts[1] or parts[2]) if parts else None


def mps_memory_mib(resource: str) -> int | None:
    """Null if it is no MPS slice."""
    parts = _MPS_SLICE.fullmatch(resource)
    return int(parts[1]) * MPS_GB_MIB if parts else None


def is_slice(resource: str) -> bool:
    if resource.startswith(MIG_PREFIX):
        return compute_slices(resource.removeprefix(MIG_PREFIX)) is not None
    return resource == SHARED_RESOURCE or mps_memory_mib(resource) is not None


def part_milli(part: int, whole: int) -> int:
    """Rounded down, so that all the parts of a GPU never cost more than the GPU."""
    return max(1, min(WHOLE_CARD_MILLI * part // whole, WHOLE_CARD_MILLI))


def asked_slices(
    requests: ResourceList, containers: list[Asker], findings: Findings
) -> tuple[Slice, ...]:
    slices = []
    for resource, milli in sorted(requests.items()):
        if milli and (is_slice(resource) or is_other_gpu(resource)):
            if (count := whole_units(milli)) > MAX_CARD_FIGURE:
                findings.note_unsupported(
                    f"the pod's total of {resource} is over the limit of {MAX_CARD_FIGURE:,}"
                )
            several = resource == SHARED_RESOURCE and any(
                (each.amount(resource) or 0) > 1 for each in containers
            )
            slices.append(
                Slice(
                    resource=resource,
                    count=min(count, MAX_CARD_FIGURE),
                    memory_mib=mps_memory_mib(resource),
                    milli=None if is_slice(resource) else price_milli(resource),
                    several=several or None,
                )
            )
    if any(each.memory_mib for each in slices):
        for container in containers:
            _check_one_mps_slice(container, findings)
    return tuple(slices)


def _check_one_mps_slice(container: Asker, findings: Findings) -> None:
    total = 0
    for resource in sorted(container.resources.limits | container.resources.requests):
        if mps_memory_mib(resource) and (total := total + (container.amount(resource) or 0)) > 1:
            findings.note_unsupported(
                f"{container.field(resource)} brings the container to {quote(total)} MPS slices, "
                "but the device plugin gives it only one: ask for a larger slice"
            )
            return
