"""Choosing cards, or fractions of them, on nodes whose kubelet only counts."""

from headrace.core.devices.filters import accepts
from headrace.core.devices.grants import Misfit
from headrace.core.devices.reservations import shared_cards
from headrace.core.nodes import NodeState, View
from headrace.core.shapes import Shape
from headrace_schemas.events import Policy


def choose_cards(
    host: NodeState, shape: Shape, policy: Policy, view: View
) -> tuple[int, ...] | Misfit:
    if not shape.is_simple and (refusal := _refusal(host, shape)):
        return refusal
    if host.dialect == "nvidia-mps" and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuDialect", "several")
    needed = shape.card_mib or shape.card_milli
    free = host.free_mib_per_card(view) if shape.card_mib else host.free_per_card(view)
    fitting = [index for index, left in enumerate(free) if left >= needed]
    if len(fitting) >= shape.card_count and host.has_gpus_in_all(shape, view):
        # A pod that has to wait anyway takes the cards being vacated, and leaves the idle ones.
        if (vacated := host.leaving).resources:
            fitting.sort(key=lambda i: i not in vacated.card_milli and i not in vacated.loads)
        # A pod's own order is one of nodes. Among a node's cards, the policy alone counts.
        fitting.sort(key=free.__getitem__, reverse=policy.placement == "spread")
        if shape.is_fraction and host.is_short_of_slots(view):
            shared = shared_cards(host.pods_in(view))
            fitting.sort(key=lambda index: index not in shared)
        return tuple(sorted(fitting[: shape.card_count]))
    return _shortage(host, shape, view, free)


def _refusal(host: NodeState, shape: Shape) -> Misfit | None:
    """The kubelet may pick any card, so the pod's rules must hold for all of them."""
    if not all(accepts(shape.card_rules, card) for card in host.cards):
        return Misfit("GpuFilter")
    if shape.card_rules.one_numa_node and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuNuma")
    if shape.card_mib and not all(card.memory_mib for card in host.cards):
        return Misfit("GpuDialect", "memory")
    return None


def _shortage(host: NodeState, shape: Shape, view: View, free: list[int]) -> Misfit:
    roomiest = sorted(free)[-shape.card_count :]
    if shape.card_mib:
        if len(roomiest) < shape.card_count or roomiest[0] >= shape.card_mib:
            return Misfit("Gpus")
        return Misfit("GpuMemory", "", shape.card_mib, max(0, roomiest[0]))
    least = 0 if shape.is_fraction else shape.card_milli
    usable = sum(min(left, shape.card_milli) for left in roomiest if left >= least)
    return Misfit("Gpus", "", shape.gpu_milli, min(usable, host.room(view).cards_milli))
