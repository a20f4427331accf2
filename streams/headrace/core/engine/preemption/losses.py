"""Whether the rules and the budgets allow a search's victims, each being evicted or else moved."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from headrace.core.engine.placement.search import Area, NodeSearch, placement_on
from headrace.core.engine.preemption.candidates import Candidates
from headrace.core.engine.preemption.rules import Loss, Rule, RuleSet, may_move
from headrace.core.engine.preemption.running_jobs import fails_owner, is_immune
from headrace.core.engine.preemption.victims import Victim, Victims, minimum_and_rest
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, POD_EFFORT
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Resources, total
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_info import QueueShares

# Sets of victims that could only be moved, and then could not, in one pass.
MAX_FAILED_MOVES = 32
# Of a job that loses pods one by one. All are judged if these fail, and at the end of a pass.
MAX_REJUDGED_VICTIMS = 16


class Losses:
    def __init__(self, rules: RuleSet, victims: Victims, candidates: Candidates) -> None:
        self._rules, self._victims, self._candidates = rules, victims, candidates
        self._cycle, self._trial = rules.cycle, rules.cycle.trial
        self.failed_moves = 0
        self.objection: str | None = None
        """The first thing that forbade an eviction that would have served."""

    def evict_or_move(self, jobs: list[Job]) -> bool:
        """Whether these jobs may lose their displaced pods or, failing that, can move them."""
        if self._trial.attempt(self.evict, jobs):
            return True
        if self.failed_moves >= MAX_FAILED_MOVES:
            return False
        # Those that have no other way choose first.
        for job in sorted(jobs, key=self._rules.may_evict):
            self.move_lost(job)
        if all(victim.lost for job in jobs for victim in self._victims.by_job[job].values()):
            self.failed_moves += not all(map(self._rules.may_evict, jobs))
            return False
        is_allowed = self.evict(jobs)
        self.failed_moves += not is_allowed
        return is_allowed

    def evict(self, jobs: list[Job], pods: Sequence[PodState] = ()) -> bool:
        """Take these pods too, and all of each gang that is then broken. False if not allowed."""
        victims = self._victims
        for pod in pods:
            victims.take(pod)
        for job in jobs:
            is_young = self._candidates.is_too_young(next(iter(victims.by_job[job])))
            if (job.placed_count or is_young) and victims.is_broken(job):
                victims.cancel_moves(victims.of(job))
                rest, stops = victims.left_useless(job)
                # A minimum runtime protects only the subgroups that the job needs.
                if any(map(self.objects, rest)) or (is_young and stops):
                    return False
                for pod in rest:
                    victims.take(pod)
        # A queue's last loss may be any of them, and the latest is the quickest to try.
        latest = {job: self._latest(job) for job in jobs}
        if self._rules_allow(latest):
            return self._budgets_allow(latest)
        has_others = any(len(latest.get(job, ())) < len(its) for job, its in victims.by_job.items())
        return (has_others or len(victims.by_job) > len(jobs)) and self.all_allowed()

    def all_allowed(self) -> bool:
        by_job = {job: pods.values() for job, pods in self._victims.by_job.items() if pods}
        self._cycle.effort += POD_EFFORT * len(by_job)
        return self._rules_allow(by_job) and self._budgets_allow(by_job)

    def _latest(self, job: Job) -> Collection[Victim]:
        victims = self._victims.by_job[job].values()
        if len(victims) <= MAX_REJUDGED_VICTIMS or self._victims.is_broken(job):
            return victims
        return list(islice(reversed(victims), MAX_REJUDGED_VICTIMS))

    def _rules_allow(self, by_job: Mapping[Job, Collection[Victim]]) -> bool:
        """These losses, on top of all others."""
        losses: dict[Rule, list[Loss]] = {rule: [] for rule in self._rules.rules}
        for job, victims in by_job.items():
            if found := self._rules.queue_rule(job):
                losses[found[1]] += self._losses(victims, found[0])
        for rule, its in losses.items():
            if (rule.max_jobs and self._jobs_under(rule) > rule.max_jobs) or not rule.allows(its):
                return False
        return True

    def _budgets_allow(self, by_job: Mapping[Job, Collection[Victim]]) -> bool:
        disruptions = self._cycle.disruptions
        for victim in (each for victims in by_job.values() for each in victims):
            if victim.running and disruptions.is_breached(victim.pod):
                self.note(disruptions.objection(victim.pod))
                return False
        return True

    def objects(self, pod: PodState) -> bool:
        """Whether it is immune. If a user can do something about that, note why."""
        if not is_immune(self._cycle, pod):
            return False
        if fails_owner(self._cycle, pod):
            whole = "its application"
            if owner := pod.membership.owner:
                whole = f"{owner.collection.partition('.')[0]} {owner.name}"
            self.note(f"Evicting {pod.key} would fail {whole}")
        elif pod.eviction_backoff and not self._cycle.is_due(pod.eviction_backoff.retry_ms):
            self.note(f"Evicting {pod.key} failed: {pod.eviction_backoff.cause}")
        return True

    def note(self, objection: str) -> None:
        self.objection = self.objection or objection

    def move_lost(self, job: Job) -> None:
        """Find other nodes for what the job has lost: for its minimum, or else for one pod."""
        victims = self._victims
        savepoint, broken, moved = self._trial.savepoint(), victims.is_broken(job), False
        area = self._cycle.area_for(job)
        for victim in victims.of(job):
            if victim.lost and (victim.is_needed or not (moved or broken)):
                moved |= self._trial.attempt(self._move, victim, area)
        if victims.is_broken(job):
            self._trial.roll_back(savepoint)

    def _move(self, victim: Victim, area: Area) -> bool:
        cycle, home, job = self._cycle, victim.home.node, job_of(victim.pod)
        if victim.running and not may_move(cycle, victim.pod):
            return False
        cycle.effort += PLACEMENT_EFFORT
        pod = victim.successor = victim.successor or victim.pod.replacement()
        labels = cycle.state.columns.facts.labels
        # It stays in the domains that its job requires, where the others are.
        for rule in job.spec.layout.confinements_of(job.set_of(pod).name):
            if rule.required_depth:
                domains = labels.nested(rule.levels, rule.required_depth)
                area = area.narrowed(domains.labelled)
                if not job.spec.lone:
                    area = area.narrowed(domains.only(domains.of_row[home.row]))
        area, placement = cycle.charges.narrow(area, pod), None
        # Restarting it on the same node would only be an eviction by another name,
        # unless it is a share, which can make way by going to another card.
        if victim.running and not (pod.shape.is_fraction or pod.shape.dialect):
            area = area.narrowed(~labels.named(home.name))
        elif not victim.running and (area.affordable is None or area.affordable[home.row]):
            placement = placement_on(cycle.state, pod, home, View.LATER)
        if placement := placement or NodeSearch(cycle.state, pod, View.LATER, area).best():
            self._trial.book(pod, placement._replace(volumes=()), nominated=True)
        return placement is not None and self._rules.preemptor.is_within_limits()

    def _jobs_under(self, rule: Rule) -> int:
        found = (self._rules.queue_rule(job) for job, pods in self._victims.by_job.items() if pods)
        return sum(each is not None and each[1] is rule for each in found)

    def _losses(self, victims: Collection[Victim], leaf: QueueShares) -> Iterator[Loss]:
        """A minimum goes at one stroke, and the pods above it one by one."""
        lost = sorted((each for each in victims if each.lost), key=lambda each: pod_order(each.pod))
        if len(lost) == 1:
            yield Loss(leaf, self._charges(lost)[lost[0]], lost[0].is_needed, lost[0].running)
            return
        together, singly = minimum_and_rest(lost)
        singly += [victim for victim in together if not victim.is_needed]
        charges = self._charges(lost)
        yield from (Loss(leaf, charges[victim], running=victim.running) for victim in singly)
        if together := [victim for victim in together if victim.is_needed]:
            amounts = total(charges[victim] for victim in together)
            yield Loss(leaf, amounts, True, any(victim.running for victim in together))

    def _charges(self, lost: list[Victim]) -> dict[Victim, Resources]:
        """A shared claim is lost only with the last of its pods, which may be any of them."""
        if not any(victim.home.allocation.claims for victim in lost):
            return {victim: victim.charge for victim in lost}
        known, charges, counted = self._cycle.state.allocations.claims.by_key, {}, set[str]()
        for victim in lost:
            node, allocation, _ = victim.home
            claims = []
            for held in allocation.claims:
                holders = known[held.key].holders.values() if held.key in known else ()
                stays = any(not pod.leaving and pod is not victim.pod for pod in holders)
                claims.append(held._replace(pays=not (stays or held.key in counted)))
                counted.add(held.key)
            allocation = allocation.with_claims(tuple(claims)) if claims else allocation
            charges[victim] = node.charge_of(victim.pod.shape, allocation)
        return charges
