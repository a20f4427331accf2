"""Which nodes each Reservation has, and from when they are closed to a queue."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from headrace.core.ledger.ledger import Catalog
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Columns, Ints, Mask
from headrace.core.projections.queue_policies import ancestry
from headrace_schemas.reservations import Reservation

# Later than any timestamp, with room to add a duration.
FOREVER_MS = 1 << 62

Choices = Mapping[str, tuple[str, ...]]
"""By the UID of a Reservation with a `count`, the nodes that a decision chose for it."""


class Closures(NamedTuple):
    """For the jobs of one queue."""

    from_ms: Ints
    """By row, the start of the first Reservation for others, which may be past."""
    firsts: list[tuple[Reservation, Mask]]
    """Each with the nodes on which it is that first one."""


class ReservedNodes:
    """Of the Reservations that have not ended. It is a cache, which `of` keeps current."""

    def __init__(self, catalog: Catalog, columns: Columns, nodes: dict[str, Mask]) -> None:
        self._catalog, self._size = catalog, len(columns.nodes)
        ordered = sorted(nodes, key=lambda name: (catalog.reservations[name].start_ms, name))
        self.by_start = [(catalog.reservations[name], nodes[name]) for name in ordered]
        self._named = {queue for each, _ in self.by_start for queue in each.queues}
        self._closures: dict[tuple[frozenset[str], frozenset[str]], Closures] = {}

    @classmethod
    def of(
        cls, catalog: Catalog, columns: Columns, choices: Choices, now_ms: int
    ) -> "ReservedNodes":
        open_ones = [each for each in catalog.reservations.values() if each.end_ms > now_ms]
        basis = columns.allocations.described_nodes.mark, open_ones, choices
        found: ReservedNodes | None
        made_from, found = columns.cached.get("reserved nodes", (None, None))
        if found is None or made_from != basis:
            nodes = {each.name: nodes_of(each, columns, choices) for each in open_ones}
            columns.cached["reserved nodes"] = basis, (found := cls(catalog, columns, nodes))
        return found

    def closures(self, queue: str, excepted: frozenset[str] = frozenset()) -> Closures:
        """By all but the Reservations of the `excepted` names."""
        path = frozenset(self._named.intersection(ancestry(self._catalog.queues, queue)))
        if (path, excepted) not in self._closures:
            from_ms, firsts = np.full(self._size, FOREVER_MS), []
            for each, nodes in self.by_start:
                is_first = nodes & (from_ms == FOREVER_MS)
                if path.isdisjoint(each.queues) and each.name not in excepted and is_first.any():
                    from_ms[is_first] = each.start_ms
                    firsts.append((each, is_first))
            self._closures[path, excepted] = Closures(from_ms, firsts)
        return self._closures[path, excepted]


def nodes_of(reservation: Reservation, columns: Columns, choices: Choices) -> Mask:
    if reservation.selector is not None and reservation.count is None:
        return columns.facts.labels.matching(reservation.selector)
    present, known = columns.facts.labels.present, columns.allocations.nodes
    named = np.zeros_like(present)
    named[[known[name].row for name in names_in(reservation, choices) if name in known]] = True
    return named & present


def names_in(reservation: Reservation, choices: Choices) -> tuple[str, ...]:
    """The nodes that it names, or that were chosen for it. They need not exist."""
    if reservation.count is None:
        return reservation.nodes
    # Another pool's decisions choose among that pool's nodes.
    return () if reservation.pool else choices.get(reservation.uid, reservation.last_chosen or ())


def admits(catalog: Catalog, reservation: Reservation, pod: PodState) -> bool:
    """Whether the pod may be on its nodes while it lasts."""
    path = ancestry(catalog.queues, pod.job.spec.queue) if pod.job else ()
    return is_exempt(pod) or any(queue in reservation.queues for queue in path)


def is_exempt(pod: PodState) -> bool:
    """Every node has its agents, and other schedulers' pods matter only for their GPUs."""
    if pod.shape.wants_gpus:
        return pod.shape.is_placeholder
    owner = pod.membership.owner
    return not pod.ours or (owner is not None and owner.collection == "DaemonSet.apps")


def overlap(one: Reservation, other: Reservation) -> bool:
    """In time."""
    return one is not other and one.start_ms < other.end_ms and other.start_ms < one.end_ms
