"""What a rerun needs of a log: all that no decision caused, and how long each pod ran.

A rerun may start a pod long before the record did, so it must know the pod's end in advance. The
script therefore waits in temporary files, and memory holds 16 bytes for each pod that has gone.
"""

import os
import pickle
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median_low
from typing import IO, NamedTuple

from headrace.history.what_if.lives import Ending
from headrace_schemas.events import Event
from headrace_schemas.objects import Pod

# Kubernetes' default, for a log without evictions.
DEFAULT_GRACE_MS = 30_000
# A pod that left at once could be evicted and come back for ever, without time passing.
MIN_GRACE_MS = 1_000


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
