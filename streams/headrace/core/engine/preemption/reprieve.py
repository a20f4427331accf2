"""No needless victim: put back everybody who can stay.

That is done once for each job's search, and again for the whole cycle, since a later eviction may
free so much that an earlier victim can stay after all.
"""

from collections import defaultdict
from collections.abc import Mapping

from headrace.core.engine.cycle import Cycle, Eviction
from headrace.core.engine.limits import PLACEMENT_EFFORT
from headrace.core.engine.placement.search import Area, NodeSearch, placement_on
from headrace.core.engine.preemption.rules import Rule, is_daemon
from headrace.core.engine.preemption.victims import Victim, VictimJobs
from headrace.core.ledger.devices.allocation import LOADED
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import NOTHING, within
from headrace.core.projections.jobs import Fill, Job, JobOrder, job_of
from headrace.core.projections.pod_batches import Batch, bulk
from headrace.core.projections.queue_shares import excess

# Up to this size a batch is also placed afresh, in case it fits some other way altogether.
MAX_REPACKED_PODS = 16


class Reprieve:
    def __init__(self, rule: Rule, victim_jobs: VictimJobs, areas: Mapping[str, Area]) -> None:
        self._rule, self._victim_jobs, self._areas = rule, victim_jobs, areas
        self._cycle, self._victim_pods = rule.cycle, victim_jobs.victim_pods

    def run(self) -> None:
        """Jobs are reprieved, and then moved, in the order in which they are served."""
        jobs = sorted(self._victim_pods.by_job, key=self._order)
        for job in jobs:
            victims = self._victim_pods.of(job)
            if self._victim_jobs.is_broken(job):
                # Its minimum comes back whole or not at all.
                core, victims = self._victim_jobs.minimum_and_rest(job, victims)
                if not self._reprieve(core):
                    self._reprieve_running(job)
                    continue
            for victim in victims:
                self._reprieve([victim])
        for job in jobs:
            if self._victim_jobs.is_broken(job):
                self._reprieve_in_part(self._victim_pods.of(job))
            if all(victim.lost for victim in self._victim_pods.of(job)):
                self._victim_jobs.move_elsewhere(job)

    def _order(self, job: Job) -> tuple[bool, bool, JobOrder]:
        daemon = any(map(is_daemon, job.pods.values()))
        return not daemon, job in self._victim_jobs.unprotected, job.order()

    def _reprieve_running(self, job: Job) -> None:
        """A gang that ran below its minimum already is no worse off without its new places."""
        victims = self._victim_pods.of(job)
        running = [victim for victim in victims if victim.running]
        if job.stale_since_ms is not None and 0 < len(running) < len(victims):
            self._reprieve(running)

    def _reprieve_in_part(self, victims: list[Victim]) -> None:
        """A gang that was evicted whole may keep enough pods, or move those that it cannot."""
        trial, job = self._cycle.trial, victims[0].pod.job
        assert job is not None
        savepoint = trial.savepoint()
        if len(victims) > 1 and any([self._reprieve([victim]) for victim in victims]):  # noqa: C419
            self._victim_jobs.move_elsewhere(job)
            if self._victim_jobs.is_broken(job):
                trial.roll_back(savepoint)

    def _reprieve(self, victims: list[Victim]) -> bool:
        trial, columns = self._cycle.trial, self._cycle.state.columns
        lost = [victim.pod for victim in victims if victim.lost]
        if not within(bulk(lost), columns.free_in_all(View.LATER)):
            return False
        homes = {victim.home.node.name for victim in victims}
        batch = self._rule.batch
        # Pod affinity reaches beyond the node, so any pod of the batch may be concerned.
        far_reaching = self._cycle.state.allocations.imposed or any(
            p.shape.needs.pod_rules for p in batch
        )
        concerned = batch if far_reaching else [pod for pod in batch if pod.node in homes]
        attempts = [(concerned, True)]
        if 1 < len(batch) <= MAX_REPACKED_PODS:
            attempts.append((batch, False))
        savepoint = trial.savepoint()
        for pods, stay_if_possible in attempts:
            if self._place_around(victims, pods, stay_if_possible):
                return True
            trial.roll_back(savepoint)
        return False

    def _place_around(self, victims: list[Victim], pods: Batch, stay_if_possible: bool) -> bool:
        state, trial = self._cycle.state, self._cycle.trial
        self._cycle.effort += PLACEMENT_EFFORT * len(pods)
        nodes = [trial.placement_of(pod).node for pod in pods]
        for pod in pods:
            trial.release(pod)
        for victim in victims:
            self._victim_pods.stay(victim)
        for victim in victims:
            if not self._victim_pods.fits_at_home(victim):
                return False
            self._victim_pods.put_back(victim)
        for pod, node in zip(pods, nodes, strict=True):
            placement = placement_on(state, pod, node, View.LATER) if stay_if_possible else None
            placement = placement or NodeSearch(state, pod, View.LATER, self._areas[pod.key]).best()
            if placement is None:
                return False
            trial.book(pod, placement, nominated=True)
        return self._victim_jobs.within_limits()


