"""A job: its spec, how many of its pods stand where, and what it remembers of those that went."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import takewhile

from headrace.core.ledger.pods import FINISHED, PodState, pod_order
from headrace.core.ledger.resources import NOTHING, plus
from headrace_schemas.decisions import Verdict
from headrace_schemas.forecasts import Forecast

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
    min_children: int | None = None
    """How many of them it needs. None is all."""

    def parts(self) -> Iterator["Part"]:
        """Itself, and all below it."""
        yield self
        for child in self.children:
            yield from child.parts()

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
    first_pods: int | None = None
    """So many are made at once, and the rest only when their leaders have nodes."""
    has_progress: bool = False
    """It is a gang whose start and successes are remembered, as they are from format 2."""
    runs_in_part: bool = False
    preemption_delay_ms: int | None = None
    stale_grace_ms: int | None = None
    """None leaves it to the policy."""
    evicted_whole: bool | None = None
    fifo: bool | None = None
    """Its queue keeps the order of arrival."""
    group: str | None = None
    """The collection of its PodGroup."""
    marks_unschedulable: bool = True
    started_ms: int | None = None
    stale_since_ms: int | None = None
    evicted_ms: int | None = None
    """These three are another scheduler's marks on its PodGroup."""
    unseen_owner: str | None = None
    """The collection of an owner whose own event may be just behind the pod's."""
    problem: Verdict | None = None
    unavailable: bool = False
    """It depends on an object that cannot be read, so it is neither placed nor evicted."""
    is_refused: bool | None = None
    """Its `problem` is only that a QueuePolicy starts none of its pods."""

    @property
    def has_layout(self) -> bool:
        return self.problem is None or bool(self.is_refused)

    next_job: str | None = None
    next_since_ms: int | None = None
    """The name and the age of the NextJob that puts it ahead of all others."""

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(slots=True)
class Successes:
    collected: int = 0
    """Pods that succeeded, and have since been deleted."""
    reported: int = 0
    """Pods that succeeded by their Jobs' own count, which may be ahead of ours or behind it."""


@dataclass(slots=True)
class Progress:
    started_with: dict[str, int] | None = None
    """By subgroup, the minimum of the gang that is running."""
    started_with_children: dict[str, int] | None = None
    """And its `Job.min_children`."""
    successes: dict[str, dict[str, Successes]] = field(default_factory=dict)
    """By the owner's UID, and then by subgroup."""

    def of(self, owner_uid: str, subgroup: str) -> Successes:
        return self.successes.setdefault(owner_uid, {}).setdefault(subgroup, Successes())

    def by_subgroup(self) -> Iterator[tuple[str, Successes]]:
        return (each for owner in self.successes.values() for each in owner.items())


class Fill(IntEnum):
    BELOW_MINIMUM = 0
    AT_MINIMUM = 1
    ABOVE_MINIMUM = 2


# Python 3.11 takes as long to look a member up in its enum as to call a function.
BELOW_MINIMUM, AT_MINIMUM, ABOVE_MINIMUM = Fill

JobOrder = tuple[int, Fill, int, str, str, str]

# In the place of a priority: a job that is next in line has an order that begins below this.
NEXT_IN_LINE = -(1 << 60)

_NO_DEMAND = NOTHING, NOTHING


