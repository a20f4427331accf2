"""Reading each pod's life out of folded records. The record and its reruns are read alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace.core.fold.records import Folded
from headrace.core.state import ClusterState
from headrace.history.shadow.marking import unmarked
from headrace.simulation.objects import deletion, described
from headrace_schemas.commands import BindPod, Command, EvictPod, PodCommand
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
