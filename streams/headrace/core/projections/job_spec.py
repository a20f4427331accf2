"""What a job is, once its group, its owners and its pods have had their say."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace_schemas.decisions import Verdict

# As in KAI-Scheduler: work below this priority is preemptible unless it says otherwise.
NON_PREEMPTIBLE_PRIORITY = 100


@dataclass(frozen=True, slots=True)
class TopologyConstraint:
    """A topology rule. A depth counts levels from the widest, and 0 is the whole cluster."""

    levels: tuple[str, ...]
    required_depth: int
    preferred_depth: int


@dataclass(frozen=True, slots=True)
class Part:
    """The job, or one of its subgroups. Only a part without children has pods."""

    name: str = ""
    minimum: int = 1
    confinement: TopologyConstraint | None = None
    children: tuple["Part", ...] = ()

    def leaves(self) -> Iterator["Part"]:
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def confinements_of(self, leaf: str) -> Iterator[TopologyConstraint]:
        """The rules that hold for that leaf's pods, from here down."""
        if any(part.name == leaf for part in self.leaves()):
            if self.confinement:
                yield self.confinement
            for child in self.children:
                yield from child.confinements_of(leaf)


ONE_POD = Part()


@dataclass(slots=True)
class JobSpec:
    """Never changed once a job has it. Not frozen, which would triple the cost of making one."""

    id: str
    namespace: str
    name: str
    created_ms: int
    queue: str
    priority: int
    preemptible: bool
    preempts: bool = True
    layout: Part = ONE_POD
    lone: bool = True
    """It is one pod, and never more."""
    leader_first: bool = False
    has_progress: bool = False
    """It is a gang whose start and successes are remembered, as they are from format 2."""
    runs_in_part: bool = False
    group: str | None = None
    """The collection of its PodGroup."""
    marks_unschedulable: bool = True
    started_ms: int | None = None
    stale_since_ms: int | None = None
    unseen_owner: str | None = None
    """The collection of an owner whose own event may be just behind the pod's."""
    problem: Verdict | None = None
    unavailable: bool = False
    """It depends on a kind that cannot be followed, so it is neither placed nor evicted."""

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"
