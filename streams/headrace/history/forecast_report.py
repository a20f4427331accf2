"""How right forecasts were, beside two simpler guesses."""

from array import array
from collections import defaultdict, deque
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.core.fork import fork
from headrace.core.ledger.fold import Folded
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace.log.cursor import Cursor, Moment, OnProgress, refuse_fresh_start, state_at
from headrace.log.interface import Log
from headrace.log.snapshots import Start, origin
from headrace.simulation.cluster import OWNER
from headrace.simulation.forecasts import forecast
from headrace.simulation.runs import percent, percentile
from headrace_schemas.commands import BindPod, Command, ReportPending
from headrace_schemas.forecasts import Forecast, StartsForecast
from headrace_schemas.records import EventBatch

# Of a queue, for its recent mean wait.
RECENT_STARTS = 100
LONG_WAIT_MS = 3_600_000
# No forecast is given more exactly.
TOLERANCE_MS = 60_000
SIMULATED_EVERY = 25


@dataclass(frozen=True, slots=True)
class Accuracy:
    forecasts: int
    in_range_percent: float | None
    early_percent: float | None
    """The job started before the range."""
    late_percent: float | None
    median_error_s: float | None
    median_range_s: float | None
    recent_mean_error_s: float | None
    """The median error of guessing that a job waits as long as its queue's last ones did."""
    limits_alone_error_s: float | None
    """That of the engine with nothing learned, where it gave a start. Only if recomputed."""


@dataclass(frozen=True, slots=True)
class Report:
    recomputed_every: int | None
    """None if these are the forecasts that the log holds."""
    rounds: int
    jobs_started_at_once: int
    """They had no forecast, and are in none of the figures."""
    jobs_that_waited: int
    no_basis: dict[str, int]
    """Forecasts that gave no start, by their reason."""
    unresolved: int
    """Forecasts for jobs that were deleted first, or still wait."""
    overdue: int
    """Those of them whose range has passed while the job still waits."""
    first: Accuracy
    """Of each job's first forecast."""
    every: Accuracy
    long_waits: Accuracy
    """Of the forecasts after which the job waited for an hour or more."""
    queues: dict[str, Accuracy]
    """Of each job's first forecast."""


class _Told(NamedTuple):
    forecast: Forecast
    by_recent_mean_ms: int
    by_limits_ms: int | None


def _lengths() -> "array[int]":
    return array("q")


@dataclass(slots=True)
class _Tally:
    early: int = 0
    late: int = 0
    errors_ms: "array[int]" = field(default_factory=_lengths)
    ranges_ms: "array[int]" = field(default_factory=_lengths)
    recent_mean_errors_ms: "array[int]" = field(default_factory=_lengths)
    limit_errors_ms: "array[int]" = field(default_factory=_lengths)

    def add(self, told: _Told, start_ms: int) -> None:
        found = told.forecast
        earliest_ms, latest_ms = found.earliest_ms or 0, found.latest_ms or 0
        self.early += start_ms < earliest_ms - TOLERANCE_MS
        self.late += start_ms > latest_ms + TOLERANCE_MS
        self.errors_ms.append(abs(start_ms - (found.expected_ms or 0)))
        self.ranges_ms.append(latest_ms - earliest_ms)
        self.recent_mean_errors_ms.append(abs(start_ms - told.by_recent_mean_ms))
        if told.by_limits_ms is not None:
            self.limit_errors_ms.append(abs(start_ms - told.by_limits_ms))

    def accuracy(self) -> Accuracy:
        count = len(self.errors_ms)

        def share(part: int) -> float | None:
            return round(percent(part, count), 1) if count else None

        def median_s(lengths_ms: "array[int]") -> float | None:
            return None if (ms := percentile(list(lengths_ms), 50)) is None else ms / 1000

        return Accuracy(
            forecasts=count,
            in_range_percent=share(count - self.early - self.late),
            early_percent=share(self.early),
            late_percent=share(self.late),
            median_error_s=median_s(self.errors_ms),
            median_range_s=median_s(self.ranges_ms),
            recent_mean_error_s=median_s(self.recent_mean_errors_ms),
            limits_alone_error_s=median_s(self.limit_errors_ms),
        )


async def report(log: Log, since: Moment, every: int | None, on_progress: OnProgress) -> Report:
    """With `every`, forecasts are made again, each time that so many more jobs have had to wait."""
    state = (await origin(log)).state if since is None else await state_at(log, since)
    end = await log.history.end()
    judge = Judge(state, every)
    cursor = Cursor(log, Start(state), refuse_fresh_start)
    async with aclosing(cursor.read(end, on_progress)) as records:
        async for _, folded in records:
            judge.read(folded)
    return judge.close()


