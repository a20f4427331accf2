"""NVIDIA's own device plugin: whole cards, replicas and slices, described by GPU feature discovery.

Slices are resources that are parts of a GPU: MIG instances, MPS slices and renamed replicas. Other
vendors' GPUs count as slices too: each has a resource of its own, which the kubelet counts.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from headrace.kube.device_plugins.adapter import (
    Adapter,
    GarbledError,
    GpuContainer,
    GpuNode,
    GpuPod,
    NodeGpus,
    alike,
    gpu_containers,
    whole_number,
)
from headrace.kube.device_plugins.mig_models import (
    MIG_PREFIX,
    USUAL_COMPUTE_SLICES,
    MigModels,
    compute_slices,
    find_model,
)
from headrace.kube.objects.quantities import whole_units
from headrace.kube.objects.validation import Findings, quote
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_MILLI,
    Card,
    Dialect,
    Slice,
    UnhealthyDevices,
)

GPU_RESOURCE = "nvidia.com/gpu"
# Followed by a profile such as `10gb`.
MPS_PREFIX = "nvidia.com/gpu-"
MPS_GB_MIB = 1024
# What `renameByDefault` appends to a resource that has replicas.
SHARED_SUFFIX = ".shared"
SHARED_RESOURCE = GPU_RESOURCE + SHARED_SUFFIX

PRODUCT_LABEL = "nvidia.com/gpu.product"
COUNT_LABEL = "nvidia.com/gpu.count"
MEMORY_LABEL = "nvidia.com/gpu.memory"
# Each resource has a label of its own name with this ending.
REPLICAS_SUFFIX = ".replicas"
SHARING_LABEL = "nvidia.com/gpu.sharing-strategy"
PLUGIN_CONFIG_LABEL = "nvidia.com/device-plugin.config"

_MPS_SLICE = re.compile(re.escape(MPS_PREFIX) + r"([1-9][0-9]{0,3})gb")
_SHARED_PRODUCT = "-SHARED"
_MIG_PRODUCT = "-MIG-"
# Labels from before MPS have no strategy.
_SHARING: dict[str, Dialect] = {
    "": "time-slicing",
    "time-slicing": "time-slicing",
    "mps": "nvidia-mps",
}

_INTEL = ("gpu.intel.com/i915", "gpu.intel.com/xe")
# Koordinator's counts hundredths of the cards that a vendor's resource counts too.
_NOT_OTHER_GPUS = ("nvidia.com/gpu", "koordinator.sh/gpu")

# With its `mixed` naming strategy, AMD's plugin names a partition by its GPU's modes.
_AMD_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_AMD_PARTITION = re.compile(rf"amd\.com/({'|'.join(_AMD_PARTITIONS)})_nps[0-9]")


def read_node(node: GpuNode) -> NodeGpus | None:
    labels, models = node.labels, node.mig_models
    listed = [name for name in node.capacity.keys() | node.allocatable.keys() if node.count(name)]
    if PRODUCT_LABEL not in labels and not any(map(_is_nvidias, listed)):
        return None
    product = labels.get(PRODUCT_LABEL, "")
    memory_mib = _memory_mib(labels)
    dialect: Dialect | None = None
    part = whole = 1
    if _MIG_PRODUCT in product:
        dialect, part, whole = "mig-single", _instance_slices(product), _gpu_slices(labels, models)
    replicas = _replicas(labels, GPU_RESOURCE)
    renamed = SHARED_RESOURCE in node.allocatable and not product.endswith(_SHARED_PRODUCT)
    charges = slice_charges(node.allocatable, labels, models)
    if renamed:
        charges[SHARED_RESOURCE] = part_milli(part, whole * replicas)
    elif has_replicas(node):
        whole *= replicas
        if (sharing := _sharing(labels)) == "nvidia-mps":
            dialect, memory_mib = sharing, memory_mib and memory_mib // replicas
        dialect = dialect or sharing
    card = Card(
        model=product or None,
        memory_mib=memory_mib,
        milli=part_milli(part, whole) if dialect else None,
    )
    cards = alike(card, node.allocatable.get(GPU_RESOURCE, 0), GPU_RESOURCE)
    has_renamed = any(name.endswith(SHARED_SUFFIX) for name in charges)
    return NodeGpus(
        cards,
        dialect if cards else None,
        charges,
        single_replicas=has_renamed and labels.get(SHARING_LABEL) == "mps",
        unhealthy=UnhealthyDevices(card=card, dialect=dialect),
    )


def is_advertised(node: GpuNode) -> bool:
    return any(map(_is_nvidias, node.allocatable))


def _is_nvidias(resource: str) -> bool:
    return resource == GPU_RESOURCE or is_slice(resource)


def has_replicas(node: GpuNode) -> bool:
    """The label is left over if the kubelet has just one device for each GPU."""
    one_each = str(node.count(GPU_RESOURCE)) == node.labels.get(COUNT_LABEL)
    return _replicas(node.labels, GPU_RESOURCE) > 1 and not one_each


def slice_charges(
    resources: Iterable[str], labels: dict[str, str], models: MigModels
) -> dict[str, int]:
    """The part of a GPU that each of the slices among `resources` is."""
    charges = {}
    for resource in sorted(filter(is_slice, resources)):
        original = resource.removesuffix(SHARED_SUFFIX)
        if memory_mib := mps_memory_mib(resource):
            part, whole = memory_mib, _memory_mib(labels) or memory_mib
        elif slices := compute_slices(original.removeprefix(MIG_PREFIX)):
            part, whole = slices, _gpu_slices(labels, models)
        else:
            part = whole = 1
        charges[resource] = part_milli(part, whole * _replicas(labels, original))
    return charges


def _memory_mib(labels: dict[str, str]) -> int | None:
    """Whole cards can be placed without it."""
    with suppress(GarbledError):
        if text := labels.get(MEMORY_LABEL):
            return whole_number(text, MEMORY_LABEL, 1, MAX_CARD_FIGURE)
    return None


def _gpu_slices(labels: dict[str, str], models: MigModels) -> int:
    # In an instance's name, `40gb` is not the memory of its GPU.
    model = find_model(labels.get(PRODUCT_LABEL, "").partition(_MIG_PRODUCT)[0], models)
    return model.compute_slices if model else USUAL_COMPUTE_SLICES


def _instance_slices(product: str) -> int:
    slices = compute_slices(product.partition(_MIG_PRODUCT)[2].removesuffix(_SHARED_PRODUCT))
    if slices is None:
        raise GarbledError(
            f"the label {PRODUCT_LABEL} is {quote(product)}: "
            "the single MIG strategy needs every GPU split into the same valid instances"
        )
    return slices


def _replicas(labels: dict[str, str], resource: str) -> int:
    key = resource + REPLICAS_SUFFIX
    # GPUs that are in MIG mode are labelled with 0.
    return whole_number(labels.get(key) or "1", f"the label {key}", 0, MAX_CARD_FIGURE) or 1


def _sharing(labels: dict[str, str]) -> Dialect:
    strategy = labels.get(SHARING_LABEL, "")
    if strategy not in _SHARING:
        raise GarbledError(
            f"the label {SHARING_LABEL} is {quote(strategy)}, "
            "but should be time-slicing or mps on a node with replicas"
        )
    return _SHARING[strategy]


def asked_slices(pod: GpuPod) -> tuple[Slice, ...]:
    slices, findings = [], pod.findings
    for resource, milli in sorted(pod.requests.items()):
        if milli and (is_slice(resource) or is_other_gpu(resource)):
            if (count := whole_units(milli)) > MAX_CARD_FIGURE:
                findings.note_unsupported(
                    f"the pod's total of {resource} is over the limit of {MAX_CARD_FIGURE:,}"
                )
            several = resource.endswith(SHARED_SUFFIX) and any(
                (each.amount(resource) or 0) > 1 for each in gpu_containers(pod.spec)
            )
            slices.append(
                Slice(
                    resource=resource,
                    count=min(count, MAX_CARD_FIGURE),
                    memory_mib=mps_memory_mib(resource),
                    milli=None if is_slice(resource) else charge_milli(resource),
                    several=several or None,
                )
            )
    if any(each.memory_mib for each in slices):
        for container in gpu_containers(pod.spec):
            _check_one_mps_slice(container, findings)
    return tuple(slices)


def _check_one_mps_slice(container: GpuContainer, findings: Findings) -> None:
    total = 0
    for resource in sorted(container.resources.limits | container.resources.requests):
        if mps_memory_mib(resource) and (total := total + (container.amount(resource) or 0)) > 1:
            findings.note_unsupported(
                f"{container.field(resource)} brings the container to {quote(total)} MPS slices, "
                "but the device plugin gives it only one: ask for a larger slice"
            )
            return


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


def is_other_gpu(resource: str) -> bool:
    if resource.endswith("/gpu"):
        return resource not in _NOT_OTHER_GPUS
    return resource in _INTEL or bool(_AMD_PARTITION.fullmatch(resource))


def charge_milli(resource: str) -> int:
    partition = _AMD_PARTITION.fullmatch(resource)
    return WHOLE_CARD_MILLI // (_AMD_PARTITIONS[partition[1]] if partition else 1)


# HAMi's adapter reads a pod's `nvidia.com/gpu`, since that plugin serves whole cards too.
ADAPTER = Adapter(read_node)
