"""One pass over a log, which writes the script of its reruns.

The script has all that no decision caused, and how long each task ran. A task is a pod with those
that replaced it after evictions.

A rerun may start a pod long before the record did, so it must know the pod's end in advance. The
script therefore waits in temporary files, and memory holds 16 bytes for each pod that has gone.
"""

import os
import pickle
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from statistics import median_low
from typing import IO, NamedTuple

from headrace.core.ledger.fold import Folded
from headrace.core.state import ClusterState
from headrace.history.what_if.claims import RecordedClaims
from headrace.history.what_if.figures import Meter, Outcome
from headrace.history.what_if.lifecycle import (
    Ending,
    PodTracker,
    TrackedPod,
    Transition,
)
from headrace.history.what_if.scenario import Scenario
from headrace.simulation.objects import deletion, objects_besides_pods, objects_of_kind
from headrace_schemas.dra import ClaimSpec, ResourceClaim
from headrace_schemas.events import (
    Event,
    ObjectDeleted,
    ObjectUpserted,
    PolicyChanged,
    SyncFinished,
    Ticked,
    WatchLost,
    WatchResumed,
)
from headrace_schemas.objects import AnyObject, Kind, Pod
from headrace_schemas.records import Decision

# Kubernetes' default, for a log without evictions.
DEFAULT_GRACE_MS = 30_000
# A pod that left at once could be evicted and come back for ever, without time passing.
MIN_GRACE_MS = 1_000

# From when an evicted pod is gone. A Job's controller backs off for up to ten minutes.
REPLACEMENT_WINDOW_MS = 15 * 60_000


class Arrival(NamedTuple):
    task: int
    pod: Pod
    inherited: bool
    """The state that the rerun starts from has it already."""


class Update(NamedTuple):
    task: int
    pod: Pod


class Decided(NamedTuple):
    """The recorded allocator decided here."""


class Step(NamedTuple):
    time_ms: int
    serial: int
    """Its place in the log, which orders whatever happens in the same millisecond."""
    what: Arrival | Update | Decided | Event


class Reaction(NamedTuple):
    after_ms: int
    serial: int
    what: Ending | Pod
    """A pod is the replacement of one that was evicted."""


@dataclass(slots=True)
class Eviction:
    """What followed one recorded eviction."""

    evicted_ms: int
    reactions: list[Reaction] = field(default_factory=list)
    cut_short_ms: int | None = None
    """Set if the log ended this long after it, with the pod not gone or not yet replaced."""


@dataclass(slots=True, eq=False)
class Task:
    number: int
    queue: str = ""
    ran_ms: int = 0
    """Over all of its pods."""
    finished: bool = False
    """It was seen to end while it ran. Otherwise it needed more than `ran_ms`."""
    withdrawn_ms: int | None = None
    """When it ended while it was pending."""
    endings: list[Reaction] = field(default_factory=list)
    evictions: list[Eviction] = field(default_factory=list)
    claim_specs: dict[str, ClaimSpec] = field(default_factory=dict)
    """Of the entries of its pods that have a template."""
    open_parts: int = 0
    """While it is recorded: its pods that are still there, and a replacement that may yet come."""