@dataclass(slots=True, eq=False)
class PodSet:
    """A leaf subgroup, or the whole job if it has none."""

    name: str
    minimum: int
    pending: list[PodState] = field(default_factory=list)
    """In order, without the gated ones."""
    placed: dict[str, PodState] = field(default_factory=dict)
    """Bound, being bound or nominated, and not leaving."""
    nominated: int = 0
    gated: int = 0
    blocked: int = 0
    """Those of the `pending` that no node could ever take as they are."""
    leaving: int = 0
    succeeded_here: int = 0
    collected: int = 0
    reported: int = 0
    """These two add up the `Successes` of its owners."""

    @property
    def succeeded(self) -> int:
        return max(self.succeeded_here + self.collected, self.reported)

    @property
    def missing(self) -> int:
        return max(0, self.minimum - len(self.placed))

    def available(self, now_ms: int) -> Iterator[PodState]:
        return (pod for pod in self.pending if not pod.backing_off(now_ms))

    def is_ready(self) -> bool:
        # A pod that has done its part is not coming back, and is not waited for.
        return len(self.pending) + self.succeeded + len(self.placed) >= self.minimum

    def is_placed(self) -> bool:
        return len(self.placed) >= self.minimum

    def is_complete(self) -> bool:
        return len(self.placed) + self.succeeded >= self.minimum

    def can_run(self) -> bool:
        return len(self.placed) - self.nominated + self.succeeded >= self.minimum

    def minimum_so_far(self, first_pods: int) -> int:
        """Followers cannot be waited for while a leader has no node, since none is admitted."""
        leaders = sum(1 for _ in takewhile(lambda pod: pod.membership.leader, self.pending))
        present = len(self.placed) + self.succeeded
        if leaders or self.nominated or present + len(self.pending) <= first_pods:
            return min(self.minimum, max(first_pods, present + leaders))
        return self.minimum


SetTest = Callable[[PodSet], bool]


