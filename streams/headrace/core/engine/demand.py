"""The queues' demand and fair shares, without the pods that could not run in an empty cluster.

A share that its queue can never use would be lost to the queues that could. The test counts, and
does not search: a job that it calls infeasible is so, and a few gangs of unlike pods that cannot be
packed get past it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from headrace.core.engine.cycle_state import QuotaHeadroom, next_batch
from headrace.core.engine.placement.affinity_and_spread import (
    affinity_checks,
    selected_pods,
    selects,
)
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import blocker, fits_any_node
from headrace.core.engine.placement.volumes import plan_volumes
from headrace.core.engine.shared_claims import count_all_unpaid
from headrace.core.ledger.nodes import EMPTY, NOW
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, Shape, least, plus, total, within
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.job_index import ClassHead, EquivalenceClass
from headrace.core.projections.jobs import Job, Part, PodSet
from headrace.core.projections.node_columns import Domains, Ints, Mask, passing
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import Bound
from headrace.core.state import ClusterState
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.rules import PodTerm

# Of one gang. Every pair of them is compared.
MAX_COMPARED_SHAPES = 16
# Small enough that a sum over all nodes cannot overflow.
_MOST = 1 << 46


class EmptyCluster:
    """Valid until the ledger next changes."""

    def __init__(self, state: ClusterState) -> None:
        self.state = state
        self._slots: dict[Shape, Ints] = {}

    def infeasible_pods(self, job: Job) -> list[PodState]:
        """All that are pending if it could never have its minimum, else those that never fit."""
        state, pods = self.state, job.only_set.pending if job.only_set else []
        is_alone = len(pods) == 1 and not job.spec.layout.confinement
        if is_alone and depends_on_nodes_alone(shape := pods[0].shape):
            # The columns of what is free now are there already, and mostly settle it.
            fits = fits_any_node(state, shape, NOW) or fits_any_node(state, shape, EMPTY)
            return [] if fits else pods[:]
        has_devices = is_alone and shape.plain and not (shape.needs.pod_rules or shape.needs.claims)
        if has_devices and fits_any_node(state, shape, NOW) and not blocker(state, pods[0]):
            return []
        gang = _Gang(self, job)
        everywhere = self.state.columns.facts.labels.nested((), 0)
        if not gang.fits(job.spec.layout, everywhere).any():
            return gang.pods
        unfit = {shape for shape, each in gang.slots.items() if not each.any()}
        return [pod for pod in gang.pods if pod.shape in unfit]

    def slots(self, shape: Shape) -> Ints:
        if shape not in self._slots:
            each = slots(self.state.columns, shape, EMPTY)
            self._slots[shape] = np.minimum(each, 1) if shape.needs.host_ports else each
        return self._slots[shape]

    def selects_itself(self, pod: PodState) -> bool:
        return self.has_affinity_to(pod, pod)

    def has_affinity_to(self, pod: PodState, other: PodState) -> bool:
        return all(selects(self.state, term, other) for term in _affinity(pod.shape))


class _Gang:
    """Each of its tests gives a mask of the domains that pass, by their ids."""

    def __init__(self, empty: EmptyCluster, job: Job) -> None:
        self._empty, self._state, self._job = empty, empty.state, job
        self._labels = empty.state.columns.facts.labels
        self.pods = [pod for pods in job.sets.values() for pod in pods.pending]
        examples = {pod.shape: pod for pod in self.pods}
        self.slots = {
            shape: empty.slots(shape) * self._allowed(pod) for shape, pod in examples.items()
        }
        """At most how many pods of each shape each node could take."""

    def _allowed(self, pod: PodState) -> Mask:
        """The nodes that the pod's volumes, and the pods that it must be near, leave to it."""
        state, nodes, rules = self._state, self._labels.present, pod.shape.needs.pod_rules
        if blocker(state, pod):
            return np.zeros_like(nodes)
        if pod.shape.needs.claims:
            # Other pods use up capacity and unbound volumes, and so those do not count.
            checks = plan_volumes(state, pod).checks
            nodes = passing(nodes, (c for c in checks if c.constraint == "VolumeAffinity"))
        if rules is None:
            return nodes
        keys = [rule.topology_key for rule in rules.spread if rule.required]
        for key in (*keys, *(term.topology_key for term in rules.affinity)):
            nodes = nodes & self._labels.domains(key).labelled
        if rules.affinity and not any(self._empty.has_affinity_to(pod, p) for p in self.pods):
            nodes = passing(nodes, affinity_checks(state, pod, rules.affinity, NOW))
        return nodes

    def fits(self, part: Part, domains: Domains) -> Mask:
        rule = part.confinement
        if not (rule and rule.required_depth):
            return self._fits_within(part, domains)
        if not any(self._missing(self._job.sets[leaf.name]) for leaf in part.leaves()):
            return np.ones(len(domains.ids), np.bool_)
        own = self._labels.nested(rule.levels, rule.required_depth)
        nodes = self._fits_within(part, own)[own.of_row] & own.labelled
        return domains.sums(nodes.astype(np.int64)) > 0

    def _fits_within(self, part: Part, domains: Domains) -> Mask:
        if part.children:
            fitting = np.sum([self.fits(child, domains) for child in part.children], axis=0)
            fits = fitting >= self._job.needs_of(part)
        else:
            pods = self._job.sets[part.name]
            most = np.zeros(len(domains.ids), np.int64)
            for shape, count in Counter(pod.shape for pod in pods.pending).items():
                most += np.minimum(domains.sums(self.slots[shape]), count)
            fits = most >= self._missing(pods)
        if len(needed := list(self._needed(part))) > 1:
            for each in self._together(needed, domains):
                fits = fits & each
        return np.asarray(fits)

    def _missing(self, pods: PodSet) -> int:
        return min(pods.missing, len(pods.pending))

    def _needed(self, part: Part) -> Iterator[PodState]:
        """As many of each shape as it has to place, whichever pods and subgroups it chooses."""
        if not part.children:
            pods, seen = self._job.sets[part.name], Counter[Shape]()
            spare = len(pods.pending) - self._missing(pods)
            for pod in pods.pending:
                seen[pod.shape] += 1
                if seen[pod.shape] > spare:
                    yield pod
        elif self._job.needs_of(part) == len(part.children):
            for child in part.children:
                yield from self._needed(child)

    def _together(self, pods: list[PodState], domains: Domains) -> Iterator[Mask]:
        counts = Counter(pod.shape for pod in pods)
        for shape in list(counts)[:MAX_COMPARED_SHAPES]:
            # A larger pod takes at least the place of a smaller one.
            larger = sum(count for other, count in counts.items() if other.is_at_least(shape))
            yield domains.sums(self._empty.slots(shape)) >= larger
            rules = shape.needs.pod_rules
            for term in rules.anti_affinity if rules else ():
                yield self._apart(term, pods, domains)
            if _affinity(shape):
                yield self._near(shape, pods, domains)
        if len(counts) > 1:
            yield from self._totals(pods, domains)

    def _apart(self, term: PodTerm, pods: list[PodState], domains: Domains) -> Mask:
        """Pods that have the term and match it need a value of its label each."""
        unmatched = {pod.shape for pod in self.pods if not selects(self._state, term, pod)}
        apart = [p for p in pods if (term, None) in p.shape.imposed and p.shape not in unmatched]
        each = np.zeros_like(domains.of_row)
        for shape in {pod.shape for pod in apart}:
            each = each + self.slots[shape]
        values = self._labels.domains(term.topology_key)
        rows = np.flatnonzero((each > 0) & values.labelled)
        _, firsts = np.unique(domains.of_row[rows] * len(values.ids) + values.of_row[rows], True)
        each = np.where(values.labelled, 0, each)
        each[rows[firsts]] = 1
        return domains.sums(each) >= len(apart)

    def _near(self, shape: Shape, pods: list[PodState], domains: Domains) -> Mask:
        """Pods that can only be near one another must share a value of each term's label."""
        alike, terms = [pod for pod in pods if pod.shape is shape], _affinity(shape)
        each, state = self.slots[shape], self._state
        neighbours = [pod for pod in self.pods if self._empty.has_affinity_to(alike[0], pod)]
        is_closed = neighbours and all(_affinity(pod.shape) == terms for pod in neighbours)
        if is_closed and not selected_pods(state, terms, NOW).any():
            for term in terms:
                each = each * (self._labels.domains(term.topology_key).totals(each) >= len(alike))
        return domains.sums(each) >= len(alike)

    def _totals(self, pods: list[PodState], domains: Domains) -> Iterator[Mask]:
        columns, shapes = self._state.columns, {pod.shape for pod in pods}
        usable = np.logical_or.reduce([self.slots[shape] > 0 for shape in shapes])
        wanted = total(pod.shape.min_resources for pod in pods)
        for resource, amount in (("cpu", wanted.cpu), ("memory", wanted.memory)):
            free = columns.free(resource, EMPTY)
            if free.max() <= _MOST:
                yield domains.sums(free * usable) >= amount
        if columns.has_only_plain_cards and all(s.is_simple or not s.wants_gpus for s in shapes):
            gpus = columns.free_gpu_milli(EMPTY) * usable
            if not any(shape.is_fraction for shape in shapes):
                gpus = _most_cards_used(pods, gpus // WHOLE_CARD_MILLI) * WHOLE_CARD_MILLI
            yield domains.sums(gpus) >= wanted.gpu


def _most_cards_used(pods: list[PodState], cards: Ints) -> Ints:
    """On nodes with so many cards, by any choice of the pods."""
    most = int(cards.max(initial=0))
    sums = 1  # A bit for each number of cards that some of the pods add up to.
    for pod in pods:
        sums |= (sums << min(pod.shape.card_count, most + 1)) & ((2 << most) - 1)
    return np.array([(sums & ((2 << n) - 1)).bit_length() - 1 for n in range(most + 1)])[cards]


def depends_on_nodes_alone(shape: Shape) -> bool:
    is_plain = shape.is_simple or not shape.wants_gpus
    return is_plain and not (shape.needs.pod_rules or shape.needs.claims or shape.needs.devices)


def _affinity(shape: Shape) -> tuple[PodTerm, ...]:
    return shape.needs.pod_rules.affinity if shape.needs.pod_rules else ()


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


@dataclass(slots=True)
class _Feasibility:
    """Of one job."""

    head: ClassHead | None
    """Made anew whenever the job changes. None if more than the job and the nodes had a say."""
    infeasible: Resources
    """The part of its request that the nodes could never hold."""
    next_cost: Resources
    """The least that its next pods would cost."""


@dataclass(slots=True)
class _Cache:
    nodes_mark: tuple[int, bool]
    """With whether costs are keyed by model."""
    jobs: dict[Job, _Feasibility] = field(default_factory=dict)


def _infeasible_demand(state: ClusterState, tree: QueueTree) -> dict[str, Resources]:
    """By queue. An equivalence class is judged by its first job."""
    mark, cached = (state.allocations.described_nodes.mark, tree.has_models), state.columns.cached
    last: _Cache = cached.pop("feasibility", None) or _Cache(mark)
    known, empty = last.jobs if last.nodes_mark == mark else {}, None
    cache = cached["feasibility"] = _Cache(mark)
    by_queue: dict[str, Resources] = {}
    charges = QuotaHeadroom(state, tree)
    for queue, heads in state.job_index.class_heads.by_queue.items():
        leaf, infeasible = tree.leaf(queue), []
        bounds = leaf and (most_for_one_job(leaf, False), most_for_one_job(leaf, True))
        left = _left_under_policies(state, leaf) if leaf and leaf.has_bounds else None
        for head in heads:
            job = (jobs := head.job_class)[0]
            if (found := known.get(job)) is None or found.head is not head:
                empty = empty or EmptyCluster(state)
                found = _feasibility(empty, charges, head)
            cache.jobs[job] = found
            if bounds and not within(found.next_cost, bounds[job.spec.preemptible]):
                infeasible.append(plus(NOTHING, plus(job.request, job.allocated, -1), len(jobs)))
            elif found.infeasible is not NOTHING:
                count = len(jobs) if found.head else _count_alike(state, jobs)
                infeasible.append(plus(NOTHING, found.infeasible, count))
            elif left and (beyond := _count_beyond(left, found.next_cost, len(jobs))):
                infeasible.append(plus(NOTHING, plus(job.request, job.allocated, -1), beyond))
        if infeasible:
            by_queue[queue] = total(infeasible)
    return by_queue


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


def _feasibility(empty: EmptyCluster, charges: QuotaHeadroom, head: ClassHead) -> _Feasibility:
    state, job = empty.state, head.job_class[0]
    # Such a job's request is not counted in the first place.
    if job.is_blocked:
        return _Feasibility(head, NOTHING, NOTHING)
    pods = [pod for pods in job.sets.values() for pod in pods.pending]
    is_stable = all(depends_on_nodes_alone(pod.shape) for pod in pods)
    unfit = empty.infeasible_pods(job)
    infeasible = [pod.charge for pod in unfit if not pod.shape.needs.obstacle]
    # Where it may choose its pods, those of its next batch need not be the cheapest.
    has_choice = job.min_children or len({pod.shape for pod in pods}) > 1
    batch = next_batch(state, job) if not any(pod.backoff for pod in pods) else []
    if has_choice and len(batch) < len(pods):
        batch = []
    return _Feasibility(
        head if is_stable else None,
        total(infeasible) if infeasible else NOTHING,
        charges.least_cost(batch),
    )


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
