"""One queue's figures during a cycle, whether it may have more, and its rank among its siblings."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.ledger.resources import (
    NOTHING,
    RESOURCES,
    UNLIMITED,
    Basic,
    Resources,
    least,
    most,
    resources_of,
    within,
)
from headrace.core.message_texts import queue_amount
from headrace.core.projections.queue_policies import (
    Bound,
    gpus_by_flavor,
    guaranteed_in_all,
    limits_of,
    model_quotas_of,
)
from headrace_schemas.decisions import Verdict
from headrace_schemas.queues import Allowance, Queue, QueuePolicy

# Ratios are compared as integers with this many parts to the whole.
RATIO_SCALE = 1 << 64
# Use of a resource with no entitlement counts a thousandfold, per GPU, millicore or byte.
_UNENTITLED_GPU = RATIO_SCALE
_UNENTITLED = 1000 * RATIO_SCALE

_NO_LIMITS = Resources(UNLIMITED, UNLIMITED, UNLIMITED)


@dataclass(slots=True, eq=False)
class QueueShares:
    queue: Queue
    name: str
    priority: int
    seniority: tuple[int, str]
    quota: Resources
    """What its non-preemptible work has to stay within."""
    deserved: Resources
    """What it is guaranteed: its quota, but no GPUs once it has spent its budget."""
    limit: Resources
    weight_milli: Resources
    policy: QueuePolicy | None = None
    limits: tuple[Bound, ...] = ()
    model_quotas: tuple[Bound, ...] = ()
    gpu_quotas: tuple[Bound, ...] = ()
    """Those, and last its general quota, for all other models."""
    has_bounds: bool = False
    """It or a queue above it has `limits` or `model_quotas`."""
    is_spent: bool = False
    """It or a queue above it has spent its budget."""
    parent: "QueueShares | None" = None
    children: list["QueueShares"] = field(default_factory=list)
    path: tuple["QueueShares", ...] = ()
    """Itself, then its ancestors."""
    preempt_min_runtime_ms: int = 0
    reclaim_min_runtime_ms: int = 0
    longest_min_runtime_ms: int = 0
    """Of any that could protect its jobs, whoever would evict them."""
    is_closed: bool = False
    """It only accounts for pods that are left in a queue that can no longer run jobs."""
    allocated: Resources = NOTHING
    allocated_at_first: Resources = NOTHING
    """When the cycle began."""
    unevicted: Resources = NOTHING
    """That, less what the cycle has evicted."""
    non_preemptible: Resources = NOTHING
    reserved: Resources = NOTHING
    """What it has on nodes that are reserved for it now, and so is no other queue's to have."""
    request: Resources = NOTHING
    infeasible: Resources = NOTHING
    """What is asked for besides, by pods that could not run even in an empty cluster."""
    usage: Resources = NOTHING
    fair_share: Resources = NOTHING
    allocatable: Resources = NOTHING
    bounds: tuple[Basic, Basic, Basic] = (NOTHING.basic,) * 3
    """Fair share, deserved and allocatable again, as plain tuples, which are quicker to read."""
    _measured_in: Resources | None = None
    _yardstick: Basic = NOTHING.basic
    _last_measured: tuple[Basic, int] = (NOTHING.basic, 0)

    @classmethod
    def of(cls, queue: Queue, policy: QueuePolicy | None = None) -> "QueueShares":
        each, by_model = allowances(queue), model_quotas_of(policy) if policy else ()
        quota = resources_of(_bound(allowance.quota) for allowance in each)
        general, named = quota.gpu, guaranteed_in_all(by_model)
        if by_model and general != UNLIMITED:
            quota, general = quota._replace(gpu=max(general, named)), max(0, general - named)
        return cls(
            queue,
            queue.name,
            queue.priority,
            seniority=(queue.created_ms, queue.name),
            quota=quota,
            deserved=quota,
            limit=resources_of(_bound(allowance.limit or 0) for allowance in each),
            weight_milli=resources_of(allowance.weight_milli for allowance in each),
            policy=policy,
            limits=limits_of(policy) if policy else (),
            model_quotas=by_model,
            gpu_quotas=(*by_model, Bound(general, excepted=tuple(q.pattern for q in by_model))),
        )

    @property
    def requestable(self) -> Resources:
        return least(self.request, self.limit)

    def attach(self, parent: "QueueShares | None", is_spent: bool = False) -> None:
        """To its parent, which must have been attached already."""
        self.parent, self.path = parent, (self, *(parent.path if parent else ()))
        self.has_bounds = bool(self.limits or self.model_quotas or (parent and parent.has_bounds))
        if is_spent or (parent and parent.is_spent):
            self.is_spent, self.deserved = True, self.quota._replace(gpu=0)
            self.weight_milli = self.weight_milli._replace(gpu=0)
        queues = [each.queue for each in self.path]
        self.preempt_min_runtime_ms = _inherited(each.preempt_min_runtime_ms for each in queues)
        self.reclaim_min_runtime_ms = _inherited(each.reclaim_min_runtime_ms for each in queues)
        reclaim_ms = max(each.reclaim_min_runtime_ms for each in self.path)
        self.longest_min_runtime_ms = max(self.preempt_min_runtime_ms, reclaim_ms)

    def set_fair_share(self, fair_share: Resources, cluster: Resources) -> None:
        if self._measured_in == cluster and self.fair_share == fair_share:
            return
        self._measured_in = cluster
        self.fair_share, self._last_measured = fair_share, (NOTHING.basic, 0)
        self.allocatable = least(most(self.deserved, fair_share), self.limit)
        self._yardstick = resources_of(
            whole if own == UNLIMITED else own
            for own, whole in zip(self.allocatable.basic, cluster.basic, strict=True)
        ).basic
        self.bounds = fair_share.basic, self.deserved.basic, self.allocatable.basic

    def dominant_share(self, allocated: Basic) -> int:
        """In parts of `RATIO_SCALE`."""
        if allocated == self._last_measured[0]:
            return self._last_measured[1]
        (gpu, cpu, memory), (gpu_part, cpu_part, memory_part) = allocated, self._yardstick
        share = max(
            gpu * RATIO_SCALE // gpu_part if gpu_part else gpu * _UNENTITLED_GPU,
            cpu * RATIO_SCALE // cpu_part if cpu_part else cpu * _UNENTITLED,
            memory * RATIO_SCALE // memory_part if memory_part else memory * _UNENTITLED,
        )
        self._last_measured = allocated, share
        return share


