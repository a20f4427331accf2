"""When waiting jobs are expected to start."""

from typing import Annotated, Literal

from pydantic import Field

from headrace_schemas.base import Amount, Model

MAX_FORECASTS_PER_EVENT = 500

NoBasis = Literal["UnknownRunTimes", "NeedsChange", "TooFarAhead"]


class Forecast(Model):
    """It has all three times, or else `no_basis`."""

    made_ms: Amount
    position: Amount | None = None
    """From 1, in its queue's serving order. Null once all its pods are nominated."""
    expected_ms: Amount | None = None
    """Its start if no other job arrives, and each runs as long as expected."""
    earliest_ms: Amount | None = None
    latest_ms: Amount | None = None
    """Four starts in five are meant to fall between these two."""
    no_basis: NoBasis | None = None
    blocker: str | None = None
    """With `UnknownRunTimes`, one of the pods whose end is unknown."""


class JobForecast(Model):
    job: str
    """As a decision's groups name it."""
    forecast: Forecast


class StartsForecast(Model):
    """New forecasts for these jobs. The others keep theirs. No decision depends on any."""

    type: Literal["StartsForecast"] = "StartsForecast"
    jobs: Annotated[tuple[JobForecast, ...], Field(max_length=MAX_FORECASTS_PER_EVENT)]

    @property
    def by_job(self) -> dict[str, Forecast]:
        return {each.job: each.forecast for each in self.jobs}
