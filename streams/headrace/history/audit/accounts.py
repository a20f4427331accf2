"""The audit's own account of who has what. It records, and leaves the judging to others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from headrace.history.audit.claims import ClaimAccounts, Holding
from headrace.history.audit.findings import Finding, FindingKind
from headrace.history.audit.fold_view import Member, Progress, Spec
from headrace.history.audit.pod_usage import (
    Charge,
    Resource,
    Usage,
    capacity,
    card_models,
    has_container_shares,
    usage,
    without_extended,
)
from headrace.history.audit.policies import GPU, Amounts, PolicyAccounts
from headrace.history.audit.reservations import ReservationAccounts
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.decisions import Seat
from headrace_schemas.devices import MAX_CARDS_PER_NODE
from headrace_schemas.events import Policy
from headrace_schemas.groups import DisruptionBudget
from headrace_schemas.identity import Listed
from headrace_schemas.objects import Kind, Needs, Node, Phase
from headrace_schemas.queues import Queue

UNLIMITED = -1

_RESOURCES = {"gpu": "thousandths of a GPU", "cpu": "millicores", "memory": "bytes of memory"}

Stage = Literal["unplaced", "nominated", "running", "leaving", "succeeded"]


class Point(NamedTuple):
    offset: int
    time_ms: int


class OpenCommand(NamedTuple):
    """A command that has no outcome yet."""

    command: BindPod | EvictPod | PartitionNode
    since: Point


class Bill(NamedTuple):
    queue: str
    gpu_milli: int


@dataclass(slots=True, eq=False)
class PodAccount:
    """A pod, or the nominated replacement of one that was moved."""

    key: str
    uid: str
    needs: Needs
    owner_uid: str | None = None
    priority: int = 0
    leader: bool = False
    is_daemon: bool = False
    yields_to: tuple[str, ...] | None = None
    phase: Phase = "Pending"
    terminating: bool = False
    evicted: bool = False
    job: "JobAccount | None" = None
    subgroup: str = ""
    regrouped_at: int = -1
    """The last record that gave it another job, or its job another spec."""

    placement: Seat | None = None
    nominated: bool = False
    unbacked: bool = False
    """Its fraction is only an annotation, which no reservation backs."""
    claim_keys: tuple[str, ...] = ()
    """The ResourceClaims that it names."""
    extended_claim: str | None = None
    claims: dict[str, Holding] = field(default_factory=dict)
    usage: Usage | None = None
    by_model: Amounts = field(default_factory=dict)
    """All that it costs its queue."""
    placed: Point | None = None
    """When a decision gave it its place. None if it was found there."""
    recorded: tuple[Bill, Bill] | None = None
    """What its bind recorded and what the accounts made of it then, if those differ."""
    moves_from: "NodeAccount | None" = None

    bind: OpenCommand | None = None
    overtaken: Point | None = None
    """When its node was last shown to have no room for it, while its bind was open."""
    eviction: OpenCommand | None = None
    unconfirmed_ms: int | None = None
    """When the binder said that it was bound, until the informer says so too."""
    denied: Point | None = None
    """When the informer last said, after that, that it had no node."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def stage(self) -> Stage:
        if self.placement is None:
            return "succeeded" if self.phase == "Succeeded" else "unplaced"
        if self.nominated:
            return "nominated"
        return "leaving" if self.terminating or self.evicted else "running"

    def usage_at(self, placement: Seat, node: Node | None) -> Usage:
        needs = self.needs.model_copy(update={"gpus": None}) if self.unbacked else self.needs
        has_extended = self.extended_claim or any(c.classes for c in placement.claims or ())
        found = usage(without_extended(needs, node) if has_extended else needs, placement, node)
        if not self.claims:
            return found
        gpu_milli, cpu, memory = found.charge
        gpu_milli += sum(each.gpu_milli for each in self.claims.values() if each.pays)
        return Usage(found.amounts, (gpu_milli, cpu, memory))

    @property
    def bill(self) -> Bill | None:
        """As recorded, until an event moves the pod to another queue or resizes it."""
        if not (self.job and self.placement and self.usage):
            return None
        now = Bill(self.job.spec.queue, self.usage.charge[0])
        recorded, then = self.recorded or (now, now)
        return Bill(
            recorded.queue if now.queue == then.queue else now.queue,
            recorded.gpu_milli if now.gpu_milli == then.gpu_milli else now.gpu_milli,
        )

    @property
    def workload(self) -> str:
        """The same for a pod and its replacement."""
        if self.job and self.job.spec.minimums:
            return self.job.spec.job
        return self.owner_uid or self.key


