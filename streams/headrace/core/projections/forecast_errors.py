"""How far past forecasts were from the starts that followed. Later ones take their range from it.

No decision reads any of this.
"""

from typing import NamedTuple

from headrace.core.projections.jobs import Job
from headrace_schemas.forecasts import Forecast

MAX_SAMPLES = 2_000
MAX_KEPT_OF_A_JOB = 16


class Sample(NamedTuple):
    """Two waits, from the moment of the forecast."""

    expected_ms: int
    actual_ms: int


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


def samples_of(job: Job, start_ms: int) -> list[Sample]:
    return [
        Sample(max(0, expected_ms - made_ms), max(0, start_ms - made_ms))
        for made_ms, expected_ms in job.past_forecasts or ()
    ]


def note_start(samples: list[Sample], job: Job, now_ms: int) -> None:
    samples += samples_of(job, now_ms)
    del samples[:-MAX_SAMPLES]
    job.forecast = job.past_forecasts = None
