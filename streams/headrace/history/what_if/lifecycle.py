"""Following each pod through folded records, and the figures that this comes to.

The record and its reruns are read alike.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.history.shadow_policy import unmarked
from headrace.simulation.objects import deletion, described
from headrace.simulation.runs import percent, percentile
from headrace_schemas.commands import BindPod, Command, EvictPod, PodCommand
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.events import (
    BindSucceeded,
    Event,
    EvictionFailed,
    EvictionSucceeded,
    ObjectDeleted,
    ObjectUpserted,
    SyncFinished,
)
from headrace_schemas.objects import Pod
from headrace_schemas.records import EventBatch

Ending = Literal["terminating", "Succeeded", "Failed", "gone"]
Change = Literal["arrived", "updated", "started", "evicted"] | Ending

_GPU_HOUR = WHOLE_CARD_MILLI * 3_600_000
# For a pod that was gone again before the state could be asked.
_UNKNOWN_QUEUE = "(unknown)"


@dataclass(slots=True, eq=False)
class TrackedPod:
    pod: Pod
    """As last seen."""
    arrived_ms: int
    followed: bool
    """False for another scheduler's pod, and for one that was ending when it was first seen."""
    came_placed: bool
    queue: str = ""
    gpu_milli: int = 0
    bind: BindPod | None = None
    started_ms: int | None = None
    evicting: bool = False
    """Its eviction has been decided, and has not failed."""
    evicted: bool = False
    ending: bool = False


class Transition(NamedTuple):
    tracked: TrackedPod
    change: Change


@dataclass(frozen=True, slots=True)
class Figures:
    pods: int
    """Those that had to be scheduled. A replacement is a pod of its own."""
    never_started: int
    wait_p50_s: float | None
    wait_p95_s: float | None
    evictions: int
    gpu_hours: float


@dataclass(frozen=True, slots=True)
class Outcome:
    total: Figures
    queues: dict[str, Figures]
    allocation_percent: float
    """The mean over time, of all the nodes' GPUs."""
    final_allocation_percent: float
    placements_hash: str
    """Covers the time, pod, node and cards of every start, and the time of every eviction."""


class PodTracker:
    def __init__(self, state: ClusterState, scheduler_names: tuple[str, ...] | None) -> None:
        """Follow the pods of these schedulers, or else of those that the log names."""
        self._state, self._names = state, scheduler_names
        self.by_key: dict[str, TrackedPod] = {}

    def inherit(self) -> Iterator[Transition]:
        """Take in the pods that the state already has."""
        for _, pod in sorted(self._state.pods.items()):
            node = None if pod.nominated else pod.node
            seen = described(pod).model_copy(update={"node": node, "terminating": pod.leaving})
            yield from self._arrive(seen)

    def read(self, folded: Folded) -> Iterator[Transition | Event]:
        """What an accepted record did to pods, in order among its other events."""
        for command in folded.commands:
            self._note(command)
        if isinstance(folded.record, EventBatch) and not folded.rejection:
            for event in folded.record.events:
                yield from self._read_event(event)

    def _note(self, command: Command) -> None:
        if isinstance(command, PodCommand) and (tracked := self.by_key.get(command.pod)):
            if isinstance(command, BindPod):
                tracked.bind = command
            tracked.evicting |= isinstance(command, EvictPod)
            self._look_up(tracked)

    def _read_event(self, event: Event) -> Iterator[Transition | Event]:
        match event:
            case ObjectUpserted(object=Pod() as pod):
                yield from self._see(pod)
            case ObjectDeleted(kind="Pod"):
                if (tracked := self.by_key.get(event.key)) and tracked.pod.uid == event.uid:
                    yield from self._end(self.by_key.pop(event.key), "gone")
            case SyncFinished(kind="Pod"):
                for key in sorted(self.by_key.keys() - self._state.pods.keys()):
                    yield from self._read_event(deletion(self.by_key[key].pod))
            case BindSucceeded() | EvictionSucceeded() | EvictionFailed():
                if tracked := self.by_key.get(event.pod):
                    yield from self._conclude(tracked, event)
            case _:
                yield event

    def _conclude(
        self, tracked: TrackedPod, outcome: BindSucceeded | EvictionSucceeded | EvictionFailed
    ) -> Iterator[Transition]:
        if isinstance(outcome, EvictionFailed):
            tracked.evicting = False
        elif isinstance(outcome, EvictionSucceeded):
            yield from self._finish_eviction(tracked)
        elif tracked.bind and tracked.bind.id == outcome.command:
            yield from self._start(tracked)

    def _see(self, pod: Pod) -> Iterator[Transition]:
        tracked = self.by_key.get(pod.key)
        if tracked and tracked.pod.uid != pod.uid:
            yield from self._end(self.by_key.pop(pod.key), "gone")
            tracked = None
        if tracked is None:
            yield from self._arrive(pod)
            return
        before, tracked.pod = tracked.pod, pod
        if not tracked.followed or _asks(pod) != _asks(before):
            yield Transition(tracked, "updated")
        if pod.node:
            yield from self._start(tracked)
        if pod.terminating and not before.terminating:
            yield from self._end(tracked, "terminating")
        if pod.phase != before.phase and pod.phase in ("Succeeded", "Failed"):
            yield from self._end(tracked, pod.phase)

    def _arrive(self, pod: Pod) -> Iterator[Transition]:
        names = self._names or unmarked(self._state.policy).scheduler_names
        over = pod.terminating or pod.phase in ("Succeeded", "Failed")
        followed = pod.scheduler_name in names and not over and not is_reservation(pod)
        tracked = self.by_key[pod.key] = TrackedPod(
            pod, self._state.steady_ms, followed, pod.node is not None
        )
        self._look_up(tracked)
        yield Transition(tracked, "arrived")
        if pod.node:
            yield from self._start(tracked)

    def _start(self, tracked: TrackedPod) -> Iterator[Transition]:
        if tracked.followed and tracked.started_ms is None and not tracked.ending:
            tracked.started_ms = self._state.steady_ms
            self._look_up(tracked)
            yield Transition(tracked, "started")

    def _finish_eviction(self, tracked: TrackedPod) -> Iterator[Transition]:
        if tracked.evicting and tracked.started_ms is not None and not tracked.ending:
            tracked.evicted = tracked.ending = True
            yield Transition(tracked, "evicted")

    def _end(self, tracked: TrackedPod, ending: Ending) -> Iterator[Transition]:
        # The informer may report an eviction before the binder does.
        yield from self._finish_eviction(tracked)
        tracked.ending = True
        if tracked.followed or ending == "gone":
            yield Transition(tracked, ending)

    def _look_up(self, tracked: TrackedPod) -> None:
        """Its owner may come after it, and what it costs depends on its place."""
        pod = self._state.pods.get(tracked.pod.key)
        if tracked.followed and pod and pod.uid == tracked.pod.uid:
            tracked.queue = (pod.job or self._state.grouping_of(pod)).spec.queue
            if pod.node and not pod.nominated:
                tracked.gpu_milli = pod.charge.gpu


