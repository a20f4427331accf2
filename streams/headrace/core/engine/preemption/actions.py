"""Evicting for waiting jobs: the unprotected first, then consolidate, reclaim and preempt."""

from collections.abc import Iterable, Iterator
from typing import Literal

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.failed_attempts import Failures
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.limits import (
    ATTEMPT_EFFORT,
    PLACEMENT_EFFORT,
    POD_EFFORT,
    QUEUE_EFFORT,
    SEARCH_EFFORT,
)
from headrace.core.engine.placement.search import ANYWHERE, blocker, fits_any_node
from headrace.core.engine.preemption.rules import (
    Consolidate,
    Preempt,
    Reclaim,
    Rule,
    TakeUnprotected,
)
from headrace.core.engine.preemption.search import SharedCandidates, VictimSearch
from headrace.core.engine.queue_order import Attempt, ServingOrder, classes_that_fit
from headrace.core.engine.reviews import Round
from headrace.core.engine.starvation import KeptNodes
from headrace.core.ledger.nodes import View
from headrace.core.ledger.resources import plus
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.queue_shares import within_share

# Room that is made for a job is safe from others, so those who could take it go first. The first
# two stages find the jobs that must wait for them, and the last four are for those jobs.
_STAGES: tuple[type[Rule], ...] = (TakeUnprotected, Consolidate, Reclaim, Preempt) * 2
_POSTPONING_STAGES = (0, 1)
_FIRST_FOR_POSTPONED = 4
REASONS_STAGE = len(_STAGES)

_IN_A_LOOP = "It evicts nobody for now, since it keeps being evicted in its turn"
_PUT_OFF = "Victims are still being sought for the waiting jobs, each in its turn"


class Evictions:
    def __init__(self, cycle: Cycle, kept_nodes: KeptNodes | None) -> None:
        self._cycle, self._kept_nodes = cycle, kept_nodes
        self._shared = SharedCandidates(cycle)

    def run(self, job_classes: Iterable[EquivalenceClass], attempts: Round) -> None:
        cycle, job_classes = self._cycle, self._hopeful(job_classes)
        if not any(job.unplaced_count for job_class in job_classes for job in job_class):
            return
        has_unprotected = self._shared.unprotected.any()
        if not (has_unprotected or cycle.state.job_index.preemptible or cycle.fresh):
            return
        for stage, kind in enumerate(_STAGES):
            if attempts.enter(stage) and (has_unprotected or kind is not TakeUnprotected):
                theirs = (
                    job_classes
                    if stage < _FIRST_FOR_POSTPONED
                    else _only(job_classes, attempts.postponed)
                )
                self.run_action(kind, theirs, attempts)
        if attempts.is_cut_short:
            cycle.put_off.update((job_class[0].spec.id, _PUT_OFF) for job_class in job_classes)

    def run_action(
        self, kind: type[Rule], job_classes: list[EquivalenceClass], attempts: Round
    ) -> None:
        """Each job gets one batch. One that is too large holds up nobody behind it."""
        cycle, failures = self._cycle, Failures(self._cycle, self._kept_nodes)
        job_classes = [
            job_class
            for job_class in job_classes
            if len(job_class) > 1 or not attempts.has_passed(job_class[0])
        ]
        order = ServingOrder(cycle, job_classes)
        for waiting in self._due(order, attempts):
            job, rule = waiting.job, kind(cycle, waiting)
            cycle.effort += ATTEMPT_EFFORT
            if not self._is_open_to(rule):
                order.skip_class()
            elif cycle.state.eviction_loops.bars(waiting.batch[0]):
                cycle.notes[job.spec.id] = _IN_A_LOOP
            elif failed := failures.precedent(waiting):
                if note := cycle.notes.get(failed.spec.id):
                    cycle.notes.setdefault(job.spec.id, note)
                order.skip_class()
            elif not rule.is_capped and self._is_only_kept_out(rule):
                order.skip_class()
            elif (result := self._serve(rule, attempts.stage)) == "failed":
                failures.add(waiting)
                order.skip_class()
            elif result == "postponed":
                attempts.postponed.add(job.spec.id)
            else:
                cycle.effort += QUEUE_EFFORT * len(cycle.tree.queues)
                order.after_evictions()

    def _due(self, order: ServingOrder, attempts: Round) -> Iterator[Attempt]:
        for waiting in order:
            job = waiting.job
            if attempts.stage < _FIRST_FOR_POSTPONED and job.spec.id in attempts.postponed:
                continue
            if not attempts.has_passed(job):
                if not attempts.take(job):
                    return
                yield waiting
            # It still waits, so it has failed, and those behind it would too.
            elif not self._cycle.state.eviction_loops.bars(waiting.batch[0]):
                order.skip_class()

    def _hopeful(self, job_classes: Iterable[EquivalenceClass]) -> list[EquivalenceClass]:
        evicting = (job_class for job_class in job_classes if job_class[0].spec.preempts)
        return classes_that_fit(self._cycle, evicting, View.EMPTY)

    def _serve(self, rule: Rule, stage: int) -> Literal["served", "postponed", "failed"]:
        if self._shared.finds_nobody(rule):
            return "failed"
        savepoint = self._cycle.trial.savepoint()
        self._cycle.effort += SEARCH_EFFORT
        search = VictimSearch(rule, self._shared, self._kept_nodes)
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
            fits_any_node(state, shape, View.EMPTY) and not blocker(state, pod)
            for shape, pod in examples.items()
        )

    def _is_only_kept_out(self, rule: Rule) -> bool:
        """Nobody is evicted for work that has no guarantee while idle room would hold it."""
        cycle, kept_nodes, job, batch = self._cycle, self._kept_nodes, rule.job, rule.batch
        if kept_nodes is None or kept_nodes.outside(job) is ANYWHERE or not job.spec.preemptible:
            return False
        # It may not borrow the idle room, so its quota has to come from elsewhere.
        if within_share(rule.wanted, plus(rule.leaf.allocated, rule.wanted), rule.leaf.deserved):
            return False
        cycle.effort += PLACEMENT_EFFORT * len(batch)
        savepoint = cycle.trial.savepoint()
        fits = GangPlacer(cycle, job, FreeResources(cycle)).place(batch, ANYWHERE)
        cycle.trial.roll_back(savepoint)
        return fits

    def _is_contested(self, served: Rule) -> bool:
        """Whether another waiting job could evict this one, now that the trial has placed it."""
        self._cycle.effort += POD_EFFORT * len(self._cycle.job_classes)
        order = ServingOrder(self._cycle, self._hopeful(self._cycle.job_classes.values()))
        for rival in order:
            self._cycle.effort += ATTEMPT_EFFORT
            order.skip_class()
            rule = (Preempt if rival.leaf is served.leaf else Reclaim)(self._cycle, rival)
            if (
                rule.outranks(served.job)
                and rule.may_take_from(served.leaf)
                and self._is_open_to(rule)
            ):
                return True
        return False


def _only(job_classes: list[EquivalenceClass], ids: set[str]) -> list[EquivalenceClass]:
    kept = ([job for job in job_class if job.spec.id in ids] for job_class in job_classes)
    return list(filter(None, kept)) if ids else []
