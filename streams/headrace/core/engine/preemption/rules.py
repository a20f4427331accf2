"""Whom each action may take from, and how much."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.queue_order import Attempt
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, Resources, least, plus, within
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.pod_batches import bulk
from headrace.core.projections.queue_shares import (
    Excess,
    QueueShares,
    Rank,
    excess,
    over_quota,
    within_share,
)
from headrace_schemas.decisions import Action

_MILLI = 1000
# The controllers that make a new pod for one that was evicted, and let it go to any node.
_REPLACING_OWNERS = frozenset(
    (
        "ReplicationController",
        *(f"{kind}.apps" for kind in ("Deployment", "ReplicaSet", "StatefulSet")),
        "Job.batch",
        *(f"{kind}Job.kubeflow.org" for kind in ("JAX", "MPI", "PyTorch", "TF", "XGBoost")),
        "RayCluster.ray.io",
    )
)


class Loss(NamedTuple):
    """Pods that a queue loses at one stroke, and that are not placed elsewhere."""

    leaf: QueueShares
    amounts: Resources
    whole: bool = False
    """The job stops, so it will be waiting for just this much."""
    running: bool = False


class Rule:
    """Judges by the queues' figures as they stand in the trial."""

    action: Action
    max_moved_jobs: int | None = None
    only_below_priority: int | None = None
    takes_backfill = True

    def __init__(self, cycle: Cycle, attempt: Attempt) -> None:
        self.cycle, self.job, self.leaf = cycle, attempt.job, attempt.leaf
        self.batch, self.wanted = attempt.batch, cycle.charges.least_cost(attempt.batch)
        self.charge_varies = cycle.charges.varies(attempt.batch)
        self.is_capped = self.excess(self.wanted) is not None
        """A limit or quota is in the job's way, so it needs victims even where there is room."""
        self.by_pod = not cycle.state.catalog.queues
        """Without queues each pod has its own priority, even in a gang."""
        own = [pod.priority for pod in attempt.batch] if self.by_pod else []
        self.priority = min(own, default=attempt.job.spec.priority)

    def excess(self, unplaced: Resources) -> Excess | None:
        """What the job would pass, if this much of it were added to its queues."""
        return excess(self.leaf, self.wanted, self.job.spec.preemptible, unplaced)

    def applies(self) -> bool:
        """Whether the waiting job may use this action at all."""
        return self.job.spec.preemptible or not over_quota(self.leaf, self.wanted, self.wanted)

    def gpu_allowance(self) -> int:
        """How much more the job may come to cost by this action, whatever its limits allow."""
        return UNLIMITED

    def leaves(self) -> Iterable[QueueShares]:
        return (queue for queue in self.cycle.tree.queues.values() if not queue.children)

    def outranks(self, victim: Job) -> bool:
        return self.only_below_priority is None or victim.spec.priority < self.only_below_priority

    def leaves_alone(self, victim: Job) -> bool:
        return victim is self.job

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        """If not, that queue's pods, or this job's, can only be moved."""
        return True

    def is_promising(self, leaf: QueueShares) -> bool:
        """If not, that queue's losses are so seldom allowed that a large search looks elsewhere."""
        return self.may_take_from(leaf)

    def allows(self, losses: Sequence[Loss]) -> bool:
        return True

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        return leaf.preempt_min_runtime_ms


class TakeUnprotected(Rule):
    """Nobody's work is disturbed while a broken gang or a placeholder could go instead."""

    action = "preempt"
    takes_backfill = False

    def applies(self) -> bool:
        """Even beyond the quota for non-preemptible work, which a broken gang may be using."""
        return True

    def leaves(self) -> Iterable[QueueShares]:
        return ()


class Preempt(Rule):
    action = "preempt"

    def __init__(self, cycle: Cycle, attempt: Attempt) -> None:
        super().__init__(cycle, attempt)
        self.only_below_priority = self.priority
        self._has_equal: dict[Job, bool] = {}

    def leaves_alone(self, victim: Job) -> bool:
        if self.by_pod and not victim.spec.lone and victim not in self._has_equal:
            self._has_equal[victim] = any(p.priority >= self.priority for p in victim.placed())
        return super().leaves_alone(victim) or self._has_equal.get(victim, False)

    def leaves(self) -> Iterable[QueueShares]:
        return (self.leaf,)


