"""A later eviction may free so much that an earlier victim of the same cycle can stay after all."""

from collections import defaultdict

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.episodes import Eviction
from headrace.core.actions.trial import job_of
from headrace.core.amounts import NOTHING, within
from headrace.core.jobs.job import Fill, Job
from headrace.core.nodes import NodeState, View
from headrace.core.placement.search import spot_on
from headrace.core.pods import PodState, turn
from headrace.core.queues.capacity import excess


def grant_amnesty(cycle: Cycle) -> None:
    state, episodes = cycle.state, cycle.eviction_episodes()
    # Room is all that is judged here, so a pod that was evicted for its labels must stay evicted.
    by_labels = any(state.pods[key].shape.needs.pod_rules for key in cycle.fresh)
    if len(episodes) < 2 or by_labels or state.ledger.imposed:
        return
    by_job: defaultdict[Job, list[Eviction]] = defaultdict(list)
    for episode in episodes:
        for eviction in episode.evicted:
            by_job[job_of(eviction[0])].append(eviction)
    spared = [
        pod for job in sorted(by_job, key=Job.order) for pod in _spare(cycle, job, by_job[job])
    ]
    if spared:
        cycle.call_off(spared)


def _spare(cycle: Cycle, job: Job, evictions: list[Eviction]) -> list[PodState]:
    savepoint = cycle.trial.savepoint()
    spared, lost = [], []
    for pod, stand_in in sorted(evictions, key=lambda eviction: turn(eviction[0])):
        if _can_stay(cycle, pod, stand_in):
            spared.append(pod)
        elif stand_in is None or stand_in.node is None:
            lost.append(pod)
    if lost and (job.fill is Fill.BELOW_MINIMUM or any(pod.membership.leader for pod in lost)):
        cycle.trial.roll_back(savepoint)
        return []
    return spared


def _can_stay(cycle: Cycle, pod: PodState, stand_in: PodState | None) -> bool:
    trial, host = cycle.trial, cycle.trial.spot_of(pod).host
    if _is_full_for(host, pod):
        return False
    # Another pod's move is part of an eviction, and cannot wait for a later one to make its room.
    if any(each.stands_in_for for each in host.pods.values()):
        return False
    savepoint = trial.savepoint()
    if stand_in and stand_in.node:
        trial.release(stand_in)
    # Holds have whichever cards were free in their turn, so they choose again.
    holds = [each for each in host.pods.values() if each.held and each.key in cycle.fresh]
    for each in holds:
        trial.release(each)
    if host.has_room(pod.shape, pod.grant, View.LATER):
        trial.set_evicted(pod, False)
        leaf = cycle.tree.charged_for(job_of(pod))
        if all(_hold_again(cycle, each, host) for each in sorted(holds, key=turn)) and not (
            leaf and excess(leaf, pod.amounts, job_of(pod).spec.preemptible, NOTHING)
        ):
            return True
    trial.roll_back(savepoint)
    return False


def _is_full_for(host: NodeState, pod: PodState) -> bool:
    """A cheap test. Loads are left to the full one, since they take less if they share cards."""
    return not host.held.loads and not within(pod.shape.bulk, host.free_amounts(View.LATER))


def _hold_again(cycle: Cycle, pod: PodState, host: NodeState) -> bool:
    if spot := spot_on(cycle.state, pod, host, View.LATER):
        cycle.trial.book(pod, spot, held=True)
    return spot is not None
