"""Which nodes each Reservation has, and from when they are closed to a queue."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.core.ledger.ledger import Catalog
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Columns, keep
from headrace.core.projections.node_masks import Ints, Mask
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
    first: Ints
    """Its position in `by_start`, or one past them."""


class ReservedNodes:
    """Of the Reservations that have not ended. It is a cache, which `of` keeps current."""

    def __init__(self, catalog: Catalog, columns: Columns, choices: Choices, now_ms: int) -> None:
        self._catalog, self._size = catalog, len(columns.nodes)
        open_ones = (each for each in catalog.reservations.values() if each.end_ms > now_ms)
        ordered = sorted(open_ones, key=lambda each: (each.start_ms, each.name))
        self.by_start = [(each, nodes_of(each, columns, choices)) for each in ordered]
        self.position = {each.name: at for at, each in enumerate(ordered)}
        times = [
            ms for each in catalog.reservations.values() for ms in (each.start_ms, each.end_ms)
        ]
        self._from_ms = max((ms for ms in times if ms <= now_ms), default=-FOREVER_MS)
        self._until_ms = min((ms for ms in times if ms > now_ms), default=FOREVER_MS)
        """Between these two, none starts or ends."""
        self._starts_ms = np.array([*(each.start_ms for each in ordered), FOREVER_MS])
        self._first = np.full(self._size, len(ordered))
        for at, (_, nodes) in reversed(list(enumerate(self.by_start))):
            self._first[nodes] = at
        self._for_queue: dict[str, list[int]] = {}
        for at, each in enumerate(ordered):
            for queue in each.queues:
                self._for_queue.setdefault(queue, []).append(at)
        self._closures: dict[frozenset[int], Closures] = {}
        self._own: dict[frozenset[int] | None, Mask | None] = {}

    @classmethod
    def of(
        cls, catalog: Catalog, columns: Columns, choices: Choices, now_ms: int
    ) -> "ReservedNodes":
        basis = columns.allocations.described_nodes.mark, choices
        found: ReservedNodes | None
        made_from, found = columns.cached.pop("reserved nodes", (None, None))
        if found is None or made_from != basis or not found._from_ms <= now_ms < found._until_ms:
            found = cls(catalog, columns, choices, now_ms)
        keep(columns.cached, "reserved nodes", (basis, found))
        return found

    def on(self, row: int) -> list[Reservation]:
        """Those that have this node, the earliest first."""
        return [self.by_start[at][0] for at in self._positions_on.get(row, ())]

    @cached_property
    def _positions_on(self) -> dict[int, list[int]]:
        by_row: dict[int, list[int]] = {}
        for at, (_, nodes) in enumerate(self.by_start):
            for row in np.flatnonzero(nodes).tolist():
                by_row.setdefault(row, []).append(at)
        return by_row

    def closures(self, queue: str, excepted: frozenset[str] = frozenset()) -> Closures:
        """By all but the Reservations of the `excepted` names."""
        passed = self._admitting(queue).union(map(self.position.__getitem__, excepted))
        if passed not in self._closures:
            first = self._first.copy()
            for row in np.flatnonzero(np.isin(first, list(passed))).tolist():
                others = (at for at in self._positions_on[row] if at not in passed)
                first[row] = next(others, len(self.by_start))
            self._closures[passed] = Closures(self._starts_ms[first], first)
        return self._closures[passed]

    def own_nodes(self, queue: str | None) -> Mask | None:
        """Those that are reserved for it now; or with None, for any queue."""
        own = None if queue is None else self._admitting(queue)
        if own not in self._own:
            chosen = self.by_start if own is None else map(self.by_start.__getitem__, own)
            masks = [
                nodes for each, nodes in chosen if each.queues and each.start_ms <= self._from_ms
            ]
            self._own[own] = np.logical_or.reduce(masks) if masks else None
        return self._own[own]

    def _admitting(self, queue: str) -> frozenset[int]:
        path = ancestry(self._catalog.queues, queue)
        return frozenset(at for name in path for at in self._for_queue.get(name, ()))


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
