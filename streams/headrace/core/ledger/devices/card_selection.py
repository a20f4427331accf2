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
    host: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    """Slices that are never repartitioned are left to the count of the node's resources."""
    found = _gpus(host, shape, policy, view) if shape.wants_gpus else NO_DEVICES
    if isinstance(found, Misfit):
        return found
    return slot_misfit(host, found.cards if shape.is_fraction else (), view) or found


def _gpus(host: NodeState, shape: Shape, policy: Policy, view: View) -> DeviceAllocation | Misfit:
    if host.node and host.node.gpu_problem:
        return Misfit("GpuProblem")
    if host.node and host.node.single_replicas and any(each.several for each in shape.slices):
        return Misfit("GpuDialect", "several")
    if shape.slices and host.partitioning and (misfit := slices_misfit(host, shape.slices, view)):
        return misfit
    if not shape.card_count:
        return allocation_of_cards(host.cards, host.rates, shape, ())
    if not serves(host.dialect, shape):
        return Misfit("GpuDialect", shape.dialect or ("fraction" if shape.is_fraction else "whole"))
    if host.unreserved and view is not View.EMPTY:
        return Misfit("GpuUnreserved")
    if host.dialect in PORTIONED:
        if shape.slices:
            return Misfit("GpuDialect", "mixed")
        portions = choose_portions(host, shape, policy, view)
        if not isinstance(portions, Misfit) and (misfit := _kubelets_refusal(host, shape, view)):
            return misfit
        return (
            portions if isinstance(portions, Misfit) else allocation_of_shares(host.cards, portions)
        )
    cards = choose_cards(host, shape, policy, view)
    return (
        cards
        if isinstance(cards, Misfit)
        else allocation_of_cards(host.cards, host.rates, shape, cards)
    )


def _kubelets_refusal(host: NodeState, shape: Shape, view: View) -> Misfit | None:
    """It counts devices over the whole node, whatever slots the agent has registered."""
    if host.node is None or host.node.gpu_slots is None:
        return None
    staying = leaving = nominated = 0
    for pod in host.pods_in(view):
        if pod.nominated:
            nominated += pod.shape.card_count
        elif pod.vacates:
            leaving += pod.shape.card_count
        else:
            staying += pod.shape.card_count
    free = max(0, host.node.gpu_slots - staying - max(leaving, nominated))
    return Misfit("GpuSlots", "", shape.card_count, free) if shape.card_count > free else None


def devices_at(host: NodeState, shape: Shape, seat: Seat) -> DeviceAllocation:
    """What a decision has given."""
    if seat.portions is not None:
        return allocation_of_shares(host.cards, seat.portions)
    return (
        allocation_of_cards(host.cards, host.rates, shape, seat.cards)
        if shape.wants_gpus or seat.cards
        else NO_DEVICES
    )


def most_pods(host: NodeState, shape: Shape, policy: Policy, view: View) -> int:
    """At most how many such pods the node has GPUs for. Exact if one container asks for them."""
    if isinstance(allocate_devices(host, shape, policy, view), Misfit):
        return 0
    bounds = [MAX_CARD_FIGURE]
    if host.partitioning:
        bounds += (most_slices(host, each, view) // each.count for each in shape.slices)
    if shape.card_count and host.dialect in PORTIONED:
        bounds += _most_containers(host, shape, view)
    elif shape.card_count:
        free = host.free_mib_per_card(view) if shape.card_mib else host.free_per_card(view)
        needed = shape.card_mib or shape.card_milli
        bounds.append(sum(max(0, left) // needed for left in free) // shape.card_count)
    return min(bounds)


def _most_containers(host: NodeState, shape: Shape, view: View) -> list[int]:
    loads, bounds = host.card_loads(view), []
    for ask in shape.containers:
        places, one = 0, ask.model_copy(update={"count": 1})
        for index, card in enumerate(host.cards):
            if not isinstance(pick(host.cards, loads, [index], one, shape.card_rules), Misfit):
                left, each = capacity_of(card).plus(loads[index], -1), load_of(ask, card)
                figures = zip(left, each, strict=True)
                places += min((a // b for a, b in figures if a > 0 < b), default=1)
        bounds.append(places // ask.count)
    return bounds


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
