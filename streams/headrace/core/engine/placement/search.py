"""One pod through every filter and scorer: its best node, or the reason that it has none.

`FILTERS` and `SCORERS` list them in order. Each judges all nodes at once. A filter's checks also
become the pod's pending reason, and a scorer's criterion its line in `explain`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.core.engine.placement.affinity_and_spread import (
    affinity_weights,
    imposed_on,
    inter_pod_checks,
    nominated_spread_check,
    nominee_affinity_check,
    spread_checks,
    spread_scores,
)
from headrace.core.engine.placement.attachments import attachment_checks
from headrace.core.engine.placement.claims import claim_ranks, selector_error
from headrace.core.engine.placement.node_resources import (
    KIND_OF_GPU,
    UNFIT,
    Costs,
    Criterion,
    NodeCost,
    costs,
    gpu_checks,
    kind_of_gpu,
    resource_checks,
)
from headrace.core.engine.placement.other_schedulers import devices_beside_nominees, nominee_check
from headrace.core.engine.placement.reservations import (
    last_resort_ranks,
    outside_own_reservation,
    reservation_checks,
    reservation_reasons,
)
from headrace.core.engine.placement.volumes import VolumePlan, plan_volumes, unready_claim
from headrace.core.ledger.device_model import DeviceAllocation, Misfit
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_masks import Check, Ints, Mask, passing
from headrace.core.projections.placed_pods import Imposed
from headrace.core.projections.value.card_prices import CARD_WORTH
from headrace.core.projections.value.learner import as_cards
from headrace.core.projections.value.node_values import CARD_BITS, UNVALUED, NodeValues, best_card
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Cause, Constraint, Verdict, VolumeBinding
from headrace_schemas.rules import PodRules

# Bounds a verdict's size for a pod with hundreds of gates or ports.
MAX_LISTED = 32

# From here up, a model's rank says that the pod's queue would borrow it.
BORROWS = 1 << 32

_NO_POD_RULES = PodRules()


class NodePlacement(NamedTuple):
    node: NodeState
    allocation: DeviceAllocation
    volumes: tuple[VolumeBinding, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Area:
    """The nodes that its job's topology, or those set aside for another job, leave to a pod."""

    nodes: Mask | None = None
    ranking: Ints | None = None
    """Lower goes first, ahead of the policy."""
    level: str = ""
    affordable: Mask | None = None
    """Where its queue can pay for it."""
    model_ranks: Ints | None = None
    """By its queue's quotas for their GPU models. Lower goes first."""

    def narrowed(self, nodes: Mask, level: str = "", ranking: Ints | None = None) -> "Area":
        nodes = nodes if self.nodes is None else nodes & self.nodes
        ranking = self.ranking if ranking is None else ranking
        return Area(nodes, ranking, level or self.level, self.affordable, self.model_ranks)

    def includes(self, node: NodeState) -> bool:
        return all(mask is None or mask[node.row] for mask in (self.nodes, self.affordable))


ANYWHERE = Area()


