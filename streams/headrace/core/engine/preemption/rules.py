"""The rules that say who may be a victim of a pending job, and at what cost.

A rule either names jobs, which cost nobody a guarantee and so go first, or opens queues, whose
preemptible jobs then go by what they would lose. A search works under a `RuleSet` of several.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from headrace.core.engine.cycle_state import Cycle, min_resources
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.preemption.reclaim_by_model import Claim, ReclaimByModel
from headrace.core.engine.preemption.running_jobs import RunningJobs
from headrace.core.engine.queue_order import Attempt
from headrace.core.engine.work_limits import POD_EFFORT, PODS_GLANCED_PER_EFFORT
from headrace.core.ledger.nodes import EMPTY
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, Resources, least, most, plus, within
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_info import (
    Excess,
    QueueShares,
    Rank,
    excess,
    gpu_headroom,
    is_guaranteed,
    over_quota,
    within_share,
)
from headrace.core.projections.queue_policies import gpus_by_flavor
from headrace_schemas.decisions import Action, VictimRule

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


class Preemptor:
    """A pending job's next batch, for which victims are sought."""

    def __init__(self, cycle: Cycle, attempt: Attempt, given_up: Resources = NOTHING) -> None:
        self.cycle, (self.job, self.batch, self.leaf) = cycle, attempt
        self.wanted = cycle.charges.least_cost(self.batch)
        self.given_up = given_up
        """What its own queue must lose by preemption, for the job to be within a share."""
        self.claim = {
            queue: plus(plus(queue.allocated, self.wanted), given_up, -1)
            for queue in self.leaf.path
        }
        """What each queue above it would have with it, before any other queue loses anything."""
        self.is_capped = self.excess(self.wanted) is not None
        """A limit or quota is in its way, so it needs victims even where a node has space."""
        self.by_pod = not cycle.state.catalog.queues
        """Without queues each pod has its own priority, even in a gang."""
        own = [pod.priority for pod in self.batch] if self.by_pod else []
        self.priority = min(own, default=self.job.spec.priority)
        self.charge_varies = cycle.charges.varies(self.batch)

    def excess(self, unplaced: Resources) -> Excess | None:
        """What the job would pass, if this much of it were added to its queues."""
        for resource, amount in enumerate(self.given_up.basic):
            used = self.leaf.allocated.basic[resource] + unplaced.basic[resource]
            if amount and used > self.claim[self.leaf].basic[resource]:
                return Excess(self.leaf, resource, of_quota=False)
        return excess(self.leaf, self.wanted, self.job.spec.preemptible, unplaced)

    def shortfall(self) -> tuple[Excess, int] | None:
        """What it would pass beside all that is placed now, and by how much."""
        if not (self.is_capped or self.charge_varies):
            return None
        unplaced = self.cycle.charges.least_cost([pod for pod in self.batch if pod.node is None])
        if (found := self.excess(unplaced)) is None:
            return None
        most, is_own = found.most, found == Excess(self.leaf, found.resource, of_quota=False)
        if is_own and found.amount(self.given_up):
            most = min(most, found.amount(self.claim[self.leaf]))
        return found, found.used + found.amount(unplaced) - most

    def amounts_to_give_up(self) -> list[Resources]:
        """To end within its queue's fair share, and then within each quota above it."""

        def above(queue: QueueShares, share: Resources) -> Resources:
            gpu, cpu, memory = most(plus(self.claim[queue], share, -1), NOTHING).basic
            return Resources(gpu) if self.wanted.gpu else Resources(0, cpu, memory)

        first = above(self.leaf, self.leaf.fair_share)
        amounts = {first, *(most(first, above(queue, queue.deserved)) for queue in self.leaf.path)}
        spare = plus(self.leaf.allocated, self.leaf.non_preemptible, -1)
        return sorted(each for each in amounts if within(each, spare))

    def is_within_limits(self) -> bool:
        """Whether its queues can take it beside all that is placed now."""
        if not (self.is_capped or self.charge_varies):
            return True
        unplaced = self.cycle.charges.least_cost([pod for pod in self.batch if pod.node is None])
        if self.charge_varies and unplaced.gpu > gpu_headroom(self.leaf, self.job.spec.preemptible):
            return False
        placed = [pod for pod in self.batch if pod.node is not None]
        return not self.excess(unplaced) and self.cycle.charges.is_within_bounds(self.job, placed)


