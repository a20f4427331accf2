"""Why a recorded decision placed or evicted a pod, found by retracing its steps on its basis."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import numpy as np

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.decide import allocate, open_cycle
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.nominations import bind_nominated
from headrace.core.engine.placement.node_resources import Criterion, spreads
from headrace.core.engine.placement.search import ANYWHERE, SCORERS, Area, NodePlacement, NodeSearch
from headrace.core.engine.preemption.rules import Consolidate, Preempt, Preemptor, Reclaim
from headrace.core.engine.queue_order import Attempt
from headrace.core.ledger.decisions import pod_of
from headrace.core.ledger.devices.selection import devices_at
from headrace.core.ledger.devices.shares import SCORE_SCALE, card_scores
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import RESOURCES, Resources, Shape, plus, total
from headrace.core.message_texts import cause_wording, queue_amount, spell_instances, yield_wording
from headrace.core.projections.device_use import card_parts, card_rows, spell_devices
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_info import QueueShares, within_share
from headrace.core.state import ClusterState
from headrace.core.table_rows import node_row, queue_rows, share
from headrace.history.explain.model import (
    CardOption,
    Eviction,
    Failure,
    NodeCount,
    NodeOption,
    Placement,
    QueueFigures,
)
from headrace.history.explain.timeline import DecidedGroup, Note, job_title, some_of
from headrace_schemas.decisions import Bind, Evict, Group, Hold, Release, Seat, Step
from headrace_schemas.dra import ClaimAllocation
from headrace_schemas.records import Decision

MAX_RUNNERS_UP = 3

_ONLY_FIT = Criterion("only_fit", "it was the only node that fitted")
_NOMINATED = Criterion("held", "it had been nominated to that node")
_SEARCHED = Criterion(
    "gang", "its whole gang fitted that way, and not with each pod on its best node"
)
_UNKNOWN = Criterion("unknown", "of something that the present engine does not reproduce")

_HAMI_KEYS = {"binpack": "the highest score", "spread": "the lowest score", "numa": "NUMA node"}

Fields = dict[str, Any]

_RULES = {"consolidate": Consolidate, "reclaim": Reclaim, "preempt": Preempt}


def explain_placement(
    state: ClusterState, decision: Decision, decided: DecidedGroup, key: str
) -> Placement:
    """The state is that at the decision's basis."""
    pod, group = state.pods[key], decision.groups[decided.position]
    step = _placements_in(state, group)[pod]
    findings = _retrace(state, decision.groups, decided.position, pod)
    if findings["decided_by"] == "unknown":
        # Pods that the cycle placed and then displaced again left no steps where they had been.
        groups = _before_evictions(state)
        for position, each in enumerate(groups):
            if (recorded := _placements_in(state, each).get(pod)) and recorded.node == step.node:
                findings = _retrace(state, groups, position, pod)
    if isinstance(step, Bind) and step.yields_to:
        warning = yield_wording(step.yields_to, state.catalog.reservations)
        findings["message"] += f". {warning}"
    return Placement(
        **findings,
        offset=decided.offset,
        action=group.action,
        held=isinstance(step, Hold),
        seat=Seat(node=step.node, cards=step.cards, portions=step.portions, claims=step.claims),
    )


def _retrace(state: ClusterState, groups: Sequence[Group], position: int, pod: PodState) -> Fields:
    group, job = groups[position], job_of(pod)
    with trial_cycle(state) as cycle:
        _replay(cycle, groups[:position])
        placements, nominated_to = _placements_in(state, group), pod.node
        _replay_releases(cycle, group)
        common = common_fields(cycle, pod)
        area = ANYWHERE if placements[pod].backfill_for else cycle.area_for(job)
        placer = _RecordedPlacer(cycle, placements, pod, nominated_to)
        if group.action != "allocate":
            placer.follow_evictions(groups, group, area)
        elif not nominated_to and _needed_search(cycle, placements, area):
            placer.compare_nodes(area, _SEARCHED)
        elif not GangPlacer(cycle, job, placer).place_in_order(list(placements), area):
            placer.compare_nodes(ANYWHERE)
    return common | placer.findings


