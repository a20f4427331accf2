"""Among many victims, the nodes that they could clear, found for all nodes at once.

Nodes come in the order in which a walk over the victims would complete them, or close to it. Only
victims that may be evicted count, and none that could merely be moved.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from headrace.core.actions.effort import (
    POD_EFFORT,
    PODS_GLANCED_PER_EFFORT,
    PODS_RANKED_PER_EFFORT,
    QUEUE_EFFORT,
)
from headrace.core.actions.trial import job_of
from headrace.core.amounts import NOTHING, Amounts, plus
from headrace.core.eviction.candidates import Candidates, Unit
from headrace.core.eviction.census import Census
from headrace.core.eviction.rules import Rule
from headrace.core.jobs.batches import Batch
from headrace.core.nodes import NodeState, View
from headrace.core.placement.checks import Ints, Mask, passing
from headrace.core.placement.column_costs import UNFIT
from headrace.core.placement.labels import Domains
from headrace.core.placement.neighbours import neighbour_checks
from headrace.core.placement.policies import costs
from headrace.core.placement.search import Area
from headrace.core.placement.volumes import plan_volumes
from headrace.core.pods import PodState
from headrace.core.queues.capacity import over_limit
from headrace.core.shapes import Shape
from headrace.core.state import ClusterState

# Victims that a search walks for one pod, before it turns to the shortlist.
MAX_WALKED_IN_VAIN = 32
# A walk begins by stepping over those that are within their minimum runtime.
MAX_TOO_YOUNG_TO_WALK = 512


class _Completed(NamedTuple):
    group: int
    victims: Ints
    """Positions in the census, in the order in which they go."""
    needed: int


class Shortlist:
    def __init__(
        self,
        rule: Rule,
        candidates: Candidates,
        take_census: Callable[[], Census],
        walked_in_vain: set[tuple[str, Shape]],
    ) -> None:
        self._rule, self._cycle, self._candidates = rule, rule.cycle, candidates
        self._take_census, self._walked_in_vain = take_census, walked_in_vain
        self._too_young: Mask | None = None
        self._unprotected_pods = sum(len(job.pods) for job in candidates.unprotected)
        # Only a lone pod's search can take the census later, and still find the trial untouched.
        if len(rule.batch) > 1 or rule.is_capped:
            take_census()
        if any(map(rule.min_runtime_ms, rule.leaves())):
            self._takeable()
        self._may_walk = self._too_young is None or self._too_young.sum() <= MAX_TOO_YOUNG_TO_WALK

    @property
    def _census(self) -> Census:
        return self._take_census()

    def patience(self, shape: Shape) -> int:
        """How many pods to walk for one of this shape. The walk begins with the unprotected."""
        walks = self._may_walk and (self._rule.action, shape) not in self._walked_in_vain
        return self._unprotected_pods + (MAX_WALKED_IN_VAIN if walks else 0)

    def nodes(self, pod: PodState, area: Area) -> Iterator[tuple[NodeState, Batch]]:
        """Each with the first of its victims that might do, and then again with all of them."""
        state, shape = self._cycle.state, pod.shape
        self._walked_in_vain.add((self._rule.action, shape))
        columns, later = state.columns, View.LATER
        usable = (costs(columns, shape, View.EMPTY) != UNFIT) & _within_reach(state, pod, area)
        free = columns.free_gpu_milli(later), *(columns.free(r, later) for r in ("cpu", "memory"))
        lacking = np.array([amount - each for amount, each in zip(shape.bulk, free, strict=True)])
        for row, picks, needed in self._completed(np.arange(len(usable)), usable, lacking):
            victims = [self._offer(index) for index in picks.tolist()]
            yield state.ledger.rows[row], victims[:needed]
            if needed < len(victims):
                yield state.ledger.rows[row], victims

    def domains(
        self, domains: Domains, usable: Mask, wanted: Amounts, room: Mapping[int, Amounts]
    ) -> Iterator[int]:
        """Of those in `room`, which says what each has free, the ones that can have enough."""
        most = self._census.most_amount
        lacking = np.zeros((len(NOTHING), len(domains.ids)), np.int64)
        for domain, free in room.items():
            lacking[:, domain] = [max(0, min(most, each)) for each in plus(wanted, free, -1)]
        usable = usable & np.isin(domains.of_row, list(room))
        return (each.group for each in self._completed(domains.of_row, usable, lacking))

    def for_limits(self) -> Iterator[Unit]:
        """Victims whose going would ease a limit that is in the job's way."""
        rule, census = self._rule, self._census
        eased = set()
        while (found := over_limit(rule.leaf, rule.wanted, rule.wanted)) and found not in eased:
            eased.add(found)
            below = np.array([found.queue in leaf.path for leaf in census.leaves])
            for index in self._in_order(np.flatnonzero(self._takeable() & below[census.leaf])):
                if over_limit(rule.leaf, rule.wanted, rule.wanted) != found:
                    break
                self._cycle.effort += POD_EFFORT
                if (pod := self._offer(index)).node is not None and pod.amounts[found.resource]:
                    yield Unit(job_of(pod), [pod])

    def _completed(self, of_row: Ints, usable: Mask, lacking: Ints) -> Iterator[_Completed]:
        """The groups of nodes whose victims free what they lack. `lacking` is as `frees`."""
        census = self._census
        lacking = np.minimum(lacking, census.most_amount)
        picks = np.flatnonzero(self._takeable() & usable[census.row])
        groups = of_row[census.row[picks]]
        freed = np.zeros_like(lacking)
        for sums, frees in zip(freed, census.frees, strict=True):
            np.add.at(sums, groups, frees[picks])
        picks = picks[np.logical_and.reduce(freed >= lacking)[groups]]
        if not len(picks):
            return
        picks = self._in_order(picks)
        positions = np.argsort(of_row[census.row[picks]], kind="stable")
        picks = picks[positions]
        groups = of_row[census.row[picks]]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        sizes = np.diff(starts, append=len(picks))
        enough = np.ones(len(picks), np.bool_)
        for lacks, frees in zip(lacking, census.frees, strict=True):
            sums = np.cumsum(own := frees[picks])
            enough &= sums - np.repeat((sums - own)[starts], sizes) >= lacks[groups]
        needed = np.add.reduceat(~enough, starts, dtype=np.int64) + 1
        for each in np.argsort(positions[starts + needed - 1], kind="stable"):
            victims = picks[starts[each] : starts[each] + sizes[each]]
            yield _Completed(int(groups[starts[each]]), victims, int(needed[each]))

    def _in_order(self, picks: Ints) -> Ints:
        self._cycle.effort += len(picks) // PODS_RANKED_PER_EFFORT
        exposure = self._census.exposure()[picks]
        exposure[self._unprotected()[picks]] = np.iinfo(np.int64).max
        return picks[np.argsort(exposure, kind="stable")[::-1]]

    def _takeable(self) -> Mask:
        """By the queues' figures as they stand in the trial."""
        rule, census = self._rule, self._census
        self._cycle.effort += QUEUE_EFFORT * len(census.leaves)
        self._cycle.effort += len(census.pods) // PODS_RANKED_PER_EFFORT
        open_leaves = set(filter(rule.is_promising, rule.leaves()))
        takeable = np.array([leaf in open_leaves for leaf in census.leaves])[census.leaf]
        takeable &= census.in_place
        if rule.only_below_priority is not None:
            takeable &= census.priority < rule.only_below_priority
        runtimes_ms = [rule.min_runtime_ms(q) if q in open_leaves else 0 for q in census.leaves]
        unprotected = self._unprotected() & census.in_place
        if any(runtimes_ms):
            runtime_ms = np.array(runtimes_ms, np.int64)[census.leaf]
            until_ms = census.started_ms + runtime_ms
            young = (
                takeable & ~unprotected & (runtime_ms > 0) & (until_ms > self._cycle.state.now_ms)
            )
            if young.any():
                self._candidates.note_protection(int(until_ms[young].min()))
            self._too_young = young if self._too_young is None else young | self._too_young
            takeable &= ~young | census.above_minimum
        return np.asarray(takeable | unprotected)

    def _unprotected(self) -> Mask:
        pods, jobs = self._census.pods, set(self._candidates.unprotected)
        if not jobs:
            return np.zeros(len(pods), np.bool_)
        self._cycle.effort += len(pods) // PODS_GLANCED_PER_EFFORT
        return np.array([pod.job in jobs for pod in pods], np.bool_)

    def _offer(self, index: int) -> PodState:
        pod = self._census.pods[index]
        if self._too_young is not None and self._too_young[index]:
            self._candidates.too_young.add(job_of(pod))
        return pod


def _within_reach(state: ClusterState, pod: PodState, area: Area) -> Mask:
    """Without the nodes that are closed to it for a reason that no eviction removes."""
    needs, reach = pod.shape.needs, np.ones(len(state.ledger.rows), np.bool_)
    for mask in (area.nodes, area.affordable):
        reach = reach if mask is None else reach & mask
    checks = list(plan_volumes(state, pod).checks) if needs.claims else []
    if needs.pod_rules:
        checks += neighbour_checks(state, pod, needs.pod_rules, [], View.LATER)
    return passing(reach, (c for c in checks if c.constraint in ("VolumeAffinity", "PodAffinity")))
