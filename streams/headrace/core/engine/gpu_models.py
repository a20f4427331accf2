"""Placing pods under quotas and limits by GPU model: which models a pod may have, and prefers.

A queue's quotas by model are parts of its GPU quota. The rest is its general quota, which holds for
the models that none of them names, as far as its siblings' quotas by model leave any of those.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress, count
from operator import attrgetter, is_not
from typing import NamedTuple

import numpy as np

from headrace.core.engine.placement.node_resources import (
    NOT_OFFERED,
    UNFIT,
    costs,
    node_charges,
    slots,
)
from headrace.core.engine.placement.search import BORROWS, Area
from headrace.core.ledger.devices.shares import accepts
from headrace.core.ledger.nodes import EMPTY, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, UNLIMITED, FlavorResource, Resources, Shape
from headrace.core.projections.fair_share_tree import QueueTree
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.queue_info import Excess, QueueShares, excess_verdict
from headrace.core.projections.queue_policies import (
    ANY_MODEL,
    OR,
    UNKNOWN_MODEL,
    Bound,
    fits_pattern,
    gpus_by_flavor,
    guaranteed_in_all,
)
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Verdict
from headrace_schemas.devices import Card, CardRules

Figure = Callable[[QueueShares], Resources]
Headroom = Callable[[str], int]
"""By model, how much more of it a queue may have."""

ALLOCATED: Figure = attrgetter("allocated")
_NON_PREEMPTIBLE: Figure = attrgetter("non_preemptible")
# Of the queues above a job, so many have a say in which model it prefers.
_MAX_RANKING_LEVELS = 8
_RANKS_PER_LEVEL = 6
_MOST = 1 << 61


class Unpromised:
    """What siblings' quotas by model leave of some models, for all their general quotas."""

    def __init__(self, bound: Bound, general: dict[QueueShares, Bound]) -> None:
        """`general` has each queue's general quota, over just these models."""
        self.bound, self.general = bound, general
        self._quotas = list(general.values())
        self._figures, self._parts = [NOTHING] * len(general), [0] * len(general)

    def used(self, figure: Figure) -> int:
        # It is asked for each pod, and by then one queue's figure has changed.
        figures = list(map(figure, self.general))
        for at in compress(count(), map(is_not, figures, self._figures)):
            self._parts[at] = min(self._quotas[at].amount, self._quotas[at].part_of(figures[at]))
        self._figures = figures
        return sum(self._parts)


class _Room(NamedTuple):
    amount: int
    excess: Excess | None = None
    """What a job that needs more would pass."""


