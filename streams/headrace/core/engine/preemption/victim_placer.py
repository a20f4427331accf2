"""Placing one pod after another by evictions, the cheapest way first."""

from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.placement.affinity_and_spread import Conflict, conflicts_of
from headrace.core.engine.placement.node_resources import UNFIT, costs
from headrace.core.engine.placement.search import ANYWHERE, Area
from headrace.core.engine.preemption.candidate_nodes import (
    NO_VICTIMS,
    Estimates,
    passing_area,
    within_reach,
)
from headrace.core.engine.preemption.candidates import Candidates, Pool
from headrace.core.engine.preemption.losses import Losses
from headrace.core.engine.preemption.node_ranking import Options, Ranking
from headrace.core.engine.preemption.rules import RuleSet
from headrace.core.engine.preemption.victim_sets import VictimSet, VictimSets
from headrace.core.engine.preemption.victims import Victims
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, POD_EFFORT
from headrace.core.ledger.devices.partitioning import empties_other_cards
from headrace.core.ledger.nodes import EMPTY, LATER, NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, Resources, Shape, plus
from headrace.core.projections.jobs import job_of
from headrace.core.projections.node_labels import Domains
from headrace.core.projections.node_masks import Ints

# Up to this many nodes, each is looked at and none is estimated.
MAX_UNRANKED_NODES = 16
# For one batch, so that its victims come from whichever queue has most by then.
MAX_RANKINGS = 16
# So many of a pod's next best placements count as one departure from the greedy choice.
WAYS_PER_DEPARTURE = 8
# After one that will do.
MAX_COMPARED_DOMAINS = 8


