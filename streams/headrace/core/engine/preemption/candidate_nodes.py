"""Where a victim search looks: nodes, in the order in which the rules' candidates would clear them.

Candidates come a unit at a time, in the reverse of the order in which jobs are served. A walk over
very many takes too long, so there it soon gives way to a ranking of all nodes at once.
"""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from operator import itemgetter

import numpy as np

from headrace.core.engine.cycle_state import Batch, cost, min_resources
from headrace.core.engine.placement.affinity_and_spread import inter_pod_checks
from headrace.core.engine.placement.node_resources import UNFIT, costs
from headrace.core.engine.placement.search import Area
from headrace.core.engine.placement.volumes import plan_volumes
from headrace.core.engine.preemption.rules import RuleSet
from headrace.core.engine.preemption.running_jobs import is_daemon, victim_units
from headrace.core.engine.preemption.victims import Victims
from headrace.core.engine.work_limits import (
    JOB_EFFORT,
    POD_EFFORT,
    PODS_GLANCED_PER_EFFORT,
    PODS_RANKED_PER_EFFORT,
    QUEUE_EFFORT,
    VICTIM_EFFORT,
)
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, Shape, plus, within
from headrace.core.projections.jobs import Fill, Job, job_of
from headrace.core.projections.node_filters import Domains, Ints, Mask, passing
from headrace.core.projections.queue_info import QueueShares, Rank, over_limit
from headrace.core.state import ClusterState

# Up to this many possible victims, a search walks them all.
MAX_PODS_TO_WALK = 512
# Among more, it walks this many for one pod before it turns to the ranking.
MAX_WALKED_IN_VAIN = 32
# A walk begins by stepping over those that are within their minimum runtime.
MAX_TOO_YOUNG_TO_WALK = 512
# Units that can only be moved are seldom of use, and a full cluster has little else.
MAX_UNITS_TO_MOVE = 256
# Ranked nodes that fail in a row. Past this many, ever more are skipped, to sample the rest.
MAX_FAILED_NODES = 32
# Ranked jobs in a row that could not go for a limit's sake.
MAX_FAILED_FOR_LIMIT = 64


def has_no_candidates(rules: RuleSet) -> bool:
    """A cheap test, which spares the sorting of all running jobs."""
    if rules.action == "consolidate" or rules.named:
        return False
    running, by_leaf = rules.running, rules.by_leaf
    leaves = [q for q, rule in by_leaf.items() if running.has_any_below(q, rule.below_priority)]
    rules.cycle.effort += POD_EFFORT * len(leaves)
    many = sum(len(running.bound_in(leaf)) for leaf in leaves) > MAX_PODS_TO_WALK
    return not leaves or (many and not any(by_leaf[leaf].is_promising(leaf) for leaf in leaves))


def find_candidates(rules: RuleSet, victims: Victims) -> "Candidates":
    few = sum(map(rules.running.pod_count, rules.by_leaf)) <= MAX_PODS_TO_WALK
    # A walk over victims that can only be moved is short already.
    return (Candidates if few or rules.action == "consolidate" else _Ranked)(rules, victims)


@dataclass(slots=True)
class _Scan:
    """How far the candidates have been walked for one shape in one area."""

    shape: Shape
    area: Area
    units: Iterator[Batch]
    found: dict[NodeState, Batch] = field(default_factory=dict)
    untried: list[NodeState] = field(default_factory=list)
    """Nodes with candidates newly found, the next one last."""
    walked_in_vain: int = 0
    """Pods, since the last placement."""
    ranked: Iterator[tuple[NodeState, Batch]] | None = None
    """Set once the walk has been given up."""


