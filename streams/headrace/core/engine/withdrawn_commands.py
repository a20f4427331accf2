"""Open commands that events have overtaken since their decision, and that must not be carried out.

The binder asks just before it writes. Nothing here changes the state: a withdrawn command keeps
its resources until the binder has revoked it and reported the failure.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

from headrace.core.engine.cycle_state import Cycle
from headrace.core.engine.decide import open_cycle
from headrace.core.engine.demand import queue_tree
from headrace.core.engine.gang_placement import keeps_domains
from headrace.core.engine.nominations import bind_nominated_of
from headrace.core.engine.placement.affinity_and_spread import imposed_on, inter_pod_checks
from headrace.core.engine.placement.attachments import attachment_checks
from headrace.core.engine.placement.volumes import plan_volumes, unready_claim
from headrace.core.engine.reservations import reservation_fault, still_yields
from headrace.core.engine.work_limits import PODS_GLANCED_PER_EFFORT
from headrace.core.ledger.device_model import serves
from headrace.core.ledger.devices.selection import delivery
from headrace.core.ledger.mig_instances import can_deliver
from headrace.core.ledger.nodes import NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.message_texts import GANG_CANNOT_START
from headrace.core.projections.jobs import Job, job_of
from headrace.core.projections.node_masks import Check
from headrace.core.projections.queue_info import excess
from headrace.core.state import ClusterState
from headrace_schemas.commands import BindPod, EvictPod
from headrace_schemas.rules import PodRules

# In one look at a job's evictions. Those that are left go ahead as they were decided.
MAX_NOMINATIONS_TRIED = 1_000
# A verdict on a whole job stands this long for every so many of its pods and victims.
STANDING_MS = 100
PODS_PER_STANDING = 512

_Verdict = TypeVar("_Verdict")

_FAULTS = {
    "Cordoned": "is cordoned",
    "NotReady": "is not ready",
    "Unreadable": "can no longer be read",
    "NodePool": "has moved to another pool",
    "Taint": "has a taint that the pod does not tolerate",
    "VolumeAffinity": "cannot reach the volume of a claim",
    "DiskConflict": "now has another pod that uses its disk",
    "AttachLimit": "can no longer attach its volumes",
    "PodAntiAffinity": "now has a pod nearby that this one's anti-affinity rules out",
    "OthersAntiAffinity": "now has a pod nearby whose anti-affinity rules this one out",
}


class Withdrawals:
    """One look at the log. A job's commands are judged together, at the first question about one.

    That costs as much as the job is large, and its commands need as many more looks. So the verdict
    on a large job stands for later looks too, while each bind's own node is always judged anew.
    """

    def __init__(
        self, state: ClusterState, now_ms: int = 0, earlier: "Withdrawals | None" = None
    ) -> None:
        """`now_ms` may be later than the log's time, which stops with the informer."""
        self._state, self._now_ms = state, max(now_ms, state.now_ms)
        kept = earlier._verdicts if earlier and earlier._state is state else {}
        self._verdicts: dict[Hashable, tuple[Any, range]] = {
            key: each for key, each in kept.items() if self._now_ms in each[1]
        }
        """Each with the times at which it stands."""
        self._inherited = set(self._verdicts)

    def cause(self, pod: PodState, command: BindPod | EvictPod) -> str | None:
        """Why this open command of the pod's is withdrawn, if it is."""
        if isinstance(command, BindPod):
            return self._bind_cause(pod, command)
        state = self._state
        if command.action == "evict_for_reservation":
            return None if still_yields(state, pod) else "its Reservation no longer needs it"
        if state.changed_at <= pod.evicted_at:
            return None
        preemptor = state.job_index.jobs.get(command.job or "")
        # A verdict is for as long as the job has the places that it had.
        key = "victims", command.job, preemptor and preemptor.nominated_count, command.id.seq

        def judge() -> tuple[set[PodState], int]:
            victims = _victims_for(state, command.job)
            pods = len(victims) + (len(preemptor.pods) if preemptor else 0)
            return _needless_victims(state, command.job, victims), pods

        is_needless = pod in self.verdict(key, judge)
        return "the job that it was for no longer needs it" if is_needless else None

    def verdict(self, key: Hashable, judge: Callable[[], tuple[_Verdict, int]]) -> _Verdict:
        """`judge` also says how many pods it had to look at."""
        if key not in self._verdicts:
            found, pods = judge()
            until_ms = self._now_ms + pods // PODS_PER_STANDING * STANDING_MS
            self._verdicts[key] = found, range(self._now_ms, until_ms)
        return cast(_Verdict, self._verdicts[key][0])

    def _bind_cause(self, pod: PodState, command: BindPod) -> str | None:
        state, now_ms, job = self._state, self._now_ms, pod.job
        fault = _bind_fault(state, pod, now_ms)
        if job is None or job.spec.lone:
            return fault
        key = "gang", job, command.id.seq
        # The rest of its gang must hear of it at once.
        if fault and key in self._inherited and self._verdicts[key][0] is None:
            self._inherited.remove(key)
            del self._verdicts[key]
        return fault or self.verdict(key, lambda: (_gang_fault(state, job, now_ms), len(job.pods)))


