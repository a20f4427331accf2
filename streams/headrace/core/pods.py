"""A pod as the scheduler tracks it."""

from dataclasses import dataclass

from headrace.core.shapes import Shape
from headrace_schemas.commands import BindPod, ReportPending
from headrace_schemas.decisions import Verdict, VolumeBinding
from headrace_schemas.objects import Phase
from headrace_schemas.rows import Stage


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
    """The pod's last failed bind."""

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
    phase: Phase
    terminating: bool
    shape: Shape
    ours: bool
    described_at: int
    """The offset at which the informer last changed it."""
    updated_at: int = 0
    """The offset at which anything last changed it."""

    # Set and cleared by the ledger alone.
    node: str | None = None
    cards: tuple[int, ...] = ()
    volumes: tuple[VolumeBinding, ...] = ()

    command: BindPod | None = None
    """The bind that has no outcome yet. It is sent again exactly as it is."""
    report: Report | None = None
    setback: Setback | None = None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def stage(self) -> Stage:
        if self.finished:
            return "finished"
        if self.terminating:
            return "terminating"
        if self.node is not None:
            return "reserved" if self.command else "bound"
        return "pending" if self.ours else "foreign"


def turn(pod: PodState) -> tuple[int, int, str]:
    """Sorts pods into the order in which they are served."""
    return -pod.priority, pod.created_ms, pod.key