class Judge:
    """Give it every record, just after the state has folded it."""

    def __init__(self, state: ClusterState, every: int | None) -> None:
        self._state, self._every = state, every
        self._waiting: dict[Job, list[_Told]] = {}
        self._recent_ms = defaultdict[str, deque[int]](lambda: deque(maxlen=RECENT_STARTS))
        self._first, self._all, self._long = _Tally(), _Tally(), _Tally()
        self._queues = defaultdict[str, _Tally](_Tally)
        self._no_basis = defaultdict[str, int](int)
        self._rounds = self._at_once = self._waited = self._newly_waiting = self._left = 0

    def read(self, folded: Folded) -> None:
        state, record = self._state, folded.record
        if self._every is None and isinstance(record, EventBatch) and not folded.rejection:
            for event in record.events:
                if isinstance(event, StartsForecast):
                    self._note(event.by_job, {})
        self._follow(folded.commands)
        # A simulated trace has logged none.
        is_unlogged = state.chain.informer.owner == OWNER and not self._rounds
        if self._every is None and is_unlogged and self._newly_waiting >= SIMULATED_EVERY:
            self._every = SIMULATED_EVERY
        if self._every and self._newly_waiting >= self._every:
            self._recompute()

    def _follow(self, commands: tuple[Command, ...]) -> None:
        started: dict[Job, None] = {}
        for command in commands:
            if isinstance(command, BindPod | ReportPending) and (job := self._job_of(command.pod)):
                if isinstance(command, BindPod):
                    started[job] = None
                elif job not in self._waiting:
                    self._waiting[job] = []
                    self._newly_waiting += 1
        for job in started:
            self._start(job)

    def close(self) -> Report:
        self._forget_deleted()
        open_ = [told.forecast for each in self._waiting.values() for told in each]
        return Report(
            recomputed_every=self._every,
            rounds=self._rounds,
            jobs_started_at_once=self._at_once,
            jobs_that_waited=self._waited,
            no_basis=dict(sorted(self._no_basis.items())),
            unresolved=self._left + len(open_),
            overdue=sum((each.latest_ms or 0) < self._state.now_ms for each in open_),
            first=self._first.accuracy(),
            every=self._all.accuracy(),
            long_waits=self._long.accuracy(),
            queues={name: tally.accuracy() for name, tally in sorted(self._queues.items())},
        )

    def _job_of(self, key: str) -> Job | None:
        pod = self._state.pods.get(key)
        return pod.job if pod else None

    def _recompute(self) -> None:
        state, self._newly_waiting = self._state, 0
        made = forecast(fork(state)).jobs
        # As a binder would have logged them, so that later ones learn from these.
        state.on_forecasts(made)
        self._note(made, forecast(fork(state), limits_alone=True).jobs)

    def _note(self, made: dict[str, Forecast], by_limits: dict[str, Forecast]) -> None:
        self._rounds += 1
        self._forget_deleted()
        for name, found in made.items():
            job = self._state.job_index.jobs.get(name)
            # The job may have started while the forecast was on its way.
            if job is None or job.forecast is not found:
                continue
            if found.no_basis:
                self._no_basis[found.no_basis] += 1
                continue
            recent_ms = self._recent_ms[job.spec.queue]
            guess_ms = max(found.made_ms, job.seen_ms + sum(recent_ms) // max(1, len(recent_ms)))
            limits_ms = by_limits[name].expected_ms if name in by_limits else None
            self._waiting.setdefault(job, []).append(_Told(found, guess_ms, limits_ms))

    def _start(self, job: Job) -> None:
        now_ms, had_waited = self._state.now_ms, job in self._waiting
        if job.started_ms == now_ms:
            self._recent_ms[job.spec.queue].append(now_ms - job.seen_ms)
            self._waited += had_waited
            self._at_once += not had_waited
        for number, told in enumerate(self._waiting.pop(job, ())):
            tallies = [self._all]
            tallies += () if number else (self._first, self._queues[job.spec.queue])
            tallies += [self._long] if now_ms - told.forecast.made_ms >= LONG_WAIT_MS else []
            for tally in tallies:
                tally.add(told, now_ms)

    def _forget_deleted(self) -> None:
        jobs = self._state.job_index.jobs
        for job in [job for job in self._waiting if jobs.get(job.spec.id) is not job]:
            self._left += len(self._waiting.pop(job))
