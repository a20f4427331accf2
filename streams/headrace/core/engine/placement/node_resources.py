"""Which nodes have the resources that a shape needs, and how binpack and spread rank them."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from headrace.core.engine.placement.claims import charge_with_claims, devices_column, devices_key
from headrace.core.ledger.device_model import DeviceAllocation, Misfit, charge_on
from headrace.core.ledger.devices.partitioning import slices_misfit
from headrace.core.ledger.devices.selection import allocate_devices, most_pods
from headrace.core.ledger.devices.shares import SCORE_SCALE, capacity_of, node_score, summed
from headrace.core.ledger.devices.unhealthy import fault_misfit, has_faults
from headrace.core.ledger.nodes import NodeState, View, ports_clash
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import POD_SLOTS, Shape
from headrace.core.projections.node_columns import MAX_CACHED, Columns, keep
from headrace.core.projections.node_masks import Check, Ints, passing
from headrace.core.projections.placed_pods import rows_with
from headrace_schemas.decisions import Constraint
from headrace_schemas.devices import REPLICA_DIALECTS
from headrace_schemas.events import Policy
from headrace_schemas.rules import HostPort

UNFIT = NOT_OFFERED = int(np.iinfo(np.int64).max)
# Up to this many changed nodes, numpy's cost for each call outweighs its speed.
FEW_ROWS = 128

# A cost's fields, compared in turn: the kind of node, the card, free GPUs and free CPU.
_KIND = 1 << 61
_CARD = 1 << 50
_GPUS = 1 << 30
_TKE_CORES = 1 << 40

_FITS = _NO_FIGURE = -1
_MOST = 1 << 60
# Small enough that a sum over all nodes cannot overflow.
_MANY = 1 << 31
_CONSTRAINTS: tuple[Constraint, ...] = get_args(Constraint)


class Criterion(NamedTuple):
    """Something that nodes are compared by."""

    name: str
    reason: str
    """Ends "n1 was chosen because", with `{ours}` for its figure and `{theirs}` for `{other}`'s."""
    unit: int = 1


_AGAINST = "{ours:g}, against {theirs:g} on {other}"
KIND_OF_GPU = Criterion(
    "kind_of_gpu", "plain cards go before HAMi's, and those before parts of a GPU, as on {other}"
)
_HAS_GPUS = Criterion(
    "has_gpus", "work without GPUs keeps off nodes that have them, as {other} does"
)
_NEEDS_PARTITION = Criterion(
    "needs_partition", "it had the slices, and {other} needed repartitioning"
)
_FREE_ON_CARD = Criterion(
    "free_on_card", "a share takes the card with least free: " + _AGAINST, 1000
)
_TKE_FREE_CORES = Criterion("free_gpu_cores", "TKE takes the fewest free cores: " + _AGAINST)
_TKE_FREE_MEMORY = Criterion(
    "free_gpu_memory_mib",
    "TKE takes the least free memory: {ours:.0f} MiB, against {theirs:.0f} on {other}",
)
_HAMI_SCORE = Criterion(
    "hami_score",
    "{policy} goes by HAMi's score: {ours:.2f}, against {theirs:.2f} on {other}",
    SCORE_SCALE,
)
_SPARE_GPUS = Criterion("spare_gpus", "{policy} takes the {fewest} spare GPUs: " + _AGAINST, 1000)
_FREE_GPUS = Criterion("free_gpus", "{policy} takes the {fewest} free GPUs: " + _AGAINST, 1000)
_FREE_CPU = Criterion(
    "free_cpu",
    "{policy} takes the {fewest} free CPUs among otherwise equal nodes: " + _AGAINST,
    1000,
)

Term = tuple[Criterion, int, int]
"""With its weight, and the node's figure."""


