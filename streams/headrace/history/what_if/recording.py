"""One pass over the log, which measures what happened and writes the script for reruns."""

from collections.abc import Iterator
from itertools import count

from headrace.core.fold.records import Folded, fold
from headrace.core.state import ClusterState
from headrace.history.what_if.fates import Fates
from headrace.history.what_if.lives import Lives, News
from headrace.history.what_if.meter import Meter, Outcome
from headrace.history.what_if.scenario import Scenario
from headrace.history.what_if.script import Alteration, Arrival, Cue, Decided, Script
from headrace.log.interface import Entry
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
from headrace_schemas.objects import AnyObject, Kind
from headrace_schemas.records import Decision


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

    def read(self, entry: Entry) -> None:
        folded = fold(self._state, entry.offset, entry.value)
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
