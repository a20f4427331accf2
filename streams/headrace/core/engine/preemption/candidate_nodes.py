"""Where victims cost least: an estimate for all nodes at once, and for their topology domains.

An estimate only says where to look. A node's true cost is that of its cheapest `VictimSet`.
"""

from collections import Counter

import numpy as np

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.placement.affinity_and_spread import Conflict, affinity_checks
from headrace.core.engine.placement.node_resources import UNFIT, costs
from headrace.core.engine.placement.search import FILTERS, Area, NodeSearch
from headrace.core.engine.preemption.candidates import Candidates, Pool
from headrace.core.engine.preemption.running_jobs import MOST_AMOUNT
from headrace.core.ledger.nodes import EMPTY, LATER
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
from headrace.core.projections.node_labels import UNLABELLED, Domains
from headrace.core.projections.node_masks import Ints, Mask, passing
from headrace.core.state import ClusterState

NO_VICTIMS = 1 << 62
"""The score of a node where no victims would do."""
# What a node lacks is measured in at most this many steps, each pod's part rounded up.
_MOST_GPU_STEPS, _MOST_OTHER_STEPS = 16, 4


class Estimates:
    """By the cluster as it stands in the trial."""

    def __init__(self, state: ClusterState, candidates: Candidates, pods: Mask) -> None:
        self._state, self._candidates, self._columns = state, candidates, candidates.columns
        candidates.spend()
        self._in_place = candidates.in_place()
        self._pods = pods & self._in_place
        columns = state.columns
        free = columns.free_gpu_milli(LATER), *(columns.free(r, LATER) for r in ("cpu", "memory"))
        self._free = np.minimum(np.array(free), MOST_AMOUNT)
        self._cleared = self._free.copy()
        picks = np.flatnonzero(self._pods)
        rows = self._columns.row[picks]
        for sums, frees in zip(self._cleared, self._columns.frees, strict=True):
            np.add.at(sums, rows, frees[picks])

    def slots(self, shape: Shape, area: Area, most: int) -> Ints:
        """At most how many such pods each node could take, if all of its candidates went."""
        usable = costs(self._state.columns, shape, EMPTY) != UNFIT
        return _slots(self._cleared, shape, most) * passing_area(usable, area)

    def large_enough(self, pods: Batch, area: Area, domain: Ints, domains: int) -> Mask:
        """By domain. Shapes are counted apart, so a mixed batch may still not fit."""
        enough, usable = np.ones(domains, np.bool_), np.zeros(len(domain), np.bool_)
        for shape, count in Counter(pod.shape for pod in pods).items():
            enough &= _sums(domain, slots := self.slots(shape, area, count), domains) >= count
            usable |= slots > 0
        for wanted, cleared in zip(min_resources(pods).basic, self._cleared, strict=True):
            enough &= _sums(domain, cleared * usable, domains) >= min(wanted, MOST_AMOUNT)
        return enough

    def of_nodes(self, shape: Shape, nodes: Mask, count: int, pool: Pool) -> Ints:
        """The score of room for one of `count` such pods, apart from its conflicts."""
        lacking, fits = (
            _needs(shape) - self._free,
            costs(self._state.columns, shape, LATER) != UNFIT,
        )
        if shape.needs.host_ports:
            fits = (lacking <= 0).all(axis=0)
        # Whatever else is in the way, it takes at least one victim.
        scores = self._least(shape, nodes & ~fits, lacking, count, pool, None)
        return np.where(nodes & fits, 0, scores)

    def of_domains(
        self, pods: Batch, domains: Domains, area: Area, pool: Pool
    ) -> list[tuple[int, int]]:
        """Those that might do, the cheapest first: the GPUs that each would cost, and its id."""
        of_row, size = domains.of_row, len(domains.ids)
        enough = self.large_enough(pods, area, of_row, size)
        enough[UNLABELLED] = False
        # Unlike pods count as so many of the largest.
        shape = max(pods, key=lambda pod: pod.shape.min_resources.basic).shape
        count = _worth_in(pods, shape)
        most = self.slots(shape, area, count) * enough[of_row]
        free = np.minimum(_slots(self._free, shape, count), most)
        lacking = _needs(shape) * (free + 1) - self._free
        scores = self._least(shape, most > free, lacking, count, pool, of_row)
        more = np.where(scores < NO_VICTIMS, most - free, 0)
        rows = np.repeat(np.arange(len(more)), more)
        gpus, ties = pool.costs.split(scores[rows])
        # What a node has free lowers only the cost of its first pod.
        gpus = np.where(
            (positions_in_runs(rows) > 0) & (gpus > 0), np.maximum(gpus, shape.gpu_milli), gpus
        )
        order = np.lexsort((ties, gpus, of_row[rows]))
        domain = of_row[rows[order]]
        needed = positions_in_runs(domain) < (count - _sums(of_row, free, size))[domain]
        lost, tied = (_sums(domain, each[order] * needed, size).tolist() for each in (gpus, ties))
        names = list(domains.ids)
        ids = sorted(np.flatnonzero(enough).tolist(), key=lambda i: (lost[i], tied[i], names[i]))
        return [(lost[i], i) for i in ids]

    def with_conflict(self, scores: Ints, conflict: Conflict, rivals: Mask, pool: Pool) -> Ints:
        """These scores, with the cost of the candidates that have to leave each node's domain."""
        columns, size = self._columns, int(conflict.domain.max()) + 1
        picks = np.flatnonzero(rivals & self._pods)
        rows = columns.row[picks]
        domain = conflict.domain[rows]
        count = np.bincount(domain, minlength=size)[conflict.domain]
        # A gang counts once in each domain.
        unit = np.where(self._surplus()[picks] > 0, len(rivals) + picks, columns.unit[picks])
        _, once = np.unique(unit * size + domain, return_inverse=True)
        parts, excess = [], np.clip(conflict.excess, 0, count)
        for own, field in zip(pool.costs.split(scores), self._fields(pool), strict=True):
            cost = np.where(unit < len(rivals), self._of_units(field)[picks], field[picks])
            cost //= np.bincount(once)[once]
            near, here = _sums(domain, cost, size)[conflict.domain], _sums(rows, cost, len(scores))
            near, here = (each // np.maximum(count, 1) * excess for each in (near, here))
            parts.append(np.maximum(own, here) + near - here)
        is_possible = (scores < NO_VICTIMS) & (conflict.excess <= count)
        return np.where(is_possible, pool.costs.scores(*parts), NO_VICTIMS)

    def of_pods(self, picks: Ints, amounts: Ints, pool: Pool) -> tuple[Ints, Ints]:
        """For each of these, the score of losing it, and the sum of `amounts` that go with it."""
        alone = self._surplus()[picks] > 0
        gpus, ties, eased = (
            np.where(alone, field[picks], self._of_units(field)[picks])
            for field in (*self._fields(pool), amounts)
        )
        return pool.costs.scores(gpus, ties), eased

    def _least(
        self, shape: Shape, nodes: Mask, lacking: Ints, count: int, pool: Pool, domain: Ints | None
    ) -> Ints:
        """A knapsack on every node at once, over the first resource that each lacks."""
        scores = np.full(len(nodes), NO_VICTIMS)
        nodes = nodes & (self._cleared - self._free >= lacking).all(axis=0)
        by_row = self._columns.by_row()
        picks = by_row[(self._pods & nodes[self._columns.row])[by_row]]
        if not len(picks):
            return scores
        rows, frees, cost = self._items(picks, shape, count, pool, domain)
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        sizes, rows = np.diff(starts, append=len(rows)), rows[starts]
        resource = (lacking[:, rows] > 0).argmax(axis=0)
        lacks = np.maximum(lacking[resource, rows], 0)
        frees = frees[np.repeat(resource, sizes), np.arange(len(cost))]
        unit = np.maximum(np.gcd.reduceat(frees, starts), 1)
        most_steps = np.where(resource == 0, _MOST_GPU_STEPS, _MOST_OTHER_STEPS)
        step = np.maximum(-(-lacks // (most_steps * unit)), 1) * unit
        needs = np.maximum(-(-lacks // step), 1)
        steps = np.maximum(-(-frees // np.repeat(step, sizes)), np.repeat(lacks == 0, sizes))
        # On each node, the least that it costs to free so many steps.
        least = np.full((len(rows), needs.max() + 1), NO_VICTIMS)
        least[:, 0], width = 0, np.arange(needs.max() + 1)
        for position in range(sizes.max()):
            items = starts[having := np.flatnonzero(sizes > position)] + position
            without = least[having[:, None], np.maximum(width - steps[items, None], 0)]
            least[having] = np.minimum(least[having], without + cost[items, None])
        scores[rows] = least[np.arange(len(rows)), needs]
        return scores

    def _items(
        self, picks: Ints, shape: Shape, count: int, pool: Pool, domain: Ints | None
    ) -> tuple[Ints, Ints, Ints]:
        """What could go by itself, node by node: its row, what it frees there, and its score.

        A victim that makes room for several of the `count` pods costs each of them only a part.
        """
        columns, (gpus, ties) = self._columns, self._fields(pool)
        rows, frees = columns.row[picks], columns.frees[:, picks]
        unit, gpus, ties = columns.unit[picks], gpus[picks], ties[picks]
        if columns.has_gangs:
            size = len(columns.pods)
            alone = positions_in_runs(rows * size + columns.pod_set[picks]) < self._surplus()[picks]
            stops = ~alone & ~self._candidates.keeps_minimum()[picks]
            _, first, group = np.unique(rows * size + unit, return_index=True, return_inverse=True)
            whole = _sums(group, stops, len(first)) > 0
            together = np.array([_sums(group, each, len(first))[whole] for each in frees])
            first = first[whole]
            gpus, ties = (
                np.concatenate([own[alone], self._of_units(field)[picks[first]]])
                for own, field in zip((gpus, ties), self._fields(pool), strict=True)
            )
            frees = np.concatenate([frees[:, alone], together], axis=1)
            unit = np.concatenate([size + picks[alone], unit[first]])
            order = np.argsort(rows := np.concatenate([rows[alone], rows[first]]), kind="stable")
            rows, frees, unit, gpus, ties = (x[..., order] for x in (rows, frees, unit, gpus, ties))
        if count > 1:
            shares = np.maximum(_slots(frees + _needs(shape) - 1, shape, count), 1)
            if columns.has_gangs:
                if domain is not None:
                    unit = unit * (domain.max() + 1) + domain[rows]
                _, group = np.unique(unit, return_inverse=True)
                shares = np.minimum(_sums(group, shares, len(group))[group], count)
            gpus, ties = gpus // shares, ties // shares
        return rows, frees, pool.costs.scores(gpus, ties)

    def _surplus(self) -> Ints:
        return self._candidates.surplus(self._in_place)

    def _fields(self, pool: Pool) -> tuple[Ints, Ints]:
        return pool.costs.gpus, pool.costs.ties

    def _of_units(self, field: Ints) -> Ints:
        """For each pod, the sum over those that would go with it."""
        unit = self._columns.unit
        return _sums(unit, field * self._in_place, len(unit))[unit]


def within_reach(state: ClusterState, pod: PodState, area: Area) -> Mask | None:
    """Without the nodes that no eviction would open to it. None if only its shape decides that."""
    search = NodeSearch(state, pod, EMPTY, area)
    own = (each for each in FILTERS if not each.in_costs and each.applies(search))
    checks = [check for each in own for check in each.checks(search)]
    # These two count the pods that are there, in whatever view.
    checks = [each for each in checks if each.constraint not in ("PodAffinity", "TopologySpread")]
    if search.rules:
        checks += affinity_checks(state, pod, search.rules.affinity, LATER)
    return passing(state.columns.facts.labels.present, checks) if checks else None


def passing_area(nodes: Mask, area: Area) -> Mask:
    return nodes if area.nodes is None else nodes & area.nodes


def _worth_in(pods: Batch, shape: Shape) -> int:
    """How many pods of this shape would take as much as these."""
    if not shape.gpu_milli:
        return sum(pod.shape is shape for pod in pods)
    return -(-sum(pod.shape.gpu_milli for pod in pods) // shape.gpu_milli)


def _needs(shape: Shape) -> Ints:
    return np.array([[min(amount, MOST_AMOUNT)] for amount in shape.min_resources.basic])


def _slots(free: Ints, shape: Shape, most: int) -> Ints:
    slots = np.full(free.shape[1], most)
    for amounts, need in zip(free, shape.min_resources.basic, strict=True):
        if need:
            slots = np.minimum(slots, amounts // min(need, MOST_AMOUNT))
    return slots


def _sums(groups: Ints, values: Ints | Mask, size: int) -> Ints:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values.astype(np.int64, copy=False))
    return sums


def positions_in_runs(groups: Ints) -> Ints:
    """Of each element in its run of equal ones."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))
