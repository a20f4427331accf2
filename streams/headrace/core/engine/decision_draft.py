"""The decision that a cycle is drafting: its groups of steps so far, and the limits on its size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from headrace.core.ledger.claim_events import claim_allocations
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import RESOURCES, Resources
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.jobs import NEXT_IN_LINE, Job, job_of
from headrace.core.projections.queue_info import QueueShares
from headrace_schemas.decisions import (
    Action,
    Bind,
    Charge,
    Evict,
    Group,
    Hold,
    Partition,
    QueueFigures,
    Release,
    ReservedNodes,
    Seat,
    Step,
    VictimRule,
)
from headrace_schemas.dra import ClaimAllocation

# Kafka refuses records over 1 MB. From level 2 one group may pass this, and then spans records.
MAX_DECISION_BYTES = 576 * 1024
# Of one gang's pods that start together, of their victims, and of the steps of both.
MAX_GANG_PODS = 16_384
MAX_VICTIMS = 16_384
MAX_GANG_BYTES = 64 * 2**20
# A backlog's first binds start while the rest is still being decided. A gang may pass this. So may
# a decision whose binds have to wait behind more than these, since larger ones cost less in all.
MAX_DECISION_BINDS = 500

_HEADER_BYTES = 1024
# Upper bounds on the JSON around the names.
_GROUP_BYTES = 72
_STEP_BYTES = 78
_RULE_BYTES = 32
_CARD_BYTES = 5
_CLAIM_BYTES = 96
_QUEUE_BYTES = 240
# On top of that, since partitions come last and belong with the nominations that call for them.
_PARTITIONS_BYTES = 64 * 1024
MAX_CACHED_CHARGES = 8192


class Eviction(NamedTuple):
    pod: PodState
    replacement: PodState | None
    """Set if it is moved."""
    rule: VictimRule | None


_Cost = tuple[str | None, str | None, int, bool, Resources]
"""A pod's job, queue, priority, whether it is preemptible, and its charge."""

_Entry = tuple[_Cost, tuple[QueueShares, ...]]
"""Becomes one of the decision's charges, with the figures of these queues."""


@dataclass(slots=True, eq=False)
class _Group:
    action: Action
    job: Job
    released: Sequence[PodState] = ()
    evicted: Sequence[Eviction] = ()
    placed: dict[str, PodState] = field(default_factory=dict)
    is_joint: bool = False
    """It is accepted or refused together with the cycle's other joint groups."""

    @property
    def evicts(self) -> bool:
        """For its job, by a search for victims."""
        return self.action not in ("allocate", "release", "evict_for_reservation")

    def concerns(self) -> set[str | Job]:
        """The nodes and the jobs that it changes, apart from what it releases."""
        victims = (pod for each in self.evicted for pod in (each.pod, each.replacement) if pod)
        nodes = (pod.node for pod in (*victims, *self.placed.values()) if pod.node)
        return {self.job, *map(job_of, self.placed.values()), *nodes}


