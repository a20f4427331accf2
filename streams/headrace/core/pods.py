"""A pod as the scheduler tracks it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from headrace.core.shapes import Shape
from headrace_schemas.commands import BindPod, EvictPod, ReportPending
from headrace_schemas.decisions import Verdict, VolumeBinding
from headrace_schemas.groups import Membership
from headrace_schemas.objects import Phase
from headrace_schemas.rows import Stage

if TYPE_CHECKING:
    from headrace.core.jobs.job import Job

NO_MEMBERSHIP = Membership()


@dataclass(frozen=True, slots=True)
class Report:
    """The last reason that the pod was given for waiting."""

    verdict: Verdict
    command: ReportPending
    time_ms: int
    refreshes: int
    """How often the figures alone have changed since the cause last did."""


@dataclass(frozen=True, slots=True)
class Setback:
    """The pod's last failed bind or eviction."""

    failures: int
    node: str
    cause: str
    retry_ms: int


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
    updated_at: int = 0
    """The offset at which anything last changed it."""

    # Set and cleared by the ledger alone.
    node: str | None = None
    cards: tuple[int, ...] = ()
    volumes: tuple[VolumeBinding, ...] = ()
    held: bool = False
    """Its room on `node` is promised, but not free yet."""
    evicted: bool = False

    # Set by the roster. Another scheduler's pod has no job.
    job: "Job | None" = None
    subgroup: str = ""

    earned: bool = False
    """Others were evicted for the room that it holds, so nobody may take that away."""
    stands_in_for: str | None = None
    """It is no pod yet: it holds room for the replacement of this one, which was moved."""
    expires_ms: int | None = None
    """When a stand-in gives up on the replacement."""
    evicted_at: int = 0

    # Commands with no outcome yet. They are sent again exactly as they are.
    command: BindPod | None = None
    eviction: EvictPod | None = None

    report: Report | None = None
    setback: Setback | None = None
    reprieve: Setback | None = None
    """The API server refused to evict it."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def leaving(self) -> bool:
        return self.terminating or self.evicted

    @property
    def stage(self) -> Stage:
        if self.finished:
            return "finished"
        if self.terminating or self.evicted:
            return "terminating"
        if self.node is None:
            return "pending" if self.ours else "foreign"
        return "waiting" if self.held else "reserved" if self.command else "bound"

    def backing_off(self, now_ms: int) -> bool:
        return self.setback is not None and now_ms < self.setback.retry_ms

    def reprieved(self, now_ms: int) -> bool:
        return self.reprieve is not None and now_ms < self.reprieve.retry_ms

    @property
    def stand_in_key(self) -> str:
        return f"{self.key}#{self.uid}"

    def stand_in(self) -> "PodState":
        return replace(
            self,
            key=self.stand_in_key,
            stands_in_for=self.key,
            phase="Pending",
            started_ms=None,
            node=None,
            cards=(),
            volumes=(),
            evicted=False,
            earned=True,
            command=None,
            eviction=None,
        )


def turn(pod: PodState) -> tuple[bool, bool, int, int, str]:
    """Sorts a job's pods into the order in which they are placed. They go in the reverse."""
    rank = pod.membership.task_priority
    return not pod.membership.leader, rank is None, -(rank or 0), pod.created_ms, pod.key