def _needed_search(cycle: Cycle, placements: Mapping[PodState, Bind | Hold], area: Area) -> bool:
    """Whether these are the nodes that a search finds, after the pods' best ones have failed."""
    batch, savepoint = list(placements), cycle.trial.savepoint()
    placer = GangPlacer(cycle, job_of(batch[0]), FreeResources(cycle))
    is_found = (
        len(batch) > 1 and not placer.place_in_order(batch, area) and placer.search(batch, area)
    )
    is_same = is_found and all(pod.node == step.node for pod, step in placements.items())
    cycle.trial.roll_back(savepoint)
    return is_same


def _before_evictions(state: ClusterState) -> tuple[Group, ...]:
    with trial_cycle(state) as cycle:
        bind_nominated(cycle)
        allocate(cycle)
        return cycle.draft.groups()


class _RecordedPlacer(FreeResources):
    """Puts each pod where the decision did, and so learns the area that the placer gave it."""

    def __init__(
        self,
        cycle: Cycle,
        placements: Mapping[PodState, Bind | Hold],
        pod: PodState,
        nominated_to: str | None,
    ) -> None:
        super().__init__(cycle)
        self._placements, self._pod, self._nominated_to = placements, pod, nominated_to
        self._node = cycle.state.nodes[placements[pod].node]
        self.findings: Fields = {}

    def place_pod(self, pod: PodState, area: Area) -> bool:
        if not area.includes(self._cycle.state.nodes[self._placements[pod].node]):
            return False
        if pod is self._pod:
            self.compare_nodes(area)
        _book(self._cycle, pod, self._placements[pod])
        return True

    def follow_evictions(self, groups: Sequence[Group], group: Group, area: Area) -> None:
        """Nodes are cleared in the order of their victims, so no ranking of nodes explains it."""
        cycle, node = self._cycle, self._node
        before = count_nodes(NodeSearch(cycle.state, self._pod, cycle.later, area))
        _replay_evictions(cycle, group)
        for pod, recorded in self._placements.items():
            if pod is self._pod:
                break
            _book(cycle, pod, recorded)
        self.compare_nodes(area)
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

    def compare_nodes(self, area: Area, given: Criterion | None = None) -> None:
        cycle, pod, node = self._cycle, self._pod, self._node
        area = cycle.charges.narrow(area, pod)
        # Resources that are free now go before those that will be.
        search = NodeSearch(cycle.state, pod, View.NOW, area)
        if isinstance(self._placements[pod], Hold) and node.row not in search.feasible_rows():
            search = NodeSearch(cycle.state, pod, View.LATER, area)
        self.findings = _node_choice(
            search, node, _NOMINATED if self._nominated_to == node.name else given
        )
        self.findings |= _card_choice(
            cycle.state, node, pod.shape, self._placements[pod], search.view
        )


def _node_choice(search: NodeSearch, chosen: NodeState, given: Criterion | None) -> Fields:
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
        whole = scorer.criterion
        return whole, ours.get(whole, score[chosen.row]), theirs.get(whole, score[node.row])

    def option(node: NodeState, lost_on: str | None = None) -> NodeOption:
        named = {criterion.name: figure for criterion, figure in figures(node).items()}
        return NodeOption(node=node.name, figures=named, lost_on=lost_on)

    criterion = given or (_ONLY_FIT if ranked[:1] == [chosen] else _UNKNOWN)
    others, reason = ranked[1:] if criterion is _ONLY_FIT else [], criterion.reason
    if others:
        criterion, ours, theirs = difference(others[0])
        spread = spreads(search.shape, search.state.policy)
        policy, fewest = ("spread", "most") if spread else ("binpack", "fewest")
        reason = criterion.reason.format(
            other=others[0].name, ours=ours, theirs=theirs, policy=policy, fewest=fewest
        )
    return {
        "nodes": count_nodes(search),
        "decided_by": criterion.name,
        "message": f"{chosen.name} was chosen because {reason}",
        "options": [option(chosen), *(option(each, difference(each)[0].name) for each in others)],
    }


