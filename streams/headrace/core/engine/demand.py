"""The queues' demand and fair shares, without the pods that could not run in an empty cluster.

A share that its queue can never use would be lost to the queues that could.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import QuotaHeadroom, next_batch
from headrace.core.engine.empty_cluster import EmptyCluster
from headrace.core.engine.placement.search import fits_any_node
from headrace.core.engine.shared_claims import count_all_unpaid
from headrace.core.ledger.nodes import NOW
from headrace.core.ledger.resources import NOTHING, Resources, Shape, least, plus, total, within
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.job_index import ClassHead, EquivalenceClass
from headrace.core.projections.jobs import Job
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import Bound
from headrace.core.state import ClusterState


def queue_tree(state: ClusterState, *, reuse: bool = False) -> QueueTree:
    """One that is reused is divided only where something changed, and spoils the last one."""
    queues, tree = tuple(state.catalog.queues.values()), state.columns.tree if reuse else None
    rules = tuple(state.catalog.queue_policies.values()), state.spending.exhausted
    if tree is None or tree.made_from != queues or tree.made_under != rules:
        tree = QueueTree(queues, state.allocations.shareable, *rules)
    if reuse:
        tree.cluster, state.columns.tree = state.allocations.shareable, tree
    tree.tally(state.job_index.demand, state.history.usage, _infeasible_demand(state, tree))
    if state.catalog.queues and state.allocations.claims.by_key:
        count_all_unpaid(state.allocations.claims, tree)
    if state.catalog.queues and state.catalog.reservations:
        _set_reserved_nodes_aside(state, tree)
    tree.divide(state.policy.usage_weight_milli)
    return tree


def _set_reserved_nodes_aside(state: ClusterState, tree: QueueTree) -> None:
    """A share of nodes that a queue may not use would let another keep all of the open ones."""
    by_row: dict[int, list[tuple[str, ...]]] = {}
    for each, nodes in state.reservations.by_start:
        for row in np.flatnonzero(nodes).tolist() if each.start_ms <= state.now_ms else ():
            by_row.setdefault(row, []).append(each.queues)
    waiting = {q.name for q in tree.queues.values() if q.request.gpu > q.allocated.gpu}
    held: dict[QueueShares, list[Resources]] = {}
    idle = []
    for row, admitted in by_row.items():
        node, used = state.allocations.rows[row], []
        for pod in node.pods.values():
            if pod.job and not pod.leaving and (leaf := tree.charged_for(pod.job)):
                used.append(pod.charge)
                if all(any(q.name in names for q in leaf.path) for names in admitted):
                    held.setdefault(leaf, []).append(pod.charge)
        # A queue that they are for needs its share of them to evict what is in its way.
        if any(map(waiting.isdisjoint, admitted)):
            left = plus(node.shareable(), total(used), -1)
            keyed = {key: amount for key, amount in left.keyed.items() if amount > 0}
            idle.append(Resources(max(0, left.gpu), max(0, left.cpu), max(0, left.memory), keyed))
    tree.cluster = plus(tree.cluster, total(idle), -1)
    for leaf, charges in held.items():
        amounts = total(charges)
        for queue in leaf.path:
            queue.reserved = plus(queue.reserved, amounts)


class _Feasibility(NamedTuple):
    """Of one job."""

    is_stable: bool
    """Nothing but the job and the nodes' own objects had a say."""
    infeasible: Resources
    """The part of its request that the nodes could never hold."""
    next_cost: Resources
    """The least that its next pods would cost."""


@dataclass(slots=True)
class _JudgedQueue:
    """What is known of a queue's classes, so that a cycle looks only at those that changed."""

    leaf: QueueShares | None = None
    stable: dict[ClassHead, _Feasibility] = field(default_factory=dict)
    feasible: set[ClassHead] = field(default_factory=set)
    """Those of them that add nothing to `infeasible`, under that leaf's bounds."""
    others: list[tuple[ClassHead, int]] | None = None
    """With their classes' sizes, if `infeasible` holds for as long as these stay."""
    infeasible: Resources | None = None

    def update(
        self,
        state: ClusterState,
        leaf: QueueShares | None,
        heads: list[ClassHead],
        judge: Callable[[ClassHead], _Feasibility],
    ) -> None:
        if leaf is not self.leaf:
            self.leaf, self.feasible, self.others = leaf, set(), None
        if len(self.stable) > 2 * len(heads):
            self.stable = {head: self.stable[head] for head in heads if head in self.stable}
            self.feasible.intersection_update(heads)
        unsure = filterfalse(self.feasible.__contains__, heads)
        if (others := [(head, len(head.job_class)) for head in unsure]) == self.others:
            return
        bounds = (most_for_one_job(leaf, False), most_for_one_job(leaf, True)) if leaf else None
        # What is left under a policy's limits changes with what runs.
        left = _left_under_policies(state, leaf) if leaf and leaf.has_bounds else None
        parts, holds = [], left is None
        for head, _ in others:
            found = self.stable.get(head) or judge(head)
            if part := _infeasible_of(state, head.job_class, found, bounds, left):
                parts.append(part)
            if found.is_stable:
                self.stable[head] = found
                if not part and left is None:
                    self.feasible.add(head)
            holds &= found.is_stable
        self.others = [each for each in others if each[0] not in self.feasible] if holds else None
        self.infeasible = total(parts) if parts else None


