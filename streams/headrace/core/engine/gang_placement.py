"""Placing a batch whole or not at all, subgroup by subgroup, within its topology domains."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import Area
from headrace.core.ledger.nodes import LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.jobs import Job, Part, TopologyConstraint
from headrace.core.projections.node_filters import UNLABELLED, Domains, Ints, Mask
from headrace.core.state import ClusterState
from headrace_schemas.groups import Workload

# Domains that looked large enough and then failed, for one batch. Subgroups multiply them.
MAX_FAILED_DOMAINS = 64


class PodPlacer(Protocol):
    """How each pod gets its node: from what is free, or by evictions."""

    honours_preferences: bool

    def place_pod(self, pod: PodState, area: Area) -> bool: ...

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterable[int]:
        """The ids of those that might hold all of these pods, best first."""


class FreeResources:
    """What is free, or will be once the pods that are leaving have left."""

    honours_preferences = True

    def __init__(self, cycle: Cycle, *, may_wait: bool = True) -> None:
        self._cycle = cycle
        self.view = cycle.later if may_wait else NOW

    def place_pod(self, pod: PodState, area: Area) -> bool:
        return self._cycle.place_free(pod, area, self.view is LATER)

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterable[int]:
        state = self._cycle.state
        enough = large_enough(state, pods, domains, area, self.view)
        waits = ~large_enough(state, pods, domains, area, NOW)
        free = domains.sums(_slots_in(state, pods[0].shape, area, self.view))
        names = list(domains.ids)
        # The tightest first, which keeps the emptier ones for larger jobs.
        return sorted(np.flatnonzero(enough).tolist(), key=lambda i: (waits[i], free[i], names[i]))


def large_enough(
    state: ClusterState, pods: Batch, domains: Domains, area: Area, view: View
) -> Mask:
    """By domain id. Shapes are counted apart, so a mixed batch may still not fit."""
    enough = np.arange(len(domains.ids)) != UNLABELLED
    for shape, count in Counter(pod.shape for pod in pods).items():
        enough &= domains.sums(_slots_in(state, shape, area, view)) >= count
    return np.asarray(enough)


def keeps_domains(
    state: ClusterState, job: Job, part: Part, nodes: Mapping[PodState, NodeState]
) -> bool:
    """Whether these unplaced pods, on these nodes, would meet every required topology level."""
    if (rule := part.confinement) and rule.required_depth:
        of_row = state.columns.facts.labels.nested(rule.levels, rule.required_depth).of_row
        sets = [job.sets[leaf.name] for leaf in part.leaves()]
        wanted = {int(of_row[node.row]) for pod, node in nodes.items() if job.set_of(pod) in sets}
        occupied = set(of_row[_anchor_rows(state, job, part)].tolist()) - {UNLABELLED}
        if UNLABELLED in wanted or not (wanted <= occupied if occupied else len(wanted) <= 1):
            return False
    return all(keeps_domains(state, job, child, nodes) for child in part.children)


def _anchor_rows(state: ClusterState, job: Job, part: Part) -> list[int]:
    """The nodes of the pods that later ones join. Nominations count only if nothing has started."""
    placed = [pod for leaf in part.leaves() for pod in job.sets[leaf.name].placed.values()]
    anchors = [pod for pod in placed if not pod.nominated] or placed
    return [state.nodes[name].row for name in {pod.node for pod in anchors} if name]


class GangPlacer:
    def __init__(self, cycle: Cycle, job: Job, pod_placer: PodPlacer) -> None:
        self._cycle, self._job, self._pod_placer = cycle, job, pod_placer
        self._failed_domains = 0
        self.unplaced_part: Part | None = None
        """The last part for which no domain would do."""

    def place(self, batch: Batch, area: Area) -> bool:
        return self._cycle.trial.attempt(self._place_part, self._job.spec.layout, batch, area)

    def _place_part(self, part: Part, pods: Batch, area: Area) -> bool:
        if part.confinement is None:
            return self._fill(part, pods, area)
        for domain in self._areas(part, part.confinement, pods, area):
            if self._cycle.trial.attempt(self._fill, part, pods, domain):
                return True
            self._failed_domains += 1
        self.unplaced_part = self.unplaced_part or part
        return False

    def _fill(self, part: Part, pods: Batch, area: Area) -> bool:
        if not part.children:
            return all(self._pod_placer.place_pod(pod, self._leading(pod, area)) for pod in pods)
        shares = []
        for child in part.children:
            names = {leaf.name for leaf in child.leaves()}
            if own := [pod for pod in pods if pod.subgroup in names]:
                shares.append((child, own))
        # The largest pods choose first, or small ones could fragment what they need.
        shares.sort(key=lambda share: max(pod.charge.basic for pod in share[1]), reverse=True)
        return all(self._place_part(child, own, area) for child, own in shares)

    def _leading(self, pod: PodState, area: Area) -> Area:
        """A leader fixes the domain of followers that do not exist yet. They count as its like."""
        state, membership = self._cycle.state, pod.membership
        if not (membership.exclusive_label and (owner := membership.owner)):
            return area
        job = state.catalog.find(owner.collection, f"{pod.namespace}/{owner.name}")
        size = membership.gang_size or (job.pods if isinstance(job, Workload) else None) or 1
        domains = state.columns.facts.labels.domains(membership.exclusive_label)
        ever, free = (
            domains.sums(_slots_in(state, pod.shape, area, view))[domains.of_row]
            for view in (View.EMPTY, self._cycle.later)
        )
        # The tightest of those that hold them all, and then the one that lacks least.
        ranking = np.where(free >= size, free, free.max() + 1 + size - free)
        # If none is large enough, an autoscaler may yet add to one for the followers.
        nodes = ever >= size if ever.max() >= size else domains.labelled
        return area.narrowed(nodes, membership.exclusive_label, ranking)

    def _areas(
        self, part: Part, rule: TopologyConstraint, pods: Batch, area: Area
    ) -> Iterator[Area]:
        state = self._cycle.state
        labels = state.columns.facts.labels
        rows = _anchor_rows(state, self._job, part)
        narrowest = (
            rule.preferred_depth if self._pod_placer.honours_preferences else rule.required_depth
        )
        for depth in range(narrowest, rule.required_depth - 1, -1):
            ranking = self._freest_first(rule, pods, area) if depth < narrowest else None
            if depth == 0:
                yield Area(area.nodes, ranking if ranking is not None else area.ranking, area.level)
                return
            domains = labels.nested(rule.levels, depth)
            occupied = set(domains.of_row[rows].tolist()) - {UNLABELLED}
            for domain in self._pod_placer.domains(pods, domains, area):
                if self._failed_domains >= MAX_FAILED_DOMAINS:
                    break
                if not occupied or domain in occupied:
                    yield area.narrowed(domains.only(domain), rule.levels[depth - 1], ranking)

    def _freest_first(self, rule: TopologyConstraint, pods: Batch, area: Area) -> Ints:
        """Ranks nodes by their preferred domain, so that the batch spans few of those."""
        state = self._cycle.state
        domains = state.columns.facts.labels.nested(rule.levels, rule.preferred_depth)
        free = domains.sums(_slots_in(state, pods[0].shape, area, self._cycle.later))
        names = [name or "" for name in domains.ids]
        order = sorted(range(len(names)), key=lambda i: (i == UNLABELLED, -free[i], names[i]))
        rank = np.zeros(len(names), np.int64)
        rank[order] = np.arange(len(names))
        return rank[domains.of_row]


def _slots_in(state: ClusterState, shape: Shape, area: Area, view: View) -> Ints:
    each = slots(state.columns, shape, view)
    return each if area.nodes is None else each * area.nodes
