"""The pods that one search may take, in which order of precedence, and what each would lose."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.placement.affinity_and_spread import Conflict
from headrace.core.engine.placement.search import fits_any_node
from headrace.core.engine.preemption.rules import Rule, RuleSet, may_move
from headrace.core.engine.preemption.running_jobs import PodColumns
from headrace.core.engine.preemption.victims import Victims
from headrace.core.engine.work_limits import POD_EFFORT, PODS_RANKED_PER_EFFORT, QUEUE_EFFORT
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, within
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.queue_info import QueueShares, Rank

_LOWEST, _HIGHEST = -(1 << 62), 1 << 62
# These keep every product and every sum of costs within an integer.
_MOST_GPUS = 1 << 20
_MOST_SECONDS = 1 << 28
_MOST_TIE_BITS = 45


def has_no_candidates(rules: RuleSet) -> bool:
    """A cheap test, which spares the indexing of all running jobs."""
    if rules.mover or rules.named:
        return False
    cycle, running, by_leaf = rules.cycle, rules.running, rules.by_leaf
    leaves = [q for q, rule in by_leaf.items() if running.has_any_below(q, rule.below_priority)]
    cycle.effort += POD_EFFORT * len(leaves)
    if not leaves or any(by_leaf[leaf].may_take_from(leaf) for leaf in leaves):
        return not leaves
    # They can only be moved, which frees nothing in all.
    free = cycle.state.columns.free_in_all(View.LATER)
    return not within(min_resources(rules.preemptor.batch), free)


class Costs:
    """What each pod would lose. The costs of victims add up, and are compared field by field."""

    def __init__(self, columns: PodColumns, queue_ranks: Ints, named: Mask, now_ms: int) -> None:
        works = columns.has_started & ~named
        gpus, cpu = np.minimum(columns.gpus, _MOST_GPUS), np.minimum(columns.frees[1], _MOST_GPUS)
        if "priorities" not in columns.derived:
            columns.derived["priorities"] = np.unique(columns.priority, return_inverse=True)
        levels, priority = columns.derived["priorities"]
        in_set = np.bincount(columns.pod_set, minlength=len(gpus))[columns.pod_set]
        is_needed = (columns.seniority >= in_set - columns.minimum) & ~columns.is_spare
        order = (queue_ranks[columns.leaf] * len(levels) + priority) * 2 + is_needed
        order -= order.min(initial=_HIGHEST)
        lost, without_gpus = gpus * works, works & (gpus == 0)
        self.fields: list[Ints] = [
            lost,
            lost * order,
            lost * np.clip((now_ms - columns.started_ms) // 1000, 0, _MOST_SECONDS),
            without_gpus * (order + 1),
            without_gpus * cpu,
            # A pod that has not started loses no work, and a named one none that a rule protects.
            ~works * (gpus + 1) * priority,
            np.where(works, 0, gpus),
            columns.age_rank() + 1,
            # A job's later subgroups go first, and in each its later pods.
            columns.pod_set - columns.job + columns.seniority,
        ]
        self.gpus = lost
        most_pods = int(np.bincount(columns.job).max() + np.bincount(columns.row).max())
        self._most_gpus = int(lost.max()) * most_pods
        room = min(_MOST_TIE_BITS, 60 - self._most_gpus.bit_length())
        self.ties, self._tie_bits, left_out = _packed(self.fields[1:], most_pods, room)
        """With `gpus`, it makes a score that fits one integer."""
        self.last_ties = _packed(left_out, most_pods, 62)[0] if left_out else np.zeros_like(lost)
        """It decides between equal scores."""

    def score(self, gpus: int, ties: int) -> int:
        bits = self._tie_bits
        return min(gpus, self._most_gpus) << bits | min(ties, (1 << bits) - 1)

    def scores(self, gpus: Ints, ties: Ints) -> Ints:
        bits = self._tie_bits
        gpus, ties = np.minimum(gpus, self._most_gpus), np.minimum(ties, (1 << bits) - 1)
        return np.asarray(gpus << bits | ties)

    def gpus_in(self, score: int) -> int:
        return score >> self._tie_bits

    def split(self, scores: Ints) -> tuple[Ints, Ints]:
        return scores >> self._tie_bits, scores & (1 << self._tie_bits) - 1

    def total(self, positions: list[int]) -> tuple[int, ...]:
        at = np.array(positions, np.intp)
        return tuple(sum(field[at].tolist()) for field in self.fields)


def _packed(fields: list[Ints], most_pods: int, room: int) -> tuple[Ints, int, list[Ints]]:
    """In one integer, in which sums over so many pods keep their order. Also its bits.

    A field that finds too little `room` is rounded, and is returned with those that found none.
    """
    packed, used = np.zeros_like(fields[0]), 0
    for index, field in enumerate(fields):
        if most := int(field.max()):
            unit = 1 if (field % 1000).any() else 1000
            needed = (most // unit * most_pods).bit_length()
            bits = min(needed, room - used)
            packed, used = packed << bits | field // unit >> needed - bits, used + bits
            if bits < needed:
                return packed, used, fields[index:]
    return packed, used, []


class Pool(NamedTuple):
    """The candidates of one pass, as the queues stood when it was last drawn up."""

    pods: Mask
    costs: Costs
    promising: Mask
    """Without those of queues that can lose nothing more."""


class Candidates:
    def __init__(self, rules: RuleSet, victims: Victims) -> None:
        self._rules, self._victims, self._cycle = rules, victims, rules.cycle
        self.columns = columns = rules.running.columns(rules.by_leaf, rules.named)
        self._rule_of = [rules.by_leaf.get(leaf) for leaf in columns.leaves]
        self.spend()
        self.named = columns.of_jobs(rules.named)
        below = [
            _LOWEST
            if not rule
            else _HIGHEST
            if rule.below_priority is None
            else rule.below_priority
            for rule in self._rule_of
        ]
        self._outranked = columns.priority < np.array([*below, _LOWEST])[columns.leaf]
        opened = columns.leaf < len(columns.leaves) if rules.mover else self._outranked
        opened = opened & columns.is_preemptible | self.named
        self._open = opened & columns.in_place & ~columns.of_jobs([rules.preemptor.job])
        self._too_young = self._find_young()
        self._evictable = self.named | self._promising(self._open & self._outranked)
        self._spared: dict[Job, bool] = {}
        self._rivals: dict[Hashable, Mask] = {}

    def pools(self) -> Iterator[Mask]:
        """Each has the one before it and more, and is tried only if that one has failed."""
        columns, evictable = self.columns, self._evictable
        able = self._open & ~self.protected() & ~(self._too_young & ~self._can_shrink())
        # A DaemonSet's pod serves its whole node, and can run nowhere else.
        work, last = able & ~columns.is_daemon, np.zeros_like(able)
        unstarted = self._movable(work & ~evictable & ~columns.has_started)

        def each_pool() -> Iterator[Mask]:
            last_resort = self._where(work & evictable, lambda rule, q: rule.is_last_resort(q))
            yield unstarted | work & evictable & ~(last_resort & columns.has_started & ~self.named)
            yield unstarted | work & evictable
            unlikely = able & ~evictable & self._outranked
            takeable = evictable | self._where(unlikely, lambda rule, q: rule.may_take_from(q))
            yield (movable := work & takeable | self._movable(work & ~takeable))
            yield movable | able & takeable

        for pool in each_pool():
            if (pool & ~last).any():
                yield (last := pool)

    def draw_up(self, pods: Mask) -> Pool:
        """By the queues' figures as they stand in the trial."""
        columns, ranks = self.columns, self._queue_ranks()
        self.spend()
        key = ranks.tobytes(), self.named.tobytes()
        if (known := columns.derived.get("costs")) is None or known[0] != key:
            costs = Costs(columns, ranks, self.named, self._cycle.state.now_ms)
            known = columns.derived["costs"] = key, costs
        if not self._victims.by_job:
            return Pool(pods, known[1], pods)
        of_queues = pods & self._evictable & ~self.named
        spent = of_queues & ~self._promising(of_queues) | self.protected()
        return Pool(pods, known[1], pods & ~spent)

    def protected(self) -> Mask:
        """Those that the rules would let go, but that are immune or that a budget shields."""
        columns, disruptions = self.columns, self._cycle.disruptions
        protected = columns.is_immune
        if self._cycle.state.catalog.budgets:
            spent = np.array([disruptions.is_spent(pod) for pod in columns.examples], np.bool_)
            protected = protected | spent[columns.kind] & columns.has_started
        return protected & self._open

    def protected_victims(self) -> Mask:
        return self.protected() & self._evictable

    def in_place(self) -> Mask:
        """Of all pods in the columns, candidates or not."""
        in_place = self.columns.in_place.copy()
        by_job = self._victims.by_job.values()
        in_place[self.columns.positions(pod for pods in by_job for pod in pods)] = False
        return in_place

    def surplus(self, in_place: Mask) -> Ints:
        """How many pods each one's set has above its minimum."""
        sets = self.columns.pod_set
        return np.bincount(sets[in_place], minlength=len(sets))[sets] - self.columns.minimum

    def rivals(self, conflict: Conflict) -> Mask:
        """Those that count against the pod, wherever they are."""
        if (rivals := self._rivals.get(conflict.key)) is None:
            columns = self.columns
            suspects = (conflict.counts[columns.row] > 0) | ~self.in_place()
            picks = np.flatnonzero(suspects & self._open)
            self._cycle.effort += POD_EFFORT * len(picks)
            rivals = self._rivals[conflict.key] = np.zeros_like(suspects)
            rivals[picks] = [conflict.is_with(columns.pods[at]) for at in picks.tolist()]
        return rivals

    def among(self, pods: Iterable[PodState], pool: Pool) -> Batch:
        """Those of these that are in the pool, and still in place."""
        position, in_pool, taken = self.columns.position, pool.pods.data, self._victims.by_job
        found = []
        for pod in pods:
            if (at := position.get(pod)) is not None and in_pool[at] and (job := pod.job):
                if (spared := self._spared.get(job)) is None:
                    leaf_and_rule = self._rules.queue_rule(job)
                    spared = self._spared[job] = bool(
                        leaf_and_rule and leaf_and_rule[1].spares(job)
                    )
                if not (spared or pod in taken.get(job, ())):
                    found.append(pod)
        return found

    def not_taken(self, pods: Batch) -> Batch:
        taken = self._victims.by_job
        return [pod for pod in pods if pod.job not in taken or pod not in taken[pod.job]]

    def may_evict(self, pod: PodState) -> bool:
        """If not, it can only be moved."""
        # A queue that has lost enough may yet lose more, if a larger loss counts as its last.
        if self._victims.by_job and self._evictable[self.columns.position[pod]]:
            return True
        return self._rules.may_evict(job_of(pod))

    def is_too_young(self, pod: PodState) -> bool:
        """Within its minimum runtime, a job loses only the pods above its minimum."""
        at = self.columns.position.get(pod)
        return at is not None and bool(self._too_young[at])

    def keeps_minimum(self) -> Mask:
        return self._too_young & ~self.columns.is_spare

    def most_gpus(self, pods: Mask) -> int:
        """An upper bound on those that the rules could let these lose."""
        columns, charged = self.columns, pods & ~self.named
        if ((columns.frees[0] != columns.gpus) & pods).any():
            return UNLIMITED
        by_job, sums = np.zeros_like(columns.gpus), np.zeros(len(columns.leaves) + 1, np.int64)
        largest = np.zeros_like(sums)
        np.add.at(by_job, columns.job, columns.gpus)
        np.add.at(sums, columns.leaf[charged], columns.gpus[charged])
        np.maximum.at(largest, columns.leaf[charged], by_job[columns.job[charged]])
        most = int(columns.gpus[pods & self.named].sum())
        for at in np.flatnonzero(sums).tolist():
            if (rule := self._rule_of[at]) and (spare := rule.spare_gpus(columns.leaves[at])) > 0:
                most += min(sums.item(at), spare - 1 + largest.item(at))
        return most

    def spend(self) -> None:
        """For some passes over the columns."""
        self._cycle.effort += len(self.columns.pods) // PODS_RANKED_PER_EFFORT

    def _where(self, pods: Mask, holds: Callable[[Rule, QueueShares], bool]) -> Mask:
        """Those of these whose queue passes this test of its rule."""
        columns, passes = self.columns, np.zeros(len(self._rule_of) + 1, np.bool_)
        passes[columns.leaf[pods]] = True
        for at in np.flatnonzero(passes).tolist():
            self._cycle.effort += POD_EFFORT
            rule = self._rule_of[at] if at < len(self._rule_of) else None
            passes[at] = rule is not None and holds(rule, columns.leaves[at])
        return pods & passes[columns.leaf]

    def _promising(self, pods: Mask) -> Mask:
        return self._where(pods, lambda rule, leaf: rule.is_promising(leaf))

    def _can_shrink(self) -> Mask:
        if not self._too_young.any():
            return self._too_young
        return (self.surplus(self.columns.in_place) > 0) | self.columns.is_spare

    def _movable(self, pods: Mask) -> Mask:
        columns, cycle, movable = self.columns, self._cycle, np.zeros_like(pods)
        fits = np.zeros(len(columns.examples), np.bool_)
        for kind in np.flatnonzero(np.bincount(columns.kind[pods])).tolist():
            cycle.effort += POD_EFFORT
            fits[kind] = fits_any_node(cycle.state, columns.examples[kind].shape, View.LATER)
        if (pods := pods & fits[columns.kind]).any():
            # 0 until it has been asked, and then 1 or -1.
            known = columns.derived.setdefault("may move", np.zeros(len(pods), np.int8))
            new = np.flatnonzero(pods & (known == 0))
            cycle.shared_effort += POD_EFFORT * len(new)
            known[new] = [2 * may_move(cycle, columns.pods[at]) - 1 for at in new.tolist()]
            movable = pods & (known > 0)
        return movable

    def _find_young(self) -> Mask:
        columns, mover = self.columns, self._rules.mover
        if not any(leaf.longest_min_runtime_ms for leaf in columns.leaves):
            return np.zeros_like(self._open)
        rules = list(zip(columns.leaves, self._rule_of, strict=True))
        evicting = [rule.min_runtime_ms(leaf) if rule else 0 for leaf, rule in rules]
        moving = [mover.min_runtime_ms(leaf) if mover else 0 for leaf, _ in rules]
        evicting_ms, moving_ms = (np.array([*ms, 0])[columns.leaf] for ms in (evicting, moving))
        runtime_ms = np.where(self._outranked, evicting_ms, moving_ms)
        until_ms = columns.running_since_ms() + runtime_ms
        young = self._open & ~self.named & (runtime_ms > 0) & (until_ms > self._cycle.state.now_ms)
        if young.any():
            self._rules.note_protection(int(until_ms[young].min()))
        return young

    def _queue_ranks(self) -> Ints:
        """0 for the queue that would be served last, and the same for queues that stand alike."""
        ranks, leaves = np.zeros(len(self._rule_of) + 1, np.int64), self._rules.by_leaf
        if len(leaves) > 1:
            self._cycle.effort += QUEUE_EFFORT * len(leaves)
            queues = {queue for leaf in leaves for queue in leaf.path}
            keys = {queue: Rank(queue, queue.allocated, NOTHING).key for queue in queues}
            paths = {leaf: tuple(keys[queue] for queue in reversed(leaf.path)) for leaf in leaves}
            rank = {path: at for at, path in enumerate(sorted(set(paths.values()), reverse=True))}
            ranks[:-1] = [rank[paths[leaf]] if leaf in paths else 0 for leaf in self.columns.leaves]
        return ranks
