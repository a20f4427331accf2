"""The GPUs that one node would give one pod, whatever its dialect."""

from headrace.core.devices.counted import choose_cards
from headrace.core.devices.grants import NO_GRANT, Grant, Misfit, grant_of_cards, grant_of_portions
from headrace.core.devices.loads import load_of
from headrace.core.devices.portioned import choose_portions, pick
from headrace.core.devices.prices import PORTIONED, serves
from headrace.core.devices.reservations import slot_misfit
from headrace.core.devices.scores import capacity_of
from headrace.core.devices.slices import most_slices, slices_misfit
from headrace.core.nodes import NodeState, View
from headrace.core.shapes import Shape
from headrace_schemas.decisions import Seat
from headrace_schemas.devices import MAX_CARD_FIGURE
from headrace_schemas.events import Policy


def offer(host: NodeState, shape: Shape, policy: Policy, view: View) -> Grant | Misfit:
    """Slices that are never cut anew are left to the count of the node's resources."""
    found = _gpus(host, shape, policy, view) if shape.wants_gpus else NO_GRANT
    if isinstance(found, Misfit):
        return found
    return slot_misfit(host, found.cards if shape.is_fraction else (), view) or found


def _gpus(host: NodeState, shape: Shape, policy: Policy, view: View) -> Grant | Misfit:
    if host.node and host.node.gpu_problem:
        return Misfit("GpuProblem")
    if host.node and host.node.single_replicas and any(each.several for each in shape.slices):
        return Misfit("GpuDialect", "several")
    if shape.slices and host.partitioning and (misfit := slices_misfit(host, shape.slices, view)):
        return misfit
    if not shape.card_count:
        return grant_of_cards(host.cards, host.tariff, shape, ())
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
        return portions if isinstance(portions, Misfit) else grant_of_portions(host.cards, portions)
    cards = choose_cards(host, shape, policy, view)
    return (
        cards
        if isinstance(cards, Misfit)
        else grant_of_cards(host.cards, host.tariff, shape, cards)
    )


def _kubelets_refusal(host: NodeState, shape: Shape, view: View) -> Misfit | None:
    """It counts devices over the whole node, whatever slots the agent has registered."""
    if host.node is None or host.node.gpu_slots is None:
        return None
    staying = leaving = held = 0
    for pod in host.pods_in(view):
        if pod.held:
            held += pod.shape.card_count
        elif pod.vacates:
            leaving += pod.shape.card_count
        else:
            staying += pod.shape.card_count
    free = max(0, host.node.gpu_slots - staying - max(leaving, held))
    return Misfit("GpuSlots", "", shape.card_count, free) if shape.card_count > free else None


def grant_at(host: NodeState, shape: Shape, seat: Seat) -> Grant:
    """What a decision has given."""
    if seat.portions is not None:
        return grant_of_portions(host.cards, seat.portions)
    return (
        grant_of_cards(host.cards, host.tariff, shape, seat.cards)
        if shape.wants_gpus or seat.cards
        else NO_GRANT
    )


def most_pods(host: NodeState, shape: Shape, policy: Policy, view: View) -> int:
    """At most how many such pods the node has GPUs for. Exact if one container asks for them."""
    if isinstance(offer(host, shape, policy, view), Misfit):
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