class Loss(NamedTuple):
    """Pods that a queue loses at one stroke, and that are not placed elsewhere."""

    leaf: QueueShares
    charge: Resources
    whole: bool = False
    """The job stops, so it will be waiting for just this much."""
    running: bool = False


class Rule:
    """Judges by the queues' figures as they stand in the trial."""

    action: Action = "preempt"
    name: VictimRule | None = None
    """Of a rule that names jobs. Its evictions record it."""
    below_priority: int | None = None
    max_jobs: int | None = None

    def __init__(self, preemptor: Preemptor) -> None:
        self.preemptor, self.cycle = preemptor, preemptor.cycle
        self.leaf, self.wanted = preemptor.leaf, preemptor.wanted

    def applies(self) -> bool:
        """Whether the preemptor may use this rule at all."""
        # Named jobs go even for one beyond its quota, which a broken gang may be using.
        exempt = self.name is not None or self.preemptor.job.spec.preemptible
        return exempt or not over_quota(self.leaf, self.wanted, self.wanted)

    def gpu_allowance(self) -> int:
        """How much more the preemptor may come to cost by this rule, whatever its limits allow."""
        return UNLIMITED

    def model_allowance(self, model: str) -> int:
        """The same, of one GPU model."""
        return UNLIMITED

    def jobs(self, running: RunningJobs) -> Iterable[Job]:
        """Those that it names."""
        return ()

    def leaves(self) -> Iterable[QueueShares]:
        """The queues that it opens."""
        return ()

    def outranks(self, victim: Job) -> bool:
        return self.below_priority is None or victim.spec.priority < self.below_priority

    def spares(self, victim: Job) -> bool:
        job = self.preemptor.job
        if victim.spec.next_job and job.seen_ms <= (victim.running_since_ms or job.seen_ms):
            # It was put ahead of this job, which would otherwise take its place back at once.
            return True
        return victim is job

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        """If not, that queue's pods, or this job's, can only be moved."""
        return True

    def is_promising(self, leaf: QueueShares) -> bool:
        """If not, that queue's losses are so seldom allowed that a search looks elsewhere first."""
        return self.may_take_from(leaf)

    def is_last_resort(self, leaf: QueueShares) -> bool:
        """If so, that queue loses nothing while the others would do."""
        return False

    def spare_gpus(self, leaf: QueueShares) -> int:
        """That queue's losses before its last come to fewer GPUs than this."""
        return UNLIMITED

    def allows(self, losses: Sequence[Loss]) -> bool:
        return True

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        return leaf.preempt_min_runtime_ms


class NegativePriority(Rule):
    """Another scheduler's pod of negative priority is there to make way."""

    name = "negative_priority"

    def jobs(self, running: RunningJobs) -> Iterable[Job]:
        jobs = running.foreign_below(min(self.preemptor.priority, 0))
        self.cycle.effort += len(jobs) // PODS_GLANCED_PER_EFFORT
        return jobs


class StaleGang(Rule):
    """A gang that has stayed below its minimum does no work, preemptible or not."""

    name = "stale_gang"

    def jobs(self, running: RunningJobs) -> Iterable[Job]:
        self.cycle.effort += POD_EFFORT * len(running.stale)
        return filter(self._yields, running.stale)

    def _yields(self, job: Job) -> bool:
        preemptor = self.preemptor
        if preemptor.by_pod and any(pod.priority > preemptor.priority for pod in job.placed()):
            return False
        # This cycle may have made it whole, or be about to.
        return job.is_stale and all(
            self.cycle.has_started(p) and not p.command for p in job.placed()
        )


