"""No needless victim: once a batch is placed, put back everybody that it can do without."""

from collections.abc import Mapping

from headrace.core.actions.effort import SEAT_EFFORT
from headrace.core.amounts import within
from headrace.core.eviction.casualties import Casualties
from headrace.core.eviction.displaced import Victim
from headrace.core.eviction.rules import Rule, is_daemon
from headrace.core.jobs.batches import Batch, bulk
from headrace.core.jobs.job import Job, JobOrder
from headrace.core.nodes import View
from headrace.core.placement.search import Area, Search, spot_on

# Up to this size a batch is also placed afresh, in case it fits some other way altogether.
MAX_REPACKED_PODS = 16


class Sparing:
    def __init__(self, rule: Rule, casualties: Casualties, areas: Mapping[str, Area]) -> None:
        self._rule, self._casualties, self._areas = rule, casualties, areas
        self._cycle, self._displaced = rule.cycle, casualties.displaced

    def run(self) -> None:
        """Jobs are spared, and then moved, in the order in which they are served."""
        jobs = sorted(self._displaced.by_job, key=self._order)
        for job in jobs:
            victims = self._displaced.of(job)
            if self._casualties.is_broken(job):
                # Its minimum comes back whole or not at all.
                core, victims = self._casualties.minimum_and_rest(job, victims)
                if not self._spare(core):
                    self._spare_running(job)
                    continue
            for victim in victims:
                self._spare([victim])
        for job in jobs:
            if self._casualties.is_broken(job):
                self._spare_in_part(self._displaced.of(job))
            if all(victim.lost for victim in self._displaced.of(job)):
                self._casualties.rehouse(job)

    def _order(self, job: Job) -> tuple[bool, bool, JobOrder]:
        daemon = any(map(is_daemon, job.pods.values()))
        return not daemon, job in self._casualties.unprotected, job.order()

    def _spare_running(self, job: Job) -> None:
        """A gang that ran below its minimum already is no worse off without its new places."""
        victims = self._displaced.of(job)
        running = [victim for victim in victims if victim.running]
        if job.stale_since_ms is not None and 0 < len(running) < len(victims):
            self._spare(running)

    def _spare_in_part(self, victims: list[Victim]) -> None:
        """A gang that was written off may keep enough pods, or move those that it cannot."""
        trial, job = self._cycle.trial, victims[0].pod.job
        assert job is not None
        savepoint = trial.savepoint()
        if len(victims) > 1 and any([self._spare([victim]) for victim in victims]):  # noqa: C419
            self._casualties.rehouse(job)
            if self._casualties.is_broken(job):
                trial.roll_back(savepoint)

    def _spare(self, victims: list[Victim]) -> bool:
        trial, columns = self._cycle.trial, self._cycle.state.columns
        lost = [victim.pod for victim in victims if victim.lost]
        if not within(bulk(lost), columns.free_in_all(View.LATER)):
            return False
        homes = {victim.home.host.name for victim in victims}
        batch = self._rule.batch
        # Pod affinity reaches beyond the node, so any pod of the batch may be concerned.
        far_reaching = self._cycle.state.ledger.imposed or any(
            p.shape.needs.pod_rules for p in batch
        )
        concerned = batch if far_reaching else [pod for pod in batch if pod.node in homes]
        attempts = [(concerned, True)]
        if 1 < len(batch) <= MAX_REPACKED_PODS:
            attempts.append((batch, False))
        savepoint = trial.savepoint()
        for pods, stay_if_possible in attempts:
            if self._reseat_around(victims, pods, stay_if_possible):
                return True
            trial.roll_back(savepoint)
        return False

    def _reseat_around(self, victims: list[Victim], pods: Batch, stay_if_possible: bool) -> bool:
        state, trial = self._cycle.state, self._cycle.trial
        self._cycle.effort += SEAT_EFFORT * len(pods)
        hosts = [trial.spot_of(pod).host for pod in pods]
        for pod in pods:
            trial.release(pod)
        for victim in victims:
            self._displaced.stay(victim)
        for victim in victims:
            if not self._displaced.fits_at_home(victim):
                return False
            self._displaced.put_back(victim)
        for pod, host in zip(pods, hosts, strict=True):
            spot = spot_on(state, pod, host, View.LATER) if stay_if_possible else None
            spot = spot or Search(state, pod, View.LATER, self._areas[pod.key]).best()
            if spot is None:
                return False
            trial.book(pod, spot, held=True)
        return self._casualties.within_limits()
