"""Whether this process is ready, and when scheduling counts as stopped.

The probes, the metrics and `doctor` all go by this.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

import structlog

from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.shadow_policy import is_marked
from headrace.log.interface import FULL_REPLICATION, Disk, Log
from headrace.pipeline.concurrency import until_first_ends
from headrace.pipeline.follower import Follower
from headrace.pipeline.settings import Role
from headrace_schemas.commands import BindPod, Command, PartitionNode

# A watch that has broken is as a rule listed again sooner.
BRIEF_S = 10
# Longer than a takeover, or the longest cycle.
STALL_S = 30
# The informer ticks each minute.
SILENCE_S = 90
# A command that waits for a volume, a driver or a node's agent ends within its five minutes.
SLOW_COMMAND_S = 330
MAX_NAMED_KINDS = 3

LOG_TIMEOUT_S = 2

# Time for the other replicas of a Deployment to be replaced.
ROLLOUT_GRACE_S = 120

STALL_POLL_S = 3.0
# On Kafka, each of these questions takes a connection.
GROUP_POLL_S = 10.0
DISK_POLL_S = 60.0
DISK_WARNING_S = 3600.0
# A processor lets binds go first for half of this.
NOT_FOLDING_S = 60

logger = structlog.get_logger()


class Cause(StrEnum):
    LOG_UNREACHABLE = "LogUnreachable"
    LOG_NOT_WRITABLE = "LogNotWritable"
    NOT_FOLDING = "NotFolding"
    STATE_DIVERGED = "StateDiverged"
    VIEW_NOT_CURRENT = "ViewNotCurrent"
    LOG_TIME_STANDS_STILL = "LogTimeStandsStill"
    QUEUES_UNAVAILABLE = "QueuesUnavailable"
    NO_ALLOCATOR = "NoAllocator"
    PODS_UNDECIDED = "PodsUndecided"
    COMMANDS_WITHOUT_OUTCOME = "CommandsWithoutOutcome"


class Symptom(NamedTuple):
    """It is a stall once it has lasted for `after_s` with no change in `progress`."""

    cause: Cause
    message: str
    after_s: float
    progress: Hashable = None


class StallTimer:
    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}

    def stalls(self, symptoms: Iterable[Symptom], now_s: float) -> dict[Cause, str]:
        """Call it often, with all that is amiss now."""
        since, self._since, found = self._since, {}, {}
        for cause, message, after_s, progress in symptoms:
            key = cause, after_s, progress
            self._since[key] = since.get(key, now_s)
            if (lasted_s := now_s - self._since[key]) >= after_s:
                found[cause] = f"{message} for {lasted_s:,.0f} s"
        return found


def symptoms_of(state: ClusterState, outcomes_at: int) -> Iterator[Symptom]:
    """`outcomes_at` is the offset of the binder's last record."""
    if not state.current:
        message = f"the view of the cluster has not been current ({_lack(state)})"
        yield Symptom(Cause.VIEW_NOT_CURRENT, message, BRIEF_S)
    else:
        yield Symptom(
            Cause.LOG_TIME_STANDS_STILL, "log time has stood still", SILENCE_S, state.now_ms
        )
        if "Queue" in state.unavailable and state.catalog.queues:
            message = "every pod waits for its Queue, and those have not been readable"
            yield Symptom(Cause.QUEUES_UNAVAILABLE, message, BRIEF_S)
        if oldest := next(iter(state.unreported), None):
            message = f"pods such as {oldest} have had neither a place nor a reason"
            yield Symptom(Cause.PODS_UNDECIDED, message, STALL_S, (oldest, state.chain.seq))
    # One command may be stuck by itself, but not while no other ends.
    commands = state.open_commands()
    # A whole gang waits for the driver of any one of its claims.
    waiting = {each.id.seq for each in commands if _has_binding_conditions(each)}
    for is_slow, after_s in (False, STALL_S), (True, SLOW_COMMAND_S):
        alike = (c for c in commands if (_is_slow(c) or c.id.seq in waiting) == is_slow)
        if first := next(alike, None):
            subject = first.node if isinstance(first, PartitionNode) else first.pod
            message = (
                f"no command has ended, of {len(commands):,} such as the {first.type} of {subject},"
            )
            yield Symptom(Cause.COMMANDS_WITHOUT_OUTCOME, message, after_s, (first.id, outcomes_at))


