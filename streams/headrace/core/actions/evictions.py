"""Evicting for waiting jobs: consolidate, then reclaim, then preempt."""

from collections.abc import Callable, Iterable
from typing import Literal

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.failures import Failures
from headrace.core.actions.gangs import FreeRoom, GangPlacer
from headrace.core.actions.order import Line, ServingOrder, lines_with_room
from headrace.core.actions.reviews import SEARCH_EFFORT, TURN_EFFORT
from headrace.core.actions.starvation import Fence
from headrace.core.eviction.amnesty import grant_amnesty
from headrace.core.eviction.candidates import RunningJobs
from headrace.core.eviction.rules import Consolidate, Preempt, Reclaim, Rule
from headrace.core.eviction.search import VictimSearch
from headrace.core.jobs.batches import Batch
from headrace.core.jobs.job import Job
from headrace.core.nodes import View
from headrace.core.placement.search import ANYWHERE, blocker, has_room_anywhere

_ACTIONS: tuple[type[Rule], ...] = (Consolidate, Reclaim, Preempt)
_IN_A_LOOP = "It evicts nobody for now, since it keeps being evicted in its turn"


class Evictions:
    def __init__(
        self, cycle: Cycle, fence: Fence | None, lines: Iterable[Line] | None = None
    ) -> None:
        """For the jobs of these lines, or else for all."""
        self._cycle, self._fence = cycle, fence
        self._lines = self._hopeful(lines)
        self._running = RunningJobs(cycle)
        self._postponed: set[Job] = set()

    def run(self) -> None:
        anybody_waits = any(job.unplaced_count for line in self._lines for job in line)
        if not (anybody_waits and (self._cycle.state.roster.preemptible or self._cycle.fresh)):
            return
        # Room that is made for a job is safe from others, so those who could take it go first.
        self.run_action(Consolidate, may_postpone=True)
        for kind in _ACTIONS[1:]:
            self.run_action(kind, lambda job: job not in self._postponed)
        for kind in _ACTIONS if self._postponed else ():
            self.run_action(kind, lambda job: job in self._postponed)
        grant_amnesty(self._cycle)

    def run_action(
        self,
        kind: type[Rule],
        includes: Callable[[Job], bool] = lambda job: True,
        may_postpone: bool = False,
    ) -> None:
        """Each job gets one batch. One that is too large holds up nobody behind it."""
        cycle, order = self._cycle, ServingOrder(self._cycle, self._lines)
        failures = Failures(cycle, self._fence)
        for waiting in filter(lambda turn: includes(turn.job), order):
            job, rule = waiting.job, kind(cycle, waiting)
            cycle.effort += TURN_EFFORT
            if not self._is_open_to(rule):
                order.skip_line()
            elif cycle.state.feuds.bars(waiting.batch[0]):
                cycle.notes[job.spec.id] = _IN_A_LOOP
            elif failed := failures.precedent(waiting):
                if note := cycle.notes.get(failed.spec.id):
                    cycle.notes.setdefault(job.spec.id, note)
                order.skip_line()
            elif not rule.is_capped and self._is_only_fenced_out(job, waiting.batch):
                order.skip_line()
            elif (result := self._serve(rule, may_postpone)) == "failed":
                failures.add(waiting)
                order.skip_line()
            elif result == "postponed":
                self._postponed.add(job)
            else:
                self._running.add(job)
                order.after_evictions()

    def _hopeful(self, lines: Iterable[Line] | None) -> list[Line]:
        lines = self._cycle.lines.values() if lines is None else lines
        evicting = (line for line in lines if line[0].spec.preempts)
        return lines_with_room(self._cycle, evicting, View.EMPTY)

    def _serve(self, rule: Rule, may_postpone: bool) -> Literal["served", "postponed", "failed"]:
        savepoint = self._cycle.trial.savepoint()
        self._cycle.effort += SEARCH_EFFORT
        search = VictimSearch(rule, self._running, self._fence)
        if not search.solve():
            return "failed"
        contested = may_postpone and self._is_contested(rule)
        if not contested and search.record():
            return "served"
        self._cycle.trial.roll_back(savepoint)
        return "postponed" if contested else "failed"

    def _is_open_to(self, rule: Rule) -> bool:
        state = self._cycle.state
        examples = {pod.shape: pod for pod in rule.batch}
        return rule.applies() and all(
            has_room_anywhere(state, shape, View.EMPTY) and not blocker(state, pod)
            for shape, pod in examples.items()
        )

    def _is_only_fenced_out(self, job: Job, batch: Batch) -> bool:
        """Nobody is evicted for work that is itself preemptible while idle room would hold it."""
        cycle, fence = self._cycle, self._fence
        if fence is None or fence.outside(job) is ANYWHERE or not job.spec.preemptible:
            return False
        savepoint = cycle.trial.savepoint()
        fits = GangPlacer(cycle, job, FreeRoom(cycle)).place(batch, ANYWHERE)
        cycle.trial.roll_back(savepoint)
        return fits

    def _is_contested(self, served: Rule) -> bool:
        """Whether another waiting job could evict this one, now that the trial has placed it."""
        order = ServingOrder(self._cycle, self._hopeful(None))
        for rival in order:
            order.skip_line()
            rule = (Preempt if rival.leaf is served.leaf else Reclaim)(self._cycle, rival)
            if (
                rule.outranks(served.job)
                and rule.may_take_from(served.leaf)
                and self._is_open_to(rule)
            ):
                return True
        return False
