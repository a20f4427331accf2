"""One job's search for victims under one rule. It evicts nobody unless the whole batch fits."""

from headrace.core.actions.gangs import GangPlacer
from headrace.core.actions.starvation import Fence
from headrace.core.actions.trial import job_of
from headrace.core.eviction.candidates import Candidates
from headrace.core.eviction.casualties import Casualties
from headrace.core.eviction.clearing import Clearing
from headrace.core.eviction.rules import Rule
from headrace.core.eviction.scouting import Scouting
from headrace.core.eviction.sparing import Sparing
from headrace.core.placement.search import ANYWHERE

# For one reclaim. Each leaves out the first victim of the one before.
MAX_ATTEMPTS = 4
# An attempt is never cut short, but none follows once the search has cost this much.
MAX_EFFORT_FOR_RETRY = 50_000
# Jobs in a row that could not go for a limit's sake, where there are too many to try them all.
MAX_FAILED_FOR_LIMIT = 64


class VictimSearch:
    def __init__(self, rule: Rule, scouting: Scouting, fence: Fence | None) -> None:
        self._rule, self._cycle = rule, rule.cycle
        self._area = fence.outside(rule.job) if fence else ANYWHERE
        self._candidates = Candidates(rule, scouting.running, scouting.unprotected.open_to(rule))
        self._scouting, self._shortlist = scouting, scouting.shortlist(rule, self._candidates)
        self._casualties = Casualties(rule, self._candidates, fence)
        self._displaced = self._casualties.displaced

    def solve(self) -> bool:
        """On success the trial holds the result, for the caller to `record` or take back."""
        savepoint, casualties = self._cycle.trial.savepoint(), self._casualties
        last_retry_at = self._cycle.effort + MAX_EFFORT_FOR_RETRY
        for _ in range(MAX_ATTEMPTS if self._shortlist or any(self._candidates) else 0):
            if self._attempt():
                return True
            self._cycle.trial.roll_back(savepoint)
            # A small victim may have used up all that its queue can lose, where a larger would do.
            if casualties.first_to_pay is None or self._rule.action != "reclaim":
                break
            if self._cycle.effort > last_retry_at:
                break
            casualties.passed_over.add(casualties.first_to_pay)
            casualties.first_to_pay = None
        self._explain_failure()
        return False

    def _attempt(self) -> bool:
        rule, casualties = self._rule, self._casualties
        clearing = Clearing(rule, self._candidates, casualties, self._shortlist)
        if rule.is_capped and not self._get_within_limits():
            return False
        if not GangPlacer(self._cycle, rule.job, clearing).place(rule.batch, self._area):
            return False
        Sparing(rule, casualties, clearing.areas).run()
        jobs = [job for job, victims in self._displaced.by_job.items() if victims]
        return casualties.acceptable(jobs)

    def _get_within_limits(self) -> bool:
        rule, casualties, trial = self._rule, self._casualties, self._cycle.trial
        failed = 0
        for job, pods in self._shortlist.for_limits() if self._shortlist else self._candidates:
            found = rule.excess(rule.wanted)
            if found is None or (self._shortlist and failed == MAX_FAILED_FOR_LIMIT):
                break
            leaf = self._cycle.tree.charged_for(job)
            pods = [pod for pod in pods if pod not in self._displaced]
            helps = leaf and found.queue in leaf.path
            helps = helps and not (found.of_quota and job.spec.preemptible)
            if helps and any(pod.amounts[found.resource] for pod in pods):
                savepoint = trial.savepoint()
                if not any(map(self._displaced.is_immune, pods)):
                    for pod in pods:
                        self._displaced.lift(pod)
                if casualties.write_off(job) and casualties.acceptable([job]):
                    failed = 0
                else:
                    failed += 1
                    trial.roll_back(savepoint)
        return casualties.within_limits()

    def record(self) -> bool:
        cycle, rule = self._cycle, self._rule
        victims = list(self._displaced)
        unstarted = [victim for victim in victims if not victim.running]
        # What else those jobs were given in this cycle now stands or falls with this group.
        jobs = dict.fromkeys(job_of(victim.pod) for victim in victims)
        moved = [victim.pod for victim in unstarted if not victim.lost]
        siblings = {job: [pod for pod in job.placed() if pod.key in cycle.fresh] for job in jobs}
        for job, pods in siblings.items():
            cycle.wait_together(job, pods)
        placed = {pod.key: pod for pods in (rule.batch, moved, *siblings.values()) for pod in pods}
        rules = {job: self._candidates.unprotected.get(job) for job in jobs}
        recorded = cycle.record(
            "evict_stale" if set(rules.values()) == {"stale_gang"} else rule.action,
            rule.job,
            released=[v.pod for v in unstarted if v.was_held and v.pod.key not in cycle.fresh],
            evicted=[(v.pod, None if v.lost else v.traveller) for v in victims if v.running],
            placed=list(placed.values()),
        )
        if recorded:
            cycle.victim_rules.update((job, each) for job, each in rules.items() if each)
            cycle.settled.update(map(job_of, (*rule.batch, *moved)))
            self._scouting.note_success(rule.job, victims)
        return recorded

    def _explain_failure(self) -> None:
        note, until_ms = self._casualties.objection, self._candidates.protected_until_ms
        if until_ms is not None:
            self._cycle.wake_at(until_ms)
            if self._rule.action != "consolidate":
                note = note or "Some jobs that could make room are within their minimum runtime"
        if note:
            self._cycle.notes.setdefault(self._rule.job.spec.id, note)
