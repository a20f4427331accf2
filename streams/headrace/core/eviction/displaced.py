"""The pods that one search has taken out of their places, and where they could go instead."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.effort import LIFT_EFFORT, SEAT_EFFORT
from headrace.core.actions.trial import job_of
from headrace.core.amounts import Amounts
from headrace.core.eviction.rules import has_started, may_move
from headrace.core.jobs.job import Job
from headrace.core.nodes import View
from headrace.core.placement.search import Area, Search, Spot, spot_on
from headrace.core.pods import PodState, turn


@dataclass(slots=True, eq=False)
class Victim:
    pod: PodState
    home: Spot
    was_held: bool
    running: bool
    traveller: PodState
    """What is booked elsewhere if it moves: a stand-in if it is running, and else itself."""

    @property
    def amounts(self) -> Amounts:
        """What it cost its queue at home."""
        return self.home.grant.price, *self.pod.shape.bulk[1:]

    @property
    def lost(self) -> bool:
        return self.traveller.node is None


class Displaced:
    """Everything here is undone when the trial rolls back."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._trial = cycle, cycle.trial
        self.by_job: dict[Job, dict[str, Victim]] = {}

    def of(self, job: Job) -> list[Victim]:
        return sorted(self.by_job.get(job, {}).values(), key=lambda victim: turn(victim.pod))

    def __iter__(self) -> Iterator[Victim]:
        return (victim for job in self.by_job for victim in self.of(job))

    def __contains__(self, pod: PodState) -> bool:
        return pod.key in self.by_job.get(job_of(pod), ())

    def is_immune(self, pod: PodState) -> bool:
        reprieved = pod.reprieved(self._cycle.state.now_ms)
        job = job_of(pod)
        is_safe = job in self._cycle.settled or job.spec.unavailable
        return (pod.held and pod.earned) or is_safe or reprieved or self.fails_owner(pod)

    def fails_owner(self, pod: PodState) -> bool:
        return bool(pod.membership.eviction_fails_owner) and has_started(self._cycle, pod)

    def lift(self, pod: PodState) -> Victim:
        self._cycle.effort += LIFT_EFFORT
        running = has_started(self._cycle, pod)
        traveller = pod.stand_in() if running else pod
        victim = Victim(pod, self._trial.spot_of(pod), pod.held, running, traveller)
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
            self._trial.book(pod, victim.home, victim.was_held)
        victims = self.by_job[job_of(pod)]
        del victims[pod.key]
        self._trial.on_roll_back(partial(victims.__setitem__, pod.key, victim))

    def fits_at_home(self, victim: Victim) -> bool:
        """Only room is judged. Whether its return breaks another pod's rules is for the caller."""
        # A pod that is to be bound at once also needs the room of those that are still leaving.
        view = View.LATER if victim.running or victim.was_held else View.NOW
        return victim.home.host.has_room(victim.pod.shape, victim.home.grant, view)

    def move(self, victim: Victim, area: Area) -> bool:
        if victim.running and not may_move(self._cycle, victim.pod):
            return False
        state, home = self._cycle.state, victim.home.host
        self._cycle.effort += SEAT_EFFORT
        labels = state.columns.facts.labels
        job = job_of(victim.pod)
        # It stays in the domains that its job requires, where the others are.
        for rule in job.spec.layout.confinements_of(job.set_of(victim.pod).name):
            if rule.required_depth:
                domains = labels.nested(rule.levels, rule.required_depth)
                area = area.narrowed(domains.labelled)
                if not job.spec.lone:
                    area = area.narrowed(domains.only(domains.of_row[home.row]))
        area = self._cycle.prices.narrow(area, victim.traveller)
        if victim.running:
            # Restarting it on the same node would only be an eviction by another name,
            # unless it is a share, which can make way by going to another card.
            if not (victim.pod.shape.is_fraction or victim.pod.shape.dialect):
                area = area.narrowed(~labels.named(home.name))
            spot = None
        else:
            affordable = area.affordable is None or area.affordable[home.row]
            spot = spot_on(state, victim.traveller, home, View.LATER) if affordable else None
        spot = spot or Search(state, victim.traveller, View.LATER, area).best()
        if spot:
            self._trial.book(victim.traveller, Spot(spot.host, spot.grant, ()), held=True)
        return spot is not None

    def stay(self, victim: Victim) -> None:
        """Call off its move, if it has one."""
        if not victim.lost:
            self._trial.release(victim.traveller)

    def _spend(self, pod: PodState, count: int) -> None:
        disruptions = self._cycle.disruptions
        if disruptions.covering(pod):
            disruptions.spend(pod, count)
            self._trial.on_roll_back(partial(disruptions.spend, pod, -count))
