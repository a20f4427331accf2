"""A pod as the scheduler tracks it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from headrace.core.ledger.device_model import NO_DEVICES, DeviceAllocation
from headrace.core.ledger.resources import Resources, Shape
from headrace_schemas.commands import BindPod, EvictPod, ReportPending
from headrace_schemas.decisions import Verdict, VolumeBinding
from headrace_schemas.devices import WHOLE_CARD_MILLI, Portion
from headrace_schemas.dra import PodClaim
from headrace_schemas.groups import Membership
from headrace_schemas.objects import Phase
from headrace_schemas.rows import Stage

if TYPE_CHECKING:
    from headrace.core.projections.jobs import Job


NO_MEMBERSHIP = Membership()
MAX_RETRY_DOUBLINGS = 6
FINISHED: frozenset[Phase] = frozenset(("Succeeded", "Failed"))


@dataclass(frozen=True, slots=True)
class Report:
    """The last reason that the pod was given for waiting."""

    verdict: Verdict
    command: ReportPending
    time_ms: int
    refreshes: int
    """How often the figures alone have changed since the cause last did."""


@dataclass(frozen=True, slots=True)
class Backoff:
    """The last failed bind, eviction or partition."""

    failures: int
    node: str
    cause: str
    retry_ms: int


def next_backoff(
    last: Backoff | None, node: str, cause: str, now_ms: int, first_ms: int
) -> Backoff:
    failures = last.failures if last else 0
    return Backoff(
        failures + 1, node, cause, now_ms + (first_ms << min(failures, MAX_RETRY_DOUBLINGS))
    )


@dataclass(slots=True, eq=False)
class PodState:
    key: str
    namespace: str
    name: str
    uid: str
    resource_version: str
    labels: dict[str, str]
    scheduler_name: str
    priority: int
    created_ms: int
    started_ms: int | None
    phase: Phase
    terminating: bool
    shape: Shape
    membership: Membership
    ours: bool
    described_at: int
    """The offset at which the informer last changed it."""
    charge: Resources
    """What it costs its queue: by its devices, or by an estimate until it has one."""
    portions: tuple[Portion, ...] | None = None
    """What its annotations say that it has."""
    unverified: bool = False
    """Only its annotations say that it has a fraction."""
    deletion_ms: int | None = None
    """When it should be gone, in the log's time."""
    nominated_node: str | None = None
    """Where another scheduler means to put it. Nothing is booked for that."""
    resource_claims: tuple[PodClaim, ...] | None = None
    extended_claim: str | None = None
    updated_at: int = 0
    """The offset at which anything last changed it."""

    # Set and cleared by `Allocations` alone.
    node: str | None = None
    allocation: DeviceAllocation = NO_DEVICES
    volumes: tuple[VolumeBinding, ...] = ()
    nominated: bool = False
    """Resources on `node` are promised to it, but are not free yet."""
    evicted: bool = False
    stuck: bool = False
    """Within a cycle: it is long past `deletion_ms`, so its resources are not counted on."""

    queue: str | None = None
    """As the decision that last placed it recorded."""
    replaces: str | None = None
    """It is no pod yet: it is nominated for the replacement of this one, which was moved."""
    expires_ms: int | None = None
    """When a replacement that does not exist yet is given up."""
    evicted_at: int = 0

    # Commands with no outcome yet. They are sent again exactly as they are.
    command: BindPod | None = None
    eviction: EvictPod | None = None

    backoff: Backoff | None = None
    eviction_backoff: Backoff | None = None
    """The API server refused to evict it."""

    # Projections keep these here, for speed. The ledger never reads them.
    job: "Job | None" = None
    """Another scheduler's pod has none."""
    subgroup: str = ""
    limit_ms: int | None = None
    """The shortest time limit that it, its owners or its group declare."""
    annotated_limit_ms: int | None = None
    """By `headrace.io/time-limit` alone, which nobody else enforces."""
    yields_to: tuple[str, ...] | None = None
    """The Reservations at whose start it is evicted, as its bind said."""
    is_preemptor: bool = False
    """Others were evicted for its nomination, so nobody may take that away."""
    report: Report | None = None

    @property
    def finished(self) -> bool:
        return self.phase in FINISHED

    @property
    def is_live(self) -> bool:
        """It is a pod, and has neither finished nor been deleted."""
        return not (self.terminating or self.phase in FINISHED or self.replaces)

    @property
    def leaving(self) -> bool:
        return self.terminating or self.evicted

    @property
    def vacates(self) -> bool:
        return (self.terminating or self.evicted) and not self.stuck

    @property
    def cards(self) -> tuple[int, ...]:
        return self.allocation.cards

    @property
    def asked_gpu_milli(self) -> int:
        """What no node could serve has no charge, so each of its cards or slices counts whole."""
        if self.charge.gpu or self.node is not None or self.shape.is_placeholder:
            return self.charge.gpu
        slices = sum(each.count for each in self.shape.slices)
        return (self.shape.card_count + slices) * WHOLE_CARD_MILLI

    @property
    def frees(self) -> Resources:
        """The most that its going could free. A share may be all that keeps a card busy."""
        min_resources, cards = self.shape.min_resources, self.allocation.cards
        if claims := self.allocation.claims:
            devices = len(cards) + sum(len(held.gpus) for held in claims)
            return min_resources.with_gpus(max(min_resources.gpu, devices * WHOLE_CARD_MILLI))
        return (
            min_resources.with_gpus(len(cards) * WHOLE_CARD_MILLI)
            if self.allocation.loads
            else min_resources
        )

    @property
    def stage(self) -> Stage:
        if self.phase in FINISHED:
            return "finished"
        if self.terminating or self.evicted:
            return "terminating"
        if self.node is None:
            return "pending" if self.ours else "foreign"
        return "waiting" if self.nominated else "reserved" if self.command else "bound"

    def fingerprint(self, level: int) -> str:
        cards, loads = self.allocation.cards, self.allocation.loads
        shares = f" {[tuple(load) for load in loads]}" if loads else ""
        if loads and (instances := self.allocation.instances):
            shares += f" {[(index, each.start, each.size) for index, each in instances]}"
        for held in self.allocation.claims:
            shares += f" {held.key} {[(d.pool, d.device) for d in held.allocation.devices]}"
        place = f"{self.stage} {self.node} {cards}{shares}"
        if level < 2:
            return f"{self.uid} {self.updated_at} {place}"
        charge, bind = self.charge, self.command
        text = (
            f"{self.uid} {self.described_at} {place} {self.queue} "
            f"{charge.gpu} {charge.cpu} {charge.memory} {bind.id.seq if bind else ''}"
        )
        eviction, backoff, refusal = self.eviction, self.backoff, self.eviction_backoff
        if eviction or backoff or refusal or self.deletion_ms or self.expires_ms:
            retries = backoff and backoff.retry_ms, refusal and refusal.retry_ms
            text += (
                f" {eviction and eviction.id.seq} {retries} {self.deletion_ms} {self.expires_ms}"
            )
        return text

    def backing_off(self, now_ms: int) -> bool:
        return self.backoff is not None and now_ms < self.backoff.retry_ms

    def refused_eviction(self, now_ms: int) -> bool:
        return self.eviction_backoff is not None and now_ms < self.eviction_backoff.retry_ms

    @property
    def replacement_key(self) -> str:
        return f"{self.key}#{self.uid}"

    def replacement(self) -> "PodState":
        return replace(
            self,
            key=self.replacement_key,
            replaces=self.key,
            phase="Pending",
            started_ms=None,
            node=None,
            portions=None,
            allocation=NO_DEVICES,
            volumes=(),
            evicted=False,
            is_preemptor=True,
            command=None,
            eviction=None,
        )


def pod_order(pod: PodState) -> tuple[bool, bool, int, int, str]:
    """Sorts a job's pods into the order in which they are placed. They go in the reverse."""
    rank = pod.membership.task_priority
    return not pod.membership.leader, rank is None, -(rank or 0), pod.created_ms, pod.key


class Memberships:
    """Hands out one of all that are equal, for as long as any pod has it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[bytes, Membership] = WeakValueDictionary()

    def of(self, membership: Membership | None) -> Membership:
        if membership is None:
            return NO_MEMBERSHIP
        return self._known.setdefault(membership.encode(), membership)