def _is_slow(command: Command) -> bool:
    if isinstance(command, BindPod):
        return bool(command.volumes or command.dialect)
    return isinstance(command, PartitionNode)


def _has_binding_conditions(command: Command) -> bool:
    claims = command.claims or () if isinstance(command, BindPod) else ()
    return any(device.binding_conditions for claim in claims for device in claim.devices)


def _lack(state: ClusterState) -> str:
    if not state.chain.batches.whole:
        return "one of the informer's records is unreadable"
    if state.chain.informer.epoch >= 0 and state.chain.informer.version != state.chain.format:
        return "the informer is of an older release"
    lost = [kind for kind, ok in state.watches.items() if not (ok or kind in state.unavailable)]
    if not lost:
        return "no informer has listed it"
    more = f" and {len(lost) - MAX_NAMED_KINDS} more" if len(lost) > MAX_NAMED_KINDS else ""
    return f"no watch of {', '.join(lost[:MAX_NAMED_KINDS])}{more}"


async def log_ends(log: Log) -> dict[str, int]:
    """By pool. Empty if any does not answer, since the log's own calls wait out an outage."""
    try:
        async with asyncio.timeout(LOG_TIMEOUT_S):
            return {pool: await log.pool(pool).history.end() for pool in log.pools}
    except (TimeoutError, HeadraceError):
        return {}


class ProcessHealth:
    """What this process is doing, as its roles report it."""

    def __init__(self) -> None:
        self.roles: Set[Role] = set()
        self.log: Log | None = None
        self.followers: dict[tuple[Role, str], Follower] = {}
        """A role adds each of its own once that has caught up."""
        self.active: Counter[tuple[Role, str]] = Counter()
        self.informer_sees_all: Callable[[], bool] = lambda: False
        self.stalls: dict[str, dict[Cause, str]] = {}
        """By pool, why its scheduling has stopped."""
        self.disk: Disk | None = None
        self._loaded_at: float | None = None

    @contextmanager
    def running(self, log: Log) -> Iterator[None]:
        self.log, self.followers = log, {}
        try:
            yield
        finally:
            self.log, self.followers, self.stalls = None, {}, {}

    @contextmanager
    def active_as(self, role: Role, *pools: str) -> Iterator[None]:
        active = Counter((role, pool) for pool in pools)
        self.active += active
        try:
            yield
        finally:
            self.active -= active

    @contextmanager
    def watching(self, sees_all: Callable[[], bool]) -> Iterator[None]:
        self.informer_sees_all = sees_all
        try:
            yield
        finally:
            self.informer_sees_all = lambda: False

    async def why_not_ready(self, *, in_rollout: bool = False) -> str | None:
        """A standby is ready, or a rolling update would wait for it for ever.

        So would it for a new replica that has met a stall which is not its own.
        """
        if self.log is None:
            return "starting"
        if not (ends := await log_ends(self.log)):
            return "the log does not answer"
        for found in self.stalls.values():
            # It is this process's own, and its roles load no state any more.
            if message := found.get(Cause.STATE_DIVERGED):
                return f"scheduling has stopped: {message}"
        for role in sorted(self.roles & {Role.ALLOCATOR, Role.PROCESSOR}):
            if behind := [pool for pool in ends if (role, pool) not in self.followers]:
                return f"the {role} is catching up on {', '.join(behind)}"
        self._loaded_at = self._loaded_at or time.monotonic()
        if in_rollout and time.monotonic() - self._loaded_at < ROLLOUT_GRACE_S:
            return None
        lines = (
            f"scheduling has stopped in pool {pool}: {message}"
            for pool, found in self.stalls.items()
            for message in found.values()
        )
        return "\n".join(lines) or None


HEALTH = ProcessHealth()