def _card_choice(
    state: ClusterState, node: NodeState, shape: Shape, recorded: Seat, view: View
) -> Fields:
    """The `cards` and `card_message` of a placement."""
    policy = state.policy
    if node.object is None or not (shape.wants_gpus or recorded.claims):
        return {}
    if recorded.claims and not recorded.cards:
        return _device_choice(node, recorded.claims, view)
    scores = None
    if node.dialect == "hami" and shape.card_count:
        # Each container is scored apart. This is the first to choose.
        ask = min(shape.containers, key=lambda each: each.passing)
        scores = card_scores(node.cards, node.card_loads(view), ask, shape.card_rules, policy)
    free = node.free_per_card(view)
    cards = [
        CardOption(
            card=row,
            chosen=row.index in recorded.cards,
            free_milli=None if shape.slices else max(0, free[row.index]),
            score=scores[row.index] / SCORE_SCALE if scores else None,
        )
        for row in node_row(node, node.object).cards[: node.card_count]
    ]
    message = _card_rule(state, node, shape)
    if instances := [each.instance for each in recorded.portions or () if each.instance]:
        given = spell_instances(dict.fromkeys(instances))
        message = f"{message}. The smallest MIG profile with enough memory and room gave {given}"
    return {"cards": cards, "card_message": message}


def _device_choice(node: NodeState, claims: Sequence[ClaimAllocation], view: View) -> Fields:
    results = [device for each in claims for device in each.devices]
    chosen, free = {index for index, _, _ in card_parts(node, results)}, node.available(view)
    cards = [
        CardOption(card=row, chosen=row.index in chosen, free_milli=milli)
        for row, milli in zip(card_rows(node), free.dra_cards, strict=False)
    ]
    given = "; ".join(f"{each.claim} has {spell_devices([each])}" for each in claims)
    rule = "A claim keeps its devices, or takes the smallest free ones that match, in order"
    return {"cards": cards, "card_message": f"{rule}: {given}"}


def _card_rule(state: ClusterState, node: NodeState, shape: Shape) -> str | None:
    """None for whole cards, which are alike, and which the kubelet picks."""
    policy = state.policy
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
    if shape.is_fraction and shape.card_count == 1 and state.value_model:
        return "value takes the card that loses the least worth to later pods"
    if shape.is_fraction:
        name, which = (
            ("spread", "emptiest") if policy.placement == "spread" else ("binpack", "fullest")
        )
        return f"{name} takes the {which} card that fits, then the lowest index"
    return None


def explain_eviction(state: ClusterState, decision: Decision, note: Note) -> Eviction:
    """The state is that at the decision's basis."""
    decided, step, pod = note.decided, note.step, state.pods[note.pod]
    assert decided is not None
    assert isinstance(step, Evict)
    group, outcome = decision.groups[decided.position], note.outcome
    with trial_cycle(state) as cycle:
        _replay(cycle, decision.groups[: decided.position])
        common = common_fields(cycle, pod)
        if step.rule == "negative_priority":
            message = f"Preempted by job {job_title(group.job)}: another scheduler placed it, with"
            message += f" the negative priority {pod.priority}"
            reasons = {"rule": "priority", "message": message, "for_job": job_title(group.job)}
        elif step.rule == "stale_gang":
            reasons = _stale(cycle, job_of(pod)) | {"for_job": job_title(group.job)}
            reasons["message"] += f". Job {job_title(group.job)} was waiting for its resources"
        elif step.reservation:
            message = f"Reservation {step.reservation} had started, and the pod had been placed"
            message += " as a last resort, to run only until then"
            reasons = {"rule": "reservation", "message": message}
        elif group.action == "evict_stale":
            reasons = _stale(cycle, job_of(pod))
        else:
            reasons = _for_another(cycle, decision, group, job_of(pod), step)
    return Eviction(
        **common,
        **reasons,
        offset=decided.offset,
        uid=pod.uid,
        node=pod.node,
        action=group.action_for(step),
        outcome="open" if not outcome else "evicted" if outcome.event == "evicted" else "failed",
        victims=tuple(sorted(each.pod for each in group.steps if isinstance(each, Evict))),
        moved_to=step.move_to.node if step.move_to else None,
    )


