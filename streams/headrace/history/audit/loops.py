"""Evictions that lead in a circle."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from headrace.history.audit.accounts import Moment
from headrace.history.audit.findings import Finding

# The scheduler itself stops a job at its second comeback. Races can add to that.
MAX_COMEBACKS = 4
MAX_EVICTIONS_FOR_ONE_POD = 4
# A workload that has gone unevicted for this long starts afresh.
TRUCE_MS = 10 * 60_000


@dataclass(slots=True)
class _Record:
    first_offset: int
    last_ms: int
    beaten: bool = True
    """It has been evicted since it last evicted anybody."""
    comebacks: int = 0
    restarted: bool = True
    """It has been bound since it was last evicted."""
    evicted_for: str = ""
    repeats: int = 0


class Loops:
    """Workloads go by their lineage, which a pod shares with its replacement."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, _Record] = OrderedDict()

    def note_bind(self, lineage: str) -> None:
        if record := self._records.get(lineage):
            record.restarted = True

    def note_loss(self, now: Moment, lineage: str, pod: str, cause: str) -> Iterator[Finding]:
        """`cause` is the same for evictions that make room for the very same pod."""
        self._forget_old(now)
        record = self._records.setdefault(lineage, _Record(now.offset, now.time_ms))
        self._records.move_to_end(lineage)
        record.beaten, record.last_ms = True, now.time_ms
        if record.restarted:
            record.repeats = record.repeats + 1 if record.evicted_for == cause else 1
            record.restarted, record.evicted_for = False, cause
            if record.repeats == MAX_EVICTIONS_FOR_ONE_POD + 1:
                what = "been bound and then evicted for the same cause"
                yield _loop(now, pod, what, record.repeats, record)

    def note_win(self, now: Moment, lineage: str, job: str) -> Iterator[Finding]:
        self._forget_old(now)
        if (record := self._records.get(lineage)) and record.beaten:
            record.beaten = False
            record.comebacks += 1
            if record.comebacks == MAX_COMEBACKS + 1:
                what = "been evicted and then evicted others"
                yield _loop(now, job, what, record.comebacks, record)

    def _forget_old(self, now: Moment) -> None:
        records = self._records
        while records and next(iter(records.values())).last_ms + TRUCE_MS <= now.time_ms:
            records.popitem(last=False)


def _loop(now: Moment, subject: str, what: str, rounds: int, record: _Record) -> Finding:
    message = f"Its workload has {what} {rounds} times since offset {record.first_offset}"
    figures = {"rounds": rounds, "first": record.first_offset}
    return Finding(now.offset, "EvictionLoop", subject, message, figures)
