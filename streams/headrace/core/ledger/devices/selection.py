"""The devices that one node would give a pod, or the reason that it has none.

Cards are chosen here by the placement policy. `shares.py` and `instances.py` choose for device
plugins that are told each container's devices.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from headrace.core.ledger.device_model import (
    MAX_CACHED,
    NO_DEVICES,
    DeviceAllocation,
    Misfit,
    allocation_of_cards,
    allocation_of_shares,
    cards_in,
    serves,
    slices_charge,
)
from headrace.core.ledger.devices.instances import choose_instances
from headrace.core.ledger.devices.partitioning import most_slices, slices_misfit
from headrace.core.ledger.devices.shares import accepts, choose_card_shares, most_shares
from headrace.core.ledger.nodes import EMPTY, LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import POD_SLOTS, Shape
from headrace_schemas.decisions import Seat
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_MILLI,
    Dialect,
    Portion,
)
from headrace_schemas.events import Policy
from headrace_schemas.objects import Node

_AGENTS = {"hami": "HAMi", "tke": "TKE's gpu-manager", "nos-mig": "nos", "nos-mps": "nos"}
# The same few recur, and validating one is slow.
_fraction = lru_cache(MAX_CACHED)(Portion)


def allocate_devices(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    """Slices that are never repartitioned are left to the count of the node's resources."""
    if shape.extended and node.serves_gpus_by_claim(shape):
        found: DeviceAllocation | Misfit = without_cards(node, shape)
    else:
        found = _gpus(node, shape, policy, view) if shape.wants_gpus else NO_DEVICES
    if isinstance(found, Misfit):
        return found
    if shape.claims or (shape.extended and node.served_by_claim(shape)):
        claims = node.dra.allocate(node, shape, view) if node.dra else Misfit("Devices")
        if isinstance(claims, Misfit):
            return claims
        found = found.with_claims(claims)
    return _pod_slot_misfit(node, found.cards if shape.is_fraction else (), view) or found


def devices_at(node: NodeState, shape: Shape, step: Seat) -> DeviceAllocation:
    """What a decision's step has given."""
    if step.portions is not None:
        found = allocation_of_shares(node.cards, step.portions)
    elif step.claims and not step.cards:
        found = without_cards(node, shape)
    elif shape.wants_gpus or step.cards:
        found = allocation_of_cards(node.cards, node.rates, shape, step.cards)
    else:
        found = NO_DEVICES
    if step.claims and node.dra:
        return found.with_claims(node.dra.given(node, shape, step.claims))
    return found


def without_cards(node: NodeState, shape: Shape) -> DeviceAllocation:
    """For a pod that has all its whole GPUs from claims."""
    if not shape.slices:
        return NO_DEVICES
    return DeviceAllocation(charge=slices_charge(node.rates, shape.slices) or 0)


def delivery(
    node: NodeState, pod: PodState
) -> tuple[Dialect | Literal["fraction"] | None, tuple[Portion, ...] | None]:
    """The dialect and the shares of the pod's bind command."""
    shape = pod.shape
    if shape.is_fraction:
        groups, shares = groups_by_card(node), []
        for index in pod.cards:
            whole = min(node.cards[index].memory_mib or 0, MAX_CARD_FIGURE)
            memory_mib = shape.card_mib or whole * shape.card_milli // WHOLE_CARD_MILLI or None
            shares.append(_fraction(card=index, card_id=groups.get(index), memory_mib=memory_mib))
        return "fraction", tuple(shares)
    if pod.allocation.portions or (shape.slices and node.partitioning):
        return node.dialect, pod.allocation.portions
    return None, None


def groups_by_card(node: NodeState) -> dict[int, str]:
    """The names under which another scheduler shares cards here."""
    named = [
        (pod.key, index, share.card_id)
        for pod in node.pods.values()
        if pod.portions and (pod.portions[0].card_id or len(pod.portions) > 1)
        for index, share in zip(pod.cards, pod.portions, strict=False)
        if share.card_id and (pod.shape.is_fraction or pod.shape.is_placeholder)
    ]
    return {index: group for _, index, group in sorted(named)}


