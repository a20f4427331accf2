"""Turns at victims and reasons, for as many steps as one decision may take.

A turn that has begun is finished, so a search that is larger than the budget still completes. A
review that runs out leaves a bookmark in its decision, and the next one goes on from there. It
never turns back and takes in no later job, so it ends, and every job has had its turns by then.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from headrace.core.actions import reviews
from headrace.core.actions.cycle import Cycle
from headrace.core.jobs.job import Job
from headrace.core.jobs.lines import Line
from headrace_schemas.decisions import Bookmark, Pause

MAX_REVIEW_EFFORT = 100_000
# For the victims of new jobs, and as much again for their reasons.
MAX_NEWCOMER_EFFORT = 25_000

# On top of a decision's steps. A review that has more to remember goes on until it has less.
MAX_BOOKMARK_BYTES = 256 * 1024
# Any more are forgotten: the notes for good, and the jobs until the next review.
MAX_BOOKMARKED_JOBS = 128


class Round:
    """It stops when its steps are spent, and remembers nothing."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._last_turn_at: int | None = None
        self.stage = 0
        self.postponed: set[str] = set()
        self.is_cut_short = False

    def enter(self, stage: int) -> bool:
        """Stages come in ascending order. False if this one has no turns to give now."""
        if self.is_cut_short or stage < self.stage:
            return False
        self.stage = stage
        return True

    def has_passed(self, job: Job) -> bool:
        """Whether its turn in this stage is not this decision's to give."""
        return False

    def take(self, job: Job) -> bool:
        """Give it its turn, unless the steps are spent. The first is always given."""
        self.is_cut_short = self._has_spent(MAX_NEWCOMER_EFFORT)
        return not self.is_cut_short

    def through(self, lines: Iterable[Line]) -> Iterator[Line]:
        """One turn for each line, in order."""
        for line in sorted(lines, key=lambda line: line[0].order()):
            if not self.has_passed(line[0]):
                if not self.take(line[0]):
                    return
                yield line

    def _has_spent(self, effort: int) -> bool:
        cycle = self._cycle
        if self._last_turn_at is None:
            self._last_turn_at = cycle.effort + effort
        return cycle.effort > self._last_turn_at and not cycle.budget.whole_cycle


class Review(Round):
    """Of all waiting jobs, from the last decision's bookmark if it has one."""

    def __init__(self, cycle: Cycle, last: Pause | None) -> None:
        super().__init__(cycle)
        state = cycle.state
        self._resumed = last if last and last.bookmark else None
        self._began_at = self._resumed.reviewed_offset if self._resumed else state.chain.offset
        self._from = (last and last.bookmark) or Bookmark(stage=0, began_ms=state.now_ms, effort=0)
        self.stage, self.postponed = self._from.stage, set(self._from.postponed)
        self._passed = dict(self._from.passed)
        self._may_stop = True
        cycle.notes.update(self._from.notes)
        # The timers that its earlier decisions came upon still run.
        if self._resumed and state.wake_ms is not None:
            cycle.wake_at(state.wake_ms)

    @property
    def is_resumed(self) -> bool:
        return self._resumed is not None

    def enter(self, stage: int) -> bool:
        if stage > self.stage and not self.is_cut_short:
            self._passed, self._may_stop = {}, True
        return super().enter(stage)

    def has_passed(self, job: Job) -> bool:
        if self._resumed is None:
            return False
        last = self._from.passed.get(job.spec.queue) if self.stage == self._from.stage else None
        return job.seen_ms > self._from.began_ms or (last is not None and job.order() <= last)

    def take(self, job: Job) -> bool:
        if self._may_stop and self._has_spent(MAX_REVIEW_EFFORT):
            self._may_stop = len(self._bookmark().encode()) <= MAX_BOOKMARK_BYTES
            self.is_cut_short = self._may_stop
        if not self.is_cut_short:
            order, queue = job.order(), job.spec.queue
            self._passed[queue] = max(order, self._passed.get(queue, order))
        return not self.is_cut_short

    def pause(self) -> Pause | None:
        """None after a review that got somewhere, since the next may have more."""
        cycle, state = self._cycle, self._cycle.state
        if self.is_cut_short:
            bookmark = self._bookmark()
            return Pause(reviewed_offset=self._began_at, until_ms=state.now_ms, bookmark=bookmark)
        # What did not fit in this decision has had its turn in vain, and must have it again.
        if cycle.budget.exhausted or cycle.has_let_go:
            return self._resumed
        if self._has_evicted:
            return None
        return reviews.pause_after(state, self._effort, self._began_at)

    @property
    def _effort(self) -> int:
        return self._from.effort + self._cycle.effort + self._cycle.shared_effort

    @property
    def _has_evicted(self) -> bool:
        return self._from.evicted or bool(self._cycle.eviction_episodes())

    def _bookmark(self) -> Bookmark:
        return Bookmark(
            stage=self.stage,
            passed=dict(sorted(self._passed.items())),
            postponed=tuple(sorted(self.postponed)[:MAX_BOOKMARKED_JOBS]),
            notes=dict(islice(sorted(self._cycle.notes.items()), MAX_BOOKMARKED_JOBS)),
            began_ms=self._from.began_ms,
            effort=self._effort,
            evicted=self._has_evicted,
        )
