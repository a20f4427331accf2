"""What one cycle's searches for victims share."""

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import POD_EFFORT
from headrace.core.actions.trial import job_of
from headrace.core.eviction.candidates import Candidates
from headrace.core.eviction.census import Census
from headrace.core.eviction.displaced import Victim
from headrace.core.eviction.rules import Rule
from headrace.core.eviction.running_jobs import RunningJobs
from headrace.core.eviction.shortlist import Shortlist
from headrace.core.eviction.unprotected import Unprotected
from headrace.core.jobs.job import Job
from headrace.core.shapes import Shape

# Up to this many possible victims, a search walks them all.
MAX_PODS_TO_WALK = 512


class Scouting:
    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self.running = cycle, RunningJobs(cycle)
        self.unprotected = Unprotected(cycle)
        self._census: Census | None = None
        self._walked_in_vain: set[tuple[str, Shape]] = set()
        """By action. Later searches for these shapes do not walk at all."""

    def finds_nobody(self, rule: Rule) -> bool:
        """A cheap test, which spares the sorting of all running jobs."""
        if rule.action == "consolidate" or self.unprotected.open_to(rule):
            return False
        leaves = [leaf for leaf in rule.leaves() if self.running.has_outranked(leaf, rule)]
        self._cycle.effort += POD_EFFORT * len(leaves)
        many = sum(map(self.running.job_count, leaves)) > MAX_PODS_TO_WALK
        return not leaves or (many and not any(map(rule.is_promising, leaves)))

    def shortlist(self, rule: Rule, candidates: Candidates) -> Shortlist | None:
        # A walk over victims that can only be moved is short already.
        if rule.action == "consolidate" or candidates.pod_count <= MAX_PODS_TO_WALK:
            return None
        return Shortlist(rule, candidates, self._take_census, self._walked_in_vain)

    def _take_census(self) -> Census:
        """Once, and before the trial holds any part of the search that asks for it."""
        if self._census is None:
            self._census = Census(self._cycle, self.running)
        return self._census

    def note_success(self, job: Job, victims: list[Victim]) -> None:
        for victim in victims:
            self.running.drop_stopped(job_of(victim.pod))
            self.unprotected.strike_off(job_of(victim.pod))
        self.running.add(job)
        if self._census:
            self._census.strike_off(victims)
