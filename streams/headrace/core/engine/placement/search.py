"""One pod against the whole cluster: its best place, or the reason that it has none."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.core.engine.placement.node_scores import UNFIT, Costs, costs
from headrace.core.engine.placement.pod_affinity import attraction, imposed_on, neighbour_checks
from headrace.core.engine.placement.resource_fit import resource_checks
from headrace.core.engine.placement.topology_spread import crowding, spread_checks
from headrace.core.engine.placement.value_scores import best_card, losses
from headrace.core.engine.placement.volumes import VolumePlan, plan_volumes, unready_claim
from headrace.core.ledger.devices.allocation import DeviceAllocation, Misfit
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.node_filters import Check, Ints, Mask, causes, passing
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Verdict, VolumeBinding
from headrace_schemas.rules import PodRules

# Bounds a verdict's size for a pod with hundreds of gates or ports.
MAX_LISTED = 32

_NO_POD_RULES = PodRules()
_NO_VOLUMES = VolumePlan()


class NodePlacement(NamedTuple):
    node: NodeState
    allocation: DeviceAllocation
    volumes: tuple[VolumeBinding, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Area:
    """The nodes that a job's topology, or room kept for another job, leaves to a pod."""

    nodes: Mask | None = None
    ranking: Ints | None = None
    """Lower goes first, ahead of the policy."""
    level: str = ""
    affordable: Mask | None = None
    """Where its queue can pay for it."""

    def narrowed(self, nodes: Mask, level: str = "", ranking: Ints | None = None) -> "Area":
        nodes = nodes if self.nodes is None else nodes & self.nodes
        ranking = self.ranking if ranking is None else ranking
        return Area(nodes, ranking, level or self.level, self.affordable)

    def includes(self, node: NodeState) -> bool:
        return all(mask is None or mask[node.row] for mask in (self.nodes, self.affordable))


ANYWHERE = Area()


def placement_on(
    state: ClusterState, pod: PodState, node: NodeState, view: View
) -> NodePlacement | None:
    """As a search of that one node, but far quicker for a pod that only needs room."""
    shape, facts = pod.shape, state.columns.facts
    if not facts.admission(shape).passes[node.row]:
        return None
    allocation = allocate_devices(node, shape, state.policy, view)
    if isinstance(allocation, Misfit) or not node.can_fit(shape, allocation, view):
        return None
    if shape.needs.claims or shape.needs.pod_rules or state.allocations.imposed:
        return NodeSearch(state, pod, view, Area(facts.labels.named(node.name))).best()
    return NodePlacement(node, allocation, ())


def fits_any_node(state: ClusterState, shape: Shape, view: View) -> bool:
    """If not, no pod of this shape can be placed, whatever its labels and volumes."""
    if shape.needs.obstacle or shape.needs.gates:
        return False
    return Costs.of(state.columns, shape, view).can_fit()


