"""One scheduling cycle's working state: a trial on the cluster, and the groups of steps so far."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from headrace.core.engine.disruption_budgets import Disruptions
from headrace.core.engine.limits import DecisionSize
from headrace.core.engine.placement.search import NodePlacement
from headrace.core.engine.quota_headroom import QuotaHeadroom
from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.devices.allocation import DeviceAllocation
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import plus
from headrace.core.ledger.shapes import Shape
from headrace.core.projections.job_index import ClassHeads, EquivalenceClass
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.pod_batches import Batch, next_batch
from headrace.core.projections.queue_tree import QueueTree
from headrace.core.state import ClusterState
from headrace_schemas.decisions import (
    Action,
    Bind,
    Evict,
    Group,
    Hold,
    Partition,
    Release,
    Seat,
    Step,
    Verdict,
    VictimRule,
)
from headrace_schemas.events import NEVER

Eviction = tuple[PodState, PodState | None]
"""A victim, and its replacement if it is moved."""

# A watch delivers an owner within moments of its pods, unless it does not exist at all.
OWNER_GRACE_MS = 5_000

_FOR_ANOTHER = ("consolidate", "reclaim", "preempt", "evict_stale")


class Trial:
    """Keeps the ledger, the jobs' counts and the queues' figures in step."""

    def __init__(self, allocations: Allocations, tree: QueueTree) -> None:
        self._allocations, self._tree = allocations, tree
        self._undo: list[Callable[[], object]] = []

    def savepoint(self) -> int:
        return len(self._undo)

    def roll_back(self, savepoint: int = 0) -> None:
        undo = self._undo
        while len(undo) > savepoint:
            undo.pop()()

    def on_roll_back(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def placement_of(self, pod: PodState) -> NodePlacement:
        assert pod.node is not None, f"{pod.key} has no place"
        return NodePlacement(self._allocations.nodes[pod.node], pod.allocation, pod.volumes)

    def book(self, pod: PodState, placement: NodePlacement, nominated: bool) -> None:
        self._book(pod, placement, nominated)
        self._undo.append(partial(self._release, pod))

    def release(self, pod: PodState) -> None:
        self._undo.append(partial(self._book, pod, self.placement_of(pod), pod.nominated))
        self._release(pod)

    def set_evicted(self, pod: PodState, evicted: bool) -> None:
        self._undo.append(partial(self._set_evicted, pod, pod.evicted))
        self._set_evicted(pod, evicted)

    def set_stuck(self, pod: PodState) -> None:
        self._undo.append(partial(self._set_stuck, pod, False))
        self._set_stuck(pod, True)

    def join(self, pod: PodState, job: Job) -> None:
        self._undo.append(partial(setattr, pod, "job", None))
        pod.job = job
        job.add(pod)

    def _book(self, pod: PodState, placement: NodePlacement, nominated: bool) -> None:
        job = job_of(pod)
        # A replacement that does not exist yet is nothing but its place.
        if not pod.replaces:
            job.count(pod, -1)
        # By name: a missing node's row is given up with its last pod.
        self._allocations.book(
            pod,
            self._allocations.node(placement.node.name),
            placement.allocation,
            placement.volumes,
            nominated,
        )
        self._count_placed(job, pod, +1)

    def _release(self, pod: PodState) -> None:
        job = job_of(pod)
        self._count_placed(job, pod, -1)
        self._allocations.release(pod)
        if not pod.replaces:
            job.count(pod, +1)

    def _set_evicted(self, pod: PodState, evicted: bool) -> None:
        if pod.job:
            self._count_placed(pod.job, pod, -1)
        self._allocations.set_evicted(pod, evicted)
        if pod.job:
            self._count_placed(pod.job, pod, +1)
            if leaf := self._tree.charged_for(pod.job):
                for queue in leaf.path:
                    queue.kept = plus(queue.kept, pod.amounts, -1 if evicted else +1)

    def _set_stuck(self, pod: PodState, stuck: bool) -> None:
        if pod.job:
            pod.job.count(pod, -1)
        self._allocations.set_stuck(pod, stuck)
        if pod.job:
            pod.job.count(pod, +1)

    def _count_placed(self, job: Job, pod: PodState, sign: int) -> None:
        job.count(pod, sign)
        leaf = self._tree.charged_for(job)
        if leaf and not (pod.terminating or pod.evicted):
            for queue in leaf.path:
                queue.allocated = plus(queue.allocated, pod.amounts, sign)
                if not job.spec.preemptible:
                    queue.non_preemptible = plus(queue.non_preemptible, pod.amounts, sign)


@dataclass(slots=True, eq=False)
class GroupDraft:
    """Becomes one group."""

    action: Action
    job: Job
    released: Sequence[PodState] = ()
    evicted: Sequence[Eviction] = ()
    placed: dict[str, PodState] = field(default_factory=dict)
    is_joint: bool = False
    """It is accepted or refused together with the cycle's other joint drafts."""

    def concerns(self) -> set[str | Job]:
        """The nodes and the jobs whose room it changes, apart from what it releases."""
        victims = (pod for eviction in self.evicted for pod in eviction if pod)
        nodes = (pod.node for pod in (*victims, *self.placed.values()) if pod.node)
        return {self.job, *map(job_of, self.placed.values()), *nodes}

    def steps(
        self, backfill_of: Callable[[Job], str | None], rules: Mapping[Job, VictimRule]
    ) -> Iterator[Step]:
        for pod in self.released:
            yield Release(pod=pod.key, uid=pod.uid)
        for victim, replacement in self.evicted:
            seat = (
                Seat(
                    node=replacement.node,
                    cards=replacement.cards,
                    portions=replacement.allocation.portions,
                )
                if replacement and replacement.node
                else None
            )
            yield Evict(
                pod=victim.key, uid=victim.uid, move_to=seat, rule=rules.get(job_of(victim))
            )
        for pod in self.placed.values():
            if pod.node is not None:
                yield _placement(pod, pod.node, backfill_of(job_of(pod)))