class DecisionDraft:
    def __init__(self, tree: QueueTree, ledger: Ledger, whole_cycle: bool) -> None:
        self._tree, self._level, self._allocations = tree, ledger.chain.format, ledger.allocations
        self.whole_cycle = whole_cycle
        """It is never cut short, and so may not fit in a log."""
        self.assumed: dict[str, _Group] = {}
        """Pods placed in this cycle. They have not started, so displacing them evicts nobody."""
        self.reserved_nodes: list[ReservedNodes] = []
        self.yields_to: dict[PodState, tuple[str, ...]] = {}
        """The Reservations at whose start a pod will be evicted, or the one for which it now is."""
        self.yield_bytes = 0
        """The most that this can add to a step."""
        self.too_large: dict[Job, str] = {}
        """Jobs whose steps no decision could hold, and why."""
        self.is_full = False
        self._most_binds = max(MAX_DECISION_BINDS, len(ledger.outstanding))
        self._bytes = self._binds = self._partition_bytes = 0
        self._groups: list[_Group] = []
        self._partitions: list[Partition] = []
        self._sized: set[_Entry] = set()
        self._positions: dict[_Entry, int] = {}

    @property
    def has_released(self) -> bool:
        return any(group.action == "release" for group in self._groups)

    @property
    def evicting_groups(self) -> int:
        return sum(group.evicts for group in self._groups)

    def has_too_many_pods(self, job: Job, batch: Sequence[PodState]) -> bool:
        """Asked before any search for it."""
        if len(batch) > MAX_GANG_PODS and self._level >= 2:
            self.too_large[job] = (
                f"Job {job.spec.title} needs {len(batch):,} pods to start together, "
                f"and the limit is {MAX_GANG_PODS:,}"
            )
        return job in self.too_large

    def spend(self, size_bytes: int, binds: int = 0) -> bool:
        """Take this much if it is there. After one refusal, everything is refused."""
        self._bytes += size_bytes
        enough_binds = self._binds >= self._most_binds and binds > 0
        self.is_full |= (enough_binds or not _fits(self._bytes)) and not self.whole_cycle
        self._binds += binds
        return not self.is_full

    def record(
        self,
        action: Action,
        job: Job,
        *,
        released: Sequence[PodState] = (),
        evicted: Sequence[Eviction] = (),
        placed: Sequence[PodState] = (),
    ) -> bool:
        """Keep what the trial has just done. If it does not fit, the caller takes it back."""
        pods = [*released, *[e.pod for e in evicted], *placed] if released or evicted else placed
        size_bytes = _group_bytes(job, pods) + self.yield_bytes * len(pods)
        for cost, queues in (entries := {self._entry(action, pod) for pod in pods} - self._sized):
            size_bytes += _charge_of(*cost)[1]
            for queue in queues:
                size_bytes += _QUEUE_BYTES + len(queue.name.encode())
        spans_records = not _fits(size_bytes)
        if spans_records and (why := self._why_too_large(job, pods, size_bytes, bool(released))):
            self.too_large[job] = why
            return False
        # It needs no room beside the earlier groups, and leaves none for later ones.
        if not self.spend(0 if spans_records else size_bytes, len(placed)):
            return False
        if spans_records:
            self.spend(size_bytes)
        self._sized |= entries
        self._groups.append(group := _Group(action, job, released, evicted))
        for pod in placed:
            # What was placed earlier and has moved must not be booked before its victims go.
            if earlier := self.assumed.get(pod.key):
                del earlier.placed[pod.key]
            group.placed[pod.key], self.assumed[pod.key] = pod, group
        return True

    def record_partition(self, step: Partition) -> None:
        self._partition_bytes += len(step.encode()) + _GROUP_BYTES
        if self.whole_cycle or self._partition_bytes <= _PARTITIONS_BYTES:
            self._partitions.append(step)

    def cancel_evictions(self, reprieved: Sequence[PodState]) -> None:
        """Jobs may now depend on others' evictions.

        So the groups concerned become joint, and all their evictions go before their placements.
        """
        pods, joint = set(reprieved), self._entangled_with(reprieved)
        placements = [_Group(e.action, e.job, placed=e.placed, is_joint=True) for e in joint]
        for group in joint:
            group.evicted = [each for each in group.evicted if each.pod not in pods]
            group.placed, group.is_joint = {}, True
        apart = [group for group in self._groups if not group.is_joint]
        before, after = [g for g in apart if not g.evicts], [g for g in apart if g.evicts]
        self._groups = [*before, *joint, *placements, *after]

    def groups(self) -> tuple[Group, ...]:
        groups: list[Group] = []
        follows_joint = False
        for group in self._groups:
            if steps := tuple(self._steps(group)):
                job, joins = group.job.spec.id, (follows_joint and group.is_joint) or None
                order = group.job.listed_order
                is_next = group.placed and order and order[0] < NEXT_IN_LINE
                groups.append(
                    Group(
                        action=group.action,
                        job=job,
                        steps=steps,
                        joins_previous=joins,
                        next_job=group.job.spec.next_job if is_next else None,
                    )
                )
                follows_joint = group.is_joint
        return *groups, *(Group(action="partition", steps=(step,)) for step in self._partitions)

    def charges(self) -> tuple[Charge, ...] | None:
        """Those that `groups` named."""
        charges = []
        for cost, queues in self._positions:
            charge = _charge_of(*cost)[0]
            weighed = {"weighed": tuple(map(_figures_of, queues))} if queues else None
            charges.append(charge.model_copy(update=weighed) if weighed else charge)
        return tuple(charges) or None

    def _why_too_large(
        self, job: Job, pods: Sequence[PodState], size_bytes: int, releases: bool
    ) -> str | None:
        if self._level < 2:
            limit = f"{MAX_DECISION_BYTES // 1024} KiB"
        # A gang that could be nominated must be able to start, which takes two steps for each pod.
        elif size_bytes > MAX_GANG_BYTES * (1 + releases):
            limit = f"{MAX_GANG_BYTES // 2**20} MiB"
        elif huge := next((pod for pod in pods if not _fits(_group_bytes(job, [pod]))), None):
            return f"The devices and volumes of pod {huge.key} are too many for one record"
        else:
            return None
        return (
            f"Job {job.spec.title} and its victims have too many pods for one decision, "
            f"which is limited to {limit}"
        )

    def _entry(self, action: Action, pod: PodState) -> _Entry:
        job = job_of(pod)
        spec, leaf = job.spec, self._tree.charged_for(job) if action == "reclaim" else None
        job_id, queue = None if spec.lone else spec.id, spec.queue if pod.ours else None
        return (
            job_id,
            queue,
            spec.priority,
            spec.preemptible,
            pod.charge,
        ), leaf.path if leaf else ()

    def _position(self, action: Action, pod: PodState) -> int | None:
        if self._level < 2:
            return None
        return self._positions.setdefault(self._entry(action, pod), len(self._positions))

    def _steps(self, group: _Group) -> Iterator[Step]:
        for pod in group.released:
            yield Release(pod=pod.key, uid=pod.uid)
        for pod, moved, rule in group.evicted:
            move_to = None
            if moved and moved.node:
                move_to = Seat(
                    node=moved.node,
                    cards=moved.cards,
                    portions=moved.allocation.portions,
                    claims=self._claims(moved),
                )
            charge = self._position(group.action, pod)
            (reservation,) = self.yields_to.get(pod, (None,))
            yield Evict(
                pod=pod.key,
                uid=pod.uid,
                charge=charge,
                move_to=move_to,
                rule=rule,
                reservation=reservation,
            )
        for pod in group.placed.values():
            if pod.node is not None:
                bind = partial(Bind, volumes=pod.volumes) if pod.volumes else Bind
                if self.yields_to and pod in self.yields_to:
                    bind = partial(bind, yields_to=self.yields_to[pod])
                yield (Hold if pod.nominated else bind)(
                    pod=pod.key,
                    uid=pod.uid,
                    charge=self._position(group.action, pod),
                    node=pod.node,
                    cards=pod.allocation.cards,
                    portions=pod.allocation.portions,
                    claims=self._claims(pod),
                )

    def _claims(self, pod: PodState) -> tuple[ClaimAllocation, ...] | None:
        return claim_allocations(self._allocations, pod) if pod.allocation.claims else None

    def _entangled_with(self, pods: Sequence[PodState]) -> list[_Group]:
        """Those that evict or nominate on these pods' nodes, or share a node or job with one."""
        concerns = {
            group: group.concerns()
            for group in self._groups
            if group.evicts or any(pod.nominated for pod in group.placed.values())
        }
        reached: set[str | Job] = {pod.node for pod in pods if pod.node}
        apart = dict(concerns)
        # Where a released pod was is no longer known, and any later group may use that node.
        while found := [e for e in apart if e.released or not reached.isdisjoint(apart[e])]:
            reached.update(*map(apart.pop, found))
        return [group for group in concerns if group not in apart]


