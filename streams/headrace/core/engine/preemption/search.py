"""The victim search: one job's batch, under any set of rules. It evicts nobody unless all fits.

A greedy pass gives each pod its cheapest victims. It is repeated with fewer candidates while a
queue could lose lower priorities instead. Unless nothing could cost less, further passes depart
from the greedy choices, and leave every branch that cannot beat the best. Last comes the reprieve.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.decision_draft import MAX_VICTIMS, Eviction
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
from headrace.core.ledger.resources import UNLIMITED, Resources, within
from headrace.core.projections.jobs import Job, JobOrder, job_of
from headrace.core.projections.node_masks import Mask

# For backtracking among one set of candidates: until it has a plan, and to find a cheaper one.
MAX_EFFORT_TO_FIND = 25_000
MAX_EFFORT_TO_IMPROVE = 25_000
# For one job in one cycle. Each later search still has as much as one of the above.
MAX_JOB_EFFORT = 150_000
# How often each pass may depart from the greedy choice, on its way to a plan.
DEPARTURES = 1, 2, 3, 5, UNLIMITED
# A larger batch could not be placed twice within those steps.
MAX_BACKTRACKED_PODS = 64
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
    is_least: bool
    """None of the candidates that it was chosen from could cost fewer GPUs."""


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
        self._began, spent = self._cycle.effort, rules.running.effort_of[rules.preemptor.job]
        self._last_effort = self._began + max(MAX_JOB_EFFORT - spent, MAX_EFFORT_TO_FIND)
        self._counted = self._candidates.columns.has_started & ~self._candidates.named
        """The pods whose priority counts."""
        job, batch = rules.preemptor.job, rules.preemptor.batch
        self._chooses_domains = any(part.confinement for part in job.spec.layout.parts()) or any(
            (pod_rules := pod.shape.needs.pod_rules) and pod_rules.affinity for pod in batch
        )
        self._has_pod_rules = any(pod.shape.needs.pod_rules for pod in batch)
        is_plain = not (rules.preemptor.is_capped or self._chooses_domains)
        self._greedy_is_least = len(batch) == 1 and is_plain
        self._found: dict[tuple[bytes, Area], _Plan | None] = {}
        self._free: tuple[int, Resources] | None = None
        """In all, when the nodes last changed."""
        self._held: _Plan | None = None
        """The one that the trial holds."""

    def solve(self) -> bool:
        """On success the trial holds the result, for the caller to `record` or take back."""
        cycle, job, batch = self._cycle, self._preemptor.job, self._preemptor.batch
        whole, pods = cycle.area_for(job), np.zeros_like(self._candidates.named)
        reserves = cycle.state.catalog.reservations
        for area in list(lasting_first(cycle.state, batch, whole, True)) if reserves else [whole]:
            for pods in self._candidates.pools():
                if (plan := self._cheapest(pods, area)) and self._reprieve(plan):
                    return True
                self._hold(None)
                if not self._has_steps():
                    break
        self._say_why_not(pods, whole)
        self._rules.running.effort_of[job] += cycle.effort - self._began
        return False

    def record(self) -> bool:
        cycle, preemptor, victims = self._cycle, self._preemptor, list(self.victims)
        unstarted = [victim for victim in victims if not victim.running]
        if self._are_too_many(len(victims) - len(unstarted)):
            return False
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

    def _are_too_many(self, victims: int) -> bool:
        """If so, the job is told."""
        cycle = self._cycle
        if too_many := victims > MAX_VICTIMS and cycle.state.chain.format >= 2:
            cycle.notes[self._preemptor.job.spec.id] = (
                f"Nobody is evicted for it, since that would take {victims:,} victims or more, "
                f"and the limit is {MAX_VICTIMS:,}"
            )
        return too_many

    def _cheapest(self, pods: Mask, area: Area) -> _Plan | None:
        """Of the plans in which no queue could lose lower priorities instead."""
        if (first := self._find(pods, area)) is None:
            return None
        if (best := self._in_order(first, pods, area)) is first and first.is_least:
            return best
        waiting = self._no_higher(pods, best)
        if best is first:
            self._found.setdefault((waiting[0].tobytes(), area), first)
        while waiting and self._has_steps():
            if plan := self._improve(some := waiting.pop(0), area, best):
                if (in_order := self._in_order(plan, pods, area)) is not plan:
                    fewer = self._no_higher(some, in_order)
                    waiting += (each for each in fewer if (each != some).any())
                best = min(best, in_order, key=lambda each: each.cost)
        return best

    def _in_order(self, plan: _Plan, pods: Mask, area: Area) -> _Plan:
        """This plan, or one that takes lower priorities from the same queues."""
        priorities, settled = self._candidates.columns.priority, set[int]()

        def find(leaf: int, tops: dict[int, int], level: int) -> _Plan | None:
            some = self._up_to(pods, tops | {leaf: level}, only=True)
            is_known = (some.tobytes(), area) in self._found
            found = self._find(some, area) if is_known or self._has_steps() else None
            takes_from_others = found and (its := self._tops(found)) and leaf not in its
            return None if takes_from_others else found

        while unsettled := sorted((tops := self._tops(plan)).keys() - settled):
            settled.add(leaf := unsettled[0])
            lower = self._up_to(pods, {leaf: tops[leaf] - 1}, only=True) & self._counted
            levels, up_to = sorted(set(priorities[lower].tolist())), partial(find, leaf, tops)
            if levels and up_to(levels[-1]):
                lowest = bisect_left(levels[:-1], True, key=partial(_has_plan, up_to))
                plan = up_to(levels[lowest]) or plan
        return plan

    def _no_higher(self, pods: Mask, plan: _Plan) -> list[Mask]:
        """Each plan that this one does not put out of order is within one of these."""
        tops = self._tops(plan)
        same = self._up_to(pods, tops)
        lower = (self._up_to(pods, {leaf: top - 1}) for leaf, top in sorted(tops.items()))
        return [same, *(each for each in lower if (each & ~same).any())]

    def _up_to(self, pods: Mask, tops: dict[int, int], only: bool = False) -> Mask:
        """Without the work above these priorities in these leaves, or `only` with that below."""
        columns, limits = self._candidates.columns, np.iinfo(np.int64)
        self._candidates.spend()
        ceilings = np.full(len(columns.leaves) + 1, limits.min if only else limits.max)
        ceilings[list(tops)] = list(tops.values())
        return pods & ~(self._counted & (columns.priority > ceilings[columns.leaf]))

    def _tops(self, plan: _Plan) -> dict[int, int]:
        """By leaf, the highest priority that loses work."""
        columns, tops = self._candidates.columns, dict[int, int]()
        at = np.array(columns.positions(plan.victims), np.intp)
        at = at[self._counted[at]]
        for leaf, priority in zip(
            columns.leaf[at].tolist(), columns.priority[at].tolist(), strict=True
        ):
            tops[leaf] = max(priority, tops.get(leaf, priority))
        return tops

    def _find(self, pods: Mask, area: Area) -> _Plan | None:
        """The greedy plan or, if there is none, the first that backtracking finds."""
        if (key := (pods.tobytes(), area)) not in self._found:
            plan, began = None, self._cycle.effort
            if pool := self._draw_up(pods, area):
                plan = self._pass(placer := self._placer(pool), area, None)
                is_short = self._cycle.effort - began < MAX_EFFORT_TO_FIND
                if not plan and placer.has_placed and is_short:
                    plan = self._backtrack(pool, area, None, MAX_EFFORT_TO_FIND)
            self._found[key] = plan
        return self._found[key]

    def _improve(self, pods: Mask, area: Area, best: _Plan) -> _Plan | None:
        """A plan that costs less."""
        if not (pool := self._draw_up(pods, area)):
            return None
        plan, is_new = None, (pods.tobytes(), area) not in self._found
        if is_new:
            plan = self._pass(self._placer(pool), area, best)
        if not self._greedy_is_least and len(best.placed) <= MAX_BACKTRACKED_PODS:
            plan = self._backtrack(pool, area, plan or best, MAX_EFFORT_TO_IMPROVE) or plan
        return plan

    def _has_steps(self) -> bool:
        return self._cycle.effort <= self._last_effort

    def _draw_up(self, pods: Mask, area: Area) -> Pool | None:
        self._hold(None)
        return self._candidates.draw_up(pods) if self._could_do(pods, area) else None

    def _backtrack(self, pool: Pool, area: Area, best: _Plan | None, steps: int) -> _Plan | None:
        """Each pass allows more departures from the greedy choices than the one before."""
        last_effort, found = self._cycle.effort + steps, None
        for departures in DEPARTURES:
            self._hold(None)
            placer = self._placer(pool)
            placer.departures, placer.last_effort = departures, last_effort
            found = self._pass(placer, area, found or best) or found
            is_done = found and (found.is_least or not best)
            if is_done or not placer.was_cut_short or self._cycle.effort > last_effort:
                break
        return found

    def _placer(self, pool: Pool) -> VictimPlacer:
        self._losses.failed_moves = 0
        placer = VictimPlacer(self._rules, self.victims, self._candidates, self._losses, pool)
        placer.last_effort = self._cycle.effort + MAX_EFFORT_TO_FIND
        return placer

    def _pass(self, placer: VictimPlacer, area: Area, best: _Plan | None) -> _Plan | None:
        """A plan that costs less than `best`, if it finds one. The trial may still hold it."""
        trial, found, is_greedy = self._trial, None, placer.is_greedy
        least = max(placer.least_gpus(area), self._limits.least_gpus(placer.pool))
        # A greedy pass also takes as many GPUs, in case they lose less.
        placer.most_gpus = best.cost[0] - (not is_greedy) if best else UNLIMITED
        for _ in self._placements(placer, area) if least <= placer.most_gpus else ():
            savepoint, plan, known = trial.savepoint(), self._complete(placer), found or best
            if plan and (known is None or plan.cost < known.cost):
                found = plan._replace(is_least=plan.cost[0] <= least or self._greedy_is_least)
                if not self._chooses_domains if is_greedy else found.is_least or not best:
                    self._held = found
                    return found
                placer.most_gpus = plan.cost[0] - (not is_greedy)
            trial.roll_back(savepoint)
        trial.roll_back(self._savepoint)
        return found

    def _placements(self, placer: VictimPlacer, area: Area) -> Iterable[None]:
        preemptor = self._preemptor
        # Where a pod may go then depends on what its queue has left.
        if preemptor.charge_varies and not self._limits.meet(placer.pool.pods):
            return ()
        return GangPlacer(self._cycle, preemptor.job, placer).placements(preemptor.batch, area)

    def _complete(self, placer: VictimPlacer) -> _Plan | None:
        """Of the batch that the trial holds, if all is then allowed."""
        trial, victims, pool = self._trial, self.victims, placer.pool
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
            is_least=False,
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
        if lacking > 0 and np.count_nonzero(pods) > MAX_VICTIMS:
            freed = np.sort(self._candidates.columns.frees[0][pods])[::-1].cumsum()
            if self._are_too_many(int(freed.searchsorted(lacking)) + 1):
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
        turns = {pod: turn for turn, pod in enumerate(plan.placed)}
        victims, can_stay = self.victims, partial(self._can_stay, plan, turns)
        savepoint = self._trial.savepoint()
        victims.reprieve(sorted(victims.by_job, key=self._order), can_stay, self._losses.move_lost)
        return self._trial.savepoint() == savepoint or self._losses.all_allowed()

    def _order(self, job: Job) -> tuple[bool, bool, int, int, JobOrder]:
        """Of reprieves: first those that would lose most."""
        gpus = sum(victim.charge.gpu for victim in self.victims.by_job[job].values())
        is_work = not any(map(is_daemon, job.pods.values()))
        return is_work, job in self._rules.named, -job.spec.priority, -gpus, job.order()

    def _can_stay(self, plan: _Plan, turns: dict[PodState, int], victims: list[Victim]) -> bool:
        state, trial = self._cycle.state, self._trial
        lost = [victim.pod for victim in victims if victim.lost]
        if self._free is None or self._free[0] != state.columns.changed_nodes.mark:
            self._free = state.columns.changed_nodes.mark, state.columns.free_in_all(View.LATER)
        if not within(min_resources(lost), self._free[1]):
            return False
        homes = {victim.home.node for victim in victims}
        there = (pod for node in homes for pod in node.pods.values() if pod in turns)
        concerned = sorted(there, key=turns.__getitem__)
        # Pod affinity reaches beyond the node, so any pod of the batch may be concerned.
        reaches_far = self._has_pod_rules or bool(state.allocations.imposed)
        if reaches_far and len(turns) > MAX_BACKTRACKED_PODS:
            # All of a large batch are placed again only for victims that could otherwise stay.
            savepoint = trial.savepoint()
            fits = self._place_around(plan, victims, concerned, False)
            trial.roll_back(savepoint)
            if not fits:
                return False
            reaches_far = self._has_pod_rules or any(each.pod.shape.imposed for each in victims)
        concerned = list(turns) if reaches_far else concerned
        return trial.attempt(self._place_around, plan, victims, concerned, False) or (
            1 < len(turns) <= MAX_REPACKED_PODS
            and self._place_around(plan, victims, list(turns), True)
        )

    def _place_around(self, plan: _Plan, victims: list[Victim], pods: Batch, afresh: bool) -> bool:
        def place(pod: PodState, node: NodeState) -> bool:
            stays = not afresh and self._cycle.place_on(pod, node)
            return stays or self._cycle.place_in(pod, plan.placed[pod][1])

        self._cycle.effort += PLACEMENT_EFFORT * len(pods)
        fits = self.victims.put_back_among(victims, pods, place)
        return fits and self._preemptor.is_within_limits()


def _has_plan(find: Callable[[int], _Plan | None], level: int) -> bool:
    return find(level) is not None
