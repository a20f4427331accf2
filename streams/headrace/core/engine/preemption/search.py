"""The victim search: one job's batch, under any set of rules. It evicts nobody unless all fits.

It takes victims until the job's queues are within their limits, and then clears a node for each
pod in turn. Last, it reprieves every victim that the batch can do without.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from headrace.core.engine.cycle_state import Batch, min_resources
from headrace.core.engine.decision_draft import Eviction
from headrace.core.engine.gang_placement import GangPlacer
from headrace.core.engine.placement.search import Area, NodeSearch, fits_any_node, placement_on
from headrace.core.engine.preemption.candidate_nodes import find_candidates
from headrace.core.engine.preemption.rules import Loss, Rule, RuleSet, may_move
from headrace.core.engine.preemption.running_jobs import is_daemon
from headrace.core.engine.preemption.victims import Victim, Victims, minimum_and_rest
from headrace.core.engine.work_limits import PLACEMENT_EFFORT, POD_EFFORT, SEARCH_EFFORT
from headrace.core.ledger.devices.partitioning import empties_other_cards
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import Resources, plus, total, within
from headrace.core.projections.jobs import Job, JobOrder, job_of
from headrace.core.projections.queue_info import QueueShares

# Nodes that could be cleared only by moving pods, and then could not, in one attempt.
MAX_FAILED_MOVES = 32
# For one reclaim. Each leaves out the first victim of the one before.
MAX_ATTEMPTS = 4
# An attempt is never cut short, but none follows once the search has cost this much.
MAX_EFFORT_FOR_RETRY = 50_000
# Up to this size a reprieve also places the batch afresh, in case it fits some other way.
MAX_REPACKED_PODS = 16


class VictimSearch:
    """It is the `PodPlacer` of its batch."""

    # Nobody is evicted for a mere preference.
    honours_preferences = False

    def __init__(self, rules: RuleSet) -> None:
        self._rules, self._preemptor = rules, rules.preemptor
        self._cycle, self._trial = rules.cycle, rules.cycle.trial
        self._cycle.effort += SEARCH_EFFORT + rules.naming_effort
        self.victims = Victims(rules.cycle)
        self._candidates = find_candidates(rules, self.victims)
        self.domains = self._candidates.domains
        self._areas: dict[PodState, Area] = {}
        """Where each pod of the batch was allowed to go."""
        self._failed_moves = 0
        self._first_victim: Job | None = None
        self._passed_over: set[Job] = set()
        """Jobs whose loss led an earlier attempt to a dead end."""
        self._objection: str | None = None
        """The first thing that forbade an eviction that would have served."""

    def solve(self) -> bool:
        """On success the trial holds the result, for the caller to `record` or take back."""
        cycle, action = self._cycle, self._rules.action
        last_retry_at = cycle.effort + MAX_EFFORT_FOR_RETRY
        for _ in range(MAX_ATTEMPTS if self._candidates.exist() else 0):
            is_placed = self._trial.attempt(self._place_batch)
            self._candidates.scan, self._candidates.failures, self._failed_moves = None, 0, 0
            if is_placed:
                return True
            # A small victim may have used up all that its queue can lose, where a larger would do.
            if self._first_victim is None or action != "reclaim" or cycle.effort > last_retry_at:
                break
            self._passed_over.add(self._first_victim)
            self._first_victim = None
        if (until_ms := self._rules.protected_until_ms) is not None:
            cycle.wake_at(until_ms)
            if action != "consolidate":
                self._object("Some jobs that could make room are within their minimum runtime")
        if self._objection:
            cycle.notes.setdefault(self._preemptor.job.spec.id, self._objection)
        return False

    def record(self) -> bool:
        cycle, preemptor, victims = self._cycle, self._preemptor, list(self.victims)
        unstarted = [victim for victim in victims if not victim.running]
        moved = [victim.pod for victim in unstarted if not victim.lost]
        placed = [*preemptor.batch, *moved]
        jobs = dict.fromkeys(job_of(victim.pod) for victim in victims)
        names = {job: self._rules.name_for(job) for job in jobs}
        for job in jobs:
            # What else it was given in this cycle now stands or falls with this group.
            siblings = [pod for pod in job.placed() if pod.key in cycle.assumed]
            cycle.wait_together(job, siblings)
            placed += siblings
        recorded = cycle.draft.record(
            "evict_stale" if set(names.values()) == {"stale_gang"} else self._rules.action,
            preemptor.job,
            released=[
                v.pod for v in unstarted if v.was_nominated and v.pod.key not in cycle.assumed
            ],
            evicted=[
                Eviction(v.pod, None if v.lost else v.successor, names[job_of(v.pod)])
                for v in victims
                if v.running
            ],
            placed=list(dict.fromkeys(placed)),
        )
        if recorded:
            cycle.immune.update(map(job_of, (*preemptor.batch, *moved)))
            rows = {victim.pod: victim.home.node.row for victim in victims}
            self._rules.running.note_preemption(preemptor.job, rows)
        return recorded

    def place_pod(self, pod: PodState, area: Area) -> bool:
        self._cycle.effort += PLACEMENT_EFFORT
        allowance = min(rule.gpu_allowance() for rule in self._rules.rules)
        self._areas[pod] = area = self._cycle.charges.narrow(area, pod, allowance)
        return self._cycle.place_in(pod, area) or any(
            self._clear(pod, node, found) for node, found in self._candidates.nodes(pod, area)
        )

    def _place_batch(self) -> bool:
        cycle, job, victims = self._cycle, self._preemptor.job, self.victims
        if self._preemptor.is_capped and not self._get_within_limits():
            return False
        if not GangPlacer(cycle, job, self).place(self._preemptor.batch, cycle.area_for(job)):
            return False
        victims.reprieve(sorted(victims.by_job, key=self._order), self._can_stay, self._move_lost)
        return self._are_allowed([job for job, pods in victims.by_job.items() if pods])

    def _get_within_limits(self) -> bool:
        preemptor, candidates = self._preemptor, self._candidates
        for unit in candidates.for_limits():
            if (found := preemptor.excess(preemptor.wanted)) is None:
                break
            leaf = self._cycle.tree.charged_for(job := job_of(unit[0]))
            pods = [pod for pod in unit if pod not in self.victims]
            helps = leaf and found.queue in leaf.path
            helps = helps and not (found.of_quota and job.spec.preemptible)
            if helps and any(found.amount(pod.charge) for pod in pods):
                pods = [] if any(map(self._is_immune, pods)) else pods
                is_taken = self._trial.attempt(self._evict, [job], pods)
                candidates.failures = 0 if is_taken else candidates.failures + 1
        return preemptor.is_within_limits()

    def _clear(self, pod: PodState, node: NodeState, candidates: Batch) -> bool:
        self._cycle.effort += POD_EFFORT * len(candidates)
        if not within(pod.shape.min_resources, _most_free(node, candidates)):
            return False
        removable = [each for each in candidates if each.node == node.name and self._may_go(each)]
        if not removable or not within(pod.shape.min_resources, _most_free(node, removable)):
            return False
        savepoint = self._trial.savepoint()
        jobs = self._select_victims(pod, node, removable)
        if jobs is not None and self._evict_or_move(jobs):
            self._first_victim = self._first_victim or next(iter(jobs), None)
            return True
        self._trial.roll_back(savepoint)
        self._candidates.failures += 1
        return False

    def _may_go(self, pod: PodState) -> bool:
        cycle, job = self._cycle, job_of(pod)
        if not self.victims.is_in_place(pod) or job in self._passed_over:
            return False
        if ((found := self._rules.queue_rule(job)) and found[1].spares(job)) or self._objects(pod):
            return False
        may_go = self._rules.may_evict(job) or (
            self._failed_moves < MAX_FAILED_MOVES
            and may_move(cycle, pod)
            and fits_any_node(cycle.state, pod.shape, View.LATER)
        )
        if may_go and cycle.disruptions.shields(pod):
            self._object(cycle.disruptions.objection(pod))
            return False
        return may_go

    def _select_victims(self, pod: PodState, node: NodeState, removable: Batch) -> list[Job] | None:
        """Place the pod at the cost of as few of these as will do. Return the jobs that pay."""
        fits = partial(placement_on, self._cycle.state, pod, node, View.LATER)
        # Last found, first to stay; but before them, those whose loss would not be allowed.
        stay_last = sorted(removable, key=lambda each: not self._rules.may_evict(job_of(each)))
        frees, most = {each: each.frees for each in removable}, _most_free(node, removable)
        victims = [self.victims.take(each) for each in reversed(stay_last)]
        if not (placement := fits()):
            return None
        needed: list[Victim] = []
        while victims:
            breaching = (v for v in victims if self._cycle.disruptions.is_breached(v.pod))
            victims.remove(victim := next(breaching, victims[0]))
            savepoint, left = self._trial.savepoint(), plus(most, frees[victim.pod], -1)
            if within(pod.shape.min_resources, left):
                self.victims.put_back(victim)
                if beside_it := fits():
                    placement, most = beside_it, left
                    continue
            self._trial.roll_back(savepoint)
            needed.append(victim)
        self._trial.book(pod, placement, nominated=True)
        named = self._rules.named
        lost_milli = [v.home.allocation.charge for v in needed if job_of(v.pod) not in named]
        if empties_other_cards(node, pod.allocation.charge, lost_milli):
            self._object(
                f"Clearing a card of {node.name} would take {len(lost_milli)} pods, "
                "since its agent does not say which of them are on which card"
            )
            return None
        return list(dict.fromkeys(job_of(victim.pod) for victim in needed))

    def _evict_or_move(self, jobs: list[Job]) -> bool:
        """Whether these jobs may lose their displaced pods or, failing that, can move them."""
        if self._trial.attempt(self._evict, jobs):
            return True
        if self._failed_moves >= MAX_FAILED_MOVES:
            return False
        for job in jobs:
            self._move_lost(job)
        is_allowed = self._evict(jobs)
        self._failed_moves += not is_allowed
        return is_allowed

    def _evict(self, jobs: list[Job], pods: Sequence[PodState] = ()) -> bool:
        """Take these pods too, and all of each gang that is then broken. False if not allowed."""
        for pod in pods:
            self.victims.take(pod)
        for job in filter(self.victims.is_broken, jobs):
            self.victims.cancel_moves(victims := self.victims.of(job))
            rest = self.victims.left_useless(job)
            # If it has lost no running pod, it was below its minimum before this search.
            if not any(victim.running for victim in victims):
                rest = [pod for pod in rest if not self._cycle.has_started(pod)]
            # A minimum runtime protects only the subgroups that the job needs.
            is_protected = job in self._rules.too_young and self.victims.stops(job)
            if any(map(self._objects, rest)) or is_protected:
                return False
            for pod in rest:
                self.victims.take(pod)
        return self._are_allowed(jobs)

    def _are_allowed(self, jobs: list[Job]) -> bool:
        """Whether these jobs' losses, on top of all others', are within the rules and budgets."""
        by_job, disruptions = self.victims.by_job, self._cycle.disruptions
        losses: dict[Rule, list[Loss]] = {rule: [] for rule in self._rules.rules}
        for job in jobs:
            if found := self._rules.queue_rule(job):
                losses[found[1]] += self._losses(job, found[0])
        for rule, its in losses.items():
            if (rule.max_jobs and self._jobs_under(rule) > rule.max_jobs) or not rule.allows(its):
                return False
        for victim in (each for job in jobs for each in by_job.get(job, {}).values()):
            if victim.running and disruptions.is_breached(victim.pod):
                self._object(disruptions.objection(victim.pod))
                return False
        return True

    def _jobs_under(self, rule: Rule) -> int:
        found = (self._rules.queue_rule(job) for job, pods in self.victims.by_job.items() if pods)
        return sum(each is not None and each[1] is rule for each in found)

    def _losses(self, job: Job, leaf: QueueShares) -> Iterator[Loss]:
        together, singly = minimum_and_rest([v for v in self.victims.of(job) if v.lost])
        yield from (Loss(leaf, victim.charge, running=victim.running) for victim in singly)
        if together:
            amounts, running = total(v.charge for v in together), any(v.running for v in together)
            yield Loss(leaf, amounts, self.victims.is_broken(job), running)

    def _is_immune(self, pod: PodState) -> bool:
        cycle, job = self._cycle, job_of(pod)
        is_safe = (
            job in cycle.immune or job.spec.unavailable or (pod.nominated and pod.is_preemptor)
        )
        return is_safe or pod.refused_eviction(cycle.state.now_ms) or self._fails_owner(pod)

    def _fails_owner(self, pod: PodState) -> bool:
        return bool(pod.membership.eviction_fails_owner) and self._cycle.has_started(pod)

    def _objects(self, pod: PodState) -> bool:
        """Whether it is immune. If a user can do something about that, note why."""
        if not self._is_immune(pod):
            return False
        if self._fails_owner(pod):
            whole = "its application"
            if owner := pod.membership.owner:
                whole = f"{owner.collection.partition('.')[0]} {owner.name}"
            self._object(f"Evicting {pod.key} would fail {whole}")
        elif pod.eviction_backoff and not self._cycle.is_due(pod.eviction_backoff.retry_ms):
            self._object(f"Evicting {pod.key} failed: {pod.eviction_backoff.cause}")
        return True

    def _object(self, objection: str) -> None:
        self._objection = self._objection or objection

    def _move_lost(self, job: Job) -> None:
        """Find other nodes for what the job has lost: for its minimum, or else for one pod."""
        savepoint, broken, moved = self._trial.savepoint(), self.victims.is_broken(job), False
        area = self._cycle.area_for(job)
        for victim in self.victims.of(job):
            if victim.lost and (victim.is_needed or not (moved or broken)):
                moved |= self._trial.attempt(self._move, victim, area)
        if self.victims.is_broken(job):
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
        return placement is not None and self._preemptor.is_within_limits()

    def _order(self, job: Job) -> tuple[bool, bool, JobOrder]:
        """Of reprieves: the reverse of the order in which candidates go."""
        return not any(map(is_daemon, job.pods.values())), job in self._rules.named, job.order()

    def _can_stay(self, victims: list[Victim]) -> bool:
        state, batch = self._cycle.state, self._preemptor.batch
        lost = [victim.pod for victim in victims if victim.lost]
        if not within(min_resources(lost), state.columns.free_in_all(View.LATER)):
            return False
        homes = {victim.home.node.name for victim in victims}
        # Pod affinity reaches beyond the node, so any pod of the batch may be concerned.
        reaches_far = state.allocations.imposed or any(pod.shape.needs.pod_rules for pod in batch)
        concerned = batch if reaches_far else [pod for pod in batch if pod.node in homes]
        return self._trial.attempt(self._place_around, victims, concerned, False) or (
            1 < len(batch) <= MAX_REPACKED_PODS and self._place_around(victims, batch, True)
        )

    def _place_around(self, victims: list[Victim], pods: Batch, afresh: bool) -> bool:
        def place(pod: PodState, node: NodeState) -> bool:
            stays = not afresh and self._cycle.place_on(pod, node)
            return stays or self._cycle.place_in(pod, self._areas[pod])

        self._cycle.effort += PLACEMENT_EFFORT * len(pods)
        fits = self.victims.put_back_among(victims, pods, place)
        return fits and self._preemptor.is_within_limits()


def _most_free(node: NodeState, victims: Batch) -> Resources:
    """Without these pods. It rules out most nodes, and most reprieves, with no trial."""
    return plus(node.free_amounts(View.LATER), total(victim.frees for victim in victims))