@dataclass(slots=True, eq=False)
class NodeAccount:
    name: str
    object: Node | None = None
    pods: dict[str, PodAccount] = field(default_factory=dict)
    used: dict[Resource, int] = field(default_factory=dict)
    """By pods that are bound or being bound, including those that are leaving."""
    partition: OpenCommand | None = None
    cleared_ms: int = 0
    """When a pod last finished leaving it, or a partition ended."""
    foreign_pod_at: int = -1
    """The last record in which a pod took room here that no decision had given it."""

    def charge(self, amounts: dict[Resource, int], sign: int) -> None:
        used = self.used
        for resource, amount in amounts.items():
            used[resource] = used.get(resource, 0) + sign * amount

    def excesses(self, resources: dict[Resource, int]) -> Iterator[tuple[Resource, int]]:
        """Those of them that are overdrawn, each with its capacity."""
        for resource in resources:
            bound = capacity(self.object, resource)
            if bound is not None and self.used[resource] > bound:
                yield resource, bound


class Shortfall(NamedTuple):
    subgroup: str | None
    present: int
    minimum: int


@dataclass(slots=True, eq=False)
class JobAccount:
    spec: Spec
    pods: dict[str, PodAccount] = field(default_factory=dict)
    counts: Counter[tuple[str | None, Stage]] = field(default_factory=Counter)
    """For a gang: by subgroup, and under None in all."""
    changed: Point = Point(-1, 0)  # noqa: RUF009 (immutable)
    progress: dict[str | None, Progress] = field(default_factory=dict)
    """As of when it was last judged."""

    def shortfall(self, *stages: Stage) -> Shortfall | None:
        """The first subgroup with too few pods at these stages."""
        if self.spec.leader_first and len(self.pods) == 1:
            return None
        for subgroup, stated in self.spec.minimums:
            seen = Progress(stated, self.counts[subgroup, "succeeded"])
            minimum, succeeded = self.progress.get(subgroup, seen)
            present = sum(
                succeeded if stage == "succeeded" else self.counts[subgroup, stage]
                for stage in stages
            )
            if present < minimum:
                return Shortfall(subgroup, present, minimum)
        return None