def _stale(cycle: Cycle, job: Job) -> Fields:
    state, since_ms = cycle.state, job.stale_since_ms
    placed, minimum = len(list(job.placed())), job.minimum
    stale_ms = 0 if since_ms is None else state.now_ms - since_ms
    return {
        "rule": "stale_gang",
        "message": f"Job {job.spec.title} had been below its minimum for {stale_ms // 1000} s, "
        f"with {placed} of {minimum} pods, and a gang is allowed "
        f"{cycle.stale_grace_ms(job) // 1000} s",
    }


def _for_another(
    cycle: Cycle, decision: Decision, group: Group, victim: Job, step: Evict
) -> Fields:
    job, title = cycle.state.job_index.jobs.get(group.job), job_title(group.job)
    leaf = cycle.tree.leaf(job.spec.queue) if job else None
    victims_leaf = cycle.tree.charged_for(victim)
    unknown = {"rule": "unknown", "message": f"Evicted for job {title} ({group.action})"}
    if not (job and leaf and victims_leaf and group.action in _RULES):
        return unknown | {"for_job": title}
    own = (cycle.state.pods[each.pod] for each in filter(_is_preempted, group.steps))
    attempt = Attempt(job, cycle.batch_of(job), leaf)
    preemptor = Preemptor(cycle, attempt, total(pod.charge for pod in own))
    rule = _RULES[group.action_for(step)](preemptor)
    started_ms = victim.running_since_ms
    fields: Fields = {
        "for_job": title,
        "for_queue": leaf.name,
        "for_priority": job.spec.priority,
        "wanted": share(rule.wanted),
        "ran_ms": None if started_ms is None else cycle.state.now_ms - started_ms,
    }
    # Format 1 did not record the rule.
    borrowed = victim.backfill_for == group.job and group.action != "consolidate"
    if step.rule == "backfill" or (borrowed and decision.version == 1):
        message = f"It was backfilled on nodes set aside for job {title}, which could now start"
        return fields | {"rule": "backfill", "message": message}
    if step.rule == "time_limit":
        limit_s = (cycle.state.pods[step.pod].annotated_limit_ms or 0) // 1000
        message = f"It had overrun its time limit of {limit_s:,} s, and was delaying job {title}"
        return fields | {"rule": "time_limit", "message": message}
    fields["min_runtime_ms"] = rule.min_runtime_ms(victims_leaf)
    if step.move_to:
        message = f"Evicted to make room for job {title}, and to restart on {step.move_to.node}"
        return fields | {"rule": "move", "message": message}
    if isinstance(rule, Reclaim):
        return fields | unknown | _reclaimed(rule, group, victim, victims_leaf)
    return fields | {
        "rule": "priority",
        "message": f"Preempted by job {title} of the same queue, whose priority of "
        f"{job.spec.priority} is above its {victim.spec.priority}",
    }


def _is_preempted(step: Step) -> TypeGuard[Evict]:
    """Whether it takes from the job's own queue, in a group that also reclaims."""
    return isinstance(step, Evict) and step.rule == "preempt" and not step.move_to


