"""How far past forecasts were from the starts that followed. Later ones take their range from it.

No decision reads any of this.
"""

from collections.abc import Iterator
from typing import NamedTuple

from headrace.core.projections.jobs import Job
from headrace_schemas.forecasts import Forecast

# Forecasts that are made in one period rest on the same guesses, and so are wrong together.
PERIOD_MS = 6 * 3_600_000
MAX_PERIODS = 120
MAX_SAMPLES_OF_A_PERIOD = 32
MAX_KEPT_OF_A_JOB = 16
# Added to both waits before one is divided by the other, so that a minute for a second is no miss.
SLACK_MS = 10 * 60_000


class Sample(NamedTuple):
    """Two waits, from the moment of the forecast."""

    expected_ms: int
    actual_ms: int
    forecasts: int = 1
    """How many it is the mean of."""

    @property
    def ratio(self) -> float:
        return (self.actual_ms + SLACK_MS) / (self.expected_ms + SLACK_MS)


ByPeriod = dict[int, tuple[Sample, ...]]


def note_forecast(job: Job, forecast: Forecast) -> None:
    """The first is kept for learning, and then one each time that the job's wait has doubled."""
    # It may have started, or been made anew, while the forecast was on its way.
    if not job.is_waiting or job.seen_ms > forecast.made_ms:
        return
    job.forecast, kept = forecast, job.past_forecasts or ()
    if forecast.expected_ms is None or len(kept) >= MAX_KEPT_OF_A_JOB:
        return
    if not kept or forecast.made_ms - job.seen_ms >= 2 * (kept[-1][0] - job.seen_ms):
        job.past_forecasts = (*kept, (forecast.made_ms, forecast.expected_ms))


def samples_of(job: Job, start_ms: int) -> Iterator[tuple[int, Sample]]:
    """Each with its period."""
    for made_ms, expected_ms in job.past_forecasts or ():
        waits_ms = max(0, expected_ms - made_ms), max(0, start_ms - made_ms)
        yield made_ms // PERIOD_MS, Sample(*waits_ms)


def note_start(samples: ByPeriod, job: Job, now_ms: int) -> None:
    for period, sample in samples_of(job, now_ms):
        samples[period] = with_sample(samples.get(period, ()), sample)
    while len(samples) > MAX_PERIODS:
        del samples[next(iter(samples))]
    job.forecast = job.past_forecasts = None


def with_sample(samples: tuple[Sample, ...], new: Sample) -> tuple[Sample, ...]:
    """By ratio. Past the limit, the two neighbours that stand for the fewest become one."""
    row = sorted((*samples, new), key=lambda sample: sample.ratio)
    if len(row) > MAX_SAMPLES_OF_A_PERIOD:
        at = min(range(len(row) - 1), key=lambda i: row[i].forecasts + row[i + 1].forecasts)
        pair = row[at : at + 2]
        forecasts = sum(each.forecasts for each in pair)
        expected_ms = sum(each.expected_ms * each.forecasts for each in pair) // forecasts
        actual_ms = sum(each.actual_ms * each.forecasts for each in pair) // forecasts
        row[at : at + 2] = [Sample(expected_ms, actual_ms, forecasts)]
    return tuple(row)