class QueueAccounts:
    def __init__(self) -> None:
        self.declared: dict[str, Queue] = {}
        self.tightened_at = -1
        """The last record that may have lowered a bound, or added to a queue."""
        self._given: defaultdict[tuple[str, bool], list[int]] = defaultdict(lambda: [0, 0, 0])
        """By the queue that the pods name, and by whether it may go beyond the quota."""
        self._subtrees: dict[str, list[str]] | None = None
        self.policies = PolicyAccounts(partial(ancestry, self.declared))

    def declare(self, offset: int, name: str, queue: Queue | None) -> None:
        self.declared.pop(name, None)
        if queue:
            self.declared[name] = queue
        self.tightened_at, self._subtrees = offset, None

    def charge(self, offset: int, spec: Spec, charge: Charge, sign: int) -> None:
        for index, amount in enumerate(charge):
            self._given[spec.queue, _may_pass_quota(spec, charge, index)][index] += sign * amount
        if sign > 0:
            self.tightened_at = offset

    def breaches(self, offset: int, pod: str, spec: Spec, charge: Charge) -> Iterator[Finding]:
        """Of the resources that this pod, which is charged already, has added to."""
        path = (self.declared.get(name) for name in ancestry(self.declared, spec.queue))
        for queue in filter(None, path):
            for index, (resource, unit) in enumerate(_RESOURCES.items()):
                allowance = getattr(queue, resource)
                bounds: list[tuple[FindingKind, str, int, tuple[bool, ...]]] = [
                    ("PassedLimit", "limit", allowance.limit or 0, (True, False))
                ]
                if not _may_pass_quota(spec, charge, index):
                    quota = allowance.quota
                    quota = quota if index else self.policies.gpu_quota(queue.name, quota)
                    bounds.append(("PassedQuota", "quota", quota, (False,)))
                for kind, name, bound, classes in bounds:
                    if not charge[index] or bound == UNLIMITED:
                        continue
                    if (used := self._total(queue.name, index, classes)) > bound:
                        work = "its work" if True in classes else "its non-preemptible work"
                        message = f"With {pod}, {work} has {used:,} {unit}; the {name} is {bound:,}"
                        figures = {"pod": pod, "resource": resource, "used": used, name: bound}
                        yield Finding(offset, kind, queue.name, message, figures)

    def _total(self, name: str, index: int, classes: tuple[bool, ...]) -> int:
        if self._subtrees is None:
            self._subtrees = defaultdict(list)
            for member in self.declared:
                for above in ancestry(self.declared, member):
                    self._subtrees[above].append(member)
        subtree = self._subtrees[name]
        return sum(self._given[member, each][index] for member in subtree for each in classes)