def most_pods(node: NodeState, shape: Shape, policy: Policy, view: View) -> int:
    """At most how many such pods the node has GPUs for. Exact if one container asks for them."""
    if isinstance(allocate_devices(node, shape, policy, view), Misfit):
        return 0
    bounds = [
        node.dra.most_pods(node, shape, view) if shape.plain and node.dra else MAX_CARD_FIGURE
    ]
    if node.partitioning:
        bounds += (most_slices(node, each, view) // each.count for each in shape.slices)
    if shape.card_count and node.shares_by_container:
        bounds += (most_shares(node, ask, shape, view) // ask.count for ask in shape.containers)
    elif shape.card_count and node.cards:
        needed, free = _per_card(node, shape, view)
        bounds.append(sum(max(0, left) // needed for left in free) // shape.card_count)
    return min(bounds)


def _gpus(node: NodeState, shape: Shape, policy: Policy, view: View) -> DeviceAllocation | Misfit:
    if node.object and (misfit := _unsupported(node.object, shape)):
        return misfit
    if shape.slices and node.partitioning and (misfit := slices_misfit(node, shape.slices, view)):
        return misfit
    if not shape.card_count:
        return allocation_of_cards(node.cards, node.rates, shape, ())
    if not serves(node.dialect, shape):
        return Misfit("GpuDialect", shape.dialect or ("fraction" if shape.is_fraction else "whole"))
    if node.lost_reservation_pod and view is not EMPTY:
        return Misfit("GpuUnreserved")
    if not node.shares_by_container:
        return _choose_cards(node, shape, policy, view)
    if shape.slices:
        return Misfit("GpuDialect", "mixed")
    if isinstance(shares := choose_shares(node, shape, policy, view), Misfit):
        return shares
    return _kubelets_refusal(node, shape, view) or allocation_of_shares(node.cards, shares)


def _unsupported(node: Node, shape: Shape) -> Misfit | None:
    if node.gpu_problem:
        return Misfit("GpuProblem")
    if node.single_replicas and any(each.several for each in shape.slices):
        return Misfit("GpuDialect", "several")
    if not node.unsupported_gpus:
        return None
    asked = [each.resource for each in shape.slices]
    if shape.card_count and not (shape.dialect or shape.is_fraction):
        asked.append("nvidia.com/gpu")
    for resource in node.unsupported_gpus:
        if resource in asked:
            agent = _AGENTS.get(node.dialect or "", "their device plugin")
            return Misfit("Other", f"whose {resource} is not supported beside {agent}")
    return None


def _choose_cards(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    if not shape.is_simple and (refusal := _refusal(node, shape)):
        return refusal
    if node.dialect == "nvidia-mps" and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuDialect", "several")
    needed, free = _per_card(node, shape, view)
    fitting = [index for index, left in enumerate(free) if left >= needed]
    if len(fitting) < shape.card_count or not node.has_gpus_in_all(shape, view):
        return _shortage(node, shape, view, free)
    # A pod that has to wait anyway takes the cards being vacated, and leaves the idle ones.
    if node.leaving:
        fitting.sort(key=cards_in(node.leaving).__contains__, reverse=True)
    # A pod's own order is one of nodes. Among a node's cards, the policy alone counts.
    fitting.sort(key=free.__getitem__, reverse=policy.placement == "spread")
    if shape.is_fraction and node.is_short_of_slots(view):
        fitting.sort(
            key=_cards_with_reservation_pods(node.pods_in(view)).__contains__, reverse=True
        )
    chosen = tuple(sorted(fitting[: shape.card_count]))
    return allocation_of_cards(node.cards, node.rates, shape, chosen)


def _per_card(node: NodeState, shape: Shape, view: View) -> tuple[int, list[int]]:
    """What the pod needs of a card, and what each card has free in the same unit."""
    if shape.card_mib:
        return shape.card_mib, node.free_mib_per_card(view)
    return shape.card_milli, node.available(view).per_card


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
    freest = sorted(free)[-shape.card_count :]
    if shape.card_mib:
        if len(freest) < shape.card_count or freest[0] >= shape.card_mib:
            return Misfit("Gpus")
        return Misfit("GpuMemory", "", shape.card_mib, max(0, freest[0]))
    least = 0 if shape.is_fraction else shape.card_milli
    usable = sum(min(left, shape.card_milli) for left in freest if left >= least)
    return Misfit("Gpus", "", shape.gpu_milli, min(usable, node.available(view).cards_milli))


def _pod_slot_misfit(node: NodeState, shared: Iterable[int], view: View) -> Misfit | None:
    """For a pod that would share these cards, or none. Each reservation pod takes a slot too.

    A node with no slot at all is left to the count of its resources.
    """
    if not (node.is_short_of_slots(view) and node.free(POD_SLOTS, view)):
        return None
    # A reservation pod goes with its last sharer, so later only the shared cards count.
    later = node.pods_in(LATER if view is NOW else view)
    moments = [[pod for pod in later if not pod.shape.is_placeholder]]
    if view is NOW:
        moments.append([pod for pod in node.pods.values() if not pod.nominated])
    for pods in moments:
        reserved = _cards_with_reservation_pods(pods)
        others = sum(not pod.shape.is_placeholder for pod in pods)
        free = node.free(POD_SLOTS, EMPTY) - others - len(reserved)
        if (needed := 1 + len(set(shared) - reserved)) > free:
            return Misfit("ReservationSlot", "", needed, max(0, free))
    return None


def _cards_with_reservation_pods(pods: Iterable[PodState]) -> set[int]:
    """Those that have a reservation pod, which keeps them from the kubelet, or are about to."""
    sharing = (pod for pod in pods if pod.shape.is_fraction or pod.shape.is_placeholder)
    return {index for pod in sharing for index in pod.cards}


def _kubelets_refusal(node: NodeState, shape: Shape, view: View) -> Misfit | None:
    """It counts devices over the whole node, whatever slots the plugin has registered."""
    if node.object is None or node.object.gpu_slots is None:
        return None
    pods = list(node.pods_in(view))
    running = sum(pod.shape.card_count for pod in pods if not pod.nominated)
    later = sum(pod.shape.card_count for pod in pods if pod.nominated or not pod.vacates)
    free = max(0, node.object.gpu_slots - max(running, later))
    return Misfit("GpuSlots", "", shape.card_count, free) if shape.card_count > free else None


def choose_shares(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    """HAMi's plugin gives a pod either shares of cards or MIG instances, never both."""
    in_mig_mode = [card for card in node.cards if card.profiles]
    if len(in_mig_mode) < len(node.cards) or not in_mig_mode:
        found = choose_card_shares(node, shape, policy, view)
        accepted = any(accepts(shape.card_rules, card) for card in in_mig_mode)
        if not (isinstance(found, Misfit) and accepted):
            return found
    return choose_instances(node, shape, policy, view)
