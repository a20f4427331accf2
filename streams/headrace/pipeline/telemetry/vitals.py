"""What this process is doing, as its roles report it."""

from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager

from headrace.log.interface import Log
from headrace.pipeline.following.follower import Follower
from headrace.pipeline.following.log_ends import log_ends
from headrace.pipeline.roles import Role
from headrace.pipeline.telemetry.meters import start_at_zero


class Vitals:
    def __init__(self) -> None:
        self.roles: Set[Role] = set()
        self.log: Log | None = None
        self.followers: dict[tuple[Role, str], Follower] = {}
        """A role adds each of its own once that has caught up."""
        self.duties: Counter[tuple[Role, str]] = Counter()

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

    @contextmanager
    def on_duty(self, role: Role, *pools: str) -> Iterator[None]:
        duties = Counter((role, pool) for pool in pools)
        self.duties += duties
        try:
            yield
        finally:
            self.duties -= duties

    async def log_ends(self) -> dict[str, int]:
        """By pool. Empty if the log is not open, or does not answer."""
        return await log_ends(self.log) if self.log else {}

    async def why_not_ready(self) -> str | None:
        """A standby is ready, or a rolling update would wait for it for ever."""
        if self.log is None:
            return "starting"
        if not (ends := await self.log_ends()):
            return "the log does not answer"
        for role in sorted(self.roles & {Role.ALLOCATOR, Role.PROCESSOR}):
            if behind := [pool for pool in ends if (role, pool) not in self.followers]:
                return f"the {role} is catching up on {', '.join(behind)}"
        return None


VITALS = Vitals()
