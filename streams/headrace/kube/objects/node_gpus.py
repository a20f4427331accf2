"""A node's GPUs. The node decides the dialect, since `nvidia.com/gpu` means something in each."""

from headrace.kube.dialects.hami import nodes as hami
from headrace.kube.dialects.hami.names import REGISTER_ANNOTATION
from headrace.kube.dialects.nos import nodes as nos
from headrace.kube.dialects.nos.names import PARTITIONING_LABEL
from headrace.kube.dialects.nvidia import nodes as nvidia
from headrace.kube.dialects.nvidia.mig_models import MigModels
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE, PRODUCT_LABEL
from headrace.kube.dialects.nvidia.slices import is_slice, mps_memory_mib
from headrace.kube.dialects.offers import GpuNode, Offer
from headrace.kube.dialects.texts import GarbledError
from headrace.kube.dialects.tke import nodes as tke
from headrace.kube.dialects.tke.names import CORES_RESOURCE

_NO_GPUS = Offer()


def take_offer(node: GpuNode, models: MigModels) -> Offer:
    """Read the GPUs, and leave in `node.allocatable` only what the core counts as resources."""
    try:
        offer = _offer(node, models)
    except GarbledError as error:
        offer = Offer(problem=str(error))
    node.allocatable.pop(GPU_RESOURCE, None)
    # A slice without a price would be free to every queue. The core prices nos's MPS by memory.
    if offer is not _NO_GPUS:
        for resource in set(filter(is_slice, node.allocatable)) - offer.slice_milli.keys():
            if not (offer.dialect == "nos-mps" and mps_memory_mib(resource)):
                del node.allocatable[resource]
    return offer


def _offer(node: GpuNode, models: MigModels) -> Offer:
    if REGISTER_ANNOTATION in node.annotations:
        return hami.read_offer(node)
    # The kubelet leaves a zero behind when a plugin is removed.
    if node.capacity.get(CORES_RESOURCE):
        return tke.read_offer(node)
    if node.labels.get(PARTITIONING_LABEL):
        return nos.read_offer(node, models)
    if PRODUCT_LABEL in node.labels or any(
        n == GPU_RESOURCE or is_slice(n) for n in node.allocatable
    ):
        return nvidia.read_offer(node, models)
    return _NO_GPUS