class Job:
    # With this many attributes, each job would otherwise have a dict of 1.6 KB.
    __slots__ = (
        "allocated", "backfill_for", "bound_milli", "evicting_count", "expected_ms", "failed_nodes",
        "forecast", "limited_count", "listed_class", "listed_demand", "listed_order", "live",
        "longest_limit_ms", "metered", "min_children", "nominated_count", "only_set",
        "past_forecasts", "placed_count", "pods", "progress", "request", "seen_ms", "setback_ms",
        "sets", "spec", "stale_since_ms", "started_ms", "strays", "unplaced_count", "updated_at",
        "waiting_since_ms", "was_whole",
    )  # fmt: skip

    def __init__(self, spec: JobSpec, now_ms: int, progress: Progress | None = None) -> None:
        self.pods: dict[str, PodState] = {}
        """The one that was grouped last comes last."""
        self.live: dict[str, PodState] = {}
        """Of a gang with `progress`, those that have not ended, in the same order."""
        self.progress = progress
        self.seen_ms = now_ms
        self.started_ms: int | None = None
        self.waiting_since_ms: int | None = None
        self.stale_since_ms: int | None = None
        self.was_whole = False
        self.backfill_for: str | None = None
        """Only engines before the fourth lent nodes, and took them back by eviction."""
        self.failed_nodes: tuple[str, ...] | None = None
        """Where its binds have failed since no pod was retrying one, the latest last."""
        self.forecast: Forecast | None = None
        self.past_forecasts: tuple[tuple[int, int], ...] | None = None
        """The `made_ms` and `expected_ms` of those that its start will be compared with."""
        self.updated_at = 0

        self.limited_count = self.longest_limit_ms = 0
        """Of its pods that have time limits."""

        # How the job index has it filed.
        self.expected_ms: int | None = None
        """Its median run time, while it has pods to place. None if there is no basis."""
        self.setback_ms = 0
        """Until it starts, it is served as if it had been created so much later."""
        self.listed_class: Hashable | None = None
        self.listed_order: JobOrder | None = None
        self.listed_demand = _NO_DEMAND
        self.metered = "", 0
        """The queue that its GPU time counts in, and the `bound_milli` that it counts at."""
        self.respecify(spec)

    def respecify(self, spec: JobSpec) -> None:
        self.spec, layout = spec, spec.layout
        self.only_set = None if layout.children else PodSet(layout.name, layout.minimum)
        self.sets = (
            {layout.name: self.only_set}
            if self.only_set
            else {part.name: PodSet(part.name, part.minimum) for part in layout.leaves()}
        )
        self.min_children = _min_children(layout) if layout.children else None
        """By part, if any of them can do without some of its subgroups."""
        self.strays: PodSet | None = None
        """The pods that name no leaf subgroup. They are charged, but never placed."""
        self.allocated = self.request = NOTHING
        self.bound_milli = 0
        """The GPUs of its pods from their bind until they are gone."""
        self.placed_count = self.nominated_count = self.unplaced_count = self.evicting_count = 0
        for pod in self.pods.values():
            self.count(pod, +1)
        if spec.has_progress:
            self.progress = self.progress or Progress()
            for subgroup, each in self.progress.by_subgroup():
                self._count_successes(subgroup, each.collected, each.reported)
        if spec.has_progress or spec.leader_first:
            self._set_minimums()

    def add(self, pod: PodState) -> None:
        self.pods[pod.key] = pod
        if self.progress and pod.is_live:
            self.live[pod.key] = pod
        if pod.limit_ms:
            self.limited_count += 1
            self.longest_limit_ms = max(self.longest_limit_ms, pod.limit_ms)
        self.count(pod, +1)
        if self.spec.leader_first:
            self._set_minimums()

    def remove(self, pod: PodState) -> None:
        self.count(pod, -1)
        del self.pods[pod.key]
        self.live.pop(pod.key, None)
        if limit_ms := pod.limit_ms:
            self.limited_count -= 1
            others = self.pods.values()
            if limit_ms == self.longest_limit_ms and all(p.limit_ms != limit_ms for p in others):
                self.longest_limit_ms = max((p.limit_ms or 0 for p in others), default=0)
        if self.spec.leader_first:
            self._set_minimums()

    def set_of(self, pod: PodState) -> PodSet:
        found = self.only_set or self.sets.get(pod.subgroup)
        if found is None:
            found = self.strays = self.strays or PodSet("", 0)
        return found

    def count(self, pod: PodState, sign: int) -> None:
        """Call with -1 before a pod changes, and with +1 after."""
        pods = self.only_set or self.set_of(pod)
        if pod.phase in FINISHED:
            pods.succeeded_here += sign * (pod.phase == "Succeeded")
        elif pod.terminating or pod.evicted:
            pods.leaving += sign * (pod.node is not None and not pod.stuck)
            self.evicting_count += sign * (not pod.terminating)
            if pod.node is not None and not pod.nominated:
                self.bound_milli += sign * pod.charge.gpu
        elif pod.node is not None:
            if sign > 0:
                pods.placed[pod.key] = pod
            else:
                del pods.placed[pod.key]
            self.placed_count += sign
            if pod.nominated:
                pods.nominated += sign
                self.nominated_count += sign
            else:
                self.bound_milli += sign * pod.charge.gpu
            self.allocated = plus(self.allocated, pod.charge, sign)
            self.request = plus(self.request, pod.charge, sign)
        elif pod.shape.needs.gates:
            pods.gated += sign
            self.unplaced_count += sign
        else:
            (_enqueue if sign > 0 else _dequeue)(pods.pending, pod)
            self.unplaced_count += sign
            if pod.shape.needs.obstacle:
                pods.blocked += sign
            elif pods is not self.strays:
                self.request = plus(self.request, pod.charge, sign)

    @property
    def running_since_ms(self) -> int | None:
        """When we bound it; or else what its PodGroup says, or its pods."""
        if self.started_ms is not None:
            return self.started_ms
        by_pods = min((pod.started_ms for pod in self.placed() if pod.started_ms), default=None)
        # Anybody may write a PodGroup's mark, by any clock.
        marked = self.spec.started_ms and min(self.spec.started_ms, self.seen_ms)
        return max(filter(None, (marked, by_pods)), default=None)

    @property
    def limit_ms(self) -> int | None:
        """The longest of its pods' time limits. It has none if one of them has none."""
        return (self.limited_count == len(self.pods) and self.longest_limit_ms) or None

    def all_sets(self) -> list[PodSet]:
        return [*self.sets.values(), self.strays] if self.strays else list(self.sets.values())

    def placed(self) -> Iterator[PodState]:
        """In an order that earlier trials and restores have left, so no result may show it."""
        for pods in self.all_sets():
            yield from pods.placed.values()

    @property
    def is_placed(self) -> bool:
        return self.placed_count > 0

    @property
    def is_waiting(self) -> bool:
        """Whether any of its pods has yet to be bound."""
        return self.unplaced_count + self.nominated_count > 0

    def meets(self, test: SetTest, part: Part | None = None) -> bool:
        """Whether enough of its sets pass for the job, or that part of it, to have its minimum."""
        if self.only_set:
            return test(self.only_set)
        if part is None and not self.min_children:
            return all(map(test, self.sets.values()))
        part = part or self.spec.layout
        if not part.children:
            return test(self.sets[part.name])
        return sum(self.meets(test, child) for child in part.children) >= self.needs_of(part)

    def needs_of(self, part: Part) -> int:
        """How many of its children."""
        return self.min_children[part.name] if self.min_children else len(part.children)

    def short_part(self, pods: PodSet, test: SetTest) -> Part | None:
        """The widest part that holds this set and lacks its minimum."""
        part: Part | None = self.spec.layout
        while part and self.meets(test, part):
            below = (c for c in part.children if any(p.name == pods.name for p in c.leaves()))
            part = next(below, None) if self.min_children else None
        return part

    def in_short_parts(self, pods: Iterable[PodState], test: SetTest) -> list[PodState]:
        """Those of them whose job, or subgroup at any level, lacks its minimum."""
        if not self.min_children:
            return [] if self.meets(test) else list(pods)
        short = {each for each in self.all_sets() if self.short_part(each, test)}
        return [pod for pod in pods if self.set_of(pod) in short]

    def spare_parts(self, part: Part | None = None) -> Iterator[Part]:
        """The subgroups beyond those that it needs. Those that run count as needed first."""
        if self.min_children:
            part, tests = part or self.spec.layout, (PodSet.can_run, PodSet.is_complete)
            ranked = sorted(part.children, key=lambda c: [not self.meets(t, c) for t in tests])
            for rank, child in enumerate(ranked):
                yield from self.spare_parts(child) if rank < self.needs_of(part) else (child,)

    def needed_sets(self) -> list[PodSet]:
        spare = {leaf.name for part in self.spare_parts() for leaf in part.leaves()}
        return [pods for name, pods in self.sets.items() if name not in spare]

    @property
    def minimum(self) -> int:
        if self.only_set:
            return self.only_set.minimum
        return sum(pods.minimum for pods in self.needed_sets())

    @property
    def is_ready(self) -> bool:
        return self.meets(PodSet.is_ready)

    @property
    def is_blocked(self) -> bool:
        """Whether it cannot be placed as it stands, however much is free."""
        return self.spec.problem is not None or not self.meets(
            lambda s: (
                not s.blocked
                or len(s.pending) - s.blocked + len(s.placed) + s.succeeded >= s.minimum
            )
        )

    @property
    def can_run(self) -> bool:
        """Whether its minimum is there without any pod that has to wait."""
        return self.meets(PodSet.can_run)

    @property
    def is_stale(self) -> bool:
        """Whether it uses resources while it lacks pods that it cannot do without."""
        # It cannot be made whole during a pause, and must lose nothing by that.
        if self.spec.problem and self.spec.problem.reason == "QueuePaused":
            return False
        runs = False
        for pods in self.sets.values():
            if pods.succeeded:
                return False
            runs |= len(pods.placed) > pods.nominated
        return runs and not self.meets(lambda pods: len(pods.placed) + pods.leaving >= pods.minimum)

    @property
    def fill(self) -> Fill:
        if self.min_children:
            if not self.meets(PodSet.is_placed):
                return BELOW_MINIMUM
            return ABOVE_MINIMUM if self.placed_count > self.minimum else AT_MINIMUM
        fill = AT_MINIMUM
        for pods in self.sets.values():
            if len(pods.placed) < pods.minimum:
                return BELOW_MINIMUM
            if len(pods.placed) > pods.minimum:
                fill = ABOVE_MINIMUM
        return fill

    def order(self, fill: Fill | None = None) -> JobOrder:
        """Sorts a queue's jobs into the order in which they are served. They go in the reverse."""
        spec, fill = self.spec, self.fill if fill is None else fill
        first = -spec.priority
        if spec.next_job and fill is BELOW_MINIMUM:
            first = 2 * NEXT_IN_LINE + (spec.next_since_ms or 0)
        rank_ms = spec.created_ms + self.setback_ms if fill is BELOW_MINIMUM else spec.created_ms
        return first, fill, rank_ms, spec.namespace, spec.name, spec.id

    def track_start(self, progress: Progress) -> None:
        """Call after any change. A gang keeps the minimum that it started with until it stops."""
        if self.spec.first_pods:
            self._set_minimums()
        # An eviction may yet be refused.
        if self.placed_count == self.nominated_count and not self.evicting_count:
            if progress.started_with is not None:
                progress.started_with = progress.started_with_children = None
                self._set_minimums()
        elif progress.started_with is None and self.spec.has_layout:
            parts = self.spec.layout.leaves()
            needed = {each.name: 1 if self.spec.runs_in_part else each.minimum for each in parts}
            if self.meets(lambda s: len(s.placed) - s.nominated + s.succeeded >= needed[s.name]):
                progress.started_with, progress.started_with_children = needed, self.min_children
                self._set_minimums()

    def note_deletion(self, pod: PodState) -> None:
        """Call once it has been removed."""
        if self.progress is None:
            return
        sets = self.sets.values()
        if self.placed_count or self.unplaced_count or any(pods.leaving for pods in sets):
            if pod.phase == "Succeeded":
                owner = pod.membership.owner
                self.progress.of(owner.uid if owner else "", pod.subgroup).collected += 1
                self._count_successes(pod.subgroup, collected=1)
        elif any(pods.collected for pods in sets):
            # The run is over, and another may use the same group.
            for subgroup, each in self.progress.by_subgroup():
                self._count_successes(subgroup, collected=-each.collected)
                each.collected = 0

    def note_reported(self, owner_uid: str, subgroup: str, succeeded: int) -> None:
        """A Job's own count of its pods."""
        if self.progress:
            successes = self.progress.of(owner_uid, subgroup)
            self._count_successes(subgroup, reported=succeeded - successes.reported)
            successes.reported = succeeded

    def forget_successes(self, owner_uid: str) -> None:
        if self.progress:
            for subgroup, each in self.progress.successes.pop(owner_uid, {}).items():
                self._count_successes(subgroup, -each.collected, -each.reported)

    def _count_successes(self, subgroup: str, collected: int = 0, reported: int = 0) -> None:
        if pods := self.only_set or self.sets.get(subgroup):
            pods.collected += collected
            pods.reported += reported

    def _set_minimums(self) -> None:
        spec, started_with = self.spec, self.progress.started_with if self.progress else None
        alone = spec.leader_first and len(self.pods) == 1
        leader = next(iter(self.pods.values())) if alone else None
        if spec.layout.children:
            kept = self.progress.started_with_children if self.progress else None
            self.min_children = _min_children(spec.layout, kept)
        for part in spec.layout.leaves():
            pods = self.sets[part.name]
            pods.minimum = part.minimum
            if started_with is not None and spec.has_layout:
                # A subgroup that is added later must not break the gang.
                added = part.minimum if self.progress and self.progress.started_with_children else 0
                pods.minimum = min(part.minimum, started_with.get(part.name, added))
                started_with[part.name] = pods.minimum
            if leader:
                pods.minimum = int(pods is self.set_of(leader))
            elif spec.first_pods:
                pods.minimum = pods.minimum_so_far(spec.first_pods)


def _min_children(layout: Part, at_most: dict[str, int] | None = None) -> dict[str, int] | None:
    needs, is_all = {}, True
    for part in layout.parts():
        if every := len(part.children):
            stated = every if part.min_children is None else part.min_children
            needs[part.name] = min(stated, (at_most or {}).get(part.name, every))
            is_all &= needs[part.name] == every
    return None if is_all else needs


def job_of(pod: PodState) -> Job:
    assert pod.job is not None, f"{pod.key} is another scheduler's"
    return pod.job


def _enqueue(pending: list[PodState], pod: PodState) -> None:
    if pending:
        insort(pending, pod, key=pod_order)
    else:
        pending.append(pod)


def _dequeue(pending: list[PodState], pod: PodState) -> None:
    del pending[0 if pending[0] is pod else bisect_left(pending, pod_order(pod), key=pod_order)]
