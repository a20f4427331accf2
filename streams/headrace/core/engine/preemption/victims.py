"""The pods that one search has taken from their places, and what that means for their jobs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from headrace.core.engine.cycle import Cycle
from headrace.core.engine.limits import PLACEMENT_EFFORT, REMOVAL_EFFORT
from headrace.core.engine.placement.search import (
    ANYWHERE,
    Area,
    NodePlacement,
    NodeSearch,
    placement_on,
)
from headrace.core.engine.preemption.candidates import Candidates
from headrace.core.engine.preemption.rules import Loss, Rule, has_started, may_move
from headrace.core.engine.starvation import KeptNodes
from headrace.core.ledger.nodes import View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Resources, total
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.queue_shares import gpu_headroom


@dataclass(slots=True, eq=False)
class Victim:
    pod: PodState
    home: NodePlacement
    was_nominated: bool
    running: bool
    successor: PodState
    """What is booked elsewhere if it moves: a replacement if it is running, and else itself."""

    @property
    def amounts(self) -> Resources:
        """What it cost its queue at home."""
        home = self.home
        return self.pod.shape.charge(
            home.allocation.charge, home.node.models_of(home.allocation.cards)
        )

    @property
    def lost(self) -> bool:
        return self.successor.node is None


class VictimPods:
    """Everything here is undone when the trial rolls back."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._trial = cycle, cycle.trial
        self.by_job: dict[Job, dict[str, Victim]] = {}

    def of(self, job: Job) -> list[Victim]:
        return sorted(self.by_job.get(job, {}).values(), key=lambda victim: pod_order(victim.pod))

    def __iter__(self) -> Iterator[Victim]:
        return (victim for job in self.by_job for victim in self.of(job))

    def __contains__(self, pod: PodState) -> bool:
        return pod.key in self.by_job.get(job_of(pod), ())

    def is_immune(self, pod: PodState) -> bool:
        refused_eviction = pod.refused_eviction(self._cycle.state.now_ms)
        job = job_of(pod)
        is_safe = job in self._cycle.settled or job.spec.unavailable
        return (
            (pod.nominated and pod.is_preemptor)
            or is_safe
            or refused_eviction
            or self.fails_owner(pod)
        )

    def fails_owner(self, pod: PodState) -> bool:
        return bool(pod.membership.eviction_fails_owner) and has_started(self._cycle, pod)

    def remove(self, pod: PodState) -> Victim:
        self._cycle.effort += REMOVAL_EFFORT
        running = has_started(self._cycle, pod)
        successor = pod.replacement() if running else pod
        victim = Victim(pod, self._trial.placement_of(pod), pod.nominated, running, successor)
        if running:
            self._spend(pod, +1)
            self._trial.set_evicted(pod, True)
        else:
            self._trial.release(pod)
        if job_of(pod) not in self.by_job:
            self.by_job[job_of(pod)] = {}
            self._trial.on_roll_back(partial(self.by_job.pop, job_of(pod)))
        victims = self.by_job[job_of(pod)]
        victims[pod.key] = victim
        self._trial.on_roll_back(partial(victims.pop, pod.key))
        return victim

    def put_back(self, victim: Victim) -> None:
        """Whether or not its room is still there: ask `fits_at_home` first."""
        pod = victim.pod
        self.stay(victim)
        if victim.running:
            self._trial.set_evicted(pod, False)
            self._spend(pod, -1)
        else:
            self._trial.book(pod, victim.home, victim.was_nominated)
        victims = self.by_job[job_of(pod)]
        del victims[pod.key]
        self._trial.on_roll_back(partial(victims.__setitem__, pod.key, victim))

    def fits_at_home(self, victim: Victim) -> bool:
        """Only room is judged. Whether its return breaks another pod's rules is for the caller."""
        # A pod that is to be bound at once also needs the room of those that are still leaving.
        view = View.LATER if victim.running or victim.was_nominated else View.NOW
        return victim.home.node.can_fit(victim.pod.shape, victim.home.allocation, view)

    def move(self, victim: Victim, area: Area) -> bool:
        if victim.running and not may_move(self._cycle, victim.pod):
            return False
        state, home = self._cycle.state, victim.home.node
        self._cycle.effort += PLACEMENT_EFFORT
        labels = state.columns.facts.labels
        job = job_of(victim.pod)
        # It stays in the domains that its job requires, where the others are.
        for rule in job.spec.layout.confinements_of(job.set_of(victim.pod).name):
            if rule.required_depth:
                domains = labels.nested(rule.levels, rule.required_depth)
                area = area.narrowed(domains.labelled)
                if not job.spec.lone:
                    area = area.narrowed(domains.only(domains.of_row[home.row]))
        area = self._cycle.charges.narrow(area, victim.successor)
        if victim.running:
            # Restarting it on the same node would only be an eviction by another name,
            # unless it is a share, which can make way by going to another card.
            if not (victim.pod.shape.is_fraction or victim.pod.shape.dialect):
                area = area.narrowed(~labels.named(home.name))
            placement = None
        else:
            affordable = area.affordable is None or area.affordable[home.row]
            placement = (
                placement_on(state, victim.successor, home, View.LATER) if affordable else None
            )
        placement = placement or NodeSearch(state, victim.successor, View.LATER, area).best()
        if placement:
            self._trial.book(
                victim.successor,
                NodePlacement(placement.node, placement.allocation, ()),
                nominated=True,
            )
        return placement is not None

    def stay(self, victim: Victim) -> None:
        """Call off its move, if it has one."""
        if not victim.lost:
            self._trial.release(victim.successor)

    def _spend(self, pod: PodState, count: int) -> None:
        disruptions = self._cycle.disruptions
        if disruptions.covering(pod):
            disruptions.spend(pod, count)
            self._trial.on_roll_back(partial(disruptions.spend, pod, -count))


