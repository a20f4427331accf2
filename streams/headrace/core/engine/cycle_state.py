"""One scheduling cycle's working state: the cluster as it would be after the steps so far."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import islice
from typing import ParamSpec, Protocol, TypeVar

from headrace.core.engine import shared_claims
from headrace.core.engine.decision_draft import DecisionDraft
from headrace.core.engine.disruption_budgets import Disruptions
from headrace.core.engine.gpu_models import GpuModels
from headrace.core.engine.model_shares import ModelShares, model_shares
from headrace.core.engine.placement.node_resources import NOT_OFFERED, node_charges
from headrace.core.engine.placement.search import (
    ANYWHERE,
    Area,
    NodePlacement,
    NodeSearch,
    placement_on,
)
from headrace.core.engine.subgroup_choice import MAX_CHOICES, SubgroupChoice
from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.device_model import DeviceAllocation
from headrace.core.ledger.devices.selection import allocate_devices
from headrace.core.ledger.dra.claims import claims_by_key
from headrace.core.ledger.nodes import LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import UNLIMITED, Key, Resources, Shape, plus, total
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.job_index import ClassHeads, EquivalenceClass
from headrace.core.projections.jobs import Fill, Job, JobSpec, PodSet, job_of
from headrace.core.projections.queue_info import Excess, QueueShares, gpu_headroom
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Verdict
from headrace_schemas.events import NEVER

Batch = list[PodState]
"""Pods of one job that are placed, or evicted, together."""

# A watch delivers an owner within moments of its pods, unless it does not exist at all.
OWNER_GRACE_MS = 5_000
# Past its deadline. A kubelet that has killed the containers may take a while to say so.
STUCK_AFTER_MS = 2 * 60_000

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


class NodeKeeper(Protocol):
    """What a cycle needs of `backfill.py`."""

    @property
    def kept_for(self) -> Job | None: ...

    def area_for(self, job: Job) -> Area: ...

    def note_placed(self, job: Job) -> None: ...


class Cycle:
    def __init__(
        self, state: ClusterState, tree: QueueTree, whole: bool = True, only: Job | None = None
    ) -> None:
        self.state, self.tree, self.only = state, tree, only
        self.job_classes: dict[Hashable, EquivalenceClass] = (
            {only.spec.id: [only]} if only else state.job_index.job_classes
        )
        self.class_heads = ClassHeads([[only]]) if only else state.job_index.class_heads
        self.trial = Trial(state.allocations, tree)
        self.charges = QuotaHeadroom(state, tree)
        self.draft = DecisionDraft(tree, state, whole)
        self.assumed = self.draft.assumed
        self.backfill: NodeKeeper | None = None
        self.stuck: list[PodState] = []
        self.immune: set[Job] = set()
        """Jobs that gained by evictions or nominations in this cycle. They lose nothing."""
        self.effort = 0
        """Steps spent on victims and reasons."""
        self.shared_effort = 0
        """Spent once for all searches. It is no part of their budget, which it might use up."""
        self.gang_steps = 0
        """Taken by the searches that place gangs on free resources."""
        self.notes: dict[str, str] = {}
        """By job, what stood in the way of evicting for it."""
        self.still_searching: set[Job] = set()
        """Jobs for which this cycle ran out of steps."""
        self.shortages: dict[Shape, Verdict | None] = {}
        """Filled only once nothing more will be placed."""
        self.wake_ms: int | None = None

    @cached_property
    def disruptions(self) -> Disruptions:
        return Disruptions(self.state, self.assumed)

    @cached_property
    def model_shares(self) -> ModelShares:
        models = self.charges.models
        return model_shares(self.state, self.tree, models) if models else {}

    @property
    def later(self) -> View:
        """`View.LATER`, unless it equals `View.NOW`, whose columns then serve for both."""
        allocations = self.state.allocations
        changes = allocations.leaving or allocations.charges.has_partitioning
        return LATER if changes or self.state.detaching or allocations.claims.leaving else NOW

    def wake_at(self, time_ms: int) -> None:
        self.wake_ms = time_ms if self.wake_ms is None else min(self.wake_ms, time_ms)

    def is_due(self, time_ms: int) -> bool:
        """Whether that time has come. If not, another cycle runs when it does."""
        if self.state.now_ms < time_ms:
            self.wake_at(time_ms)
        return self.state.now_ms >= time_ms

    def awaits_owner(self, job: Job) -> bool:
        watched = job.spec.unseen_owner in self.state.watches and not self.only
        return watched and not self.is_due(job.seen_ms + OWNER_GRACE_MS)

    def stale_grace_ms(self, job: Job) -> int:
        own_ms = job.spec.stale_grace_ms
        return self.state.policy.stale_gang_grace_ms if own_ms is None else own_ms

    def is_stale(self, job: Job) -> bool:
        """Whether it is a gang that has been below its minimum for longer than it may."""
        since_ms, grace_ms = job.stale_since_ms, self.stale_grace_ms(job)
        may_evict = grace_ms != NEVER and self.state.policy.evictions
        return since_ms is not None and may_evict and self.is_due(since_ms + grace_ms)

    def has_started(self, pod: PodState) -> bool:
        """If not, it has only been promised its node, and losing that costs no eviction."""
        return not pod.nominated and pod.key not in self.assumed

    def batch_of(self, job: Job) -> Batch:
        if job in self.draft.too_large or (job.spec.unseen_owner and self.awaits_owner(job)):
            return []
        batch = next_batch(self.state, job)
        if len(batch) > 1 and self.draft.has_too_many_pods(job, batch):
            return []
        if self.state.allocations.claims.by_key and self.excess_by_sharing(job, batch):
            return []
        return [] if self.tree.exhausted and self.lacks_budget(job, batch) else batch

    def excess_by_sharing(self, job: Job, batch: Batch) -> tuple[Excess, Resources] | None:
        """What it would pass with the GPUs of the claims that others pay for, and those GPUs."""
        leaf, claims = self.tree.leaf(job.spec.queue), self.state.allocations.claims
        if leaf is None or not any(need.key for pod in batch for need in pod.shape.claims):
            return None
        return next(shared_claims.excesses(claims, self.tree, batch, leaf), None)

    def lacks_budget(self, job: Job, batch: Batch) -> bool:
        """Non-preemptible work needs a guarantee. A gang that has started may be made whole."""
        leaf = self.tree.leaf(job.spec.queue)
        if job.spec.preemptible or not (leaf and leaf.is_spent):
            return False
        is_mended = job.allocated.gpu and job.fill is Fill.BELOW_MINIMUM
        return not is_mended and any(pod.charge.gpu or pod.shape.wants_gpus for pod in batch)

    def batches_of(self, job: Job) -> Iterable[Batch]:
        """Its next batch, and then those of other subgroups or pods that could take its place."""
        if not (batch := self.batch_of(job)):
            return []
        if job.unplaced_count == len(batch) and not job.min_children:
            return [batch]
        if job.min_children:
            batches = SubgroupChoice(self.state, job).batches()
        elif job.only_set or any(pods.missing and pods.pending for pods in job.sets.values()):
            batches = [batch]
        else:
            batches = list(islice(_one_more(job, self.state.now_ms), MAX_CHOICES))
        return SubgroupChoice(self.state, job).with_other_pods(batches)

    def area_for(self, job: Job) -> Area:
        """Where it may go without delaying the job that nodes are kept for."""
        return self.backfill.area_for(job) if self.backfill else ANYWHERE

    def nominated_pods(self) -> list[PodState]:
        """Replacements too, apart from those of this cycle."""
        earlier = (pod for job in self.state.job_index.nominated.values() for pod in job.placed())
        pods = {*earlier, *(self.state.pods[key] for key in self.assumed)}
        return sorted((pod for pod in pods if pod.nominated), key=lambda pod: pod.key)

    def place_free(self, pod: PodState, area: Area, may_wait: bool = True) -> bool:
        """On resources that are free, or else on those that the pods that are leaving will free."""
        area = self.charges.narrow(area, pod)
        is_bound = self.place_in(pod, area, NOW)
        return is_bound or (may_wait and self.later is LATER and self.place_in(pod, area))

    def place_in(self, pod: PodState, area: Area, view: View = LATER) -> bool:
        """Book it on the best node, if any fits. For later, that is a nomination."""
        if placement := NodeSearch(self.state, pod, view, area).best():
            self.trial.book(pod, placement, nominated=view is LATER)
        return placement is not None

    def place_on(self, pod: PodState, node: NodeState, view: View = LATER) -> bool:
        if placement := placement_on(self.state, pod, node, view):
            self.trial.book(pod, placement, nominated=view is LATER)
        return placement is not None

    def wait_together(self, job: Job, pods: Iterable[PodState]) -> None:
        """No pod of a gang is bound while another that it needs has to wait."""
        for pod in job.in_short_parts(pods, PodSet.can_run):
            if pod.node is not None and not pod.nominated:
                placement = self.trial.placement_of(pod)
                self.trial.release(pod)
                # Now that it waits, it leaves the idle cards to those that need not.
                other = allocate_devices(placement.node, pod.shape, self.state.policy, LATER)
                if isinstance(other, DeviceAllocation):
                    placement = placement._replace(allocation=other)
                self.trial.book(pod, placement, nominated=True)

    def lend_job(self, pod: PodState) -> Job:
        """For another scheduler's pod, until the trial is rolled back."""
        spec = JobSpec(
            id=f"{pod.key}/pod",
            namespace=pod.namespace,
            name=pod.name,
            created_ms=pod.created_ms,
            queue="",
            priority=pod.priority,
            preemptible=True,
        )
        self.trial.assign(pod, "job", job := Job(spec, self.state.now_ms))
        job.add(pod)
        return job

    def mark_stuck_pods(self) -> None:
        """Pods that do not finish terminating count as staying, or others would wait for ever."""
        state, broken = self.state, dict[Job, int]()
        for deletion_ms, _, pod in state.allocations.deadlines:
            if state.now_ms >= (due_ms := deletion_ms + STUCK_AFTER_MS):
                self.trial.set_stuck(pod)
                self.stuck.append(pod)
                if pod.job:
                    broken[pod.job] = due_ms
            # A nominated pod on another node may wait for it too, for its volume or anti-affinity.
            # And the rest of its gang may be broken without it.
            elif state.job_index.nominated or (pod.job and pod.job.placed_count):
                self.wake_at(due_ms)
                break
            elif not state.job_index.shrinking:
                break
        self.stuck.sort(key=lambda pod: pod.key)
        for job, since_ms in broken.items():
            if job.is_stale and job.spec.id not in state.job_index.stale:
                self.trial.put(state.job_index.stale, job.spec.id, job)
                self.trial.assign(job, "stale_since_ms", since_ms)


