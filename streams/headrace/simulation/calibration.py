"""The range around an expected start, from how wrong this cluster's earlier forecasts were.

Whatever the forward run leaves out, such as later jobs that overtake, shows in those errors.
"""

import math
from statistics import NormalDist

import numpy as np

from headrace.core.projections.forecast_errors import SLACK_MS, samples_of
from headrace.core.state import ClusterState

# The range leaves out a tenth of the starts on either side.
SHARES = (0.1, 0.9)
# With no history, the logarithm of a real wait over its forecast is taken to be like this: where
# jobs declare time limits, and where all run times are guessed.
PRIOR_WITH_LIMITS = NormalDist(math.log(1.15), 0.58)
PRIOR_WITHOUT_LIMITS = NormalDist(math.log(0.75), 0.87)
# It counts as so many periods of history, since one period's errors say little of the next's.
PRIOR_PERIODS = 20
PRIOR_SAMPLES = 25
# A past forecast counts half for each time that its wait was so much longer or shorter.
HALVING_FACTOR = 3
# Waits that differ by less than a step share their ratios.
STEPS_PER_HALVING = 4


class Calibration:
    def __init__(self, state: ClusterState, guessed: float) -> None:
        """`guessed` is the share of the jobs' expected run times that rest on no limit."""
        started = [(at, each) for at, kept in state.forecast_samples.items() for each in kept]
        # A job that still waits counts too, or only the quick ones would be learned from.
        jobs = (job for job in state.job_index.jobs.values() if job.is_waiting)
        samples = started + [sample for job in jobs for sample in samples_of(job, state.now_ms)]
        rows = [(at, each.expected_ms, each.ratio, each.forecasts) for at, each in samples]
        periods, expected_ms, ratios, forecasts = np.array(rows, np.float64).reshape(-1, 4).T
        period_of = np.unique(periods, return_inverse=True)[1]
        self._weights = forecasts / np.bincount(period_of, forecasts)[period_of]
        self._scales = np.log(expected_ms + SLACK_MS) / math.log(HALVING_FACTOR)
        ratios = np.concatenate([ratios, _prior_ratios(guessed)])
        is_final = np.ones(len(ratios), np.bool_)
        is_final[len(started) : len(samples)] = False
        self._order = np.lexsort((~is_final, ratios))
        self._ratios, self._is_final = ratios[self._order], is_final[self._order]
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
        learned = self._weights * 0.5 ** np.abs(self._scales - scale)
        prior = np.full(PRIOR_SAMPLES, PRIOR_PERIODS / PRIOR_SAMPLES)
        weights = np.concatenate([learned, prior])[self._order]
        at_least = np.cumsum(weights[::-1])[::-1]
        started = 1 - np.cumprod(1 - self._is_final * weights / at_least)
        low, high = self._ratios[np.minimum(np.searchsorted(started, SHARES), len(started) - 1)]
        return float(low), float(high)


def _prior_ratios(guessed: float) -> list[float]:
    """Each as likely as the next, and rounded so that a first range is in round figures."""
    ratios = []
    for share in ((n + 0.5) / PRIOR_SAMPLES for n in range(PRIOR_SAMPLES)):
        limited, unlimited = PRIOR_WITH_LIMITS.inv_cdf(share), PRIOR_WITHOUT_LIMITS.inv_cdf(share)
        ratios.append(round(math.exp(limited + guessed * (unlimited - limited)), 2))
    return ratios
