"""The victim search: one job's batch, under any set of rules. It evicts nobody unless all fits.

A greedy pass gives each pod its cheapest victims. Unless nothing could cost less, a second pass
backtracks, and leaves every branch that cannot beat the best so far. Both are repeated with fewer
candidates while a queue could lose lower priorities instead. Last comes the reprieve.
"""

from bisect import bisect_left
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.decision_draft import Eviction
from headrace.core.engine.gang_placement import GangPlacer
from headrace.core.engine.placement.affinity_and_spread import conflicts_of
from headrace.core.engine.placement.search import Area, NodePlacement
from headrace.core.engine.preemption.candidate_nodes import Estimates
from headrace.core.engine.preemption.candidates import Candidates, Pool
from headrace.core.engine.preemption.losses import Losses
from headrace.core.engine.preemption.queue_limits import QueueLimits
from headrace.core.engine.preemption.rules import RuleSet
from headrace.core.engine.preemption.running_jobs import is_daemon
from headrace.core.engine.preemption.victim_placer import VictimPlacer
from headrace.core.engine.preemption.victims import Victim, Victims
from headrace.core.engine.reservations import lasting_first
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, SEARCH_EFFORT
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import within
from headrace.core.projections.jobs import Job, JobOrder, job_of
from headrace.core.projections.node_filters import Mask

# For a pass that backtracks: while it has no placement, and once it has one.
MAX_EFFORT_TO_FIND = 20_000
MAX_EFFORT_TO_IMPROVE = 10_000
# A greedy pass is never cut short, but no other begins once the search has cost this much.
MAX_SEARCH_EFFORT = 100_000
# Up to this size a reprieve also places the batch afresh, in case it fits some other way.
MAX_REPACKED_PODS = 16
# Of the pods that are in the way and protected. They serve only to say why nobody is evicted.
MAX_OBJECTING_PODS = 16


class _Plan(NamedTuple):
    cost: tuple[int, ...]
    victims: list[PodState]
    moves: list[tuple[PodState, PodState, NodePlacement]]
    """A victim, its successor, and where that goes."""
    placed: dict[PodState, tuple[NodePlacement, Area]]


