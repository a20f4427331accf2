"""Which job a NextJob puts first."""

from collections.abc import Mapping

from headrace_schemas.reservations import NextJob

# A job and its NextJob may be applied together, and a controller then takes a moment.
MAX_LATER_MS = 60_000


def next_job_for(next_jobs: Mapping[str, NextJob], names: Mapping[str, int]) -> NextJob | None:
    """Of a job with these names, each with the time at which it came to have it.

    Never for a later job of the same name, or its author could be first again and again.
    """
    naming = (
        each
        for each in next_jobs.values()
        if each.job in names and names[each.job] <= each.created_ms + MAX_LATER_MS
    )
    return min(naming, key=lambda each: (each.created_ms, each.name), default=None)
