"""What displacing some of a job's pods means for the job, and whether that is allowed."""

from collections.abc import Iterable, Iterator

from headrace.core.actions.starvation import Fence
from headrace.core.amounts import total
from headrace.core.eviction.candidates import Candidates
from headrace.core.eviction.displaced import Displaced, Victim
from headrace.core.eviction.rules import Loss, Rule, has_started
from headrace.core.jobs.job import Job
from headrace.core.placement.search import ANYWHERE
from headrace.core.pods import PodState, turn
from headrace.core.queues.capacity import gpu_headroom


class Casualties:
    def __init__(self, rule: Rule, candidates: Candidates, fence: Fence | None) -> None:
        self._rule, self._candidates, self._fence = rule, candidates, fence
        self._cycle = rule.cycle
        self.displaced, self.unprotected = Displaced(rule.cycle), candidates.unprotected
        self.first_to_pay: Job | None = None
        self.passed_over: set[Job] = set()
        """Jobs whose loss led an earlier attempt to a dead end."""
        self.objection: str | None = None
        """What forbade an eviction that would have served."""

    def is_broken(self, job: Job) -> bool:
        """Whether it has lost a pod that it cannot do without."""
        return any(
            victim.lost and _is_needed(job, victim.pod)
            for victim in self.displaced.by_job.get(job, {}).values()
        )

    def stops_running(self, job: Job) -> bool:
        """If it is broken but this is false, it was below its minimum before this search."""
        return any(victim.running for victim in self.displaced.by_job.get(job, {}).values())

    def write_off(self, job: Job) -> bool:
        """A broken gang goes whole. False if some of it may not."""
        if not self.is_broken(job):
            return True
        for victim in self.displaced.of(job):
            self.displaced.stay(victim)
        rest = sorted(job.placed(), key=turn)
        if not self.stops_running(job):
            rest = [pod for pod in rest if not has_started(self._cycle, pod)]
        if immune := next(filter(self.displaced.is_immune, rest), None):
            self.note_immunity(immune)
        if immune or job in self._candidates.too_young:
            return False
        for pod in rest:
            self.displaced.lift(pod)
        return True

    def note_immunity(self, pod: PodState) -> None:
        if self.displaced.fails_owner(pod):
            whole = "its application"
            if owner := pod.membership.owner:
                whole = f"{owner.collection.partition('.')[0]} {owner.name}"
            self.objection = self.objection or f"Evicting {pod.key} would fail {whole}"
        elif pod.reprieve and pod.reprieved(self._cycle.state.now_ms):
            self._cycle.wake_at(pod.reprieve.retry_ms)
            self.objection = self.objection or f"Evicting {pod.key} failed: {pod.reprieve.cause}"

    def note_budget(self, pod: PodState) -> None:
        self.objection = self.objection or self._cycle.disruptions.objection(pod)

    def rehouse(self, job: Job) -> None:
        """Find other places for what the job has lost: for its minimum, or else for one pod."""
        trial, displaced = self._cycle.trial, self.displaced
        savepoint, broken = trial.savepoint(), self.is_broken(job)
        area = self._fence.outside(job) if self._fence else ANYWHERE
        moved = False
        for victim in displaced.of(job):
            if victim.lost and (_is_needed(job, victim.pod) or not (moved or broken)):
                step = trial.savepoint()
                if displaced.move(victim, area) and self.within_limits():
                    moved = True
                else:
                    trial.roll_back(step)
        if self.is_broken(job):
            trial.roll_back(savepoint)

    def within_limits(self) -> bool:
        """Whether the waiting job's queues can take it beside all that is placed now."""
        rule = self._rule
        if not (rule.is_capped or rule.price_varies):
            return True
        unplaced = self._cycle.prices.least_cost([pod for pod in rule.batch if pod.node is None])
        if rule.price_varies and unplaced[0] > gpu_headroom(rule.leaf, rule.job.spec.preemptible):
            return False
        return not rule.excess(unplaced)

    def acceptable(self, jobs: Iterable[Job]) -> bool:
        """Whether these jobs' losses, on top of all others', are within the rule and budgets."""
        jobs, disruptions = list(jobs), self._cycle.disruptions
        if not self._rule.allows([loss for job in jobs for loss in self._losses(job)]):
            return False
        most = self._rule.max_moved_jobs
        if most is not None and sum(map(bool, self.displaced.by_job.values())) > most:
            return False
        for job in jobs:
            for victim in self.displaced.by_job.get(job, {}).values():
                if victim.running and disruptions.is_breached(victim.pod):
                    self.note_budget(victim.pod)
                    return False
        return True

    def minimum_and_rest(
        self, job: Job, victims: list[Victim]
    ) -> tuple[list[Victim], list[Victim]]:
        """Split victims, in turn, into each set's first `minimum` and those beyond."""
        seen: dict[str, int] = {}
        first: list[Victim] = []
        beyond: list[Victim] = []
        for victim in victims:
            pods = job.set_of(victim.pod)
            seen[pods.name] = seen.get(pods.name, 0) + 1
            (first if seen[pods.name] <= pods.minimum else beyond).append(victim)
        return first, beyond

    def _losses(self, job: Job) -> Iterator[Loss]:
        leaf = self._cycle.tree.charged_for(job)
        if leaf is None or job in self.unprotected:
            return
        together, singly = self.minimum_and_rest(job, [v for v in self.displaced.of(job) if v.lost])
        yield from (Loss(leaf, victim.amounts, running=victim.running) for victim in singly)
        if together:
            amounts = total(victim.amounts for victim in together)
            yield Loss(leaf, amounts, self.is_broken(job), any(each.running for each in together))


def _is_needed(job: Job, displaced: PodState) -> bool:
    return job.set_of(displaced).missing > 0 or displaced.membership.leader