def allowances(queue: Queue) -> tuple[Allowance, Allowance, Allowance]:
    return queue.gpu, queue.cpu, queue.memory


def _inherited(values_ms: Iterable[int | None]) -> int:
    return next((value for value in values_ms if value is not None), 0)


def _bound(amount: int) -> int:
    return UNLIMITED if amount < 0 else amount


class Excess(NamedTuple):
    queue: QueueShares
    resource: int
    of_quota: bool
    bound: Bound | None = None
    """Of the queue's policy, in the place of `resource`."""

    def amount(self, resources: Resources) -> int:
        """How much of these counts."""
        return self.bound.part_of(resources) if self.bound else resources.basic[self.resource]

    @property
    def most(self) -> int:
        own = self.queue.quota if self.of_quota else self.queue.limit
        return self.bound.amount if self.bound else own.basic[self.resource]

    @property
    def used(self) -> int:
        return self.amount(self.queue.non_preemptible if self.of_quota else self.queue.allocated)


def within_share(job: Resources, allocated: Resources, share: Resources) -> bool:
    """Work with GPUs is judged by GPUs alone, and other work by CPU and memory."""
    if job[0]:
        return allocated[0] <= share[0]
    return allocated[1] <= share[1] and allocated[2] <= share[2]


def is_guaranteed(queue: QueueShares, job: Resources, allocated: Resources) -> bool:
    """`allocated` includes the job. One that has a choice of models may get a guaranteed one."""
    if not (job.gpu and queue.model_quotas) or queue.is_spent:
        return within_share(job, allocated, queue.deserved)
    flavors = [flavor for flavor, _ in gpus_by_flavor(job)]
    quotas = (quota for quota in queue.gpu_quotas if any(map(quota.covers, flavors)))
    return all(quota.part_of(allocated) <= quota.amount for quota in quotas)


def _passed(bounds: Iterable[Bound], wanted: Resources, *used: Resources) -> Bound | None:
    concerned = (bound for bound in bounds if bound.part_of(wanted))
    return next((each for each in concerned if sum(map(each.part_of, used)) > each.amount), None)


def over_limit(leaf: QueueShares, wanted: Resources, extra: Resources = NOTHING) -> Excess | None:
    """Only the resources that are `wanted` count. `extra` is what is not allocated yet."""
    for queue in leaf.path:
        if queue.limits and (bound := _passed(queue.limits, wanted, queue.allocated, extra)):
            return Excess(queue, 0, False, bound)
        if queue.limit == _NO_LIMITS:
            continue
        used, more, limit = queue.allocated.basic, extra.basic, queue.limit.basic
        for resource, amount in enumerate(wanted.basic):
            if amount and used[resource] + more[resource] > limit[resource]:
                return Excess(queue, resource, of_quota=False)
    return None