def _reclaimed(rule: Reclaim, group: Group, victim: Job, victims_leaf: QueueShares) -> Fields:
    taker, giver = rule.sides(victims_leaf)
    had, claim, gave_from = taker.allocated, rule.preemptor.claim[taker], giver.allocated
    _replay_evictions(rule.cycle, group)
    evicted = {step.pod for step in group.steps if isinstance(step, Evict)}
    lost = total(pod.charge for key, pod in victim.pods.items() if key in evicted)
    fields: Fields = {
        "taker": _queue_figures(taker, had, claim),
        "giver": _queue_figures(giver, gave_from, giver.allocated),
    }
    # A queue may be taken below its fair share, down to its quota, only for another's quota.
    by_quota = within_share(rule.wanted, claim, taker.deserved) and within_share(
        lost, plus(giver.allocated, lost), giver.allocatable
    )
    bound, due = giver.allocatable, taker.fair_share
    if by_quota:
        bound, due = giver.deserved, taker.deserved
    index = next((i for i, amount in enumerate(gave_from.basic) if amount > bound.basic[i]), None)
    if index is None:
        return fields

    def spelled(amounts: Resources) -> str:
        unlimited = getattr(share(amounts), RESOURCES[index]) < 0
        return "unlimited" if unlimited else queue_amount(RESOURCES[index], amounts.basic[index])

    name = "quota" if by_quota else "fair share"
    return fields | {
        "rule": "over_quota" if by_quota else "over_fair_share",
        "message": f'Reclaimed for job {rule.preemptor.job.spec.title}: queue "{giver.name}" had '
        f"{spelled(gave_from)} {RESOURCES[index]}, above its {name} of {spelled(bound)}. With the "
        f'job, queue "{taker.name}" would have {spelled(claim)}, of a {name} of {spelled(due)}',
    }


def _queue_figures(queue: QueueShares, before: Resources, after: Resources) -> QueueFigures:
    return QueueFigures(
        queue=queue.name,
        before=share(before),
        after=share(after),
        deserved=share(queue.deserved),
        fair_share=share(queue.fair_share),
        allocatable=share(queue.allocatable),
    )


def trial_cycle(state: ClusterState) -> AbstractContextManager[Cycle]:
    return open_cycle(state, queue_tree(state))


def _replay(cycle: Cycle, groups: Iterable[Group]) -> None:
    """Even those that the fold went on to refuse, since the allocator counted on them."""
    for group in groups:
        _replay_releases(cycle, group)
        _replay_evictions(cycle, group)
        for pod, recorded in _placements_in(cycle.state, group).items():
            _book(cycle, pod, recorded)


def _replay_releases(cycle: Cycle, group: Group) -> None:
    for step in group.steps:
        if isinstance(step, Release) and (pod := pod_of(cycle.state, step)) and pod.nominated:
            cycle.trial.release(pod)


def _replay_evictions(cycle: Cycle, group: Group) -> None:
    for step in group.steps:
        if isinstance(step, Evict) and (pod := pod_of(cycle.state, step)) and pod.node:
            cycle.trial.set_evicted(pod, True)
            if step.move_to:
                _book(cycle, pod.replacement(), step.move_to)


def _placements_in(state: ClusterState, group: Group) -> dict[PodState, Bind | Hold]:
    return {
        pod: step
        for step in group.steps
        if isinstance(step, Bind | Hold) and (pod := pod_of(state, step))
    }


def _book(cycle: Cycle, pod: PodState, recorded: Seat) -> None:
    node = cycle.state.nodes[recorded.node]
    volumes = recorded.volumes if isinstance(recorded, Bind) else None
    placement = NodePlacement(node, devices_at(node, pod.shape, recorded), volumes or ())
    cycle.trial.book(pod, placement, nominated=not isinstance(recorded, Bind))


def common_fields(cycle: Cycle, pod: PodState) -> Fields:
    """The fields that every `Finding` has, with the queues' figures as they stand in the trial."""
    state, spec = cycle.state, pod.job and pod.job.spec
    rows = queue_rows(state, cycle.tree)
    path = [spec.queue] if spec else []
    if spec and (shares := cycle.tree.queues.get(spec.queue)):
        path = [queue.name for queue in shares.path]
    return {
        "pod": pod.key,
        "job": spec.title if spec else pod.key,
        "priority": spec.priority if spec else pod.priority,
        "basis_offset": state.chain.offset,
        "time_ms": state.now_ms,
        "queues": [rows[name] for name in path if name in rows],
    }


def count_nodes(search: NodeSearch) -> NodeCount:
    failed = tuple(Failure(**dict(each), message=cause_wording(each)) for each in search.causes())
    total = int(search.columns.facts.labels.present.sum())
    return NodeCount(total=total, fitting=len(search.feasible_rows()), failed=failed)
