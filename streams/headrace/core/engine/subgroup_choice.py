"""The batches that a job could start next, if it needs only some of its subgroups or pods."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, combinations, islice, product

from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import fits_any_node
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import RESOURCES, Shape
from headrace.core.projections.jobs import Job, Part
from headrace.core.state import ClusterState

# For one job, or one subgroup of it, in one attempt.
MAX_CHOICES = 32

_Batch = list[PodState]


class SubgroupChoice:
    def __init__(self, state: ClusterState, job: Job) -> None:
        self._state, self._job = state, job
        self._room: dict[tuple[Shape, View], int] = {}

    def batches(self) -> list[_Batch]:
        """Ways to its minimum; or once it has that, to one more subgroup or pod. The best first."""
        ways = self._ways(self._job.spec.layout)
        return self._best(self._growth(self._job.spec.layout)) if ways == [[]] else ways

    def with_other_pods(self, batches: list[_Batch]) -> Iterator[_Batch]:
        """These, and then each with pods of other shapes from the same sets. Leaders stay in."""
        yield from batches
        tried = {self._makeup(batch) for batch in batches}
        for other in islice(chain.from_iterable(map(self._substitutes, batches)), MAX_CHOICES):
            if (makeup := self._makeup(other)) not in tried:
                tried.add(makeup)
                yield other

    def _substitutes(self, batch: _Batch) -> Iterator[_Batch]:
        counts = Counter(map(self._job.set_of, batch))
        spare = {pods: list(pods.available(self._state.now_ms)) for pods in counts}
        if all(len({pod.shape for pod in pods}) == 1 for pods in spare.values()):
            return
        shapes = list(dict.fromkeys(pod.shape for pods in spare.values() for pod in pods))
        for ranks in self._shape_orders(shapes):
            other: _Batch = []
            for pods, count in counts.items():
                leaders = [pod for pod in spare[pods] if pod.membership.leader and pods.missing]
                ranked = sorted(spare[pods], key=lambda pod: ranks[pod.shape])
                other += list(dict.fromkeys(leaders + ranked))[:count]
            yield other

    def _shape_orders(self, shapes: list[Shape]) -> Iterator[dict[Shape, tuple[int, ...]]]:
        """Those that have room first; then all but the first so many; then the smallest."""
        lacks = {
            s: tuple(not self._room_for(s, v) for v in (View.EMPTY, View.LATER)) for s in shapes
        }
        yield dict(lacks)
        for passed in range(1, min(len(shapes), MAX_CHOICES // 2)):
            yield {shape: (index < passed,) for index, shape in enumerate(shapes)}
        for resource in range(len(RESOURCES)):
            yield {shape: (*lacks[shape], shape.min_resources.basic[resource]) for shape in shapes}

    def _makeup(self, batch: _Batch) -> Hashable:
        return frozenset(Counter((pod.subgroup, pod.shape) for pod in batch).items())

    def _ways(self, part: Part) -> list[_Batch]:
        """Each brings the part to its minimum. If it has that, the one way is empty."""
        if not part.children:
            pods = self._job.sets[part.name]
            wanted = min(pods.missing, len(pods.pending))
            taken = list(islice(pods.available(self._state.now_ms), wanted))
            return [taken] if pods.is_ready() and len(taken) == wanted else []
        children = [self._ways(child) for child in part.children]
        lacking = max(0, self._job.needs_of(part) - children.count([[]]))
        open_ones = [ways for ways in children if ways and ways[0]]
        if 0 < lacking < len(open_ones):
            open_ones.sort(key=lambda ways: self._rank(ways[0]))
        picks = chain.from_iterable(product(*some) for some in combinations(open_ones, lacking))
        return self._best([*chain(*pick)] for pick in islice(picks, MAX_CHOICES))

    def _growth(self, part: Part) -> Iterator[_Batch]:
        if not part.children:
            pods = self._job.sets[part.name]
            yield from ([pod] for pod in islice(pods.available(self._state.now_ms), 1))
        for child in part.children:
            ways = self._ways(child)
            yield from self._growth(child) if ways == [[]] else ways

    def _best(self, batches: Iterable[_Batch]) -> list[_Batch]:
        found = list(batches)
        return sorted(found, key=self._rank)[:MAX_CHOICES] if len(found) > 1 else found

    def _rank(self, batch: _Batch) -> tuple[bool, bool, int]:
        """First what seems to have room, then what evictions could make room for; the smallest."""
        shapes = Counter(pod.shape for pod in batch).items()
        never, not_now = (
            any(self._room_for(shape, view) < count for shape, count in shapes)
            for view in (View.EMPTY, View.LATER)
        )
        return never, not_now, sum(pod.charge.gpu for pod in batch)

    def _room_for(self, shape: Shape, view: View) -> int:
        if (shape, view) not in self._room:
            fits = fits_any_node(self._state, shape, view)
            self._room[shape, view] = fits and int(slots(self._state.columns, shape, view).sum())
        return self._room[shape, view]