@dataclass(slots=True)
class _Counts:
    waits_ms: "array[int]" = field(default_factory=lambda: array("q"))
    never_started: int = 0
    evictions: int = 0
    gpu_milli_ms: int = 0


class Meter:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._counts: defaultdict[str, _Counts] = defaultdict(_Counts)
        self._waiting: set[TrackedPod] = set()
        self._running: dict[TrackedPod, tuple[int, int]] = {}
        """Since when each holds how much."""
        self._placements = sha256()
        self._last_ms, self._node_revision = state.steady_ms, -1
        self._capacity_milli = self._capacity_milli_ms = 0
        self.advance()

    def advance(self) -> None:
        """Call after every record."""
        now_ms, allocations = self._state.steady_ms, self._state.allocations
        self._capacity_milli_ms += self._capacity_milli * (now_ms - self._last_ms)
        self._last_ms = now_ms
        if allocations.described_nodes.mark != self._node_revision:
            self._node_revision = allocations.described_nodes.mark
            self._capacity_milli = sum(node.capacity.gpu for node in allocations.nodes.values())

    def count(self, transition: Transition) -> None:
        tracked, change = transition
        if not tracked.followed:
            return
        if change == "arrived" and not tracked.came_placed:
            self._waiting.add(tracked)
        elif change == "started":
            self._running[tracked] = self._state.steady_ms, tracked.gpu_milli
            if tracked in self._waiting:
                self._stop_waiting(tracked)
                self._note(
                    tracked,
                    (tracked.bind.node, tracked.bind.cards) if tracked.bind else tracked.pod.node,
                )
        elif change == "evicted":
            self._counts_of(tracked).evictions += 1
            self._note(tracked, change)
        elif change == "terminating":
            self._stop_waiting(tracked)
        elif change in ("Succeeded", "Failed", "gone"):
            self._stop_waiting(tracked)
            self._release(tracked)

    def close(self) -> Outcome:
        """Whatever still waits or runs is counted up to now."""
        allocated_milli = sum(milli for _, milli in self._running.values())
        for tracked in (*self._waiting, *self._running):
            self._stop_waiting(tracked)
            self._release(tracked)
        used = sum(counts.gpu_milli_ms for counts in self._counts.values())
        return Outcome(
            total=_figures(self._counts.values()),
            queues={name: _figures([counts]) for name, counts in sorted(self._counts.items())},
            allocation_percent=round(percent(used, self._capacity_milli_ms), 2),
            final_allocation_percent=round(percent(allocated_milli, self._capacity_milli), 2),
            placements_hash=self._placements.hexdigest(),
        )

    def _counts_of(self, tracked: TrackedPod) -> _Counts:
        return self._counts[tracked.queue or _UNKNOWN_QUEUE]

    def _note(self, tracked: TrackedPod, what: object) -> None:
        self._placements.update(f"{self._state.steady_ms} {tracked.pod.uid} {what}\n".encode())

    def _stop_waiting(self, tracked: TrackedPod) -> None:
        if tracked in self._waiting:
            self._waiting.remove(tracked)
            counts = self._counts_of(tracked)
            counts.waits_ms.append(self._state.steady_ms - tracked.arrived_ms)
            counts.never_started += tracked.started_ms is None

    def _release(self, tracked: TrackedPod) -> None:
        if held := self._running.pop(tracked, None):
            since_ms, milli = held
            self._counts_of(tracked).gpu_milli_ms += milli * (self._state.steady_ms - since_ms)


def is_reservation(pod: Pod) -> bool:
    """It keeps a card for the fractions that were put there, so it follows from a decision."""
    return bool(pod.needs.gpus and pod.needs.gpus.placeholder)


def _asks(pod: Pod) -> tuple[object, ...]:
    return pod.needs, pod.labels, pod.membership, pod.priority


def _figures(parts: Iterable[_Counts]) -> Figures:
    counted = list(parts)
    waits_ms = [wait for counts in counted for wait in counts.waits_ms]
    p50, p95 = (percentile(waits_ms, rank) for rank in (50, 95))
    return Figures(
        pods=len(waits_ms),
        never_started=sum(counts.never_started for counts in counted),
        wait_p50_s=None if p50 is None else p50 / 1000,
        wait_p95_s=None if p95 is None else p95 / 1000,
        evictions=sum(counts.evictions for counts in counted),
        gpu_hours=round(sum(counts.gpu_milli_ms for counts in counted) / _GPU_HOUR, 3),
    )
