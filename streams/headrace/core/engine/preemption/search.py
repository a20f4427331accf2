"""One job's search for victims under one rule. It evicts nobody unless the whole batch fits.

For each pod it takes candidates in order until some node will do. Among many candidates that can
take very long, so there the walk soon gives way to a `NodeRanking`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.gang_placement import GangPlacer
from headrace.core.engine.limits import PLACEMENT_EFFORT, POD_EFFORT
from headrace.core.engine.placement.search import (
    ANYWHERE,
    Area,
    NodeSearch,
    fits_any_node,
    placement_on,
)
from headrace.core.engine.preemption.candidates import Candidates, RunningJobs, Unit
from headrace.core.engine.preemption.node_ranking import CandidateColumns, NodeRanking
from headrace.core.engine.preemption.reprieve import Reprieve
from headrace.core.engine.preemption.rules import Rule, may_move
from headrace.core.engine.preemption.unprotected import Unprotected
from headrace.core.engine.preemption.victims import Victim, VictimJobs
from headrace.core.engine.starvation import KeptNodes
from headrace.core.ledger.devices.partitioning import empties_other_cards
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, plus, total, within
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.node_filters import Domains
from headrace.core.projections.pod_batches import Batch, bulk

# Up to this many possible victims, a search walks them all.
MAX_PODS_TO_WALK = 512

# Nodes that could be cleared only by moving pods, and then could not, for one job and action.
MAX_FAILED_MOVES = 32
# Ranked nodes that fail in a row. Past this many, ever more are skipped, to sample the rest.
MAX_FAILED_NODES = 32

# For one reclaim. Each leaves out the first victim of the one before.
MAX_ATTEMPTS = 4
# An attempt is never cut short, but none follows once the search has cost this much.
MAX_EFFORT_FOR_RETRY = 50_000
# Jobs in a row that could not go for a limit's sake, where there are too many to try them all.
MAX_FAILED_FOR_LIMIT = 64


class SharedCandidates:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self.running = cycle, RunningJobs(cycle)
        self.unprotected = Unprotected(cycle)
        self._candidate_columns: CandidateColumns | None = None
        self._walked_in_vain: set[tuple[str, Shape]] = set()
        """By action. Later searches for these shapes do not walk at all."""

    def finds_nobody(self, rule: Rule) -> bool:
        """A cheap test, which spares the sorting of all running jobs."""
        if rule.action == "consolidate" or self.unprotected.open_to(rule):
            return False
        leaves = [leaf for leaf in rule.leaves() if self.running.has_outranked(leaf, rule)]
        self._cycle.effort += POD_EFFORT * len(leaves)
        many = sum(map(self.running.job_count, leaves)) > MAX_PODS_TO_WALK
        return not leaves or (many and not any(map(rule.is_promising, leaves)))

    def ranking(self, rule: Rule, candidates: Candidates) -> NodeRanking | None:
        # A walk over victims that can only be moved is short already.
        if rule.action == "consolidate" or candidates.pod_count <= MAX_PODS_TO_WALK:
            return None
        return NodeRanking(rule, candidates, self._build_columns, self._walked_in_vain)

    def _build_columns(self) -> CandidateColumns:
        """Once, and before the trial holds any part of the search that asks for it."""
        if self._candidate_columns is None:
            self._candidate_columns = CandidateColumns(self._cycle, self.running)
        return self._candidate_columns

    def note_success(self, job: Job, victims: list[Victim]) -> None:
        for victim in victims:
            self.running.drop_stopped(job_of(victim.pod))
            self.unprotected.strike_off(job_of(victim.pod))
        self.running.add(job)
        if self._candidate_columns:
            self._candidate_columns.strike_off(victims)


@dataclass(slots=True)
class _Scan:
    """How far the victims have been walked for one shape in one area."""

    shape: Shape
    area: Area
    units: Iterator[Unit]
    offered: dict[NodeState, list[PodState]] = field(default_factory=dict)
    untried: list[NodeState] = field(default_factory=list)
    """Nodes with victims newly found, the next one last."""
    walked_in_vain: int = 0
    """Pods, since the last placement."""
    ranked: Iterator[tuple[NodeState, Batch]] | None = None
    """Set once the walk has been given up."""


class EvictingPlacer:
    """A `PodPlacer` that evicts. One walk serves all alike pods, so a gang costs its victims."""

    # Nobody is evicted for a mere preference.
    honours_preferences = False

    def __init__(
        self,
        rule: Rule,
        candidates: Candidates,
        victim_jobs: VictimJobs,
        ranking: NodeRanking | None,
    ) -> None:
        self._rule, self._candidates, self._victim_jobs = rule, candidates, victim_jobs
        self._cycle, self._victim_pods = rule.cycle, victim_jobs.victim_pods
        self._ranking = ranking
        self._scan: _Scan | None = None
        self._failed_moves = self._failed_nodes = 0
        self.areas: dict[str, Area] = {}
        """Where each pod of the batch was allowed to go."""

    def place_pod(self, pod: PodState, area: Area) -> bool:
        self._cycle.effort += PLACEMENT_EFFORT
        self.areas[pod.key] = area = self._cycle.charges.narrow(
            area, pod, self._rule.gpu_allowance()
        )
        if placement := NodeSearch(self._cycle.state, pod, View.LATER, area).best():
            self._cycle.trial.book(pod, placement, nominated=True)
            return True
        scan = self._scan
        if scan is None or scan.shape is not pod.shape or scan.area is not area:
            scan = self._scan = _Scan(pod.shape, area, iter(self._candidates))
        self._failed_nodes = scan.walked_in_vain = 0
        while scan.untried or self._offer_more(scan) or self._offer_node(scan, pod):
            # A node that has served one pod is tried first for the next.
            if self._clear(pod, scan.untried[-1], scan.offered[scan.untried[-1]]):
                return True
            scan.untried.pop()
        self._scan = None
        return False

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterator[int]:
        """In the order in which the candidates make them large enough."""
        state, wanted = self._cycle.state, bulk(pods)
        facts, rows = state.columns.facts, state.allocations.rows
        usable = facts.admitting_any({pod.shape for pod in pods})
        usable = usable & domains.labelled & (True if area.nodes is None else area.nodes)
        room: dict[int, Resources] = {}
        self._cycle.effort += POD_EFFORT * int(usable.sum())
        for row in np.flatnonzero(usable).tolist():
            domain = int(domains.of_row[row])
            room[domain] = plus(room.get(domain, NOTHING), rows[row].free_amounts(View.LATER))
        names = list(domains.ids)
        for domain in sorted(
            (d for d in room if within(wanted, room[d])), key=lambda d: str(names[d])
        ):
            del room[domain]
            yield domain
        if self._ranking:
            yield from self._ranking.domains(domains, usable, wanted, room)
            return
        for unit in self._candidates:
            for victim in filter(self._is_in_place, unit.pods):
                row = self._cycle.trial.placement_of(victim).node.row
                if usable[row] and (domain := int(domains.of_row[row])) in room:
                    room[domain] = plus(room[domain], victim.frees)
                    if within(wanted, room[domain]):
                        del room[domain]
                        yield domain

    def _offer_more(self, scan: _Scan) -> bool:
        admitted = self._cycle.state.columns.facts.admission(scan.shape).passes
        by_name = self._cycle.state.nodes
        while self._walks_on(scan) and (unit := next(scan.units, None)):
            self._cycle.effort += POD_EFFORT * len(unit.pods)
            scan.walked_in_vain += len(unit.pods)
            nodes: dict[str, NodeState] = {}
            for victim in filter(self._is_in_place, unit.pods):
                node = by_name[victim.node or ""]
                if admitted[node.row] and scan.area.includes(node):
                    scan.offered.setdefault(node, []).append(victim)
                    nodes[node.name] = node
            if nodes:
                scan.untried = [nodes[name] for name in sorted(nodes, reverse=True)]
                return True
        return False

    def _walks_on(self, scan: _Scan) -> bool:
        return self._ranking is None or (
            scan.ranked is None and scan.walked_in_vain < self._ranking.patience(scan.shape)
        )

    def _offer_node(self, scan: _Scan, pod: PodState) -> bool:
        if self._ranking is None:
            return False
        if scan.ranked is None:
            scan.ranked, self._failed_nodes = self._ranking.nodes(pod, scan.area), 0
        skipped = max(0, self._failed_nodes - MAX_FAILED_NODES) ** 2
        if found := next(islice(scan.ranked, skipped, None), None):
            node, victims = found
            scan.offered[node] = list(dict.fromkeys([*scan.offered.get(node, ()), *victims]))
            scan.untried = [node]
        return found is not None

    def _clear(self, pod: PodState, node: NodeState, offered: list[PodState]) -> bool:
        self._cycle.effort += POD_EFFORT * len(offered)
        if not _could_make_room(pod, node, offered):
            return False
        removable = [victim for victim in offered if self._is_removable(victim, node)]
        if not removable or not _could_make_room(pod, node, removable):
            return False
        trial = self._cycle.trial
        savepoint = trial.savepoint()
        jobs = self._make_way(pod, node, removable)
        if jobs is not None and self._settle(jobs):
            if jobs and self._victim_jobs.first_to_pay is None:
                self._victim_jobs.first_to_pay = jobs[0]
            return True
        trial.roll_back(savepoint)
        self._failed_nodes += 1
        return False

    def _make_way(
        self, pod: PodState, node: NodeState, removable: list[PodState]
    ) -> list[Job] | None:
        """Place the pod at the cost of as few of these as will do. Return the jobs that pay."""
        state, trial, victim_pods = self._cycle.state, self._cycle.trial, self._victim_pods
        # Last found, first reprieved; but before them, those whose loss would not be allowed.
        spare_last = sorted(removable, key=lambda victim: not self._may_lose(job_of(victim)))
        victims = [victim_pods.remove(victim) for victim in reversed(spare_last)]
        if not placement_on(state, pod, node, View.LATER):
            return None
        jobs: dict[Job, None] = {}
        lost_milli: list[int] = []
        while victims:
            breaching = (v for v in victims if self._cycle.disruptions.is_breached(v.pod))
            victims.remove(victim := next(breaching, victims[0]))
            savepoint = trial.savepoint()
            victim_pods.put_back(victim)
            if not placement_on(state, pod, node, View.LATER):
                trial.roll_back(savepoint)
                jobs[job := job_of(victim.pod)] = None
                if job not in self._candidates.unprotected:
                    lost_milli.append(victim.home.allocation.charge)
        placement = placement_on(state, pod, node, View.LATER)
        assert placement is not None
        trial.book(pod, placement, nominated=True)
        if empties_other_cards(node, placement.allocation.charge, lost_milli):
            self._victim_jobs.objection = self._victim_jobs.objection or (
                f"Clearing a card of {node.name} would take {len(lost_milli)} pods, "
                "since its agent does not say which of them are on which card"
            )
            return None
        return list(jobs)

    def _settle(self, jobs: list[Job]) -> bool:
        """Whether these jobs may lose their displaced pods or, failing that, can move them."""
        victim_jobs, trial = self._victim_jobs, self._cycle.trial
        savepoint = trial.savepoint()
        if all(map(victim_jobs.evict_whole, jobs)) and victim_jobs.acceptable(jobs):
            return True
        trial.roll_back(savepoint)
        if self._failed_moves >= MAX_FAILED_MOVES:
            return False
        for job in jobs:
            victim_jobs.move_elsewhere(job)
        if all(map(victim_jobs.evict_whole, jobs)) and victim_jobs.acceptable(jobs):
            return True
        self._failed_moves += 1
        return False

    def _is_in_place(self, pod: PodState) -> bool:
        return pod.node is not None and not pod.leaving and pod not in self._victim_pods

    def _is_removable(self, pod: PodState, node: NodeState) -> bool:
        if pod.node != node.name or not self._is_in_place(pod):
            return False
        job = job_of(pod)
        if job in self._victim_jobs.passed_over:
            return False
        if job not in self._candidates.unprotected and self._rule.leaves_alone(job):
            return False
        if self._victim_pods.is_immune(pod):
            self._victim_jobs.note_immunity(pod)
            return False
        may_go = self._may_lose(job) or (
            self._failed_moves < MAX_FAILED_MOVES
            and may_move(self._cycle, pod)
            and fits_any_node(self._cycle.state, pod.shape, View.LATER)
        )
        if may_go and self._cycle.disruptions.shields(pod):
            self._victim_jobs.note_budget(pod)
            return False
        return may_go

    def _may_lose(self, job: Job) -> bool:
        leaf = self._cycle.tree.charged_for(job)
        return job in self._candidates.unprotected or (
            leaf is not None and self._rule.may_take_from(leaf, job)
        )


def _could_make_room(pod: PodState, node: NodeState, victims: list[PodState]) -> bool:
    """A cheap test that rules out most nodes."""
    freed = total(victim.frees for victim in victims)
    return within(pod.shape.bulk, plus(node.free_amounts(View.LATER), freed))


class VictimSearch:
    def __init__(self, rule: Rule, shared: SharedCandidates, kept_nodes: KeptNodes | None) -> None:
        self._rule, self._cycle = rule, rule.cycle
        self._area = kept_nodes.outside(rule.job) if kept_nodes else ANYWHERE
        self._candidates = Candidates(rule, shared.running, shared.unprotected.open_to(rule))
        self._shared, self._ranking = shared, shared.ranking(rule, self._candidates)
        self._victim_jobs = VictimJobs(rule, self._candidates, kept_nodes)
        self._victim_pods = self._victim_jobs.victim_pods

    def solve(self) -> bool:
        """On success the trial holds the result, for the caller to `record` or take back."""
        savepoint, victim_jobs = self._cycle.trial.savepoint(), self._victim_jobs
        last_retry_at = self._cycle.effort + MAX_EFFORT_FOR_RETRY
        for _ in range(MAX_ATTEMPTS if self._ranking or any(self._candidates) else 0):
            if self._attempt():
                return True
            self._cycle.trial.roll_back(savepoint)
            # A small victim may have used up all that its queue can lose, where a larger would do.
            if victim_jobs.first_to_pay is None or self._rule.action != "reclaim":
                break
            if self._cycle.effort > last_retry_at:
                break
            victim_jobs.passed_over.add(victim_jobs.first_to_pay)
            victim_jobs.first_to_pay = None
        self._explain_failure()
        return False

    def _attempt(self) -> bool:
        rule, victim_jobs = self._rule, self._victim_jobs
        clearing = EvictingPlacer(rule, self._candidates, victim_jobs, self._ranking)
        if rule.is_capped and not self._get_within_limits():
            return False
        if not GangPlacer(self._cycle, rule.job, clearing).place(rule.batch, self._area):
            return False
        Reprieve(rule, victim_jobs, clearing.areas).run()
        jobs = [job for job, victims in self._victim_pods.by_job.items() if victims]
        return victim_jobs.acceptable(jobs)

    def _get_within_limits(self) -> bool:
        rule, victim_jobs, trial = self._rule, self._victim_jobs, self._cycle.trial
        failed = 0
        for job, pods in self._ranking.for_limits() if self._ranking else self._candidates:
            found = rule.excess(rule.wanted)
            if found is None or (self._ranking and failed == MAX_FAILED_FOR_LIMIT):
                break
            leaf = self._cycle.tree.charged_for(job)
            pods = [pod for pod in pods if pod not in self._victim_pods]
            helps = leaf and found.queue in leaf.path
            helps = helps and not (found.of_quota and job.spec.preemptible)
            if helps and any(pod.amounts[found.resource] for pod in pods):
                savepoint = trial.savepoint()
                if not any(map(self._victim_pods.is_immune, pods)):
                    for pod in pods:
                        self._victim_pods.remove(pod)
                if victim_jobs.evict_whole(job) and victim_jobs.acceptable([job]):
                    failed = 0
                else:
                    failed += 1
                    trial.roll_back(savepoint)
        return victim_jobs.within_limits()

    def record(self) -> bool:
        cycle, rule = self._cycle, self._rule
        victims = list(self._victim_pods)
        unstarted = [victim for victim in victims if not victim.running]
        # What else those jobs were given in this cycle now stands or falls with this group.
        jobs = dict.fromkeys(job_of(victim.pod) for victim in victims)
        moved = [victim.pod for victim in unstarted if not victim.lost]
        siblings = {job: [pod for pod in job.placed() if pod.key in cycle.fresh] for job in jobs}
        for job, pods in siblings.items():
            cycle.wait_together(job, pods)
        placed = {pod.key: pod for pods in (rule.batch, moved, *siblings.values()) for pod in pods}
        rules = {job: self._candidates.unprotected.get(job) for job in jobs}
        recorded = cycle.record(
            "evict_stale" if set(rules.values()) == {"stale_gang"} else rule.action,
            rule.job,
            released=[v.pod for v in unstarted if v.was_nominated and v.pod.key not in cycle.fresh],
            evicted=[(v.pod, None if v.lost else v.successor) for v in victims if v.running],
            placed=list(placed.values()),
        )
        if recorded:
            cycle.victim_rules.update((job, each) for job, each in rules.items() if each)
            cycle.settled.update(map(job_of, (*rule.batch, *moved)))
            self._shared.note_success(rule.job, victims)
        return recorded

    def _explain_failure(self) -> None:
        note, until_ms = self._victim_jobs.objection, self._candidates.protected_until_ms
        if until_ms is not None:
            self._cycle.wake_at(until_ms)
            if self._rule.action != "consolidate":
                note = note or "Some jobs that could make room are within their minimum runtime"
        if note:
            self._cycle.notes.setdefault(self._rule.job.spec.id, note)
