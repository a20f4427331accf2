"""The range around an expected start, from how wrong this cluster's earlier forecasts were.

Whatever the forward run leaves out, such as later jobs that overtake, shows in those errors.
"""

import math

import numpy as np

from headrace.core.projections.forecast_errors import samples_of
from headrace.core.state import ClusterState

# The range leaves out a tenth of the starts on either side.
SHARES = (0.1, 0.9)
# Added to both waits before one is divided by the other, so that a minute for a second is no miss.
SLACK_MS = 10 * 60_000
# With no history the range is from the first of these to the last. Each counts as one sample.
FIRST_RATIOS = np.geomspace(0.5, 2.5, 9)
# A past forecast counts half for each time that its wait was so much longer or shorter.
HALVING_FACTOR = 3
# Waits that differ by less than a step share their ratios.
STEPS_PER_HALVING = 4


class Calibration:
    def __init__(self, state: ClusterState) -> None:
        """A job that still waits counts too, or only the quick ones would be learned from."""
        jobs = (job for job in state.job_index.jobs.values() if job.is_waiting)
        unfinished = [sample for job in jobs for sample in samples_of(job, state.now_ms)]
        waits_ms = np.array([*state.forecast_samples, *unfinished], np.float64).reshape(-1, 2)
        expected, actual = (waits_ms + SLACK_MS).T
        ratios = np.concatenate([actual / expected, FIRST_RATIOS])
        is_final = np.ones(len(ratios), np.bool_)
        is_final[len(state.forecast_samples) : len(expected)] = False
        self._order = np.lexsort((~is_final, ratios))
        self._ratios, self._is_final = ratios[self._order], is_final[self._order]
        self._scales = np.log(expected) / math.log(HALVING_FACTOR)
        self._by_step: dict[int, tuple[float, float]] = {}

    def range_ms(self, wait_ms: int) -> tuple[int, int]:
        """The shortest and the longest wait to expect. It always holds the expected one."""
        step = round(math.log(wait_ms + SLACK_MS, HALVING_FACTOR) * STEPS_PER_HALVING)
        if step not in self._by_step:
            self._by_step[step] = self._quantiles(step / STEPS_PER_HALVING)
        low, high = (round(r * (wait_ms + SLACK_MS)) - SLACK_MS for r in self._by_step[step])
        return max(0, min(low, wait_ms)), max(high, wait_ms)

    def _quantiles(self, scale: float) -> tuple[float, float]:
        """By the Kaplan-Meier estimate: a wait that goes on hands its weight to the longer ones."""
        nearness = 0.5 ** np.abs(self._scales - scale)
        weights = np.concatenate([nearness, np.ones(len(FIRST_RATIOS))])[self._order]
        at_least = np.cumsum(weights[::-1])[::-1]
        started = 1 - np.cumprod(1 - self._is_final * weights / at_least)
        low, high = self._ratios[np.minimum(np.searchsorted(started, SHARES), len(started) - 1)]
        return float(low), float(high)