class NodeSearch:
    """What filters and scorers are told of one pod. Valid until the ledger next changes."""

    def __init__(
        self, state: ClusterState, pod: PodState, view: View = NOW, area: Area = ANYWHERE
    ) -> None:
        self.state, self.pod, self.view, self.area = state, pod, view, area
        self.columns, self.shape = state.columns, pod.shape
        self.rules = pod.shape.needs.pod_rules
        self.admission = state.columns.admission(pod.shape)

    @cached_property
    def costs(self) -> Ints:
        return costs(self.columns, self.shape, self.view)

    @cached_property
    def imposed(self) -> list[Imposed]:
        return imposed_on(self.state, self.pod)

    @cached_property
    def volumes(self) -> VolumePlan:
        return plan_volumes(self.state, self.pod)

    def best(self) -> NodePlacement | None:
        columns, shape, view = self.columns, self.shape, self.view
        if (
            blocker(self.state, self.pod)
            or (row := Costs.of(columns, shape, view).cheapest_row()) is None
        ):
            return None
        checks, scores = self._own_checks(), {}
        for scorer in SCORERS:
            if not scorer.in_costs and (found := scorer.scores(self)) is not None:
                scores[scorer] = found
        # Most pods have neither, and then the cheapest node is the best.
        if (checks or scores) and (row := self._best_row(checks, scores)) is None:
            return None
        node = columns.nodes[row]
        allocation = allocate_devices(node, shape, columns.policy, view)
        assert isinstance(allocation, DeviceAllocation), f"{node.name} has a cost, but {allocation}"
        if VALUE in scores:
            allocation = best_card(node, shape, view, int(scores[VALUE][row]), allocation)
        # A fraction must not open the card that a nominee needs whole.
        if shape.is_fraction and node.name in self.state.foreign_nominees:
            allocation = devices_beside_nominees(self.state, self.pod, node, view) or allocation
        volumes = self.volumes.bindings(row) if shape.needs.claims else ()
        return NodePlacement(node, allocation, volumes)

    def feasible_rows(self) -> Ints:
        if blocker(self.state, self.pod):
            return np.zeros(0, np.int64)
        return np.flatnonzero(passing(self.costs != UNFIT, self._own_checks()))

    def verdict(self) -> Verdict | None:
        """None if the pod fits somewhere."""
        if len(self.feasible_rows()):
            return None
        return blocker(self.state, self.pod) or Verdict(
            reason="PodSchedulingErrors", causes=self.causes()
        )

    def causes(self, first: Iterable[Check] = (), last: Iterable[Check] = ()) -> tuple[Cause, ...]:
        """Count each node that does not fit under the first check that it fails."""
        nodes = self.columns.facts.labels.present
        found: dict[tuple[Constraint, str], Cause] = {}
        filters = (each.reasons or each.checks for each in FILTERS if each.applies(self))
        own = (check for checks in filters for check in checks(self))
        for check in (*first, *own, *last):
            failing = nodes & ~check.passes
            if count := int(np.count_nonzero(failing)):
                needed, most_free = _figures(check, failing)
                # Two affinity terms, for one, may be over the same key.
                if alike := found.get(key := (check.constraint, check.subject)):
                    count += alike.nodes
                found[key] = Cause(
                    constraint=check.constraint,
                    subject=check.subject,
                    nodes=count,
                    needed=needed,
                    most_free=most_free,
                )
                nodes = nodes & check.passes
        return tuple(found.values())[:MAX_LISTED]

    def _own_checks(self) -> list[Check]:
        """Those that depend on more than the pod's shape."""
        checks: list[Check] = []
        for each in FILTERS:
            if not each.in_costs and each.applies(self):
                checks += each.checks(self)
        return checks

    def _best_row(self, checks: list[Check], known: dict["Scorer", Ints]) -> int | None:
        rows = np.flatnonzero(passing(self.costs != UNFIT, checks))
        for scorer in SCORERS:
            if len(rows) > 1:
                scores = scorer.scores(self) if scorer.in_costs else known.get(scorer)
                if scores is not None:
                    scores = scores[rows]
                    rows = rows[scores == scores.min()]
        return int(rows[0]) if len(rows) else None


def placement_on(
    state: ClusterState, pod: PodState, node: NodeState, view: View
) -> NodePlacement | None:
    """As a search of that one node, but far quicker for a pod that only needs resources."""
    search = NodeSearch(state, pod, view)
    if not search.admission.passes[node.row]:
        return None
    allocation = allocate_devices(node, pod.shape, state.policy, view)
    if isinstance(allocation, Misfit) or not node.can_fit(pod.shape, allocation, view):
        return None
    if all(each.in_costs or not each.applies(search) for each in FILTERS):
        return NodePlacement(node, allocation, ())
    search.area = Area(state.columns.facts.labels.named(node.name))
    return search.best()


def fits_any_node(state: ClusterState, shape: Shape, view: View) -> bool:
    """If not, no pod of this shape can be placed, whatever its labels and volumes."""
    if shape.needs.obstacle or shape.needs.gates:
        return False
    return Costs.of(state.columns, shape, view).can_fit()