class Accounts:
    def __init__(self, on_occupy: Callable[[PodAccount, int], None] | None = None) -> None:
        """`on_occupy` hears of each pod as it takes up room, with +1, and gives it up, with -1."""
        self.now = Point(-1, 0)
        self.policy = Policy()
        self.policy_ms = 0
        self.pods: dict[str, PodAccount] = {}
        self.moves: dict[str, PodAccount] = {}
        self.node_objects: dict[str, Node] = {}
        self.nodes: dict[str, NodeAccount] = {}
        self.jobs: dict[str, JobAccount] = {}
        self.queues = QueueAccounts()
        self.budgets: dict[str, DisruptionBudget] = {}
        self.reservations = ReservationAccounts()
        self.claims = ClaimAccounts()
        self.claim_users: dict[str, dict[str, PodAccount]] = {}
        """By claim, the placed pods that name it or have it."""
        self.unsettled_claims: set[str] = set()
        self.objects_changed_at = -1
        """The last record that changed anything but a pod."""
        self.slice_mib: dict[str, int] = {}
        """By resource. Only the pods know the size of an MPS slice that no card has yet."""
        self._on_occupy = on_occupy

    def find(self, key: str, uid: str) -> PodAccount | None:
        pod = self.pods.get(key) or self.moves.get(key)
        return pod if pod and pod.uid == uid else None

    def collection(self, kind: Kind) -> Mapping[str, Listed | PodAccount]:
        """Empty for the kinds that the accounts do without."""
        kept: dict[Kind, Mapping[str, Listed | PodAccount]] = {
            "Pod": self.pods,
            "Node": self.node_objects,
            "Queue": self.queues.declared,
            "QueuePolicy": self.queues.policies.declared,
            "Namespace": self.queues.policies.namespaces,
            "DisruptionBudget": self.budgets,
            "Reservation": self.reservations.declared,
            "ResourceSlice": self.claims.slices,
            "ResourceClaim": self.claims.claims,
            "NextJob": self.reservations.next_jobs,
        }
        return kept.get(kind, {})

    def drop(self, kind: Kind, key: str) -> None:
        if kind == "Pod":
            self.remove(self.pods[key])
        elif kind == "Node":
            self.describe(key, None)
        elif kind == "Queue":
            self.queues.declare(self.now.offset, key, None)
        elif kind == "QueuePolicy":
            self.queues.tightened_at = self.now.offset
            del self.queues.policies.declared[key]
        elif kind == "Namespace":
            del self.queues.policies.namespaces[key]
        elif kind == "Reservation":
            del self.reservations.declared[key]
        elif kind == "ResourceSlice":
            self.claims.see_slice(key, None)
        elif kind == "ResourceClaim":
            self.claims.see_claim(key, None)
        elif kind == "NextJob":
            del self.reservations.next_jobs[key]
        else:
            del self.budgets[key]

    def node(self, name: str) -> NodeAccount:
        return self.nodes.get(name) or self.nodes.setdefault(name, NodeAccount(name))

    def count(self, pod: PodAccount, sign: int) -> None:
        """Call with -1 before a pod changes, and with +1 after."""
        job, placement, stage = pod.job, pod.placement, pod.stage
        if job and job.spec.minimums:
            job.counts[None, stage] += sign
            job.counts[pod.subgroup, stage] += sign
            job.changed = self.now
        if placement is None:
            return
        node = self.node(placement.node)
        if sign > 0:
            node.pods[pod.key] = pod
            pod.usage = pod.usage_at(placement, node.object)
        else:
            del node.pods[pod.key]
        if pod.claims or pod.claim_keys or pod.extended_claim:
            self._count_claims(pod, sign)
        assert pod.usage is not None
        if not pod.nominated:
            node.charge(pod.usage.amounts, sign)
            if self._on_occupy:
                self._on_occupy(pod, sign)
        if stage == "leaving":
            node.cleared_ms = self.now.time_ms
        elif job:
            self.queues.charge(self.now.offset, job.spec, pod.usage.charge, sign)
        if job:
            self._count_for_policies(pod, job.spec, node, sign)
        self._forget_if_empty(node)

    def _count_for_policies(
        self, pod: PodAccount, spec: Spec, node: NodeAccount, sign: int
    ) -> None:
        assert pod.usage
        assert pod.placement
        policies, milli = self.queues.policies, pod.usage.charge[0]
        if not pod.nominated:
            policies.bound_milli[spec.queue] += sign * milli
        if sign > 0:
            amounts = pod.by_model = {(name, ""): n for name, n in pod.needs.requests.items()}
            paid = (held.devices for held in pod.claims.values() if held.pays)
            parts = [part for devices in paid for part in self.claims.gpus_by_model(devices)]
            models = card_models(pod.placement, node.object)
            each, odd = divmod(milli - sum(amount for _, amount in parts), len(models))
            for model, amount in (*parts, (models[0], odd), *((model, each) for model in models)):
                amounts[GPU, model] = amounts.get((GPU, model), 0) + amount
        if pod.stage != "leaving":
            policies.charge(spec, pod.by_model, sign)

    def _count_claims(self, pod: PodAccount, sign: int) -> None:
        for key in {*pod.claims, *pod.claim_keys, *filter(None, [pod.extended_claim])}:
            self.unsettled_claims.add(key)
            users = self.claim_users.setdefault(key, {})
            if sign > 0:
                users[pod.key] = pod
            elif users.pop(pod.key) and not users:
                del self.claim_users[key]
        for key, holding in pod.claims.items() if not pod.nominated else ():
            self.claims.hold(key, pod.key, holding.devices, sign)

    def claim_overcommits(self, pod: PodAccount) -> Iterator[Finding]:
        for key, holding in pod.claims.items():
            yield from self.claims.overcommits(self.now.offset, key, holding.devices)

    def place(self, pod: PodAccount, placement: Seat | None, *, nominated: bool = False) -> None:
        self.count(pod, -1)
        if placement is None:
            pod.claims, pod.extended_claim = {}, None
        pod.placement, pod.nominated, pod.placed = placement, nominated, self.now
        pod.overtaken = pod.recorded = None
        self.count(pod, +1)

    def record_bill(self, pod: PodAccount, recorded: Bill) -> None:
        if (derived := pod.bill) and derived != recorded:
            self.count(pod, -1)
            pod.recorded = recorded, derived
            self.count(pod, +1)

    def mark_evicted(self, pod: PodAccount, evicted: bool) -> None:
        self.count(pod, -1)
        pod.evicted = evicted
        self.count(pod, +1)

    def remove(self, pod: PodAccount) -> None:
        self.count(pod, -1)
        self._leave_job(pod)
        del (self.moves if pod.moves_from else self.pods)[pod.key]

    def describe(self, name: str, seen: Node | None) -> None:
        node, before = self.node(name), self.node_objects.pop(name, None)
        if not (before and seen and before.uid == seen.uid and seen.partitioning):
            node.partition = None
        node.object = seen
        if seen:
            self.node_objects[name] = seen
        if seen and not _same_gpus(before, seen):
            for pod in list(node.pods.values()):
                self.count(pod, -1)
                self.count(pod, +1)
            self.forget_cards(node, range(MAX_CARDS_PER_NODE))
        elif seen is None or (before and before.gpu_model != seen.gpu_model):
            for pod in (each for each in node.pods.values() if each.job):
                assert pod.job
                self._count_for_policies(pod, pod.job.spec, node, -1)
                self._count_for_policies(pod, pod.job.spec, node, +1)
        self._forget_if_empty(node)

    def forget_cards(self, node: NodeAccount, indexes: Container[int]) -> None:
        """Where the kubelet picks cards, an index that no annotation pins is only a way to count.

        The scheduler counts afresh when the cards change, or when a pod says that it is on one.
        """
        if has_container_shares(node.object):
            return
        for pod in list(node.pods.values()):
            cards = pod.placement.cards if pod.placement and not pod.placement.portions else ()
            if any(index in indexes for index in cards):
                self.count(pod, -1)
                pod.placement = Seat(node=node.name)
                self.count(pod, +1)

    def regroup(self, members: list[Member]) -> None:
        for key, uid, subgroup, spec in members:
            if spec and (job := self.jobs.get(spec.job)) and job.spec != spec:
                self._change_spec(job, spec)
            pod = self.find(key, uid)
            job = self.jobs.get(spec.job) if spec else None
            settled = pod and (pod.job, pod.subgroup) == (job, subgroup)
            if pod and not (settled and (job or not spec)):
                self._join(pod, subgroup, spec)

    def _join(self, pod: PodAccount, subgroup: str, spec: Spec | None) -> None:
        self.count(pod, -1)
        self._leave_job(pod)
        pod.subgroup, pod.regrouped_at = subgroup, self.now.offset
        if spec:
            job = self.jobs.get(spec.job) or self.jobs.setdefault(spec.job, JobAccount(spec))
            pod.job, job.pods[pod.key] = job, pod
        elif pod.nominated:
            pod.placement, pod.nominated, pod.claims, pod.extended_claim = None, False, {}, None
        self.count(pod, +1)

    def _change_spec(self, job: JobAccount, spec: Spec) -> None:
        for pod in job.pods.values():
            self.count(pod, -1)
        job.spec = spec
        for pod in job.pods.values():
            pod.regrouped_at = self.now.offset
            self.count(pod, +1)

    def _leave_job(self, pod: PodAccount) -> None:
        if job := pod.job:
            pod.job = None
            del job.pods[pod.key]
            if not job.pods:
                del self.jobs[job.spec.job]

    def _forget_if_empty(self, node: NodeAccount) -> None:
        if node.object is None and not node.pods:
            self.nodes.pop(node.name, None)


def ancestry(queues: dict[str, Queue], name: str | None) -> list[str]:
    """The queue, and then those above it. Parents may be missing, or form a cycle."""
    path: list[str] = []
    while name is not None and name not in path:
        path.append(name)
        name = queues[name].parent if name in queues else None
    return path


def _may_pass_quota(spec: Spec, charge: Charge, resource: int) -> bool:
    """Non-preemptible work with GPUs is held to the GPU quota alone."""
    return spec.preemptible or (resource > 0 and charge[0] > 0)


def _same_gpus(one: Node | None, other: Node) -> bool:
    names = ("cards", "dialect", "slice_milli")
    return one is not None and all(getattr(one, name) == getattr(other, name) for name in names)
