"""Following each pod through folded records. The record and its reruns are read alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace.core.ledger.fold import Folded
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace.history.shadow_policy import unmarked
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
Change = Literal["arrived", "updated", "started", "evicted"] | Ending


@dataclass(slots=True, eq=False)
class TrackedPod:
    pod: Pod
    """As last seen."""
    arrived_ms: int
    followed: bool
    """False for another scheduler's pod, and for one that was ending when it was first seen."""
    came_placed: bool
    queue: str = ""
    job: str = ""
    minimum: int = 1
    """How many pods of its job must start. One, if we have placed all that it needs."""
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
        if tracked and (tracked.pod.uid != pod.uid or self._was_unbound(tracked, pod)):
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

    def _was_unbound(self, tracked: TrackedPod, seen: Pod) -> bool:
        """By a restore of etcd. Only the ledger can tell that from a watch that lags."""
        if tracked.started_ms is None or seen.node:
            return False
        pod = self._state.pods.get(seen.key)
        return pod is not None and pod.uid == seen.uid and pod.node is None and pod.is_live

    def _arrive(self, pod: Pod) -> Iterator[Transition]:
        names = self._names or unmarked(self._state.policy).scheduler_names
        over = pod.terminating or pod.phase in ("Succeeded", "Failed")
        followed = pod.scheduler_name in names and not over and not is_reservation_pod(pod)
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
            job = pod.job or Job(self._state.grouping_of(pod).spec, 0)
            tracked.queue, tracked.job = job.spec.queue, job.spec.id
            tracked.minimum = 1 if job.can_run else job.minimum
            if pod.node and not pod.nominated:
                tracked.gpu_milli = pod.charge.gpu


def is_reservation_pod(pod: Pod) -> bool:
    """It keeps a card for the fractions that were put there, so it follows from a decision."""
    return bool(pod.needs.gpus and pod.needs.gpus.placeholder)


def _asks(pod: Pod) -> tuple[object, ...]:
    return pod.needs, pod.labels, pod.membership, pod.priority
