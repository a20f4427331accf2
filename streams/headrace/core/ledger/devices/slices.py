"""Whether a node that is partitioned on demand can give a pod its slices, and in what geometry.

The kubelet picks each pod's slices, and the agent reports only how many are used on each card.
So a slice that might be in use counts as if it were.
"""

from collections import Counter

from headrace.core.ledger.devices.allocation import Misfit
from headrace.core.ledger.devices.geometries import (
    MAX_MPS_SLICES,
    Blank,
    Order,
    any_geometry,
    closest_geometry,
    counts_of,
    mig_blank,
    mig_model,
)
from headrace.core.ledger.devices.partitioning import reported_in_use
from headrace.core.ledger.nodes import NodeState, View
from headrace_schemas.devices import WHOLE_CARD_MILLI, Geometry, Partitioning, Slice


def slices_misfit(node: NodeState, slices: tuple[Slice, ...], view: View) -> Misfit | None:
    lacking = next((s for s in slices if s.count > node.free_slices(s.resource, view)), None)
    if lacking and (view is View.NOW or not _has_profiles_for(node, slices)):
        free = node.free_slices(lacking.resource, view)
        return Misfit("Resource", lacking.resource, lacking.count, free)
    if lacking and not node.can_repartition:
        return Misfit("Partitioning")
    # Even a slice that is there may be in the way of those that are promised.
    if node.can_repartition and (lacking or needs_repartition(node, view)):
        order = _order(node, view, slices)
        if any_geometry(order) is None:
            return _why_not(node, order, lacking or slices[0])
    return None


def needs_repartition(node: NodeState, view: View = View.LATER) -> bool:
    """Whether slices are promised that the present geometry lacks."""
    if node.partitioning is None or not node.nominated.slices or view is View.EMPTY:
        return False
    present = sum(map(Counter, node.partitioning.present), Counter[str]())
    return not _occupied(node, leaving=False) + Counter(node.nominated.slices) <= present


