"""Which pending jobs seek victims, in what order, and under which rules."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.gang_placement import FreeResources, GangPlacer
from headrace.core.engine.gpu_models import GpuModels
from headrace.core.engine.placement.search import ANYWHERE, blocker, fits_any_node
from headrace.core.engine.preemption.candidates import has_no_candidates
from headrace.core.engine.preemption.rules import (
    Consolidate,
    NegativePriority,
    Overrun,
    Preempt,
    Preemptor,
    Reclaim,
    Rule,
    RuleSet,
    StaleGang,
)
from headrace.core.engine.preemption.running_jobs import RunningJobs
from headrace.core.engine.preemption.search import VictimSearch
from headrace.core.engine.preemption.victims import Victims, reprieve_across_jobs
from headrace.core.engine.queue_order import Attempt, Failures, ServingOrder, classes_that_fit
from headrace.core.engine.work_limits import (
    ATTEMPT_EFFORT,
    PLACEMENT_EFFORT,
    POD_EFFORT,
    QUEUE_EFFORT,
    Round,
)
from headrace.core.ledger.nodes import View
from headrace.core.ledger.resources import NOTHING, plus
from headrace.core.projections.job_index import EquivalenceClass
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_info import QueueShares, is_guaranteed

Stage = tuple[type[Rule], ...]
_Result = Literal["served", "postponed", "failed"]

# Nobody's work is disturbed while a broken gang or a placeholder could go instead.
UNPROTECTED: Stage = NegativePriority, StaleGang
CONSOLIDATE: Stage = (Consolidate,)
RECLAIM: Stage = *UNPROTECTED, Overrun, Reclaim
PREEMPT: Stage = *UNPROTECTED, Overrun, Preempt

# A preemptor is safe from others, so those who could evict it go first. The first two stages
# find the jobs that must wait for them, and the last four are for those jobs.
_STAGES = (UNPROTECTED, CONSOLIDATE, RECLAIM, PREEMPT) * 2
_POSTPONING_STAGES = (0, 1)
_FIRST_FOR_POSTPONED = 4
REASONS_STAGE = len(_STAGES)

_IN_A_LOOP = "It evicts nobody for now, since it keeps being evicted itself"


class Preemption:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._running, self._evicted = cycle, RunningJobs(cycle), Victims(cycle)
        self._final: set[Job] = set()
        """Victims that a reclaim by their own side counted on, and that so get no reprieve."""

    def run(self, job_classes: Iterable[EquivalenceClass], attempts: Round) -> None:
        cycle, job_classes = self._cycle, self._hopeful(job_classes)
        if not any(job.unplaced_count for job_class in job_classes for job in job_class):
            return
        has_unprotected = bool(self._running.foreign or self._running.stale)
        if not (has_unprotected or cycle.state.job_index.preemptible or cycle.assumed):
            return
        if not (has_unprotected or cycle.state.catalog.queues or self._any_outranks(job_classes)):
            return
        for number, stage in enumerate(_STAGES):
            if attempts.enter(number) and (has_unprotected or stage is not UNPROTECTED):
                is_late = number >= _FIRST_FOR_POSTPONED
                theirs = _only(job_classes, attempts.postponed) if is_late else job_classes
                self.run_stage(stage, theirs, attempts, or_mixed=stage is PREEMPT)
        if attempts.is_cut_short:
            cycle.still_searching.update(job_class[0] for job_class in job_classes)

    def _any_outranks(self, job_classes: list[EquivalenceClass]) -> bool:
        """Without queues, only a lower priority or an overrun makes a victim of our own pods."""
        highest = max(pod.priority for jobs in job_classes for pod in jobs[0].pods.values())
        leaves, running = self._cycle.tree.queues.values(), self._running
        return bool(running.overrunning) or any(running.has_any_below(q, highest) for q in leaves)

    def finish(self) -> None:
        reprieve_across_jobs(self._cycle, self._evicted, self._final)

    def run_stage(
        self,
        stage: Stage,
        job_classes: list[EquivalenceClass],
        attempts: Round,
        or_mixed: bool = False,
    ) -> None:
        """Each job gets one batch. One that is too large holds up nobody behind it."""
        cycle, failures = self._cycle, Failures(self._cycle)
        due = [jobs for jobs in job_classes if len(jobs) > 1 or not attempts.has_passed(jobs[0])]
        order = ServingOrder(cycle, due)
        for attempt in self._due(order, attempts):
            job, rules = attempt.job, RuleSet(Preemptor(cycle, attempt), stage, self._running)
            cycle.effort += ATTEMPT_EFFORT
            if not self._may_use(rules.preemptor, rules.rules):
                order.skip_class()
            elif cycle.state.eviction_loops.bars(attempt.batch[0]):
                cycle.notes[job.spec.id] = _IN_A_LOOP
            elif failed := failures.precedent(attempt):
                if note := cycle.notes.get(failed.spec.id):
                    cycle.notes.setdefault(job.spec.id, note)
                order.skip_class()
            elif self._is_only_kept_out(rules.preemptor):
                order.skip_class()
            elif (result := self._serve_job(attempt, rules, attempts.stage, or_mixed)) == "failed":
                failures.add(attempt)
                order.skip_class()
            elif result == "postponed":
                attempts.postponed.add(job.spec.id)
            else:
                cycle.effort += QUEUE_EFFORT * len(cycle.tree.queues)
                order.after_evictions()

    def _due(self, order: ServingOrder, attempts: Round) -> Iterator[Attempt]:
        taken = None
        for attempt in order:
            job = attempt.job
            if attempts.stage < _FIRST_FOR_POSTPONED and job.spec.id in attempts.postponed:
                continue
            if not attempts.has_passed(job):
                # A bookmark names jobs, so a stop between one's batches would lose the later ones.
                if job is not taken and not attempts.take(job):
                    return
                taken = job
                yield attempt
            # It still waits, so it has failed, and those behind it would too.
            elif not self._cycle.state.eviction_loops.bars(attempt.batch[0]):
                order.skip_class()

    def _hopeful(self, job_classes: Iterable[EquivalenceClass]) -> list[EquivalenceClass]:
        evicting = (job_class for job_class in job_classes if job_class[0].spec.preempts)
        return classes_that_fit(self._cycle, evicting, View.EMPTY)

    def _mixed(self, attempt: Attempt, preempting: RuleSet) -> Iterator[RuleSet]:
        """For a job that neither a reclaim, a preemption nor moves could serve alone."""
        preemptor, running = preempting.preemptor, self._running
        moves = CONSOLIDATE if Consolidate(preemptor).can_help() else ()
        has_lower = running.has_any_below(preemptor.leaf, preemptor.priority)
        evicts = has_lower or preempting.named
        for amounts in preemptor.amounts_to_give_up() if evicts or moves else ():
            # With nothing to give up and no rule to add, this would be the plain reclaim again.
            if (has_lower or moves) if amounts == NOTHING else evicts:
                claimant = Preemptor(self._cycle, attempt, amounts)
                alone = RuleSet(claimant, [Reclaim], running)
                if alone.rules[0].applies() and not has_no_candidates(alone):
                    yield RuleSet(claimant, (*PREEMPT, Reclaim, *moves), running)
        if moves and evicts:
            yield RuleSet(preemptor, (*PREEMPT, *moves), running)

    def _serve_job(self, attempt: Attempt, rules: RuleSet, stage: int, or_mixed: bool) -> _Result:
        rule_sets = chain([rules], self._mixed(attempt, rules) if or_mixed else ())
        results: Iterator[_Result] = (self._serve(each, stage) for each in rule_sets)
        if models := self._cycle.charges.models:
            results = chain(results, self._serve_by_model(models, attempt, rules, stage))
        return next((result for result in results if result != "failed"), "failed")

    def _serve_by_model(
        self, models: GpuModels, attempt: Attempt, rules: RuleSet, stage: int
    ) -> Iterator[_Result]:
        """A search keeps off the models that are used up, unless the job can have no other."""
        job, batch, leaf = attempt
        if len(models.choices(batch)) > 1:
            for model in models.short_of(batch, leaf, rules.preemptor.wanted):
                with models.only(job, model):
                    kinds = map(type, rules.rules)
                    its = RuleSet(Preemptor(self._cycle, attempt), kinds, self._running)
                    may_use = its.preemptor.is_capped and all(r.applies() for r in its.rules)
                    result = self._serve(its, stage) if may_use else "failed"
                yield result

    def _serve(self, rules: RuleSet, stage: int) -> _Result:
        savepoint = self._cycle.trial.savepoint()
        if has_no_candidates(rules) or not self._solve(search := VictimSearch(rules), rules):
            self._cycle.trial.roll_back(savepoint)
            return "failed"
        # Which devices a claim gets, and so what it costs, shows only once the victims have gone.
        job, batch = rules.preemptor.job, rules.preemptor.batch
        has_claims = any(pod.allocation.claims for pod in batch)
        if has_claims and not self._cycle.charges.is_within_bounds(job, batch):
            self._cycle.trial.roll_back(savepoint)
            return "failed"
        contested = stage in _POSTPONING_STAGES and self._is_contested(rules.preemptor)
        if contested or not search.record():
            self._cycle.trial.roll_back(savepoint)
            return "postponed" if contested else "failed"
        for victim in search.victims:
            if victim.running:
                self._evicted.add(victim)
        self._note_final(rules, search.victims)
        return "served"

    def _note_final(self, rules: RuleSet, victims: Victims) -> None:
        tree, queues = self._cycle.tree, set[QueueShares]()
        for leaf, rule in set(filter(None, map(rules.queue_rule, victims.by_job))):
            if isinstance(rule, Reclaim):
                queues.update(rule.needs_own_losses(leaf))
        if queues := {each for each in queues if each.unevicted != each.allocated_at_first}:
            for job in self._evicted.by_job:
                if (its := tree.charged_for(job)) and not queues.isdisjoint(its.path):
                    self._final.add(job)

    def _solve(self, search: VictimSearch, rules: RuleSet) -> bool:
        charges = self._cycle.charges
        if charges.models is None:
            return search.solve()
        with charges.models.allowing(rules.preemptor.job, rules.model_allowance):
            if not search.solve():
                return False
        # A moved pod may have taken what its queue had left of a model before another was put back.
        moved = (victim.successor for victim in search.victims if not victim.lost)
        return all(charges.is_within_bounds(job_of(pod), [pod]) for pod in moved if pod)

    def _may_use(self, preemptor: Preemptor, rules: Iterable[Rule]) -> bool:
        state, examples = self._cycle.state, {pod.shape: pod for pod in preemptor.batch}
        if any(pod.membership.never_preempts for pod in preemptor.job.live.values()):
            return False
        if preemptor.job.spec.preemption_delay_ms and self._is_delayed(preemptor.job):
            return False
        return all(rule.applies() for rule in rules) and all(
            fits_any_node(state, shape, View.EMPTY) and not blocker(state, pod)
            for shape, pod in examples.items()
        )

    def _is_delayed(self, job: Job) -> bool:
        """The delay counts from when the job was made or, if that is later, last evicted."""
        cycle, spec, delay_ms = self._cycle, job.spec, job.spec.preemption_delay_ms or 0
        made_ms = spec.created_ms if spec.group else min(p.created_ms for p in job.pods.values())
        # Those two are by other clocks than ours.
        since_ms = min(max(made_ms, spec.evicted_ms or 0), job.seen_ms)
        if record := cycle.state.eviction_loops.by_lineage.get(spec.id):
            since_ms = max(since_ms, record.last_ms)
        if cycle.is_due(since_ms + delay_ms):
            return False
        cycle.notes[spec.id] = (
            f"It evicts nobody within its preemption delay of {delay_ms / 1000:g} s"
        )
        return True

    def _is_only_kept_out(self, preemptor: Preemptor) -> bool:
        """Nobody is evicted for work with no guarantee that would fit on kept nodes."""
        cycle, job, leaf, wanted = self._cycle, preemptor.job, preemptor.leaf, preemptor.wanted
        if preemptor.is_capped or not cycle.backfill:
            return False
        # It may not use those nodes, so its quota has to come from elsewhere.
        is_owed = not job.spec.preemptible or is_guaranteed(
            leaf, wanted, plus(leaf.allocated, wanted)
        )
        if (is_owed and not cycle.state.catalog.next_jobs) or cycle.area_for(job) is ANYWHERE:
            return False
        # But nobody loses work because a job was put next in line.
        if is_owed and not ((first := cycle.backfill.kept_for) and first.spec.next_job):
            return False
        cycle.effort += PLACEMENT_EFFORT * len(preemptor.batch)
        savepoint = cycle.trial.savepoint()
        fits = GangPlacer(cycle, job, FreeResources(cycle)).place(preemptor.batch, ANYWHERE)
        cycle.trial.roll_back(savepoint)
        return fits

    def _is_contested(self, served: Preemptor) -> bool:
        """Whether another pending job could evict this one, now that the trial has placed it."""
        cycle = self._cycle
        cycle.effort += POD_EFFORT * len(cycle.job_classes)
        order = ServingOrder(cycle, self._hopeful(cycle.job_classes.values()))
        for rival in order:
            cycle.effort += ATTEMPT_EFFORT
            order.skip_class()
            rule = (Preempt if rival.leaf is served.leaf else Reclaim)(Preemptor(cycle, rival))
            could_evict = rule.outranks(served.job) and rule.may_take_from(served.leaf)
            if could_evict and self._may_use(rule.preemptor, [rule]):
                return True
        return False


def _only(job_classes: list[EquivalenceClass], ids: set[str]) -> list[EquivalenceClass]:
    found = ([job for job in job_class if job.spec.id in ids] for job_class in job_classes)
    return list(filter(None, found)) if ids else []
