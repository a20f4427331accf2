"""A rerun's kubelets and controllers: they end pods when their work is done, and replace them.

Each consequence keeps its recorded delay and its recorded place among the events of a millisecond.
A rerun that decides as the record did therefore meets the very same events in the same order.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from headrace.history.what_if.lifecycle import Ending
from headrace.history.what_if.recording import Aftermath, Fate, Script, Sequel
from headrace.simulation.objects import deletion, unplaced
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted
from headrace_schemas.groups import Reference, Workload
from headrace_schemas.objects import AnyObject, Kind, Pod, VolumeClaim

# For what the log never saw: after all that it did see in that millisecond.
LAST = 2**63

_Name = tuple[Kind, str]

_JUST_GONE = (Sequel(0, LAST, "gone"),)


class Agenda:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Callable[[], None]]] = []
        self._ties = count()

    def add(self, time_ms: int, serial: int, chore: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time_ms, serial, next(self._ties), chore))

    @property
    def next_place(self) -> tuple[int, int] | None:
        """The time and serial of the first chore."""
        return self._heap[0][:2] if self._heap else None

    def do_next(self) -> None:
        heapq.heappop(self._heap)[-1]()


class Retention:
    def __init__(self) -> None:
        self._needs: dict[Hashable, list[_Name]] = {}
        self._users: Counter[_Name] = Counter()
        self._postponed: dict[_Name, ObjectDeleted] = {}

    def hold(self, holder: Hashable, item: AnyObject) -> None:
        """Keep what the item refers to, until the holder lets go."""
        if holder not in self._needs and (needs := list(_references(item))):
            self._needs[holder] = needs
            self._users.update(needs)

    def let_go(self, holder: Hashable) -> Iterator[ObjectDeleted]:
        """Yield the deletions that were waiting only for this holder."""
        for name in self._needs.pop(holder, ()):
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                if postponed := self._postponed.pop(name, None):
                    yield from self.delete(postponed)

    def upsert(self, item: AnyObject) -> None:
        self._postponed.pop((item.collection, item.key), None)
        self.hold((item.collection, item.key), item)

    def delete(self, deletion: ObjectDeleted) -> Iterator[ObjectDeleted]:
        name = deletion.kind, deletion.key
        if name in self._users:
            self._postponed[name] = deletion
        else:
            yield deletion
            yield from self.let_go(name)


def _references(item: AnyObject) -> Iterator[_Name]:
    references: tuple[Reference | None, ...] = ()
    if isinstance(item, Pod):
        yield from (("VolumeClaim", f"{item.namespace}/{c.name}") for c in item.needs.claims or ())
        if item.membership:
            references = item.membership.group, item.membership.owner
    elif isinstance(item, Workload):
        references = (item.owner,)
    elif isinstance(item, VolumeClaim) and item.volume:
        yield "Volume", item.volume
    namespace = item.key.partition("/")[0]
    yield from ((each.collection, f"{namespace}/{each.name}") for each in references if each)


@dataclass(slots=True, eq=False)
class _Work:
    number: int
    fate: Fate
    left_ms: int | None
    """None is for ever."""
    evictions: int = 0
    withdrawn: bool = False


@dataclass(slots=True, eq=False)
class _Stint:
    """One pod's part in a piece of work."""

    work: _Work
    pod: Pod
    started_ms: int | None = None
    evicted: bool = False
    replaced: bool = False