def _infeasible_demand(state: ClusterState, tree: QueueTree) -> dict[str, Resources]:
    """By queue. An equivalence class is judged by its first job."""
    # Costs are keyed by model only in a tree that has some.
    mark, cached = (state.allocations.described_nodes.mark, tree.has_models), state.columns.cached
    last_mark, known = cached.pop("feasibility", (mark, {}))
    judged: dict[str, _JudgedQueue] = {}
    empty = cache(partial(EmptyCluster, state))
    charges, by_shape = QuotaHeadroom(state, tree), dict[Shape, _Feasibility]()

    def judge(head: ClassHead) -> _Feasibility:
        spec, shape = head.job_class[0].spec, head.shape
        if not (shape and shape.depends_on_nodes_alone) or spec.problem or spec.layout.confinement:
            return _feasibility(state, empty, charges, head)
        # Nothing else of one such pod has a say, and in a backlog each queue has its like.
        if shape not in by_shape:
            by_shape[shape] = _feasibility(state, empty, charges, head)
        return by_shape[shape]

    for queue, heads in state.job_index.class_heads.by_queue.items():
        judged[queue] = (last_mark == mark and known.get(queue)) or _JudgedQueue()
        judged[queue].update(state, tree.leaf(queue), heads, judge)
    cached["feasibility"] = mark, judged
    return {name: each.infeasible for name, each in judged.items() if each.infeasible}


def _infeasible_of(
    state: ClusterState,
    jobs: EquivalenceClass,
    found: _Feasibility,
    bounds: tuple[Resources, Resources] | None,
    left: dict[Bound, int] | None,
) -> Resources | None:
    job = jobs[0]
    if bounds and not within(found.next_cost, bounds[job.spec.preemptible]):
        return plus(NOTHING, plus(job.request, job.allocated, -1), len(jobs))
    if found.infeasible is not NOTHING:
        count = len(jobs) if found.is_stable else _count_alike(state, jobs)
        return plus(NOTHING, found.infeasible, count)
    if left and (beyond := _count_beyond(left, found.next_cost, len(jobs))):
        return plus(NOTHING, plus(job.request, job.allocated, -1), beyond)
    return None


def _left_under_policies(state: ClusterState, leaf: QueueShares) -> dict[Bound, int]:
    """Of each limit that a QueuePolicy sets on it, if it had those to itself."""
    own = state.job_index.demand.get(leaf.name)
    limits = (limit for queue in leaf.path for limit in queue.limits)
    return {each: each.amount - (each.part_of(own.allocated) if own else 0) for each in limits}


def _count_beyond(left: dict[Bound, int], cost: Resources, count: int) -> int:
    """Of so many alike jobs, those that the limits leave no room for. The others use it up."""
    parts = {limit: part for limit in left if (part := limit.part_of(cost))}
    fitting = max(0, min([count, *(left[limit] // part for limit, part in parts.items())]))
    for limit, part in parts.items():
        left[limit] -= fitting * part
    return count - fitting


def _feasibility(
    state: ClusterState, empty: Callable[[], EmptyCluster], charges: QuotaHeadroom, head: ClassHead
) -> _Feasibility:
    job = head.job_class[0]
    # Such a job's request is not counted in the first place.
    if job.is_blocked:
        return _Feasibility(True, NOTHING, NOTHING)
    pods = [pod for pods in job.sets.values() for pod in pods.pending]
    is_stable = all(pod.shape.depends_on_nodes_alone for pod in pods)
    # The columns of what is free now are there already, and mostly settle it.
    is_alone = is_stable and job.only_set and len(pods) == 1 and not job.spec.layout.confinement
    fits_now = is_alone and fits_any_node(state, pods[0].shape, NOW)
    unfit = [] if fits_now else empty().infeasible_pods(job)
    infeasible = [pod.charge for pod in unfit if not pod.shape.needs.obstacle]
    # Where it may choose its pods, those of its next batch need not be the cheapest.
    has_choice = job.min_children or len({pod.shape for pod in pods}) > 1
    batch = next_batch(state, job) if not any(pod.backoff for pod in pods) else []
    if has_choice and len(batch) < len(pods):
        batch = []
    never_held = total(infeasible) if infeasible else NOTHING
    return _Feasibility(is_stable, never_held, charges.least_cost(batch))


def _count_alike(state: ClusterState, jobs: EquivalenceClass) -> int:
    """The jobs that are as infeasible as the first. Their namespaces and labels may differ."""
    if len(jobs) == 1:
        return 1
    empty, alike = EmptyCluster(state), Counter[object]()
    example: dict[object, Job] = {}
    for job in jobs:
        (pod,) = job.pods.values()
        has_affinity = pod.shape.needs.pod_rules and pod.shape.needs.pod_rules.affinity
        key = pod.namespace, has_affinity and empty.selects_itself(pod)
        example.setdefault(key, job)
        alike[key] += 1
    return sum(alike[key] for key, job in example.items() if empty.infeasible_pods(job))


def most_for_one_job(leaf: QueueShares, preemptible: bool) -> Resources:
    """If its queues had nothing else."""
    most = leaf.limit
    for queue in leaf.path:
        most = least(most, queue.limit)
        if not preemptible:
            most = most._replace(gpu=min(most.gpu, queue.quota.gpu))
    return most
