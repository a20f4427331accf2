"""Which pending pods could not run even in an empty cluster.

The test counts, and does not search: a job that it calls infeasible is so, and a few gangs of
unlike pods that cannot be packed get past it.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from headrace.core.engine.placement.affinity_and_spread import (
    affinity_checks,
    selected_pods,
    selects,
)
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import blocker, fits_any_node
from headrace.core.engine.placement.volumes import plan_volumes
from headrace.core.ledger.nodes import EMPTY, NOW
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape, total
from headrace.core.projections.jobs import Job, Part, PodSet
from headrace.core.projections.node_labels import Domains
from headrace.core.projections.node_masks import Ints, Mask, passing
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
        if is_alone and (shape := pods[0].shape).depends_on_nodes_alone:
            return [] if fits_any_node(state, shape, EMPTY) else pods[:]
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


def _affinity(shape: Shape) -> tuple[PodTerm, ...]:
    return shape.needs.pod_rules.affinity if shape.needs.pod_rules else ()