class NodeSearch:
    """Valid until the ledger next changes."""

    def __init__(
        self, state: ClusterState, pod: PodState, view: View = View.NOW, area: Area = ANYWHERE
    ) -> None:
        self._state, self._pod, self._view, self._area = state, pod, view, area
        self._blocker = blocker(state, pod)
        self._volumes = _NO_VOLUMES
        self._checks: list[Check] = []
        """Those that depend on more than the pod's shape, which the costs already cover."""
        self._dislikes: list[Ints] = []
        """Weightiest first. The policy only chooses among the nodes that tie on these."""
        if self._blocker is None:
            self._judge()

    def best(self) -> NodePlacement | None:
        if self._blocker:
            return None
        state, shape = self._state, self._pod.shape
        columns = state.columns
        known = Costs.of(columns, shape, self._view)
        loss = losses(state, shape, self._view) if state.learner and known.can_fit() else None
        if loss is not None:
            row = self._best_row(known.by_row(), [*self._dislikes, loss])
        elif self._checks or self._dislikes:
            row = self._best_row(known.by_row(), self._dislikes)
        else:
            row = known.cheapest_row()
        if row is None:
            return None
        node = state.allocations.rows[row]
        allocation = allocate_devices(node, shape, columns.policy, self._view)
        assert isinstance(allocation, DeviceAllocation), (
            f"{node.name} has a cost for {self._pod.key}, but {allocation}"
        )
        if loss is not None:
            allocation = best_card(node, shape, self._view, int(loss[row]), allocation)
        return NodePlacement(
            node, allocation, self._volumes.bindings(row) if shape.needs.claims else ()
        )

    def feasible_nodes(self) -> list[str]:
        if self._blocker:
            return []
        return sorted(
            self._state.allocations.rows[row].name for row in np.flatnonzero(self._feasible())
        )

    def verdict(self) -> Verdict | None:
        """None if the pod fits somewhere."""
        if self._blocker:
            return self._blocker
        if self._feasible().any():
            return None
        columns, shape = self._state.columns, self._pod.shape
        outside = [check for check in self._checks if check.constraint == "Topology"]
        checks = [*columns.facts.admission(shape).checks, *outside]
        checks += resource_checks(columns, shape, self._view)
        found = causes(columns.facts.labels.present, checks + self._checks)
        return Verdict(reason="PodSchedulingErrors", causes=found[:MAX_LISTED])

    def _best_row(self, cost: Ints, rankings: list[Ints]) -> int | None:
        rows = np.flatnonzero(passing(np.not_equal(cost, UNFIT), self._checks))
        if not len(rows):
            return None
        for ranking in (*rankings, cost):
            values = ranking[rows]
            rows = rows[values == values.min()]
        return int(rows[self._state.columns.facts.name_rank[rows].argmin()])

    def _feasible(self) -> Mask:
        cost = costs(self._state.columns, self._pod.shape, self._view)
        return passing(np.not_equal(cost, UNFIT), self._checks)

    def _judge(self) -> None:
        state, pod = self._state, self._pod
        facts, needs = state.columns.facts, pod.shape.needs
        if self._area.nodes is not None:
            self._checks.append(Check("Topology", self._area.level, self._area.nodes))
        if self._area.affordable is not None:
            self._checks.append(Check("GpuPrice", "", self._area.affordable))
        if needs.claims:
            self._volumes = plan_volumes(state, pod)
            self._checks += self._volumes.checks
        if pod.backoff:
            # Whatever failed there may fail again, so any other node comes first.
            self._dislikes.append(facts.labels.named(pod.backoff.node).astype(np.int64))
        dislike = facts.admission(pod.shape).dislike
        imposed = imposed_on(state, pod) if state.allocations.imposed else []
        if needs.pod_rules or imposed:
            rules = needs.pod_rules or _NO_POD_RULES
            self._checks += spread_checks(state, pod, rules.spread)
            self._checks += neighbour_checks(state, pod, rules, imposed, self._view)
            repulsion = -attraction(state, rules, imposed, self._view)
            self._dislikes.append(repulsion if dislike is None else repulsion + dislike)
            self._dislikes.append(crowding(state, pod, rules.spread))
        elif dislike is not None:
            self._dislikes.append(dislike)
        if self._area.ranking is not None:
            self._dislikes.append(self._area.ranking)


def blocker(state: ClusterState, pod: PodState) -> Verdict | None:
    """What keeps the pod off every node, however much room there is."""
    needs = pod.shape.needs
    if needs.gates:
        gates = ", ".join(needs.gates[:MAX_LISTED])
        return Verdict(reason="Gated", detail=f"Waiting for its scheduling gates: {gates}")
    if needs.obstacle:
        return Verdict(reason=needs.obstacle.reason, detail=needs.obstacle.detail)
    if needs.claims and (detail := unready_claim(state, pod)):
        return Verdict(reason="VolumeNotReady", detail=detail)
    return None
