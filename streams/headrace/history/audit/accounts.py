"""The audit's own account of who has what. It records, and leaves the judging to others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.history.audit.findings import Finding, FindingKind
from headrace.history.audit.fold_view import Member, Progress, Terms
from headrace.history.audit.pod_usage import (
    Cost,
    Footprint,
    Measure,
    capacity,
    footprint,
    is_portioned,
)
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

Standing = Literal["unplaced", "held", "running", "leaving", "succeeded"]


def ancestry(queues: dict[str, Queue], name: str | None) -> list[str]:
    """The queue, and then those above it. Parents may be missing, or form a cycle."""
    path: list[str] = []
    while name is not None and name not in path:
        path.append(name)
        name = queues[name].parent if name in queues else None
    return path


def _may_pass_quota(terms: Terms, cost: Cost, resource: int) -> bool:
    """Non-preemptible work with GPUs is held to the GPU quota alone."""
    return terms.preemptible or (resource > 0 and cost[0] > 0)


class QueueAccounts:
    def __init__(self) -> None:
        self.declared: dict[str, Queue] = {}
        self.tightened_at = -1
        """The last record that may have lowered a bound, or added to a queue."""
        self._given: defaultdict[tuple[str, bool], list[int]] = defaultdict(lambda: [0, 0, 0])
        """By the queue that the pods name, and by whether it may go beyond the quota."""
        self._families: dict[str, list[str]] | None = None

    def declare(self, offset: int, name: str, queue: Queue | None) -> None:
        self.declared.pop(name, None)
        if queue:
            self.declared[name] = queue
        self.tightened_at, self._families = offset, None

    def charge(self, offset: int, terms: Terms, cost: Cost, sign: int) -> None:
        for index, amount in enumerate(cost):
            self._given[terms.queue, _may_pass_quota(terms, cost, index)][index] += sign * amount
        if sign > 0:
            self.tightened_at = offset

    def breaches(self, offset: int, pod: str, terms: Terms, cost: Cost) -> Iterator[Finding]:
        """Of the resources that this pod, which is charged already, has added to."""
        path = (self.declared.get(name) for name in ancestry(self.declared, terms.queue))
        for queue in filter(None, path):
            for index, (resource, unit) in enumerate(_RESOURCES.items()):
                allowance = getattr(queue, resource)
                bounds: list[tuple[FindingKind, str, int, tuple[bool, ...]]] = [
                    ("PassedLimit", "limit", allowance.limit or 0, (True, False))
                ]
                if not _may_pass_quota(terms, cost, index):
                    bounds.append(("PassedQuota", "quota", allowance.quota, (False,)))
                for kind, name, bound, classes in bounds:
                    if not cost[index] or bound == UNLIMITED:
                        continue
                    if (used := self._total(queue.name, index, classes)) > bound:
                        work = "its work" if True in classes else "its non-preemptible work"
                        message = f"With {pod}, {work} has {used:,} {unit}; the {name} is {bound:,}"
                        figures = {"pod": pod, "resource": resource, "used": used, name: bound}
                        yield Finding(offset, kind, queue.name, message, figures)

    def _total(self, name: str, index: int, classes: tuple[bool, ...]) -> int:
        if self._families is None:
            self._families = defaultdict(list)
            for member in self.declared:
                for above in ancestry(self.declared, member):
                    self._families[above].append(member)
        family = self._families[name]
        return sum(self._given[member, each][index] for member in family for each in classes)


class Moment(NamedTuple):
    offset: int
    time_ms: int


class OpenCommand(NamedTuple):
    """A command that has no outcome yet."""

    command: BindPod | EvictPod | PartitionNode
    since: Moment


@dataclass(slots=True, eq=False)
class PodAccount:
    """A pod, or the room that is held for the replacement of one that was moved."""

    key: str
    uid: str
    needs: Needs
    owner_uid: str | None = None
    priority: int = 0
    phase: Phase = "Pending"
    terminating: bool = False
    evicted: bool = False
    job: "JobAccount | None" = None
    subgroup: str = ""
    regrouped_at: int = -1
    """The last record that gave it another job, or its job other terms."""

    seat: Seat | None = None
    nominated: bool = False
    unbacked: bool = False
    """Its fraction is only an annotation, which no reservation backs."""
    footprint: Footprint | None = None
    seated: Moment | None = None
    """When a decision gave it its place. None if it was found there."""
    moves_from: "NodeAccount | None" = None

    bind: OpenCommand | None = None
    overtaken: Moment | None = None
    """When its node was last shown to have no room for it, while its bind was open."""
    eviction: OpenCommand | None = None
    unconfirmed_ms: int | None = None
    """When the binder said that it was bound, until the informer says so too."""
    denied: Moment | None = None
    """When the informer last said, after that, that it had no node."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def standing(self) -> Standing:
        if self.seat is None:
            return "succeeded" if self.phase == "Succeeded" else "unplaced"
        if self.nominated:
            return "held"
        return "leaving" if self.terminating or self.evicted else "running"

    @property
    def lineage(self) -> str:
        """The same for a pod and its replacement."""
        if self.job and self.job.terms.minimums:
            return self.job.terms.job
        return self.owner_uid or self.key