class NodeCost:
    """What a node costs under the policy, for every shape that asks the same of GPUs."""

    def __init__(self, shape: Shape, policy: Policy, view: View) -> None:
        self._shape, self._policy, self._view = shape, policy, view
        self._sign = sign = -1 if spreads(shape, policy) else 1
        if shape.wants_gpus:
            # A share fills the tightest card anywhere before it opens a fresh one.
            self._criteria = _FREE_ON_CARD, _FREE_GPUS, _FREE_CPU
            self._weights = _CARD if shape.is_fraction and sign > 0 else 0, sign * _GPUS, sign
        else:
            # Under either policy, work without GPUs keeps off the nodes that have them.
            self._criteria = _HAS_GPUS, _FREE_GPUS, _FREE_CPU
            self._weights = _CARD, _GPUS if sign > 0 else 0, sign

    def figures(self, node: NodeState) -> dict[Criterion, float]:
        terms: list[Term] = []
        self.of(node, terms)
        return {criterion: figure / criterion.unit for criterion, weight, figure in terms if weight}

    def of(self, node: NodeState, terms: list[Term] | None = None) -> int:
        """`UNFIT` if it has no devices for the shape. The cost's terms are added to `terms`."""
        shape, left = self._shape, node.available_in.get(self._view) or node.available(self._view)
        cards, free = left.ascending, left.resources
        # Counting is far quicker than choosing cards, and on most nodes it comes to the same.
        if counted := shape.is_simple and node.is_only_counted:
            tightest = bisect_left(cards, shape.card_milli)
            if (
                len(cards) - tightest < shape.card_count
                or left.cards_milli < shape.min_resources.gpu
            ):
                return UNFIT
            first = cards[tightest]
        else:
            first = 1 if cards or node.capacity.gpu else 0
        cpu = free.get("cpu", 0)
        cpu = 0 if cpu < 0 else cpu if cpu < _GPUS else _GPUS - 1
        # `is_short_of_slots`, written out, since this runs for every node that changes.
        guarded = node.lost_reservation_pod or (cards and free.get(POD_SLOTS, 0) <= len(cards))
        by_first, by_gpus, by_cpu = self._weights
        by_devices = shape.wants_gpus and not counted
        if by_devices or guarded or (shape.plain and not counted):
            allocation = allocate_devices(node, shape, self._policy, self._view)
            if isinstance(allocation, Misfit):
                return UNFIT
            if by_devices:
                by_free = (_FREE_GPUS, by_gpus, left.gpu_milli), (_FREE_CPU, by_cpu, cpu)
                found = self._device_terms(node, allocation, by_free)
                if terms is not None:
                    terms += found
                return kind_of_gpu(node) * _KIND + sum(weight * each for _, weight, each in found)
        if terms is not None:
            terms += zip(self._criteria, self._weights, (first, left.gpu_milli, cpu), strict=True)
        return first * by_first + left.gpu_milli * by_gpus + cpu * by_cpu

    def _device_terms(
        self, node: NodeState, allocation: DeviceAllocation, by_free: Sequence[Term]
    ) -> Sequence[Term]:
        shape, view = self._shape, self._view
        if node.dialect == "tke":
            capacity = summed([capacity_of(card) for card in node.cards])
            free = capacity.plus(summed(node.card_loads(view)), -1)
            memory_mib = min(free.memory_mib, _TKE_CORES - 1)
            return (_TKE_FREE_CORES, _TKE_CORES, free.cores), (_TKE_FREE_MEMORY, 1, memory_mib)
        if node.dialect == "hami":
            score = min(node_score(node.cards, node.card_loads(view)), _CARD)
            return [(_HAMI_SCORE, -self._sign, score)]
        if node.dialect in REPLICA_DIALECTS:
            return by_free
        if shape.slices:
            waits = bool(node.partitioning and slices_misfit(node, shape.slices, View.NOW))
            spare = node.capacity.gpu - sum(pod.allocation.charge for pod in node.pods_in(view))
            by_spare = _SPARE_GPUS, self._sign * _GPUS, max(0, min(spare, _CARD // _GPUS - 1))
            return (_NEEDS_PARTITION, _KIND, waits), by_spare, *by_free
        tightest = min((node.free_per_card(view)[index] for index in allocation.cards), default=0)
        return (_FREE_ON_CARD, self._weights[0], max(0, tightest)), *by_free


class Costs:
    """A cache of one footprint's costs, with `UNFIT` where a node bars it or lacks resources."""

    def __init__(self, columns: Columns, shape: Shape, view: View) -> None:
        self._columns, self._shape, self._view = columns, shape, view
        self._node_cost = NodeCost(shape, columns.policy, view).of
        self._mark = -1
        self._by_name = self._name_rank = np.zeros(0, np.int64)
        """In the order of the nodes' names, so that the first of the least is the best."""
        self._fitting_row: int | None = None
        """The last that was found to fit."""

    @classmethod
    def of(cls, columns: Columns, shape: Shape, view: View) -> "Costs":
        key = shape.footprint, view, shape.unnamed_gpu_needs and devices_key(columns, shape)
        found: Costs | None = columns.cached.pop(key, None)
        if found is None:
            found = cls(columns, shape, view)
            # Those of few nodes are quick to make, and thousands would push out all others.
            if len(columns.cached) > MAX_CACHED // 2 and columns.few_admitting(shape) is not None:
                return found
        keep(columns.cached, key, found)
        return found

    def by_row(self) -> Ints:
        self._catch_up()
        return self._by_name.take(self._name_rank)

    def cheapest_row(self) -> int | None:
        self._catch_up()
        rank = self._by_name.argmin()
        return None if self._by_name.item(rank) == UNFIT else self._rows_by_name[rank]

    def can_fit(self) -> bool:
        # A node that still fits settles it, however many others have changed.
        row = self._fitting_row
        if row is None or not self._update_cells([row]) or self._cells[self._ranks[row]] == UNFIT:
            self._fitting_row = self.cheapest_row()
        return self._fitting_row is not None

    def _catch_up(self) -> None:
        columns, changed = self._columns, self._columns.changed_nodes
        if self._mark == changed.mark:
            return
        shape, view, few = self._shape, self._view, columns.few_admitting(self._shape)
        rows = changed.since(self._mark, FEW_ROWS if few is None else len(few))
        self._mark = changed.mark
        if rows is not None and self._update_cells(rows):
            return
        facts = columns.facts
        if few is None:
            by_row = devices_column(columns, ("cost", view), shape, self._node_cost)
            fits = passing(columns.admission(shape).passes, resource_checks(columns, shape, view))
            self._by_name = np.where(fits, by_row, UNFIT).take(facts.rows_by_name)
        else:
            self._by_name = np.full(len(columns.nodes), UNFIT)
        # Python reads and writes single cells of these views twice as fast as those of arrays.
        self._name_rank, self._cells = facts.name_rank, self._by_name.data
        self._ranks, self._rows_by_name = facts.name_rank.data, facts.rows_by_name.data
        self._update_cells(few or [])

    def _update_cells(self, rows: list[int]) -> bool:
        """One node at a time. False if it takes the columns, for a new order of names."""
        shape, columns, nodes = self._shape, self._columns, self._columns.nodes
        if self._name_rank is not columns.facts.name_rank:
            return False
        few = columns.few_admitting(shape)
        admits = columns.admission(shape).passes.item if few is None else few.__contains__
        cells, ranks, node_cost, view = self._cells, self._ranks, self._node_cost, self._view
        for row in rows:
            node = nodes[row]
            if (cost := node_cost(node) if admits(row) else UNFIT) != UNFIT:
                free = node.available_in[view].resources
                for name, amount in shape.requests:
                    if free.get(name, 0) < amount and not (
                        node.partitioning and shape.has_slice(name)
                    ):
                        cost = UNFIT
                for port in shape.needs.host_ports or ():
                    cost = UNFIT if node.port_taken(port, view) else cost
            cells[ranks[row]] = cost
        return True


def costs(columns: Columns, shape: Shape, view: View) -> Ints:
    return Costs.of(columns, shape, view).by_row()


def spreads(shape: Shape, policy: Policy) -> bool:
    return (shape.card_rules.node_order or policy.placement) == "spread"


def kind_of_gpu(node: NodeState) -> int:
    """A pod that would do with any GPU goes to plain cards first, and to parts of one last."""
    return 2 if node.dialect in REPLICA_DIALECTS else int(node.dialect == "hami")


def gpu_checks(columns: Columns, shape: Shape, view: View) -> Iterator[Check]:
    """One for each reason that some node gives for having no devices for the shape."""
    codes = columns.misfit_codes
    known: dict[Hashable, tuple[int, int, int]] = {}

    def misfit(node: NodeState) -> tuple[int, int, int]:
        # In a full cluster most nodes have the same left, and so the same reason.
        left, plain = node.available(view), shape.is_simple and node.is_only_counted
        faulty = shape.wants_gpus and has_faults(node)
        alike = plain and not (
            faulty
            or node.lost_reservation_pod
            or left.resources.get(POD_SLOTS, 0) <= len(node.cards)
        )
        if (key := (left.cards_milli, *left.ascending) if alike else node.row) not in known:
            found, known[key] = allocate_devices(node, shape, columns.policy, view), (_FITS, 0, 0)
            if faulty:
                found = fault_misfit(node, shape, columns.policy, view) or found
            if isinstance(found, Misfit):
                if (code := codes.setdefault(found[:2], len(codes))) == len(columns.misfits):
                    columns.misfits.append(found[:2])
                known[key] = code, _figure(found.needed), _figure(found.free)
        return known[key]

    code, needed, free = devices_column(columns, ("misfits", view), shape, misfit).T
    given = [columns.misfits[each] for each in np.unique(code[code != _FITS]).tolist()]
    for reason in sorted(given, key=lambda each: (_CONSTRAINTS.index(each[0]), each[1])):
        yield Check(reason[0], reason[1], code != codes[reason], needed, free)


def resource_checks(columns: Columns, shape: Shape, view: View) -> Iterator[Check]:
    for resource, amount in shape.requests:
        free = columns.free(resource, view)
        passes = free >= amount
        # On a node that is partitioned on demand, its allocatable says nothing of slices.
        if shape.has_slice(resource):
            passes |= columns.is_partitioned()
        yield Check("Resource", resource, passes, amount, free)
    for port in shape.needs.host_ports or ():
        yield Check(
            "HostPort", f"{port.port}/{port.protocol}", port_users(columns, port, view) == 0
        )


def port_users(columns: Columns, port: HostPort, view: View) -> Ints:
    def count(node: NodeState) -> int:
        return sum(uses_port(port, pod) for pod in node.pods_in(view))

    return columns.sparse((port, view), count, lambda: (rows_with(columns, _ports, port.port), 0))


def uses_port(port: HostPort, pod: PodState) -> bool:
    return any(ports_clash(port, used) for used in pod.shape.needs.host_ports or ())


def _ports(pod: PodState) -> Iterator[int]:
    return (each.port for each in pod.shape.needs.host_ports or ())


def slots(columns: Columns, shape: Shape, view: View) -> Ints:
    """At most how many pods of this shape each node could take."""
    most = columns.admission(shape).passes * np.int64(_MANY)
    for resource, amount in shape.requests:
        each = columns.free(resource, view) // amount
        if shape.has_slice(resource):
            each = np.where(columns.is_partitioned(), _MANY, each)
        most = np.minimum(most, each)
    if (shape.wants_gpus or shape.plain) and not (shape.is_simple and columns.has_only_plain_cards):
        measure = partial(most_pods, shape=shape, policy=columns.policy, view=view)
        most = np.minimum(most, devices_column(columns, ("most pods", view), shape, measure))
    elif shape.card_count:
        shares = columns.column(
            ("shares", milli := shape.card_milli, view),
            lambda rows: (np.maximum(columns.free_per_card(view)[rows], 0) // milli).sum(axis=1),
        )
        most = np.minimum(most, shares // shape.card_count)
    return np.asarray(most)


def node_charges(columns: Columns, shape: Shape) -> Ints:
    """The most that it could cost on each node, or `NOT_OFFERED`."""

    def with_claims(node: NodeState) -> int:
        return _offered(charge_with_claims(columns, node, shape))

    def compute(rows: list[int]) -> list[int]:
        nodes = [columns.nodes[row] for row in rows]
        by_rates = {rates: _offered(charge_on(rates, shape)) for rates in {n.rates for n in nodes}}
        return [
            with_claims(node)
            if shape.plain and node.served_by_claim(shape)
            else by_rates[node.rates]
            for node in nodes
        ]

    if shape.claims:
        return devices_column(columns, "quotes", shape, with_claims)
    return columns.column(("quotes", shape.gpu_needs), compute)


def _offered(charge: int | None) -> int:
    return NOT_OFFERED if charge is None else min(charge, _MOST)


def _figure(value: int | None) -> int:
    return _NO_FIGURE if value is None else min(value, _MOST)
