"""What a rerun needs of a log: all that no decision caused, and how long each pod ran.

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

from headrace.core.fold.records import Folded
from headrace.core.state import ClusterState
from headrace.history.what_if.lifecycle import Ending, Life, Lives, Meter, News, Outcome
from headrace.history.what_if.scenario import Scenario
from headrace.simulation.objects import deletion, objects_besides_pods, objects_of_kind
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
    work: int
    pod: Pod
    inherited: bool
    """The state that the rerun starts from has it already."""


class Alteration(NamedTuple):
    work: int
    pod: Pod


class Decided(NamedTuple):
    """The recorded allocator decided here."""


class Cue(NamedTuple):
    time_ms: int
    serial: int
    """Its place in the log, which orders whatever happens in the same millisecond."""
    what: Arrival | Alteration | Decided | Event


class Sequel(NamedTuple):
    after_ms: int
    serial: int
    what: Ending | Pod
    """A pod is the replacement of one that was evicted."""


@dataclass(slots=True)
class Aftermath:
    """What followed one recorded eviction."""

    evicted_ms: int
    sequels: list[Sequel] = field(default_factory=list)
    cut_short_ms: int | None = None
    """Set if the log ended this long after it, with the pod not gone or not yet replaced."""


@dataclass(slots=True)
class Fate:
    """Of one piece of work: a pod, and those that replaced it after evictions."""

    queue: str = ""
    ran_ms: int = 0
    """Over all of its pods."""
    finished: bool = False
    """It was seen to end while it ran. Otherwise it needed more than `ran_ms`."""
    withdrawn_ms: int | None = None
    """When it ended while it was pending."""
    endings: list[Sequel] = field(default_factory=list)
    aftermaths: list[Aftermath] = field(default_factory=list)


class Script:
    def __init__(self, cues: IO[bytes], fates: IO[bytes]) -> None:
        """The files must be empty, and private to this process."""
        self._cues, self._fates = cues, fates
        self._fate_positions = array("q")
        self._run_times_ms: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._graces_ms = array("q")
        self.length = 0
        self.grace_ms = DEFAULT_GRACE_MS
        self.unfinished = 0
        """How many pieces of work have a run time that must be assumed."""

    def add(self, cue: Cue) -> None:
        pickle.dump(cue, self._cues)
        self.length += 1

    def new_work(self) -> int:
        self._fate_positions.append(-1)
        return len(self._fate_positions) - 1

    def settle(self, work: int, fate: Fate) -> None:
        self._fate_positions[work] = self._fates.seek(0, os.SEEK_END)
        pickle.dump(fate, self._fates)
        if fate.finished:
            self._run_times_ms[fate.queue].append(fate.ran_ms)
        else:
            self.unfinished += 1
        for aftermath in fate.aftermaths:
            self._graces_ms.extend(s.after_ms for s in aftermath.sequels if s.what == "gone")

    def seal(self) -> None:
        """Call once, between writing and reading."""
        for queue, times_ms in self._run_times_ms.items():
            self._run_times_ms[queue] = array("q", sorted(times_ms))
        if self._graces_ms:
            self.grace_ms = max(MIN_GRACE_MS, median_low(self._graces_ms))

    def cues(self) -> Iterator[Cue]:
        self._cues.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(self._cues)

    def fate(self, work: int) -> Fate:
        self._fates.seek(self._fate_positions[work])
        fate: Fate = pickle.load(self._fates)
        return fate

    def run_time_ms(self, fate: Fate) -> int | None:
        """As recorded, or else the median of its queue's longer runs. None is for ever."""
        if fate.finished:
            return fate.ran_ms
        times_ms = self._run_times_ms[fate.queue]
        first = bisect_right(times_ms, fate.ran_ms)
        return times_ms[(first + len(times_ms)) // 2] if first < len(times_ms) else None


@dataclass(slots=True, eq=False)
class _Work:
    number: int
    fate: Fate = field(default_factory=Fate)
    open_parts: int = 0
    """Its pods that are still there, and its replacement if one may yet come."""


@dataclass(slots=True, eq=False)
class _Stint:
    """One pod's part in a piece of work."""

    work: _Work
    life: Life
    stopped_ms: int | None = None
    sequels: list[Sequel] = field(default_factory=list)
    aftermath: Aftermath | None = None
    kinship: Hashable = None
    """As of its eviction, since the pod may change afterwards."""


class Fates:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._stints: dict[Life, _Stint] = {}
        self._unreplaced: dict[Hashable, list[_Stint]] = {}
        self._deadlines_ms: dict[_Stint, int] = {}
        """For the unreplaced pods that are gone, earliest first."""

    def work_of(self, life: Life) -> int:
        return self._stints[life].work.number

    def arrive(self, life: Life, now_ms: int, serial: int) -> bool:
        """Return whether it is new work, and not the replacement of an evicted pod."""
        self._give_up_before(now_ms)
        kin = [] if life.came_placed else self._unreplaced.get(_kinship(life.pod), [])
        namesakes = (each for each in kin if each.life.pod.name == life.pod.name)
        evicted = next(namesakes, kin[0] if kin else None)
        work = evicted.work if evicted else _Work(self._script.new_work())
        self._stints[life] = _Stint(work, life)
        work.open_parts += 1
        if evicted:
            _add_sequel(evicted, life.pod, now_ms, serial)
            self._stop_awaiting(evicted)
        return evicted is None

    def evict(self, life: Life, now_ms: int) -> None:
        stint = self._stints[life]
        _stop(stint, now_ms)
        stint.aftermath = Aftermath(now_ms, stint.sequels)
        stint.work.fate.aftermaths.append(stint.aftermath)
        stint.work.open_parts += 1
        stint.kinship = _kinship(life.pod)
        self._unreplaced.setdefault(stint.kinship, []).append(stint)

    def end(self, life: Life, ending: Ending, now_ms: int, serial: int) -> None:
        stint = self._stints[life]
        fate = stint.work.fate
        if stint.stopped_ms is None:
            _stop(stint, now_ms)
            fate.endings, fate.finished = stint.sequels, life.started_ms is not None
            fate.withdrawn_ms = None if fate.finished else now_ms
        _add_sequel(stint, ending, now_ms, serial)
        if ending == "gone":
            del self._stints[life]
            if stint in self._unreplaced.get(stint.kinship, ()):
                self._deadlines_ms[stint] = now_ms + REPLACEMENT_WINDOW_MS
            self._close_part(stint.work)

    def close(self, now_ms: int) -> None:
        """The log ends here."""
        self._give_up_before(now_ms)
        unreplaced = [stint for kin in self._unreplaced.values() for stint in kin]
        stints = dict.fromkeys((*self._stints.values(), *unreplaced))
        for stint in stints:
            if stint.stopped_ms is None:
                _stop(stint, now_ms)
            elif stint.aftermath:
                stint.aftermath.cut_short_ms = now_ms - stint.stopped_ms
        for work in dict.fromkeys(stint.work for stint in stints):
            self._script.settle(work.number, work.fate)

    def _give_up_before(self, now_ms: int) -> None:
        while self._deadlines_ms and next(iter(self._deadlines_ms.values())) < now_ms:
            self._stop_awaiting(next(iter(self._deadlines_ms)))

    def _stop_awaiting(self, evicted: _Stint) -> None:
        kinship = evicted.kinship
        self._unreplaced[kinship].remove(evicted)
        if not self._unreplaced[kinship]:
            del self._unreplaced[kinship]
        self._deadlines_ms.pop(evicted, None)
        self._close_part(evicted.work)

    def _close_part(self, work: _Work) -> None:
        work.open_parts -= 1
        if not work.open_parts:
            self._script.settle(work.number, work.fate)


def _stop(stint: _Stint, now_ms: int) -> None:
    stint.stopped_ms, stint.work.fate.queue = now_ms, stint.life.queue
    if stint.life.started_ms is not None:
        stint.work.fate.ran_ms += now_ms - stint.life.started_ms


def _add_sequel(stint: _Stint, what: Ending | Pod, now_ms: int, serial: int) -> None:
    assert stint.stopped_ms is not None
    stint.sequels.append(Sequel(now_ms - stint.stopped_ms, serial, what))


def _kinship(pod: Pod) -> Hashable:
    """Equal for a pod and its replacement."""
    member = pod.membership
    origin = member and (member.owner or member.group)
    size = tuple(sorted(pod.needs.requests.items())), pod.needs.gpus
    return pod.namespace, origin or pod.name, size


class Recording:
    def __init__(self, state: ClusterState, scenario: Scenario, script: Script) -> None:
        self._state, self._scenario, self._script = state, scenario, script
        self._lives = Lives(state, scenario.scheduler_names)
        self._meter, self._fates = Meter(state), Fates(script)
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
        for news in self._lives.inherit():
            self._follow(news, inherited=True)

    def read(self, folded: Folded) -> None:
        self._meter.advance()
        if (now_ms := self._state.steady_ms + self._stepped_ms) != self._now_ms:
            self._now_ms = now_ms
            self._cue(Ticked())
        self._read_folded(folded)
        for event in self._changes_of_sight():
            self._cue(event)

    def close(self) -> Outcome:
        self._fates.close(self._now_ms)
        self._script.seal()
        return self._meter.close()

    def _read_folded(self, folded: Folded) -> None:
        if isinstance(folded.record, Decision) and not folded.rejection:
            self._cue(Decided())
        for item in self._lives.read(folded):
            if isinstance(item, News):
                self._follow(item)
            else:
                self._pass_on(item)

    def _cue(self, what: Arrival | Alteration | Decided | Event) -> None:
        if self.start_ms is None:
            self.start_ms = self._now_ms
        self._script.add(Cue(self._now_ms, next(self._serials), what))

    def _follow(self, news: News, inherited: bool = False) -> None:
        self._meter.count(news)
        (life, turn), fates = news, self._fates
        if not life.followed:
            if not inherited:
                self._cue(deletion(life.pod) if turn == "gone" else ObjectUpserted(object=life.pod))
        elif turn == "arrived":
            if fates.arrive(life, self._now_ms, next(self._serials)):
                self._cue(Arrival(fates.work_of(life), life.pod, inherited))
        elif turn == "altered":
            if not life.ending:
                self._cue(Alteration(fates.work_of(life), life.pod))
        elif turn == "evicted":
            fates.evict(life, self._now_ms)
        elif turn != "started":
            fates.end(life, turn, self._now_ms, next(self._serials))

    def _pass_on(self, event: Event) -> None:
        match event:
            case ObjectUpserted():
                self._remember(event.object)
                self._cue(event)
            case ObjectDeleted():
                if self._uids.get(event.kind, {}).get(event.key) == event.uid:
                    del self._uids[event.kind][event.key]
                    self._cue(event)
            case SyncFinished(kind=kind):
                uids = self._uids.get(kind, {})
                for key in sorted(uids.keys() - objects_of_kind(self._state, kind).keys()):
                    self._cue(ObjectDeleted(kind=kind, key=key, uid=uids.pop(key)))
            case PolicyChanged():
                self._cue(event)

    def _remember(self, item: AnyObject) -> None:
        self._uids.setdefault(item.collection, {})[item.key] = item.uid
        if self._scenario.overrides(item.collection, item.key):
            self.overridden.setdefault((item.collection, item.key), item)

    def _changes_of_sight(self) -> Iterator[Event]:
        """A rerun is blind whenever the record was, without repeating its lists."""
        state = self._state
        for kind in self._unavailable | state.unavailable:
            if (cause := state.unavailable.get(kind)) != self._unavailable.get(kind):
                self._watches[kind] = not cause
                yield (
                    WatchLost(kind=kind, cause=cause, isolated=True)
                    if cause
                    else WatchResumed(kind=kind)
                )
        self._unavailable = dict(state.unavailable)
        for kind in self._watches | state.watches:
            # A new informer forgets the old one's kinds, and may not watch them all.
            seen = state.watches.get(kind, state.current) and state.chain.batches.whole
            if seen != self._watches.get(kind) and kind not in state.unavailable:
                self._watches[kind] = seen
                yield WatchResumed(kind=kind) if seen else WatchLost(kind=kind, cause="as recorded")