@dataclass(slots=True, eq=False)
class NodeAccount:
    name: str
    node: Node | None = None
    tenants: dict[str, PodAccount] = field(default_factory=dict)
    used: dict[Measure, int] = field(default_factory=dict)
    """By pods that are bound or being bound, including those that are leaving."""
    partition: OpenCommand | None = None
    cleared_ms: int = 0
    """When a pod last finished leaving it, or a partition ended."""
    intruded_at: int = -1
    """The last record in which a pod took room here that no decision had given it."""

    def charge(self, takes: dict[Measure, int], sign: int) -> None:
        used = self.used
        for measure, amount in takes.items():
            used[measure] = used.get(measure, 0) + sign * amount

    def excesses(self, measures: dict[Measure, int]) -> Iterator[tuple[Measure, int]]:
        """Those of them that are overdrawn, each with its capacity."""
        for measure in measures:
            bound = capacity(self.node, measure)
            if bound is not None and self.used[measure] > bound:
                yield measure, bound


class Shortfall(NamedTuple):
    subgroup: str | None
    present: int
    minimum: int


@dataclass(slots=True, eq=False)
class JobAccount:
    terms: Terms
    tenants: dict[str, PodAccount] = field(default_factory=dict)
    counts: Counter[tuple[str | None, Standing]] = field(default_factory=Counter)
    """For a gang: by subgroup, and under None in all."""
    changed: Moment = Moment(-1, 0)  # noqa: RUF009 (immutable)
    progress: dict[str | None, Progress] = field(default_factory=dict)
    """As of when it was last judged."""

    def shortfall(self, *standings: Standing) -> Shortfall | None:
        """The first subgroup with too few pods that stand so."""
        if self.terms.leader_first and len(self.tenants) == 1:
            return None
        for subgroup, stated in self.terms.minimums:
            seen = Progress(stated, self.counts[subgroup, "succeeded"])
            minimum, succeeded = self.progress.get(subgroup, seen)
            present = sum(
                succeeded if standing == "succeeded" else self.counts[subgroup, standing]
                for standing in standings
            )
            if present < minimum:
                return Shortfall(subgroup, present, minimum)
        return None