def blocker(state: ClusterState, pod: PodState) -> Verdict | None:
    """What keeps the pod off every node, however much is free."""
    needs = pod.shape.needs
    if needs.gates:
        gates = ", ".join(needs.gates[:MAX_LISTED])
        return Verdict(reason="Gated", detail=f"Waiting for its scheduling gates: {gates}")
    if needs.obstacle:
        return Verdict(reason=needs.obstacle.reason, detail=needs.obstacle.detail)
    if needs.claims and (detail := unready_claim(state, pod)):
        return Verdict(reason="VolumeNotReady", detail=detail)
    if pod.shape.claims and (detail := selector_error(state.columns, pod.shape)):
        return Verdict(reason="ClaimNotReady", detail=detail)
    return None


def _figures(check: Check, failing: Mask) -> tuple[int | None, int | None]:
    """Of the node that has the most."""
    if check.free is None or check.needed is None:
        return None, None
    most = int(check.free[failing].max())
    if isinstance(check.needed, int):
        return check.needed, most
    needed = int(check.needed[failing & (check.free == most)].min())
    return (None, None) if needed < 0 else (needed, max(0, most))


@dataclass(frozen=True, slots=True)
class Filter:
    checks: Callable[[NodeSearch], Iterable[Check]]
    applies: Callable[[NodeSearch], object] = lambda _: True
    in_costs: bool = False
    """The shape's cached `Costs` cover it, so it runs only to give a reason."""
    reasons: Callable[[NodeSearch], Iterable[Check]] | None = None
    """Finer checks, which together pass the same nodes, where there may be very many."""


@dataclass(frozen=True, slots=True, eq=False)
class Scorer:
    criterion: Criterion
    scores: Callable[[NodeSearch], Ints | None]
    """The lowest wins. None if it likes every node equally."""
    figures: Callable[[NodeSearch, NodeState], dict[Criterion, float]] | None = None
    """What one node's score is made of, weightiest first."""
    in_costs: bool = False


def _in_area(search: NodeSearch) -> Iterable[Check]:
    if search.area.nodes is not None:
        yield Check("Topology", search.area.level, search.area.nodes)


def _within_quota(search: NodeSearch) -> Iterable[Check]:
    if search.area.affordable is not None:
        yield Check("GpuPrice", "", search.area.affordable)


def _volume_checks(search: NodeSearch) -> Iterable[Check]:
    yield from search.volumes.checks
    yield from attachment_checks(search.state, search.pod, search.view)


# A pending reason counts each node under the first check that it fails.
FILTERS = [
    Filter(lambda s: s.admission.checks, in_costs=True),
    Filter(
        lambda s: reservation_checks(s.state, s.pod),
        lambda s: s.state.catalog.reservations,
        reasons=lambda s: reservation_reasons(s.state, s.pod),
    ),
    Filter(_in_area, lambda s: s.area is not ANYWHERE),
    Filter(lambda s: gpu_checks(s.columns, s.shape, s.view), in_costs=True),
    Filter(lambda s: resource_checks(s.columns, s.shape, s.view), in_costs=True),
    Filter(_within_quota, lambda s: s.area is not ANYWHERE),
    Filter(_volume_checks, lambda s: s.shape.needs.claims or s.shape.needs.disks),
    Filter(lambda s: spread_checks(s.state, s.pod), lambda s: s.rules),
    Filter(
        lambda s: [nominated_spread_check(s.state, s.pod)],
        lambda s: s.state.allocations.nominated_with_spread,
    ),
    Filter(
        lambda s: inter_pod_checks(s.state, s.pod, s.rules or _NO_POD_RULES, s.imposed, s.view),
        lambda s: s.rules or s.state.allocations.imposed,
    ),
    Filter(
        lambda s: [nominee_check(s.state, s.pod, s.view), nominee_affinity_check(s.state, s.pod)],
        lambda s: s.state.foreign_nominees,
    ),
]


def _failed_bind(search: NodeSearch) -> Ints | None:
    """Whatever failed there may fail again, so any other node comes first."""
    return failure_ranks(search.state, search.pod) if search.pod.backoff else None


