"""The cost of one node for a shape. For a few nodes this is far quicker than columns are.

It must equal what `column_costs` works out for all nodes at once. Host ports are left to that.
"""

from bisect import bisect_left

from headrace.core.devices.grants import Misfit
from headrace.core.devices.offers import offer
from headrace.core.nodes import NodeState, View
from headrace.core.placement.column_costs import MOST_CPU, UNFIT
from headrace.core.placement.gpus import CARD_SHIFT, CPU_BITS, rank_of, spreads
from headrace.core.shapes import POD_SLOTS, Shape
from headrace_schemas.events import Policy


class QuickCost:
    __slots__ = ("_policy", "_shape", "_spread", "_view")

    def __init__(self, shape: Shape, policy: Policy, view: View) -> None:
        self._shape, self._policy, self._view = shape, policy, view
        self._spread = spreads(shape, policy)

    def of(self, host: NodeState) -> int:
        shape, left = self._shape, host.rooms.get(self._view) or host.room(self._view)
        counted, cards = shape.is_simple and host.is_only_counted, left.ascending
        if counted and (
            left.cards_milli < shape.bulk[0]
            or len(cards) < shape.card_count
            or cards[-shape.card_count] < shape.card_milli
        ):
            return UNFIT
        free = left.resources
        for name, amount in shape.requests:
            if free.get(name, 0) < amount and not (host.partitioning and shape.has_slice(name)):
                return UNFIT
        # `is_short_of_slots`, written out, since this runs for every node that changes.
        guarded = host.unreserved or (cards and free[POD_SLOTS] <= len(cards))
        if guarded and isinstance(offer(host, shape, self._policy, self._view), Misfit):
            return UNFIT
        cpu = free.get("cpu", 0)
        cpu = 0 if cpu < 0 else cpu if cpu < MOST_CPU else MOST_CPU
        room = (left.gpu_milli << CPU_BITS) + cpu
        if not shape.wants_gpus:
            on_gpu_node = 1 << CARD_SHIFT if cards or host.worth_milli else 0
            return on_gpu_node + (-cpu if self._spread else room)
        room = -room if self._spread else room
        if not counted:
            return self._by_offer(host, room)
        if self._spread or not shape.is_fraction:
            return room
        return (cards[bisect_left(cards, shape.card_milli)] << CARD_SHIFT) + room

    def _by_offer(self, host: NodeState, room: int) -> int:
        grant = offer(host, self._shape, self._policy, self._view)
        if isinstance(grant, Misfit):
            return UNFIT
        rank, is_all = rank_of(host, self._shape, grant, self._view, self._spread)
        return rank if is_all else rank + room
