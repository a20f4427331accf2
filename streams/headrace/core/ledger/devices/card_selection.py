"""The devices that one node would give a pod, or the reason that it has none."""

from headrace.core.ledger.devices.allocation import (
    NO_DEVICES,
    DeviceAllocation,
    Misfit,
    allocation_of_cards,
    allocation_of_shares,
)
from headrace.core.ledger.devices.cards import accepts, load_of
from headrace.core.ledger.devices.quota_charges import PORTIONED, serves
from headrace.core.ledger.devices.reservation_pods import shared_cards, slot_misfit
from headrace.core.ledger.devices.shared_cards import capacity_of, choose_portions, pick
from headrace.core.ledger.devices.slices import most_slices, slices_misfit
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.shapes import Shape
from headrace_schemas.decisions import Seat
from headrace_schemas.devices import MAX_CARD_FIGURE
from headrace_schemas.events import Policy


def allocate_devices(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    """Slices that are never repartitioned are left to the count of the node's resources."""
    found = _gpus(node, shape, policy, view) if shape.wants_gpus else NO_DEVICES
    if isinstance(found, Misfit):
        return found
    return slot_misfit(node, found.cards if shape.is_fraction else (), view) or found


def _gpus(node: NodeState, shape: Shape, policy: Policy, view: View) -> DeviceAllocation | Misfit:
    if node.object and node.object.gpu_problem:
        return Misfit("GpuProblem")
    if node.object and node.object.single_replicas and any(each.several for each in shape.slices):
        return Misfit("GpuDialect", "several")
    if shape.slices and node.partitioning and (misfit := slices_misfit(node, shape.slices, view)):
        return misfit
    if not shape.card_count:
        return allocation_of_cards(node.cards, node.rates, shape, ())
    if not serves(node.dialect, shape):
        return Misfit("GpuDialect", shape.dialect or ("fraction" if shape.is_fraction else "whole"))
    if node.unreserved and view is not View.EMPTY:
        return Misfit("GpuUnreserved")
    if node.dialect in PORTIONED:
        if shape.slices:
            return Misfit("GpuDialect", "mixed")
        portions = choose_portions(node, shape, policy, view)
        if not isinstance(portions, Misfit) and (misfit := _kubelets_refusal(node, shape, view)):
            return misfit
        return (
            portions if isinstance(portions, Misfit) else allocation_of_shares(node.cards, portions)
        )
    cards = choose_cards(node, shape, policy, view)
    return (
        cards
        if isinstance(cards, Misfit)
        else allocation_of_cards(node.cards, node.rates, shape, cards)
    )


def _kubelets_refusal(node: NodeState, shape: Shape, view: View) -> Misfit | None:
    """It counts devices over the whole node, whatever slots the agent has registered."""
    if node.object is None or node.object.gpu_slots is None:
        return None
    staying = leaving = nominated = 0
    for pod in node.pods_in(view):
        if pod.nominated:
            nominated += pod.shape.card_count
        elif pod.vacates:
            leaving += pod.shape.card_count
        else:
            staying += pod.shape.card_count
    free = max(0, node.object.gpu_slots - staying - max(leaving, nominated))
    return Misfit("GpuSlots", "", shape.card_count, free) if shape.card_count > free else None


def devices_at(node: NodeState, shape: Shape, seat: Seat) -> DeviceAllocation:
    """What a decision has given."""
    if seat.portions is not None:
        return allocation_of_shares(node.cards, seat.portions)
    return (
        allocation_of_cards(node.cards, node.rates, shape, seat.cards)
        if shape.wants_gpus or seat.cards
        else NO_DEVICES
    )


def most_pods(node: NodeState, shape: Shape, policy: Policy, view: View) -> int:
    """At most how many such pods the node has GPUs for. Exact if one container asks for them."""
    if isinstance(allocate_devices(node, shape, policy, view), Misfit):
        return 0
    bounds = [MAX_CARD_FIGURE]
    if node.partitioning:
        bounds += (most_slices(node, each, view) // each.count for each in shape.slices)
    if shape.card_count and node.dialect in PORTIONED:
        bounds += _most_containers(node, shape, view)
    elif shape.card_count:
        free = node.free_mib_per_card(view) if shape.card_mib else node.free_per_card(view)
        needed = shape.card_mib or shape.card_milli
        bounds.append(sum(max(0, left) // needed for left in free) // shape.card_count)
    return min(bounds)


def _most_containers(node: NodeState, shape: Shape, view: View) -> list[int]:
    loads, bounds = node.card_loads(view), []
    for ask in shape.containers:
        places, one = 0, ask.model_copy(update={"count": 1})
        for index, card in enumerate(node.cards):
            if not isinstance(pick(node.cards, loads, [index], one, shape.card_rules), Misfit):
                left, each = capacity_of(card).plus(loads[index], -1), load_of(ask, card)
                figures = zip(left, each, strict=True)
                places += min((a // b for a, b in figures if a > 0 < b), default=1)
        bounds.append(places // ask.count)
    return bounds


def choose_cards(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> tuple[int, ...] | Misfit:
    if not shape.is_simple and (refusal := _refusal(node, shape)):
        return refusal
    if node.dialect == "nvidia-mps" and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuDialect", "several")
    needed = shape.card_mib or shape.card_milli
    free = node.free_mib_per_card(view) if shape.card_mib else node.free_per_card(view)
    fitting = [index for index, left in enumerate(free) if left >= needed]
    if len(fitting) >= shape.card_count and node.has_gpus_in_all(shape, view):
        # A pod that has to wait anyway takes the cards being vacated, and leaves the idle ones.
        if (vacated := node.leaving).resources:
            fitting.sort(key=lambda i: i not in vacated.card_milli and i not in vacated.loads)
        # A pod's own order is one of nodes. Among a node's cards, the policy alone counts.
        fitting.sort(key=free.__getitem__, reverse=policy.placement == "spread")
        if shape.is_fraction and node.is_short_of_slots(view):
            shared = shared_cards(node.pods_in(view))
            fitting.sort(key=lambda index: index not in shared)
        return tuple(sorted(fitting[: shape.card_count]))
    return _shortage(node, shape, view, free)


def _refusal(node: NodeState, shape: Shape) -> Misfit | None:
    """The kubelet may pick any card, so the pod's rules must hold for all of them."""
    if not all(accepts(shape.card_rules, card) for card in node.cards):
        return Misfit("GpuFilter")
    if shape.card_rules.one_numa_node and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuNuma")
    if shape.card_mib and not all(card.memory_mib for card in node.cards):
        return Misfit("GpuDialect", "memory")
    return None


def _shortage(node: NodeState, shape: Shape, view: View, free: list[int]) -> Misfit:
    roomiest = sorted(free)[-shape.card_count :]
    if shape.card_mib:
        if len(roomiest) < shape.card_count or roomiest[0] >= shape.card_mib:
            return Misfit("Gpus")
        return Misfit("GpuMemory", "", shape.card_mib, max(0, roomiest[0]))
    least = 0 if shape.is_fraction else shape.card_milli
    usable = sum(min(left, shape.card_milli) for left in roomiest if left >= least)
    return Misfit("Gpus", "", shape.gpu_milli, min(usable, node.available(view).cards_milli))
