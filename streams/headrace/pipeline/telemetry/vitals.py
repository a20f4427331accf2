"""What this process is doing, as its roles report it."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager

from headrace.log.health import Disk
from headrace.log.interface import Log
from headrace.pipeline.following.follower import Follower
from headrace.pipeline.following.log_ends import log_ends
from headrace.pipeline.roles import Role
from headrace.pipeline.telemetry.meters import start_at_zero
from headrace.pipeline.telemetry.stalls import Cause

# Time for the other replicas of a Deployment to be replaced.
ROLLOUT_GRACE_S = 120


class Vitals:
    def __init__(self) -> None:
        self.roles: Set[Role] = set()
        self.log: Log | None = None
        self.followers: dict[tuple[Role, str], Follower] = {}
        """A role adds each of its own once that has caught up."""
        self.duties: Counter[tuple[Role, str]] = Counter()
        self.informer_sees_all: Callable[[], bool] = _never
        self.stalls: dict[str, dict[Cause, str]] = {}
        """By pool, why its scheduling has stopped."""
        self.disk: Disk | None = None
        self._loaded_at: float | None = None

    @contextmanager
    def running(self, log: Log) -> Iterator[None]:
        self.log = log
        for pool in log.pools:
            start_at_zero(pool)
        try:
            yield
        finally:
            self.log = None
            self.followers.clear()
            self.stalls.clear()

    @contextmanager
    def on_duty(self, role: Role, *pools: str) -> Iterator[None]:
        duties = Counter((role, pool) for pool in pools)
        self.duties += duties
        try:
            yield
        finally:
            self.duties -= duties

    @contextmanager
    def following(self, role: Role, pool: str, follower: Follower) -> Iterator[None]:
        """For a role that has a follower only while it is on duty."""
        self.followers[role, pool] = follower
        try:
            yield
        finally:
            self.followers.pop((role, pool), None)

    @contextmanager
    def watching(self, sees_all: Callable[[], bool]) -> Iterator[None]:
        self.informer_sees_all = sees_all
        try:
            yield
        finally:
            self.informer_sees_all = _never

    async def log_ends(self) -> dict[str, int]:
        """By pool. Empty if the log is not open, or does not answer."""
        return await log_ends(self.log) if self.log else {}

    async def why_not_ready(self, *, in_rollout: bool = False) -> str | None:
        """A standby is ready, or a rolling update would wait for it for ever.

        So would it for a new replica that has met a stall which is not its own.
        """
        if self.log is None:
            return "starting"
        if not (ends := await self.log_ends()):
            return "the log does not answer"
        for role in sorted(self.roles & {Role.ALLOCATOR, Role.PROCESSOR}):
            if behind := [pool for pool in ends if (role, pool) not in self.followers]:
                return f"the {role} is catching up on {', '.join(behind)}"
        self._loaded_at = self._loaded_at or time.monotonic()
        if in_rollout and time.monotonic() - self._loaded_at < ROLLOUT_GRACE_S:
            return None
        lines = (
            f"scheduling has stopped in pool {pool}: {message}"
            for pool, stalls in self.stalls.items()
            for message in stalls.values()
        )
        return "\n".join(lines) or None


def _never() -> bool:
    return False


VITALS = Vitals()