def over_quota(leaf: QueueShares, wanted: Resources, extra: Resources = NOTHING) -> Excess | None:
    """Work that cannot be evicted has to stay within what is guaranteed: of GPUs, if it has any."""
    for queue in leaf.path:
        for resource, amount in enumerate([wanted.gpu] if wanted.gpu else wanted.basic):
            used = queue.non_preemptible.basic[resource] + extra.basic[resource]
            if amount and used > queue.quota.basic[resource]:
                return Excess(queue, resource, of_quota=True)
        by_model = queue.gpu_quotas if queue.model_quotas else None
        if by_model and (bound := _passed(by_model, wanted, queue.non_preemptible, extra)):
            return Excess(queue, 0, True, bound)
    return None


def gpu_headroom(leaf: QueueShares, preemptible: bool) -> int:
    """Negative if the queue has too much already."""
    rooms = [queue.limit[0] - queue.allocated[0] for queue in leaf.path]
    if not preemptible:
        rooms += (queue.quota[0] - queue.non_preemptible[0] for queue in leaf.path)
    return min(rooms)


def excess(
    leaf: QueueShares, wanted: Resources, preemptible: bool, extra: Resources | None = None
) -> Excess | None:
    """`extra` is the part of `wanted` that is not allocated yet, and by default all of it."""
    extra = wanted if extra is None else extra
    found = over_limit(leaf, wanted, extra)
    return found or (None if preemptible else over_quota(leaf, wanted, extra))


def excess_verdict(found: Excess, wanted: Resources, used: int | None = None) -> Verdict:
    queue, index, bound = found.queue, found.resource, found.bound
    unit, resource = (bound.resource, bound.subject) if bound else (RESOURCES[index],) * 2
    # A job that has a choice of models counts against none of them.
    figures = found.amount(wanted) or wanted.gpu, found.used if used is None else used, found.most
    needed, used_text, bound_text = (queue_amount(unit, amount) for amount in figures)
    if found.of_quota:
        return Verdict(
            reason="NonPreemptibleOverQuota",
            queue=queue.name,
            detail=f'Non-preemptible work would pass the {resource} quota of queue "{queue.name}"',
            figures=f"{needed} needed, {used_text} non-preemptible in use, quota {bound_text}",
        )
    detail = f'It would pass the {resource} limit of queue "{queue.name}"'
    if not bound and allowances(queue.queue)[index].limit is None:
        detail += f", which has no resources.{resource} with a quota or a limit, and so allows 0"
    said = f"{needed} needed, {used_text} allocated, limit {bound_text}"
    return Verdict(reason="OverLimit", detail=detail, figures=said, queue=queue.name)


class Rank:
    """Lower is served first, and gives up its pods last."""

    __slots__ = ("gain", "key", "queue")

    def __init__(
        self, queue: QueueShares, allocated: Resources, gain: Resources, loss: Resources = NOTHING
    ) -> None:
        gpu, cpu, memory = now = allocated.gpu, allocated.cpu, allocated.memory
        after = kept = gpu + gain.gpu, cpu + gain.cpu, memory + gain.memory
        if loss is not NOTHING:
            kept = after[0] - loss.gpu, after[1] - loss.cpu, after[2] - loss.memory
        fair, deserved, may = queue.bounds
        # In this order, since what a queue has now is mostly what it was last to have after.
        share_now = queue.dominant_share(now)
        self.queue, self.gain = queue, gain
        self.key = (
            fair[0] < gpu and fair[1] < cpu and fair[2] < memory,
            after[0] > deserved[0] or after[1] > deserved[1] or after[2] > deserved[2],
            -queue.priority,
            0 in may and _uses_any_barred(after, may),
            queue.dominant_share(kept),
            share_now,
        )

    @property
    def standing(self) -> tuple[bool, bool, int]:
        """Its part that comes of fair share, quota and priority."""
        return self.key[:3]

    def __lt__(self, other: "Rank") -> bool:
        if self.key != other.key:
            return self.key < other.key
        mine, theirs = self.queue, other.queue
        if mine.allocatable != theirs.allocatable:
            if within(mine.allocatable, theirs.allocatable):
                return True
            if within(theirs.allocatable, mine.allocatable):
                return False
        return mine.seniority < theirs.seniority


def _uses_any_barred(used: Basic, allowed: Basic) -> bool:
    return any(amount and not limit for amount, limit in zip(used, allowed, strict=True))
