"""The GPU time that each queue has used in the present day, week, month, quarter and year.

It is kept for every queue, so that a budget made in the middle of a period counts all of it. A pod
counts from its bind until it is gone, as in the audit's GPU-hours.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np

from headrace.core.ledger.resources import tally
from headrace.core.projections.queue_policies import ancestry
from headrace_schemas.queues import Budget, Period, Queue, QueuePolicy

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
# An informer writes each minute, so a longer leap is an outage, or a clock that was wrong.
LEAP_MS = 3 * 60_000
SETTLE_MS = 60_000
# The period before stays too, in case the clock is set back into it.
KEPT_PERIODS = 2

_PERIODS: tuple[Period, ...] = get_args(Period)
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
# Day 0 was a Thursday.
_DAYS_SINCE_MONDAY = 3


def period_around(period: Period, time_ms: int) -> tuple[int, int]:
    """When it begins, and when the next one does."""
    first, following = _days_around(period, time_ms // DAY_MS)
    return first * DAY_MS, following * DAY_MS


@lru_cache
def _days_around(period: Period, day: int) -> tuple[int, int]:
    if period == "day":
        return day, day + 1
    if period == "week":
        monday = day - (day + _DAYS_SINCE_MONDAY) % 7
        return monday, monday + 7
    month, length = int(np.array(day, "M8[D]").astype("M8[M]").astype(int)), _MONTHS[period]
    month -= month % length
    first, following = np.array([month, month + length], "M8[M]").astype("M8[D]").astype(int)
    return int(first), int(following)


def day_of(time_ms: int) -> str:
    return str(np.datetime64(time_ms // DAY_MS, "D"))


class Leap(NamedTuple):
    from_ms: int
    to_ms: int
    milli: dict[str, int]
    """By queue, the GPUs that it was charged at."""


@dataclass(slots=True)
class Spending:
    """GPU time is in thousandths of a GPU times milliseconds."""

    by_period: dict[Period, dict[int, dict[str, int]]] = field(default_factory=dict)
    """By the period's start, and then by queue, with the queues that were below it at the time."""
    milli: dict[str, int] = field(default_factory=dict)
    """By queue, the GPUs that its own pods have now."""
    offsets: dict[str, int] = field(default_factory=dict)
    """With `milli` times the time since `settled_ms`, what a queue's own pods have used since."""
    settled_ms: int = 0
    due_ms: int = 0
    """When to settle next."""
    last_leap: Leap | None = None
    exhausted: tuple[str, ...] = ()
    """The queues that have spent their budgets."""

    def in_order(self) -> "Spending":
        """These take their order from the jobs', and a restored state has another."""
        milli, offsets = (dict(sorted(each.items())) for each in (self.milli, self.offsets))
        return replace(self, milli=milli, offsets=offsets)

    def spent(self, queue: str, budget: Budget) -> int:
        start_ms, _ = period_around(budget.per, self.settled_ms)
        return self.by_period.get(budget.per, {}).get(start_ms, {}).get(queue, 0)

    def settle(self, now_ms: int, queues: Mapping[str, Queue]) -> None:
        """Enter what has been used since the last time. No `milli` has changed since midnight."""
        since_ms, self.settled_ms = self.settled_ms, now_ms
        offsets, self.offsets = self.offsets, {}
        if now_ms == since_ms or not (offsets or self.milli):
            return
        milli, offsets = _with_ancestors(self.milli, queues), _with_ancestors(offsets, queues)
        if now_ms - since_ms > LEAP_MS:
            self.last_leap = Leap(since_ms, now_ms, milli)
        for period in _PERIODS:
            (start_ms, end_ms), (new_ms, _) = (period_around(period, t) for t in (since_ms, now_ms))
            self._enter(period, start_ms, milli, min(now_ms, end_ms) - since_ms)
            self._enter(period, start_ms, offsets, 1)
            if new_ms != start_ms:
                self._enter(period, new_ms, milli, now_ms - new_ms)

    def judge(self, policies: Iterable[QueuePolicy]) -> bool:
        """Call after settling. Return whether `exhausted` has changed."""
        budgets = {policy.name: policy.budget for policy in policies if policy.budget}
        _, midnight_ms = period_around("day", self.settled_ms)
        self.due_ms = min(self.settled_ms + (1 if budgets else SETTLE_MS), midnight_ms)
        before = self.exhausted
        self.exhausted = tuple(
            name
            for name, budget in sorted(budgets.items())
            if self.spent(name, budget) >= budget.gpu_hours_milli * HOUR_MS
        )
        return self.exhausted != before

    def next_changes_ms(
        self, policies: Iterable[QueuePolicy], queues: Mapping[str, Queue]
    ) -> Iterator[int]:
        """Call after settling. When each budget is renewed, or else runs out at today's rate."""
        milli = _with_ancestors(self.milli, queues)
        for name, budget in ((policy.name, policy.budget) for policy in policies if policy.budget):
            if (left := budget.gpu_hours_milli * HOUR_MS - self.spent(name, budget)) <= 0:
                yield period_around(budget.per, self.settled_ms)[1]
            elif rate := milli.get(name):
                yield self.settled_ms - -left // rate

    def set_clock(self, by_ms: int) -> None:
        """Call after settling. If it is set back into a leap, that much of it never passed."""
        from_ms, leap = self.settled_ms, self.last_leap
        to_ms = self.settled_ms = self.due_ms = from_ms + by_ms
        for period, starts in self.by_period.items():
            for start_ms in [each for each in starts if each > to_ms]:
                del starts[start_ms]
            if leap and by_ms < 0 and leap.from_ms <= to_ms < leap.to_ms:
                start_ms, end_ms = period_around(period, to_ms)
                unpassed_ms = min(min(from_ms, end_ms) - to_ms, leap.to_ms - leap.from_ms)
                if start_ms in starts:
                    self._enter(period, start_ms, leap.milli, -unpassed_ms)
        self.last_leap = None

    def count_earlier(
        self, queue: str, milli: int, since_ms: int, queues: Mapping[str, Queue]
    ) -> None:
        """For a pod that has run since before the log began."""
        for period in _PERIODS:
            start_ms, _ = period_around(period, self.settled_ms)
            used_ms = max(0, self.settled_ms - max(since_ms, start_ms))
            self._enter(period, start_ms, _with_ancestors({queue: milli}, queues), used_ms)

    def _enter(self, period: Period, start_ms: int, amounts: dict[str, int], times: int) -> None:
        starts = self.by_period.setdefault(period, {})
        totals = starts.setdefault(start_ms, {})
        for queue, amount in amounts.items():
            totals[queue] = max(0, totals.get(queue, 0) + amount * times)
        for old_ms in sorted(starts)[:-KEPT_PERIODS]:
            del starts[old_ms]


def _with_ancestors(amounts: dict[str, int], queues: Mapping[str, Queue]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for queue, amount in sorted(amounts.items()):
        for name in ancestry(queues, queue):
            tally(totals, name, amount)
    return totals
