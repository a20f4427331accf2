"""GPU-hours by queue: each pod's cost, from its bind until it has ended or gone."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from headrace.history.audit.accounts import Tenant
from headrace.history.audit.books import Books
from headrace.history.audit.clerk import Clerk
from headrace.history.audit.findings import Report
from headrace.history.audit.periods import OnProgress, Period, Selection, hear_out
from headrace.history.audit.witness import witness_at
from headrace.log.interface import Log
from headrace_schemas.devices import WHOLE_CARD_MILLI

HOUR_MS = 3_600_000
# An informer writes each minute, so a longer leap is an outage, or a clock that jumped.
LEAP_MS = 2 * 60_000


class QueueHours(NamedTuple):
    queue: str
    parent: str | None
    gpu_hours: float
    """Of the pods that name this very queue, so the rows add up to the total."""


@dataclass(frozen=True, slots=True)
class GpuHours:
    since_ms: int | None
    until_ms: int | None
    """Both are None if the log has no time in the period."""
    queues: list[QueueHours]


class _Leap(NamedTuple):
    from_ms: int
    to_ms: int
    milli: Counter[str]


class _Meter:
    """A cost that begins at one time counts until the end, and one that stops counts against it."""

    def __init__(self, selection: Selection, since_ms: int | None) -> None:
        self._selection, self._since_ms = selection, since_ms or 0
        self.books = Books(self._note)
        self._milli = Counter[str]()
        self._milli_ms = Counter[str]()
        self._leaps: list[_Leap] = []

    def note_time(self, from_ms: int, to_ms: int, passed_ms: int) -> None:
        """If log time is set back into a leap, then that much of the leap never passed."""
        if passed_ms > LEAP_MS:
            self._leaps.append(_Leap(from_ms, from_ms + passed_ms, self._milli.copy()))
        while to_ms < from_ms and self._leaps and to_ms < self._leaps[-1].to_ms:
            leap = self._leaps.pop()
            if leap.from_ms <= to_ms:
                for name, milli in leap.milli.items():
                    self._milli_ms[name] -= milli * min(from_ms - to_ms, leap.to_ms - leap.from_ms)

    def _note(self, tenant: Tenant, sign: int) -> None:
        job, seat, footprint = tenant.job, tenant.seat, tenant.footprint
        if job and seat and footprint and self._selection.has_place(tenant.key, seat.node):
            milli = sign * footprint.cost[0]
            self._milli[job.terms.queue] += milli
            self._milli_ms[job.terms.queue] -= milli * max(self.books.now.time_ms, self._since_ms)

    def read(self, until_ms: int) -> list[QueueHours]:
        declared, rows = self.books.queues.declared, []
        for name in sorted(self._milli.keys() | declared.keys()):
            if self._selection.has_queue(declared, name):
                milli_ms = self._milli_ms[name] + self._milli[name] * max(until_ms, self._since_ms)
                hours = round(milli_ms / (WHOLE_CARD_MILLI * HOUR_MS), 6)
                rows.append(
                    QueueHours(name, declared[name].parent if name in declared else None, hours)
                )
        return rows


async def gpu_hours(
    log: Log, period: Period, selection: Selection, on_progress: OnProgress
) -> GpuHours:
    witness = await witness_at(log, period.since, on_progress)
    since_ms = (period.since_ms or witness.now_ms) if witness.has_time else None
    now_ms, stepped_ms = witness.now_ms, witness.now_ms - witness.steady_ms
    # The meter goes by steady time, which no step of the clock moves.
    start_ms = since_ms and since_ms - stepped_ms
    meter = _Meter(selection, start_ms)
    clerk = Clerk(meter.books, witness, Report())
    async for offset, folded in hear_out(log, witness, period, on_progress):
        meter.note_time(now_ms, witness.now_ms, witness.steady_ms - meter.books.now.time_ms)
        now_ms, stepped_ms = witness.now_ms, witness.now_ms - witness.steady_ms
        clerk.enter(offset, folded)
        if since_ms is None and witness.has_time:
            since_ms, start_ms = witness.now_ms, witness.steady_ms
    until_ms = witness.now_ms if period.until_ms is None else min(witness.now_ms, period.until_ms)
    end_ms = min(until_ms - stepped_ms, witness.steady_ms)
    if since_ms is None or start_ms is None or start_ms > end_ms:
        return GpuHours(None, None, [])
    if since_ms > until_ms:
        since_ms = until_ms - (end_ms - start_ms)
    return GpuHours(since_ms, until_ms, meter.read(end_ms))
