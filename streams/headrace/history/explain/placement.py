"""Why a decision gave a pod this node and these cards."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.decide import allocate
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.nominations import bind_nominated
from headrace.core.engine.placement.node_resources import Criterion, spreads
from headrace.core.engine.placement.search import ANYWHERE, SCORERS, Area, NodeSearch
from headrace.core.ledger.devices.selection import SCORE_SCALE, card_scores
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.jobs import job_of
from headrace.core.rows import node_row
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.model import CardOption, NodeOption, Placement
from headrace.history.explain.notes import Act, job_title, some_of
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Seat
from headrace_schemas.events import Policy
from headrace_schemas.records import Decision

MAX_RUNNERS_UP = 3

_ONLY_FIT = Criterion("only_fit", "it was the only node that fitted")
_NOMINATED = Criterion("held", "it had been nominated to that node")
_UNKNOWN = Criterion("unknown", "of something that the present engine does not reproduce")

_HAMI_KEYS = {"binpack": "the highest score", "spread": "the lowest score", "numa": "NUMA node"}


def explain_placement(state: ClusterState, decision: Decision, act: Act, key: str) -> Placement:
    """The state is that at the decision's basis."""
    pod, group = state.pods[key], decision.groups[act.position]
    step = scene.seats_in(state, group)[pod]
    findings = _retrace(state, decision.groups, act.position, pod)
    if findings["decided_by"] == "unknown":
        # Pods that the cycle placed and then displaced again left no steps where they had been.
        groups = _before_evictions(state)
        for position, each in enumerate(groups):
            if (seat := scene.seats_in(state, each).get(pod)) and seat.node == step.node:
                findings = _retrace(state, groups, position, pod)
    return Placement(
        **findings,
        offset=act.offset,
        action=group.action,
        held=isinstance(step, Hold),
        seat=Seat(node=step.node, cards=step.cards, portions=step.portions),
    )


def _retrace(
    state: ClusterState, groups: Sequence[Group], position: int, pod: PodState
) -> dict[str, Any]:
    group, job = groups[position], job_of(pod)
    with scene.trial_cycle(state) as cycle:
        scene.enact(cycle, groups[:position])
        seats, held_on = scene.seats_in(state, group), pod.node
        scene.release(cycle, group)
        heading = scene.heading(cycle, pod)
        area = ANYWHERE if seats[pod].backfill_for else cycle.area_for(job)
        onlooker = _Onlooker(cycle, seats, pod, held_on)
        if group.action != "allocate":
            onlooker.watch_evictions(groups, group, area)
        elif not GangPlacer(cycle, job, onlooker).place(list(seats), area):
            onlooker.look(ANYWHERE)
    return heading | onlooker.findings


def _before_evictions(state: ClusterState) -> tuple[Group, ...]:
    with scene.trial_cycle(state) as cycle:
        bind_nominated(cycle)
        allocate(cycle)
        return cycle.draft.groups()


class _Onlooker(FreeResources):
    """Seats each pod where the decision did, and so learns the area that the placer gave it."""

    def __init__(
        self,
        cycle: Cycle,
        seats: Mapping[PodState, Bind | Hold],
        pod: PodState,
        held_on: str | None,
    ) -> None:
        super().__init__(cycle)
        self._seats, self._pod, self._held_on = seats, pod, held_on
        self._node = cycle.state.nodes[seats[pod].node]
        self.findings: dict[str, Any] = {}

    def place_pod(self, pod: PodState, area: Area) -> bool:
        if not area.includes(self._cycle.state.nodes[self._seats[pod].node]):
            return False
        if pod is self._pod:
            self.look(area)
        scene.book(self._cycle, pod, self._seats[pod])
        return True

    def watch_evictions(self, groups: Sequence[Group], group: Group, area: Area) -> None:
        """Nodes are cleared in the order of their victims, so no ranking of nodes explains it."""
        cycle, node = self._cycle, self._node
        before = scene.count_nodes(NodeSearch(cycle.state, self._pod, cycle.later, area))
        scene.evict(cycle, group)
        for pod, seat in self._seats.items():
            if pod is self._pod:
                break
            scene.book(cycle, pod, seat)
        self.look(area)
        victims = [
            step.pod
            for each in groups
            for step in each.steps
            if each.job == group.job and isinstance(step, Evict) and step.pod in node.pods
        ]
        if job_of(self._pod).spec.id != group.job:
            how = f"where it went to make way for job {job_title(group.job)}"
        elif victims:
            how = f"cleared for it by evicting {some_of(sorted(victims))}"
        else:
            how = "free for it once its job had displaced others"
        self.findings |= {
            "nodes": before,
            "decided_by": "eviction",
            "message": f"{node.name} was {how} ({group.action})",
            "options": [self.findings["options"][0]],
        }

    def look(self, area: Area) -> None:
        cycle, pod, node = self._cycle, self._pod, self._node
        area = cycle.charges.narrow(area, pod)
        # Resources that are free now go before those that will be.
        search = NodeSearch(cycle.state, pod, View.NOW, area)
        if isinstance(self._seats[pod], Hold) and node.row not in search.feasible_rows():
            search = NodeSearch(cycle.state, pod, View.LATER, area)
        self.findings = _node_choice(search, node, self._held_on == node.name)
        self.findings |= card_choice(
            cycle.state.policy, node, pod.shape, self._seats[pod], search.view
        )