class Trial:
    """Changes that can be undone. They keep the nodes, the jobs and the queues' figures in step."""

    def __init__(self, allocations: Allocations, tree: QueueTree) -> None:
        self._allocations, self._tree = allocations, tree
        self.keeps_queues = True
        """Turn it off for the last rollback, if the tree is tallied before it is read again."""
        self._undo: list[Callable[[], object]] = []
        self.on_roll_back = self._undo.append

    def savepoint(self) -> int:
        return len(self._undo)

    def roll_back(self, savepoint: int = 0) -> None:
        undo = self._undo
        while len(undo) > savepoint:
            undo.pop()()

    def attempt(
        self, change: Callable[_Arguments, bool], *args: _Arguments.args, **named: _Arguments.kwargs
    ) -> bool:
        """Keep what it does only if it returns true."""
        savepoint = len(self._undo)
        if not (is_done := change(*args, **named)):
            self.roll_back(savepoint)
        return is_done

    def assign(self, target: object, name: str, value: object) -> None:
        self.on_roll_back(partial(setattr, target, name, getattr(target, name)))
        setattr(target, name, value)

    def put(self, mapping: dict[Key, _Value], new_key: Key, value: _Value) -> None:
        self.on_roll_back(partial(mapping.pop, new_key))
        mapping[new_key] = value

    def placement_of(self, pod: PodState) -> NodePlacement:
        assert pod.node is not None, f"{pod.key} has no place"
        return NodePlacement(self._allocations.nodes[pod.node], pod.allocation, pod.volumes)

    def book(self, pod: PodState, placement: NodePlacement, nominated: bool) -> None:
        self._book(pod, placement, nominated)
        self.on_roll_back(partial(self._release, pod))
        if pod.resource_claims:
            self._change_payers(pod)

    def release(self, pod: PodState) -> None:
        self.on_roll_back(partial(self._book, pod, self.placement_of(pod), pod.nominated))
        self._release(pod)
        if pod.resource_claims:
            self._change_payers(pod)

    def set_evicted(self, pod: PodState, evicted: bool) -> None:
        self.on_roll_back(partial(self._set_evicted, pod, pod.evicted))
        self._set_evicted(pod, evicted)
        if pod.resource_claims:
            self._change_payers(pod)

    def set_stuck(self, pod: PodState) -> None:
        self.on_roll_back(partial(self._set_stuck, pod, False))
        self._set_stuck(pod, True)

    def _book(self, pod: PodState, placement: NodePlacement, nominated: bool) -> None:
        job = job_of(pod)
        # A replacement that does not exist yet is nothing but its place.
        if not pod.replaces:
            job.count(pod, -1)
        # By name: a missing node's row is given up with its last pod.
        node = self._allocations.node(placement.node.name)
        self._allocations.book(pod, node, placement.allocation, placement.volumes, nominated)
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
                    queue.unevicted = plus(queue.unevicted, pod.charge, -1 if evicted else +1)

    def _set_stuck(self, pod: PodState, stuck: bool) -> None:
        if pod.job:
            pod.job.count(pod, -1)
        self._allocations.set_stuck(pod, stuck)
        if pod.job:
            pod.job.count(pod, +1)

    def _change_payers(self, pod: PodState) -> None:
        """Evicting one pod of a shared claim gives its queue nothing back, while another stays."""
        claims, tree = self._allocations.claims, self._tree
        for each, allocation in claims.changes_of_payer(pod):
            self.on_roll_back(partial(self._charge_again, each, each.allocation))
            self._charge_again(each, allocation)
        for key in claims_by_key(pod.namespace, pod.resource_claims):
            before, after = tree.unpaid.get(key, {}), shared_claims.unpaid(claims, tree, key)
            if before != after:
                self.on_roll_back(partial(shared_claims.set_unpaid, tree, key, before))
                shared_claims.set_unpaid(tree, key, after)

    def _charge_again(self, pod: PodState, allocation: DeviceAllocation) -> None:
        if pod.job:
            self._count_placed(pod.job, pod, -1)
        before = pod.charge
        self._allocations.charge_again(pod, allocation)
        if pod.job:
            self._count_placed(pod.job, pod, +1)
            leaf = None if pod.leaving else self._tree.charged_for(pod.job)
            for queue in leaf.path if leaf else ():
                queue.unevicted = plus(plus(queue.unevicted, before, -1), pod.charge)

    def _count_placed(self, job: Job, pod: PodState, sign: int) -> None:
        job.count(pod, sign)
        leaf = self.keeps_queues and self._tree.charged_for(job)
        if leaf and not (pod.terminating or pod.evicted):
            for queue in leaf.path:
                queue.allocated = plus(queue.allocated, pod.charge, sign)
                if not job.spec.preemptible:
                    queue.non_preemptible = plus(queue.non_preemptible, pod.charge, sign)


