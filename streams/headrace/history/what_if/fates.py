"""Following each recorded pod, through its evictions and replacements, to its end."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from headrace.history.what_if.lives import Ending, Life
from headrace.history.what_if.script import Aftermath, Fate, Script, Sequel
from headrace_schemas.objects import Pod

# From when an evicted pod is gone. A Job's controller backs off for up to ten minutes.
REPLACEMENT_WINDOW_MS = 15 * 60_000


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
