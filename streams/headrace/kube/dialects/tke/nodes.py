"""Nodes with TKE's gpu-manager, which registers nothing but their capacity."""

from headrace.kube.dialects.nvidia.names import PRODUCT_LABEL
from headrace.kube.dialects.offers import GpuNode, Offer, alike
from headrace.kube.dialects.texts import GarbledError
from headrace.kube.dialects.tke.names import CORES_RESOURCE, MEMORY_RESOURCE, MEMORY_UNIT_MIB
from headrace_schemas.devices import MAX_CARD_FIGURE, WHOLE_CARD_CORES, Card


def read_offer(node: GpuNode) -> Offer:
    cores, units = node.count(CORES_RESOURCE), node.count(MEMORY_RESOURCE)
    count = cores // WHOLE_CARD_CORES
    if not count:
        raise GarbledError(f"{CORES_RESOURCE} is {cores}, but one card has {WHOLE_CARD_CORES}")
    memory_mib = units // count * MEMORY_UNIT_MIB
    if not 0 < memory_mib <= MAX_CARD_FIGURE:
        raise GarbledError(
            f"{MEMORY_RESOURCE} is {units:,}, but should count the memory of {count:,} cards "
            f"in units of {MEMORY_UNIT_MIB} MiB"
        )
    card = Card(
        model=node.labels.get(PRODUCT_LABEL) or None,
        memory_mib=memory_mib,
        cores=WHOLE_CARD_CORES,
        fault=None if CORES_RESOURCE in node.allocatable else "not offered by the device plugin",
    )
    return Offer(alike(card, count, CORES_RESOURCE), "tke")