class QuotaHeadroom:
    def __init__(self, state: ClusterState, tree: QueueTree) -> None:
        self._state, self._tree, self._charges = state, tree, state.allocations.charges
        self.models = GpuModels(state, tree) if tree.has_models else None
        """Only if some queue has a quota or a limit by GPU model."""

    def varies(self, pods: Iterable[PodState]) -> bool:
        """Whether it depends on their nodes if their queues can pay for them."""
        return any(self._charges.varies(pod.shape) or self._has_model(pod) for pod in pods)

    def least_cost(self, pods: Batch, beside: PodState | None = None) -> Resources:
        """Of pods that have no place, if each got the cheapest node that it may go to.

        A claim that they share costs once, and nothing if the pod `beside` them shares it too.
        """
        if len(pods) == 1 and beside is None:
            return self._least(pods[0])
        alike = {pod.shape: pod for pod in pods}
        least = {shape: self._least(pod) for shape, pod in alike.items()}
        if not any(shape.claims for shape in alike):
            return total(least[pod.shape] for pod in pods)
        costs, paid = [], {need.key for need in beside.shape.claims} if beside else set()
        for shape in (pod.shape for pod in pods):
            keys = {need.key for need in shape.claims if need.key}
            costs.append(least[shape] if paid.isdisjoint(keys) else shape.min_resources)
            paid |= keys
        return total(costs)

    def narrow(self, area: Area, pod: PodState, allowance: int = UNLIMITED) -> Area:
        """To the nodes at whose charge its queue can still pay for the rest of its gang."""
        if self.models and self._has_model(pod):
            job = job_of(pod)
            if leaf := self._tree.charged_for(job):
                rest = self.least_cost(self._rest_of_gang(job, pod), pod)
                area = self.models.narrow(area, pod, leaf, rest)
        if not self._charges.varies(pod.shape):
            return area
        job = job_of(pod)
        if leaf := self._tree.charged_for(job):
            allowance = min(allowance, gpu_headroom(leaf, job.spec.preemptible))
        if allowance > UNLIMITED // 2:
            return area
        allowance -= self.least_cost(self._rest_of_gang(job, pod), pod).gpu
        most = max(self._charges.estimate(pod.shape).gpu, pod.shape.min_resources.gpu)
        if devices := pod.shape.needs.devices:
            most += devices.most_gpu_milli - devices.counted_gpu_milli
        if allowance >= most:
            return area
        charges = node_charges(self._state.columns, pod.shape)
        nodes = (charges <= max(-1, allowance)) | (charges == NOT_OFFERED)
        return replace(
            area, affordable=nodes if area.affordable is None else nodes & area.affordable
        )

    def is_within_bounds(self, job: Job, placed: Batch) -> bool:
        leaf = self._tree.charged_for(job)
        if leaf is None or not self.varies(placed):
            return True
        by_model = not self.models or self.models.are_within_bounds(job, leaf, placed)
        return by_model and gpu_headroom(leaf, job.spec.preemptible) >= 0

    def refusal_by_model(
        self, batch: Batch, leaf: QueueShares, wanted: Resources
    ) -> Verdict | None:
        """If its queues have too little left of the models that it could use."""
        pods = [pod for pod in batch if self._has_model(pod)]
        if not (self.models and pods):
            return None
        smallest = min(self._least(pod).gpu for pod in {p.shape: p for p in pods}.values())
        return self.models.refusal(pods, leaf, wanted, max(smallest, 1))

    def _has_model(self, pod: PodState) -> bool:
        return self.models is not None and self.models.concerns(pod)

    def _rest_of_gang(self, job: Job, pod: PodState) -> Batch:
        if job.fill is not Fill.BELOW_MINIMUM:
            return []
        batch = next_batch(self._state, job)
        return [each for each in batch if each is not pod] if pod in batch else []

    def _least(self, pod: PodState) -> Resources:
        least = pod.charge
        if self._charges.varies(pod.shape):
            columns = self._state.columns
            admitted = columns.admission(pod.shape).passes
            charge = int(node_charges(columns, pod.shape).min(where=admitted, initial=NOT_OFFERED))
            least = least if charge == NOT_OFFERED else pod.shape.min_resources.with_gpus(charge)
        return self.models.with_choices(least, pod) if self.models else least


