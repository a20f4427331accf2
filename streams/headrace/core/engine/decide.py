"""One scheduling cycle, as a pure function of the state."""

from collections.abc import Hashable, Iterator

from headrace.core.engine import reviews
from headrace.core.engine.allocate import allocate
from headrace.core.engine.cycle import Cycle
from headrace.core.engine.limits import DecisionSize
from headrace.core.engine.nominations import bind_nominated
from headrace.core.engine.pending_reasons import pending_reasons
from headrace.core.engine.preemption.actions import REASONS_STAGE, Evictions
from headrace.core.engine.preemption.reprieve import reprieve_across_jobs
from headrace.core.engine.reviews import Review, Round
from headrace.core.engine.starvation import KeptNodes, find_kept_nodes
from headrace.core.engine.stuck_pods import mark_stuck_pods
from headrace.core.ledger.devices.partitioning import geometry_for_nominated, needs_repartition
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import Job, job_of
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Deferral, Partition
from headrace_schemas.records import Decision

# Raise it with any change that makes the same state give another decision.
ENGINE_VERSION = 4


def decide(
    state: ClusterState, *, whole_cycle: bool = False, only: Job | None = None
) -> Decision | None:
    """Return the next decision, or None if there is nothing to say. The state is left as it was.

    A decision is cut short to fit in a log and to come soon, unless the `whole_cycle` is asked for.
    With `only`, no other waiting job is tried, and the answer is given even on a stale view.
    """
    job_index = state.job_index
    if not (state.current or only) or not (job_index.job_classes or job_index.nominated):
        return None
    cycle = Cycle(state, DecisionSize(whole_cycle=whole_cycle), state.queue_tree(reuse=True), only)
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
    kept_nodes = find_kept_nodes(cycle)
    bind_nominated(cycle, kept_nodes)
    # Jobs that lost their holds are pending again only once that is folded, and they come first.
    if cycle.has_released:
        return ()
    allocate(cycle, kept_nodes)
    state = cycle.state
    if state.policy.evictions and not (cycle.budget.exhausted or state.charges_are_unknown):
        _evict(cycle, kept_nodes, review)
    partition_for_nominated(cycle)
    # Reasons are worked out on the cluster as it will be, so they wait for the last placement.
    if cycle.budget.exhausted:
        return ()
    return pending_reasons(cycle, kept_nodes, _classes_to_tell(cycle, review))


def _evict(cycle: Cycle, kept_nodes: KeptNodes | None, review: Review | None) -> None:
    evictions, every = Evictions(cycle, kept_nodes), cycle.job_classes
    if review is None or review.is_resumed:
        # Behind a job that was found no victims, a new one would find none either.
        new = _new_jobs_by_class(cycle.state)
        led_by_new = [every[key] for key, jobs in new.items() if jobs[0] is every[key][0]]
        evictions.run(led_by_new, Round(cycle))
    if review:
        evictions.run(every.values(), review)
    reprieve_across_jobs(cycle)


def _classes_to_tell(cycle: Cycle, review: Review | None) -> Iterator[EquivalenceClass]:
    told: set[Hashable] = set()
    if review and review.enter(REASONS_STAGE):
        for job_class in review.through(cycle.job_classes.values()):
            told.add(job_class[0].listed_class)
            yield job_class
    if review is None or review.is_resumed or review.is_cut_short:
        new = _new_jobs_by_class(cycle.state)
        yield from Round(cycle).through(jobs for key, jobs in new.items() if key not in told)


def _new_jobs_by_class(state: ClusterState) -> dict[Hashable, EquivalenceClass]:
    job_classes: dict[Hashable, EquivalenceClass] = {}
    jobs = {job_of(pod) for pod in state.unreported.values()}
    for job in sorted(jobs, key=lambda job: job.listed_order or ()):
        job_classes.setdefault(job.listed_class, []).append(job)
    return job_classes


def wake_is_due(state: ClusterState, last_look_ms: int) -> bool:
    """Whether time alone, since the last cycle, may have given `decide` something to say."""
    return state.wake_ms is not None and last_look_ms < state.wake_ms <= state.now_ms


def _needs_earlier_wake(state: ClusterState, wake_ms: int | None) -> bool:
    if wake_ms is None:
        return False
    return state.wake_ms is None or not state.now_ms < state.wake_ms <= wake_ms


def partition_for_nominated(cycle: Cycle) -> None:
    """Last in a cycle, so that each node is repartitioned once for all the pods that wait there."""
    allocations = cycle.state.allocations
    if not allocations.charges.has_partitioning:
        return
    for name in sorted(
        {pod.node for pod in cycle.nominated_pods() if pod.node and pod.shape.slices}
    ):
        node = allocations.nodes[name]
        idle = node.partitioning and node.partitioning.wanted is None
        if node.object and idle and node.can_repartition and needs_repartition(node):
            cards = geometry_for_nominated(node)
            if cards and node.partitioning and cards != node.partitioning.present:
                cycle.record_partition(Partition(node=name, uid=node.object.uid, cards=cards))