class Controllers:
    def __init__(
        self, script: Script, agenda: Agenda, retention: Retention, emit: Callable[[Event], None]
    ) -> None:
        self._script, self._agenda, self._retention, self._emit = script, agenda, retention, emit
        self._by_key: dict[str, _Stint] = {}
        self._by_work: dict[int, _Stint] = {}
        self._numbers = count(1)

    def adopt(self, number: int, pod: Pod) -> None:
        """Take on a pod that the state has already."""
        self._enrol(self._new_work(number, pod), pod)

    def create(self, number: int, pod: Pod) -> None:
        self._create(self._new_work(number, pod), pod)

    def alter(self, number: int, seen: Pod) -> None:
        if stint := self._by_work.get(number):
            fields = ("needs", "labels", "membership", "priority")
            self._change(stint, {name: getattr(seen, name) for name in fields})

    def on_start(self, pod: Pod, now_ms: int) -> None:
        if stint := self._stint_of(pod):
            stint.started_ms, work = now_ms, stint.work
            if work.left_ms is not None:
                for after_ms, serial, what in (
                    work.fate.endings if work.fate.finished else _JUST_GONE
                ):
                    chore = partial(self._finish, stint, what)
                    self._agenda.add(now_ms + work.left_ms + after_ms, serial, chore)

    def on_eviction(self, pod: Pod, now_ms: int) -> None:
        if (stint := self._stint_of(pod)) is None or stint.started_ms is None:
            return
        stint.evicted, work = True, stint.work
        if work.left_ms is not None:
            work.left_ms -= now_ms - stint.started_ms
        aftermaths = work.fate.aftermaths
        recorded = aftermaths[work.evictions] if work.evictions < len(aftermaths) else None
        work.evictions += 1
        for after_ms, serial, what in self._sequels(stint, recorded, now_ms):
            stint.replaced |= isinstance(what, Pod)
            self._agenda.add(now_ms + after_ms, serial, partial(self._follow_up, stint, what))

    def _sequels(self, stint: _Stint, recorded: Aftermath | None, now_ms: int) -> list[Sequel]:
        """As recorded. What the log did not see comes after the usual grace, and after its end."""
        recorded = recorded or Aftermath(now_ms, cut_short_ms=0)
        late_ms = now_ms - recorded.evicted_ms
        sequels = [
            each._replace(what=unplaced(each.what, created_ms=each.what.created_ms + late_ms))
            if isinstance(each.what, Pod)
            else each
            for each in recorded.sequels
        ]
        if recorded.cut_short_ms is not None:
            after_ms = max(self._script.grace_ms, recorded.cut_short_ms + 1)
            if all(each.what != "gone" for each in sequels):
                sequels.append(Sequel(after_ms, LAST, "gone"))
            if not any(isinstance(each.what, Pod) for each in sequels):
                uid = f"rerun-{next(self._numbers)}"
                again = unplaced(stint.pod, uid=uid, created_ms=now_ms + after_ms)
                sequels.append(Sequel(after_ms, LAST, again))
        return sequels

    def _new_work(self, number: int, pod: Pod) -> _Work:
        fate = self._script.fate(number)
        work = _Work(number, fate, self._script.run_time_ms(fate))
        self._retention.hold(number, pod)
        if fate.withdrawn_ms is not None:
            for after_ms, serial, what in fate.endings:
                chore = partial(self._withdraw, work, what, first=serial == fate.endings[0].serial)
                self._agenda.add(fate.withdrawn_ms + after_ms, serial, chore)
        return work

    def _create(self, work: _Work, pod: Pod) -> None:
        # Its namesake had gone by now in the record, but is late here.
        if pod.key in self._by_key:
            pod = pod.model_copy(update={"name": f"{pod.name}~{next(self._numbers)}"})
        self._enrol(work, pod)
        self._emit(ObjectUpserted(object=pod))

    def _enrol(self, work: _Work, pod: Pod) -> None:
        # Later upserts name no node, and so leave the pod wherever the rerun has it.
        self._by_key[pod.key] = self._by_work[work.number] = _Stint(work, unplaced(pod))

    def _stint_of(self, pod: Pod) -> _Stint | None:
        stint = self._by_key.get(pod.key)
        return stint if stint and stint.pod.uid == pod.uid else None

    def _finish(self, stint: _Stint, what: Ending | Pod) -> None:
        if not stint.evicted:
            self._follow_up(stint, what)

    def _withdraw(self, work: _Work, what: Ending | Pod, first: bool) -> None:
        """Nobody would have given up on a pod that had started."""
        if stint := self._by_work.get(work.number):
            work.withdrawn |= first and stint.started_ms is None
            if work.withdrawn:
                self._follow_up(stint, what)

    def _follow_up(self, stint: _Stint, what: Ending | Pod) -> None:
        if isinstance(what, Pod):
            # The recorded lifting of its gates may be over by now.
            gated = {"needs": stint.pod.needs} if what.needs.gates else {}
            self._create(stint.work, what.model_copy(update=gated))
        elif what == "gone":
            self._remove(stint)
        else:
            self._change(stint, {"terminating": True} if what == "terminating" else {"phase": what})

    def _change(self, stint: _Stint, fields: dict[str, object]) -> None:
        stint.pod = stint.pod.model_copy(update=fields)
        if self._by_key.get(stint.pod.key) is stint:
            self._emit(ObjectUpserted(object=stint.pod))

    def _remove(self, stint: _Stint) -> None:
        del self._by_key[stint.pod.key]
        self._emit(deletion(stint.pod))
        if not stint.replaced:
            del self._by_work[stint.work.number]
            for postponed in self._retention.let_go(stint.work.number):
                self._emit(postponed)