def empties_other_cards(node: NodeState, wanted_milli: int, lost_milli: list[int]) -> bool:
    """Whether a repartition is to cost more pods than fill the cards that it needs.

    To be sure of one empty card, most of a node must go when nobody knows which pod is where.
    """
    if node.card_count < 2 or not lost_milli or not needs_repartition(node):
        return False
    cards = -(-wanted_milli // WHOLE_CARD_MILLI)
    return sum(lost_milli) - max(lost_milli) >= cards * WHOLE_CARD_MILLI


def keeps_its_promises(node: NodeState) -> bool:
    if node.partitioning is None or not node.nominated.slices:
        return True
    if node.can_repartition:
        return not needs_repartition(node) or any_geometry(_order(node, View.LATER)) is not None
    promised = Counter(node.staying.slices) + Counter(node.nominated.slices)
    return all(promised[r] <= node.partitioning.supply(r) for r in node.nominated.slices)


def geometry_for_nominated(node: NodeState) -> tuple[Geometry, ...] | None:
    """None while slices that are still in use stand in the way."""
    order = _order(node, View.NOW, spares_leaving=True)
    cuts = closest_geometry(order)
    # NVIDIA's plugin may refuse to start while a card in MIG mode has no instance at all.
    uncut = order.model.coarsest if order.model else ()
    return tuple(dict(cut or uncut) for cut in cuts) if cuts else None


def most_slices(node: NodeState, wanted: Slice, view: View) -> int:
    """At most how many more of them the node could give."""
    if view is View.NOW or not (node.can_repartition and _has_profiles_for(node, (wanted,))):
        return node.free_slices(wanted.resource, view)
    order = _order(node, view, (wanted,))
    sizes = dict(order.sizes)
    each = order.model.profiles[wanted.resource].max_count if order.model else MAX_MPS_SLICES
    possible = sum(
        max(
            min(each, blank.room // sizes[wanted.resource]),
            dict(blank.present).get(wanted.resource, 0),
        )
        for blank in order.blanks
    )
    return max(0, possible - dict(order.demand)[wanted.resource] + wanted.count)


def _means(node: NodeState) -> Partitioning:
    assert node.object is not None
    assert node.object.partitioning is not None
    return node.object.partitioning


def _has_profiles_for(node: NodeState, slices: tuple[Slice, ...]) -> bool:
    if node.dialect == "nos-mps":
        return all(each.memory_mib for each in slices)
    known = {profile.resource for profile in _means(node).profiles}
    return all(each.resource in known for each in slices)


def _occupied(node: NodeState, *, leaving: bool) -> Counter[str]:
    assert node.partitioning is not None
    occupied = Counter(node.partitioning.unclaimed) + Counter(node.staying.slices)
    return occupied + Counter(node.leaving.slices) if leaving else occupied


def _order(
    node: NodeState, view: View, more: tuple[Slice, ...] = (), spares_leaving: bool = False
) -> Order:
    """In `View.NOW` the pod that asks for `more` is bound, and so may take any that are free."""
    means = _means(node)
    asked = Counter({each.resource: each.count for each in more})
    taking = asked if view is View.NOW else Counter[str]()
    reported = reported_in_use(node.cards)
    unreported = _occupied(node, leaving=True) + taking - reported
    staying = _occupied(node, leaving=False) + taking
    demand = _occupied(node, leaving=False) + Counter(node.nominated.slices) + asked
    if view is View.EMPTY:
        staying, demand = Counter(), asked

    model = mig_model(means.profiles) if node.dialect == "nos-mig" else None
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
    if not spares_leaving and staying and asked.total() + sum(node.nominated.slices.values()) == 1:
        _vacate(in_use, reported - staying, sizes)
    blanks = []
    for card, used in zip(node.cards, in_use, strict=True):
        present = counts_of({each.resource: each.count for each in card.slices or ()})
        pinned = counts_of(used if spares_leaving else used & staying)
        room = max(0, (card.memory_mib or 0) - means.reserved_mib)
        blanks.append(mig_blank(present, pinned) if model else Blank(present, pinned, room))

    # A pod that others bound may have a slice that the node never had, and never will.
    possible = {r: n for r, n in demand.items() if r in asked or r in node.nominated.slices}
    present_in_all = sum((Counter(dict(blank.present)) for blank in blanks), Counter[str]())
    return Order(
        tuple(blanks),
        counts_of(demand & present_in_all | Counter(possible)),
        counts_of(sizes),
        model,
    )


def _vacate(in_use: list[Counter[str]], going: Counter[str], sizes: dict[str, int]) -> None:
    """Take the slices that are given up from the fullest cards, where that opens the least room."""
    bulks = [sum(sizes[resource] * count for resource, count in used.items()) for used in in_use]
    for resource in sorted(going, key=lambda resource: (-sizes[resource], resource)):
        for _ in range(going[resource]):
            holders = (index for index, used in enumerate(in_use) if used[resource])
            if (fullest := max(holders, key=bulks.__getitem__, default=None)) is None:
                break
            in_use[fullest][resource] -= 1
            bulks[fullest] -= sizes[resource]


def _why_not(node: NodeState, order: Order, wanted: Slice) -> Misfit:
    if order.model:
        return Misfit("MigGeometry", wanted.resource)
    others = Counter(dict(order.demand)) - Counter({wanted.resource: wanted.count})
    cuts = any_geometry(order._replace(demand=counts_of(others))) or ()
    sizes, free = dict(order.sizes), 0
    for blank, cut in zip(order.blanks, cuts, strict=False):
        taken = (Counter(dict(cut)) & others) | Counter(dict(blank.pinned))
        others -= taken
        free = max(free, blank.room - sum(sizes[r] * count for r, count in taken.items()))
    needed = sizes[wanted.resource] * wanted.count
    if needed <= free:
        return Misfit("GpuSlots")
    return Misfit("MpsMemory", str(_means(node).reserved_mib), needed, free)
