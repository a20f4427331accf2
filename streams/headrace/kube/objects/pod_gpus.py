"""What a pod asks of GPUs, in whichever dialect, and what its annotations say that it has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from headrace.kube.dialects.asks import (
    Asker,
    askers,
    is_gpu_resource,
    listed,
    note_fraction,
    peak_cards,
)
from headrace.kube.dialects.fractions import pods as fractions
from headrace.kube.dialects.fractions.names import ASKING_ANNOTATIONS
from headrace.kube.dialects.fractions.statuses import is_verified
from headrace.kube.dialects.hami import pods as hami
from headrace.kube.dialects.hami.names import (
    ALLOCATED_ANNOTATION,
    PRIORITY_RESOURCE,
    SHARE_RESOURCES,
)
from headrace.kube.dialects.hami.pods import RULE_ANNOTATIONS, read_rules
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.nvidia.slices import asked_slices
from headrace.kube.dialects.texts import Annotations, GarbledError
from headrace.kube.dialects.tke import pods as tke
from headrace.kube.dialects.tke.names import CORES_RESOURCE, MEMORY_RESOURCE
from headrace.kube.objects.containers import SizedSpec
from headrace.kube.objects.metadata import Metadata
from headrace.kube.objects.quantities import MILLI, ResourceList, whole_units
from headrace.kube.objects.validation import Findings, Raw
from headrace_schemas.devices import MAX_GPU_CONTAINERS, GpuRequest, Portion, Slice

HeldT = TypeVar("HeldT")


@dataclass(slots=True)
class GpuPod:
    raw: Raw
    metadata: Metadata
    annotations: Annotations
    spec: SizedSpec
    bound: bool
    stored: bool
    """An API server has admitted it, so any webhook has had its turn."""
    initialised: bool
    needs_our_variables: bool
    reservation_namespace: str | None
    """Null if it cannot be a reservation pod, whatever its namespace."""


@dataclass(slots=True)
class PodGpus:
    request: GpuRequest | None = None
    slices: tuple[Slice, ...] | None = None
    portions: tuple[Portion, ...] | None = None
    unverified: bool | None = None


NO_GPUS = PodGpus()
_PLACEHOLDER = GpuRequest(count=1, placeholder=True)
_READ_ANNOTATIONS = (*RULE_ANNOTATIONS, *ASKING_ANNOTATIONS, ALLOCATED_ANNOTATION)


def mentions_gpus(requests: ResourceList, annotations: Annotations) -> bool:
    for resource in requests:
        if is_gpu_resource(resource):
            return True
    return bool(annotations and fractions.asking_annotation(annotations))


def take_gpus(requests: ResourceList, pod: GpuPod, findings: Findings) -> PodGpus:
    """Read the GPUs, and leave in `requests` only what the kubelet sums like any resource."""
    if _is_one_bare_count(requests, pod):
        return PodGpus(GpuRequest(count=whole_units(requests.pop(GPU_RESOURCE))))
    containers = askers(pod.spec, findings)
    fraction = fractions.asking_annotation(pod.annotations)
    slices = asked_slices(requests, containers, findings)
    _note_clash(requests, fraction, slices, findings)
    # Where dialects clash, a bound pod holds what the kubelet has given it.
    gpus = _take_nvidia(requests, pod, containers, findings)
    if gpus is None and (CORES_RESOURCE in requests or MEMORY_RESOURCE in requests):
        gpus = _tke(pod, containers, findings)
    if gpus is None and fraction:
        gpus = _fraction(pod, findings)
    gpus = gpus or PodGpus()
    gpus.slices = slices or None
    return gpus


def _is_one_bare_count(requests: ResourceList, pod: GpuPod) -> bool:
    """Most GPU pods are, and reading every dialect would double what they cost the informer."""
    spec, milli = pod.spec, requests.get(GPU_RESOURCE, 0)
    return (
        len(spec.containers) == 1
        and not (spec.init_containers or spec.overhead)
        and pod.reservation_namespace is None
        and milli > 0
        and milli % MILLI == 0
        and list(filter(is_gpu_resource, requests)) == [GPU_RESOURCE]
        and pod.annotations.keys().isdisjoint(_READ_ANNOTATIONS)
    )


def _take_nvidia(
    requests: ResourceList, pod: GpuPod, containers: list[Asker], findings: Findings
) -> PodGpus | None:
    milli = requests.pop(GPU_RESOURCE, 0)
    if milli % MILLI:
        note_fraction(f"the pod's total of {GPU_RESOURCE}", milli, findings)
    shared = not requests.keys().isdisjoint(SHARE_RESOURCES)
    for resource in (*SHARE_RESOURCES, PRIORITY_RESOURCE):
        requests.pop(resource, None)
    asks = hami.read_asks(containers, findings)
    if pod.bound:
        # Without a count the kubelet has not asked the plugin for a card.
        asks = [(asker, gpus) for asker, gpus in asks if asker.amount(GPU_RESOURCE)]
    if not (milli or asks):
        return None
    shared = shared and bool(asks)
    detailed = shared or len(asks) > 1 or any(asker.passing for asker, _ in asks)
    rules = None
    try:
        rules = read_rules(pod.annotations)
    except GarbledError as error:
        findings.note_unsupported(str(error))
    request = GpuRequest(
        count=max(whole_units(milli), peak_cards([gpus for _, gpus in asks])),
        dialect="hami" if shared else None,
        containers=listed(asks, findings) if detailed else None,
        rules=rules,
    )
    if pod.reservation_namespace is not None and request.count == 1 and not shared:
        card = _if_readable(
            pod, partial(fractions.reserved_card, pod.raw, pod.metadata, pod.reservation_namespace)
        )
        if card is not None:
            return PodGpus(_PLACEHOLDER, portions=(card,))
    if ALLOCATED_ANNOTATION not in pod.annotations or len(asks) > MAX_GPU_CONTAINERS:
        return PodGpus(request)
    read = partial(hami.read_portions, pod.annotations, asks, pod.initialised)
    return PodGpus(request, portions=_if_readable(pod, read))


def _tke(pod: GpuPod, containers: list[Asker], findings: Findings) -> PodGpus | None:
    if not (asks := tke.read_asks(containers, findings)):
        return None
    each = listed(asks, findings)
    request = GpuRequest(count=peak_cards(each), dialect="tke", containers=each)
    if len(asks) > MAX_GPU_CONTAINERS:
        return PodGpus(request)
    read = partial(tke.read_portions, pod.annotations, asks)
    return PodGpus(request, portions=_if_readable(pod, read))


def _fraction(pod: GpuPod, findings: Findings) -> PodGpus:
    request = fractions.read_request(pod.annotations, pod.spec, findings)
    if not pod.bound:
        if pod.stored and pod.needs_our_variables:
            fractions.check_environment(pod.raw, findings)
        return PodGpus(request)
    read = partial(
        fractions.read_portions, pod.annotations, pod.metadata, request.count, stored=pod.stored
    )
    unverified = None if is_verified(pod.raw) else True
    return PodGpus(request, portions=_if_readable(pod, read), unverified=unverified)


def _if_readable(pod: GpuPod, read: Callable[[], HeldT]) -> HeldT | None:
    """An unbound pod holds nothing. The core seats a bound one whose cards are unknown."""
    try:
        return read() if pod.bound else None
    except GarbledError:
        return None


def _note_clash(
    requests: ResourceList, fraction: str | None, slices: tuple[Slice, ...], findings: Findings
) -> None:
    share = next(filter(requests.get, SHARE_RESOURCES), None)
    # Whole cards and slices can be on one node.
    whole_or_slice = GPU_RESOURCE if requests.get(GPU_RESOURCE) and not share else None
    if slices:
        whole_or_slice = slices[0].resource
    vcuda = next(filter(requests.get, (CORES_RESOURCE, MEMORY_RESOURCE)), None)
    ways = [each for each in (share, whole_or_slice, vcuda) if each]
    if fraction:
        ways.append(f"the annotation {fraction}")
    if len(ways) > 1:
        findings.note_unsupported(
            f"it asks for GPUs both by {ways[0]} and by {ways[1]}, which no node serves together"
        )
