"""Nodes with NVIDIA's own device plugin, described by GPU feature discovery's labels."""

from collections.abc import Iterable
from contextlib import suppress

from headrace.kube.dialects.nvidia import names
from headrace.kube.dialects.nvidia.mig_models import USUAL_COMPUTE_SLICES, MigModels, find_model
from headrace.kube.dialects.nvidia.slices import (
    SHARED_RESOURCE,
    compute_slices,
    is_slice,
    mps_memory_mib,
    part_milli,
)
from headrace.kube.dialects.offers import GpuNode, Offer, alike
from headrace.kube.dialects.texts import GarbledError, whole_number
from headrace.kube.objects.validation import quote
from headrace_schemas.devices import MAX_CARD_FIGURE, Card, Dialect

_SHARED_PRODUCT = "-SHARED"
_MIG_PRODUCT = "-MIG-"
# Labels from before MPS have no strategy.
_SHARING: dict[str, Dialect] = {
    "": "time-slicing",
    "time-slicing": "time-slicing",
    "mps": "nvidia-mps",
}


def read_offer(node: GpuNode, models: MigModels) -> Offer:
    labels = node.labels
    product = labels.get(names.PRODUCT_LABEL, "")
    memory_mib = _memory_mib(labels)
    dialect: Dialect | None = None
    part = whole = 1
    if _MIG_PRODUCT in product:
        dialect, part, whole = "mig-single", _instance_slices(product), _gpu_slices(labels, models)
    replicas = _replicas(labels, names.GPU_RESOURCE)
    renamed = SHARED_RESOURCE in node.allocatable and not product.endswith(_SHARED_PRODUCT)
    prices = slice_prices(node.allocatable, labels, models)
    if renamed:
        prices[SHARED_RESOURCE] = part_milli(part, whole * replicas)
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
    cards = alike(card, node.allocatable.get(names.GPU_RESOURCE, 0), names.GPU_RESOURCE)
    single = renamed and labels.get(names.SHARING_LABEL) == "mps"
    return Offer(cards, dialect if cards else None, prices, single_replicas=single)


def has_replicas(node: GpuNode) -> bool:
    """The label is left over if the kubelet has just one device for each GPU."""
    one_each = str(node.count(names.GPU_RESOURCE)) == node.labels.get(names.COUNT_LABEL)
    return _replicas(node.labels, names.GPU_RESOURCE) > 1 and not one_each


def slice_prices(
    resources: Iterable[str], labels: dict[str, str], models: MigModels
) -> dict[str, int]:
    """The part of a GPU that each of the slices among `resources` is."""
    prices = {}
    for resource in sorted(filter(is_slice, resources)):
        original = resource.removesuffix(names.SHARED_SUFFIX)
        if memory_mib := mps_memory_mib(resource):
            part, whole = memory_mib, _memory_mib(labels) or memory_mib
        elif slices := compute_slices(original.removeprefix(names.MIG_PREFIX)):
            part, whole = slices, _gpu_slices(labels, models)
        else:
            part = whole = 1
        prices[resource] = part_milli(part, whole * _replicas(labels, original))
    return prices


def _memory_mib(labels: dict[str, str]) -> int | None:
    """Whole cards can be placed without it."""
    with suppress(GarbledError):
        if text := labels.get(names.MEMORY_LABEL):
            return whole_number(text, names.MEMORY_LABEL, 1, MAX_CARD_FIGURE)
    return None


def _gpu_slices(labels: dict[str, str], models: MigModels) -> int:
    # In an instance's name, `40gb` is not the memory of its GPU.
    model = find_model(labels.get(names.PRODUCT_LABEL, "").partition(_MIG_PRODUCT)[0], models)
    return model.compute_slices if model else USUAL_COMPUTE_SLICES


def _instance_slices(product: str) -> int:
    slices = compute_slices(product.partition(_MIG_PRODUCT)[2].removesuffix(_SHARED_PRODUCT))
    if slices is None:
        raise GarbledError(
            f"the label {names.PRODUCT_LABEL} is {quote(product)}: "
            "the single MIG strategy needs every GPU cut into the same valid instances"
        )
    return slices


def _replicas(labels: dict[str, str], resource: str) -> int:
    key = resource + names.REPLICAS_SUFFIX
    # GPUs that are in MIG mode are labelled with 0.
    return whole_number(labels.get(key) or "1", f"the label {key}", 0, MAX_CARD_FIGURE) or 1


def _sharing(labels: dict[str, str]) -> Dialect:
    strategy = labels.get(names.SHARING_LABEL, "")
    if strategy not in _SHARING:
        raise GarbledError(
            f"the label {names.SHARING_LABEL} is {quote(strategy)}, "
            "but should be time-slicing or mps on a node with replicas"
        )
    return _SHARING[strategy]