class Overrun(Rule):
    """Jobs that are past their `headrace.io/time-limit`, where no guarantee protects them."""

    name = "time_limit"

    def jobs(self, running: RunningJobs) -> Iterable[Job]:
        cycle, preemptor, left = self.cycle, self.preemptor, dict[QueueShares, Resources]()
        cycle.effort += POD_EFFORT * len(running.overrunning)
        for job in running.overrunning:
            leaf = cycle.tree.charged_for(job)
            priorities = [p.priority for p in job.placed()] if preemptor.by_pod else []
            if cycle.state.catalog.reservations and self._is_on_reserved_node(job):
                yield job
                continue
            if not leaf or max(priorities, default=job.spec.priority) > preemptor.priority:
                continue
            allocated = left.get(leaf, leaf.allocated)
            if leaf is self.leaf or (
                within_share(self.wanted, preemptor.claim[self.leaf], self.leaf.fair_share)
                and not is_guaranteed(leaf, job.allocated, allocated)
                and leaf.parent is self.leaf.parent
            ):
                left[leaf] = plus(allocated, job.allocated, -1)
                yield job

    def _is_on_reserved_node(self, job: Job) -> bool:
        """One that the preemptor could use, and that is reserved now for its queue alone."""
        state = self.cycle.state
        rows = [state.nodes[pod.node or ""].row for pod in job.placed()]
        ours, theirs = (
            state.reservations.closures(each.spec.queue).from_ms[rows] <= state.now_ms
            for each in (self.preemptor.job, job)
        )
        reserved = [row for row, is_ours in zip(rows, theirs & ~ours, strict=True) if is_ours]
        shapes = {pod.shape for pod in self.preemptor.batch} if reserved else ()
        return any(slots(state.columns, shape, EMPTY)[reserved].any() for shape in shapes)


class Preempt(Rule):
    """Jobs of a lower priority in the preemptor's own queue."""

    def __init__(self, preemptor: Preemptor) -> None:
        super().__init__(preemptor)
        self.below_priority = preemptor.priority
        self._has_equal: dict[Job, bool] = {}

    def leaves(self) -> Iterable[QueueShares]:
        return (self.leaf,)

    def spares(self, victim: Job) -> bool:
        priority = self.preemptor.priority
        if self.preemptor.by_pod and not victim.spec.lone and victim not in self._has_equal:
            self._has_equal[victim] = any(pod.priority >= priority for pod in victim.placed())
        return super().spares(victim) or self._has_equal.get(victim, False)