class Candidates:
    """One scan serves all alike pods, so a gang costs no more than its victims."""

    def __init__(self, rules: RuleSet, victims: Victims) -> None:
        self._rules, self._victims, self._cycle = rules, victims, rules.cycle
        self._units = iter(_Order(rules))
        self.scan: _Scan | None = None
        self.failures = 0
        """Counted by the search, since the last pod or unit that it could use."""

    def units(self) -> Iterator[Batch]:
        """Pods of one job that go together. Each is worked out once, when it is first reached."""
        self._units, units = tee(self._units)
        return units

    def exist(self) -> bool:
        return any(self.units())

    def for_limits(self) -> Iterator[Batch]:
        """Those whose going might ease a limit or quota that is in the preemptor's way."""
        return self.units()

    def nodes(self, pod: PodState, area: Area) -> Iterator[tuple[NodeState, Batch]]:
        """Each with its candidates so far. The node that took one pod comes first for the next."""
        scan = self.scan
        if scan is None or scan.shape is not pod.shape or scan.area is not area:
            scan = self.scan = _Scan(pod.shape, area, self.units())
        self.failures = scan.walked_in_vain = 0
        while scan.untried or self._find_nodes(scan, pod):
            yield scan.untried[-1], scan.found[scan.untried[-1]]
            scan.untried.pop()
        self.scan = None

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterator[int]:
        """In the order in which the candidates make them large enough."""
        state, wanted = self._cycle.state, min_resources(pods)
        usable = state.columns.facts.admitting_any({pod.shape for pod in pods})
        usable = usable & domains.labelled & (True if area.nodes is None else area.nodes)
        free: dict[int, Resources] = {}
        self._cycle.effort += POD_EFFORT * int(usable.sum())
        for row in np.flatnonzero(usable).tolist():
            domain, node = int(domains.of_row[row]), state.allocations.rows[row]
            free[domain] = plus(free.get(domain, NOTHING), node.free_amounts(View.LATER))
        names = list(domains.ids)
        short = {domain: each for domain, each in free.items() if not within(wanted, each)}
        yield from sorted(free.keys() - short, key=lambda domain: str(names[domain]))
        yield from self._cleared_domains(domains, usable, wanted, short)

    def _cleared_domains(
        self, domains: Domains, usable: Mask, wanted: Resources, free: dict[int, Resources]
    ) -> Iterator[int]:
        for victim in filter(self._victims.is_in_place, chain.from_iterable(self.units())):
            row = self._cycle.trial.placement_of(victim).node.row
            if usable[row] and (domain := int(domains.of_row[row])) in free:
                free[domain] = plus(free[domain], victim.frees)
                if within(wanted, free[domain]):
                    del free[domain]
                    yield domain

    def _find_nodes(self, scan: _Scan, pod: PodState) -> bool:
        state = self._cycle.state
        admitted = state.columns.facts.admission(scan.shape).passes
        while self._walks_on(scan) and (unit := next(scan.units, None)):
            self._cycle.effort += POD_EFFORT * len(unit)
            scan.walked_in_vain += len(unit)
            nodes: dict[str, NodeState] = {}
            for victim in filter(self._victims.is_in_place, unit):
                node = state.allocations.nodes[victim.node or ""]
                if admitted[node.row] and scan.area.includes(node):
                    scan.found.setdefault(node, []).append(victim)
                    nodes[node.name] = node
            if nodes:
                scan.untried = [nodes[name] for name in sorted(nodes, reverse=True)]
                return True
        return False

    def _walks_on(self, scan: _Scan) -> bool:
        return True


