"""Setting nodes aside for a large job that has waited too long, lest small ones starve it."""

from collections import Counter

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle, StarvingJob, cost, min_resources
from headrace.core.engine.demand import most_for_one_job
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.engine.gang_placement import large_enough
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.reservations import open_nodes
from headrace.core.engine.placement.search import Area, blocker
from headrace.core.engine.queue_order import Attempt, classes_that_fit
from headrace.core.ledger.nodes import View
from headrace.core.ledger.resources import UNLIMITED, Resources, plus, within
from headrace.core.projections.jobs import Job
from headrace.core.projections.node_filters import Ints, Mask
from headrace.core.projections.queue_info import QueueShares, excess, is_guaranteed, within_share
from headrace_schemas.devices import WHOLE_CARD_MILLI

# Of the jobs that are overdue, how many are looked at before the cycle gives up.
MAX_CANDIDATES = 16


def may_backfill(cycle: Cycle, starving: Job, attempt: Attempt) -> bool:
    """Only what can be evicted at any time, and whole, may borrow its nodes."""
    (job, batch, leaf), theirs = attempt, starving.spec
    wanted = cycle.charges.least_cost(batch)
    outranked = job.spec.queue == theirs.queue and job.spec.priority < theirs.priority
    return (
        cycle.state.policy.evictions
        and theirs.preempts
        and not theirs.next_job
        and job.spec.preemptible
        and not leaf.longest_min_runtime_ms
        and (outranked or not is_guaranteed(leaf, wanted, plus(leaf.allocated, wanted)))
        and (not job.is_placed or cycle.draft.backfill_of(job) == theirs.id)
        and not any(map(cycle.disruptions.covering, batch))
    )


def find_starving_job(cycle: Cycle) -> StarvingJob | None:
    state = cycle.state
    # One whole card is large only beside shares, which can keep every card partly taken.
    small_milli = WHOLE_CARD_MILLI - bool(state.allocations.sharing)
    if not state.catalog.queues:
        # As under kube-scheduler, no single pod keeps others off a node.
        small_milli = UNLIMITED
    large = (
        job_class
        for job_class in cycle.job_classes.values()
        if job_class[0].waiting_since_ms is not None
        and (job_class[0].request.gpu > small_milli or len(job_class[0].pods) > 1)
        and not cycle.is_stale(job_class[0])
    )
    waiting = [
        (-job.spec.priority, job.waiting_since_ms or 0, job.listed_order, job)
        for job in (job_class[0] for job_class in classes_that_fit(cycle, large, View.EMPTY))
    ]
    looked_at, next_due_ms = 0, list[int]()
    for _, since_ms, _, job in sorted(waiting):
        if (due_ms := since_ms + state.policy.starvation_ms) > state.now_ms:
            next_due_ms.append(due_ms)
            continue
        batch, leaf = cycle.batch_of(job), cycle.tree.leaf(job.spec.queue)
        wanted = cycle.charges.least_cost(batch)
        is_large = len(batch) > 1 or cost(batch).gpu > small_milli
        if leaf and is_large and _is_entitled(job, wanted, leaf):
            if (nodes := _nodes_to_drain(cycle, job, batch)) is not None:
                # A job that outranks this one takes them over in time, which may let others in.
                if next_due_ms:
                    cycle.wake_at(min(next_due_ms))
                fair = within_share(wanted, plus(leaf.allocated, wanted), leaf.fair_share)
                cap = excess(leaf, wanted, job.spec.preemptible)
                is_capped = bool(cap or cycle.charges.refusal_by_model(batch, leaf, wanted))
                return StarvingJob(job, nodes, fair, is_capped)
            if (looked_at := looked_at + 1) == MAX_CANDIDATES:
                break
    return None


def find_next_job(cycle: Cycle) -> StarvingJob | None:
    """The first that a NextJob names, and that could start once nodes have drained."""
    heads = (jobs[0] for jobs in cycle.state.job_index.job_classes.values())
    named = (job for job in heads if job.spec.next_job and job.waiting_since_ms is not None)
    for job in sorted(named, key=Job.order):
        batch, leaf = cycle.batch_of(job), cycle.tree.leaf(job.spec.queue)
        if not (batch and leaf) or batch[0] in EmptyCluster(cycle.state).infeasible_pods(job):
            continue
        wanted = cycle.charges.least_cost(batch)
        if within(wanted, most_for_one_job(leaf, job.spec.preemptible)) and (
            (nodes := _nodes_to_drain(cycle, job, batch)) is not None
        ):
            is_capped = excess(leaf, wanted, job.spec.preemptible) is not None
            return StarvingJob(job, nodes, True, is_capped)
    return None


def _is_entitled(job: Job, wanted: Resources, leaf: QueueShares) -> bool:
    """Whether it could start within its share if its queue ran nothing else."""
    return within_share(wanted, wanted, leaf.fair_share) and all(
        within(wanted, queue.limit)
        and all(limit.part_of(wanted) <= limit.amount for limit in queue.limits)
        and (job.spec.preemptible or is_guaranteed(queue, wanted, wanted))
        for queue in leaf.path
    )


def _nodes_to_drain(cycle: Cycle, job: Job, batch: Batch) -> Mask | None:
    """The freest nodes that would hold the batch once empty. They only get freer, so it sticks."""
    state = cycle.state
    if any(blocker(state, pod) for pod in batch):
        return None
    free = state.columns.free_gpu_milli(cycle.later).copy()
    for pod in (pod for borrower in cycle.borrowers_of(job) for pod in borrower.placed()):
        free[cycle.trial.placement_of(pod).node.row] += max(pod.shape.gpu_milli, pod.charge.gpu)
    candidates = _best_domain(cycle, job, batch, free)
    freest_first = np.lexsort((state.columns.facts.name_rank, -free))
    chosen = np.zeros_like(candidates)
    for shape, count in Counter(pod.shape for pod in batch).items():
        each = (slots(state.columns, shape, View.EMPTY) * candidates)[freest_first]
        if each.sum() < count:
            return None
        needed = (np.cumsum(each) - each < count) & (each > 0)
        chosen[freest_first[needed]] = True
    # Together they need at least their sum, whatever each would do with alone.
    capacity = (state.columns.free_gpu_milli(View.EMPTY) * candidates)[freest_first]
    short = min_resources(batch).gpu - int(capacity[chosen[freest_first]].sum())
    spare = capacity * ~chosen[freest_first]
    if spare.sum() < short:
        return None
    chosen[freest_first[(np.cumsum(spare) - spare < short) & (spare > 0)]] = True
    return chosen


def _best_domain(cycle: Cycle, job: Job, batch: Batch, free: Ints) -> Mask:
    state, rule = cycle.state, job.spec.layout.confinement
    facts = state.columns.facts
    admitted = facts.admitting_any({pod.shape for pod in batch})
    if state.catalog.reservations:
        admitted = admitted & open_nodes(state, batch)
    if (models := cycle.charges.models) and (leaf := cycle.tree.leaf(job.spec.queue)):
        admitted = admitted & models.nodes_within_bounds(batch, leaf)
    if rule is None or not rule.required_depth:
        return admitted
    domains = facts.labels.nested(rule.levels, rule.required_depth)
    fitting = np.flatnonzero(
        large_enough(state, batch, domains, Area(admitted), View.EMPTY)
    ).tolist()
    names, sums = list(domains.ids), domains.sums(free)
    best = min(fitting, key=lambda i: (-sums[i], names[i]), default=-1)
    return np.asarray(domains.only(best) & admitted)