def failure_ranks(state: ClusterState, pod: PodState) -> Ints:
    """Of a pod that retries its bind: 0 where none of its job's failed, else from 1, by age."""
    ranks = np.zeros(len(state.allocations.rows), np.int64)
    failed = pod.job.failed_nodes if pod.job else None
    # Level 1 keeps only the pod's last, and a pod may have come from another job.
    if failed is None:
        failed = (pod.backoff.node,) if pod.backoff else ()
    for rank, name in enumerate(failed, 1):
        if node := state.nodes.get(name):
            ranks[node.row] = rank
    return ranks


def _preferences(search: NodeSearch) -> Ints | None:
    state, penalty = search.state, search.admission.penalty
    if not (search.rules or (state.allocations.imposed and search.imposed)):
        return penalty
    by_pods = -affinity_weights(state, search.rules or _NO_POD_RULES, search.imposed, search.view)
    return by_pods if penalty is None else by_pods + penalty


def _kinds_of_gpu(search: NodeSearch) -> Ints | None:
    is_mixed = search.shape.wants_gpus and search.state.allocations.charges.has_dialects
    return search.columns.per_node("kind of gpu", kind_of_gpu) if is_mixed else None


def _losses(search: NodeSearch) -> Ints | None:
    """None where an agent's order, or the pod's own, holds."""
    model, shape = search.state.value_model, search.shape
    if model is None or shape.dialect or shape.slices or shape.card_rules.node_order:
        return None
    if shape.claims and (shape := as_cards(shape)).wants_gpus and not shape.card_count:
        return None
    return NodeValues.of(model, search.columns).losses(shape, search.view)


def _loss_in_gpus(search: NodeSearch, node: NodeState) -> dict[Criterion, float]:
    losses = _losses(search)
    if losses is None or losses[node.row] == UNVALUED:
        return {}
    return {VALUE.criterion: (losses.item(node.row) >> CARD_BITS) / CARD_WORTH}


VALUE = Scorer(
    Criterion(
        "worth_lost",
        "value takes the node that loses the least worth to later pods: {ours:g} GPUs, "
        "against {theirs:g} on {other}",
    ),
    _losses,
    _loss_in_gpus,
)

# Each chooses among the nodes that tie on those before it.
SCORERS = [
    Scorer(Criterion("failed_bind", "a bind to {other} had failed"), _failed_bind),
    Scorer(
        Criterion("last_resort", "a Reservation would have had it evicted sooner from {other}"),
        lambda s: last_resort_ranks(s.state, s.pod) if s.state.catalog.reservations else None,
    ),
    Scorer(
        Criterion("quota", "its queue had quota for its GPU model, and would borrow on {other}"),
        lambda s: None if s.area.model_ranks is None else s.area.model_ranks // BORROWS,
    ),
    Scorer(
        Criterion("preferences", "it met the pod's preferences better than {other}"), _preferences
    ),
    Scorer(
        Criterion("spread_constraint", "it kept the pod's preferred spread more even than {other}"),
        lambda s: spread_scores(s.state, s.pod) if s.rules else None,
    ),
    Scorer(
        Criterion("topology", "its topology domain could hold more of the job than {other}'s"),
        lambda s: s.area.ranking,
    ),
    Scorer(
        Criterion("reserved", "it was reserved for the pod's queue, and {other} was not"),
        lambda s: outside_own_reservation(s.state, s.pod) if s.state.catalog.reservations else None,
    ),
    Scorer(
        Criterion("model", "its GPU model suited the queues' quotas better than that of {other}"),
        lambda s: s.area.model_ranks,
    ),
    Scorer(
        Criterion("claims", "it had devices that the pod's claims prefer to those of {other}"),
        lambda s: claim_ranks(s.columns, s.shape, s.view) if s.shape.claims else None,
    ),
    Scorer(KIND_OF_GPU, _kinds_of_gpu, in_costs=True),
    VALUE,
    Scorer(
        Criterion("policy", "the policy gave it a lower cost than {other}"),
        lambda s: s.costs,
        lambda s, node: NodeCost(s.shape, s.state.policy, s.view).figures(node),
        in_costs=True,
    ),
    Scorer(
        Criterion("name", "it tied with {other} on every measure, and its name comes first"),
        lambda s: s.columns.facts.name_rank,
        in_costs=True,
    ),
]
