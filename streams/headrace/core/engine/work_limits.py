"""Keeping a cycle's cost to what changed, however many jobs wait.

A review looks at every pending job, for victims and for its reason. One that was long and evicted
nobody is followed by a pause in proportion. Meanwhile every job is still placed as soon as it fits,
but victims and reasons are sought only for new ones.

An attempt that has begun is finished, so a search that is larger than the limit still completes. A
review that runs out leaves a bookmark in its decision, and the next one goes on from there. It
never goes back and takes in no later job, so it ends, and has tried every job by then.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from headrace.core.engine.cycle_state import Cycle
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Bookmark, Pause

# What each piece of work counts for, in steps.
POD_EFFORT = 1
JOB_EFFORT = 3
VICTIM_EFFORT = 10
ATTEMPT_EFFORT = 10
PLACEMENT_EFFORT = 25
REASON_EFFORT = 40
REMOVAL_EFFORT = 60
SEARCH_EFFORT = 100
BACKTRACKING_EFFORT = 100
NODES_COUNTED_PER_EFFORT = 16
# Of every search, and of the ranking that follows a success, for each queue.
QUEUE_EFFORT = 4
PODS_GLANCED_PER_EFFORT = 5
PODS_RANKED_PER_EFFORT = 100

MIN_EFFORT_FOR_PAUSE = 5_000
# Makes a pause about ten times as long as its review.
EFFORT_PER_MS = 25
MAX_PAUSE_MS = 10_000

MAX_REVIEW_EFFORT = 100_000
# For the victims of new jobs, and as much again for their reasons.
MAX_NEWCOMER_EFFORT = 25_000

# On top of a decision's steps. A review that has more to remember goes on until it has less.
MAX_BOOKMARK_BYTES = 256 * 1024
# Any more are forgotten: the notes for good, and the jobs until the next review.
MAX_BOOKMARKED_JOBS = 128


def backtracking_effort(state: ClusterState) -> int:
    """Of each step of a gang's search, which counts what every node has free."""
    return BACKTRACKING_EFFORT + len(state.nodes) // NODES_COUNTED_PER_EFFORT


def is_review_due(state: ClusterState, pause: Pause) -> bool:
    return bool(pause.bookmark) or (state.now_ms >= pause.until_ms and _is_wanted(state, pause))


def next_review_ms(state: ClusterState, pause: Pause) -> int | None:
    """None if nothing has changed since the last one, and nothing waits on time."""
    return pause.until_ms if _is_wanted(state, pause) else state.wake_ms


def _is_wanted(state: ClusterState, pause: Pause) -> bool:
    timer_is_due = state.wake_ms is not None and state.wake_ms <= state.now_ms
    return state.changed_at > pause.reviewed_offset or timer_is_due


class Round:
    """One pass over new jobs. It stops when its steps are spent, and remembers nothing."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle = cycle
        self._last_attempt_at: int | None = None
        self.stage = 0
        self.postponed: set[str] = set()
        self.is_cut_short = False

    def enter(self, stage: int) -> bool:
        """Stages come in ascending order. False if this one tries no job now."""
        if self.is_cut_short or stage < self.stage:
            return False
        self.stage = stage
        return True

    def has_passed(self, job: Job) -> bool:
        """Whether another decision has tried it in this stage, or a later review will."""
        return False

    def take(self, job: Job) -> bool:
        """Let it be tried, unless the steps are spent. The first always is."""
        self.is_cut_short = self._has_spent(MAX_NEWCOMER_EFFORT)
        return not self.is_cut_short

    def through(self, job_classes: Iterable[EquivalenceClass]) -> Iterator[EquivalenceClass]:
        """One attempt for each class, in order."""
        for job_class in sorted(job_classes, key=lambda job_class: job_class[0].order()):
            if not self.has_passed(job_class[0]):
                if not self.take(job_class[0]):
                    return
                yield job_class

    def _has_spent(self, effort: int) -> bool:
        cycle = self._cycle
        if self._last_attempt_at is None:
            self._last_attempt_at = cycle.effort + effort
        return cycle.effort > self._last_attempt_at and not cycle.draft.whole_cycle


class Review(Round):
    """Of all pending jobs, from the last decision's bookmark if it has one."""

    def __init__(self, cycle: Cycle, last: Pause | None) -> None:
        super().__init__(cycle)
        state = cycle.state
        self._resumed = last if last and last.bookmark else None
        self.is_resumed = self._resumed is not None
        self._began_at = self._resumed.reviewed_offset if self._resumed else state.chain.offset
        self._from = (last and last.bookmark) or Bookmark(stage=0, began_ms=state.now_ms, effort=0)
        self.stage, self.postponed = self._from.stage, set(self._from.postponed)
        self._passed = dict(self._from.passed)
        self._may_stop = True
        cycle.notes.update(self._from.notes)
        # The timers that its earlier decisions came upon still run.
        if self._resumed and state.wake_ms is not None:
            cycle.wake_at(state.wake_ms)

    def enter(self, stage: int) -> bool:
        if stage > self.stage and not self.is_cut_short:
            self._passed, self._may_stop = {}, True
        return super().enter(stage)

    def has_passed(self, job: Job) -> bool:
        if not self.is_resumed:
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
        # What did not fit in this decision was tried in vain, and must be tried again.
        if cycle.draft.is_full or cycle.draft.has_released:
            return self._resumed
        if self._has_evicted:
            return None
        # After several decisions there is always a pause, or the next would begin all over again.
        if self._effort < MIN_EFFORT_FOR_PAUSE and self._began_at == state.chain.offset:
            return None
        until_ms = state.now_ms + min(self._effort // EFFORT_PER_MS, MAX_PAUSE_MS)
        return Pause(reviewed_offset=self._began_at, until_ms=until_ms)

    @property
    def _effort(self) -> int:
        return self._from.effort + self._cycle.effort + self._cycle.shared_effort

    @property
    def _has_evicted(self) -> bool:
        return self._from.evicted or self._cycle.draft.evicting_groups > 0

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