class VictimSearch:
    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._preemptor = rules, rules.preemptor
        self._cycle, self._trial = rules.cycle, rules.cycle.trial
        self._cycle.effort += SEARCH_EFFORT + rules.naming_effort
        self.victims = Victims(rules.cycle)
        self._candidates = Candidates(rules, self.victims)
        self._losses = Losses(rules, self.victims, self._candidates)
        self._limits = QueueLimits(rules.preemptor, self._candidates, self._losses)
        self._savepoint = self._trial.savepoint()
        self._last_effort = self._cycle.effort + MAX_SEARCH_EFFORT
        self._held: _Plan | None = None
        """The one that the trial holds."""

    def solve(self) -> bool:
        """On success the trial holds the result, for the caller to `record` or take back."""
        cycle, job, batch = self._cycle, self._preemptor.job, self._preemptor.batch
        whole, pods = cycle.area_for(job), np.zeros_like(self._candidates.named)
        reserves = cycle.state.catalog.reservations
        for area in list(lasting_first(cycle.state, batch, whole, True)) if reserves else [whole]:
            for pods in self._candidates.pools():
                if (plan := self._in_order(pods, area)) and self._reprieve(plan):
                    return True
                self._hold(None)
                if cycle.effort > self._last_effort:
                    break
        self._say_why_not(pods, whole)
        return False

    def record(self) -> bool:
        cycle, preemptor, victims = self._cycle, self._preemptor, list(self.victims)
        unstarted = [victim for victim in victims if not victim.running]
        moved = [victim.pod for victim in unstarted if not victim.lost]
        placed = [*preemptor.batch, *moved]
        jobs = dict.fromkeys(job_of(victim.pod) for victim in victims)
        names = {job: self._rules.name_for(job) for job in jobs}
        for job in jobs:
            # What else it was given in this cycle now stands or falls with this group.
            siblings = [pod for pod in job.placed() if pod.key in cycle.assumed]
            cycle.wait_together(job, siblings)
            placed += siblings
        recorded = cycle.draft.record(
            "evict_stale" if set(names.values()) == {"stale_gang"} else self._rules.action,
            preemptor.job,
            released=[
                v.pod for v in unstarted if v.was_nominated and v.pod.key not in cycle.assumed
            ],
            evicted=[
                Eviction(v.pod, None if v.lost else v.successor, names[job_of(v.pod)])
                for v in victims
                if v.running
            ],
            placed=list(dict.fromkeys(placed)),
        )
        if recorded:
            cycle.immune.update(gainers := set(map(job_of, (*preemptor.batch, *moved))))
            self._rules.running.note_preemption([victim.pod for victim in victims], gainers)
        return recorded

    def _in_order(self, pods: Mask, area: Area) -> _Plan | None:
        """The cheapest plan in which no queue could lose lower priorities instead."""
        columns, settled = self._candidates.columns, set[int]()
        counted = columns.has_started & ~self._candidates.named
        plan = self._cheapest(pods, area)
        while plan and (unsettled := sorted((tops := self._tops(plan)).keys() - settled)):
            settled.add(leaf := unsettled[0])
            its = counted & (columns.leaf == leaf)
            if not (lower := pods & its & (columns.priority < tops[leaf])).any():
                continue
            ceilings = np.full(len(columns.leaves) + 1, np.iinfo(np.int64).min)
            ceilings[list(tops)] = list(tops.values())
            others = pods & ~its & (~counted | (columns.priority <= ceilings[columns.leaf]))

            @cache
            def up_to(
                level: int, leaf: int = leaf, own: Mask = lower, rest: Mask = others
            ) -> _Plan | None:
                if self._cycle.effort > self._last_effort:
                    return None
                found = self._cheapest(rest | own & (columns.priority <= level), area)
                takes_none = found and leaf not in (its := self._tops(found)) and its
                return None if takes_none else found

            levels = np.unique(columns.priority[lower]).tolist()
            if up_to(levels[-1]):
                level = levels[bisect_left(levels, True, key=lambda each: bool(up_to(each)))]
                plan, pods = up_to(level), pods & ~(its & (columns.priority > level))
                if (pods & ~its & ~others).any() and self._cycle.effort <= self._last_effort:
                    plan = self._cheapest(pods, area) or plan
        return plan

    def _tops(self, plan: _Plan) -> dict[int, int]:
        """By leaf, the highest priority that loses work."""
        columns, tops = self._candidates.columns, dict[int, int]()
        at = np.array(columns.positions(plan.victims), np.intp)
        at = at[columns.has_started[at] & ~self._candidates.named[at]]
        for leaf, priority in zip(
            columns.leaf[at].tolist(), columns.priority[at].tolist(), strict=True
        ):
            tops[leaf] = max(priority, tops.get(leaf, priority))
        return tops

    def _cheapest(self, pods: Mask, area: Area) -> _Plan | None:
        self._hold(None)
        if not self._could_do(pods, area):
            return None
        cycle, preemptor, pool = self._cycle, self._preemptor, self._candidates.draw_up(pods)
        began, greedy = cycle.effort, self._placer(pool)
        is_confined = any(part.confinement for part in preemptor.job.spec.layout.parts())
        least = max(greedy.least_gpus(area), self._limits.least_gpus(pool))
        is_plain = len(preemptor.batch) == 1 and not preemptor.is_capped
        # Among domains that cost as many GPUs, one may still lose less.
        best = self._pass(
            greedy, pool, area, None, -1 if is_confined else None if is_plain else least
        )
        steps = MAX_EFFORT_TO_IMPROVE if best else MAX_EFFORT_TO_FIND
        if self._held or not greedy.has_placed or (best and best.cost[0] <= least):
            return best
        if cycle.effort - began > steps or cycle.effort > self._last_effort:
            return best
        placer = self._placer(pool)
        placer.is_greedy, placer.last_effort = False, cycle.effort + steps
        return self._pass(placer, pool, area, best, least)

    def _placer(self, pool: Pool) -> VictimPlacer:
        self._losses.failed_moves = 0
        placer = VictimPlacer(self._rules, self.victims, self._candidates, self._losses, pool)
        placer.last_effort = max(self._last_effort, self._cycle.effort + MAX_EFFORT_TO_FIND)
        return placer

    def _pass(
        self, placer: VictimPlacer, pool: Pool, area: Area, best: _Plan | None, enough: int | None
    ) -> _Plan | None:
        """It stops, and leaves the plan in the trial, at one that costs only `enough` GPUs."""
        cycle, trial, preemptor = self._cycle, self._trial, self._preemptor
        if best:
            placer.most_gpus = best.cost[0] - 1
        # Where a pod may go then depends on what its queue has left.
        if preemptor.charge_varies and not self._limits.meet(pool.pods):
            trial.roll_back(self._savepoint)
            return best
        for _ in GangPlacer(cycle, preemptor.job, placer).placements(preemptor.batch, area):
            savepoint = trial.savepoint()
            if (plan := self._complete(placer, pool)) and (best is None or plan.cost < best.cost):
                best = plan
                if enough is None or plan.cost[0] <= enough:
                    self._held = plan
                    return plan
                placer.most_gpus = plan.cost[0] - (not placer.is_greedy)
                placer.last_effort = min(placer.last_effort, cycle.effort + MAX_EFFORT_TO_IMPROVE)
            trial.roll_back(savepoint)
        trial.roll_back(self._savepoint)
        return best

    def _complete(self, placer: VictimPlacer, pool: Pool) -> _Plan | None:
        """Of the batch that the trial holds, if all is then allowed."""
        trial, victims = self._trial, self.victims
        if not (self._limits.meet(pool.pods) and self._losses.all_allowed()):
            return None
        batch = list(placer.areas)
        # A later victim may be a pod that an earlier one needed near it, or that evened its spread.
        if placer.by_labels and not victims.put_back_among([], batch, self._cycle.place_on):
            return None
        taken = [victim for pods in victims.by_job.values() for victim in pods.values()]
        pods = [victim.pod for victim in taken]
        moved = ((v.pod, v.successor) for v in taken if v.successor and not v.lost)
        return _Plan(
            pool.costs.total(self._candidates.columns.positions(pods)),
            pods,
            [(pod, successor, trial.placement_of(successor)) for pod, successor in moved],
            {pod: (trial.placement_of(pod), placer.areas[pod]) for pod in batch},
        )

    def _hold(self, plan: _Plan | None) -> None:
        if plan is None or plan is not self._held:
            self._trial.roll_back(self._savepoint)
            self._held = plan
            if plan:
                taken = {pod: self.victims.take(pod) for pod in plan.victims}
                for pod, successor, placement in plan.moves:
                    taken[pod].successor = successor
                    self._trial.book(successor, placement, nominated=True)
                for pod, (placement, _) in plan.placed.items():
                    self._trial.book(pod, placement, nominated=True)

    def _could_do(self, pods: Mask, area: Area) -> bool:
        """By counting. It spares most searches that would fail."""
        state, batch = self._cycle.state, self._preemptor.batch
        lacking = min_resources(batch).gpu - state.columns.free_in_all(View.LATER).gpu
        if lacking > 0 and self._candidates.most_gpus(pods) < lacking:
            return False
        everywhere = np.zeros(len(state.allocations.rows), np.int64)
        estimates = Estimates(state, self._candidates, pods)
        return estimates.large_enough(batch, area, everywhere, 1)[0] and self._limits.could_be_met(
            pods
        )

    def _say_why_not(self, pods: Mask, area: Area) -> None:
        cycle, losses = self._cycle, self._losses
        for pod in self._protected_in_the_way(pods, area):
            if not losses.objects(pod) and cycle.disruptions.shields(pod):
                losses.note(cycle.disruptions.objection(pod))
        if (until_ms := self._rules.protected_until_ms) is not None:
            cycle.wake_at(until_ms)
            if self._rules.action != "consolidate":
                losses.note("Some jobs that could make room are within their minimum runtime")
        if losses.objection:
            cycle.notes.setdefault(self._preemptor.job.spec.id, losses.objection)

    def _protected_in_the_way(self, pods: Mask, area: Area) -> Batch:
        state, candidates, batch = self._cycle.state, self._candidates, self._preemptor.batch
        columns, protected = candidates.columns, candidates.protected_victims()
        if not protected.any() or not self._could_do(pods | protected, area):
            return []
        without, with_them = (
            Estimates(state, candidates, each) for each in (pods, pods | protected)
        )
        helps = np.zeros_like(protected)
        for shape, pod in {pod.shape: pod for pod in batch}.items():
            most = with_them.slots(shape, area, len(batch))
            helps |= (most > without.slots(shape, area, len(batch)))[columns.row]
            for conflict in conflicts_of(state, pod):
                helps |= candidates.rivals(conflict)
        if found := self._preemptor.shortfall():
            helps |= self._limits.amounts(found[0]) > 0
        # Counting does not see what else may be in the way, such as a share of a card.
        if not (helps := helps & protected).any() and not all(p.shape.is_simple for p in batch):
            helps = protected & (most > 0)[columns.row]
        at = np.flatnonzero(helps)
        if len(at) > MAX_OBJECTING_PODS:
            rank = state.columns.facts.name_rank[columns.row[at]]
            at = at[rank <= np.partition(rank, MAX_OBJECTING_PODS)[MAX_OBJECTING_PODS]]
        return sorted((columns.pods[each] for each in at.tolist()), key=lambda pod: pod.key)

    def _reprieve(self, plan: _Plan) -> bool:
        self._hold(plan)
        victims, can_stay = self.victims, partial(self._can_stay, plan)
        victims.reprieve(sorted(victims.by_job, key=self._order), can_stay, self._losses.move_lost)
        return self._losses.all_allowed()

    def _order(self, job: Job) -> tuple[bool, bool, int, int, JobOrder]:
        """Of reprieves: first those that would lose most."""
        gpus = sum(victim.charge.gpu for victim in self.victims.by_job[job].values())
        is_work = not any(map(is_daemon, job.pods.values()))
        return is_work, job in self._rules.named, -job.spec.priority, -gpus, job.order()

    def _can_stay(self, plan: _Plan, victims: list[Victim]) -> bool:
        state, batch = self._cycle.state, list(plan.placed)
        lost = [victim.pod for victim in victims if victim.lost]
        if not within(min_resources(lost), state.columns.free_in_all(View.LATER)):
            return False
        homes = {victim.home.node.name for victim in victims}
        # Pod affinity reaches beyond the node, so any pod of the batch may be concerned.
        reaches_far = state.allocations.imposed or any(pod.shape.needs.pod_rules for pod in batch)
        concerned = batch if reaches_far else [pod for pod in batch if pod.node in homes]
        return self._trial.attempt(self._place_around, plan, victims, concerned, False) or (
            1 < len(batch) <= MAX_REPACKED_PODS and self._place_around(plan, victims, batch, True)
        )

    def _place_around(self, plan: _Plan, victims: list[Victim], pods: Batch, afresh: bool) -> bool:
        def place(pod: PodState, node: NodeState) -> bool:
            stays = not afresh and self._cycle.place_on(pod, node)
            return stays or self._cycle.place_in(pod, plan.placed[pod][1])

        self._cycle.effort += PLACEMENT_EFFORT * len(pods)
        fits = self.victims.put_back_among(victims, pods, place)
        return fits and self._preemptor.is_within_limits()
