"""A rerun's kubelets and controllers: they end pods when their work is done, and replace them.

Each consequence keeps its recorded delay and its recorded place among the events of a millisecond.
A rerun that decides as the record did therefore meets the very same events in the same order.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from headrace.history.what_if.lifecycle import Ending
from headrace.history.what_if.recording import Eviction, Reaction, Script, Task
from headrace.simulation.claims import with_new_claims
from headrace.simulation.objects import deletion, unplaced
from headrace_schemas.dra import ResourceClaim
from headrace_schemas.events import Event, ObjectDeleted, ObjectUpserted
from headrace_schemas.groups import Reference, Workload
from headrace_schemas.objects import AnyObject, Kind, Pod, VolumeClaim

# For what the log never saw: after all that it did see in that millisecond.
LAST = 2**63

_Name = tuple[Kind, str]

_JUST_GONE = (Reaction(0, LAST, "gone"),)


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Callable[[], None]]] = []
        self._ties = count()

    def add(self, time_ms: int, serial: int, callback: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (time_ms, serial, next(self._ties), callback))

    @property
    def next_place(self) -> tuple[int, int] | None:
        """The time and serial of the first timer."""
        return self._heap[0][:2] if self._heap else None

    def do_next(self) -> None:
        heapq.heappop(self._heap)[-1]()


class Finalizers:
    def __init__(self) -> None:
        self._needs: dict[Hashable, list[_Name]] = {}
        self._users: Counter[_Name] = Counter()
        self._postponed: dict[_Name, ObjectDeleted] = {}

    def hold(self, holder: Hashable, item: AnyObject) -> None:
        """Keep what the item refers to, until the holder is released."""
        if holder not in self._needs and (needs := list(_references(item))):
            self._needs[holder] = needs
            self._users.update(needs)

    def release(self, holder: Hashable) -> Iterator[ObjectDeleted]:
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
            yield from self.release(name)


@dataclass(slots=True, eq=False)
class _RunningTask:
    recorded: Task
    left_ms: int | None
    """None is for ever."""
    evictions: int = 0
    withdrawn: bool = False


@dataclass(slots=True, eq=False)
class _Attempt:
    """One pod's part in a task."""

    task: _RunningTask
    pod: Pod
    started_ms: int | None = None
    evicted: bool = False
    replaced: bool = False
    claims: Sequence[ResourceClaim] = ()
    """Those that the rerun has made for it."""