class _Order:
    """The named jobs first, and then always from the queue that would be served last."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._cycle = rules, rules.cycle
        self._stacks = {leaf: rules.running.of(leaf) for leaf in rules.by_leaf}
        self._allocated = {queue: queue.allocated for queue in rules.cycle.tree.queues.values()}
        self._ranks: dict[QueueShares | None, list[Rank]] = {None: []}
        self._taken: dict[QueueShares, Resources] = {}
        self._units_left: dict[Job, list[tuple[Batch, Fill]]] = {}
        self._left: dict[Job, Resources] = {}

    def __iter__(self) -> Iterator[Batch]:
        yield from (pods for job in self._rules.named for pods, _ in victim_units(job))
        # Copied only now, since many searches never walk.
        self._stacks = {leaf: list(stack) for leaf, stack in self._stacks.items()}
        self._cycle.effort += QUEUE_EFFORT * len(self._stacks)
        for queue in reversed(self._cycle.tree.queues.values()):
            self._rank(queue)
        # A DaemonSet's pod serves its whole node, and can run nowhere else. So it comes last.
        daemons, to_move = [], 0
        while self._ranks[None]:
            leaf = self._ranks[None].pop().queue
            while leaf.children:
                leaf = self._ranks[leaf].pop().queue
            only_moves = not self._rules.by_leaf[leaf].may_take_from(leaf)
            to_move += only_moves
            if only_moves and to_move > MAX_UNITS_TO_MOVE:
                self._stacks[leaf].clear()
            elif is_daemon((unit := self._take(leaf))[0]):
                daemons.append(unit)
            else:
                yield unit
            for queue in leaf.path:
                self._rank(queue)
        yield from daemons

    def _rank(self, queue: QueueShares) -> None:
        leaf = queue
        while leaf.children and self._ranks.get(leaf):
            leaf = self._ranks[leaf][-1].queue
        if job := self._next_job(leaf):
            loss = plus(self._taken.get(queue, NOTHING), self._left[job])
            rank = Rank(queue, self._allocated[queue], NOTHING, loss)
            insort(self._ranks.setdefault(queue.parent, []), rank)

    def _next_job(self, leaf: QueueShares) -> Job | None:
        stack = self._stacks.get(leaf)
        while stack and self._rules.by_leaf[leaf].outranks(stack[-1][1]):
            order, job = stack[-1]
            if job not in self._units_left:
                self._cycle.effort += JOB_EFFORT
                self._units_left[job] = self._units_of(job, leaf)[::-1]
                self._left[job] = cost([pod for pods, _ in self._units_left[job] for pod in pods])
            units = self._units_left[job]
            # As a job shrinks to its minimum, it falls behind those that are still above.
            if units and order == (order := job.order(units[-1][1])):
                return job
            stack.pop()
            if units:
                insort(stack, (order, job), key=itemgetter(0))
        return None

    def _take(self, leaf: QueueShares) -> Batch:
        job = self._stacks[leaf][-1][1]
        pods, _ = self._units_left[job].pop()
        self._cycle.effort += VICTIM_EFFORT
        self._left[job] = plus(self._left[job], cost(pods), -1)
        for queue in leaf.path:
            self._taken[queue] = plus(self._taken.get(queue, NOTHING), cost(pods))
        return pods

    def _units_of(self, job: Job, leaf: QueueShares) -> list[tuple[Batch, Fill]]:
        rules, rule = self._rules, self._rules.by_leaf[leaf]
        units = [] if job in rules.named or rule.spares(job) else victim_units(job)
        if units and (runtime_ms := rule.min_runtime_ms(leaf)):
            started_ms = job.running_since_ms
            if started_ms is not None and self._cycle.state.now_ms < started_ms + runtime_ms:
                rules.too_young.add(job)
                rules.note_protection(started_ms + runtime_ms)
                return [unit for unit in units if unit[1] is Fill.ABOVE_MINIMUM]
        return units


class _Ranked(Candidates):
    """Close to the walk's order. It counts on no pod that could merely be moved."""

    def __init__(self, rules: RuleSet, victims: Victims) -> None:
        super().__init__(rules, victims)
        self._columns, self._walked_in_vain = rules.running.columns, rules.running.walked_in_vain
        self._too_young: Mask | None = None
        self._named_pods = sum(len(job.pods) for job in rules.named)
        # Only a lone pod's search can build the columns later, and still find the trial untouched.
        if len(rules.preemptor.batch) > 1 or rules.preemptor.is_capped:
            self._columns()
        if any(rule.min_runtime_ms(leaf) for leaf, rule in rules.by_leaf.items()):
            self._evictable()
        self._may_walk = self._too_young is None or self._too_young.sum() <= MAX_TOO_YOUNG_TO_WALK

    def exist(self) -> bool:
        return True

    def for_limits(self) -> Iterator[Batch]:
        leaf, wanted = self._rules.preemptor.leaf, self._rules.preemptor.wanted
        columns, eased = self._columns(), set()
        while (found := over_limit(leaf, wanted, wanted)) and found not in eased:
            eased.add(found)
            below = np.array([found.queue in each.path for each in columns.leaves])
            for index in self._in_order(np.flatnonzero(self._evictable() & below[columns.leaf])):
                if over_limit(leaf, wanted, wanted) != found:
                    break
                self._cycle.effort += POD_EFFORT
                if (pod := self._pod_at(index)).node is not None and found.amount(pod.charge):
                    if self.failures == MAX_FAILED_FOR_LIMIT:
                        return
                    yield [pod]

    def _cleared_domains(
        self, domains: Domains, usable: Mask, wanted: Resources, free: dict[int, Resources]
    ) -> Iterator[int]:
        most = self._columns().most_amount
        lacking = np.zeros((len(NOTHING.basic), len(domains.ids)), np.int64)
        for domain, amounts in free.items():
            lacking[:, domain] = [max(0, min(most, n)) for n in plus(wanted, amounts, -1).basic]
        usable = usable & np.isin(domains.of_row, list(free))
        return (domain for domain, _, _ in self._cleared(domains.of_row, usable, lacking))

    def _walks_on(self, scan: _Scan) -> bool:
        walks = self._may_walk and (self._rules.action, scan.shape) not in self._walked_in_vain
        most = self._named_pods + (MAX_WALKED_IN_VAIN if walks else 0)
        return scan.ranked is None and scan.walked_in_vain < most

    def _find_nodes(self, scan: _Scan, pod: PodState) -> bool:
        if super()._find_nodes(scan, pod):
            return True
        if scan.ranked is None:
            scan.ranked, self.failures = self._ranked_nodes(pod, scan.area), 0
        skipped = max(0, self.failures - MAX_FAILED_NODES) ** 2
        if found := next(islice(scan.ranked, skipped, None), None):
            node, victims = found
            scan.found[node] = list(dict.fromkeys([*scan.found.get(node, ()), *victims]))
            scan.untried = [node]
        return found is not None

    def _ranked_nodes(self, pod: PodState, area: Area) -> Iterator[tuple[NodeState, Batch]]:
        """Each with the first of its victims that might do, and then again with all of them."""
        state, shape = self._cycle.state, pod.shape
        self._walked_in_vain.add((self._rules.action, shape))
        columns, later = state.columns, View.LATER
        usable = (costs(columns, shape, View.EMPTY) != UNFIT) & _within_reach(state, pod, area)
        free = columns.free_gpu_milli(later), *(columns.free(r, later) for r in ("cpu", "memory"))
        lacking = np.array(
            [need - each for need, each in zip(shape.min_resources.basic, free, strict=True)]
        )
        for row, picks, needed in self._cleared(np.arange(len(usable)), usable, lacking):
            victims = [self._pod_at(index) for index in picks.tolist()]
            yield state.allocations.rows[row], victims[:needed]
            if needed < len(victims):
                yield state.allocations.rows[row], victims

    def _cleared(
        self, of_row: Ints, usable: Mask, lacking: Ints
    ) -> Iterator[tuple[int, Ints, int]]:
        """Groups of nodes whose victims free what they lack, which is given as `frees` is.

        Each comes with its victims' positions in the columns, in order, and how many it needs.
        """
        columns = self._columns()
        lacking = np.minimum(lacking, columns.most_amount)
        picks = np.flatnonzero(self._evictable() & usable[columns.row])
        groups = of_row[columns.row[picks]]
        freed = np.zeros_like(lacking)
        for sums, frees in zip(freed, columns.frees, strict=True):
            np.add.at(sums, groups, frees[picks])
        picks = picks[np.logical_and.reduce(freed >= lacking)[groups]]
        if not len(picks):
            return
        picks = self._in_order(picks)
        positions = np.argsort(of_row[columns.row[picks]], kind="stable")
        picks = picks[positions]
        groups = of_row[columns.row[picks]]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        sizes = np.diff(starts, append=len(picks))
        enough = np.ones(len(picks), np.bool_)
        for lacks, frees in zip(lacking, columns.frees, strict=True):
            sums = np.cumsum(own := frees[picks])
            enough &= sums - np.repeat((sums - own)[starts], sizes) >= lacks[groups]
        needed = np.add.reduceat(~enough, starts, dtype=np.int64) + 1
        for each in np.argsort(positions[starts + needed - 1], kind="stable"):
            victims = picks[starts[each] : starts[each] + sizes[each]]
            yield int(groups[starts[each]]), victims, int(needed[each])

    def _in_order(self, picks: Ints) -> Ints:
        self._cycle.effort += len(picks) // PODS_RANKED_PER_EFFORT
        exposure = self._columns().exposure()[picks]
        exposure[self._named()[picks]] = np.iinfo(np.int64).max
        return picks[np.argsort(exposure, kind="stable")[::-1]]

    def _evictable(self) -> Mask:
        """By the queues' figures as they stand in the trial."""
        by_leaf, columns = self._rules.by_leaf, self._columns()
        self._cycle.effort += QUEUE_EFFORT * len(columns.leaves)
        self._cycle.effort += len(columns.pods) // PODS_RANKED_PER_EFFORT
        opened = {leaf: rule for leaf, rule in by_leaf.items() if rule.is_promising(leaf)}
        evictable = np.zeros_like(columns.in_place)
        for rule in set(opened.values()):
            its = np.array([opened.get(leaf) is rule for leaf in columns.leaves])[columns.leaf]
            if rule.below_priority is not None:
                its &= columns.priority < rule.below_priority
            evictable |= its & columns.in_place
        named = self._named() & columns.in_place
        runtimes_ms = [opened[q].min_runtime_ms(q) if q in opened else 0 for q in columns.leaves]
        if any(runtimes_ms):
            runtime_ms = np.array(runtimes_ms, np.int64)[columns.leaf]
            until_ms = columns.started_ms + runtime_ms
            young = evictable & ~named & (runtime_ms > 0) & (until_ms > self._cycle.state.now_ms)
            if young.any():
                self._rules.note_protection(int(until_ms[young].min()))
            self._too_young = young if self._too_young is None else young | self._too_young
            evictable &= ~young | columns.above_minimum
        return np.asarray(evictable | named)

    def _named(self) -> Mask:
        pods, jobs = self._columns().pods, self._rules.named
        if not jobs:
            return np.zeros(len(pods), np.bool_)
        self._cycle.effort += len(pods) // PODS_GLANCED_PER_EFFORT
        return np.array([pod.job in jobs for pod in pods], np.bool_)

    def _pod_at(self, index: int) -> PodState:
        pod = self._columns().pods[index]
        if self._too_young is not None and self._too_young[index]:
            self._rules.too_young.add(job_of(pod))
        return pod


def _within_reach(state: ClusterState, pod: PodState, area: Area) -> Mask:
    """Without the nodes that are closed to it for a reason that no eviction removes."""
    needs, reach = pod.shape.needs, np.ones(len(state.allocations.rows), np.bool_)
    for mask in (area.nodes, area.affordable):
        reach = reach if mask is None else reach & mask
    checks = list(plan_volumes(state, pod).checks) if needs.claims else []
    if needs.pod_rules:
        checks += inter_pod_checks(state, pod, needs.pod_rules, [], View.LATER)
    lasting = ("VolumeAffinity", "StorageCapacity", "PodAffinity")
    return passing(reach, (c for c in checks if c.constraint in lasting))
