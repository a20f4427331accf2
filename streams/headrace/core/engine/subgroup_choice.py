"""The batches that a job could start next, if it needs only some of its subgroups."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, combinations, islice, product

from headrace.core.engine.placement.node_resources import slots
from headrace.core.engine.placement.search import fits_any_node
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Shape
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
