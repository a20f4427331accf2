"""The pods that have been taken from their nodes, and the reprieve of those that can stay.

The reprieve follows each job's search. It runs once more over the whole cycle's victims, since a
later eviction may free so much that an earlier victim can stay after all.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import partial

from headrace.core.engine.cycle_state import Batch, Cycle
from headrace.core.engine.placement.search import NodePlacement
from headrace.core.engine.work_limits import REMOVAL_EFFORT
from headrace.core.ledger.device_model import LOADED
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, Resources, within
from headrace.core.projections.jobs import Job, PodSet, job_of
from headrace.core.projections.queue_info import excess


@dataclass(slots=True, eq=False)
class Victim:
    pod: PodState
    home: NodePlacement
    was_nominated: bool
    running: bool
    successor: PodState | None
    """What is booked elsewhere if it moves: a replacement if it is running, and else itself."""

    @property
    def charge(self) -> Resources:
        """What it cost its queue at home."""
        node, allocation, _ = self.home
        return node.charge_of(self.pod.shape, allocation)

    @property
    def lost(self) -> bool:
        return self.successor is None or self.successor.node is None

    @property
    def is_needed(self) -> bool:
        """Whether its job, or its subgroup, cannot do without it."""
        return job_of(self.pod).set_of(self.pod).missing > 0 or self.takes_all

    @property
    def takes_all(self) -> bool:
        return self.pod.membership.leader or bool(job_of(self.pod).spec.evicted_whole)


class Victims:
    """Everything here is undone when the trial rolls back."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._trial = cycle, cycle.trial
        self.by_job: dict[Job, dict[PodState, Victim]] = {}
        self._lost_a_leader: set[Job] = set()
        """At any time. It only spares `is_broken` a look at every victim."""

    def of(self, job: Job) -> list[Victim]:
        return sorted(self.by_job.get(job, {}).values(), key=lambda victim: pod_order(victim.pod))

    def __iter__(self) -> Iterator[Victim]:
        return (victim for job in self.by_job for victim in self.of(job))

    def __contains__(self, pod: PodState) -> bool:
        return pod in self.by_job.get(job_of(pod), ())

    def is_broken(self, job: Job) -> bool:
        victims, pods = self.by_job.get(job, {}).values(), job.all_sets()
        is_exposed = job.spec.evicted_whole or job in self._lost_a_leader
        if len(victims) > len(pods) and not (is_exposed or any(each.missing for each in pods)):
            return False
        return any(each.lost and each.is_needed for each in victims)

    def left_useless(self, job: Job) -> tuple[Batch, bool]:
        """The pods of a broken job that are still in place, and whether it stops."""
        lost = [victim for victim in self.by_job[job].values() if victim.lost]
        runs = any(victim.running for victim in lost)
        return useless_without(self._cycle, job, [victim.pod for victim in lost], runs)

    def add(self, victim: Victim) -> None:
        if (job := job_of(victim.pod)) not in self.by_job:
            self._trial.put(self.by_job, job, {})
        self._trial.put(self.by_job[job], victim.pod, victim)
        if victim.pod.membership.leader:
            self._lost_a_leader.add(job)

    def take(self, pod: PodState) -> Victim:
        self._cycle.effort += REMOVAL_EFFORT
        running = self._cycle.has_started(pod)
        successor = None if running else pod
        victim = Victim(pod, self._trial.placement_of(pod), pod.nominated, running, successor)
        if running:
            self._set_evicted(pod, True)
        else:
            self._trial.release(pod)
        self.add(victim)
        return victim

    def cancel_moves(self, victims: Iterable[Victim]) -> None:
        for victim in victims:
            if victim.successor and victim.successor.node:
                self._trial.release(victim.successor)

    def put_back(self, victim: Victim) -> None:
        """One that has not been moved, whether or not its node still has space for it."""
        pod, victims = victim.pod, self.by_job[job_of(victim.pod)]
        if victim.running:
            self._set_evicted(pod, False)
        else:
            self._trial.book(pod, victim.home, victim.was_nominated)
        del victims[pod]
        self._trial.on_roll_back(partial(victims.__setitem__, pod, victim))

    def put_back_among(
        self, victims: list[Victim], pods: Batch, place: Callable[[PodState, NodeState], bool]
    ) -> bool:
        """These nominated pods make way for the victims, and then `place` them again."""
        nodes = [self._trial.placement_of(pod).node for pod in pods]
        for pod in pods:
            self._trial.release(pod)
        self.cancel_moves(victims)
        for victim in victims:
            # A pod that is to be bound at once also needs what those that are leaving still have.
            view = View.LATER if victim.running or victim.was_nominated else View.NOW
            if not victim.home.node.can_fit(victim.pod.shape, victim.home.allocation, view):
                return False
            self.put_back(victim)
        return all(map(place, pods, nodes))

    def reprieve(
        self,
        jobs: list[Job],
        can_stay: Callable[[list[Victim]], bool],
        move: Callable[[Job], object] = lambda _: None,
    ) -> None:
        """Put back, job by job, all that `can_stay`, which tries it. Then `move` the others."""
        attempt = self._trial.attempt
        for job in jobs:
            victims = rest = self.of(job)
            if self.is_broken(job):
                # Its minimum comes back whole or not at all.
                core, rest = minimum_and_rest(victims)
                if not attempt(can_stay, core):
                    rest = []
                    self._reprieve_in_part(job, can_stay)
            for victim in rest:
                attempt(can_stay, [victim])
        for job in jobs:
            savepoint, victims = self._trial.savepoint(), self.of(job)
            # A gang that was evicted whole may keep enough pods, or move those that it cannot.
            is_gang = self.is_broken(job) and len(victims) > 1
            if is_gang and sum(attempt(can_stay, [victim]) for victim in victims):
                move(job)
                if self.is_broken(job):
                    self._trial.roll_back(savepoint)
            if all(victim.lost for victim in self.of(job)):
                move(job)

    def _reprieve_in_part(self, job: Job, can_stay: Callable[[list[Victim]], bool]) -> None:
        victims = self.of(job)
        running = [victim for victim in victims if victim.running]
        # A gang that was below its minimum already is no worse off with no new pods.
        if job.stale_since_ms is not None and 0 < len(running) < len(victims):
            self._trial.attempt(can_stay, running)
        elif job.min_children and not any(each.takes_all for each in victims):
            self._reprieve_subgroups(job, can_stay)

    def _reprieve_subgroups(self, job: Job, can_stay: Callable[[list[Victim]], bool]) -> None:
        """Put back whole subgroups, where the job can run without the others."""
        trial = self._trial
        core, rest = minimum_and_rest(self.of(job))
        while core:
            savepoint, by_set = trial.savepoint(), dict[PodSet, list[Victim]]()
            for victim in core:
                by_set.setdefault(job.set_of(victim.pod), []).append(victim)
            back = [v for some in by_set.values() if trial.attempt(can_stay, some) for v in some]
            if not (useless := job.in_short_parts((v.pod for v in back), PodSet.is_placed)):
                break
            trial.roll_back(savepoint)
            core = [victim for victim in core if victim.pod not in useless]
        for victim in rest:
            if not job.in_short_parts([victim.pod], PodSet.is_placed):
                trial.attempt(can_stay, [victim])

    def _set_evicted(self, pod: PodState, evicted: bool) -> None:
        disruptions, count = self._cycle.disruptions, +1 if evicted else -1
        if disruptions.covering(pod):
            disruptions.spend(pod, count)
            self._trial.on_roll_back(partial(disruptions.spend, pod, -count))
        self._trial.set_evicted(pod, evicted)


