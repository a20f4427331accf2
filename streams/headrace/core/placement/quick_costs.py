"""The cost of one node for a shape. For a few nodes this is far quicker than columns are.

It must equal what `policies` works out for all nodes at once. Host ports are left to that.
"""

from bisect import bisect_left

from headrace.core.devices.grants import Misfit
from headrace.core.devices.offers import offer
from headrace.core.nodes import NodeState, View
from headrace.core.placement.gpus import CARD_SHIFT, CPU_BITS, rank_of, spreads
from headrace.core.shapes import Shape
from headrace_schemas.events import Policy

MOST_CPU = (1 << CPU_BITS) - 1


def quick_cost(host: NodeState, shape: Shape, policy: Policy, view: View) -> int | None:
    """None if it has no room."""
    free, gpu_milli, _, ascending = host.room(view)
    for resource, amount in shape.requests:
        if free.get(resource, 0) < amount and not (host.partitioning and shape.has_slice(resource)):
            return None
    spread, cpu = spreads(shape, policy), max(0, min(free.get("cpu", 0), MOST_CPU))
    room, count = (gpu_milli << CPU_BITS) + cpu, shape.card_count
    if not shape.wants_gpus:
        return (bool(host.cards or host.worth_milli) << CARD_SHIFT) + (-cpu if spread else room)
    room = -room if spread else room
    if host.dialect or not shape.is_simple:
        grant = offer(host, shape, policy, view)
        if isinstance(grant, Misfit):
            return None
        rank, is_all = rank_of(host, shape, grant, view, spread)
        return rank if is_all else rank + room
    if len(ascending) < count or ascending[-count] < shape.card_milli or gpu_milli < shape.bulk[0]:
        return None
    if spread or not shape.is_fraction:
        return room
    return (ascending[bisect_left(ascending, shape.card_milli)] << CARD_SHIFT) + room