class VictimJobs:
    def __init__(self, rule: Rule, candidates: Candidates, kept_nodes: KeptNodes | None) -> None:
        self._rule, self._candidates, self._kept_nodes = rule, candidates, kept_nodes
        self._cycle = rule.cycle
        self.victim_pods, self.unprotected = VictimPods(rule.cycle), candidates.unprotected
        self.first_to_pay: Job | None = None
        self.passed_over: set[Job] = set()
        """Jobs whose loss led an earlier attempt to a dead end."""
        self.objection: str | None = None
        """What forbade an eviction that would have served."""

    def is_broken(self, job: Job) -> bool:
        """Whether it has lost a pod that it cannot do without."""
        return any(
            victim.lost and _is_needed(job, victim.pod)
            for victim in self.victim_pods.by_job.get(job, {}).values()
        )

    def stops_running(self, job: Job) -> bool:
        """If it is broken but this is false, it was below its minimum before this search."""
        return any(victim.running for victim in self.victim_pods.by_job.get(job, {}).values())

    def evict_whole(self, job: Job) -> bool:
        """A broken gang goes whole. False if some of it may not."""
        if not self.is_broken(job):
            return True
        for victim in self.victim_pods.of(job):
            self.victim_pods.stay(victim)
        rest = sorted(job.placed(), key=pod_order)
        if not self.stops_running(job):
            rest = [pod for pod in rest if not has_started(self._cycle, pod)]
        if immune := next(filter(self.victim_pods.is_immune, rest), None):
            self.note_immunity(immune)
        if immune or job in self._candidates.too_young:
            return False
        for pod in rest:
            self.victim_pods.remove(pod)
        return True

    def note_immunity(self, pod: PodState) -> None:
        if self.victim_pods.fails_owner(pod):
            whole = "its application"
            if owner := pod.membership.owner:
                whole = f"{owner.collection.partition('.')[0]} {owner.name}"
            self.objection = self.objection or f"Evicting {pod.key} would fail {whole}"
        elif pod.eviction_backoff and pod.refused_eviction(self._cycle.state.now_ms):
            self._cycle.wake_at(pod.eviction_backoff.retry_ms)
            self.objection = (
                self.objection or f"Evicting {pod.key} failed: {pod.eviction_backoff.cause}"
            )

    def note_budget(self, pod: PodState) -> None:
        self.objection = self.objection or self._cycle.disruptions.objection(pod)

    def move_elsewhere(self, job: Job) -> None:
        """Find other places for what the job has lost: for its minimum, or else for one pod."""
        trial, victim_pods = self._cycle.trial, self.victim_pods
        savepoint, broken = trial.savepoint(), self.is_broken(job)
        area = self._kept_nodes.outside(job) if self._kept_nodes else ANYWHERE
        moved = False
        for victim in victim_pods.of(job):
            if victim.lost and (_is_needed(job, victim.pod) or not (moved or broken)):
                step = trial.savepoint()
                if victim_pods.move(victim, area) and self.within_limits():
                    moved = True
                else:
                    trial.roll_back(step)
        if self.is_broken(job):
            trial.roll_back(savepoint)

    def within_limits(self) -> bool:
        """Whether the waiting job's queues can take it beside all that is placed now."""
        rule = self._rule
        if not (rule.is_capped or rule.charge_varies):
            return True
        unplaced = self._cycle.charges.least_cost([pod for pod in rule.batch if pod.node is None])
        if rule.charge_varies and unplaced[0] > gpu_headroom(rule.leaf, rule.job.spec.preemptible):
            return False
        return not rule.excess(unplaced)

    def acceptable(self, jobs: Iterable[Job]) -> bool:
        """Whether these jobs' losses, on top of all others', are within the rule and budgets."""
        jobs, disruptions = list(jobs), self._cycle.disruptions
        if not self._rule.allows([loss for job in jobs for loss in self._losses(job)]):
            return False
        most = self._rule.max_moved_jobs
        if most is not None and sum(map(bool, self.victim_pods.by_job.values())) > most:
            return False
        for job in jobs:
            for victim in self.victim_pods.by_job.get(job, {}).values():
                if victim.running and disruptions.is_breached(victim.pod):
                    self.note_budget(victim.pod)
                    return False
        return True

    def minimum_and_rest(
        self, job: Job, victims: list[Victim]
    ) -> tuple[list[Victim], list[Victim]]:
        """Split victims, in order, into each set's first `minimum` and those beyond."""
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
        together, singly = self.minimum_and_rest(
            job, [v for v in self.victim_pods.of(job) if v.lost]
        )
        yield from (Loss(leaf, victim.amounts, running=victim.running) for victim in singly)
        if together:
            amounts = total(victim.amounts for victim in together)
            yield Loss(leaf, amounts, self.is_broken(job), any(each.running for each in together))


def _is_needed(job: Job, victim_pods: PodState) -> bool:
    return job.set_of(victim_pods).missing > 0 or victim_pods.membership.leader
