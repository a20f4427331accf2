"""Whether a node that is partitioned on demand can give a pod its slices, and in what geometry.

The kubelet picks each pod's slices, and the agent reports only how many are used on each card.
So a slice that might be in use counts as if it were.
"""

from collections import Counter

from headrace.core.ledger.device_model import Misfit
from headrace.core.ledger.devices.geometries import (
    MAX_MPS_SLICES,
    CardSlices,
    Demand,
    any_geometry,
    closest_geometry,
    counts_of,
    mig_model,
)
from headrace.core.ledger.nodes import NodeState, View
from headrace_schemas.devices import (
    MAX_MIG_POSITIONS,
    WHOLE_CARD_MILLI,
    Card,
    Geometry,
    Partitioning,
    Slice,
)


def slices_misfit(node: NodeState, slices: tuple[Slice, ...], view: View) -> Misfit | None:
    lacking = next((s for s in slices if s.count > node.free_slices(s.resource, view)), None)
    if lacking and node.limits.get(lacking.resource) is None and lacking.resource in _fixed(node):
        return Misfit("Other", f"where nos's agent cannot make {lacking.resource}")
    if lacking and (view is View.NOW or not _has_profiles_for(node, slices)):
        free = node.free_slices(lacking.resource, view)
        return Misfit("Resource", lacking.resource, lacking.count, free)
    if lacking and not node.can_repartition:
        return Misfit("Partitioning")
    # Even a slice that is there may be in the way of those that nominated pods need.
    if node.can_repartition and (lacking or needs_repartition(node, view)):
        demand = _demand(node, view, slices)
        if any_geometry(demand) is None:
            return _why_not(node, demand, lacking or slices[0])
    return None


def needs_repartition(node: NodeState, view: View = View.LATER) -> bool:
    """Whether nominated pods need slices that the present geometry lacks."""
    if node.partitioning is None or view is View.EMPTY or not (nominated := _nominated(node)):
        return False
    present = sum(map(Counter, node.partitioning.present), Counter[str]())
    return not _occupied(node, leaving=False) + nominated <= present


