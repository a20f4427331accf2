"""Room held from earlier cycles: bind what can start now, and give up what never will."""

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.gangs import FreeRoom, GangPlacer, keeps_domains
from headrace.core.actions.starvation import Fence
from headrace.core.amounts import within
from headrace.core.devices.slices import keeps_its_promises
from headrace.core.jobs.batches import Batch
from headrace.core.jobs.job import Job
from headrace.core.nodes import NodeState, View
from headrace.core.placement.search import ANYWHERE, has_room_anywhere, spot_on
from headrace.core.pods import PodState, turn
from headrace.core.queues.capacity import excess
from headrace.core.queues.shares import QueueShares
from headrace.core.shapes import Shape
from headrace_schemas.devices import WHOLE_CARD_MILLI


def redeem_holds(cycle: Cycle, fence: Fence | None) -> None:
    for job in sorted(cycle.state.roster.holding.values(), key=Job.order):
        redeem_holds_of(cycle, fence, job)


def redeem_holds_of(cycle: Cycle, fence: Fence | None, job: Job) -> None:
    leaf = cycle.tree.leaf(job.spec.queue)
    held = _held(job)
    _give_up(cycle, job, [pod for pod in held if _has_lapsed(cycle, job, pod)])
    waiting = [pod for pod in held if pod.held and not pod.stands_in_for]
    complete = all(len(s.placed) + s.succeeded >= s.minimum for s in job.sets.values())
    if leaf is None or job.spec.problem or not (complete or _has_stand_in(job)):
        _give_up(cycle, job, _held(job))
    elif waiting:
        _redeem(cycle, fence, job, leaf, waiting)


def _held(job: Job) -> Batch:
    return sorted((pod for pod in job.placed() if pod.held), key=turn)


def _has_stand_in(job: Job) -> bool:
    return any(pod.stands_in_for for pod in job.placed())


def _has_lapsed(cycle: Cycle, job: Job, pod: PodState) -> bool:
    if job.set_of(pod) is job.strays:
        return True
    # Some controllers make no replacement until the moved pod is gone.
    if pod.stands_in_for and any(each.stand_in_key == pod.key for each in cycle.stuck):
        return True
    if pod.expires_ms is not None:
        if cycle.state.now_ms >= pod.expires_ms:
            return True
        cycle.wake_at(pod.expires_ms)
    host = cycle.trial.spot_of(pod).host
    if not cycle.state.columns.facts.admission(pod.shape).passes[host.row]:
        return True
    return host.overpromised or not (_has_its_cards(host, pod) and keeps_its_promises(host))


def _has_its_cards(host: NodeState, pod: PodState) -> bool:
    if pod.shape.wants_gpus and host.node and host.node.gpu_problem:
        return False
    cards = (portion.card for portion in pod.grant.portions or ())
    return all(i is not None and i < host.card_count and not host.cards[i].fault for i in cards)


def _redeem(cycle: Cycle, fence: Fence | None, job: Job, leaf: QueueShares, waiting: Batch) -> None:
    core: Batch = []
    for pods in job.sets.values():
        lacking = pods.minimum - (len(pods.placed) - pods.held)
        core += [pod for pod in waiting if job.set_of(pod) is pods][: max(0, lacking)]
    if core and not _start(cycle, fence, job, leaf, core):
        # The pods above the minimum wait for it, and share its fate.
        if any(pod.node is None for pod in core):
            _give_up(cycle, job, _held(job))
        return
    for pod in waiting:
        if pod.held:
            _start(cycle, fence, job, leaf, [pod])


def _start(cycle: Cycle, fence: Fence | None, job: Job, leaf: QueueShares, batch: Batch) -> bool:
    """Bind these pods, where their room is held or else wherever there is some."""
    trial = cycle.trial
    hosts = [trial.spot_of(pod).host for pod in batch]
    # Once nobody is leaving these nodes, something else may have come to stand in the way.
    clearing = all(any(pod.vacates for pod in host.pods.values()) for host in set(hosts))
    if clearing and _plainly_waits(cycle, job, leaf, batch[0].shape, hosts):
        return False
    savepoint = trial.savepoint()
    for pod in batch:
        trial.release(pod)
    allowed = not excess(leaf, cycle.prices.least_cost(batch), job.spec.preemptible)
    placer = GangPlacer(cycle, job, FreeRoom(cycle, may_wait=False))
    area = fence.outside(job) if fence else ANYWHERE
    if allowed and (_seat_on(cycle, job, batch, hosts, View.NOW) or placer.place(batch, area)):
        # A stand-in may still hold the place of a pod that the gang cannot start without.
        may_start = job.can_run and cycle.prices.is_within_bounds(job, batch)
        if may_start and cycle.record("allocate", job, released=batch, placed=batch):
            cycle.settled.add(job)
            return True
        trial.roll_back(savepoint)
        return False
    possible = allowed and (clearing or _seat_on(cycle, job, batch, hosts, View.LATER))
    trial.roll_back(savepoint)
    if not possible:
        _give_up(cycle, job, batch)
    return False


def _plainly_waits(
    cycle: Cycle, job: Job, leaf: QueueShares, shape: Shape, hosts: list[NodeState]
) -> bool:
    """Whether a trial would neither start the job nor give it up. Most cycles need none."""
    for queue in leaf.path:
        within_quota = job.spec.preemptible or within(queue.non_preemptible, queue.deserved)
        if not (within_quota and within(queue.allocated, queue.limit)):
            return False
    taken = all(_is_still_taken(host, shape) for host in hosts)
    return taken and not has_room_anywhere(cycle.state, shape, View.NOW)


def _is_still_taken(host: NodeState, shape: Shape) -> bool:
    """Whether the pods that are on it today leave too little, whatever is held there."""
    staying, leaving = host.staying, host.leaving
    gpu_milli = staying.gpu_milli + leaving.gpu_milli + shape.gpu_milli
    counted = bool(shape.card_count and shape.gpu_milli)
    return (counted and gpu_milli > host.card_count * WHOLE_CARD_MILLI) or any(
        staying.resources.get(name, 0) + leaving.resources.get(name, 0) + amount
        > host.free(name, View.EMPTY)
        for name, amount in shape.requests
        if not shape.has_slice(name)
    )


def _seat_on(cycle: Cycle, job: Job, batch: Batch, hosts: list[NodeState], view: View) -> bool:
    # The job's rules, or the nodes' labels, may have changed since the room was chosen.
    if not keeps_domains(cycle.state, job, job.spec.layout, dict(zip(batch, hosts, strict=True))):
        return False
    savepoint = cycle.trial.savepoint()
    for pod, host in zip(batch, hosts, strict=True):
        spot = spot_on(cycle.state, pod, host, view)
        if spot is None:
            break
        cycle.trial.book(pod, spot, held=view is View.LATER)
    if batch[-1].node is None or not cycle.prices.is_within_bounds(job, batch):
        cycle.trial.roll_back(savepoint)
        return False
    return True


def _give_up(cycle: Cycle, job: Job, pods: Batch) -> None:
    if pods and cycle.record("release", job, released=pods):
        for pod in pods:
            cycle.trial.release(pod)
