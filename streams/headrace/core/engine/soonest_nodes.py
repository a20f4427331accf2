"""The nodes on which a batch could start soonest, if nothing else started there."""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.gang_placement import large_enough
from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import Area
from headrace.core.ledger.nodes import EMPTY, NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NOTHING, Resources, Shape, plus, within
from headrace.core.projections.job_index import HOUR_MS
from headrace.core.projections.jobs import Job
from headrace.core.projections.node_masks import Ints, Mask
from headrace.core.projections.run_times import is_service, started_ms

# Beyond the freest that would do. Any other is looked at once it has come to be as free.
MAX_SPARE_NODES = 128
MAX_DOMAINS = 8

_LONG_MS = 365 * 24 * HOUR_MS


class Opening(NamedTuple):
    nodes: Mask
    start_ms: int
    """When they are expected to be free. A pod of which nothing is known might end at once."""
    is_declared: bool
    """Every pod that it waits for has a time limit."""


class _Wait(NamedTuple):
    """For one pod to end, or for several."""

    likely_ms: int = 0
    known_ms: int = 0
    """The same, or 0 where there is no basis."""
    is_open_ended: bool = False

    def and_for(self, other: "_Wait") -> "_Wait":
        return _Wait(
            max(self.likely_ms, other.likely_ms),
            max(self.known_ms, other.known_ms),
            self.is_open_ended or other.is_open_ended,
        )


def soonest_nodes(
    cycle: Cycle, job: Job, batch: Batch, allowed: Mask, *, guesses: bool = True
) -> Opening | None:
    """Without `guesses` only limits count, and then the freest nodes, which only get freer."""
    state = cycle.state
    search = _Search(cycle, job, guesses)
    areas = _domains(cycle, job, batch, allowed)
    found = filter(None, (search.run(batch, each, MAX_SPARE_NODES // len(areas)) for each in areas))
    if (best := min(found, key=lambda each: each[0].likely_ms, default=None)) is None:
        return None
    wait, rows = best
    nodes = np.zeros_like(allowed)
    nodes[rows] = True
    return Opening(nodes, state.now_ms + wait.known_ms, not wait.is_open_ended)


def _domains(cycle: Cycle, job: Job, batch: Batch, allowed: Mask) -> list[Mask]:
    """The freest of those that the job may be confined to."""
    state, rule = cycle.state, job.spec.layout.confinement
    if rule is None or not rule.required_depth:
        return [allowed]
    domains = state.columns.facts.labels.nested(rule.levels, rule.required_depth)
    fitting = np.flatnonzero(large_enough(state, batch, domains, Area(allowed), EMPTY)).tolist()
    names, free = list(domains.ids), domains.sums(state.columns.free_gpu_milli(cycle.later))
    fitting.sort(key=lambda i: (-free[i], names[i]))
    return [domains.only(i) & allowed for i in fitting[:MAX_DOMAINS]]


class _Search:
    def __init__(self, cycle: Cycle, job: Job, guesses: bool) -> None:
        self._state, self._view = cycle.state, cycle.later
        self._job, self._guesses = job, guesses
        columns = cycle.state.columns
        self._freest_first: Ints = np.lexsort(
            (columns.facts.name_rank, -columns.free_gpu_milli(self._view))
        )

    def run(self, batch: Batch, allowed: Mask, spare: int) -> tuple[_Wait, list[int]] | None:
        """The largest pods choose first."""
        columns, wait, taken = self._state.columns, _Wait(), dict[int, Resources]()
        counts = Counter(pod.shape for pod in batch)
        for shape in sorted(counts, key=lambda each: each.min_resources.basic, reverse=True):
            ever = slots(columns, shape, EMPTY) * allowed
            now = slots(columns, shape, self._view) * allowed
            fits = len(counts) == 1 and now.sum() >= counts[shape]
            each = (now if fits else ever)[self._freest_first]
            rows, each = self._freest_first[each > 0], each[each > 0]
            enough = int(np.searchsorted(np.cumsum(each), counts[shape])) + 1
            by_node = (
                self._slots(
                    rank, shape, row, now.item(row), ever.item(row), taken.get(row, NOTHING)
                )
                for rank, row in enumerate(rows[: enough if fits else enough + spare].tolist())
            )
            if len(chosen := list(islice(merge(*by_node), counts[shape]))) < counts[shape]:
                return None
            for _, _, row, own in chosen:
                taken[row] = plus(taken.get(row, NOTHING), shape.min_resources)
                wait = wait.and_for(own)
        return wait, list(taken)

    def _slots(
        self, rank: int, shape: Shape, row: int, now: int, ever: int, taken: Resources
    ) -> Iterator[tuple[int, int, int, _Wait]]:
        """How long it is until the node has room for one pod of this shape, for two, and so on."""
        node = self._state.columns.nodes[row]
        free, wait, ends = node.free_amounts(self._view), _Wait(), None
        for count in range(1, ever + 1):
            wanted = Resources(*plus(taken, shape.min_resources, count).basic)
            # Something else is in the way, such as a port or a slice, and any pod may have it.
            must_drain = ends is None and count > now and within(wanted, free)
            while must_drain or not within(wanted, free):
                ends = self._ends(node) if ends is None else ends
                if ends:
                    own, _, frees = ends.pop()
                    wait, free = wait.and_for(own), plus(free, frees)
                elif not must_drain:
                    return
                must_drain = must_drain and bool(ends) and ends[-1][0].likely_ms < _LONG_MS
            yield wait.likely_ms, rank, row, wait

    def _ends(self, node: NodeState) -> list[tuple[_Wait, str, Resources]]:
        """The latest first."""
        pods = [pod for pod in node.pods_in(self._view) if pod.job is not self._job]
        ends = ((self._end_of(pod, len(pods)), pod.key, _uses(pod)) for pod in pods)
        return sorted(ends, reverse=True)

    def _end_of(self, pod: PodState, pods: int) -> _Wait:
        """The more pods a node has, the likelier it is that one of them is slow."""
        state, job = self._state, pod.job
        ran_ms = max(0, state.now_ms - (started_ms(pod) or state.now_ms))
        is_declared = pod.limit_ms is not None and ran_ms <= pod.limit_ms
        left = (
            job and (is_declared or self._guesses) and state.run_times.remaining(job, state.now_ms)
        )
        if left:
            left_ms = left.quantile_ms(100 * pods // (pods + 1))
            return _Wait(left_ms, left_ms, not is_declared)
        if is_service(pod):
            return _Wait(2 * _LONG_MS, _LONG_MS, True)
        likely_ms = max(ran_ms, HOUR_MS) * pods if self._guesses else _LONG_MS
        return _Wait(min(likely_ms, _LONG_MS - 1), 0, True)


def _uses(pod: PodState) -> Resources:
    least = pod.shape.min_resources
    return Resources(max(least.gpu, pod.charge.gpu), least.cpu, least.memory)
