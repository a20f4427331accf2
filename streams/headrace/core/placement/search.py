"""One pod against the whole cluster: its best place, or the reason that it has none."""

from dataclasses import dataclass

import numpy as np

from headrace.core.nodes import NodeState
from headrace.core.placement.checks import Check, Ints, Mask, causes, passing
from headrace.core.placement.neighbours import attraction, imposed_on, neighbour_checks
from headrace.core.placement.policies import UNFIT, choose_cards, costs
from headrace.core.placement.room import room_checks
from headrace.core.placement.spread import crowding, spread_checks
from headrace.core.placement.volumes import VolumePlan, plan_volumes, unready_claim
from headrace.core.pods import PodState
from headrace.core.shapes import Shape
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Verdict, VolumeBinding
from headrace_schemas.rules import PodRules

# Bounds a verdict's size for a pod with hundreds of gates or ports.
MAX_LISTED = 32

_NO_POD_RULES = PodRules()


@dataclass(frozen=True, slots=True)
class Spot:
    host: NodeState
    cards: tuple[int, ...]
    volumes: tuple[VolumeBinding, ...]


def has_room_anywhere(state: ClusterState, shape: Shape) -> bool:
    """If not, no pod of this shape can be placed, whatever its labels and volumes."""
    if shape.needs.obstacle or shape.needs.gates:
        return False
    return bool(costs(state.columns, shape, state.policy.placement).min() != UNFIT)


class Search:
    """Valid until the ledger next changes."""

    def __init__(self, state: ClusterState, pod: PodState) -> None:
        self._state, self._pod = state, pod
        self._blocker = _blocker(state, pod)
        self._volumes = VolumePlan()
        self._checks: list[Check] = []
        """Those that depend on more than the pod's shape, which the costs already cover."""
        self._dislikes: list[Ints] = []
        """Weightiest first. The policy only chooses among the nodes that tie on these."""
        if self._blocker is None:
            self._judge()

    def best(self) -> Spot | None:
        if self._blocker:
            return None
        state, shape, placement = self._state, self._pod.shape, self._state.policy.placement
        cost = costs(state.columns, shape, placement)
        if self._checks or self._dislikes:
            rows, rankings = np.flatnonzero(self._feasible()), [*self._dislikes, cost]
        else:
            lowest = cost.min()
            rows, rankings = np.flatnonzero((cost == lowest) & (lowest != UNFIT)), []
        if not len(rows):
            return None
        for ranking in rankings:
            values = ranking[rows]
            rows = rows[values == values.min()]
        host = state.ledger.rows[rows[state.columns.facts.name_rank[rows].argmin()]]
        return Spot(host, choose_cards(host, shape, placement), self._volumes.bindings(host.row))

    def feasible_nodes(self) -> list[str]:
        if self._blocker:
            return []
        return sorted(self._state.ledger.rows[row].name for row in np.flatnonzero(self._feasible()))

    def verdict(self) -> Verdict | None:
        """None if the pod fits somewhere."""
        if self._blocker:
            return self._blocker
        if self._feasible().any():
            return None
        columns, shape = self._state.columns, self._pod.shape
        checks = [*columns.facts.admission(shape).checks, *room_checks(columns, shape)]
        found = causes(columns.facts.labels.present, checks + self._checks)
        return Verdict(reason="NoNodeFits", causes=found[:MAX_LISTED])

    def _feasible(self) -> Mask:
        cost = costs(self._state.columns, self._pod.shape, self._state.policy.placement)
        return passing(np.not_equal(cost, UNFIT), self._checks)

    def _judge(self) -> None:
        state, pod = self._state, self._pod
        facts, needs = state.columns.facts, pod.shape.needs
        if needs.claims:
            self._volumes = plan_volumes(state, pod)
            self._checks += self._volumes.checks
        if pod.setback:
            # Whatever failed there may fail again, so any other node comes first.
            self._dislikes.append(facts.labels.named(pod.setback.node).astype(np.int64))
        dislike = facts.admission(pod.shape).dislike
        imposed = imposed_on(state, pod)
        if needs.pod_rules or imposed:
            rules = needs.pod_rules or _NO_POD_RULES
            self._checks += spread_checks(state, pod, rules.spread)
            self._checks += neighbour_checks(state, pod, rules, imposed)
            repulsion = -attraction(state, rules, imposed)
            self._dislikes.append(repulsion if dislike is None else repulsion + dislike)
            self._dislikes.append(crowding(state, pod, rules.spread))
        elif dislike is not None:
            self._dislikes.append(dislike)


def _blocker(state: ClusterState, pod: PodState) -> Verdict | None:
    needs = pod.shape.needs
    if needs.gates:
        gates = ", ".join(needs.gates[:MAX_LISTED])
        return Verdict(reason="Gated", detail=f"Waiting for its scheduling gates: {gates}")
    if needs.obstacle:
        return Verdict(reason=needs.obstacle.reason, detail=needs.obstacle.detail)
    if detail := unready_claim(state, pod):
        return Verdict(reason="VolumeNotReady", detail=detail)
    return None