class Script:
    def __init__(self, steps: IO[bytes], tasks: IO[bytes]) -> None:
        """The files must be empty, and private to this process."""
        self._steps, self._tasks = steps, tasks
        self._positions = array("q")
        self._run_times_ms: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._graces_ms = array("q")
        self.length = 0
        self.grace_ms = DEFAULT_GRACE_MS
        self.unfinished = 0
        """How many tasks have a run time that must be assumed."""

    def add(self, step: Step) -> None:
        pickle.dump(step, self._steps)
        self.length += 1

    def new_task(self) -> Task:
        self._positions.append(-1)
        return Task(len(self._positions) - 1)

    def settle(self, task: Task) -> None:
        self._positions[task.number] = self._tasks.seek(0, os.SEEK_END)
        pickle.dump(task, self._tasks)
        if task.finished:
            self._run_times_ms[task.queue].append(task.ran_ms)
        else:
            self.unfinished += 1
        for eviction in task.evictions:
            self._graces_ms.extend(s.after_ms for s in eviction.reactions if s.what == "gone")

    def seal(self) -> None:
        """Call once, between writing and reading."""
        for queue, times_ms in self._run_times_ms.items():
            self._run_times_ms[queue] = array("q", sorted(times_ms))
        if self._graces_ms:
            self.grace_ms = max(MIN_GRACE_MS, median_low(self._graces_ms))

    def steps(self) -> Iterator[Step]:
        self._steps.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(self._steps)

    def task(self, number: int) -> Task:
        self._tasks.seek(self._positions[number])
        task: Task = pickle.load(self._tasks)
        return task

    def run_time_ms(self, task: Task) -> int | None:
        """As recorded, or else the median of its queue's longer runs. None is for ever."""
        if task.finished:
            return task.ran_ms
        times_ms = self._run_times_ms[task.queue]
        first = bisect_right(times_ms, task.ran_ms)
        return times_ms[(first + len(times_ms)) // 2] if first < len(times_ms) else None


class Recording:
    def __init__(self, state: ClusterState, scenario: Scenario, script: Script) -> None:
        self._state, self._scenario, self._script = state, scenario, script
        self._tracker = PodTracker(state, scenario.scheduler_names)
        self._meter, self._tasks = Meter(state), TaskRecorder(script)
        self._claims = RecordedClaims(state)
        self._serials = count()
        self._uids: dict[Kind, dict[str, str]] = {}
        """Of the objects other than pods, to tell which of them a list has dropped."""
        self._watches, self._unavailable = dict(state.watches), dict(state.unavailable)
        self._now_ms, self._stepped_ms = state.now_ms, state.stepped_ms
        """A rerun's clock is never set."""
        self.start_ms = state.now_ms if state.watches else None
        self.overridden: dict[tuple[Kind, str], AnyObject] = {}
        """The first version of each object that the scenario replaces or removes."""
        for item in objects_besides_pods(state):
            self._remember(item)
        for transition in self._tracker.inherit():
            self._follow(transition, inherited=True)
        self._note_specs()

    def read(self, folded: Folded) -> None:
        self._meter.advance()
        if (now_ms := self._state.steady_ms + self._stepped_ms) != self._now_ms:
            self._now_ms = now_ms
            self._add_step(Ticked())
        self._read_folded(folded)
        self._note_specs()
        for event in self._watch_changes():
            self._add_step(event)

    def close(self) -> Outcome:
        self._tasks.close(self._now_ms)
        self._script.seal()
        return self._meter.close()

    def _read_folded(self, folded: Folded) -> None:
        if isinstance(folded.record, Decision) and not folded.rejection:
            self._add_step(Decided())
        for item in self._tracker.read(folded):
            if isinstance(item, Transition):
                self._follow(item)
            else:
                self._pass_on(item)

    def _note_specs(self) -> None:
        for tracked, specs in self._claims.new_specs():
            self._tasks.note_specs(tracked, specs)

    def _add_step(self, what: Arrival | Update | Decided | Event) -> None:
        if self.start_ms is None:
            self.start_ms = self._now_ms
        self._script.add(Step(self._now_ms, next(self._serials), what))

    def _follow(self, transition: Transition, inherited: bool = False) -> None:
        self._meter.count(transition)
        (tracked, change), tasks = transition, self._tasks
        if not tracked.followed:
            if not inherited:
                pod = tracked.pod
                self._add_step(deletion(pod) if change == "gone" else ObjectUpserted(object=pod))
        elif change == "arrived":
            self._claims.follow(tracked)
            if tasks.arrive(tracked, self._now_ms, next(self._serials)):
                self._add_step(Arrival(tasks.task_of(tracked), tracked.pod, inherited))
        elif change == "updated":
            if not tracked.ending:
                self._add_step(Update(tasks.task_of(tracked), tracked.pod))
        elif change == "evicted":
            tasks.evict(tracked, self._now_ms)
        elif change != "started":
            tasks.end(tracked, change, self._now_ms, next(self._serials))
        if change == "gone":
            self._claims.forget(tracked)

    def _pass_on(self, event: Event) -> None:
        match event:
            case ObjectUpserted(object=ResourceClaim() as claim):
                is_new = self._uids.get(claim.collection, {}).get(claim.key) != claim.uid
                self._remember(claim)
                if kept := self._claims.for_rerun(claim, is_new=is_new):
                    self._add_step(ObjectUpserted(object=kept))
            # A pod may need them for longer than it did, and they are never out of date.
            case ObjectDeleted(kind="SelectorResults") | SyncFinished(kind="SelectorResults"):
                pass
            # An attachment followed its pod, which the rerun may put on another node.
            case ObjectUpserted() if event.object.kind != "VolumeAttachment":
                self._remember(event.object)
                self._add_step(event)
            case ObjectDeleted():
                if self._uids.get(event.kind, {}).get(event.key) == event.uid:
                    del self._uids[event.kind][event.key]
                    self._claims.note_deletion(event.uid)
                    self._add_step(event)
            case SyncFinished(kind=kind):
                uids = self._uids.get(kind, {})
                for key in sorted(uids.keys() - objects_of_kind(self._state, kind).keys()):
                    self._add_step(ObjectDeleted(kind=kind, key=key, uid=uids.pop(key)))
            case PolicyChanged():
                self._add_step(event)

    def _remember(self, item: AnyObject) -> None:
        self._uids.setdefault(item.collection, {})[item.key] = item.uid
        if self._scenario.overrides(item.collection, item.key):
            self.overridden.setdefault((item.collection, item.key), item)

    def _watch_changes(self) -> Iterator[Event]:
        """A rerun's watches are down whenever the record's were, without repeating its lists."""
        state = self._state
        for kind in self._unavailable | state.unavailable:
            if (cause := state.unavailable.get(kind)) != self._unavailable.get(kind):
                self._watches[kind] = not cause
                if cause:
                    yield WatchLost(kind=kind, cause=cause, isolated=True)
                else:
                    yield WatchResumed(kind=kind)
        self._unavailable = dict(state.unavailable)
        for kind in self._watches | state.watches:
            # A new informer forgets the old one's kinds, and may not watch them all.
            seen = state.watches.get(kind, state.current) and state.chain.batches.whole
            if seen != self._watches.get(kind) and kind not in state.unavailable:
                self._watches[kind] = seen
                yield WatchResumed(kind=kind) if seen else WatchLost(kind=kind, cause="as recorded")


@dataclass(slots=True, eq=False)
class _Attempt:
    """One pod's part in a task."""

    task: Task
    tracked: TrackedPod
    stopped_ms: int | None = None
    reactions: list[Reaction] = field(default_factory=list)
    eviction: Eviction | None = None
    signature: Hashable = None
    """As of its eviction, since the pod may change afterwards."""


class TaskRecorder:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._attempts: dict[TrackedPod, _Attempt] = {}
        self._unreplaced: dict[Hashable, list[_Attempt]] = {}
        self._deadlines_ms: dict[_Attempt, int] = {}
        """For the unreplaced pods that are gone, earliest first."""

    def task_of(self, tracked: TrackedPod) -> int:
        return self._attempts[tracked].task.number

    def note_specs(self, tracked: TrackedPod, specs: dict[str, ClaimSpec]) -> None:
        self._attempts[tracked].task.claim_specs = specs

    def arrive(self, tracked: TrackedPod, now_ms: int, serial: int) -> bool:
        """Return whether it is a new task, and not the replacement of an evicted pod."""
        self._give_up_before(now_ms)
        alike = [] if tracked.came_placed else self._unreplaced.get(_signature(tracked.pod), [])
        namesakes = (each for each in alike if each.tracked.pod.name == tracked.pod.name)
        evicted = next(namesakes, alike[0] if alike else None)
        task = evicted.task if evicted else self._script.new_task()
        self._attempts[tracked] = _Attempt(task, tracked)
        task.open_parts += 1
        if evicted:
            _add_reaction(evicted, tracked.pod, now_ms, serial)
            self._stop_awaiting(evicted)
        return evicted is None

    def evict(self, tracked: TrackedPod, now_ms: int) -> None:
        attempt = self._attempts[tracked]
        _stop(attempt, now_ms)
        attempt.eviction = Eviction(now_ms, attempt.reactions)
        attempt.task.evictions.append(attempt.eviction)
        attempt.task.open_parts += 1
        attempt.signature = _signature(tracked.pod)
        self._unreplaced.setdefault(attempt.signature, []).append(attempt)

    def end(self, tracked: TrackedPod, ending: Ending, now_ms: int, serial: int) -> None:
        attempt = self._attempts[tracked]
        task = attempt.task
        if attempt.stopped_ms is None:
            _stop(attempt, now_ms)
            task.endings, task.finished = attempt.reactions, tracked.started_ms is not None
            task.withdrawn_ms = None if task.finished else now_ms
        _add_reaction(attempt, ending, now_ms, serial)
        if ending == "gone":
            del self._attempts[tracked]
            if attempt in self._unreplaced.get(attempt.signature, ()):
                self._deadlines_ms[attempt] = now_ms + REPLACEMENT_WINDOW_MS
            self._close_part(task)

    def close(self, now_ms: int) -> None:
        """The log ends here."""
        self._give_up_before(now_ms)
        unreplaced = [attempt for alike in self._unreplaced.values() for attempt in alike]
        attempts = dict.fromkeys((*self._attempts.values(), *unreplaced))
        for attempt in attempts:
            if attempt.stopped_ms is None:
                _stop(attempt, now_ms)
            elif attempt.eviction:
                attempt.eviction.cut_short_ms = now_ms - attempt.stopped_ms
        for task in dict.fromkeys(attempt.task for attempt in attempts):
            self._script.settle(task)

    def _give_up_before(self, now_ms: int) -> None:
        while self._deadlines_ms and next(iter(self._deadlines_ms.values())) < now_ms:
            self._stop_awaiting(next(iter(self._deadlines_ms)))

    def _stop_awaiting(self, evicted: _Attempt) -> None:
        signature = evicted.signature
        self._unreplaced[signature].remove(evicted)
        if not self._unreplaced[signature]:
            del self._unreplaced[signature]
        self._deadlines_ms.pop(evicted, None)
        self._close_part(evicted.task)

    def _close_part(self, task: Task) -> None:
        task.open_parts -= 1
        if not task.open_parts:
            self._script.settle(task)


def _stop(attempt: _Attempt, now_ms: int) -> None:
    attempt.stopped_ms, attempt.task.queue = now_ms, attempt.tracked.queue
    if attempt.tracked.started_ms is not None:
        attempt.task.ran_ms += now_ms - attempt.tracked.started_ms


def _add_reaction(attempt: _Attempt, what: Ending | Pod, now_ms: int, serial: int) -> None:
    assert attempt.stopped_ms is not None
    attempt.reactions.append(Reaction(now_ms - attempt.stopped_ms, serial, what))


def _signature(pod: Pod) -> Hashable:
    """Equal for a pod and its replacement."""
    member = pod.membership
    origin = member and (member.owner or member.group)
    size = tuple(sorted(pod.needs.requests.items())), pod.needs.gpus
    return pod.namespace, origin or pod.name, size