def _gang_fault(state: ClusterState, job: Job, now_ms: int) -> str | None:
    """Why all of its binds are withdrawn, if they are."""
    nodes = {pod: _node(state, pod) for pod in job.pods.values() if pod.command}
    members = {pod: node for pod, node in nodes.items() if not pod.leaving}
    if any(node.described_at > _decided_at(pod) for pod, node in members.items()):
        with _without(job, members):
            if not keeps_domains(state, job, job.spec.layout, members):
                return "the nodes of its job are no longer in one topology domain"
    # Once part of a gang is bound, binding all that can be is its best chance of becoming whole.
    if job.placed_count - job.nominated_count != len(members):
        return None
    faulty = [pod for pod in nodes if _bind_fault(state, pod, now_ms)]
    failed = [*faulty, *(pod for pod in job.pods.values() if pod.backoff and pod.node is None)]
    # A leader that starts alone is below the minimum as soon as its workers exist.
    if failed or not (job.spec.leader_first or job.spec.first_pods):
        with _without(job, faulty):
            if not job.can_run:
                lost = min((pod.key for pod in failed), default="a pod that has gone")
                return f"{GANG_CANNOT_START} {lost}"
    return None


@contextmanager
def _without(job: Job, pods: Iterable[PodState]) -> Iterator[None]:
    with ExitStack() as undo:
        for pod in pods:
            job.count(pod, -1)
            undo.callback(job.count, pod, +1)
        yield


def _bind_fault(state: ClusterState, pod: PodState, now_ms: int) -> str | None:
    """What has become of its node."""
    node, command = _node(state, pod), pod.command
    assert command is not None
    if node.object is None:
        fault: str | None = "is gone"
    elif command.node_uid not in (None, node.object.uid):
        fault = "was replaced by another of that name"
    elif state.catalog.reservations and (reserved := reservation_fault(state, pod, now_ms)):
        fault = reserved
    # What it can attach or claim also changes with other objects than the node and its pods.
    elif max(node.updated_at, node.described_at) <= _decided_at(pod) and not (
        pod.shape.needs.claims or pod.shape.needs.disks or command.claims
    ):
        return None
    else:
        admission = state.columns.admission(pod.shape).checks
        fault = (
            _filter_fault(node, admission)
            or _card_fault(node, pod, command)
            or _claim_fault(state, pod, command)
            or _resource_fault(state, node, pod)
        )
    return fault and f"the node {node.name} {fault}"


def _filter_fault(node: NodeState, checks: Iterable[Check]) -> str | None:
    for check in checks:
        if not check.passes[node.row]:
            fault = _FAULTS.get(check.constraint, "no longer has the labels that the pod needs")
            return f"{fault} ({check.subject})" if check.subject else fault
    return None


def _card_fault(node: NodeState, pod: PodState, command: BindPod) -> str | None:
    shape = pod.shape
    if shape.wants_gpus and node.object and node.object.gpu_problem:
        return f"has GPUs that cannot be read: {node.object.gpu_problem}"
    if shape.card_count and node.lost_reservation_pod:
        return "has a shared card that has lost its reservation pod"
    # The agent is told which cards, so no others will do.
    if command.portions and (
        pod.cards != command.cards
        or any(index >= node.card_count for index in pod.cards)
        or not all(can_deliver(share, node.cards) for share in pod.allocation.portions or ())
    ):
        return "has lost a card that the pod was given"
    is_served = not shape.card_count or serves(node.dialect, shape)
    if not is_served or delivery(node, pod)[0] != command.dialect:
        return "now offers its GPUs in another way"
    return None


def _claim_fault(state: ClusterState, pod: PodState, command: BindPod) -> str | None:
    for each in command.claims or ():
        claim = state.catalog.collections["ResourceClaim"].get(f"{pod.namespace}/{each.claim}")
        if each.uid and (claim is None or claim.uid != each.uid or claim.terminating):
            return f"cannot take the pod, since its ResourceClaim {each.claim} has been deleted"
    return None


def _resource_fault(state: ClusterState, node: NodeState, pod: PodState) -> str | None:
    allocations, shape, allocation = state.allocations, pod.shape, pod.allocation
    with ExitStack() as undo:
        # A nomination gives way to a bind.
        for each in (pod, *(other for other in node.pods.values() if other.nominated)):
            undo.callback(
                allocations.book, each, node, each.allocation, each.volumes, each.nominated
            )
            allocations.release(each)
        if node.partitioning and node.partitioning.wanted:
            # A later partition waits for this bind, and keeps its slices.
            undo.callback(setattr, node, "partitioning", node.partitioning)
            node.partitioning = replace(node.partitioning, wanted=None)
        if allocation.claims and (
            fault := allocations.dra.fault(node, shape, allocation, View.NOW)
        ):
            return fault
        if not node.can_fit(shape, allocation, View.NOW):
            return "no longer has room for the pod"
        return _filter_fault(node, _lasting_checks(state, pod))


