"""Long work that must not hold up the scheduling in the same process."""

import asyncio
import time
from contextlib import suppress

from headrace.pipeline.lanes import Lanes

SLICE_S = 0.003
# A pod's way to its bind takes many turns of the loop, so one turn between slices is too little.
REST_S = 0.001
MAX_DEFERRAL_S = 30.0


class SpareTime:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._slice_ends = self._patience_s = 0.0
        self.deferring = False

    def begin(self) -> None:
        """Start a piece of work, which binds may put off for `MAX_DEFERRAL_S` in all."""
        self._slice_ends, self._patience_s = 0.0, MAX_DEFERRAL_S

    async def give_way(self) -> None:
        """Call between short steps."""
        if time.monotonic() < self._slice_ends:
            return
        await asyncio.sleep(REST_S)
        self.deferring, since = True, time.monotonic()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience_s):
                    await self._lanes.behind_binds()
        finally:
            self.deferring = False
        self._patience_s -= time.monotonic() - since
        self._slice_ends = time.monotonic() + SLICE_S
