"""Nodes whose cards HAMi's device plugin has registered."""

from collections import Counter

from headrace.kube.dialects.hami import names
from headrace.kube.dialects.hami.codec import DEFAULT_MODE, Registered, decode_register
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE
from headrace.kube.dialects.nvidia.nodes import has_replicas
from headrace.kube.dialects.offers import GpuNode, Offer
from headrace.kube.dialects.texts import GarbledError, annotation, comma_list
from headrace.kube.objects.validation import quote
from headrace_schemas.devices import Card


def read_offer(node: GpuNode) -> Offer | None:
    """None if the annotation is left over. The handshake is no guide: newer plugins ignore it."""
    registered = decode_register(annotation(node.annotations, names.REGISTER_ANNOTATION))
    if not registered:
        raise GarbledError(f"the annotation {names.REGISTER_ANNOTATION} lists no cards")
    [(commonest, times)] = Counter(each.id for each in registered).most_common(1)
    if times > 1:
        raise GarbledError(
            f"the annotation {names.REGISTER_ANNOTATION} lists {quote(commonest)} more than once"
        )
    slots = sum(each.slots for each in registered)
    if _is_nvidias_plugin(node, len(registered), slots):
        return None
    cordoned = set(comma_list(annotation(node.annotations, names.CORDON_ANNOTATION)))
    cards = tuple(
        Card(
            id=each.id,
            model=each.type or None,
            memory_mib=each.memory_mib,
            cores=each.cores,
            slots=each.slots,
            numa=each.numa,
            mode=each.mode or DEFAULT_MODE,
            fault=_fault(each, cordoned, node),
        )
        # The plugin lists them in a different order from one scan to the next.
        for each in sorted(registered, key=lambda each: (each.index, each.id))
    )
    offered = node.allocatable.get(GPU_RESOURCE, 0)
    return Offer(cards, "hami", slots=offered if offered < slots else None)


def _is_nvidias_plugin(node: GpuNode, cards: int, slots: int) -> bool:
    """HAMi's plugin lists a device for each slot, and NVIDIA's one for each card or replica."""
    devices = node.count(GPU_RESOURCE)
    return 0 < devices != slots and (devices <= cards or has_replicas(node))


def _fault(card: Registered, cordoned: set[str], node: GpuNode) -> str | None:
    faults = {
        "unhealthy": not card.healthy,
        "cordoned": card.id in cordoned,
        "in HAMi's MIG mode": card.mode == "mig",
        f"not of type {names.DEVICE_TYPE}": names.DEVICE_TYPE not in card.type,
        "registered without memory": not card.memory_mib,
        "not offered by the device plugin": GPU_RESOURCE not in node.allocatable,
    }
    return next((fault for fault, applies in faults.items() if applies), None)
