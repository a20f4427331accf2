"""The entries in the audit's books: pods, nodes, jobs and open commands."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.history.audit.footprints import Footprint, Measure, capacity
from headrace.history.audit.witness import Progress, Terms
from headrace_schemas.commands import BindPod, EvictPod, PartitionNode
from headrace_schemas.decisions import Seat
from headrace_schemas.objects import Needs, Node, Phase

Standing = Literal["unplaced", "held", "running", "leaving", "succeeded"]


class Moment(NamedTuple):
    offset: int
    time_ms: int


class Errand(NamedTuple):
    """A command that has no outcome yet."""

    command: BindPod | EvictPod | PartitionNode
    since: Moment


@dataclass(slots=True, eq=False)
class Tenant:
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
    held: bool = False
    unbacked: bool = False
    """Its fraction is only an annotation, which no reservation backs."""
    footprint: Footprint | None = None
    seated: Moment | None = None
    """When a decision gave it its place. None if it was found there."""
    moves_from: "Host | None" = None

    bind: Errand | None = None
    overtaken: Moment | None = None
    """When its node was last shown to have no room for it, while its bind was open."""
    eviction: Errand | None = None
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
        if self.held:
            return "held"
        return "leaving" if self.terminating or self.evicted else "running"

    @property
    def lineage(self) -> str:
        """The same for a pod and its replacement."""
        if self.job and self.job.terms.minimums:
            return self.job.terms.job
        return self.owner_uid or self.key


@dataclass(slots=True, eq=False)
class Host:
    name: str
    node: Node | None = None
    tenants: dict[str, Tenant] = field(default_factory=dict)
    used: dict[Measure, int] = field(default_factory=dict)
    """By pods that are bound or being bound, including those that are leaving."""
    partition: Errand | None = None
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
    tenants: dict[str, Tenant] = field(default_factory=dict)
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
