"""A cycle's work for Reservations: choosing their nodes, and evicting the pods that yield to them.

Only a pod whose bind said so is ever evicted for one. Any other stays, and is in its way.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.decision_draft import Eviction
from headrace.core.engine.placement.node_resources import UNFIT, costs
from headrace.core.engine.placement.reservations import (
    conflicts,
    lasting_nodes,
    open_nodes,
    why_not_evictable,
)
from headrace.core.engine.placement.search import Area
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.message_texts import reservation_title
from headrace.core.projections.jobs import Job, PodSet, job_of
from headrace.core.projections.node_masks import Mask
from headrace.core.projections.reserved_nodes import FOREVER_MS, admits, names_in, overlap
from headrace.core.reservation_status import pods_in_the_way
from headrace.core.state import ClusterState
from headrace_schemas.decisions import ReservedNodes
from headrace_schemas.reservations import Reservation

# A pod goes at the first. The later ones count only if that is deleted, or moved.
MAX_YIELDED_TO = 4
_NAME_BYTES = 3
_FIELD_BYTES = 16


def prepare(cycle: Cycle) -> None:
    """First in a cycle, since every placement depends on which nodes are reserved."""
    state, reservations = cycle.state, [each for each, _ in cycle.state.reservations.by_start]
    for each in sorted(reservations, key=lambda each: (each.created_ms, each.name)):
        cycle.wake_at(each.start_ms if state.now_ms < each.start_ms else each.end_ms)
        if each.count is None or each.pool:
            continue
        if (nodes := _choose_nodes(state, each)) != state.chosen_nodes.get(each.uid):
            choice = ReservedNodes(reservation=each.name, uid=each.uid, nodes=nodes)
            if cycle.draft.spend(len(choice.encode()) + _FIELD_BYTES):
                cycle.draft.reserved_nodes.append(choice)
                cycle.trial.assign(state, "chosen_nodes", {**state.chosen_nodes, each.uid: nodes})
    if longest := sorted(len(each.name) + _NAME_BYTES for each in reservations)[-MAX_YIELDED_TO:]:
        cycle.draft.yield_bytes = _FIELD_BYTES + sum(longest)


def _choose_nodes(state: ClusterState, reservation: Reservation) -> tuple[str, ...]:
    """It keeps what it has, since those nodes are draining, unless a node is of no use to it."""
    facts, rows, count = state.columns.facts, state.allocations.rows, reservation.count or 0
    matching = facts.labels.matching(reservation.selector or ()) & ~facts.in_other_pool
    kept, free = np.zeros_like(matching), matching.copy()
    for other, nodes in state.reservations.by_start:
        if other is reservation:
            kept = nodes & matching
        elif overlap(reservation, other):
            free &= ~nodes
    chosen: list[str] = []
    if reservation.queues:
        good = free & facts.healthy
        tiers = [kept & good, good & ~kept, kept & ~good, free & ~good & ~kept]
    elif state.now_ms < reservation.start_ms:
        tiers = [kept & free, free & ~kept, kept & ~free]
    else:
        # Maintenance takes a node down, or even away, and that must not cost a further one.
        had = names_in(reservation, state.chosen_nodes)
        chosen = [name for name in had if not (name in state.nodes and state.nodes[name].object)]
        tiers = [kept, free & ~kept]
    for tier in tiers:
        if (missing := count - len(chosen)) > 0:
            found = [rows[row] for row in np.flatnonzero(tier)]
            if len(found) > missing:
                found.sort(key=partial(_soonest_free, state, reservation))
            chosen += (node.name for node in found[:missing])
    return tuple(sorted(chosen[:count]))


def _soonest_free(
    state: ClusterState, reservation: Reservation, node: NodeState
) -> tuple[int, int, str]:
    """Of those that will be free in time, the one with the least work of others on it."""
    ends_ms = (end_ms or FOREVER_MS for _, end_ms in pods_in_the_way(state, reservation, node))
    others = (pod for pod in node.pods.values() if not admits(state.catalog, reservation, pod))
    free_ms = max([reservation.start_ms, state.now_ms, *ends_ms])
    return free_ms, sum(pod.charge.gpu for pod in others), node.name


def lasting_first(
    state: ClusterState, batch: Batch, area: Area, evicts: bool = False
) -> Iterator[Area]:
    """The areas to try in turn: where the batch can run to its end, and then as a last resort."""
    lasting, present = lasting_nodes(state, batch, evicts), state.columns.facts.labels.present
    if lasting[present].all():
        yield area
        return
    yield area.narrowed(lasting)
    if ((allowed := open_nodes(state, batch, evicts)) != lasting).any():
        yield area.narrowed(allowed)


def fits_open_node(state: ClusterState, pod: PodState, view: View, evicts: bool = False) -> bool:
    fitting = costs(state.columns, pod.shape, view) != UNFIT
    return bool((fitting & open_nodes(state, [pod], evicts)).any())


def note_last_resorts(cycle: Cycle) -> None:
    """Last in a cycle: say of each pod that it binds at whose start that pod will be evicted."""
    state, draft, reserved = cycle.state, cycle.draft, cycle.state.reservations
    bound = [pod for key in cycle.assumed if (pod := state.pods[key]).node and not pod.nominated]
    own = {pod: {each.name for each in conflicts(state, pod, state.now_ms)} for pod in bound}
    for job in dict.fromkeys(map(job_of, bound)):
        started = [pod for pod in job.placed() if not pod.nominated]
        names = {name for pod in started for name in own.get(pod, pod.yields_to or ())}
        for at in sorted(reserved.position[name] for name in names if name in reserved.position):
            each, nodes = reserved.by_start[at]
            yielding = (p for p in started if each.name in own.get(p, p.yields_to or ()))
            for pod in _with_dependents(job, list(_among(state, nodes, yielding))):
                earlier = draft.yields_to.get(pod, ())
                if (
                    pod in own
                    and len(earlier) < MAX_YIELDED_TO
                    and not why_not_evictable(state, pod)
                ):
                    draft.yields_to[pod] = *earlier, each.name


def evict_at_start(cycle: Cycle) -> None:
    state = cycle.state
    # What cannot be read may have been deleted, or have let the pod's queue in.
    if (
        not state.policy.evictions
        or state.charges_are_unknown
        or "Reservation" in state.unavailable
    ):
        return
    for each, nodes in state.reservations.by_start:
        if each.start_ms > state.now_ms:
            return
        by_job: dict[Job, Batch] = {}
        for row in np.flatnonzero(nodes & state.columns.per_node("yields", _has_yielding_pods)):
            for pod in state.allocations.rows[row].pods.values():
                if _yields(state, pod, each) and not (pod.leaving or pod.nominated):
                    by_job.setdefault(job_of(pod), []).append(pod)
        for job in sorted(by_job, key=lambda job: job.spec.id):
            # The binder withdraws a bind that comes too late, and that costs the pod nothing.
            if not (job.spec.unavailable or any(pod.command for pod in job.placed())):
                cycle.trial.attempt(_evict, cycle, each, job, by_job[job])


def _evict(cycle: Cycle, reservation: Reservation, job: Job, pods: Batch) -> bool:
    victims: Batch = []

    def take(candidates: Batch) -> None:
        for pod in sorted(candidates, key=pod_order, reverse=True):
            refusal = pod.eviction_backoff
            if not (
                cycle.disruptions.shields(pod) or (refusal and not cycle.is_due(refusal.retry_ms))
            ):
                cycle.disruptions.spend(pod, +1)
                cycle.trial.on_roll_back(partial(cycle.disruptions.spend, pod, -1))
                victims.append(pod)

    take(pods)
    rest = set(_with_dependents(job, victims)).difference(pods)
    take([pod for pod in rest if _yields(cycle.state, pod, reservation) and not pod.nominated])
    for pod in victims:
        cycle.trial.set_evicted(pod, True)
    evicted = [Eviction(pod, None, None) for pod in victims]
    if not (evicted and cycle.draft.record("evict_for_reservation", job, evicted=evicted)):
        return False
    cycle.draft.yields_to |= dict.fromkeys(victims, (reservation.name,))
    return True


def _with_dependents(job: Job, pods: Batch) -> Batch:
    """These placed pods, and those of their job that could do nothing without them."""
    if job.spec.lone or not pods:
        return pods
    if job.spec.evicted_whole or any(pod.membership.leader for pod in pods):
        return list(job.placed())
    for pod in pods:
        job.count(pod, -1)
    useless = job.in_short_parts(job.placed(), PodSet.is_complete)
    for pod in pods:
        job.count(pod, +1)
    return [*pods, *useless]


def reservation_fault(state: ClusterState, pod: PodState, now_ms: int) -> str | None:
    """Of the node of an open bind, which time or a new Reservation may have overtaken."""
    first = next(conflicts(state, pod, now_ms), None)
    if first is None or (now_ms < first.start_ms and first.name in (pod.yields_to or ())):
        return None
    before = ", which starts before the pod would end" if now_ms < first.start_ms else ""
    return f"is in {reservation_title(first)}{before}"


def still_yields(state: ClusterState, pod: PodState) -> bool:
    """For an open eviction. The Reservation may since have been changed, or be over."""
    job = pod.job
    for each, nodes in state.reservations.by_start:
        if job and each.start_ms <= state.now_ms and _yields(state, pod, each):
            pods = (p for p in job.pods.values() if _yields(state, p, each))
            # Its pods on those nodes may have gone first, and left the rest with nothing to do.
            is_broken = job.placed_count + job.evicting_count < job.minimum
            if is_broken or any(_among(state, nodes, pods)):
                return True
    return False


def _yields(state: ClusterState, pod: PodState, reservation: Reservation) -> bool:
    is_marked = pod.job is not None and reservation.name in (pod.yields_to or ())
    return is_marked and not admits(state.catalog, reservation, pod)


def _among(state: ClusterState, nodes: Mask, pods: Iterable[PodState]) -> Iterator[PodState]:
    return (pod for pod in pods if pod.node and nodes[state.nodes[pod.node].row])


def _has_yielding_pods(node: NodeState) -> bool:
    return any(pod.yields_to for pod in node.pods.values())