def next_batch(state: ClusterState, job: Job) -> Batch:
    """The pods that bring every set to its minimum, or else one more. Empty if it must wait."""
    if job.spec.problem or not job.unplaced_count:
        return []
    only = job.only_set
    if only and only.minimum == len(only.pending) == 1 and only.pending[0].backoff is None:
        return only.pending[:]
    if job.min_children:
        return next(iter(SubgroupChoice(state, job).batches()), [])
    if not job.is_ready:
        return []
    batch: Batch = []
    for pods in job.sets.values():
        if wanted := min(pods.missing, len(pods.pending)):
            taken = list(islice(pods.available(state.now_ms), wanted))
            if len(taken) < wanted:
                return []
            batch += taken
    return batch or next(_one_more(job, state.now_ms), [])


def cost(batch: Batch) -> Resources:
    return batch[0].charge if len(batch) == 1 else total(pod.charge for pod in batch)


def min_resources(batch: Batch) -> Resources:
    """The least that these pods take."""
    return total(pod.shape.min_resources for pod in batch)


def _one_more(job: Job, now_ms: int) -> Iterator[Batch]:
    """The next pod of each set, the emptiest first."""
    for pods in sorted((s for s in job.sets.values() if s.pending), key=_fullness):
        yield from ([pod] for pod in islice(pods.available(now_ms), 1))


def _fullness(pods: PodSet) -> tuple[Fraction, str]:
    return Fraction(len(pods.placed), max(pods.minimum, 1)), pods.name
