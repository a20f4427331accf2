"""Placing a batch whole or not at all, subgroup by subgroup, within its topology domains.

One pass, in the order of the pods, places most batches. If it fails where the order could matter, a
search follows. That takes the hardest pods first, and goes back to earlier choices at a dead end.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.gang_backtracking import Backtracking
from headrace.core.engine.gang_roles import (
    Role,
    hardest_first,
    order_matters,
    roles_of,
    wanted_first,
)
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import Area
from headrace.core.engine.work_limits import backtracking_effort, is_review_due
from headrace.core.ledger.nodes import LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.jobs import Job, Part, TopologyConstraint
from headrace.core.projections.node_labels import UNLABELLED, Domains
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.state import ClusterState
from headrace_schemas.groups import Workload

# Domains that looked large enough and then failed, for one batch. Subgroups multiply them.
MAX_FAILED_DOMAINS = 64

# A step is one choice of a node, a card or a domain. A search has one for each pod, as many again
# up to this many, and a few more.
MAX_SPARE_STEPS, FEW_STEPS = 256, 24
# It then starts again in other orders, each time with so many steps on top of that.
RESTART_STEPS = (0, 0, 50, 50, 300)
# Once a cycle's searches have taken this many steps, none starts again, and then none starts.
MAX_STEPS_FOR_RESTART, MAX_STEPS_FOR_START = 1_000, 2_000

Step = Callable[[], Iterator[object]]
"""Makes one choice for each item that it yields, and undoes it before the next."""


class PodPlacer(Protocol):
    """How each pod gets its node: from what is free, or by evictions."""

    honours_preferences: bool

    def placements(self, pod: PodState, area: Area) -> Iterator[object]:
        """Book the pod in each way, best first. Each is rolled back when the next is asked for.

        It is the placer that bounds a search, by yielding no more pods and domains.
        """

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

    def placements(self, pod: PodState, area: Area) -> Iterator[object]:
        """Only the best."""
        savepoint = self._cycle.trial.savepoint()
        if self.place_pod(pod, area):
            yield None
            self._cycle.trial.roll_back(savepoint)

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterable[int]:
        state = self._cycle.state
        enough = large_enough(state, pods, domains, area, self.view)
        waits = ~(enough if self.view is NOW else large_enough(state, pods, domains, area, NOW))
        free = domains.sums(_slots_in(state, pods[0].shape, area, self.view))
        # The tightest first, which keeps the emptier ones for larger jobs.
        return domains.in_order(enough, waits, free)


class _Search(FreeResources):
    """Every way to place each pod on free resources, until its steps are spent."""

    def __init__(self, cycle: Cycle, roles: list[Role], view: View, steps: int) -> None:
        super().__init__(cycle, may_wait=view is LATER)
        self.choices = Backtracking(cycle, roles, view, steps)
        self._pods = sum(len(role.pods) for role in roles)

    def placements(self, pod: PodState, area: Area) -> Iterator[object]:
        return self.choices.placements(pod, area)

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterator[int]:
        choices, last_step = self.choices, self.choices.last_step
        found = list(super().domains(pods, domains, area))
        for domain in found:
            if not choices.take_step():
                return
            # One that only seems large enough must leave steps for the others.
            if domain != found[-1]:
                its_part = max((last_step - choices.steps) // 2, 2 * self._pods)
                choices.last_step = min(last_step, choices.steps + its_part)
            yield domain
            choices.last_step = last_step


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
        return self.place_in_order(batch, area) or self.search(batch, area)

    def place_in_order(self, batch: Batch, area: Area) -> bool:
        """Each pod takes its best node, and keeps it."""
        return self._cycle.trial.attempt(self._place_part, self._job.spec.layout, batch, area)

    def placements(self, batch: Batch, area: Area) -> Iterator[None]:
        """Every way that the pod placer allows. The trial holds each until the next."""
        state = self._cycle.state
        roles = hardest_first(state, roles_of(state, self._job, batch, area), View.EMPTY)
        return self._placements(wanted_first(roles))

    def search(self, batch: Batch, area: Area) -> bool:
        """For free resources, once `place_in_order` has failed."""
        cycle, placer = self._cycle, self._pod_placer
        assert isinstance(placer, FreeResources)
        if len(batch) == 1 or cycle.gang_steps >= MAX_STEPS_FOR_START or not _is_due(cycle, batch):
            return False
        if not order_matters(roles := roles_of(cycle.state, self._job, batch, area)):
            return False
        roles, tried = hardest_first(cycle.state, roles, placer.view), set[Hashable]()
        steps = len(batch) + min(len(batch), MAX_SPARE_STEPS) + FEW_STEPS
        for extra in (0, *RESTART_STEPS):
            roles = wanted_first(roles)
            if (attempt := (extra, *roles)) in tried:
                continue
            search = _Search(cycle, roles, placer.view, steps + extra)
            # A restart spends nothing on domains that are only preferred.
            search.honours_preferences = not tried
            tried.add(attempt)
            is_placed = _has_any(GangPlacer(cycle, self._job, search)._placements(roles))
            choices = search.choices
            cycle.gang_steps += choices.steps
            cycle.shared_effort += choices.steps * backtracking_effort(cycle.state)
            if is_placed or not choices.gave_up or cycle.gang_steps >= MAX_STEPS_FOR_RESTART:
                return is_placed
            culprit = max(roles[1:] or roles, key=choices.dead_ends.__getitem__)
            roles.sort(key=lambda role: (role is not culprit, role.parts != culprit.parts))
        return False

    def _placements(self, roles: list[Role]) -> Iterator[None]:
        """A domain is chosen just before the first pod that it is to hold."""
        steps: list[Step] = []
        in_part: dict[str, list[Role]] = {}
        for role in roles:
            for part in role.parts:
                in_part.setdefault(part.name, []).append(role)
        groups = {role.rules.affinity: role.companions for role in roles if role.companions}
        for role in roles:
            for part in role.parts:
                if members := in_part.pop(part.name, None):
                    steps.append(partial(self._choose_area, part, members))
            for terms in [terms for terms, group in groups.items() if role in group]:
                group = groups.pop(terms)
                steps += (partial(self._choose_domain, t.topology_key, group) for t in terms)
            steps += (partial(self._choose_node, pod, role) for pod in role.pods)
        return _depth_first(steps)

    def _choose_area(self, part: Part, roles: list[Role]) -> Iterator[None]:
        assert part.confinement is not None
        return _confined(roles, self._areas(part, part.confinement, _pods(roles), _area(roles)))

    def _choose_domain(self, label: str, roles: list[Role]) -> Iterator[None]:
        area, domains = _area(roles), self._cycle.state.columns.facts.labels.domains(label)
        chosen = self._pod_placer.domains(_pods(roles), domains, area)
        return _confined(roles, (Area(domains.only(domain), level=label) for domain in chosen))

    def _choose_node(self, pod: PodState, role: Role) -> Iterator[object]:
        return self._pod_placer.placements(pod, self._leading(pod, role.area))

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
            placements = self._pod_placer.placements
            return all(_has_any(placements(pod, self._leading(pod, area))) for pod in pods)
        child_of = {
            leaf.name: at for at, each in enumerate(part.children) for leaf in each.leaves()
        }
        by_child: dict[int, Batch] = {}
        for pod in pods:
            if pod.subgroup in child_of:
                by_child.setdefault(child_of[pod.subgroup], []).append(pod)
        shares = [(part.children[at], own) for at, own in sorted(by_child.items())]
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
        order = np.lexsort((domains.name_rank, -free, np.arange(len(free)) == UNLABELLED))
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        return rank[domains.of_row]


def _is_due(cycle: Cycle, batch: Batch) -> bool:
    """During a pause only new pods are searched for. The others wait for the next review."""
    state, pause = cycle.state, None if cycle.draft.whole_cycle else cycle.state.pause
    is_new = any(pod.key in state.unreported for pod in batch)
    return pause is None or is_new or is_review_due(state, pause)


def _depth_first(steps: Sequence[Step]) -> Iterator[None]:
    """Without recursion, since a gang may have thousands of pods."""
    stack = [steps[0]()]
    while stack:
        if not _has_any(stack[-1]):
            stack.pop()
        elif len(stack) == len(steps):
            yield
        else:
            stack.append(steps[len(stack)]())


def _has_any(choices: Iterator[object]) -> bool:
    """It makes the next one."""
    for _ in choices:
        return True
    return False


def _confined(roles: list[Role], areas: Iterable[Area]) -> Iterator[None]:
    """To each of these areas in turn."""
    before = [(role, role.area) for role in roles]
    for area in areas:
        for role, own in before:
            nodes = own.nodes if area.nodes is None else area.nodes
            role.area = (
                replace(own, ranking=area.ranking)
                if nodes is None
                else own.narrowed(nodes, area.level, area.ranking)
            )
        yield
        for role, own in before:
            role.area = own


def _pods(roles: list[Role]) -> Batch:
    return [pod for role in roles for pod in role.pods]


def _area(roles: list[Role]) -> Area:
    """What is open to any of them."""
    masks = [nodes for role in roles if (nodes := role.area.nodes) is not None]
    nodes = np.logical_or.reduce(masks) if len(masks) == len(roles) else None
    return replace(roles[0].area, nodes=nodes)


def _slots_in(state: ClusterState, shape: Shape, area: Area, view: View) -> Ints:
    each = slots(state.columns, shape, view)
    return each if area.nodes is None else each * area.nodes