class Controllers:
    def __init__(
        self, script: Script, timers: Timers, finalizers: Finalizers, emit: Callable[[Event], None]
    ) -> None:
        self._script, self._timers, self._finalizers, self._emit = script, timers, finalizers, emit
        self._by_key: dict[str, _Attempt] = {}
        self._by_task: dict[int, _Attempt] = {}
        self._numbers = count(1)

    def adopt(self, number: int, pod: Pod) -> None:
        """Take on a pod that the state has already."""
        task = self._new_task(number, pod)
        if any(each.claim is None for each in pod.resource_claims or ()):
            self._create(task, pod)
        else:
            self._register(task, pod)

    def create(self, number: int, pod: Pod) -> None:
        self._create(self._new_task(number, pod), pod)

    def update(self, number: int, seen: Pod) -> None:
        if attempt := self._by_task.get(number):
            fields = ("needs", "labels", "membership", "priority")
            self._change(attempt, {name: getattr(seen, name) for name in fields})

    def on_start(self, pod: Pod, now_ms: int) -> None:
        if attempt := self._attempt_of(pod):
            attempt.started_ms, task = now_ms, attempt.task
            if task.left_ms is not None:
                for after_ms, serial, what in (
                    task.recorded.endings if task.recorded.finished else _JUST_GONE
                ):
                    callback = partial(self._finish, attempt, what)
                    self._timers.add(now_ms + task.left_ms + after_ms, serial, callback)

    def on_eviction(self, pod: Pod, now_ms: int) -> None:
        if (attempt := self._attempt_of(pod)) is None or attempt.started_ms is None:
            return
        attempt.evicted, task = True, attempt.task
        if task.left_ms is not None:
            task.left_ms -= now_ms - attempt.started_ms
        evictions = task.recorded.evictions
        recorded = evictions[task.evictions] if task.evictions < len(evictions) else None
        task.evictions += 1
        for after_ms, serial, what in self._reactions(attempt, recorded, now_ms):
            attempt.replaced |= isinstance(what, Pod)
            self._timers.add(now_ms + after_ms, serial, partial(self._follow_up, attempt, what))

    def _reactions(
        self, attempt: _Attempt, recorded: Eviction | None, now_ms: int
    ) -> list[Reaction]:
        """As recorded. What the log did not see comes after the usual grace, and after its end."""
        recorded = recorded or Eviction(now_ms, cut_short_ms=0)
        late_ms = now_ms - recorded.evicted_ms
        reactions = [
            each._replace(what=unplaced(each.what, created_ms=each.what.created_ms + late_ms))
            if isinstance(each.what, Pod)
            else each
            for each in recorded.reactions
        ]
        if recorded.cut_short_ms is not None:
            after_ms = max(self._script.grace_ms, recorded.cut_short_ms + 1)
            if all(each.what != "gone" for each in reactions):
                reactions.append(Reaction(after_ms, LAST, "gone"))
            if not any(isinstance(each.what, Pod) for each in reactions):
                uid = f"rerun-{next(self._numbers)}"
                again = unplaced(attempt.pod, uid=uid, created_ms=now_ms + after_ms)
                reactions.append(Reaction(after_ms, LAST, again))
        return reactions

    def _new_task(self, number: int, pod: Pod) -> _RunningTask:
        recorded = self._script.task(number)
        task = _RunningTask(recorded, self._script.run_time_ms(recorded))
        self._finalizers.hold(number, pod)
        if recorded.withdrawn_ms is not None:
            for after_ms, serial, what in recorded.endings:
                callback = partial(
                    self._withdraw, task, what, first=serial == recorded.endings[0].serial
                )
                self._timers.add(recorded.withdrawn_ms + after_ms, serial, callback)
        return task

    def _create(self, task: _RunningTask, pod: Pod) -> None:
        # Its namesake had gone by now in the record, but is late here.
        if pod.key in self._by_key:
            pod = pod.model_copy(update={"name": f"{pod.name}~{next(self._numbers)}"})
        pod, claims = with_new_claims(pod, {} if pod.node else task.recorded.claim_specs)
        self._register(task, pod)
        self._by_key[pod.key].claims = claims
        for item in (*claims, pod):
            self._emit(ObjectUpserted(object=item))

    def _register(self, task: _RunningTask, pod: Pod) -> None:
        # Later upserts name no node, and so leave the pod wherever the rerun has it.
        self._by_key[pod.key] = self._by_task[task.recorded.number] = _Attempt(task, unplaced(pod))

    def _attempt_of(self, pod: Pod) -> _Attempt | None:
        attempt = self._by_key.get(pod.key)
        return attempt if attempt and attempt.pod.uid == pod.uid else None

    def _finish(self, attempt: _Attempt, what: Ending | Pod) -> None:
        if not attempt.evicted:
            self._follow_up(attempt, what)

    def _withdraw(self, task: _RunningTask, what: Ending | Pod, first: bool) -> None:
        """Nobody would have given up on a pod that had started."""
        if attempt := self._by_task.get(task.recorded.number):
            task.withdrawn |= first and attempt.started_ms is None
            if task.withdrawn:
                self._follow_up(attempt, what)

    def _follow_up(self, attempt: _Attempt, what: Ending | Pod) -> None:
        if isinstance(what, Pod):
            # The recorded lifting of its gates may be over by now.
            gated = {"needs": attempt.pod.needs} if what.needs.gates else {}
            self._create(attempt.task, what.model_copy(update=gated))
        elif what == "gone":
            self._remove(attempt)
        else:
            self._change(
                attempt, {"terminating": True} if what == "terminating" else {"phase": what}
            )

    def _change(self, attempt: _Attempt, fields: dict[str, object]) -> None:
        attempt.pod = attempt.pod.model_copy(update=fields)
        if self._by_key.get(attempt.pod.key) is attempt:
            self._emit(ObjectUpserted(object=attempt.pod))

    def _remove(self, attempt: _Attempt) -> None:
        del self._by_key[attempt.pod.key]
        self._emit(deletion(attempt.pod))
        for claim in attempt.claims:
            self._emit(deletion(claim))
        if not attempt.replaced:
            del self._by_task[attempt.task.recorded.number]
            for postponed in self._finalizers.release(attempt.task.recorded.number):
                self._emit(postponed)


def _references(item: AnyObject) -> Iterator[_Name]:
    references: tuple[Reference | None, ...] = ()
    if isinstance(item, Pod):
        yield from (("VolumeClaim", f"{item.namespace}/{c.name}") for c in item.needs.claims or ())
        names = (*(each.claim for each in item.resource_claims or ()), item.extended_claim)
        yield from (("ResourceClaim", f"{item.namespace}/{name}") for name in names if name)
        if item.membership:
            references = item.membership.group, item.membership.owner
    elif isinstance(item, Workload):
        references = (item.owner,)
    elif isinstance(item, VolumeClaim) and item.volume:
        yield "Volume", item.volume
    namespace = item.key.partition("/")[0]
    yield from ((each.collection, f"{namespace}/{each.name}") for each in references if each)