class Reclaim(Rule):
    """Jobs of queues that have too much, for a job that stays within its fair share."""

    action = "reclaim"

    def __init__(self, preemptor: Preemptor) -> None:
        super().__init__(preemptor)
        self._claim, has_gpus = preemptor.claim, self.wanted.gpu > 0
        self._is_mended = has_gpus and self.leaf.is_spent and not preemptor.job.spec.preemptible
        """It is a gang that was guaranteed when it started, and has lost pods since."""
        self._bounds: dict[QueueShares, Resources] = {}
        self._models = None
        if self.cycle.tree.has_model_quotas:
            self._models = ReclaimByModel(self.cycle, self.leaf, preemptor.batch, self.wanted)
        has_own = has_gpus and any(queue.model_quotas for queue in self.leaf.path)
        self.own_models = self._models if has_own and not self._is_mended else None
        """Set if its own share is judged model by model."""

    def applies(self) -> bool:
        if self.own_models:
            fair = self.own_models.is_within_share()
        else:
            fair = within_share(self.wanted, self._claim[self.leaf], self.leaf.fair_share)
        return (fair or self._is_mended) and super().applies()

    def gpu_allowance(self) -> int:
        if self.own_models or self._is_mended:
            return UNLIMITED
        return self.leaf.fair_share.gpu - self.leaf.allocated.gpu

    def model_allowance(self, model: str) -> int:
        return self.own_models.headroom(model) if self.own_models else UNLIMITED

    def leaves(self) -> Iterable[QueueShares]:
        return (q for q in self.cycle.tree.queues.values() if not q.children and q is not self.leaf)

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        ours, theirs = self.sides(leaf)
        with_gpus = victim is not None and any(p.shape.wants_gpus for p in victim.pods.values())
        lost = victim.allocated if victim else NOTHING
        return self._has_too_much(ours, theirs, theirs.allocated, with_gpus, lost)

    def is_promising(self, leaf: QueueShares) -> bool:
        return self.may_take_from(leaf) and not self._oversaturates(Loss(leaf, NOTHING))

    def is_last_resort(self, leaf: QueueShares) -> bool:
        # One that is within its fair share would only reclaim in its turn.
        ours, theirs = self.sides(leaf)
        is_fair = within_share(self.wanted, theirs.allocated, theirs.allocatable)
        return is_fair and not self._is_by_model(ours, theirs)

    def spare_gpus(self, leaf: QueueShares) -> int:
        ours, theirs = self.sides(leaf)
        if self._is_by_model(ours, theirs):
            return UNLIMITED
        return theirs.allocated.gpu - self._bound(ours, theirs).gpu

    def allows(self, losses: Sequence[Loss]) -> bool:
        """Each queue had too much until its last loss, which may be any one of them."""
        excused: dict[Hashable, bool] = {}
        for leaf, amounts, whole, running in losses:
            ours, theirs = self.sides(leaf)
            # What this cycle has given the queue may yet be taken back, so it condemns nobody.
            left = least(theirs.allocated, theirs.unevicted) if running else theirs.allocated
            before, with_gpus = plus(left, amounts), amounts.gpu > 0
            key: Hashable = theirs, with_gpus, running
            if self._is_by_model(ours, theirs):
                key = key, frozenset(dict(gpus_by_flavor(amounts)))
                before = plus(_least_by_model(theirs) if running else left, amounts)
            excused[key] = excused.get(key) or (
                self._has_too_much(ours, theirs, before, with_gpus, amounts, is_placed=True)
                and not (whole and self._comes_first(ours, theirs, amounts))
            )
        return all(excused.values()) and not any(map(self._oversaturates, set(losses)))

    def needs_own_losses(self, leaf: QueueShares) -> Iterator[QueueShares]:
        """Once it has taken from this leaf: our queues whose claim rests on what they have lost."""
        for ours in (self.leaf, self.sides(leaf)[0]):
            whole = plus(ours.allocated, plus(ours.allocated_at_first, ours.unevicted, -1))
            if ours.model_quotas or any(
                within_share(self.wanted, self._claim[ours], share)
                and not within_share(self.wanted, whole, share)
                for share in (ours.deserved, ours.fair_share)
            ):
                yield ours

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        by_side = self.cycle.state.policy.reclaim_min_runtime_from == "lca"
        return (self.sides(leaf)[1] if by_side else leaf).reclaim_min_runtime_ms

    def sides(self, leaf: QueueShares) -> tuple[QueueShares, QueueShares]:
        """The two queues, one above the preemptor and one above this leaf, that are siblings."""
        ours, theirs, depth = self.leaf.path, leaf.path, -1
        while ours[depth] is theirs[depth]:
            depth -= 1
        return ours[depth], theirs[depth]

    def _is_guaranteed(self, ours: QueueShares) -> bool:
        return self._is_mended or within_share(self.wanted, self._claim[ours], ours.deserved)

    def _is_by_model(self, ours: QueueShares, theirs: QueueShares) -> bool:
        return bool(ours.model_quotas or theirs.model_quotas)

    def _bound(self, ours: QueueShares, theirs: QueueShares) -> Resources:
        """What their side keeps."""
        if (bound := self._bounds.get(theirs)) is None:
            bound = theirs.allocatable
            bound = least(bound, theirs.deserved) if self._is_guaranteed(ours) else bound
            self._bounds[theirs] = bound
        return bound

    def _has_too_much(
        self,
        ours: QueueShares,
        theirs: QueueShares,
        allocated: Resources,
        with_gpus: bool,
        lost: Resources,
        is_placed: bool = False,
    ) -> bool:
        """Work with GPUs is only ever taken from a queue that has too many GPUs."""
        bound = self._bound(ours, theirs)
        gpus = allocated.gpu > bound.gpu
        if self._models and self._is_by_model(ours, theirs):
            claim = Claim.GENERAL_QUOTA if self._is_guaranteed(ours) else Claim.FAIR_SHARE
            fixed = claim if self._is_mended or not self.wanted.gpu else None
            gpus = self._models.has_too_many(ours, theirs, allocated, lost, fixed, is_placed)
        others = allocated.cpu > bound.cpu or allocated.memory > bound.memory
        if with_gpus and not gpus:
            return False
        return others or (gpus and self.wanted.gpu > 0)

    def _comes_first(self, ours: QueueShares, theirs: QueueShares, lost: Resources) -> bool:
        """Whether the stopped job would be served before ours, and so be owed the same GPUs."""
        if theirs.is_closed or (self.wanted.gpu and self._is_guaranteed(ours)):
            return False
        if self.wanted.gpu and self._is_by_model(ours, theirs):
            return False
        mine = Rank(ours, plus(self._claim[ours], self.wanted, -1), self.wanted)
        return Rank(theirs, theirs.allocated, lost).standing < mine.standing

    def _oversaturates(self, loss: Loss) -> bool:
        """Whether our side would end as far over its share as theirs, who would take it back."""
        ours, theirs = self.sides(loss.leaf)
        if self._is_mended or (self.wanted.gpu and self._is_by_model(ours, theirs)):
            return False
        multiplier = self.cycle.state.policy.saturation_multiplier_milli
        has = ours.allocated
        if self.preemptor.given_up != NOTHING:
            has = least(has, self._claim[ours])
        return not within(has, ours.fair_share) and any(
            (self.wanted.basic[r] or loss.charge.basic[r])
            and has.basic[r] > ours.fair_share.basic[r]
            and theirs.fair_share.basic[r] > 0
            and has.basic[r] * theirs.fair_share.basic[r] * multiplier
            >= theirs.allocated.basic[r] * ours.fair_share.basic[r] * _MILLI
            for r in range(1 if self.wanted.gpu else len(self.wanted.basic))
        )


