"""Whether a pool is being scheduled, by the end of its log."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from headrace.clock import timestamp
from headrace.core.fold.records import fold
from headrace.core.state import ClusterState
from headrace.doctor.findings import Finding
from headrace.history.shadow.marking import is_marked
from headrace.log.fresh_starts import is_fresh_start
from headrace.log.interface import Log, TrimmedError
from headrace.log.snapshots import afresh, nearest, origin
from headrace.pipeline.telemetry.stalls import (
    SLOW_COMMAND_S,
    Cause,
    StallTimer,
    has_outcomes,
    symptoms_of,
)
from headrace.simulation.cluster import OWNER as SIMULATION

_REMEDIES = {
    Cause.VIEW_NOT_CURRENT: "Check that an informer runs, and read its last lines.",
    Cause.LOG_TIME_STANDS_STILL: "Check that an informer runs, and that this machine's clock "
    "agrees with the API server's.",
    Cause.QUEUES_UNAVAILABLE: "Check the Queue CRD, and that the informer may list and watch it.",
    Cause.NO_ALLOCATOR: "Start `headrace run`, or read the last line of the one that ended.",
    Cause.PODS_UNDECIDED: "Check that an allocator runs, and read its last lines.",
    Cause.COMMANDS_WITHOUT_OUTCOME: "Check that a binder runs, and read its last lines.",
}


async def check_scheduling(log: Log) -> AsyncIterator[Finding]:
    if not (end := await log.history.end()):
        return
    check = f"scheduling of pool {log.name}"
    state, stalls = await _stalls_at(log, end)
    if state.chain.informer.owner == SIMULATION:
        yield Finding(check, "ok", "this is a simulation's history")
        return
    if not is_marked(state.policy) and await log.health.has_allocator() is False:
        stalls[Cause.NO_ALLOCATOR] = "no allocator is running"
    for cause, message in stalls.items():
        yield Finding(check, "fault", f"it has stopped: {message}", _REMEDIES[cause])
    if not (stalls or state.current):
        message = "nothing is decided just now, while the informer lists the cluster"
        yield Finding(check, "warning", message, "Run this again in a minute.")
    elif not stalls:
        yield Finding(check, "ok", f"it goes on; log time is {timestamp(state.now_ms)}")


async def _stalls_at(log: Log, end: int) -> tuple[ClusterState, dict[Cause, str]]:
    """Watch the last minutes by log time, as a running process would have by its own clock."""
    now_s = time.time()
    try:
        start = await nearest(log, end, int((now_s - SLOW_COMMAND_S) * 1000))
    except TrimmedError:
        start = await origin(log)
    state, timer, outcomes_at, looked_s = start.state, StallTimer(), -1, 0
    async with aclosing(log.history.read(start.first_offset, end)) as entries:
        async for entry in entries:
            if is_fresh_start(entry):
                state = afresh(log, entry).state
            if has_outcomes(fold(state, entry.offset, entry.value)):
                outcomes_at = entry.offset
            # An informer's claim has no time of its own. Its first batch names the watches.
            if state.watches and looked_s != (looked_s := state.now_ms // 1000):
                timer.stalls(symptoms_of(state, outcomes_at), looked_s)
    symptoms = list(symptoms_of(state, outcomes_at))
    timer.stalls(symptoms, state.now_ms / 1000)
    return state, timer.stalls(symptoms, now_s)