def _node_choice(search: NodeSearch, chosen: NodeState, was_nominated: bool) -> dict[str, Any]:
    """The fields of a placement that compare nodes, from the allocator's own scorers."""
    scores = {each: found for each in SCORERS if (found := each.scores(search)) is not None}
    rows = search.feasible_rows()
    rows = rows[np.lexsort([each[rows] for each in reversed(scores.values())])]
    ranked = [search.columns.nodes[row] for row in rows[: MAX_RUNNERS_UP + 1]]

    def figures(node: NodeState) -> dict[Criterion, float]:
        parts = (each.figures(search, node) for each in scores if each.figures)
        return {criterion: figure for part in parts for criterion, figure in part.items()}

    def difference(node: NodeState) -> tuple[Criterion, float, float]:
        scorer, score = next(e for e in scores.items() if e[1][node.row] != e[1][chosen.row])
        ours, theirs = figures(chosen), figures(node)
        for criterion in ours if scorer.figures else ():
            if criterion in theirs and ours[criterion] != theirs[criterion]:
                return criterion, ours[criterion], theirs[criterion]
        return scorer.criterion, score[chosen.row], score[node.row]

    def option(node: NodeState, lost_on: str | None = None) -> NodeOption:
        named = {criterion.name: figure for criterion, figure in figures(node).items()}
        return NodeOption(node=node.name, figures=named, lost_on=lost_on)

    criterion = _NOMINATED if was_nominated else _ONLY_FIT if ranked[:1] == [chosen] else _UNKNOWN
    others, reason = ranked[1:] if criterion is _ONLY_FIT else [], criterion.reason
    if others:
        criterion, ours, theirs = difference(others[0])
        spread = spreads(search.shape, search.state.policy)
        policy, fewest = ("spread", "most") if spread else ("binpack", "fewest")
        reason = criterion.reason.format(
            other=others[0].name, ours=ours, theirs=theirs, policy=policy, fewest=fewest
        )
    return {
        "nodes": scene.count_nodes(search),
        "decided_by": criterion.name,
        "message": f"{chosen.name} was chosen because {reason}",
        "options": [option(chosen), *(option(each, difference(each)[0].name) for each in others)],
    }


def card_choice(
    policy: Policy, node: NodeState, shape: Shape, seat: Seat, view: View
) -> dict[str, Any]:
    """The `cards` and `card_message` of a placement."""
    if node.object is None or not shape.wants_gpus:
        return {}
    scores = None
    if node.dialect == "hami" and shape.card_count:
        # Each container is scored apart. This is the first to choose.
        ask = min(shape.containers, key=lambda each: each.passing)
        scores = card_scores(node.cards, node.card_loads(view), ask, shape.card_rules, policy)
    free = node.free_per_card(view)
    cards = [
        CardOption(
            card=row,
            chosen=row.index in seat.cards,
            free_milli=None if shape.slices else max(0, free[row.index]),
            score=scores[row.index] / SCORE_SCALE if scores else None,
        )
        for row in node_row(node, node.object).cards
    ]
    return {"cards": cards, "card_message": _rule(policy, node, shape)}


def _rule(policy: Policy, node: NodeState, shape: Shape) -> str | None:
    """None for whole cards, which are alike, and which the kubelet picks."""
    if not shape.card_count:
        return "The kubelet picks the card of each slice"
    if node.dialect == "tke":
        return "TKE takes the card that fits with the fewest free cores, then the least free memory"
    if node.dialect == "hami":
        chain = shape.card_rules.card_order or (policy.hami_card_order,)
        keys = ", then ".join(_HAMI_KEYS[key] for key in chain)
        by_numa = shape.card_rules.one_numa_node or policy.hami_scoring == "classic"
        if by_numa and chain in (("binpack",), ("spread",)):
            keys = f"NUMA node, then {keys}"
        return f"Among the cards that fit, HAMi's {','.join(chain)} goes by {keys}"
    if shape.is_fraction and shape.card_count == 1 and policy.placement == "value":
        return "value takes the card that loses the least worth to later pods"
    if shape.is_fraction:
        which = "emptiest" if policy.placement == "spread" else "fullest"
        return f"{policy.placement} takes the {which} card that fits, then the lowest index"
    return None
