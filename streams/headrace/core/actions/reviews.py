"""Keeping a cycle's cost to what changed, however many jobs wait.

A review looks at every waiting job, for victims and for its reason. One that was long and evicted
nobody is followed by a pause in proportion. Meanwhile every job is still placed as soon as it fits,
but victims and reasons are sought only for new ones. So it is during a review that is too long for
one decision: see `rounds`.
"""

from headrace.core.state import ClusterState
from headrace_schemas.decisions import Pause

MIN_EFFORT_FOR_PAUSE = 5_000
# Makes a pause about ten times as long as its review.
EFFORT_PER_MS = 25
MAX_PAUSE_MS = 10_000


def is_review_due(state: ClusterState) -> bool:
    pause = state.pause
    if pause is None or pause.bookmark:
        return True
    return state.now_ms >= pause.until_ms and _is_wanted(state, pause)


def pause_after(state: ClusterState, effort: int, began_at: int) -> Pause | None:
    # After several decisions there is always a pause, or the next would begin all over again.
    if effort < MIN_EFFORT_FOR_PAUSE and began_at == state.chain.offset:
        return None
    until_ms = state.now_ms + min(effort // EFFORT_PER_MS, MAX_PAUSE_MS)
    return Pause(reviewed_offset=began_at, until_ms=until_ms)


def next_review_ms(state: ClusterState, pause: Pause) -> int | None:
    """None if nothing has changed since the last one, and nothing waits on time."""
    return pause.until_ms if _is_wanted(state, pause) else state.wake_ms


def _is_wanted(state: ClusterState, pause: Pause) -> bool:
    timer_is_due = state.wake_ms is not None and state.wake_ms <= state.now_ms
    return state.changed_at > pause.reviewed_offset or timer_is_due
