"""A node's GPUs. The node decides the dialect, since `nvidia.com/gpu` means something in each.

An agent that is removed leaves its annotations and labels behind. So they name the dialect only
while the kubelet's own figures do not show that another device plugin has taken over.
"""

from dataclasses import replace

from headrace.kube.dialects.hami import nodes as hami
from headrace.kube.dialects.hami.names import REGISTER_ANNOTATION
from headrace.kube.dialects.nos import nodes as nos
from headrace.kube.dialects.nos.names import PARTITIONING_LABEL
from headrace.kube.dialects.nvidia import nodes as nvidia
from headrace.kube.dialects.nvidia.mig_models import MigModels
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE, PRODUCT_LABEL
from headrace.kube.dialects.nvidia.slices import is_slice, mps_memory_mib
from headrace.kube.dialects.offers import GpuNode, Offer
from headrace.kube.dialects.other_vendors import is_other_gpu, price_milli
from headrace.kube.dialects.texts import GarbledError
from headrace.kube.dialects.tke import nodes as tke
from headrace.kube.dialects.tke.names import CORES_RESOURCE

_NO_GPUS = Offer()


def take_offer(node: GpuNode, models: MigModels) -> Offer:
    """Read the GPUs, and leave in `node.allocatable` only what the core counts as resources."""
    try:
        offer = _with_other_vendors(_offer(node, models), node)
    except GarbledError as error:
        offer = Offer(problem=str(error))
    node.allocatable.pop(GPU_RESOURCE, None)
    # A slice without a price would be free to every queue. The core prices nos's MPS by memory.
    if offer is not _NO_GPUS:
        for resource in node.allocatable.keys() - offer.slice_milli.keys():
            by_memory = offer.dialect == "nos-mps" and mps_memory_mib(resource)
            if (is_slice(resource) or is_other_gpu(resource)) and not by_memory:
                del node.allocatable[resource]
    return offer


def _offer(node: GpuNode, models: MigModels) -> Offer:
    has_nvidias = any(name == GPU_RESOURCE or is_slice(name) for name in node.allocatable)
    has_tkes = CORES_RESOURCE in node.allocatable
    if REGISTER_ANNOTATION in node.annotations:
        replaced = GPU_RESOURCE not in node.allocatable and (has_nvidias or has_tkes)
        if not replaced and (offer := hami.read_offer(node)):
            return offer
    # The kubelet keeps a removed plugin's capacity for some minutes, and then leaves a zero.
    if has_tkes or (node.count(CORES_RESOURCE) and not has_nvidias):
        return tke.read_offer(node)
    if node.labels.get(PARTITIONING_LABEL) and not nos.is_out_of_mig_mode(node):
        return nos.read_offer(node, models)
    if PRODUCT_LABEL in node.labels or has_nvidias:
        return nvidia.read_offer(node, models)
    return _NO_GPUS


def _with_other_vendors(offer: Offer, node: GpuNode) -> Offer:
    # By capacity too, so that running pods go on paying while their plugin restarts.
    others = sorted(filter(is_other_gpu, node.capacity.keys() | node.allocatable.keys()))
    # The core takes every slice of a nos node for one that is cut on demand.
    if not others or offer.partitioning:
        return offer
    prices = {resource: price_milli(resource) for resource in others}
    return replace(offer, slice_milli=offer.slice_milli | prices)