class StallMonitor:
    """Looks for stalls and for the end of the log's disk, while the roles run."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._timers = {pool: StallTimer() for pool in log.pools}
        self._last_ends: dict[str, int] = {}
        self._applied: dict[str, int] = {}
        self._lacks_allocator = False

    async def run(self) -> None:
        await until_first_ends(self._watch_pools(), self._watch_group(), self._watch_store())

    async def _watch_pools(self) -> None:
        while True:
            await asyncio.sleep(STALL_POLL_S)
            ends = await log_ends(self._log)
            for pool, timer in self._timers.items():
                found = timer.stalls(self._symptoms(pool, bool(ends)), time.monotonic())
                before, HEALTH.stalls[pool] = HEALTH.stalls.get(pool, {}), found
                for cause in found.keys() - before.keys():
                    logger.error("scheduling has stopped", pool=pool, cause=found[cause])
                if before and not found:
                    logger.info("scheduling is no longer seen to be stopped", pool=pool)
            self._last_ends = ends

    def _symptoms(self, pool: str, log_answers: bool) -> Iterator[Symptom]:
        if not log_answers:
            yield Symptom(Cause.LOG_UNREACHABLE, "the log has not answered", BRIEF_S)
        if (began := self._log.health.appends.oldest_began) is not None:
            message = "the log has not taken a record"
            yield Symptom(Cause.LOG_NOT_WRITABLE, message, STALL_S, began)
        if follower := _follower_of(pool):
            yield from self._symptoms_in_state(pool, follower)
        elif HEALTH.active[Role.INFORMER, pool] and not HEALTH.informer_sees_all():
            message = "the informer's view of the cluster has not been current"
            yield Symptom(Cause.VIEW_NOT_CURRENT, message, BRIEF_S)

    def _symptoms_in_state(self, pool: str, follower: Follower) -> Iterator[Symptom]:
        before, self._applied[pool] = self._applied.get(pool), follower.applied
        # A state that has stopped following would show stalls that the cluster does not have.
        if before == follower.applied < self._last_ends.get(pool, 0) - 1:
            message = "this process has folded none of the records that wait"
            yield Symptom(Cause.NOT_FOLDING, message, NOT_FOLDING_S, follower.applied)
            return
        yield from symptoms_of(follower.state, follower.outcomes_at)
        if (
            self._lacks_allocator
            and follower.state.current
            and not is_marked(follower.state.policy)
        ):
            yield Symptom(Cause.NO_ALLOCATOR, "no allocator has been active", STALL_S)

    async def _watch_group(self) -> None:
        """Pods that have their reason show no sign of it when nobody would place them."""
        while True:
            await asyncio.sleep(GROUP_POLL_S)
            is_ours_to_ask = Role.ALLOCATOR not in HEALTH.roles and any(
                map(_follower_of, self._log.pools)
            )
            self._lacks_allocator = (
                is_ours_to_ask and await self._log.health.has_allocator() is False
            )

    async def _watch_store(self) -> None:
        health, warned_at = self._log.health, -math.inf
        if (replicas := await health.replicas()) and replicas < FULL_REPLICATION:
            logger.warning(
                "the log has too few replicas to be safe from the loss of a broker",
                replicas=replicas,
            )
        while True:
            disk = HEALTH.disk = await health.disk()
            if disk and disk.is_low and time.monotonic() - warned_at >= DISK_WARNING_S:
                warned_at = time.monotonic()
                logger.warning("the log's disk is running out of room", **disk._asdict())
            await asyncio.sleep(DISK_POLL_S)


def _follower_of(pool: str) -> Follower | None:
    """A standby speaks for no pool, so that there is always a replica that is ready."""
    if not any(HEALTH.active[role, pool] for role in Role):
        return None
    # An allocator folds even while it stands by. A processor does so at leisure, so it comes last.
    folding = (role for role in (Role.BINDER, Role.PROCESSOR) if HEALTH.active[role, pool])
    followers = (HEALTH.followers.get((role, pool)) for role in (Role.ALLOCATOR, *folding))
    return next(filter(None, followers), None)