class GpuModels:
    """Valid for one cycle."""

    def __init__(self, state: ClusterState, tree: QueueTree) -> None:
        self._state, self._tree = state, tree
        self._nodes: dict[Shape, dict[tuple[str, ...], Mask]] = {}
        self._unpromised: dict[QueueShares | None, list[Unpromised]] = {}
        self._promised_to: dict[tuple[QueueShares | None, str], list[QueueShares]] = {}
        self._only: dict[Job, str] = {}
        self._allowed: dict[Job, Headroom] = {}

    @contextmanager
    def only(self, job: Job, model: str) -> Iterator[None]:
        """Meanwhile the job can have no other."""
        self._only[job] = model
        try:
            yield
        finally:
            del self._only[job]

    @contextmanager
    def allowing(self, job: Job, headroom: Headroom) -> Iterator[None]:
        """Meanwhile the job is held to this too."""
        self._allowed[job] = headroom
        try:
            yield
        finally:
            del self._allowed[job]

    def concerns(self, pod: PodState) -> bool:
        if not (pod.shape.wants_gpus and pod.job):
            return False
        leaf = self._tree.charged_for(pod.job)
        return leaf is not None and (leaf.has_bounds or self._tree.has_model_quotas)

    def of_shape(self, shape: Shape) -> dict[tuple[str, ...], Mask]:
        """The nodes that could take it when empty, by the models that it might get there."""
        if (found := self._nodes.get(shape)) is None:
            found = self._nodes[shape] = {}
            usable = slots(self._state.columns, shape, EMPTY) > 0
            for models, nodes in self._by_models().items() if shape.wants_gpus else ():
                for key, some in self._accepted_on(shape, models, nodes & usable):
                    found[key] = found[key] | some if key in found else some
        return found

    def _accepted_on(
        self, shape: Shape, models: tuple[str, ...], nodes: Mask
    ) -> Iterator[tuple[tuple[str, ...], Mask]]:
        """These nodes have these models, of which a claim's selectors may match only some."""
        allocations = self._state.allocations
        if len(models) == 1 or not shape.claims or shape.card_count or shape.slices:
            if nodes.any():
                yield _accepted(models, shape.card_rules), nodes
            return
        rows: dict[tuple[str, ...], list[int]] = {}
        for row in np.flatnonzero(nodes).tolist():
            matched = allocations.dra.models(allocations.rows[row], shape)
            key = tuple(sorted({model or UNKNOWN_MODEL for model in matched})) or models
            rows.setdefault(key, []).append(row)
        for key, some in sorted(rows.items()):
            yield key, np.isin(np.arange(len(nodes)), some)

    def choices(self, pods: Iterable[PodState]) -> list[str]:
        """The models that any of these pods, which are of one job, might get."""
        alike = {pod.shape: pod for pod in pods}.values()
        return sorted({model for pod in alike for models in self._of(pod) for model in models})

    def with_choices(self, cost: Resources, pod: PodState) -> Resources:
        """Its cost, so keyed that it counts against just the bounds that it cannot get around."""
        if not cost.gpu:
            return cost
        flavor = OR.join(choices) if (choices := self.choices([pod])) else ANY_MODEL
        keyed = {key: amount for key, amount in cost.keyed.items() if not key.flavor}
        keyed |= {FlavorResource("gpu", flavor): cost.gpu} if flavor else {}
        return cost._replace(keyed=keyed)

    def narrow(self, area: Area, pod: PodState, leaf: QueueShares, rest: Resources) -> Area:
        """To the models that its queues may have more of, beside the `rest` of its gang."""
        job, groups = job_of(pod), self._of(pod)
        charges = node_charges(self._state.columns, pod.shape)
        allowed = self._allowed.get(job, lambda _: UNLIMITED)
        most = np.full(len(charges), -1, np.int64)
        ranks = np.zeros_like(most)
        for models, nodes in groups.items():
            rooms = (self._room(leaf, model, job.spec.preemptible, rest) for model in models)
            most[nodes] = max(-1, min(_MOST, *(r.amount for r in rooms), *map(allowed, models)))
            if self._tree.has_model_quotas:
                own = int(charges[nodes].min())
                ranks[nodes] = max(self._rank(leaf, model, own, rest.gpu) for model in models)
        usable = _union(self.of_shape(pod.shape).values(), charges)
        # The other nodes have reasons of their own.
        affordable = (charges <= most) | ~usable | (charges == NOT_OFFERED)
        # A move must not turn guaranteed work into borrowing.
        if pod.replaces and leaf.model_quotas and (ranks[usable] < BORROWS).any():
            affordable &= ranks < BORROWS
        if area.affordable is not None:
            affordable &= area.affordable
        return replace(area, affordable=affordable, model_ranks=ranks if ranks.any() else None)

    def nodes_in_quota(self, pods: list[PodState], leaf: QueueShares, gpus: int) -> Mask | None:
        """Of the models of which all these GPUs are guaranteed. None if that is no choice."""
        alike = {pod.shape: pod for pod in pods}.values()
        groups = [group for pod in alike for group in self._of(pod).items()]
        ranks = {key: max(self._rank(leaf, model, gpus, 0) for model in key) for key, _ in groups}
        if len(set(ranks.values())) < 2 or (best := min(ranks.values())) >= BORROWS:
            return None
        barred = (nodes for key, nodes in groups if ranks[key] > best)
        return ~_union(barred, self._state.columns.facts.name_rank)

    def can_afford_any(self, pod: PodState, area: Area, view: View) -> bool:
        """Given its narrowed area. If not, no pod of its shape in its queue can be placed."""
        fits = costs(self._state.columns, pod.shape, view) != UNFIT
        return area.affordable is None or bool((fits & area.affordable).any())

    def nodes_within_bounds(self, pods: list[PodState], leaf: QueueShares) -> Mask:
        """Without models that could not hold them even if their queues had nothing else.

        If a gang fits within no one model's bounds, those stay that could hold a pod of it.
        """
        bounds = [bound for queue in leaf.path for bound in queue.limits]
        if not job_of(pods[0]).spec.preemptible:
            bounds += (bound for queue in leaf.path for bound in queue.gpu_quotas)
        rooms = [
            (min([_MOST, *(b.amount for b in bounds if any(map(b.covers, models)))]), nodes)
            for pod in {pod.shape: pod for pod in pods}.values()
            for models, nodes in self._of(pod).items()
        ]
        sizes = [size for pod in pods if (size := pod.shape.min_resources.gpu)]
        there = self._state.columns.free_gpu_milli(EMPTY)
        is_whole = any(min(room, there[nodes].sum()) >= sum(sizes) for room, nodes in rooms)
        needed = sum(sizes) if is_whole else min(sizes, default=0)
        barred = (nodes for room, nodes in rooms if room < needed)
        return ~_union(barred, there)

    def are_within_bounds(self, job: Job, leaf: QueueShares, placed: Iterable[PodState]) -> bool:
        models = {model for pod in placed for model, _ in gpus_by_flavor(pod.charge)}
        return all(self._room(leaf, model, job.spec.preemptible).amount >= 0 for model in models)

    def short_of(
        self, pods: list[PodState], leaf: QueueShares, wanted: Resources
    ) -> dict[str, Excess]:
        """The models that these pods might get, but that their queues have too little room for."""
        preemptible = job_of(pods[0]).spec.preemptible
        rooms = {model: self._room(leaf, model, preemptible) for model in self.choices(pods)}
        return {
            m: room.excess for m, room in rooms.items() if room.excess and room.amount < wanted.gpu
        }

    def refusal(
        self, pods: list[PodState], leaf: QueueShares, wanted: Resources, smallest: int
    ) -> Verdict | None:
        """Set if what is left of all models together is too little for pods of this size."""
        if not (short := self.short_of(pods, leaf, wanted)):
            return None
        preemptible, distinct = job_of(pods[0]).spec.preemptible, dict.fromkeys(short.values())
        rooms = (self._room(leaf, model, preemptible).amount for model in self.choices(pods))
        if sum(max(0, room) // smallest for room in rooms) * smallest >= wanted.gpu:
            return None
        verdicts = [self._verdict(each, wanted) for each in distinct]
        first, *others = sorted(verdicts, key=lambda each: each.reason != "OverLimit")
        return first.model_copy(update={"note": _in_words(others)})

    def obstacles(self, pods: list[PodState], leaf: QueueShares, wanted: Resources) -> str | None:
        """For a job that still has other models to go to."""
        distinct = dict.fromkeys(self.short_of(pods, leaf, wanted).values())
        return _in_words(self._verdict(each, wanted) for each in distinct)

    def own_quota_left(self, queue: QueueShares, model: str, allocated: Resources) -> int:
        """Negative if it borrows. A queue that has spent its budget borrows all that it has."""
        if queue.is_spent:
            return -allocated.gpu
        return min(q.amount - q.part_of(allocated) for q in queue.gpu_quotas if q.covers(model))

    def unpromised(self, queue: QueueShares, model: str) -> Iterator[Unpromised]:
        """Those that its general quota draws on for this model."""
        if queue.parent not in self._unpromised:
            self._unpromised[queue.parent] = list(self._find_unpromised(queue.parent))
        for each in self._unpromised[queue.parent]:
            if queue in each.general and each.general[queue].covers(model):
                yield each

    def _of(self, pod: PodState) -> dict[tuple[str, ...], Mask]:
        groups = self.of_shape(pod.shape)
        if pod.job and (only := self._only.get(pod.job)) is not None:
            return {models: nodes for models, nodes in groups.items() if only in models}
        return groups

    def _by_models(self) -> dict[tuple[str, ...], Mask]:
        allocations, cached = self._state.allocations, self._state.columns.cached
        found: dict[tuple[str, ...], Mask]
        mark, found = cached.pop("models", (None, {}))
        if mark != allocations.described_nodes.mark:
            found, rows = {}, dict[tuple[str | None, ...], list[int]]()
            for node in allocations.nodes.values():
                rows.setdefault(node.models, []).append(node.row)
            for models, some in rows.items():
                key = tuple(sorted({model or UNKNOWN_MODEL for model in models}))
                found.setdefault(key, np.zeros(len(allocations.rows), np.bool_))[some] = True
        cached["models"] = allocations.described_nodes.mark, found
        return found

    def _room(
        self, leaf: QueueShares, model: str, preemptible: bool, rest: Resources = NOTHING
    ) -> _Room:
        rooms = [_Room(UNLIMITED)]
        for queue in leaf.path:
            bounds = [(limit, queue.allocated, False) for limit in queue.limits]
            if queue.model_quotas and not preemptible:
                bounds += ((quota, queue.non_preemptible, True) for quota in queue.gpu_quotas)
            for bound, used, of_quota in bounds:
                if bound.covers(model):
                    left = bound.amount - bound.part_of(used) - bound.part_of(rest)
                    rooms.append(_Room(left, Excess(queue, 0, of_quota, bound)))
            for each in () if preemptible else self.unpromised(queue, model):
                left = each.bound.amount - each.used(_NON_PREEMPTIBLE)
                rooms.append(_Room(left, Excess(queue, 0, True, each.bound)))
        return min(rooms, key=attrgetter("amount"))

    def _verdict(self, found: Excess, wanted: Resources) -> Verdict:
        for each in self._unpromised.get(found.queue.parent, ()):
            if each.bound is found.bound:
                verdict = excess_verdict(found, wanted, each.used(_NON_PREEMPTIBLE))
                detail = (
                    "Non-preemptible work would pass what other queues' quotas leave of "
                    f'"{each.bound.pattern}" to queue "{found.queue.name}"'
                )
                return verdict.model_copy(update={"detail": detail})
        return excess_verdict(found, wanted)

    def _rank(self, leaf: QueueShares, model: str, own: int, rest: int) -> int:
        """Its quota by model first, then its general one, and others' models last."""
        rank, borrows = 0, 0
        for queue in leaf.path[:_MAX_RANKING_LEVELS]:
            left = self.own_quota_left(queue, model, queue.allocated)
            is_others = any(other is not queue for other in self._promised(queue.parent, model))
            if left < own:
                level = 4 + is_others
                borrows += queue is leaf or bool(queue.model_quotas)
            elif any(quota.covers(model) for quota in queue.model_quotas):
                level = int(left < own + rest)
            else:
                level = 2 + is_others
            rank = rank * _RANKS_PER_LEVEL + level
        return borrows * BORROWS + rank

    def _promised(self, parent: QueueShares | None, model: str) -> list[QueueShares]:
        """Two of its children at most that have a quota for this model."""
        if (parent, model) not in self._promised_to:
            self._promised_to[parent, model] = [
                queue
                for queue in (parent.children if parent else self._tree.tops)
                if any(quota.amount and quota.covers(model) for quota in _in_force(queue))
            ][:2]
        return self._promised_to[parent, model]

    def _find_unpromised(self, parent: QueueShares | None) -> Iterator[Unpromised]:
        siblings, cluster = parent.children if parent else self._tree.tops, self._tree.cluster
        promised = [quotas for queue in siblings if (quotas := _in_force(queue))]
        whole = parent.quota.gpu if parent else UNLIMITED
        elsewhere = min(whole, cluster.gpu) - sum(map(guaranteed_in_all, promised))
        # A general quota that could not be kept on other models is kept wherever its pods are.
        general = {
            q: q.gpu_quotas[-1] for q in siblings if 0 < q.gpu_quotas[-1].amount <= elsewhere
        }
        patterns = {quota.pattern for quotas in promised for quota in quotas if quota.amount}
        for pattern in sorted(patterns) if general else ():
            above = (quota for q in (parent.path if parent else ()) for quota in q.model_quotas)
            there = [quota.amount for quota in above if fits_pattern(pattern, quota.pattern)]
            left = min([Bound(0, pattern=pattern).part_of(cluster), *there]) - sum(
                guaranteed_in_all(q for q in quotas if fits_pattern(q.pattern, pattern))
                for quotas in promised
            )
            yield Unpromised(
                Bound(max(0, left), pattern=pattern),
                {queue: replace(own, pattern=pattern) for queue, own in general.items()},
            )


def _in_words(verdicts: Iterable[Verdict]) -> str | None:
    return ". ".join(f"{each.detail}: {each.figures}" for each in verdicts) or None


def _in_force(queue: QueueShares) -> tuple[Bound, ...]:
    return () if queue.is_spent else queue.model_quotas


def _accepted(models: tuple[str, ...], rules: CardRules) -> tuple[str, ...]:
    """Of a node's models, those that a pod's rules do not keep it off."""
    if len(models) == 1:
        return models
    by_model = CardRules(models=rules.models, barred_models=rules.barred_models)
    return tuple(model for model in models if accepts(by_model, Card(model=model))) or models


def _union(masks: Iterable[Mask], like: Ints) -> Mask:
    nodes = np.zeros(len(like), np.bool_)
    for mask in masks:
        nodes |= mask
    return nodes