def useless_without(cycle: Cycle, job: Job, lost: Batch, runs: bool) -> tuple[Batch, bool]:
    """The placed pods that would go with these, of which some may `run`; and whether it stops.

    That is all of them, unless the job keeps its minimum or loses only subgroups that it can spare.
    """
    going = Counter(pods for pod in lost if pod.key in (pods := job.set_of(pod)).placed)

    def is_placed(pods: PodSet) -> bool:
        return len(pods.placed) - going[pods] >= pods.minimum

    stops = bool(job.spec.evicted_whole) or any(pod.membership.leader for pod in lost)
    short = [pods for pods in set(map(job.set_of, lost)) if not is_placed(pods)]
    if not (stops or short):
        return [], False
    rest = sorted(job.placed(), key=pod_order)
    if not (stops := stops or not (job.min_children and job.meets(is_placed))):
        broken = (job.short_part(pods, is_placed) for pods in short)
        names = {leaf.name for part in broken if part for leaf in part.leaves()}
        rest = [pod for pod in rest if pod.subgroup in names]
    # If it loses no running pod, it was below its minimum before.
    return [pod for pod in rest if runs or not cycle.has_started(pod)], stops


def minimum_and_rest(victims: list[Victim]) -> tuple[list[Victim], list[Victim]]:
    """Split one job's victims, in order, into each set's first `minimum` and those beyond."""
    seen: dict[str, int] = {}
    first: list[Victim] = []
    beyond: list[Victim] = []
    for victim in victims:
        job = job_of(victim.pod)
        pods = job.set_of(victim.pod)
        seen[pods.name] = seen.get(pods.name, 0) + 1
        (first if seen[pods.name] <= pods.minimum or job.spec.evicted_whole else beyond).append(
            victim
        )
    return first, beyond


def reprieve_across_jobs(cycle: Cycle, evicted: Victims, final: Set[Job]) -> None:
    state = cycle.state
    # Only resources are judged here, so a pod that was evicted for its labels must stay evicted.
    by_labels = any(state.pods[key].shape.needs.pod_rules for key in cycle.assumed)
    if cycle.draft.evicting_groups > 1 and not (by_labels or state.allocations.imposed):
        pods = [victim.pod for victim in evicted]
        jobs = sorted(evicted.by_job.keys() - final, key=Job.order)
        evicted.reprieve(jobs, partial(_can_stay, cycle, evicted))
        if reprieved := [pod for pod in pods if not pod.evicted]:
            cycle.draft.cancel_evictions(reprieved)


def _can_stay(cycle: Cycle, evicted: Victims, victims: list[Victim]) -> bool:
    """Without sending any pod of this cycle to another node."""
    for victim in victims:
        node, needs = victim.home.node, victim.pod.shape.min_resources
        # A cheap test. Shares are left to the full one, since they take less on one card.
        if not (LOADED in node.nominated or within(needs, node.free_amounts(View.LATER))):
            return False
    there = [pod for node in {v.home.node for v in victims} for pod in node.pods.values()]
    # Another pod's move is part of an eviction, and cannot wait for a later one to free its place.
    if any(pod.replaces for pod in there):
        return False
    # Nominated pods have whichever cards were free at the time, so they choose again.
    nominated = sorted((p for p in there if p.nominated and p.key in cycle.assumed), key=pod_order)
    return evicted.put_back_among(victims, nominated, cycle.place_on) and not any(
        excess(leaf, victim.pod.charge, job.spec.preemptible, NOTHING)
        for victim in victims
        if (leaf := cycle.tree.charged_for(job := job_of(victim.pod)))
    )
