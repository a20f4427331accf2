"""What the `value` policy has learned from the log. It exists only under that policy."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace.core.ledger.allocations import Allocations
from headrace.core.ledger.digest import Digest
from headrace.core.ledger.pods import PodState
from headrace.core.projections.node_columns import Columns
from headrace.core.projections.value.lesson import Lesson, draw_lesson
from headrace.core.projections.value.node_values import Appraiser
from headrace.core.projections.value.workload_mix import Mix
from headrace_schemas.devices import WHOLE_CARD_MILLI

DIGEST_PARTS = _COUNTS, _LESSON = "Value counts", "Value lesson"
# A lesson costs in proportion to the cluster, so a larger one has them less often.
CARDS_PER_NEWS = 8
MIN_NEWS_PER_LESSON = 256
# A lesson is also due once the cluster has grown or shrunk by this part.
_RESIZED_ONE_IN = 8


@dataclass(slots=True, eq=False)
class Learner:
    mix: Mix
    lesson: Lesson
    capacity_milli: int
    """Of the cluster that the lesson was drawn from."""
    news: int = 0
    """Arrivals and binds since then."""
    _appraiser: Appraiser | None = field(default=None, init=False)

    @classmethod
    def starting_from(
        cls, pods: Iterable[PodState], allocations: Allocations, columns: Columns, digest: Digest
    ) -> "Learner":
        """The pods that are there stand for all that came before."""
        mix = Mix()
        for pod in sorted(filter(teaches, pods), key=lambda pod: (pod.created_ms, pod.key)):
            mix.add(pod.shape, _card_milli(pod))
        mix.trim()
        learner = cls(mix, draw_lesson(mix, columns, {}), allocations.shareable[0])
        learner._sign(digest)
        return learner

    def note(self, pod: PodState, arrived: bool, digest: Digest) -> None:
        """A bind teaches nothing of the mix, but it takes room that the lesson counted on."""
        self.news += 1
        if arrived:
            self.mix.add(pod.shape, _card_milli(pod))
        self._sign_counts(digest)

    def note_departure(self, digest: Digest) -> None:
        self.mix.departures += 1
        self._sign_counts(digest)

    def review(self, allocations: Allocations, columns: Columns, digest: Digest) -> bool:
        """Draw a new lesson if one is due, and return whether it was."""
        capacity = allocations.shareable[0]
        period = max(MIN_NEWS_PER_LESSON, capacity // (WHOLE_CARD_MILLI * CARDS_PER_NEWS))
        resized = abs(capacity - self.capacity_milli) * _RESIZED_ONE_IN > self.capacity_milli
        # The first few pods say the most.
        if not (resized or self.news >= max(1, min(self.mix.pods // 2, period))):
            return False
        self.mix.trim()
        self.lesson = draw_lesson(self.mix, columns, self.lesson.prices)
        self.capacity_milli, self.news, self._appraiser = capacity, 0, None
        self._sign(digest)
        return True

    def appraiser(self, allocations: Allocations, columns: Columns) -> Appraiser:
        if self._appraiser is None or self._appraiser.columns is not columns:
            self._appraiser = Appraiser(self.lesson, columns, Columns(allocations, columns.policy))
        return self._appraiser

    def _sign(self, digest: Digest) -> None:
        digest.put(_LESSON, f"{self.capacity_milli} {self.mix!r} {self.lesson!r}")
        self._sign_counts(digest)

    def _sign_counts(self, digest: Digest) -> None:
        mix = self.mix
        digest.put(_COUNTS, f"{self.news} {mix.pods} {mix.departures} {mix.demand}")


def teaches(pod: PodState) -> bool:
    """Whether it is ours, and could use plain cards."""
    shape = pod.shape
    return pod.ours and bool(shape.card_count) and not (shape.dialect or shape.is_placeholder)


def _card_milli(pod: PodState) -> int:
    """A fraction by memory counts for what its queue is charged."""
    shape = pod.shape
    return shape.card_milli or max(1, min(pod.amounts[0] // shape.card_count, WHOLE_CARD_MILLI))
