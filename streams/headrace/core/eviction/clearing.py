"""Finding each pod of a batch a node to clear, by taking victims in order until one will do.

Among many victims that can take very long, so there the walk soon gives way to a `Shortlist`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from headrace.core.actions.effort import POD_EFFORT, SEAT_EFFORT
from headrace.core.actions.trial import job_of
from headrace.core.amounts import NOTHING, Amounts, plus, total, within
from headrace.core.devices.slices import empties_other_cards
from headrace.core.eviction.candidates import Candidates, Unit
from headrace.core.eviction.casualties import Casualties
from headrace.core.eviction.rules import Rule, may_move
from headrace.core.eviction.shortlist import Shortlist
from headrace.core.jobs.batches import Batch, bulk
from headrace.core.jobs.job import Job
from headrace.core.nodes import NodeState, View
from headrace.core.placement.labels import Domains
from headrace.core.placement.search import Area, Search, has_room_anywhere, spot_on
from headrace.core.pods import PodState
from headrace.core.shapes import Shape

# Nodes that could be cleared only by moving pods, and then could not, for one job and action.
MAX_FAILED_MOVES = 32
# Shortlisted nodes that fail in a row. Past this many, ever more are skipped, to sample the rest.
MAX_FAILED_NODES = 32


@dataclass(slots=True)
class _Scan:
    """How far the victims have been walked for one shape in one area."""

    shape: Shape
    area: Area
    units: Iterator[Unit]
    offered: dict[NodeState, list[PodState]] = field(default_factory=dict)
    untried: list[NodeState] = field(default_factory=list)
    """Nodes with victims newly on offer, the next one last."""
    walked_in_vain: int = 0
    """Pods, since the last seat."""
    shortlisted: Iterator[tuple[NodeState, Batch]] | None = None
    """Set once the walk has been given up."""


class Clearing:
    """A `Seater` that evicts. One walk serves all alike pods, so a gang costs what it displaces."""

    # Nobody is evicted for a mere preference.
    honours_preferences = False

    def __init__(
        self,
        rule: Rule,
        candidates: Candidates,
        casualties: Casualties,
        shortlist: Shortlist | None,
    ) -> None:
        self._rule, self._candidates, self._casualties = rule, candidates, casualties
        self._cycle, self._displaced = rule.cycle, casualties.displaced
        self._shortlist = shortlist
        self._scan: _Scan | None = None
        self._failed_moves = self._failed_nodes = 0
        self.areas: dict[str, Area] = {}
        """Where each pod of the batch was allowed to go."""

    def seat(self, pod: PodState, area: Area) -> bool:
        self._cycle.effort += SEAT_EFFORT
        self.areas[pod.key] = area = self._cycle.prices.narrow(
            area, pod, self._rule.gpu_allowance()
        )
        if spot := Search(self._cycle.state, pod, View.LATER, area).best():
            self._cycle.trial.book(pod, spot, held=True)
            return True
        scan = self._scan
        if scan is None or scan.shape is not pod.shape or scan.area is not area:
            scan = self._scan = _Scan(pod.shape, area, iter(self._candidates))
        self._failed_nodes = scan.walked_in_vain = 0
        while scan.untried or self._offer_more(scan) or self._offer_node(scan, pod):
            # A node that has served one pod stays in line for the next.
            if self._clear(pod, scan.untried[-1], scan.offered[scan.untried[-1]]):
                return True
            scan.untried.pop()
        self._scan = None
        return False

    def domains(self, pods: Batch, domains: Domains, area: Area) -> Iterator[int]:
        """In the order in which the victims on offer make them large enough."""
        state, wanted = self._cycle.state, bulk(pods)
        facts, rows = state.columns.facts, state.ledger.rows
        usable = facts.admitting_any({pod.shape for pod in pods})
        usable = usable & domains.labelled & (True if area.nodes is None else area.nodes)
        room: dict[int, Amounts] = {}
        self._cycle.effort += POD_EFFORT * int(usable.sum())
        for row in np.flatnonzero(usable).tolist():
            domain = int(domains.of_row[row])
            room[domain] = plus(room.get(domain, NOTHING), rows[row].free_amounts(View.LATER))
        names = list(domains.ids)
        for domain in sorted(
            (d for d in room if within(wanted, room[d])), key=lambda d: str(names[d])
        ):
            del room[domain]
            yield domain
        if self._shortlist:
            yield from self._shortlist.domains(domains, usable, wanted, room)
            return
        for unit in self._candidates:
            for victim in filter(self._is_in_place, unit.pods):
                row = self._cycle.trial.spot_of(victim).host.row
                if usable[row] and (domain := int(domains.of_row[row])) in room:
                    room[domain] = plus(room[domain], victim.frees)
                    if within(wanted, room[domain]):
                        del room[domain]
                        yield domain

    def _offer_more(self, scan: _Scan) -> bool:
        admitted = self._cycle.state.columns.facts.admission(scan.shape).passes
        nodes = self._cycle.state.ledger.nodes
        while self._walks_on(scan) and (unit := next(scan.units, None)):
            self._cycle.effort += POD_EFFORT * len(unit.pods)
            scan.walked_in_vain += len(unit.pods)
            hosts: dict[str, NodeState] = {}
            for victim in filter(self._is_in_place, unit.pods):
                host = nodes[victim.node or ""]
                if admitted[host.row] and scan.area.includes(host):
                    scan.offered.setdefault(host, []).append(victim)
                    hosts[host.name] = host
            if hosts:
                scan.untried = [hosts[name] for name in sorted(hosts, reverse=True)]
                return True
        return False

    def _walks_on(self, scan: _Scan) -> bool:
        return self._shortlist is None or (
            scan.shortlisted is None and scan.walked_in_vain < self._shortlist.patience(scan.shape)
        )

    def _offer_node(self, scan: _Scan, pod: PodState) -> bool:
        if self._shortlist is None:
            return False
        if scan.shortlisted is None:
            scan.shortlisted, self._failed_nodes = self._shortlist.nodes(pod, scan.area), 0
        skipped = max(0, self._failed_nodes - MAX_FAILED_NODES) ** 2
        if found := next(islice(scan.shortlisted, skipped, None), None):
            host, victims = found
            scan.offered[host] = list(dict.fromkeys([*scan.offered.get(host, ()), *victims]))
            scan.untried = [host]
        return found is not None

    def _clear(self, pod: PodState, host: NodeState, offered: list[PodState]) -> bool:
        self._cycle.effort += POD_EFFORT * len(offered)
        if not _could_make_room(pod, host, offered):
            return False
        liftable = [victim for victim in offered if self._is_liftable(victim, host)]
        if not liftable or not _could_make_room(pod, host, liftable):
            return False
        trial = self._cycle.trial
        savepoint = trial.savepoint()
        jobs = self._make_way(pod, host, liftable)
        if jobs is not None and self._settle(jobs):
            if jobs and self._casualties.first_to_pay is None:
                self._casualties.first_to_pay = jobs[0]
            return True
        trial.roll_back(savepoint)
        self._failed_nodes += 1
        return False

    def _make_way(
        self, pod: PodState, host: NodeState, liftable: list[PodState]
    ) -> list[Job] | None:
        """Seat the pod at the cost of as few of these as will do. Return the jobs that pay."""
        state, trial, displaced = self._cycle.state, self._cycle.trial, self._displaced
        # Last offered, first spared; but before them, those whose loss would not be allowed.
        spare_last = sorted(liftable, key=lambda victim: not self._may_lose(job_of(victim)))
        victims = [displaced.lift(victim) for victim in reversed(spare_last)]
        if not spot_on(state, pod, host, View.LATER):
            return None
        jobs: dict[Job, None] = {}
        lost_milli: list[int] = []
        while victims:
            breaching = (v for v in victims if self._cycle.disruptions.is_breached(v.pod))
            victims.remove(victim := next(breaching, victims[0]))
            savepoint = trial.savepoint()
            displaced.put_back(victim)
            if not spot_on(state, pod, host, View.LATER):
                trial.roll_back(savepoint)
                jobs[job := job_of(victim.pod)] = None
                if job not in self._candidates.unprotected:
                    lost_milli.append(victim.home.grant.price)
        spot = spot_on(state, pod, host, View.LATER)
        assert spot is not None
        trial.book(pod, spot, held=True)
        if empties_other_cards(host, spot.grant.price, lost_milli):
            self._casualties.objection = self._casualties.objection or (
                f"Clearing a card of {host.name} would take {len(lost_milli)} pods, "
                "since its agent does not say which of them are on which card"
            )
            return None
        return list(jobs)

    def _settle(self, jobs: list[Job]) -> bool:
        """Whether these jobs may lose their displaced pods or, failing that, can move them."""
        casualties, trial = self._casualties, self._cycle.trial
        savepoint = trial.savepoint()
        if all(map(casualties.write_off, jobs)) and casualties.acceptable(jobs):
            return True
        trial.roll_back(savepoint)
        if self._failed_moves >= MAX_FAILED_MOVES:
            return False
        for job in jobs:
            casualties.rehouse(job)
        if all(map(casualties.write_off, jobs)) and casualties.acceptable(jobs):
            return True
        self._failed_moves += 1
        return False

    def _is_in_place(self, pod: PodState) -> bool:
        return pod.node is not None and not pod.leaving and pod not in self._displaced

    def _is_liftable(self, pod: PodState, host: NodeState) -> bool:
        if pod.node != host.name or not self._is_in_place(pod):
            return False
        job = job_of(pod)
        if job in self._casualties.passed_over:
            return False
        if job not in self._candidates.unprotected and self._rule.leaves_alone(job):
            return False
        if self._displaced.is_immune(pod):
            self._casualties.note_immunity(pod)
            return False
        may_go = self._may_lose(job) or (
            self._failed_moves < MAX_FAILED_MOVES
            and may_move(self._cycle, pod)
            and has_room_anywhere(self._cycle.state, pod.shape, View.LATER)
        )
        if may_go and self._cycle.disruptions.shields(pod):
            self._casualties.note_budget(pod)
            return False
        return may_go

    def _may_lose(self, job: Job) -> bool:
        leaf = self._cycle.tree.charged_for(job)
        return job in self._candidates.unprotected or (
            leaf is not None and self._rule.may_take_from(leaf, job)
        )


def _could_make_room(pod: PodState, host: NodeState, victims: list[PodState]) -> bool:
    """A cheap test that rules out most nodes."""
    freed = total(victim.frees for victim in victims)
    return within(pod.shape.bulk, plus(host.free_amounts(View.LATER), freed))
