"""One scheduling cycle, as a pure function of the state.

It binds nominated pods, allocates free resources in the queues' order, evicts for the jobs that
are left, and gives the rest their reasons.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import attrgetter

from headrace.core.engine import reservations
from headrace.core.engine.backfill import Backfill
from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.nominations import bind_nominated
from headrace.core.engine.pending_reasons import pending_reasons
from headrace.core.engine.placement.node_resources import UNFIT, costs
from headrace.core.engine.placement.search import ANYWHERE, Area, failure_ranks, fits_any_node
from headrace.core.engine.preemption.stages import REASONS_STAGE, Preemption
from headrace.core.engine.queue_order import Attempt, Failures, ServingOrder
from headrace.core.engine.work_limits import Review, Round, is_review_due, next_review_ms
from headrace.core.ledger.devices.partitioning import geometry_for_nominated, needs_repartition
from headrace.core.ledger.pods import PodState
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import ONE_POD, Job, job_of
from headrace.core.projections.queue_info import excess
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Deferral, Partition, Pause
from headrace_schemas.events import NEVER
from headrace_schemas.records import Decision

# Raise it with any change that makes the same state give another decision.
ENGINE_VERSION = 4

# A pod may need one that comes later in the order. A longer chain goes on in the next cycle.
MAX_PASSES = 4


def decide(
    state: ClusterState,
    *,
    whole_cycle: bool = False,
    only: Job | None = None,
    reasons: bool = True,
    on_effort: Callable[[int], None] | None = None,
) -> Decision | None:
    """Return the next decision, or None if there is nothing to say. The state is left as it was.

    A decision is cut short to fit in a log and to come soon, unless the `whole_cycle` is asked for.
    With `only`, no other pending job is tried, and the answer is given even on a stale view.
    Without `reasons`, pending pods are not told why they wait, which is much of a cycle's work.
    `on_effort` is told how many steps the cycle has spent.
    """
    job_index, has_reservations = state.job_index, bool(state.catalog.reservations)
    has_work = job_index.job_classes or job_index.nominated or has_reservations
    if not (state.current or only) or not has_work:
        return None
    last = pause = None if whole_cycle else state.pause
    deferrals: tuple[Deferral, ...] = ()
    with open_cycle(state, queue_tree(state, reuse=True), whole_cycle, only) as cycle:
        _place_jobs(cycle)
        if last or _has_pending(cycle) or cycle.nominated_pods():
            deferrals, pause = _review(cycle, last, reasons)
        if state.detaching and cycle.nominated_pods():
            cycle.wake_at(min(state.detaching.values()) + state.stepped_ms)
        if (expiring := state.allocations.claims.expiring) and cycle.nominated_pods():
            cycle.wake_at(min(expiring.values()) + state.stepped_ms)
        if has_reservations:
            reservations.note_last_resorts(cycle)
        groups, wake_ms = cycle.draft.groups(), cycle.wake_ms
        cycle.trial.keeps_queues = False
    if on_effort:
        on_effort(cycle.effort + cycle.shared_effort)
    pauses = pause is not last and (pause is not None or bool(last and last.bookmark))
    wakes_earlier = wake_ms is not None and not state.now_ms < (state.wake_ms or 0) <= wake_ms
    if not (groups or deferrals or pauses or wakes_earlier or cycle.draft.reserved_nodes):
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
        charges=cycle.draft.charges(),
        deferrals=deferrals,
        wake_ms=wake_ms,
        pause=pause,
        reserved_nodes=tuple(cycle.draft.reserved_nodes) or None,
    )


def wake_is_due(state: ClusterState, last_look_ms: int) -> bool:
    """Whether time alone, since the last cycle, may have given `decide` something to say."""
    return state.wake_ms is not None and last_look_ms < state.wake_ms <= state.now_ms


@contextmanager
def open_cycle(
    state: ClusterState, tree: QueueTree, whole: bool = True, only: Job | None = None
) -> Iterator[Cycle]:
    """A cycle that has placed nothing yet. Whatever it does to the state is undone afterwards."""
    cycle, patience_ms = Cycle(state, tree, whole, only), state.policy.starvation_ms
    try:
        cycle.mark_stuck_pods()
        if state.catalog.reservations:
            reservations.prepare(cycle)
        first_jobs = cycle.class_heads.by_first
        waits = set(map(attrgetter("waiting_since_ms"), first_jobs))
        # Where limits say when nodes will be free, no job has to wait before they are kept.
        limits = map(attrgetter("limited_count"), first_jobs)
        has_limits = bool(state.job_index.limited) or any(limits)
        due_ms = state.now_ms - (0 if has_limits else patience_ms)
        is_due = patience_ms != NEVER and any(ms is not None and ms <= due_ms for ms in waits)
        if is_due or state.catalog.next_jobs:
            cycle.backfill = Backfill(cycle, has_limits)
        yield cycle
    finally:
        cycle.trial.roll_back()


def _place_jobs(cycle: Cycle) -> None:
    if cycle.state.catalog.reservations:
        reservations.evict_at_start(cycle)
    if cycle.state.job_index.nominated:
        bind_nominated(cycle)
    # Jobs that lost their nominations are pending only once that is folded, and they come first.
    if not cycle.draft.has_released:
        allocate(cycle)


def allocate(cycle: Cycle) -> None:
    """Give free resources to pending jobs. One that does not fit holds up nobody behind it."""
    for _ in range(MAX_PASSES):
        if not _allocate_once(cycle):
            return


def _allocate_once(cycle: Cycle) -> bool:
    """Return whether a placement may have let in a job that was passed over before it."""
    order = ServingOrder(cycle, fitting=cycle.later)
    # Free resources only shrink during a pass, so what has failed would fail again.
    failures = Failures(cycle)
    passed_over = worth_another = False
    for attempt in order:
        job, batch, leaf = attempt
        if excess(leaf, cycle.charges.least_cost(batch), job.spec.preemptible):
            order.skip_class()
            continue
        hopeless = not job.spec.lone and failures.precedent(attempt)
        if not hopeless and cycle.trial.attempt(_place, cycle, attempt):
            order.serve_again()
            worth_another = passed_over
            if cycle.backfill:
                cycle.backfill.note_placed(job)
        elif not _fits_any_node(cycle, batch[0]):
            order.skip_class()
        elif cycle.backfill and _fits_only_kept_nodes(cycle, attempt):
            order.skip_to(lambda other: cycle.area_for(other) is ANYWHERE)
        else:
            passed_over |= any(pod.shape.needs.pod_rules for pod in batch)
            if not (hopeless or job.spec.lone):
                failures.add(attempt)
    return worth_another


def _fits_any_node(cycle: Cycle, pod: PodState) -> bool:
    """Of those that are not reserved against it, and whose GPU models its queue may have."""
    state = cycle.state
    if state.catalog.reservations and not reservations.fits_open_node(state, pod, cycle.later):
        return False
    if models := cycle.charges.models:
        return models.can_afford_any(pod, cycle.charges.narrow(ANYWHERE, pod), cycle.later)
    return fits_any_node(state, pod.shape, cycle.later)


def _fits_only_kept_nodes(cycle: Cycle, attempt: Attempt) -> bool:
    (job, batch, _), columns = attempt, cycle.state.columns
    if not job.spec.lone or (nodes := cycle.area_for(job).nodes) is None:
        return False
    return bool((costs(columns, batch[0].shape, cycle.later)[nodes] == UNFIT).all())


def _place(cycle: Cycle, attempt: Attempt) -> bool:
    job, batch, _ = attempt
    if not _place_in(cycle, attempt, cycle.area_for(job)):
        return False
    cycle.wait_together(job, batch)
    if cycle.charges.models and not cycle.charges.is_within_bounds(job, batch):
        return False
    return cycle.draft.record("allocate", job, placed=batch)


def _place_in(cycle: Cycle, attempt: Attempt, area: Area) -> bool:
    state, (job, batch, _) = cycle.state, attempt
    for each in (
        reservations.lasting_first(state, batch, area) if state.catalog.reservations else (area,)
    ):
        is_placed = cycle.tree.has_model_quotas and _place_in_quota(cycle, attempt, each)
        if is_placed or _place_batch(cycle, job, batch, each):
            return True
    return False


def _place_in_quota(cycle: Cycle, attempt: Attempt, area: Area) -> bool:
    """A gang's nodes, or its topology domain, are chosen before any pod's node is scored."""
    (job, batch, leaf), models = attempt, cycle.charges.models
    if models is None or (len(batch) == 1 and job.spec.layout is ONE_POD):
        return False
    nodes = models.nodes_in_quota(batch, leaf, cycle.charges.least_cost(batch).gpu)
    return nodes is not None and _place_batch(cycle, job, batch, area.narrowed(nodes))


def _place_batch(cycle: Cycle, job: Job, batch: Batch, area: Area) -> bool:
    if job.spec.lone and len(batch) == 1 and not job.spec.layout.confinement:
        return cycle.place_free(batch[0], area)

    def place(within: Area) -> bool:
        return GangPlacer(cycle, job, FreeResources(cycle)).place(batch, within)

    if (retrying := next((pod for pod in batch if pod.backoff), None)) is None:
        return place(area)
    # A topology domain is chosen before any node is scored, so it would be the same one for ever.
    ranks, savepoint = failure_ranks(cycle.state, retrying), cycle.trial.savepoint()

    def fits_up_to(rank: int) -> bool:
        fits = place(area.narrowed(ranks <= rank))
        cycle.trial.roll_back(savepoint)
        return fits

    return place(area.narrowed(ranks <= bisect_left(range(ranks.max()), True, key=fits_up_to)))


def _has_pending(cycle: Cycle) -> bool:
    return any(job.unplaced_count for jobs in cycle.job_classes.values() for job in jobs)


def _review(
    cycle: Cycle, pause: Pause | None, reasons: bool
) -> tuple[tuple[Deferral, ...], Pause | None]:
    """Victims and reasons for the jobs that are left: for all, or during a pause for new ones."""
    state, draft, deferrals = cycle.state, cycle.draft, tuple[Deferral, ...]()
    review = Review(cycle, pause) if pause is None or is_review_due(state, pause) else None
    if not draft.has_released:
        if state.policy.evictions and not (draft.is_full or state.charges_are_unknown):
            _preempt(cycle, review)
        _repartition(cycle)
        # Reasons are worked out on the cluster as it will be, so they wait for the last placement.
        if reasons and not draft.is_full:
            deferrals = pending_reasons(cycle, _classes_to_report(cycle, review))
    if review:
        return deferrals, None if draft.whole_cycle else review.pause()
    if pause and (review_ms := next_review_ms(state, pause)) is not None:
        cycle.wake_at(review_ms)
    return deferrals, pause


def _preempt(cycle: Cycle, review: Review | None) -> None:
    preemption, every = Preemption(cycle), cycle.job_classes
    if review is None or review.is_resumed:
        # Behind a job that was found no victims, a new one would find none either.
        new = _new_jobs_by_class(cycle.state)
        led_by_new = [every[key] for key, jobs in new.items() if jobs[0] is every[key][0]]
        preemption.run(led_by_new, Round(cycle))
    if review:
        preemption.run(every.values(), review)
    preemption.finish()


def _repartition(cycle: Cycle) -> None:
    """Last in a cycle, so that each node is repartitioned once for all the pods that wait there."""
    allocations = cycle.state.allocations
    pods = cycle.nominated_pods() if allocations.charges.has_partitioning else ()
    for name in sorted({pod.node for pod in pods if pod.node and pod.shape.slices}):
        node = allocations.nodes[name]
        idle = node.partitioning and node.partitioning.wanted is None
        if node.object and idle and node.can_repartition and needs_repartition(node):
            cards = geometry_for_nominated(node)
            if cards and node.partitioning and cards != node.partitioning.present:
                cycle.draft.record_partition(Partition(node=name, uid=node.object.uid, cards=cards))


def _classes_to_report(cycle: Cycle, review: Review | None) -> Iterator[EquivalenceClass]:
    reported: set[Hashable] = set()
    if review and review.enter(REASONS_STAGE):
        for job_class in review.through(cycle.job_classes.values()):
            reported.add(job_class[0].listed_class)
            yield job_class
    if review is None or review.is_resumed or review.is_cut_short:
        new = _new_jobs_by_class(cycle.state)
        yield from Round(cycle).through(jobs for key, jobs in new.items() if key not in reported)


def _new_jobs_by_class(state: ClusterState) -> dict[Hashable, EquivalenceClass]:
    job_classes: dict[Hashable, EquivalenceClass] = {}
    jobs = {job_of(pod) for pod in state.unreported.values()}
    for job in sorted(jobs, key=lambda job: job.listed_order or ()):
        job_classes.setdefault(job.listed_class, []).append(job)
    return job_classes