class Consolidate(Rule):
    """A few jobs of any queue, if all of them can be moved to other nodes."""

    action = "consolidate"

    def __init__(self, preemptor: Preemptor) -> None:
        super().__init__(preemptor)
        self.max_jobs = self.cycle.state.policy.max_moved_jobs

    def applies(self) -> bool:
        needs = min_resources(self.preemptor.batch)
        return self.can_help() and not self.preemptor.is_capped and within(needs, self._free())

    def can_help(self) -> bool:
        """Whether moves could make a part of the room, and other rules' victims the rest."""
        may_move = self.max_jobs and self.cycle.state.catalog.queues
        return bool(may_move and self.preemptor.job.spec.preemptible) and (
            self._free().gpu > 0 or not self.wanted.gpu
        )

    def _free(self) -> Resources:
        return self.cycle.state.columns.free_in_all(self.cycle.later)

    def leaves(self) -> Iterable[QueueShares]:
        return (queue for queue in self.cycle.tree.queues.values() if not queue.children)

    def spares(self, victim: Job) -> bool:
        return super().spares(victim) or not any(may_move(self.cycle, p) for p in victim.placed())

    def may_take_from(self, leaf: QueueShares, victim: Job | None = None) -> bool:
        return False

    def spare_gpus(self, leaf: QueueShares) -> int:
        return 0

    def allows(self, losses: Sequence[Loss]) -> bool:
        return not losses

    def min_runtime_ms(self, leaf: QueueShares) -> int:
        # A move restarts the pod, which is what both minimums are there to prevent.
        return max(leaf.reclaim_min_runtime_ms, leaf.preempt_min_runtime_ms)