def reprieve_across_jobs(cycle: Cycle) -> None:
    state, drafts = cycle.state, cycle.eviction_drafts()
    # Room is all that is judged here, so a pod that was evicted for its labels must stay evicted.
    by_labels = any(state.pods[key].shape.needs.pod_rules for key in cycle.fresh)
    if len(drafts) < 2 or by_labels or state.allocations.imposed:
        return
    by_job: defaultdict[Job, list[Eviction]] = defaultdict(list)
    for draft in drafts:
        for eviction in draft.evicted:
            by_job[job_of(eviction[0])].append(eviction)
    spared = [
        pod
        for job in sorted(by_job, key=Job.order)
        for pod in _reprieve_job(cycle, job, by_job[job])
    ]
    if spared:
        cycle.call_off(spared)


def _reprieve_job(cycle: Cycle, job: Job, evictions: list[Eviction]) -> list[PodState]:
    savepoint = cycle.trial.savepoint()
    spared, lost = [], []
    for pod, replacement in sorted(evictions, key=lambda eviction: pod_order(eviction[0])):
        if _can_stay(cycle, pod, replacement):
            spared.append(pod)
        elif replacement is None or replacement.node is None:
            lost.append(pod)
    if lost and (job.fill is Fill.BELOW_MINIMUM or any(pod.membership.leader for pod in lost)):
        cycle.trial.roll_back(savepoint)
        return []
    return spared


def _can_stay(cycle: Cycle, pod: PodState, replacement: PodState | None) -> bool:
    trial, node = cycle.trial, cycle.trial.placement_of(pod).node
    if _is_full_for(node, pod):
        return False
    # Another pod's move is part of an eviction, and cannot wait for a later one to make its room.
    if any(each.replaces for each in node.pods.values()):
        return False
    savepoint = trial.savepoint()
    if replacement and replacement.node:
        trial.release(replacement)
    # Holds have whichever cards were free at the time, so they choose again.
    holds = [each for each in node.pods.values() if each.nominated and each.key in cycle.fresh]
    for each in holds:
        trial.release(each)
    if node.can_fit(pod.shape, pod.allocation, View.LATER):
        trial.set_evicted(pod, False)
        leaf = cycle.tree.charged_for(job_of(pod))
        if all(_hold_again(cycle, each, node) for each in sorted(holds, key=pod_order)) and not (
            leaf and excess(leaf, pod.amounts, job_of(pod).spec.preemptible, NOTHING)
        ):
            return True
    trial.roll_back(savepoint)
    return False


def _is_full_for(node: NodeState, pod: PodState) -> bool:
    """A cheap test. Loads are left to the full one, since they take less if they share cards."""
    return LOADED not in node.nominated and not within(
        pod.shape.bulk, node.free_amounts(View.LATER)
    )


def _hold_again(cycle: Cycle, pod: PodState, node: NodeState) -> bool:
    if placement := placement_on(cycle.state, pod, node, View.LATER):
        cycle.trial.book(pod, placement, nominated=True)
    return placement is not None
