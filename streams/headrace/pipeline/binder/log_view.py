"""The binder's view of the log: the state as of a moment ago, and the log's time now."""

import asyncio
import math
import time
from collections.abc import Awaitable, Hashable

import structlog

from headrace.clock import now_ms
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.state import ClusterState
from headrace.log.interface import Log, MissingRecordError
from headrace.pipeline.concurrency import until_first_ends
from headrace.pipeline.follower import Follower
from headrace.pipeline.health import HEALTH
from headrace.pipeline.settings import Role

# The commands of this long share one question to the log.
FRESH_S = 0.1
# An answer that took longer is itself old: the process may have been paused meanwhile.
SLOW_POLL_S = 0.5
IDLE_POLL_S = 1.0
# After this much silence the informer may have died, with nothing in the log to say so.
TRUSTED_SILENCE_MS = 5_000
NOTABLE_SKEW_MS = 30_000
# A batch is this much older than its landing at most, unless something held it up.
USUAL_LAG_MS = 2_000
# A lag that lasts longer is the log's own, and the estimate gives way to it.
LASTING_LAG_MS = 30_000

logger = structlog.get_logger()


class LogTimeEstimate:
    """The log's time, run on by the monotonic clock since the informer last told it."""

    def __init__(self) -> None:
        self.has_ticked = False
        """Until the log's time is seen to move, nothing says how long ago it last did."""
        self._logged_ms: int | None = None
        self._source: Hashable = None
        self._log_id, self._stepped_ms = "", 0
        self._ahead_ms = -math.inf
        self._behind_since_ms = math.inf

    def read(self, state: ClusterState, polled_s: float | None) -> int:
        """A time that is new was logged between the last poll, at `polled_s`, and now."""
        monotonic_ms = time.monotonic() * 1000
        if state.now_ms != self._logged_ms:
            earliest_ms = monotonic_ms if polled_s is None else polled_s * 1000
            if state.chain.log_id == self._log_id:
                self._ahead_ms += min(0, state.stepped_ms - self._stepped_ms)
            self._log_id, self._stepped_ms = state.chain.log_id, state.stepped_ms
            # The old estimate stands if it can: a binder that was paused reads old records late.
            self._ahead_ms = max(self._ahead_ms, state.now_ms - monotonic_ms)
            self._go_back_to(state.now_ms - earliest_ms, state, monotonic_ms)
            self._logged_ms, self.has_ticked = state.now_ms, polled_s is not None
        return round(monotonic_ms + self._ahead_ms)

    def _go_back_to(self, most_ms: float, state: ClusterState, monotonic_ms: float) -> None:
        """Only if the log's time was set or stays behind: a batch that was held up is old too."""
        source = state.chain.log_id, state.chain.informer.epoch, state.stepped_ms
        behind_since_ms = min(self._behind_since_ms, monotonic_ms)
        if source != self._source or monotonic_ms - behind_since_ms > LASTING_LAG_MS:
            self._ahead_ms = min(self._ahead_ms, most_ms)
        self._source = source
        is_behind = most_ms < self._ahead_ms - USUAL_LAG_MS
        self._behind_since_ms = behind_since_ms if is_behind else math.inf


class LogView:
    def __init__(self, log: Log, shared: Awaitable[Follower] | None = None) -> None:
        """It folds the log itself, unless an allocator in this process has a follower to share."""
        self._log, self._shared = log, shared
        self._follower = Follower(log)
        self._has_follower = asyncio.Event()
        self._clock = LogTimeEstimate()
        self._polling = asyncio.Lock()
        self._polled_s: float | None = None
        """Every record that was in the log at this moment has been folded."""
        self._reported_skew_ms = 0
        self.withdrawals = Withdrawals(self.state)

    @property
    def state(self) -> ClusterState:
        return self._follower.state

    def now_ms(self) -> int:
        return self._clock.read(self.state, self._polled_s)

    @property
    def is_live(self) -> bool:
        """Whether an informer is known to have been keeping the log current a moment ago."""
        silence_ms = self.now_ms() - self.state.now_ms
        return self.state.current and self._clock.has_ticked and silence_ms <= TRUSTED_SILENCE_MS

    async def run(self) -> None:
        if self._shared:
            self._follower, loops = await asyncio.shield(self._shared), []
        else:
            await self._follower.resume()
            await self._follower.catch_up()
            HEALTH.followers[Role.BINDER, self._log.name] = self._follower
            # So that a poll seldom has anything to read.
            loops = [self._follower.follow()]
        self._has_follower.set()
        await until_first_ends(self._keep_polling(), *loops)

    async def refresh(self, seq: int = 0, max_age_s: float = FRESH_S) -> None:
        """Fold all that was in the log a moment ago, and at least the decision `seq`."""
        asked_s = time.monotonic()

        def is_fresh(time_s: float | None) -> bool:
            since_s = asked_s - max_age_s if self.state.chain.seq >= seq else asked_s
            return time_s is not None and time_s > since_s

        if not is_fresh(self._polled_s) and is_fresh(self._follower.complete_at_s):
            self._note_complete(self._follower.complete_at_s)
        if not is_fresh(self._polled_s):
            await self._has_follower.wait()
            async with self._polling:
                if not is_fresh(self._polled_s) and await self._poll() > SLOW_POLL_S:
                    await self._poll()

    async def _poll(self) -> float:
        """Return how long it took."""
        began_s, applied = time.monotonic(), self._follower.applied
        if (end := await self._log.history.end()) <= applied:
            raise MissingRecordError(
                f"the log of the pool {self._log.name} has {end} records, and had {applied + 1}",
                "`headrace run` rebuilds the state from the cluster.",
            )
        await self._follower.reach(end - 1)
        self._note_complete(began_s)
        return time.monotonic() - began_s

    def _note_complete(self, time_s: float) -> None:
        # Before the poll counts, since a new time may have been logged before it began.
        self.withdrawals = Withdrawals(self.state, self.now_ms(), self.withdrawals)
        self._polled_s = time_s

    async def _keep_polling(self) -> None:
        while True:
            await self.refresh()
            self._warn_of_skew()
            await asyncio.sleep(IDLE_POLL_S)

    def _warn_of_skew(self) -> None:
        skew_ms = now_ms() - self.now_ms()
        if self.is_live and abs(skew_ms - self._reported_skew_ms) > NOTABLE_SKEW_MS:
            if abs(skew_ms) > NOTABLE_SKEW_MS:
                self._reported_skew_ms, side = skew_ms, "ahead of" if skew_ms > 0 else "behind"
                logger.warning(
                    f"the binder's clock is {abs(skew_ms) // 1000} s {side} the log's time; "
                    "commands go by the log's",
                    pool=self._log.name,
                )
            else:
                self._reported_skew_ms = 0
                logger.info("the binder's clock agrees with the log's again", pool=self._log.name)