@lru_cache(MAX_CACHED_CHARGES)
def _charge_of(
    job: str | None, queue: str | None, priority: int, preemptible: bool, resources: Resources
) -> tuple[Charge, int]:
    """With its size in bytes."""
    others = ((key.resource, n) for key, n in resources.keyed.items() if not key.flavor)
    amounts = sorted([*zip(RESOURCES, resources.basic, strict=True), *others])
    charge = Charge(
        job=job,
        queue=queue,
        priority=priority,
        preemptible=preemptible,
        resources={name: amount for name, amount in amounts if amount},
        gpus_by_model=resources.gpus_by_model or None,
    )
    return charge, len(charge.encode()) + 1


def _figures_of(queue: QueueShares) -> QueueFigures:
    return QueueFigures(
        name=queue.name,
        allocated=queue.allocated_at_first.basic,
        deserved=queue.deserved.as_written,
        fair_share=queue.fair_share.basic,
    )


def _fits(size_bytes: int) -> bool:
    return size_bytes <= MAX_DECISION_BYTES - _HEADER_BYTES


def _group_bytes(job: Job, pods: Sequence[PodState]) -> int:
    groups, size_bytes = 1, 0
    for pod in pods:
        # A group that nominates may yet be parted into its evictions and its placements.
        groups, allocation = 2 if pod.nominated else groups, pod.allocation
        size_bytes += _STEP_BYTES + len(f"{pod.key}{pod.uid}{pod.node}".encode())
        size_bytes += _CARD_BYTES * len(allocation.cards) + _RULE_BYTES * pod.evicted
        for held in allocation.claims:
            size_bytes += _CLAIM_BYTES + len(held.key) + len(held.allocation.encode())
        if allocation.claims:
            size_bytes += sum(len(e.name) + len(e.device_class) + 6 for e in pod.shape.extended)
        if pod.volumes or allocation.portions:
            details = *pod.volumes, *(allocation.portions or ())
            size_bytes += _STEP_BYTES + sum(len(each.encode()) + 1 for each in details)
    return groups * (_GROUP_BYTES + len(job.spec.id.encode())) + size_bytes
