"""The adapters, and how a node's and a pod's GPUs are read through them.

The node decides which applies, since `nvidia.com/gpu` means something to several. A plugin that is
removed leaves its annotations and labels behind. So these count only while the kubelet's own
figures do not show that another plugin has taken over.
"""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from headrace.kube.device_plugins import fractions, hami, nos, nvidia, tke
from headrace.kube.device_plugins.adapter import (
    Annotations,
    GarbledError,
    GpuNode,
    GpuPod,
    NodeGpus,
    PodGpus,
    gpu_containers,
)
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.objects.quantities import MILLI, ResourceList, whole_units
from headrace.kube.objects.validation import Findings
from headrace_schemas.devices import (
    PARTITION_DIALECTS,
    SHARE_DIALECTS,
    GpuRequest,
    Slice,
    UnhealthyDevices,
)

# The first that recognises a node or a pod reads it.
ADAPTERS = (hami.ADAPTER, tke.ADAPTER, nos.ADAPTER, nvidia.ADAPTER, fractions.ADAPTER)

NO_GPUS = PodGpus()
_NO_CARDS = NodeGpus()
_NO_WHOLE_CARDS = ("tke", *PARTITION_DIALECTS)
_GPU_PREFIXES = ("nvidia.com/", *(name for each in ADAPTERS for name in each.resources))
_READ_ANNOTATIONS = [key for each in ADAPTERS for key in each.annotations]


def read_node_gpus(node: GpuNode) -> NodeGpus:
    """Leaves in `node.allocatable` only what the core counts as resources."""
    try:
        found = (each.read_node(node) for each in ADAPTERS if each.read_node)
        gpus = _with_other_vendors(next(filter(None, found), _NO_CARDS), node)
    except GarbledError as error:
        gpus = NodeGpus(problem=str(error))
    if gpus is _NO_CARDS:
        return gpus
    unhealthy = _unhealthy(gpus, node)
    has_whole_cards = node.allocatable.pop(GPU_RESOURCE, None)
    unsupported = [GPU_RESOURCE] if has_whole_cards and gpus.dialect in _NO_WHOLE_CARDS else []
    # A slice without a charge would be free to every queue. The core charges nos's MPS by memory.
    for resource in sorted(node.allocatable.keys() - gpus.slice_milli.keys()):
        by_memory = gpus.dialect == "nos-mps" and nvidia.mps_memory_mib(resource)
        if (nvidia.is_slice(resource) or nvidia.is_other_gpu(resource)) and not by_memory:
            del node.allocatable[resource]
            unsupported.append(resource)
    if gpus.problem:
        return gpus
    return replace(gpus, unhealthy=unhealthy, unsupported=tuple(unsupported))


def _unhealthy(gpus: NodeGpus, node: GpuNode) -> UnhealthyDevices | None:
    """The kubelet keeps a device that its plugin calls unhealthy in the capacity alone."""
    counts = {
        resource: lacking
        for resource in sorted(filter(is_gpu_resource, node.capacity))
        if (lacking := node.count(resource) - node.allocatable.get(resource, 0)) > 0
    }
    whole = counts.pop(GPU_RESOURCE, 0)
    # Those that could not be used if they were healthy keep nobody out.
    if gpus.dialect in SHARE_DIALECTS:
        counts = {name: n for name, n in counts.items() if not nvidia.is_slice(name)}
    if gpus.partitioning:
        counts = {name: n for name, n in counts.items() if nos.should_offer(node, name)}
    if not (whole or counts):
        return None
    each = (whole and gpus.unhealthy) or UnhealthyDevices()
    return each.model_copy(update={"gpus": whole, "resources": counts})


def read_pod_gpus(pod: GpuPod) -> PodGpus:
    """Leaves in `pod.requests` only what the kubelet sums like any resource."""
    milli = pod.requests.get(GPU_RESOURCE, 0)
    if _is_one_bare_count(pod, milli):
        return PodGpus(GpuRequest(count=whole_units(pod.requests.pop(GPU_RESOURCE))))
    # Two halves add up to a whole, so the pod's sum alone would hide them.
    for container in gpu_containers(pod.spec):
        amounts = container.resources.limits | container.resources.requests
        check_whole_numbers(amounts, container.field, pod.findings)
    slices = nvidia.asked_slices(pod)
    _note_clash(pod, slices)
    check_whole_numbers({GPU_RESOURCE: milli}, "the pod's total of {}".format, pod.findings)
    # Where requests clash, a bound pod holds what the kubelet has given it.
    found = (each.read_pod(pod) for each in ADAPTERS if each.read_pod)
    gpus = next(filter(None, found), None) or PodGpus()
    if milli:
        gpus = fractions.as_reservation(pod, gpus.request) or gpus
    gpus.slices = slices or None
    return gpus


def mentions_gpus(requests: ResourceList, annotations: Annotations) -> bool:
    for resource in requests:
        if is_gpu_resource(resource):
            return True
    return bool(annotations and fractions.asking_annotation(annotations))


def is_gpu_resource(resource: str) -> bool:
    return "/" in resource and (resource.startswith(_GPU_PREFIXES) or nvidia.is_other_gpu(resource))


def check_whole_numbers(
    amounts: ResourceList, field: Callable[[str], str], findings: Findings
) -> None:
    for resource, milli in amounts.items():
        if milli % MILLI and is_gpu_resource(resource):
            amount = Decimal(milli) / MILLI
            findings.note_malformed(f"{field(resource)} is {amount}, but should be a whole number")


def _with_other_vendors(gpus: NodeGpus, node: GpuNode) -> NodeGpus:
    # By capacity too, so that running pods go on paying while their plugin restarts.
    others = sorted(filter(nvidia.is_other_gpu, node.capacity.keys() | node.allocatable.keys()))
    # The core takes every slice of a nos node for one that is made on demand.
    if not others or gpus.partitioning:
        return gpus
    charges = {resource: nvidia.charge_milli(resource) for resource in others}
    return replace(gpus, slice_milli=gpus.slice_milli | charges)


def _is_one_bare_count(pod: GpuPod, milli: int) -> bool:
    """Most GPU pods are, and asking every adapter would double what they cost the informer."""
    return (
        len(pod.spec.containers) == 1
        and not (pod.spec.init_containers or pod.spec.overhead)
        and not pod.may_be_reservation_pod
        and milli > 0
        and milli % MILLI == 0
        and list(filter(is_gpu_resource, pod.requests)) == [GPU_RESOURCE]
        and pod.annotations.keys().isdisjoint(_READ_ANNOTATIONS)
    )


def _note_clash(pod: GpuPod, slices: tuple[Slice, ...]) -> None:
    asked = (next(filter(pod.requests.get, each.resources), None) for each in ADAPTERS)
    ways = list(filter(None, asked))
    if slices:
        # Whole cards and slices can be on one node.
        ways = [way for way in ways if way != GPU_RESOURCE] + [slices[0].resource]
        ways.sort(key=lambda way: not way.startswith("nvidia.com/"))
    if fraction := fractions.asking_annotation(pod.annotations):
        ways.append(f"the annotation {fraction}")
    if len(ways) > 1:
        pod.findings.note_unsupported(
            f"it asks for GPUs both by {ways[0]} and by {ways[1]}, which no node serves together"
        )