def _lasting_checks(state: ClusterState, pod: PodState) -> Iterator[Check]:
    """Affinity and spread are left out: they depend on the order in which pods were placed."""
    needs, imposed = pod.shape.needs, imposed_on(state, pod)
    if needs.pod_rules or imposed:
        rules = PodRules(anti_affinity=needs.pod_rules.anti_affinity if needs.pod_rules else ())
        yield from inter_pod_checks(state, pod, rules, imposed, View.NOW)
    if needs.claims and not unready_claim(state, pod):
        checks = plan_volumes(state, pod).checks
        yield from (check for check in checks if check.constraint == "VolumeAffinity")
    if needs.claims or needs.disks:
        yield from attachment_checks(state, pod, View.NOW)


def _victims_for(state: ClusterState, job_id: str | None) -> list[PodState]:
    """Those whose evictions are open. One from a level 1 log does not say for which job."""
    return [
        pod
        for _, pod in sorted(state.outstanding.items())
        if pod.eviction
        and pod.eviction.job == job_id
        and not pod.terminating
        and pod.eviction.action != "evict_for_reservation"
    ]


def _needless_victims(
    state: ClusterState, job_id: str | None, theirs: list[PodState]
) -> set[PodState]:
    needless, victims = {pod for pod in theirs if not pod.node}, [pod for pod in theirs if pod.node]
    preemptor = state.job_index.jobs.get(job_id or "")
    with open_cycle(state, queue_tree(state, reuse=True)) as cycle:
        by_job: dict[Job, list[PodState]] = {}
        for pod in victims:
            by_job.setdefault(pod.job or cycle.lend_job(pod), []).append(pod)
        # As the allocator would, if it is down: it may start on other nodes, or give its own up.
        if preemptor and preemptor.nominated_count:
            bind_nominated_of(cycle, preemptor)
        if job_id and not (preemptor and preemptor.is_placed):
            return needless.union(victims)
        # Pods that trade places can stay only together, and so can a gang's.
        for pods in dict.fromkeys(map(tuple, (victims, *by_job.values(), *zip(victims)))):
            if cycle.effort <= MAX_NOMINATIONS_TRIED and all(pod.evicted for pod in pods):
                cycle.trial.attempt(_can_stay, cycle, pods, preemptor)
        return needless.union(pod for pod in victims if not pod.evicted)


def _can_stay(cycle: Cycle, victims: Sequence[PodState], preemptor: Job | None) -> bool:
    for pod in victims:
        if _passes_a_limit(cycle, pod, preemptor):
            return False
        cycle.trial.set_evicted(pod, False)
        if (replacement := cycle.state.replacements.get(pod.replacement_key)) and replacement.node:
            cycle.trial.release(replacement)
    is_lost = any(_is_lost(cycle, job) for job in dict.fromkeys(map(job_of, victims)))
    return not is_lost and _nominate_again(cycle, victims, preemptor)


def _passes_a_limit(cycle: Cycle, victim: PodState, preemptor: Job | None) -> bool:
    """Whether it would take a queue that it shares with the preemptor past a limit or a quota."""
    queues, spec = cycle.tree.queues, job_of(victim).spec
    own = queues.get(spec.queue)
    others = queues.get(preemptor.spec.queue) if preemptor else own
    shared = [queue for queue in own.path if queue in others.path] if own and others else []
    return any(excess(queue, victim.charge, spec.preemptible) for queue in shared)


def _is_lost(cycle: Cycle, job: Job) -> bool:
    """Whether evictions that go ahead, or have, leave the rest of it with nothing to do."""
    cycle.effort += len(job.pods) // PODS_GLANCED_PER_EFFORT
    evicted = [pod for pod in job.pods.values() if pod.evicted]
    return any(pod.membership.leader for pod in evicted) or bool(evicted and not job.can_run)


def _nominate_again(cycle: Cycle, victims: Sequence[PodState], preemptor: Job | None) -> bool:
    """Whether the pods that wait for these evictions still fit their nodes if the victims stay."""
    state = cycle.state
    pods = {each for pod in victims for each in _node(state, pod).pods.values() if each.nominated}
    waits = preemptor is not None and preemptor.nominated_count > 0
    if preemptor and waits:
        repels = any(pod.shape.imposed for pod in victims)
        pods.update(
            p for p in preemptor.placed() if p.nominated and (repels or p.shape.needs.pod_rules)
        )
    cycle.effort += len(pods)
    # A job that came to wait for pods that were leaving anyway has no right to an eviction.
    nodes = {p: _node(state, p) for p in sorted(pods, key=pod_order) if waits or p.is_preemptor}
    for pod in pods:
        cycle.trial.release(pod)
    return all(cycle.place_on(pod, node) for pod, node in nodes.items())


def _node(state: ClusterState, pod: PodState) -> NodeState:
    assert pod.node is not None, f"{pod.key} has no place"
    return state.nodes[pod.node]


def _decided_at(pod: PodState) -> int:
    return (pod.command and pod.command.offset) or 0