def empties_other_cards(node: NodeState, wanted_milli: int, lost_milli: list[int]) -> bool:
    """Whether a repartition is to cost more pods than fill the cards that it needs.

    To be sure of one empty card, most of a node must go when nobody knows which pod is where.
    """
    if node.card_count < 2 or not lost_milli or not needs_repartition(node):
        return False
    cards = -(-wanted_milli // WHOLE_CARD_MILLI)
    return sum(lost_milli) - max(lost_milli) >= cards * WHOLE_CARD_MILLI


def can_supply_nominated(node: NodeState) -> bool:
    if node.partitioning is None or not (nominated := _nominated(node)):
        return True
    if node.can_repartition:
        return not needs_repartition(node) or any_geometry(_demand(node, View.LATER)) is not None
    return all(node.used(View.LATER)[r] <= node.partitioning.supply(r) for r in nominated)


def geometry_for_nominated(node: NodeState) -> tuple[Geometry, ...] | None:
    """None while slices that are still in use stand in the way."""
    demand = _demand(node, View.NOW, spares_leaving=True)
    geometries = closest_geometry(demand)
    # NVIDIA's plugin may refuse to start while a card in MIG mode has no instance at all.
    unsplit = demand.model.coarsest if demand.model else ()
    return tuple(dict(geometry or unsplit) for geometry in geometries) if geometries else None


def most_slices(node: NodeState, wanted: Slice, view: View) -> int:
    """At most how many more of them the node could give."""
    if view is View.NOW or not (node.can_repartition and _has_profiles_for(node, (wanted,))):
        return node.free_slices(wanted.resource, view)
    demand = _demand(node, view, (wanted,))
    sizes = dict(demand.sizes)
    each = demand.model.profiles[wanted.resource].max_count if demand.model else MAX_MPS_SLICES
    possible = sum(
        max(
            min(each, card.space // sizes[wanted.resource]),
            dict(card.present).get(wanted.resource, 0),
        )
        for card in demand.cards
    )
    return max(0, possible - dict(demand.slices)[wanted.resource] + wanted.count)


def reported_in_use(cards: tuple[Card, ...]) -> Counter[str]:
    used = Counter[str]()
    for card in cards:
        used.update({each.resource: each.used for each in card.slices or ()})
    return used


def _spec(node: NodeState) -> Partitioning:
    assert node.object is not None
    assert node.object.partitioning is not None
    return node.object.partitioning


def _has_profiles_for(node: NodeState, slices: tuple[Slice, ...]) -> bool:
    if node.dialect == "nos-mps":
        return all(each.memory_mib for each in slices)
    known = {profile.resource for profile in _spec(node).profiles if not profile.fixed}
    return all(each.resource in known for each in slices)


def _fixed(node: NodeState) -> set[str]:
    return {profile.resource for profile in _spec(node).profiles if profile.fixed}


def _nominated(node: NodeState) -> Counter[str]:
    return node.slices_in(node.nominated) if node.nominated else Counter()


def _occupied(node: NodeState, *, leaving: bool) -> Counter[str]:
    assert node.partitioning is not None
    known = node.slices_in(node.running() if leaving else node.staying)
    return Counter(node.partitioning.unclaimed) + known


def _demand(
    node: NodeState, view: View, more: tuple[Slice, ...] = (), spares_leaving: bool = False
) -> Demand:
    """In `View.NOW` the pod that asks for `more` is bound, and so may take any that are free."""
    spec, nominated = _spec(node), _nominated(node)
    asked = Counter({each.resource: each.count for each in more})
    taking = asked if view is View.NOW else Counter[str]()
    reported = reported_in_use(node.cards)
    unreported = _occupied(node, leaving=True) + taking - reported
    occupied = _occupied(node, leaving=False)
    staying, needed = occupied + taking, occupied + nominated + asked
    if view is View.EMPTY:
        staying, needed = Counter(), asked

    model = mig_model(spec.profiles) if node.dialect == "nos-mig" else None
    known = [*more, *(s for pod in node.pods.values() for s in pod.shape.slices)]
    known += (each for card in node.cards for each in card.slices or ())
    sizes = {each.resource: each.memory_mib or 1 for each in known}
    if model:
        sizes |= {resource: profile.size for resource, profile in model.profiles.items()}

    in_use = [
        Counter({s.resource: min(s.count, s.used + unreported[s.resource]) for s in slices})
        for slices in (card.slices or () for card in node.cards)
    ]
    # For several slices, an even spread of those that go is not the worst that can happen.
    if not spares_leaving and staying and asked.total() + nominated.total() == 1:
        _vacate(in_use, reported - staying, sizes)
    cards = []
    for card, used in zip(node.cards, in_use, strict=True):
        present = counts_of({each.resource: each.count for each in card.slices or ()})
        pinned = counts_of(used if spares_leaving else used & staying)
        space = max(0, (card.memory_mib or 0) - spec.reserved_mib)
        cards.append(CardSlices(present, pinned, MAX_MIG_POSITIONS if model else space))

    # A pod that others bound may have a slice that the node never had, and never will.
    possible = {r: n for r, n in needed.items() if r in asked or r in nominated}
    present_in_all = sum((Counter(dict(card.present)) for card in cards), Counter[str]())
    return Demand(
        tuple(cards),
        counts_of(needed & present_in_all | Counter(possible)),
        counts_of(sizes),
        model,
    )


def _vacate(in_use: list[Counter[str]], going: Counter[str], sizes: dict[str, int]) -> None:
    """Take the slices that are given up from the fullest cards, where that frees the least."""
    totals = [sum(sizes[resource] * count for resource, count in used.items()) for used in in_use]
    for resource in sorted(going, key=lambda resource: (-sizes[resource], resource)):
        for _ in range(going[resource]):
            holders = (index for index, used in enumerate(in_use) if used[resource])
            if (fullest := max(holders, key=totals.__getitem__, default=None)) is None:
                break
            in_use[fullest][resource] -= 1
            totals[fullest] -= sizes[resource]


def _why_not(node: NodeState, demand: Demand, wanted: Slice) -> Misfit:
    if demand.model:
        return Misfit("MigGeometry", wanted.resource)
    others = Counter(dict(demand.slices)) - Counter({wanted.resource: wanted.count})
    geometries = any_geometry(demand._replace(slices=counts_of(others))) or ()
    sizes, free = dict(demand.sizes), 0
    for card, geometry in zip(demand.cards, geometries, strict=False):
        taken = (Counter(dict(geometry)) & others) | Counter(dict(card.pinned))
        others -= taken
        free = max(free, card.space - sum(sizes[r] * count for r, count in taken.items()))
    needed = sizes[wanted.resource] * wanted.count
    if needed <= free:
        return Misfit("GpuSlots")
    return Misfit("MpsMemory", str(_spec(node).reserved_mib), needed, free)
