"""One scheduling cycle, as a pure function of the state."""

from collections.abc import Hashable, Iterator

from headrace.core.actions import reviews
from headrace.core.actions.allocate import allocate
from headrace.core.actions.budget import Budget
from headrace.core.actions.cycle import Cycle
from headrace.core.actions.deferrals import defer
from headrace.core.actions.evictions import REASONS_STAGE, Evictions
from headrace.core.actions.holds import redeem_holds
from headrace.core.actions.partitions import partition_for_holds
from headrace.core.actions.rounds import Review, Round
from headrace.core.actions.starvation import Fence, find_fence
from headrace.core.actions.terminating import mark_stuck_pods
from headrace.core.actions.trial import job_of
from headrace.core.eviction.amnesty import grant_amnesty
from headrace.core.jobs.job import Job
from headrace.core.jobs.lines import Line
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Deferral
from headrace_schemas.records import Decision

# Raise it with any change that makes the same state give another decision.
ENGINE_VERSION = 4


def decide(
    state: ClusterState, *, whole_cycle: bool = False, only: Job | None = None
) -> Decision | None:
    """Return the next decision, or None if there is nothing to say. The state is left as it was.

    A decision is cut short to fit in a log and to come soon, unless the `whole_cycle` is asked for.
    With `only`, no other waiting job has a turn, and the answer is given even on a stale view.
    """
    roster = state.roster
    if not (state.current or only) or not (roster.lines or roster.holding):
        return None
    cycle = Cycle(state, Budget(whole_cycle=whole_cycle), state.queue_tree(reuse=True), only)
    pause = None if whole_cycle else state.pause
    review = Review(cycle, pause) if whole_cycle or reviews.is_review_due(state) else None
    try:
        deferrals = _run(cycle, review)
        if review:
            pause = None if whole_cycle else review.pause()
        elif pause and (review_ms := reviews.next_review_ms(state, pause)) is not None:
            cycle.wake_at(review_ms)
        groups, wake_ms = cycle.groups(), cycle.wake_ms
    finally:
        cycle.trial.roll_back()
    pauses = pause is not state.pause and (pause is not None or bool(review and review.is_resumed))
    if not (groups or deferrals or pauses or _needs_earlier_wake(state, wake_ms)):
        return None
    chain = state.chain
    return Decision(
        version=chain.format,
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


def _run(cycle: Cycle, review: Review | None) -> tuple[Deferral, ...]:
    mark_stuck_pods(cycle)
    fence = find_fence(cycle)
    redeem_holds(cycle, fence)
    # Jobs that lost their holds rejoin the lines only once that is folded, and they come first.
    if cycle.has_let_go:
        return ()
    allocate(cycle, fence)
    state = cycle.state
    if state.policy.evictions and not (cycle.budget.exhausted or state.charges_are_unknown):
        _evict(cycle, fence, review)
    partition_for_holds(cycle)
    # Reasons are worked out on the cluster as it will be, so they wait for the last placement.
    if cycle.budget.exhausted:
        return ()
    return defer(cycle, fence, _lines_to_tell(cycle, review))


def _evict(cycle: Cycle, fence: Fence | None, review: Review | None) -> None:
    evictions, every = Evictions(cycle, fence), cycle.lines
    if review is None or review.is_resumed:
        # Behind a job that was found no victims, a new one would find none either.
        new = _new_jobs_by_line(cycle.state)
        led_by_new = [every[key] for key, jobs in new.items() if jobs[0] is every[key][0]]
        evictions.run(led_by_new, Round(cycle))
    if review:
        evictions.run(every.values(), review)
    grant_amnesty(cycle)


def _lines_to_tell(cycle: Cycle, review: Review | None) -> Iterator[Line]:
    told: set[Hashable] = set()
    if review and review.enter(REASONS_STAGE):
        for line in review.through(cycle.lines.values()):
            told.add(line[0].listed_line)
            yield line
    if review is None or review.is_resumed or review.is_cut_short:
        new = _new_jobs_by_line(cycle.state)
        yield from Round(cycle).through(jobs for key, jobs in new.items() if key not in told)


def _new_jobs_by_line(state: ClusterState) -> dict[Hashable, Line]:
    lines: dict[Hashable, Line] = {}
    jobs = {job_of(pod) for pod in state.untold.values()}
    for job in sorted(jobs, key=lambda job: job.listed_order or ()):
        lines.setdefault(job.listed_line, []).append(job)
    return lines


def wake_is_due(state: ClusterState, last_look_ms: int) -> bool:
    """Whether time alone, since the last cycle, may have given `decide` something to say."""
    return state.wake_ms is not None and last_look_ms < state.wake_ms <= state.now_ms


def _needs_earlier_wake(state: ClusterState, wake_ms: int | None) -> bool:
    if wake_ms is None:
        return False
    return state.wake_ms is None or not state.now_ms < state.wake_ms <= wake_ms
