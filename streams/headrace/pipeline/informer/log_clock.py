"""Where log time comes from: it is set by the API server's clock, and runs on the monotonic one.

So it can be compared with the timestamps of objects, and no wall clock's jump reaches a timer.
"""

import asyncio
import time

import structlog

from headrace.clock import now_ms
from headrace.kube.discovery import Probe

TOLERANCE_MS = 2_000
# The API server's clock is followed once it has differed by the same amount for this long.
PATIENCE_S = 60
OWN_CLOCK_POLL_S = 1

logger = structlog.get_logger()


class LogClock:
    def __init__(self) -> None:
        self._zero_ms = 0
        self._difference: tuple[int, float] | None = None
        """By how much the API server's clock is ahead, and since when."""

    def now_ms(self) -> int:
        return self._zero_ms + round(time.monotonic() * 1000)

    def start(self, probe: Probe) -> int:
        """Return by how much the new time is ahead of this machine's clock."""
        own_ms = now_ms()
        true_ms = _best_guess(probe, own_ms)
        self._zero_ms += true_ms - self.now_ms()
        self._difference = None
        return true_ms - own_ms

    def compare(self, probe: Probe) -> int:
        """Return by how much the clock has been set, which is nearly always 0."""
        if _agrees(probe, self.now_ms()):
            self._difference = None
            return 0
        by_ms = _best_guess(probe, now_ms()) - self.now_ms()
        if not self._difference or abs(by_ms - self._difference[0]) > TOLERANCE_MS:
            self._difference = by_ms, time.monotonic()
            logger.warning("the API server's clock disagrees with log time", ahead_s=by_ms / 1000)
        if time.monotonic() - self._difference[1] < PATIENCE_S:
            return 0
        logger.warning("set log time to the API server's clock; timers go on", by_s=by_ms / 1000)
        self._zero_ms += by_ms
        self._difference = None
        return by_ms

    async def report_own_clock(self) -> None:
        told_ms = 0
        while True:
            ahead_ms = now_ms() - self.now_ms()
            if abs(ahead_ms - told_ms) > TOLERANCE_MS:
                told_ms = ahead_ms
                if abs(ahead_ms) > TOLERANCE_MS:
                    logger.warning(
                        "this machine's clock disagrees with log time, and is ignored",
                        ahead_s=ahead_ms / 1000,
                    )
                else:
                    logger.info("this machine's clock agrees with log time again")
            await asyncio.sleep(OWN_CLOCK_POLL_S)


def _agrees(probe: Probe, time_ms: int) -> bool:
    return probe.earliest_ms - TOLERANCE_MS <= time_ms <= probe.latest_ms + TOLERANCE_MS


def _best_guess(probe: Probe, own_ms: int) -> int:
    """Our own clock is the finer one, so it is taken if it is about right."""
    return own_ms if _agrees(probe, own_ms) else probe.earliest_ms + 500
