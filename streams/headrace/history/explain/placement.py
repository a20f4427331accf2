"""Why a decision gave a pod this node and these cards."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.decide import allocate
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.nominations import bind_nominated
from headrace.core.engine.placement.search import ANYWHERE, Area
from headrace.core.ledger.devices.selection import SCORE_SCALE, card_scores
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.jobs import job_of
from headrace.core.rows import node_row
from headrace.core.state import ClusterState
from headrace.history.explain import scene
from headrace.history.explain.model import CardOption, NodeOption, Placement
from headrace.history.explain.node_report import NodeReport
from headrace.history.explain.notes import Act, job_title, some_of
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Seat
from headrace_schemas.events import Policy
from headrace_schemas.records import Decision

_REASONS = {
    "only_fit": "it was the only node that fitted",
    "held": "room had been held for it there",
    "unknown": "of something that the present engine does not reproduce",
    "failed_bind": "a bind to {other} had failed",
    "preferences": "it met the pod's preferences better than {other}",
    "spread_constraint": "it kept the pod's preferred spread more even than {other}",
    "topology": "its topology domain had more room for the job than that of {other}",
    "kind_of_gpu": "plain cards go before HAMi's, and those before parts of a GPU, as on {other}",
    "worth_lost": "value takes the node that loses the least worth to later pods: {ours:g} GPUs, "
    "against {theirs:g} on {other}",
    "has_gpus": "work without GPUs keeps off nodes that have them, as {other} does",
    "needs_partition": "it had the slices ready, and {other} would have had to be cut anew",
    "free_on_card": "a share fills the fullest card: {ours:g} free, against {theirs:g} on {other}",
    "free_gpu_cores": "TKE takes the fewest free cores: {ours:g}, against {theirs:g} on {other}",
    "free_gpu_memory_mib": "TKE takes the least free memory: {ours:.0f} MiB, against "
    "{theirs:.0f} on {other}",
    "hami_score": "{policy} goes by HAMi's score: {ours:.2f}, against {theirs:.2f} on {other}",
    "spare_gpus": "{policy} takes the {fewest} spare GPUs: {ours:g}, against {theirs:g} on {other}",
    "free_gpus": "{policy} takes the {fewest} free GPUs: {ours:g}, against {theirs:g} on {other}",
    "free_cpu": "{policy} takes the {fewest} free CPUs among otherwise equal nodes: {ours:g}, "
    "against {theirs:g} on {other}",
    "policy": "the policy gave it a lower cost than {other}",
    "name": "it tied with {other} on every measure, and its name comes first",
}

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
        before = NodeReport(cycle.state, self._pod, cycle.later, area).count()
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
        # Room that is free now goes before room that will be.
        view, survey = View.NOW, NodeReport(cycle.state, pod, View.NOW, area)
        if isinstance(self._seats[pod], Hold) and node.name not in survey.feasible_nodes():
            view, survey = View.LATER, NodeReport(cycle.state, pod, View.LATER, area)
        ranked = survey.best_first()
        options = [survey.option(node)]
        if self._held_on == node.name:
            decided_by = "held"
        elif ranked[:1] != [node]:
            decided_by = "unknown"
        else:
            options += (survey.option(other, node) for other in ranked[1:])
            decided_by = (options[1].lost_on if ranked[1:] else None) or "only_fit"
        self.findings = {
            "nodes": survey.count(),
            "decided_by": decided_by,
            "message": f"{node.name} was chosen because {_reason(decided_by, options, survey)}",
            "options": options,
            **card_choice(cycle.state.policy, node, pod.shape, self._seats[pod], view),
        }


def _reason(decided_by: str, options: list[NodeOption], survey: NodeReport) -> str:
    chosen, other = options[0], options[:2][-1]
    return _REASONS[decided_by].format(
        other=other.node,
        ours=chosen.figures.get(decided_by),
        theirs=other.figures.get(decided_by),
        policy="binpack" if survey.packs else "spread",
        fewest="fewest" if survey.packs else "most",
    )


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