def _placement(pod: PodState, node: str, backfill_for: str | None) -> Bind | Hold:
    step = partial(Bind, volumes=pod.volumes) if pod.volumes else Bind
    return (Hold if pod.nominated else step)(
        pod=pod.key,
        uid=pod.uid,
        node=node,
        cards=pod.allocation.cards,
        portions=pod.allocation.portions,
        backfill_for=backfill_for,
    )


class Cycle:
    def __init__(
        self,
        state: ClusterState,
        budget: DecisionSize,
        tree: QueueTree | None = None,
        only: Job | None = None,
    ) -> None:
        self.state, self.budget = state, budget
        self.tree = tree or state.queue_tree()
        self.only = only
        self.job_classes: dict[Hashable, EquivalenceClass] = (
            {only.spec.id: [only]} if only else state.job_index.job_classes
        )
        self.class_heads = (
            ClassHeads(self.job_classes.values()) if only else state.job_index.class_heads
        )
        self.effort = 0
        """Spent on victims and reasons, in the steps of `effort`."""
        self.shared_effort = 0
        """Spent once for all searches. It is no part of their budget, which it might use up."""
        self.trial = Trial(state.allocations, self.tree)
        self.charges = QuotaHeadroom(state, self.tree)
        self.fresh: dict[str, GroupDraft] = {}
        """Pods placed in this cycle. They have not started, so displacing them evicts nobody."""
        self.disruptions = Disruptions(state, self.fresh)
        self.settled: set[Job] = set()
        """Jobs that gained by evictions, or by their holds, in this cycle. They lose nothing."""
        self.backfill: dict[str, str] = {}
        self.stuck: list[PodState] = []
        self.stale_since_ms: dict[Job, int] = {}
        """For the gangs that are broken only because a stuck pod is never replaced."""
        self.victim_rules: dict[Job, VictimRule] = {}
        """For the jobs that are evicted by another rule than their group's action."""
        self.refusals: dict[str, Verdict] = {}
        """By job, reasons that an action came upon and that could not be found again."""
        self.notes: dict[str, str] = {}
        """By job, what stood in the way of evicting for it."""
        self.put_off: dict[str, str] = {}
        """As `notes`, for the jobs of a search that this cycle could not finish."""
        self.shortages: dict[Shape, Verdict | None] = {}
        """Filled only once nothing more will be placed."""
        self.wake_ms: int | None = None
        self._drafts: list[GroupDraft] = []
        self._partitions: list[Partition] = []

    @property
    def later(self) -> View:
        """`View.LATER`, unless it equals `View.NOW`, whose columns then serve for both."""
        allocations = self.state.allocations
        return (
            View.LATER if allocations.leaving or allocations.charges.has_partitioning else View.NOW
        )

    @property
    def has_released(self) -> bool:
        return any(draft.action == "release" for draft in self._drafts)

    def wake_at(self, time_ms: int) -> None:
        self.wake_ms = time_ms if self.wake_ms is None else min(self.wake_ms, time_ms)

    def awaits_owner(self, job: Job) -> bool:
        until_ms = job.seen_ms + OWNER_GRACE_MS
        watched = job.spec.unseen_owner in self.state.watches
        if watched and self.state.now_ms < until_ms and not self.only:
            self.wake_at(until_ms)
            return True
        return False

    def is_stale(self, job: Job) -> bool:
        """Whether it is a gang that has been below its minimum for longer than it may."""
        policy, since_ms = self.state.policy, self.stale_since_ms.get(job, job.stale_since_ms)
        if since_ms is None or policy.stale_gang_grace_ms == NEVER or not policy.evictions:
            return False
        if self.state.now_ms < (due_ms := since_ms + policy.stale_gang_grace_ms):
            self.wake_at(due_ms)
        return self.state.now_ms >= due_ms

    def batch_of(self, job: Job) -> Batch:
        if job.spec.id in self.refusals or (job.spec.unseen_owner and self.awaits_owner(job)):
            return []
        return next_batch(job, self.state.now_ms)

    def backfill_of(self, job: Job) -> str | None:
        return self.backfill.get(job.spec.id) or job.backfill_for

    def record(
        self,
        action: Action,
        job: Job,
        *,
        released: Sequence[PodState] = (),
        evicted: Sequence[Eviction] = (),
        placed: Sequence[PodState] = (),
    ) -> bool:
        """Keep what the trial has just done. If there is no room to, the caller takes it back."""
        pods = [*released, *[v for v, _ in evicted], *placed] if released or evicted else placed
        size_bytes = self.budget.size_of(job, pods)
        if not self.budget.could_ever_hold(size_bytes):
            self.refusals[job.spec.id] = self.budget.too_large(job)
            return False
        if not self.budget.spend(size_bytes, len(placed)):
            return False
        draft = GroupDraft(action, job, released, evicted)
        self._drafts.append(draft)
        for pod in placed:
            # What was placed earlier and has moved must not be reserved before the room is made.
            if earlier := self.fresh.get(pod.key):
                del earlier.placed[pod.key]
            draft.placed[pod.key] = pod
            self.fresh[pod.key] = draft
        return True

    def record_partition(self, step: Partition) -> None:
        if self.budget.spend_on_partition(len(step.encode())):
            self._partitions.append(step)

    def nominated_pods(self) -> list[PodState]:
        """Replacements too, apart from those of this cycle."""
        lasting = (pod for job in self.state.job_index.nominated.values() for pod in job.placed())
        pods = {*lasting, *(self.state.pods[key] for key in self.fresh)}
        return sorted((pod for pod in pods if pod.nominated), key=lambda pod: pod.key)

    def eviction_drafts(self) -> list[GroupDraft]:
        return [draft for draft in self._drafts if draft.action in _FOR_ANOTHER]

    def call_off(self, spared: Sequence[PodState]) -> None:
        """Jobs may now have room that others' evictions make.

        So the drafts concerned become joint, and all their evictions go before their placements.
        """
        keys, joint = {pod.key for pod in spared}, self._entangled_with(spared)
        placements = [GroupDraft(e.action, e.job, placed=e.placed, is_joint=True) for e in joint]
        for draft in joint:
            draft.evicted = [each for each in draft.evicted if each[0].key not in keys]
            draft.placed, draft.is_joint = {}, True
        apart = [draft for draft in self._drafts if not draft.is_joint]
        self._drafts = [
            *(draft for draft in apart if draft.action not in _FOR_ANOTHER),
            *joint,
            *placements,
            *(draft for draft in apart if draft.action in _FOR_ANOTHER),
        ]

    def _entangled_with(self, spared: Sequence[PodState]) -> list[GroupDraft]:
        """Those that evict or hold on these pods' nodes, or share a node or job with such a one."""
        concerns = {
            draft: draft.concerns()
            for draft in self._drafts
            if draft.action in _FOR_ANOTHER or any(pod.nominated for pod in draft.placed.values())
        }
        reached: set[str | Job] = {pod.node for pod in spared if pod.node}
        apart = dict(concerns)
        # Where a released pod was is no longer known, and any later draft may use that room.
        while found := [e for e in apart if e.released or not reached.isdisjoint(apart[e])]:
            reached.update(*map(apart.pop, found))
        return [draft for draft in concerns if draft not in apart]

    def wait_together(self, job: Job, pods: Iterable[PodState]) -> None:
        """No pod of a gang is bound while another that it needs has to wait."""
        if not job.can_run:
            for pod in pods:
                if pod.node is not None and not pod.nominated:
                    placement = self.trial.placement_of(pod)
                    self.trial.release(pod)
                    # Now that it waits, it leaves the idle cards to those that need not.
                    other = allocate_devices(
                        placement.node, pod.shape, self.state.policy, View.LATER
                    )
                    allocation = (
                        other if isinstance(other, DeviceAllocation) else placement.allocation
                    )
                    self.trial.book(
                        pod,
                        NodePlacement(placement.node, allocation, placement.volumes),
                        nominated=True,
                    )

    def groups(self) -> tuple[Group, ...]:
        groups: list[Group] = []
        follows_joint = False
        for draft in self._drafts:
            if steps := tuple(draft.steps(self.backfill_of, self.victim_rules)):
                job, joins = draft.job.spec.id, (follows_joint and draft.is_joint) or None
                groups.append(
                    Group(action=draft.action, job=job, steps=steps, joins_previous=joins)
                )
                follows_joint = draft.is_joint
        return *groups, *(Group(action="partition", steps=(step,)) for step in self._partitions)
