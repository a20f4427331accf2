"""A job, and how many of its pods stand where."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from headrace.core.amounts import NOTHING, plus
from headrace.core.jobs.spec import JobSpec
from headrace.core.pods import PodState, turn


class Fill(IntEnum):
    BELOW_MINIMUM = 0
    AT_MINIMUM = 1
    ABOVE_MINIMUM = 2


JobOrder = tuple[int, Fill, int, str, str, str]


@dataclass(slots=True, eq=False)
class PodSet:
    """A leaf subgroup, or the whole job if it has none."""

    name: str
    minimum: int
    pending: list[PodState] = field(default_factory=list)
    """In turn, without the gated ones."""
    placed: dict[str, PodState] = field(default_factory=dict)
    """Bound, being bound or holding room, and not leaving."""
    held: int = 0
    gated: int = 0
    leaving: int = 0
    succeeded: int = 0

    @property
    def missing(self) -> int:
        return max(0, self.minimum - len(self.placed))

    @property
    def ready(self) -> bool:
        # A pod that has done its part is not coming back, and is not waited for.
        return len(self.pending) + self.succeeded >= self.missing


class Job:
    def __init__(self, spec: JobSpec, now_ms: int) -> None:
        self.pods: dict[str, PodState] = {}
        self.seen_ms = now_ms
        self.started_ms: int | None = None
        self.waiting_since_ms: int | None = None
        self.stale_since_ms: int | None = None
        self.was_whole = False
        self.backfill_for: str | None = None
        self.updated_at = 0
        self.respecify(spec)

    def respecify(self, spec: JobSpec) -> None:
        self.spec = spec
        self.sets = {part.name: PodSet(part.name, part.minimum) for part in spec.layout.leaves()}
        self.strays: PodSet | None = None
        """The pods that name no leaf subgroup. They are charged, but never placed."""
        self.allocated = self.request = NOTHING
        for pod in self.pods.values():
            self.count(pod, +1)
        self._let_leader_start_alone()

    def add(self, pod: PodState) -> None:
        self.pods[pod.key] = pod
        self.count(pod, +1)
        self._let_leader_start_alone()

    def remove(self, pod: PodState) -> None:
        self.count(pod, -1)
        del self.pods[pod.key]
        self._let_leader_start_alone()

    def set_of(self, pod: PodState) -> PodSet:
        found = self.sets.get(pod.subgroup if self.spec.layout.children else "")
        if found is None:
            found = self.strays = self.strays or PodSet("", 0)
        return found

    def count(self, pod: PodState, sign: int) -> None:
        """Call with -1 before a pod changes, and with +1 after."""
        pods = self.set_of(pod)
        if pod.finished:
            pods.succeeded += sign * (pod.phase == "Succeeded")
        elif pod.leaving:
            pods.leaving += sign * (pod.node is not None)
        elif pod.node is not None:
            if sign > 0:
                pods.placed[pod.key] = pod
            else:
                del pods.placed[pod.key]
            pods.held += sign * pod.held
            self.allocated = plus(self.allocated, pod.amounts, sign)
            self.request = plus(self.request, pod.amounts, sign)
        elif pod.shape.needs.gates:
            pods.gated += sign
        else:
            if sign > 0:
                insort(pods.pending, pod, key=turn)
            else:
                del pods.pending[bisect_left(pods.pending, turn(pod), key=turn)]
            if pods is not self.strays:
                self.request = plus(self.request, pod.amounts, sign)

    def all_sets(self) -> list[PodSet]:
        return [*self.sets.values(), self.strays] if self.strays else list(self.sets.values())

    def placed(self) -> Iterator[PodState]:
        for pods in self.all_sets():
            yield from pods.placed.values()

    @property
    def is_placed(self) -> bool:
        return any(pods.placed for pods in self.all_sets())

    @property
    def is_ready(self) -> bool:
        return all(pods.ready for pods in self.sets.values())

    @property
    def can_run(self) -> bool:
        """Whether its minimum is there without any pod that has to wait."""
        return all(
            len(pods.placed) - pods.held + pods.succeeded >= pods.minimum
            for pods in self.sets.values()
        )

    @property
    def is_stale(self) -> bool:
        """Whether it takes up room while it lacks pods that it cannot do without."""
        sets = self.sets.values()
        return (
            any(len(pods.placed) > pods.held for pods in sets)
            and any(len(pods.placed) + pods.leaving < pods.minimum for pods in sets)
            and not any(pods.succeeded for pods in sets)
        )

    @property
    def fill(self) -> Fill:
        fill = Fill.AT_MINIMUM
        for pods in self.sets.values():
            if len(pods.placed) < pods.minimum:
                return Fill.BELOW_MINIMUM
            if len(pods.placed) > pods.minimum:
                fill = Fill.ABOVE_MINIMUM
        return fill

    def order(self, fill: Fill | None = None) -> JobOrder:
        """Sorts a queue's jobs into the order in which they are served. They go in the reverse."""
        spec, fill = self.spec, self.fill if fill is None else fill
        return -spec.priority, fill, spec.created_ms, spec.namespace, spec.name, spec.id

    def _let_leader_start_alone(self) -> None:
        if self.spec.leader_first:
            only = next(iter(self.pods.values())) if len(self.pods) == 1 else None
            for part in self.spec.layout.leaves():
                pods = self.sets[part.name]
                pods.minimum = part.minimum if only is None else int(pods is self.set_of(only))
