"""Evicting for waiting jobs: the unprotected first, then consolidate, reclaim and preempt."""

from collections.abc import Iterable, Iterator
from typing import Literal

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import (
    POD_EFFORT,
    QUEUE_EFFORT,
    SEARCH_EFFORT,
    SEAT_EFFORT,
    TURN_EFFORT,
)
from headrace.core.actions.failures import Failures
from headrace.core.actions.gangs import FreeRoom, GangPlacer
from headrace.core.actions.order import ServingOrder, Turn, lines_with_room
from headrace.core.actions.rounds import Round
from headrace.core.actions.starvation import Fence
from headrace.core.amounts import plus
from headrace.core.eviction.rules import Consolidate, Preempt, Reclaim, Rule, TakeUnprotected
from headrace.core.eviction.scouting import Scouting
from headrace.core.eviction.search import VictimSearch
from headrace.core.jobs.lines import Line
from headrace.core.nodes import View
from headrace.core.placement.search import ANYWHERE, blocker, has_room_anywhere
from headrace.core.queues.capacity import within_share

# Room that is made for a job is safe from others, so those who could take it go first. The first
# two stages find the jobs that must wait for them, and the last four are for those jobs.
_STAGES: tuple[type[Rule], ...] = (TakeUnprotected, Consolidate, Reclaim, Preempt) * 2
_POSTPONING_STAGES = (0, 1)
_FIRST_FOR_POSTPONED = 4
REASONS_STAGE = len(_STAGES)

_IN_A_LOOP = "It evicts nobody for now, since it keeps being evicted in its turn"
_PUT_OFF = "Victims are still being sought for the waiting jobs, each in its turn"


class Evictions:
    def __init__(self, cycle: Cycle, fence: Fence | None) -> None:
        self._cycle, self._fence = cycle, fence
        self._scouting = Scouting(cycle)

    def run(self, lines: Iterable[Line], turns: Round) -> None:
        cycle, lines = self._cycle, self._hopeful(lines)
        if not any(job.unplaced_count for line in lines for job in line):
            return
        has_unprotected = self._scouting.unprotected.any()
        if not (has_unprotected or cycle.state.roster.preemptible or cycle.fresh):
            return
        for stage, kind in enumerate(_STAGES):
            if turns.enter(stage) and (has_unprotected or kind is not TakeUnprotected):
                theirs = lines if stage < _FIRST_FOR_POSTPONED else _only(lines, turns.postponed)
                self.run_action(kind, theirs, turns)
        if turns.is_cut_short:
            cycle.put_off.update((line[0].spec.id, _PUT_OFF) for line in lines)

    def run_action(self, kind: type[Rule], lines: list[Line], turns: Round) -> None:
        """Each job gets one batch. One that is too large holds up nobody behind it."""
        cycle, failures = self._cycle, Failures(self._cycle, self._fence)
        lines = [line for line in lines if len(line) > 1 or not turns.has_passed(line[0])]
        order = ServingOrder(cycle, lines)
        for waiting in self._due(order, turns):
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
            elif not rule.is_capped and self._is_only_fenced_out(rule):
                order.skip_line()
            elif (result := self._serve(rule, turns.stage)) == "failed":
                failures.add(waiting)
                order.skip_line()
            elif result == "postponed":
                turns.postponed.add(job.spec.id)
            else:
                cycle.effort += QUEUE_EFFORT * len(cycle.tree.queues)
                order.after_evictions()

    def _due(self, order: ServingOrder, turns: Round) -> Iterator[Turn]:
        for waiting in order:
            job = waiting.job
            if turns.stage < _FIRST_FOR_POSTPONED and job.spec.id in turns.postponed:
                continue
            if not turns.has_passed(job):
                if not turns.take(job):
                    return
                yield waiting
            # It still waits, so it has failed, and those behind it would too.
            elif not self._cycle.state.feuds.bars(waiting.batch[0]):
                order.skip_line()

    def _hopeful(self, lines: Iterable[Line]) -> list[Line]:
        evicting = (line for line in lines if line[0].spec.preempts)
        return lines_with_room(self._cycle, evicting, View.EMPTY)

    def _serve(self, rule: Rule, stage: int) -> Literal["served", "postponed", "failed"]:
        if self._scouting.finds_nobody(rule):
            return "failed"
        savepoint = self._cycle.trial.savepoint()
        self._cycle.effort += SEARCH_EFFORT
        search = VictimSearch(rule, self._scouting, self._fence)
        if not search.solve():
            return "failed"
        contested = stage in _POSTPONING_STAGES and self._is_contested(rule)
        if not contested and search.record():
            return "served"
        self._cycle.trial.roll_back(savepoint)
        return "postponed" if contested else "failed"

    def _is_open_to(self, rule: Rule) -> bool:
        state = self._cycle.state
        examples = {pod.shape: pod for pod in rule.batch}
        if any(pod.membership.never_preempts for pod in rule.job.live.values()):
            return False
        return rule.applies() and all(
            has_room_anywhere(state, shape, View.EMPTY) and not blocker(state, pod)
            for shape, pod in examples.items()
        )

    def _is_only_fenced_out(self, rule: Rule) -> bool:
        """Nobody is evicted for work that has no guarantee while idle room would hold it."""
        cycle, fence, job, batch = self._cycle, self._fence, rule.job, rule.batch
        if fence is None or fence.outside(job) is ANYWHERE or not job.spec.preemptible:
            return False
        # It may not borrow the idle room, so its quota has to come from elsewhere.
        if within_share(rule.wanted, plus(rule.leaf.allocated, rule.wanted), rule.leaf.deserved):
            return False
        cycle.effort += SEAT_EFFORT * len(batch)
        savepoint = cycle.trial.savepoint()
        fits = GangPlacer(cycle, job, FreeRoom(cycle)).place(batch, ANYWHERE)
        cycle.trial.roll_back(savepoint)
        return fits

    def _is_contested(self, served: Rule) -> bool:
        """Whether another waiting job could evict this one, now that the trial has placed it."""
        self._cycle.effort += POD_EFFORT * len(self._cycle.lines)
        order = ServingOrder(self._cycle, self._hopeful(self._cycle.lines.values()))
        for rival in order:
            self._cycle.effort += TURN_EFFORT
            order.skip_line()
            rule = (Preempt if rival.leaf is served.leaf else Reclaim)(self._cycle, rival)
            if (
                rule.outranks(served.job)
                and rule.may_take_from(served.leaf)
                and self._is_open_to(rule)
            ):
                return True
        return False


def _only(lines: list[Line], ids: set[str]) -> list[Line]:
    kept = ([job for job in line if job.spec.id in ids] for line in lines)
    return list(filter(None, kept)) if ids else []