class Reclaim(Rule):
    action = "reclaim"

    def __init__(self, cycle: Cycle, attempt: Attempt) -> None:
        super().__init__(cycle, attempt)
        self._claim = {queue: plus(queue.allocated, self.wanted) for queue in self.leaf.path}
        """For each queue above the job, what it would have with it, before anybody is evicted."""

    def applies(self) -> bool:
        fair = within_share(self.wanted, self._claim[self.leaf], self.leaf.fair_share)
        return fair and super().applies()

    def gpu_allowance(self) -> int:
        return self.leaf.fair_share[0] - self.leaf.allocated[0]

    def leaves(self) -> Iterable[QueueShares]:
        return (leaf for leaf in super().leaves() if leaf is not self.leaf)

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        ours, theirs = self._split(leaf)
        with_gpus = victim is not None and any(p.shape.wants_gpus for p in victim.pods.values())
        return self._has_too_much(ours, theirs, theirs.allocated, with_gpus)

    def is_promising(self, leaf: QueueShares) -> bool:
        return self.may_take_from(leaf) and not self._oversaturates(Loss(leaf, NOTHING))

    def allows(self, losses: Sequence[Loss]) -> bool:
        """Each queue had too much until its last loss, which may be any one of them."""
        excused: dict[tuple[QueueShares, bool, bool], bool] = {}
        for leaf, amounts, whole, running in losses:
            ours, theirs = self._split(leaf)
            # What this cycle has given the queue may yet be taken back, so it condemns nobody.
            left = least(theirs.allocated, theirs.kept) if running else theirs.allocated
            before, with_gpus = plus(left, amounts), amounts[0] > 0
            excused[theirs, with_gpus, running] = excused.get((theirs, with_gpus, running)) or (
                self._has_too_much(ours, theirs, before, with_gpus)
                and not (whole and self._comes_first(ours, theirs, amounts))
            )
        return all(excused.values()) and not any(map(self._oversaturates, set(losses)))

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        by_split = self.cycle.state.policy.reclaim_min_runtime_from == "lca"
        return (self._split(leaf)[1] if by_split else leaf).reclaim_min_runtime_ms

    def _is_guaranteed(self, ours: QueueShares) -> bool:
        return within_share(self.wanted, self._claim[ours], ours.deserved)

    def _has_too_much(
        self, ours: QueueShares, theirs: QueueShares, allocated: Resources, with_gpus: bool
    ) -> bool:
        """Work with GPUs is only ever taken from a queue that has too many GPUs."""
        bound = theirs.allocatable
        if self._is_guaranteed(ours):
            bound = least(bound, theirs.deserved)
        gpus = allocated[0] > bound[0]
        others = allocated[1] > bound[1] or allocated[2] > bound[2]
        if with_gpus and not gpus:
            return False
        return others or (gpus and self.wanted[0] > 0)

    def _comes_first(self, ours: QueueShares, theirs: QueueShares, lost: Resources) -> bool:
        """Whether the stopped job would be served before ours, and so be owed the same room."""
        if theirs.is_closed or (self.wanted[0] and self._is_guaranteed(ours)):
            return False
        mine = Rank(ours, plus(self._claim[ours], self.wanted, -1), self.wanted)
        return Rank(theirs, theirs.allocated, lost).standing < mine.standing

    def _oversaturates(self, loss: Loss) -> bool:
        """Whether our side would end as far over its share as theirs, who would take it back."""
        ours, theirs = self._split(loss.leaf)
        multiplier = self.cycle.state.policy.saturation_multiplier_milli
        return any(
            (self.wanted.basic[r] or loss.amounts.basic[r])
            and ours.allocated.basic[r] > ours.fair_share.basic[r]
            and theirs.fair_share.basic[r] > 0
            and ours.allocated.basic[r] * theirs.fair_share.basic[r] * multiplier
            >= theirs.allocated.basic[r] * ours.fair_share.basic[r] * _MILLI
            for r in range(1 if self.wanted[0] else len(self.wanted.basic))
        )

    def _split(self, leaf: QueueShares) -> tuple[QueueShares, QueueShares]:
        """The two queues, one above each, that are siblings."""
        ours, theirs, depth = self.leaf.path, leaf.path, -1
        while ours[depth] is theirs[depth]:
            depth -= 1
        return ours[depth], theirs[depth]


class Consolidate(Rule):
    action = "consolidate"

    def __init__(self, cycle: Cycle, attempt: Attempt) -> None:
        super().__init__(cycle, attempt)
        self.max_moved_jobs = cycle.state.policy.max_moved_jobs

    def applies(self) -> bool:
        columns, view = self.cycle.state.columns, self.cycle.later
        return (
            bool(self.max_moved_jobs and self.cycle.state.catalog.queues)
            and self.job.spec.preemptible
            and not self.is_capped
            and within(bulk(self.batch), columns.free_in_all(view))
        )

    def leaves_alone(self, victim: Job) -> bool:
        movable = (may_move(self.cycle, pod) for pod in victim.placed())
        return super().leaves_alone(victim) or not any(movable)

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        return False

    def allows(self, losses: Sequence[Loss]) -> bool:
        return not losses

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        # A move restarts the pod, which is what both minimums are there to prevent.
        return max(leaf.reclaim_min_runtime_ms, leaf.preempt_min_runtime_ms)


def has_started(cycle: Cycle, pod: PodState) -> bool:
    """If not, it has only been promised its place, and losing that costs no eviction."""
    return not pod.nominated and pod.key not in cycle.fresh


def may_move(cycle: Cycle, pod: PodState) -> bool:
    """A move is an eviction, which needs queues, and a replacement that can start."""
    if not has_started(cycle, pod):
        return True
    job, owner = job_of(pod), pod.membership.owner
    return (
        bool(cycle.state.catalog.queues and cycle.tree.leaf(job.spec.queue))
        and job.spec.problem is None
        and job.stale_since_ms is None
        and owner is not None
        and owner.collection in _REPLACING_OWNERS
        and not pod.membership.do_not_disrupt
    )


def is_daemon(pod: PodState) -> bool:
    owner = pod.membership.owner
    return owner is not None and owner.collection == "DaemonSet.apps"
