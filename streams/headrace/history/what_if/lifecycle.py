"""Following each pod through folded records, and the figures that this comes to.

The record and its reruns are read alike.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

from headrace.core.fold.records import Folded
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
Turn = Literal["arrived", "altered", "started", "evicted"] | Ending

_GPU_HOUR = WHOLE_CARD_MILLI * 3_600_000
# For a pod that was gone again before the state could be asked.
_UNKNOWN_QUEUE = "(unknown)"


@dataclass(slots=True, eq=False)
class Life:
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
    doomed: bool = False
    """Its eviction has been decided, and has not failed."""
    evicted: bool = False
    ending: bool = False


class News(NamedTuple):
    life: Life
    turn: Turn


class Lives:
    def __init__(self, state: ClusterState, scheduler_names: tuple[str, ...] | None) -> None:
        """Follow the pods of these schedulers, or else of those that the log names."""
        self._state, self._names = state, scheduler_names
        self.by_key: dict[str, Life] = {}

    def inherit(self) -> Iterator[News]:
        """Take in the pods that the state already has."""
        for _, pod in sorted(self._state.pods.items()):
            node = None if pod.nominated else pod.node
            seen = described(pod).model_copy(update={"node": node, "terminating": pod.leaving})
            yield from self._arrive(seen)

    def read(self, folded: Folded) -> Iterator[News | Event]:
        """What an accepted record did to pods, in order among its other events."""
        for command in folded.commands:
            self._note(command)
        if isinstance(folded.record, EventBatch) and not folded.rejection:
            for event in folded.record.events:
                yield from self._read_event(event)

    def _note(self, command: Command) -> None:
        if isinstance(command, PodCommand) and (life := self.by_key.get(command.pod)):
            if isinstance(command, BindPod):
                life.bind = command
            life.doomed |= isinstance(command, EvictPod)
            self._look_up(life)

    def _read_event(self, event: Event) -> Iterator[News | Event]:
        match event:
            case ObjectUpserted(object=Pod() as pod):
                yield from self._see(pod)
            case ObjectDeleted(kind="Pod"):
                if (life := self.by_key.get(event.key)) and life.pod.uid == event.uid:
                    yield from self._end(self.by_key.pop(event.key), "gone")
            case SyncFinished(kind="Pod"):
                for key in sorted(self.by_key.keys() - self._state.pods.keys()):
                    yield from self._read_event(deletion(self.by_key[key].pod))
            case BindSucceeded() | EvictionSucceeded() | EvictionFailed():
                if life := self.by_key.get(event.pod):
                    yield from self._conclude(life, event)
            case _:
                yield event

    def _conclude(
        self, life: Life, outcome: BindSucceeded | EvictionSucceeded | EvictionFailed
    ) -> Iterator[News]:
        if isinstance(outcome, EvictionFailed):
            life.doomed = False
        elif isinstance(outcome, EvictionSucceeded):
            yield from self._evict_if_doomed(life)
        elif life.bind and life.bind.id == outcome.command:
            yield from self._start(life)

    def _see(self, pod: Pod) -> Iterator[News]:
        life = self.by_key.get(pod.key)
        if life and life.pod.uid != pod.uid:
            yield from self._end(self.by_key.pop(pod.key), "gone")
            life = None
        if life is None:
            yield from self._arrive(pod)
            return
        before, life.pod = life.pod, pod
        if not life.followed or _asks(pod) != _asks(before):
            yield News(life, "altered")
        if pod.node:
            yield from self._start(life)
        if pod.terminating and not before.terminating:
            yield from self._end(life, "terminating")
        if pod.phase != before.phase and pod.phase in ("Succeeded", "Failed"):
            yield from self._end(life, pod.phase)

    def _arrive(self, pod: Pod) -> Iterator[News]:
        names = self._names or unmarked(self._state.policy).scheduler_names
        over = pod.terminating or pod.phase in ("Succeeded", "Failed")
        followed = pod.scheduler_name in names and not over and not is_reservation(pod)
        life = self.by_key[pod.key] = Life(
            pod, self._state.steady_ms, followed, pod.node is not None
        )
        self._look_up(life)
        yield News(life, "arrived")
        if pod.node:
            yield from self._start(life)

    def _start(self, life: Life) -> Iterator[News]:
        if life.followed and life.started_ms is None and not life.ending:
            life.started_ms = self._state.steady_ms
            self._look_up(life)
            yield News(life, "started")

    def _evict_if_doomed(self, life: Life) -> Iterator[News]:
        if life.doomed and life.started_ms is not None and not life.ending:
            life.evicted = life.ending = True
            yield News(life, "evicted")

    def _end(self, life: Life, ending: Ending) -> Iterator[News]:
        # The informer may report an eviction before the binder does.
        yield from self._evict_if_doomed(life)
        life.ending = True
        if life.followed or ending == "gone":
            yield News(life, ending)

    def _look_up(self, life: Life) -> None:
        """Its owner may come after it, and what it costs depends on its place."""
        pod = self._state.pods.get(life.pod.key)
        if life.followed and pod and pod.uid == life.pod.uid:
            life.queue = (pod.job or self._state.grouping_of(pod)).spec.queue
            if pod.node and not pod.nominated:
                life.gpu_milli = pod.amounts[0]


def is_reservation(pod: Pod) -> bool:
    """It keeps a card for the fractions that were put there, so it follows from a decision."""
    return bool(pod.needs.gpus and pod.needs.gpus.placeholder)


def _asks(pod: Pod) -> tuple[object, ...]:
    return pod.needs, pod.labels, pod.membership, pod.priority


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


@dataclass(slots=True)
class _Tally:
    waits_ms: "array[int]" = field(default_factory=lambda: array("q"))
    never_started: int = 0
    evictions: int = 0
    gpu_milli_ms: int = 0


class Meter:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._waiting: set[Life] = set()
        self._running: dict[Life, tuple[int, int]] = {}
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
        if allocations.node_revision != self._node_revision:
            self._node_revision = allocations.node_revision
            self._capacity_milli = sum(node.capacity.gpu for node in allocations.nodes.values())

    def count(self, news: News) -> None:
        life, turn = news
        if not life.followed:
            return
        if turn == "arrived" and not life.came_placed:
            self._waiting.add(life)
        elif turn == "started":
            self._running[life] = self._state.steady_ms, life.gpu_milli
            if life in self._waiting:
                self._stop_waiting(life)
                self._note(life, (life.bind.node, life.bind.cards) if life.bind else life.pod.node)
        elif turn == "evicted":
            self._tally(life).evictions += 1
            self._note(life, turn)
        elif turn == "terminating":
            self._stop_waiting(life)
        elif turn in ("Succeeded", "Failed", "gone"):
            self._stop_waiting(life)
            self._release(life)

    def close(self) -> Outcome:
        """Whatever still waits or runs is counted up to now."""
        allocated_milli = sum(milli for _, milli in self._running.values())
        for life in (*self._waiting, *self._running):
            self._stop_waiting(life)
            self._release(life)
        used = sum(tally.gpu_milli_ms for tally in self._tallies.values())
        return Outcome(
            total=_figures(self._tallies.values()),
            queues={name: _figures([tally]) for name, tally in sorted(self._tallies.items())},
            allocation_percent=round(percent(used, self._capacity_milli_ms), 2),
            final_allocation_percent=round(percent(allocated_milli, self._capacity_milli), 2),
            placements_hash=self._placements.hexdigest(),
        )

    def _tally(self, life: Life) -> _Tally:
        return self._tallies[life.queue or _UNKNOWN_QUEUE]

    def _note(self, life: Life, what: object) -> None:
        self._placements.update(f"{self._state.steady_ms} {life.pod.uid} {what}\n".encode())

    def _stop_waiting(self, life: Life) -> None:
        if life in self._waiting:
            self._waiting.remove(life)
            tally = self._tally(life)
            tally.waits_ms.append(self._state.steady_ms - life.arrived_ms)
            tally.never_started += life.started_ms is None

    def _release(self, life: Life) -> None:
        if held := self._running.pop(life, None):
            since_ms, milli = held
            self._tally(life).gpu_milli_ms += milli * (self._state.steady_ms - since_ms)


def _figures(parts: Iterable[_Tally]) -> Figures:
    tallies = list(parts)
    waits_ms = [wait for tally in tallies for wait in tally.waits_ms]
    p50, p95 = (percentile(waits_ms, rank) for rank in (50, 95))
    return Figures(
        pods=len(waits_ms),
        never_started=sum(tally.never_started for tally in tallies),
        wait_p50_s=None if p50 is None else p50 / 1000,
        wait_p95_s=None if p95 is None else p95 / 1000,
        evictions=sum(tally.evictions for tally in tallies),
        gpu_hours=round(sum(tally.gpu_milli_ms for tally in tallies) / _GPU_HOUR, 3),
    )
