"""Whom each action may take from, and how much."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.order import Turn
from headrace.core.amounts import NOTHING, UNLIMITED, Amounts, plus, within
from headrace.core.jobs.batches import bulk
from headrace.core.jobs.job import Job
from headrace.core.queues.capacity import over_limit, over_quota
from headrace.core.queues.ranks import Rank
from headrace.core.queues.shares import QueueShares
from headrace_schemas.decisions import Action

_MILLI = 1000


class Loss(NamedTuple):
    """Pods that a queue loses at one stroke, and that are not placed elsewhere."""

    leaf: QueueShares
    amounts: Amounts
    whole: bool = False
    """The job stops, so it will be waiting for just this much."""


class Rule:
    """Judges by the queues' figures as they stand in the trial."""

    action: Action
    max_moved_jobs: int | None = None
    only_below_priority: int | None = None

    def __init__(self, cycle: Cycle, turn: Turn) -> None:
        self.cycle, self.job, self.leaf = cycle, turn.job, turn.leaf
        self.batch, self.wanted = turn.batch, cycle.prices.least_cost(turn.batch)
        self.price_varies = cycle.prices.varies(turn.batch)
        self.is_capped = over_limit(self.leaf, self.wanted, self.wanted) is not None
        """A limit is in the job's way, so it needs victims even where there is room."""

    def applies(self) -> bool:
        """Whether the waiting job may use this action at all."""
        return self.job.spec.preemptible or not over_quota(self.leaf, self.wanted)

    def gpu_allowance(self) -> int:
        """How much more the job may come to cost by this action, whatever its limits allow."""
        return UNLIMITED

    def leaves(self) -> Iterable[QueueShares]:
        return (queue for queue in self.cycle.tree.queues.values() if not queue.children)

    def outranks(self, victim: Job) -> bool:
        return self.only_below_priority is None or victim.spec.priority < self.only_below_priority

    def leaves_alone(self, victim: Job) -> bool:
        return victim is self.job

    def may_take_from(self, leaf: QueueShares) -> bool:
        """If not, that queue's pods can only be moved."""
        return True

    def is_promising(self, leaf: QueueShares) -> bool:
        """If not, that queue's losses are so seldom allowed that a large search looks elsewhere."""
        return self.may_take_from(leaf)

    def allows(self, losses: Sequence[Loss]) -> bool:
        return True

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        return _inherited(queue.queue.preempt_min_runtime_ms for queue in leaf.path)


class Preempt(Rule):
    action = "preempt"

    def __init__(self, cycle: Cycle, turn: Turn) -> None:
        super().__init__(cycle, turn)
        self.only_below_priority = turn.job.spec.priority

    def leaves(self) -> Iterable[QueueShares]:
        return (self.leaf,)


class Reclaim(Rule):
    action = "reclaim"

    def __init__(self, cycle: Cycle, turn: Turn) -> None:
        super().__init__(cycle, turn)
        self._claim = {queue: plus(queue.allocated, self.wanted) for queue in self.leaf.path}
        """For each queue above the job, what it would have with it, before anybody is evicted."""

    def applies(self) -> bool:
        return within(self._claim[self.leaf], self.leaf.fair_share) and super().applies()

    def gpu_allowance(self) -> int:
        return self.leaf.fair_share[0] - self.leaf.allocated[0]

    def leaves(self) -> Iterable[QueueShares]:
        return (leaf for leaf in super().leaves() if leaf is not self.leaf)

    def may_take_from(self, leaf: QueueShares) -> bool:
        ours, theirs = self._split(leaf)
        return self._has_too_much(ours, theirs, theirs.allocated)

    def is_promising(self, leaf: QueueShares) -> bool:
        return self.may_take_from(leaf) and not self._oversaturates(Loss(leaf, NOTHING))

    def allows(self, losses: Sequence[Loss]) -> bool:
        """Each queue had too much until its last loss, which may be any one of them."""
        excused: dict[QueueShares, bool] = {}
        for leaf, amounts, whole in losses:
            ours, theirs = self._split(leaf)
            before = plus(theirs.allocated, amounts)
            excused[theirs] = excused.get(theirs) or (
                self._has_too_much(ours, theirs, before)
                and not (whole and self._comes_first(ours, theirs, amounts))
            )
        return all(excused.values()) and not any(map(self._oversaturates, set(losses)))

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        by_split = self.cycle.state.policy.reclaim_min_runtime_from == "lca"
        start = self._split(leaf)[1] if by_split else leaf
        return _inherited(queue.queue.reclaim_min_runtime_ms for queue in start.path)

    def _has_too_much(self, ours: QueueShares, theirs: QueueShares, allocated: Amounts) -> bool:
        within_quota = within(self._claim[ours], ours.deserved)
        return not within(allocated, theirs.allocatable) or (
            within_quota and not within(allocated, theirs.deserved)
        )

    def _comes_first(self, ours: QueueShares, theirs: QueueShares, lost: Amounts) -> bool:
        """Whether the stopped job would be served before ours, and so be owed the same room."""
        mine = Rank(ours, plus(self._claim[ours], self.wanted, -1), self.wanted)
        return Rank(theirs, theirs.allocated, lost).standing < mine.standing

    def _oversaturates(self, loss: Loss) -> bool:
        """Whether our side would end as far over its share as theirs, who would take it back."""
        ours, theirs = self._split(loss.leaf)
        multiplier = self.cycle.state.policy.saturation_multiplier_milli
        return any(
            (self.wanted[r] or loss.amounts[r])
            and ours.allocated[r] > ours.fair_share[r]
            and theirs.fair_share[r] > 0
            and ours.allocated[r] * theirs.fair_share[r] * multiplier
            >= theirs.allocated[r] * ours.fair_share[r] * _MILLI
            for r in range(len(self.wanted))
        )

    def _split(self, leaf: QueueShares) -> tuple[QueueShares, QueueShares]:
        """The two queues, one above each, that are siblings."""
        ours, theirs, depth = self.leaf.path, leaf.path, -1
        while ours[depth] is theirs[depth]:
            depth -= 1
        return ours[depth], theirs[depth]


class Consolidate(Rule):
    action = "consolidate"

    def __init__(self, cycle: Cycle, turn: Turn) -> None:
        super().__init__(cycle, turn)
        self.max_moved_jobs = cycle.state.policy.max_moved_jobs

    def applies(self) -> bool:
        columns, view = self.cycle.state.columns, self.cycle.later
        return (
            bool(self.max_moved_jobs)
            and self.job.spec.preemptible
            and not self.is_capped
            and within(bulk(self.batch), columns.free_in_all(view))
        )

    def leaves_alone(self, victim: Job) -> bool:
        # Nothing would replace a bare pod, and without queues nobody has agreed to lose one.
        bare = victim.spec.lone and not any(pod.membership.owner for pod in victim.pods.values())
        return super().leaves_alone(victim) or (bare and not self.cycle.state.catalog.queues)

    def may_take_from(self, leaf: QueueShares) -> bool:
        return False

    def allows(self, losses: Sequence[Loss]) -> bool:
        return not losses

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        # A move restarts the pod, which is what both minimums are there to prevent.
        reclaim_ms = _inherited(queue.queue.reclaim_min_runtime_ms for queue in leaf.path)
        return max(reclaim_ms, super().min_runtime_ms(leaf))


def _inherited(values_ms: Iterable[int | None]) -> int:
    return next((value for value in values_ms if value is not None), 0)
