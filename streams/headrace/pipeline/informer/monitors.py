"""What no watch tells: the API server's time, a restore of etcd, and CRDs that cannot be listed."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import structlog

from headrace.clock import now_ms
from headrace.kube.api import Api, ApiError
from headrace.kube.discovery import Probe, as_revision, probe
from headrace.kube.reflector import Reflector
from headrace.pipeline.informer.pool_writer import MustListAgainError
from headrace_schemas.events import Event, WatchLost, WatchResumed
from headrace_schemas.objects import Kind

TOLERANCE_MS = 2_000
# The API server's clock is followed once it has differed by the same amount for this long.
STEP_AFTER_S = 60
OWN_CLOCK_POLL_S = 1


PROBE_S = 5


CRD_POLL_S = 1.0
# An ordinary new list is over by then, and nobody's pods need to hear of it.
ISOLATE_AFTER_POLLS = 3
UNFINISHED = "the API server has not finished listing it"

logger = structlog.get_logger()


class LogClock:
    """Log time is set by the API server's clock, and runs on the monotonic one.

    So it can be compared with the timestamps of objects, and no wall clock's jump reaches a timer.
    """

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
        if time.monotonic() - self._difference[1] < STEP_AFTER_S:
            return 0
        logger.warning("set log time to the API server's clock; timers go on", by_s=by_ms / 1000)
        self._zero_ms += by_ms
        self._difference = None
        return by_ms

    async def report_own_clock(self) -> None:
        reported_ms = 0
        while True:
            ahead_ms = now_ms() - self.now_ms()
            if abs(ahead_ms - reported_ms) > TOLERANCE_MS:
                reported_ms = ahead_ms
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


async def keep_probing(
    api: Api,
    pods: Reflector,
    on_probe: Callable[[Probe], None],
    emit: Callable[[Event], Awaitable[None]],
) -> None:
    """Raises `MustListAgainError`.

    An API server that runs on through a restore keeps its watches open, and they show nothing until
    etcd has passed their revision again. A new watch would replay what the restore has undone.
    """
    watch, highest, is_behind = pods.watching_since, 0, False
    while True:
        await asyncio.sleep(PROBE_S)
        if pods.watching_since != watch:
            if is_behind:
                raise MustListAgainError("the API server has restarted after a restore")
            watch, highest = pods.watching_since, 0
        if pods.is_watching:
            highest = max(highest, as_revision(pods.version) or 0)
        # The watches report an outage.
        with suppress(ApiError):
            on_probe(found := await probe(api))
            if found.revision is None or not pods.is_watching or pods.watching_since != watch:
                continue
            if found.revision >= highest:
                if is_behind:
                    raise MustListAgainError("etcd has caught up after a restore")
                highest = found.revision
            elif not is_behind:
                is_behind = True
                cause = (
                    f"etcd has gone back from revision {highest} to {found.revision}, "
                    "as after a restore; restart every API server"
                )
                logger.error(cause)
                await emit(WatchLost(kind="Pod", cause=cause))


class CrdIsolation:
    """Keeps a CRD that cannot be followed from holding up more than its own pods."""

    def __init__(
        self, reflectors: Sequence[Reflector], emit: Callable[[Event], Awaitable[None]]
    ) -> None:
        self._reflectors, self._emit = reflectors, emit
        self._misses = Counter[Kind]()
        self._causes: dict[Kind, str] = {}
        """Of the kinds that are isolated."""

    @property
    def all_others_are_healthy(self) -> bool:
        return all(each.healthy or each.source.kind in self._causes for each in self._reflectors)

    async def run(self) -> None:
        built_in = [each for each in self._reflectors if not each.source.optional]
        custom = [each for each in self._reflectors if each.source.optional]
        while True:
            await asyncio.sleep(CRD_POLL_S)
            # Otherwise the fault is the server's, and nothing is decided anyway.
            server_is_healthy = all(each.healthy for each in built_in)
            for each in custom:
                if each.is_settled:
                    await self._readmit(each.source.kind)
                elif server_is_healthy and not each.is_watching and _may_isolate(each):
                    await self._note_miss(each.source.kind, each.failure or UNFINISHED)

    async def _note_miss(self, kind: Kind, cause: str) -> None:
        self._misses[kind] += 1
        # An error's words may differ each time, so only the first is logged.
        is_new = kind not in self._causes or self._causes[kind] == UNFINISHED != cause
        if self._misses[kind] >= ISOLATE_AFTER_POLLS and is_new:
            self._causes[kind] = cause
            logger.error(f"cannot follow {kind}; the pods that depend on it wait", cause=cause)
            await self._emit(WatchLost(kind=kind, cause=cause, isolated=True))

    async def _readmit(self, kind: Kind) -> None:
        self._misses.pop(kind, None)
        if self._causes.pop(kind, None):
            logger.info(f"following {kind} again")
            await self._emit(WatchResumed(kind=kind))


def _may_isolate(reflector: Reflector) -> bool:
    """No pod names a policy or a Reservation, so until those are listed any may depend on one."""
    restricts = reflector.source.kind in ("QueuePolicy", "Reservation")
    return not restricts or reflector.has_listed