class RuleSet:
    """The rules of one search. A victim goes under the first that names it, or opens its queue."""

    def __init__(
        self, preemptor: Preemptor, kinds: Iterable[type[Rule]], running: RunningJobs
    ) -> None:
        self.preemptor, self.cycle, self.running = preemptor, preemptor.cycle, running
        self.rules = [kind(preemptor) for kind in kinds]
        self.mover = next((rule for rule in self.rules if isinstance(rule, Consolidate)), None)
        evicting = [rule for rule in self.rules if not (rule.name or rule is self.mover)]
        self.action = (evicting or self.rules)[-1].action
        self.naming_effort = 0
        self.protected_until_ms: int | None = None

    @cached_property
    def named(self) -> dict[Job, Rule]:
        """Ask first before the search has changed the trial."""
        named, effort = dict[Job, Rule](), self.cycle.effort
        for rule in self.rules:
            for job in rule.jobs(self.running):
                named.setdefault(job, rule)
        named.pop(self.preemptor.job, None)
        self.naming_effort = self.cycle.effort - effort
        return named

    @cached_property
    def by_leaf(self) -> dict[QueueShares, Rule]:
        return {leaf: rule for rule in reversed(self.rules) for leaf in rule.leaves()}

    def queue_rule(self, job: Job) -> tuple[QueueShares, Rule] | None:
        """A candidate's queue and the rule that opens it. None if it is named, and so just goes."""
        leaf = None if job in self.named else self.cycle.tree.charged_for(job)
        if leaf is None:
            return None
        rule = self.by_leaf[leaf]
        return leaf, self.mover if self.mover and not rule.outranks(job) else rule

    def name_for(self, job: Job) -> VictimRule | None:
        """What its evictions record, if the search's action is not the reason for them."""
        if (found := self.queue_rule(job)) is None:
            return self.named[job].name if job in self.named else None
        if found[1].action == self.action or self.cycle.state.chain.format < 2:
            return None
        return "consolidate" if found[1] is self.mover else "preempt"

    def may_evict(self, job: Job) -> bool:
        """If not, this candidate can only be moved."""
        found = self.queue_rule(job)
        return found is None or found[1].may_take_from(found[0], job)

    def model_allowance(self, model: str) -> int:
        return min(rule.model_allowance(model) for rule in self.rules)

    def note_protection(self, until_ms: int) -> None:
        self.protected_until_ms = min(until_ms, self.protected_until_ms or until_ms)


def _least_by_model(queue: QueueShares) -> Resources:
    """Of what it has in the trial, and what is left of what it had at first."""
    now, left = queue.allocated, queue.unevicted
    first = dict(gpus_by_flavor(left))
    models = [(model, min(n, first.get(model, 0))) for model, n in gpus_by_flavor(now)]
    return least(now, left).with_gpus(sum(amount for _, amount in models), models)


def may_move(cycle: Cycle, pod: PodState) -> bool:
    """A move is an eviction, which needs queues, and a replacement that can start."""
    if not cycle.has_started(pod):
        return True
    job, owner = job_of(pod), pod.membership.owner
    return (
        bool(cycle.state.catalog.queues and cycle.tree.leaf(job.spec.queue))
        and not (job.spec.problem or job.spec.evicted_whole)
        and job.stale_since_ms is None
        and owner is not None
        and owner.collection in _REPLACING_OWNERS
        and not pod.membership.do_not_disrupt
        # Any other claim would keep its replacement to the devices that it has.
        and all(each.generated for each in pod.resource_claims or ())
    )
