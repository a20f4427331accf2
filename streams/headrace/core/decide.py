"""One scheduling cycle, as a pure function of the state."""

from collections.abc import Hashable

from headrace.core.actions import reviews
from headrace.core.actions.allocate import allocate
from headrace.core.actions.budget import Budget
from headrace.core.actions.cycle import Cycle
from headrace.core.actions.deferrals import defer
from headrace.core.actions.evictions import Evictions
from headrace.core.actions.holds import redeem_holds
from headrace.core.actions.order import Line
from headrace.core.actions.partitions import partition_for_holds
from headrace.core.actions.stale import evict_stale_gangs
from headrace.core.actions.starvation import find_fence
from headrace.core.actions.trial import job_of
from headrace.core.jobs.job import Job
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Deferral, Pause
from headrace_schemas.records import Decision

# Raise it with any change that makes the same state give another decision.
ENGINE_VERSION = 2


def decide(
    state: ClusterState, *, whole_cycle: bool = False, only: Job | None = None
) -> Decision | None:
    """Return the next decision, or None if there is nothing to say. The state is left as it was.

    A decision is cut short to fit in a log, unless the `whole_cycle` is asked for. With
    `only`, no other waiting job has a turn, and the answer is given even on a stale view.
    """
    roster = state.roster
    if not (state.current or only) or not (roster.lines or roster.holding or roster.stale):
        return None
    cycle = Cycle(state, Budget(whole_cycle=whole_cycle), state.queue_tree(reuse=True), only)
    pause = None if whole_cycle or reviews.is_review_due(state) else state.pause
    try:
        deferrals = _run(cycle, reviewing=pause is None)
        if pause is None:
            pause = None if whole_cycle else _pause_after(cycle)
        elif (review_ms := reviews.next_review_ms(state, pause)) is not None:
            cycle.wake_at(review_ms)
        groups, wake_ms = cycle.groups(), cycle.wake_ms
    finally:
        cycle.trial.roll_back()
    pauses = pause is not None and pause is not state.pause
    if not (groups or deferrals or pauses or _needs_earlier_wake(state, wake_ms)):
        return None
    chain = state.chain
    return Decision(
        epoch=chain.allocator.epoch,
        seq=chain.seq + 1,
        basis_offset=chain.offset,
        log_hash=chain.log_hash.hex(),
        state_digest=state.digest.hex(),
        prev_hash=chain.head_hash,
        engine_version=ENGINE_VERSION,
        time_ms=state.now_ms,
        groups=groups,
        deferrals=deferrals,
        wake_ms=wake_ms,
        pause=pause,
    )


def _run(cycle: Cycle, reviewing: bool) -> tuple[Deferral, ...]:
    fence = find_fence(cycle)
    redeem_holds(cycle, fence)
    # Jobs that lost their holds rejoin the lines only once that is folded, and they come first.
    if cycle.has_let_go:
        return ()
    allocate(cycle, fence)
    every = cycle.lines
    new = {} if reviewing else _new_jobs_by_line(cycle.state)
    if cycle.state.policy.evictions and not cycle.budget.exhausted:
        # Behind a job that was found no victims, a new one would find none either.
        led_by_new = (every[key] for key, jobs in new.items() if jobs[0] is every[key][0])
        Evictions(cycle, fence, None if reviewing else led_by_new).run()
        evict_stale_gangs(cycle)
    partition_for_holds(cycle)
    # Reasons are worked out on the cluster as it will be, so they wait for the last placement.
    if cycle.budget.exhausted:
        return ()
    return defer(cycle, fence, (every if reviewing else new).values())


def _new_jobs_by_line(state: ClusterState) -> dict[Hashable, Line]:
    lines: dict[Hashable, Line] = {}
    jobs = {job_of(pod) for pod in state.untold.values()}
    for job in sorted(jobs, key=lambda job: job.listed_order or ()):
        lines.setdefault(job.listed_line, []).append(job)
    return lines


def _pause_after(cycle: Cycle) -> Pause | None:
    """None after a review that was cut short or got somewhere, since the next may have more."""
    if cycle.budget.exhausted or cycle.has_let_go or cycle.eviction_episodes():
        return None
    return reviews.pause_after(cycle.state, cycle.effort)


def wake_is_due(state: ClusterState, last_look_ms: int) -> bool:
    """Whether time alone, since the last cycle, may have given `decide` something to say."""
    return state.wake_ms is not None and last_look_ms < state.wake_ms <= state.now_ms


def _needs_earlier_wake(state: ClusterState, wake_ms: int | None) -> bool:
    if wake_ms is None:
        return False
    return state.wake_ms is None or not state.now_ms < state.wake_ms <= wake_ms