class VictimPlacer:
    """The `PodPlacer` of one pass. With no `departures`, each pod gets only its cheapest way."""

    # Nobody is evicted for a mere preference.
    honours_preferences = False
    view = EMPTY

    def __init__(
        self, rules: RuleSet, victims: Victims, candidates: Candidates, losses: Losses, pool: Pool
    ) -> None:
        self._rules, self._victims, self._candidates = rules, victims, candidates
        self._cycle, self._trial, self._losses = rules.cycle, rules.cycle.trial, losses
        self._batch = batch = rules.preemptor.batch
        self.pool, self.departures, self.was_cut_short = pool, 0, False
        """Whether some placement was left out for lack of `departures`."""
        self.most_gpus = self.last_effort = UNLIMITED
        """It gives no placement that would cost more GPUs, nor any after that many steps."""
        self.has_placed = False
        self.areas: dict[PodState, Area] = {}
        """Where each pod was allowed to go, in the order in which they were placed."""
        self.by_labels = any(pod.shape.needs.pod_rules for pod in batch)
        self._are_unrelated = not (self.by_labels or rules.cycle.state.allocations.imposed)
        self._visited: set[Hashable] = set()
        self._rankings_left = MAX_RANKINGS
        columns = candidates.columns
        self._costless = int(columns.frees[0][pool.pods & (pool.costs.gpus == 0)].sum())
        # These follow the trial.
        self._departed = 0
        self._full_for: tuple[Shape, Area, int] | None = None
        self._pool, self._rankings = pool, dict[tuple[Shape, Area], Ranking]()
        self._unplaced, self._drawn_up_at = (len(batch), min_resources(batch).gpu), len(batch)

    @property
    def is_greedy(self) -> bool:
        return not self.departures

    def placements(self, pod: PodState, area: Area) -> Iterator[None]:
        cycle, trial = self._cycle, self._trial
        cycle.effort += PLACEMENT_EFFORT
        is_first = self._unplaced[0] == len(self._batch)
        # A greedy pass that has begun a batch finishes it, however large.
        if (is_first or not self.is_greedy) and cycle.effort > self.last_effort:
            return
        if self.most_gpus < UNLIMITED and self.least_gpus(area) > self.most_gpus:
            return
        savepoint, (count, gpus) = trial.savepoint(), self._unplaced
        narrowed = self._narrow(area, pod)
        departed = self._departed
        for index, _ in enumerate(self._ways(pod, area, narrowed)):
            self.has_placed = True
            if index:
                trial.assign(self, "_departed", departed + -(-index // WAYS_PER_DEPARTURE))
            self.areas.pop(pod, None)
            self.areas[pod] = narrowed
            trial.assign(self, "_unplaced", (count - 1, gpus - pod.shape.gpu_milli))
            yield
            if departed + index // WAYS_PER_DEPARTURE >= self.departures:
                self.was_cut_short = True
                break
            if cycle.effort > self.last_effort:
                break
        trial.roll_back(savepoint)

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterator[int]:
        self._cycle.effort += PLACEMENT_EFFORT + POD_EFFORT * domains.count()
        estimates = Estimates(self._cycle.state, self._candidates, self._pool.pods)
        compared = 0
        for gpus, domain in estimates.of_domains(pods, domains, area, self._pool):
            if self.is_greedy and self.most_gpus < UNLIMITED:
                compared += 1
                if compared > MAX_COMPARED_DOMAINS or self._spent() + gpus > self.most_gpus:
                    return
            if self._cycle.effort > self.last_effort:
                return
            yield domain

    def least_gpus(self, area: Area) -> int:
        """That the whole batch can cost from here on. Each pod uses what is free on one node."""
        columns, (count, gpus) = self._cycle.state.columns, self._unplaced
        nodes = columns.admitting_any({pod.shape for pod in self._batch})
        nodes = passing_area(
            nodes, ANYWHERE if self._rules.preemptor.job.sets.keys() - {""} else area
        )
        free = np.sort(columns.free_gpu_milli(LATER)[nodes])[-count:]
        return self._spent() + max(0, gpus - int(free.sum()) - self._costless)

    def _spent(self) -> int:
        pods = (pod for pods in self._victims.by_job.values() for pod in pods)
        return sum(map(self._pool.costs.gpus.item, self._candidates.columns.positions(pods)))

    def _narrow(self, area: Area, pod: PodState) -> Area:
        allowance = min(rule.gpu_allowance() for rule in self._rules.rules)
        return self._cycle.charges.narrow(area, pod, allowance)

    def _ways(self, pod: PodState, area: Area, narrowed: Area) -> Iterator[None]:
        savepoint = self._trial.savepoint()
        is_full = self._full_for == (pod.shape, narrowed, self._unplaced[0])
        if not is_full and self._cycle.place_in(pod, narrowed):
            if self._is_new(pod, pod.node, []):
                yield
            self._trial.roll_back(savepoint)
        if self._queues_have_changed():
            self._draw_up()
        options = self._options(pod, area, narrowed)
        is_stale = self._rankings[pod.shape, area].unplaced != self._unplaced[0]
        yield from self._by_evictions(
            pod, narrowed, options, not (is_stale and self._rankings_left)
        )
        if options.is_misled:
            self._rankings_left -= 1
            self._draw_up(anew=True)
            yield from self._by_evictions(pod, narrowed, self._options(pod, area, narrowed), True)

    def _by_evictions(
        self, pod: PodState, narrowed: Area, options: Options, patient: bool
    ) -> Iterator[None]:
        cycle, trial = self._cycle, self._trial
        while self.is_greedy or cycle.effort <= self.last_effort:
            room = self.most_gpus - self._spent() if self.most_gpus < UNLIMITED else UNLIMITED
            if (option := options.next(room, patient)) is None:
                return
            node, victims, savepoint = option.node, option.victims, trial.savepoint()
            if victims.gpus > room or not self._is_new(pod, node.name, victims.lost):
                continue
            if (fits := self._clear(pod, node, victims)) and self._is_allowed(pod, node, victims):
                # Only this node can have room for the next, and it is the first to be looked at.
                if self.is_greedy and victims.lost is victims.pods and self._are_unrelated:
                    full_for = pod.shape, narrowed, self._unplaced[0] - 1
                    trial.assign(self, "_full_for", full_for)
                yield
                trial.roll_back(savepoint)
                options.succeeded()
            else:
                trial.roll_back(savepoint)
                options.failed(option, fits)

    def _options(self, pod: PodState, area: Area, narrowed: Area) -> Options:
        conflicts, ranking = conflicts_of(self._cycle.state, pod), self._ranking(pod, area)

        def sets_on(node: NodeState, by_trial: bool) -> list[tuple[int, VictimSet]]:
            ranking.scores()
            if by_trial or conflicts or (found := ranking.known_sets.get(node.row)) is None:
                found = ranking.sets.on(node, pod, conflicts, by_trial)
                others = (p.job for p in node.pods.values() if p.job and p.job is not pod.job)
                if not (by_trial or conflicts) and all(job.spec.lone for job in others):
                    ranking.known_sets[node.row] = found
            return [(self._score(ranking, each, node, pod.shape), each) for each in found]

        scores = self._scores(ranking, pod, narrowed, conflicts)
        # A conflict's cost changes with other nodes than the one that is scored.
        return Options(self._cycle, scores, sets_on, ranking, keeps_scores=not conflicts)

    def _clear(self, pod: PodState, node: NodeState, victims: VictimSet) -> bool:
        for each in victims.pods:
            self._victims.take(each)
        return self._cycle.place_on(pod, node)

    def _is_allowed(self, pod: PodState, node: NodeState, victims: VictimSet) -> bool:
        by_job, named = self._victims.by_job, self._rules.named
        if node.partitioning:
            homes = (by_job[job_of(p)][p].home for p in victims.pods if job_of(p) not in named)
            lost_milli = [home.allocation.charge for home in homes if home.node is node]
            if empties_other_cards(node, pod.allocation.charge, lost_milli):
                self._losses.note(
                    f"Clearing a card of {node.name} would take {len(lost_milli)} pods, "
                    "since its agent does not say which of them are on which card"
                )
                return False
        jobs = list(dict.fromkeys(map(job_of, victims.pods)))
        return not jobs or self._losses.evict_or_move(jobs)

    def _is_new(self, pod: PodState, node: str | None, lost: Batch) -> bool:
        """Alike pods reach the same state in any order, and it is explored once."""
        if self.is_greedy:
            return True
        self._cycle.effort += POD_EFFORT * len(self._batch)
        placed = Counter(
            (each.shape, each.subgroup, node if each is pod else each.node, self._labels(each))
            for each in self._batch
        )
        taken = (each for pods in self._victims.by_job.values() for each in pods)
        known = len(self._visited)
        self._visited.add((frozenset(placed.items()), frozenset([*taken, *lost])))
        return len(self._visited) > known

    def _labels(self, pod: PodState) -> Hashable:
        return None if self._are_unrelated else frozenset(pod.labels.items())

    def _queues_have_changed(self) -> bool:
        """Enough for another queue to be the one that should pay."""
        rules, by_job = self._rules, self._victims.by_job
        if len(rules.by_leaf) < 2 or not by_job or self._drawn_up_at == self._unplaced[0]:
            return False
        if (self._drawn_up_at - self._unplaced[0]) * MAX_RANKINGS >= len(self._batch):
            return True
        found = rules.queue_rule(next(reversed(by_job)))
        return (
            found is not None
            and found[1] is not rules.mover
            and not found[1].is_promising(found[0])
        )

    def _draw_up(self, anew: bool = False) -> None:
        pool, last = self._candidates.draw_up(self._pool.pods), self._pool
        self._trial.assign(self, "_drawn_up_at", self._unplaced[0])
        if anew or pool.costs is not last.costs or (pool.promising != last.promising).any():
            self._trial.assign(self, "_pool", pool)
            self._trial.assign(self, "_rankings", {})

    def _ranking(self, pod: PodState, area: Area) -> Ranking:
        if (ranking := self._rankings.get((pod.shape, area))) is None:
            state, pool, shape = self._cycle.state, self._pool, pod.shape
            nodes = passing_area(costs(state.columns, shape, EMPTY) != UNFIT, area)
            if nodes.sum() <= MAX_UNRANKED_NODES:
                scores = np.where(nodes, 0, NO_VICTIMS)
            else:
                estimates = Estimates(state, self._candidates, pool.promising)
                scores = estimates.of_nodes(shape, nodes, self._count(shape), pool)
            sets = VictimSets(self._cycle, self._candidates, pool, self.by_labels)
            ranking = Ranking(self._cycle, shape, sets, scores, nodes, self._unplaced[0])
            self._trial.put(self._rankings, (shape, area), ranking)
        return ranking

    def _scores(
        self, ranking: Ranking, pod: PodState, area: Area, conflicts: list[Conflict]
    ) -> Ints:
        state = self._cycle.state
        facts, scores = state.columns.facts, ranking.scores()
        if (reach := within_reach(state, pod, area)) is None and not conflicts:
            return scores.copy()
        scores = scores.take(facts.name_rank)
        for conflict in conflicts:
            if not (rivals := self._candidates.rivals(conflict) & ranking.pool.pods).any():
                scores[conflict.excess > 0] = NO_VICTIMS
            elif ranking.nodes.sum() > MAX_UNRANKED_NODES:
                estimates = Estimates(state, self._candidates, ranking.pool.promising)
                scores = estimates.with_conflict(scores, conflict, rivals, ranking.pool)
        if reach is not None:
            scores[~reach] = NO_VICTIMS
        return scores.take(facts.rows_by_name)

    def _count(self, shape: Shape) -> int:
        """How many pods of this shape would take as much as those that are left."""
        count, gpus = self._unplaced
        return -(-gpus // shape.gpu_milli) if shape.gpu_milli else count

    def _score(self, ranking: Ranking, victims: VictimSet, node: NodeState, shape: Shape) -> int:
        """Its cost, shared among the pods that are left and that it would make room for."""
        pods, count = 0, self._count(shape)
        # One pod's like can make room for only one more.
        if count > 1 and not (len(victims.lost) == 1 and victims.lost[0].shape is shape):
            freed: dict[str | None, Resources] = {}
            for pod in victims.lost:
                freed[pod.node] = plus(freed.get(pod.node, NOTHING), pod.frees)
            nodes = self._cycle.state.allocations.nodes
            for name, amounts in freed.items():
                if ranking.nodes[(each := nodes[name or ""]).row]:
                    free = each.free_amounts(LATER)
                    pods += _slots(plus(free, amounts), shape, count) - _slots(free, shape, count)
        pods = min(max(pods, 1), count)
        return ranking.pool.costs.score(victims.gpus // pods, victims.ties // pods)


def _slots(free: Resources, shape: Shape, most: int) -> int:
    pairs = zip(free.basic, shape.min_resources.basic, strict=True)
    return min([most, *(amount // need for amount, need in pairs if need)])
