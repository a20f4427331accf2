"""The cost of one node for a plain shape. For a few nodes this is far quicker than columns are."""

from bisect import bisect_left

from headrace.core.nodes import NodeState, View
from headrace.core.placement.gpus import CARD_SHIFT, CPU_BITS
from headrace.core.shapes import Shape

MOST_CPU = (1 << CPU_BITS) - 1


def quick_cost(host: NodeState, shape: Shape, view: View, spread: bool) -> int | None:
    """None if it has no room. It must equal what `policies` works out for all nodes at once."""
    free, gpu_milli, _, ascending = host.room(view)
    for resource, amount in shape.requests:
        if free.get(resource, 0) < amount:
            return None
    cpu = min(free.get("cpu", 0), MOST_CPU)
    room, count = (gpu_milli << CPU_BITS) + cpu, shape.card_count
    if not count:
        return (bool(host.cards or host.worth_milli) << CARD_SHIFT) + (-cpu if spread else room)
    if len(ascending) < count or ascending[-count] < shape.card_milli or gpu_milli < shape.bulk[0]:
        return None
    if spread or not shape.is_fraction:
        return -room if spread else room
    return (ascending[bisect_left(ascending, shape.card_milli)] << CARD_SHIFT) + room
