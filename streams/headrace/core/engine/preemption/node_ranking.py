"""Among many candidates, the nodes that evictions could clear, found for all nodes at once.

Nodes come in the order in which a walk over the candidates would complete them, or close to it.
Only those that may be evicted count, and none that could merely be moved.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.limits import (
    POD_EFFORT,
    PODS_GLANCED_PER_EFFORT,
    PODS_RANKED_PER_EFFORT,
    QUEUE_EFFORT,
)
from headrace.core.engine.placement.node_scores import UNFIT, costs
from headrace.core.engine.placement.pod_affinity import neighbour_checks
from headrace.core.engine.placement.search import Area
from headrace.core.engine.placement.volumes import plan_volumes
from headrace.core.engine.preemption.candidates import Candidates, RunningJobs, Unit
from headrace.core.engine.preemption.rules import Rule, is_daemon
from headrace.core.engine.preemption.victims import Victim
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, Resources, plus
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.jobs import Fill, job_of
from headrace.core.projections.node_filters import Domains, Ints, Mask, passing
from headrace.core.projections.pod_batches import Batch, victim_units
from headrace.core.projections.queue_shares import RATIO_SCALE, QueueShares, Rank, over_limit
from headrace.core.state import ClusterState

NEVER_STARTED = -(1 << 62)

# A place times a share stays below a tier, and some thousands of tiers fit an integer.
_PLACES = 1 << 20
_SHARE_SCALE = 1 << 16
_MOST_SHARE = 1 << 26
_TIER = 1 << 47

# Victims that a search walks for one pod, before it turns to the ranking of nodes.
MAX_WALKED_IN_VAIN = 32
# A walk begins by stepping over those that are within their minimum runtime.
MAX_TOO_YOUNG_TO_WALK = 512


class CandidateColumns:
    """It may overstate what can be had, so it only says where to look."""

    def __init__(self, cycle: Cycle, running: RunningJobs) -> None:
        self.leaves = [queue for queue in cycle.tree.queues.values() if not queue.children]
        self.pods: list[PodState] = []
        """Leaf by leaf, in serving order."""
        extras: list[int] = []
        ends = [0]
        for leaf in self.leaves:
            self._enrol(running, leaf, extras)
            ends.append(len(self.pods))
        pods, sizes, nodes = self.pods, np.diff(ends), cycle.state.nodes
        cycle.shared_effort += POD_EFFORT * len(pods)
        self.leaf = np.repeat(np.arange(len(sizes)), sizes)
        self.row = np.array([nodes[pod.node or ""].row for pod in pods], np.int64)
        self.in_place = np.ones(len(pods), np.bool_)
        self.above_minimum = np.isin(np.arange(len(pods)), extras)
        self.most_amount = np.iinfo(np.int64).max // (len(pods) + len(cycle.state.pods) + 1)
        """Amounts are cut down to this, so that no sum of them overflows."""
        kinds = {NOTHING.basic: 0}
        kind = [kinds.setdefault(pod.frees.basic, len(kinds)) for pod in pods]
        frees = np.array([[min(amount, self.most_amount) for amount in each] for each in kinds])
        self.frees: Ints = frees.T.take(np.array(kind, np.intp), axis=1)
        """A row for each resource."""
        position = np.arange(len(pods)) - np.array(ends)[self.leaf]
        self._place = (position + 1) * _PLACES // sizes[self.leaf]

    @cached_property
    def priority(self) -> Ints:
        return np.array([pod.job.spec.priority for pod in self.pods if pod.job], np.int64)

    @cached_property
    def started_ms(self) -> Ints:
        jobs = [pod.job for pod in self.pods if pod.job]
        times = {job: job.running_since_ms for job in dict.fromkeys(jobs)}
        each = (times[job] for job in jobs)
        return np.array([NEVER_STARTED if ms is None else ms for ms in each], np.int64)

    @cached_property
    def _is_daemon(self) -> Mask:
        return np.array([is_daemon(pod) for pod in self.pods], np.bool_)

    def exposure(self) -> Ints:
        """The higher, the sooner it goes: roughly the share that its queue has up to this pod.

        That is close to the order of `Candidates`, which takes from whichever queue has most.
        """
        queues = {queue for leaf in self.leaves for queue in leaf.path}
        standing = {queue: Rank(queue, queue.allocated, NOTHING).standing for queue in queues}
        paths = [tuple(standing[queue] for queue in reversed(leaf.path)) for leaf in self.leaves]
        tiers = {path: tier * _TIER for tier, path in enumerate(sorted(set(paths)))}
        shares = [
            min(
                leaf.dominant_share(leaf.allocated.basic) * _SHARE_SCALE // RATIO_SCALE + 1,
                _MOST_SHARE,
            )
            for leaf in self.leaves
        ]
        tier = np.array([tiers[path] for path in paths], np.int64)
        exposure = tier[self.leaf] + np.array(shares, np.int64)[self.leaf] * self._place
        return np.where(self._is_daemon, -1, exposure)

    def strike_off(self, victims: Iterable[Victim]) -> None:
        homes = {victim.pod: victim.home.node.row for victim in victims}
        for row in set(homes.values()):
            for index in np.flatnonzero(self.row == row).tolist():
                self.in_place[index] &= self.pods[index] not in homes

    def _enrol(self, running: RunningJobs, leaf: QueueShares, extras: list[int]) -> None:
        entries = running.of(leaf)
        # The common case, at a fraction of the cost.
        if all(job.spec.lone and job.placed_count <= 1 for _, job in entries):
            self.pods += [pod for _, job in entries for pod in job.placed()]
            return
        units = [
            (job.order(fill), pods, fill)
            for _, job in entries
            for pods, fill in reversed(victim_units(job))
        ]
        for _, pods, fill in sorted(units, key=itemgetter(0)):
            if fill is Fill.ABOVE_MINIMUM:
                extras.append(len(self.pods))
            self.pods += sorted(pods, key=pod_order)


class _Completed(NamedTuple):
    group: int
    victims: Ints
    """Positions in the columns, in the order in which they go."""
    needed: int


class NodeRanking:
    def __init__(
        self,
        rule: Rule,
        candidates: Candidates,
        build_columns: Callable[[], CandidateColumns],
        walked_in_vain: set[tuple[str, Shape]],
    ) -> None:
        self._rule, self._cycle, self._candidates = rule, rule.cycle, candidates
        self._build_columns, self._walked_in_vain = build_columns, walked_in_vain
        self._too_young: Mask | None = None
        self._unprotected_pods = sum(len(job.pods) for job in candidates.unprotected)
        # Only a lone pod's search can build the columns later, and still find the trial untouched.
        if len(rule.batch) > 1 or rule.is_capped:
            build_columns()
        if any(map(rule.min_runtime_ms, rule.leaves())):
            self._takeable()
        self._may_walk = self._too_young is None or self._too_young.sum() <= MAX_TOO_YOUNG_TO_WALK

    @property
    def _candidate_columns(self) -> CandidateColumns:
        return self._build_columns()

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
        lacking = np.array(
            [amount - each for amount, each in zip(shape.bulk.basic, free, strict=True)]
        )
        for row, picks, needed in self._completed(np.arange(len(usable)), usable, lacking):
            victims = [self._offer(index) for index in picks.tolist()]
            yield state.allocations.rows[row], victims[:needed]
            if needed < len(victims):
                yield state.allocations.rows[row], victims

    def domains(
        self, domains: Domains, usable: Mask, wanted: Resources, room: Mapping[int, Resources]
    ) -> Iterator[int]:
        """Of those in `room`, which says what each has free, the ones that can have enough."""
        most = self._candidate_columns.most_amount
        lacking = np.zeros((len(NOTHING.basic), len(domains.ids)), np.int64)
        for domain, free in room.items():
            lacking[:, domain] = [max(0, min(most, each)) for each in plus(wanted, free, -1).basic]
        usable = usable & np.isin(domains.of_row, list(room))
        return (each.group for each in self._completed(domains.of_row, usable, lacking))

    def for_limits(self) -> Iterator[Unit]:
        """Victims whose going would ease a limit that is in the job's way."""
        rule, candidate_columns = self._rule, self._candidate_columns
        eased = set()
        while (found := over_limit(rule.leaf, rule.wanted, rule.wanted)) and found not in eased:
            eased.add(found)
            below = np.array([found.queue in leaf.path for leaf in candidate_columns.leaves])
            for index in self._in_order(
                np.flatnonzero(self._takeable() & below[candidate_columns.leaf])
            ):
                if over_limit(rule.leaf, rule.wanted, rule.wanted) != found:
                    break
                self._cycle.effort += POD_EFFORT
                if (pod := self._offer(index)).node is not None and pod.amounts[found.resource]:
                    yield Unit(job_of(pod), [pod])

    def _completed(self, of_row: Ints, usable: Mask, lacking: Ints) -> Iterator[_Completed]:
        """The groups of nodes whose victims free what they lack. `lacking` is as `frees`."""
        candidate_columns = self._candidate_columns
        lacking = np.minimum(lacking, candidate_columns.most_amount)
        picks = np.flatnonzero(self._takeable() & usable[candidate_columns.row])
        groups = of_row[candidate_columns.row[picks]]
        freed = np.zeros_like(lacking)
        for sums, frees in zip(freed, candidate_columns.frees, strict=True):
            np.add.at(sums, groups, frees[picks])
        picks = picks[np.logical_and.reduce(freed >= lacking)[groups]]
        if not len(picks):
            return
        picks = self._in_order(picks)
        positions = np.argsort(of_row[candidate_columns.row[picks]], kind="stable")
        picks = picks[positions]
        groups = of_row[candidate_columns.row[picks]]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        sizes = np.diff(starts, append=len(picks))
        enough = np.ones(len(picks), np.bool_)
        for lacks, frees in zip(lacking, candidate_columns.frees, strict=True):
            sums = np.cumsum(own := frees[picks])
            enough &= sums - np.repeat((sums - own)[starts], sizes) >= lacks[groups]
        needed = np.add.reduceat(~enough, starts, dtype=np.int64) + 1
        for each in np.argsort(positions[starts + needed - 1], kind="stable"):
            victims = picks[starts[each] : starts[each] + sizes[each]]
            yield _Completed(int(groups[starts[each]]), victims, int(needed[each]))

    def _in_order(self, picks: Ints) -> Ints:
        self._cycle.effort += len(picks) // PODS_RANKED_PER_EFFORT
        exposure = self._candidate_columns.exposure()[picks]
        exposure[self._unprotected()[picks]] = np.iinfo(np.int64).max
        return picks[np.argsort(exposure, kind="stable")[::-1]]

    def _takeable(self) -> Mask:
        """By the queues' figures as they stand in the trial."""
        rule, candidate_columns = self._rule, self._candidate_columns
        self._cycle.effort += QUEUE_EFFORT * len(candidate_columns.leaves)
        self._cycle.effort += len(candidate_columns.pods) // PODS_RANKED_PER_EFFORT
        open_leaves = set(filter(rule.is_promising, rule.leaves()))
        takeable = np.array([leaf in open_leaves for leaf in candidate_columns.leaves])[
            candidate_columns.leaf
        ]
        takeable &= candidate_columns.in_place
        if rule.only_below_priority is not None:
            takeable &= candidate_columns.priority < rule.only_below_priority
        runtimes_ms = [
            rule.min_runtime_ms(q) if q in open_leaves else 0 for q in candidate_columns.leaves
        ]
        unprotected = self._unprotected() & candidate_columns.in_place
        if any(runtimes_ms):
            runtime_ms = np.array(runtimes_ms, np.int64)[candidate_columns.leaf]
            until_ms = candidate_columns.started_ms + runtime_ms
            young = (
                takeable & ~unprotected & (runtime_ms > 0) & (until_ms > self._cycle.state.now_ms)
            )
            if young.any():
                self._candidates.note_protection(int(until_ms[young].min()))
            self._too_young = young if self._too_young is None else young | self._too_young
            takeable &= ~young | candidate_columns.above_minimum
        return np.asarray(takeable | unprotected)

    def _unprotected(self) -> Mask:
        pods, jobs = self._candidate_columns.pods, set(self._candidates.unprotected)
        if not jobs:
            return np.zeros(len(pods), np.bool_)
        self._cycle.effort += len(pods) // PODS_GLANCED_PER_EFFORT
        return np.array([pod.job in jobs for pod in pods], np.bool_)

    def _offer(self, index: int) -> PodState:
        pod = self._candidate_columns.pods[index]
        if self._too_young is not None and self._too_young[index]:
            self._candidates.too_young.add(job_of(pod))
        return pod


def _within_reach(state: ClusterState, pod: PodState, area: Area) -> Mask:
    """Without the nodes that are closed to it for a reason that no eviction removes."""
    needs, reach = pod.shape.needs, np.ones(len(state.allocations.rows), np.bool_)
    for mask in (area.nodes, area.affordable):
        reach = reach if mask is None else reach & mask
    checks = list(plan_volumes(state, pod).checks) if needs.claims else []
    if needs.pod_rules:
        checks += neighbour_checks(state, pod, needs.pod_rules, [], View.LATER)
    return passing(reach, (c for c in checks if c.constraint in ("VolumeAffinity", "PodAffinity")))