class Books:
    def __init__(self, on_occupy: Callable[[PodAccount, int], None] | None = None) -> None:
        """`on_occupy` hears of each pod as it takes up room, with +1, and gives it up, with -1."""
        self.now = Moment(-1, 0)
        self.policy = Policy()
        self.policy_ms = 0
        self.tenants: dict[str, PodAccount] = {}
        self.moves: dict[str, PodAccount] = {}
        self.nodes: dict[str, Node] = {}
        self.hosts: dict[str, NodeAccount] = {}
        self.jobs: dict[str, JobAccount] = {}
        self.queues = QueueAccounts()
        self.budgets: dict[str, DisruptionBudget] = {}
        self.slice_mib: dict[str, int] = {}
        """By resource. Only the pods know the size of an MPS slice that no card has yet."""
        self._on_occupy = on_occupy

    def find(self, key: str, uid: str) -> PodAccount | None:
        tenant = self.tenants.get(key) or self.moves.get(key)
        return tenant if tenant and tenant.uid == uid else None

    def collection(self, kind: Kind) -> Mapping[str, Listed | PodAccount]:
        """Empty for the kinds that the books do without."""
        kept: dict[Kind, Mapping[str, Listed | PodAccount]] = {
            "Pod": self.tenants,
            "Node": self.nodes,
            "Queue": self.queues.declared,
            "DisruptionBudget": self.budgets,
        }
        return kept.get(kind, {})

    def drop(self, kind: Kind, key: str) -> None:
        if kind == "Pod":
            self.remove(self.tenants[key])
        elif kind == "Node":
            self.describe(key, None)
        elif kind == "Queue":
            self.queues.declare(self.now.offset, key, None)
        else:
            del self.budgets[key]

    def host(self, name: str) -> NodeAccount:
        return self.hosts.get(name) or self.hosts.setdefault(name, NodeAccount(name))

    def count(self, tenant: PodAccount, sign: int) -> None:
        """Call with -1 before a tenant changes, and with +1 after."""
        job, seat, standing = tenant.job, tenant.seat, tenant.standing
        if job and job.terms.minimums:
            job.counts[None, standing] += sign
            job.counts[tenant.subgroup, standing] += sign
            job.changed = self.now
        if seat is None:
            return
        host = self.host(seat.node)
        if sign > 0:
            host.tenants[tenant.key] = tenant
            needs = tenant.needs
            needs = needs.model_copy(update={"gpus": None}) if tenant.unbacked else needs
            tenant.footprint = footprint(needs, seat, host.node)
        else:
            del host.tenants[tenant.key]
        assert tenant.footprint is not None
        if not tenant.nominated:
            host.charge(tenant.footprint.takes, sign)
            if self._on_occupy:
                self._on_occupy(tenant, sign)
        if standing == "leaving":
            host.cleared_ms = self.now.time_ms
        elif job:
            self.queues.charge(self.now.offset, job.terms, tenant.footprint.cost, sign)
        self._forget_if_empty(host)

    def seat(self, tenant: PodAccount, seat: Seat | None, *, nominated: bool = False) -> None:
        self.count(tenant, -1)
        tenant.seat, tenant.nominated, tenant.seated = seat, nominated, self.now
        tenant.overtaken = None
        self.count(tenant, +1)

    def mark_evicted(self, tenant: PodAccount, evicted: bool) -> None:
        self.count(tenant, -1)
        tenant.evicted = evicted
        self.count(tenant, +1)

    def remove(self, tenant: PodAccount) -> None:
        self.count(tenant, -1)
        self._leave_job(tenant)
        del (self.moves if tenant.moves_from else self.tenants)[tenant.key]

    def describe(self, name: str, node: Node | None) -> None:
        host, before = self.host(name), self.nodes.pop(name, None)
        if host.partition and not (
            before and node and before.uid == node.uid and node.partitioning
        ):
            host.partition = None
        host.node = node
        if node:
            self.nodes[name] = node
        if node and not _same_gpus(before, node):
            for tenant in list(host.tenants.values()):
                self.count(tenant, -1)
                self.count(tenant, +1)
            self.forget_cards(host, range(MAX_CARDS_PER_NODE))
        self._forget_if_empty(host)

    def forget_cards(self, host: NodeAccount, indexes: Container[int]) -> None:
        """Where the kubelet picks cards, an index that no annotation pins is only a way to count.

        The scheduler counts afresh when the cards change, or when a pod says that it is on one.
        """
        if is_portioned(host.node):
            return
        for tenant in list(host.tenants.values()):
            seat = tenant.seat
            if seat and not seat.portions and any(index in indexes for index in seat.cards):
                self.count(tenant, -1)
                tenant.seat = Seat(node=host.name)
                self.count(tenant, +1)

    def regroup(self, members: list[Member]) -> None:
        for key, uid, subgroup, terms in members:
            if terms and (job := self.jobs.get(terms.job)) and job.terms != terms:
                self._change_terms(job, terms)
            tenant = self.find(key, uid)
            job = self.jobs.get(terms.job) if terms else None
            settled = tenant and (tenant.job, tenant.subgroup) == (job, subgroup)
            if tenant and not (settled and (job or not terms)):
                self._join(tenant, subgroup, terms)

    def _join(self, tenant: PodAccount, subgroup: str, terms: Terms | None) -> None:
        self.count(tenant, -1)
        self._leave_job(tenant)
        tenant.subgroup, tenant.regrouped_at = subgroup, self.now.offset
        if terms:
            job = self.jobs.get(terms.job) or self.jobs.setdefault(terms.job, JobAccount(terms))
            tenant.job, job.tenants[tenant.key] = job, tenant
        elif tenant.nominated:
            tenant.seat, tenant.nominated = None, False
        self.count(tenant, +1)

    def _change_terms(self, job: JobAccount, terms: Terms) -> None:
        for tenant in job.tenants.values():
            self.count(tenant, -1)
        job.terms = terms
        for tenant in job.tenants.values():
            tenant.regrouped_at = self.now.offset
            self.count(tenant, +1)

    def _leave_job(self, tenant: PodAccount) -> None:
        if job := tenant.job:
            tenant.job = None
            del job.tenants[tenant.key]
            if not job.tenants:
                del self.jobs[job.terms.job]

    def _forget_if_empty(self, host: NodeAccount) -> None:
        if host.node is None and not host.tenants:
            self.hosts.pop(host.name, None)


def _same_gpus(one: Node | None, other: Node) -> bool:
    names = ("cards", "dialect", "slice_milli")
    return one is not None and all(getattr(one, name) == getattr(other, name) for name in names)
