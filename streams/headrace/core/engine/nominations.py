"""Pods that are nominated for a node: bind those that now fit, release those that never will."""

from headrace.core.engine.cycle_state import Batch, Cycle, cost
from headrace.core.engine.gang_placement import FreeResources, GangPlacer, keeps_domains
from headrace.core.engine.placement.reservations import lasting_nodes, open_nodes
from headrace.core.engine.placement.search import NodePlacement, fits_any_node, placement_on
from headrace.core.ledger.device_model import ALL_MILLI
from headrace.core.ledger.devices.partitioning import can_supply_nominated
from headrace.core.ledger.mig_instances import can_deliver
from headrace.core.ledger.nodes import LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState, pod_order
from headrace.core.ledger.resources import Shape, within
from headrace.core.projections.jobs import Job, PodSet
from headrace.core.projections.queue_info import QueueShares, excess
from headrace_schemas.devices import WHOLE_CARD_MILLI


def bind_nominated(cycle: Cycle) -> None:
    for job in sorted(cycle.state.job_index.nominated.values(), key=Job.order):
        bind_nominated_of(cycle, job)


def bind_nominated_of(cycle: Cycle, job: Job) -> None:
    leaf = cycle.tree.leaf(job.spec.queue)
    nominated = _nominated(job)
    _release(cycle, job, [pod for pod in nominated if _has_lapsed(cycle, job, pod)])
    if leaf is None or job.spec.problem:
        _release(cycle, job, _nominated(job))
        return
    if not any(pod.replaces for pod in job.placed()):
        _release(cycle, job, job.in_short_parts(_nominated(job), PodSet.is_complete))
    if waiting := [pod for pod in nominated if pod.nominated and not pod.replaces]:
        _bind_or_release(cycle, job, leaf, waiting)


def _nominated(job: Job) -> Batch:
    return sorted((pod for pod in job.placed() if pod.nominated), key=pod_order)


def _has_lapsed(cycle: Cycle, job: Job, pod: PodState) -> bool:
    if job.set_of(pod) is job.strays:
        return True
    # Some controllers make no replacement until the moved pod is gone.
    if pod.replaces and any(each.replacement_key == pod.key for each in cycle.stuck):
        return True
    if pod.expires_ms is not None and cycle.is_due(pod.expires_ms):
        return True
    node = cycle.trial.placement_of(pod).node
    if not cycle.state.columns.admission(pod.shape).passes[node.row]:
        return True
    if cycle.state.catalog.reservations and not open_nodes(cycle.state, [pod])[node.row]:
        return True
    return node.is_overcommitted or not (_has_its_cards(node, pod) and can_supply_nominated(node))


def _has_its_cards(node: NodeState, pod: PodState) -> bool:
    if pod.shape.wants_gpus and node.object and node.object.gpu_problem:
        return False
    if (
        pod.allocation.claims
        and node.dra
        and node.dra.fault(node, pod.shape, pod.allocation, LATER)
    ):
        return False
    return all(can_deliver(share, node.cards) for share in pod.allocation.portions or ())


def _bind_or_release(cycle: Cycle, job: Job, leaf: QueueShares, waiting: Batch) -> None:
    core: Batch = []
    for pods in job.sets.values():
        lacking = pods.minimum - (len(pods.placed) - pods.nominated)
        core += [pod for pod in waiting if job.set_of(pod) is pods][: max(0, lacking)]
    if core and not _start(cycle, job, leaf, core):
        # The pods above the minimum wait for it, and share its fate.
        if any(pod.node is None for pod in core):
            _release(cycle, job, _nominated(job))
        return
    for pod in waiting:
        if pod.nominated:
            _start(cycle, job, leaf, [pod])


def _start(cycle: Cycle, job: Job, leaf: QueueShares, batch: Batch) -> bool:
    """Bind these pods, on their nominated nodes or else wherever they fit."""
    trial = cycle.trial
    places = {pod: trial.placement_of(pod) for pod in batch}
    # Once nobody is leaving these nodes, something else may have come to stand in the way.
    distinct = {place.node for place in places.values()}
    are_vacating = all(any(pod.vacates for pod in node.pods.values()) for node in distinct)
    # Another scheduler may have claimed what they leave.
    are_vacating &= not any(node.name in cycle.state.foreign_nominees for node in distinct)
    if are_vacating and _plainly_waits(cycle, job, leaf, batch[0].shape, distinct):
        return False
    savepoint, as_nominated = trial.savepoint(), cost(batch)
    for pod in batch:
        trial.release(pod)
    # The least cost goes by each node's dearest cards, and the nominated ones may be cheaper.
    cheapest = min(cycle.charges.least_cost(batch), as_nominated, key=lambda each: each.gpu)
    allowed = not excess(leaf, cheapest, job.spec.preemptible)
    placer = GangPlacer(cycle, job, FreeResources(cycle, may_wait=False))
    area = cycle.area_for(job)
    if cycle.state.catalog.reservations:
        # It has a place coming, and so no need of a last resort.
        area = area.narrowed(lasting_nodes(cycle.state, batch))
    if allowed and (_place_on(cycle, job, places, NOW) or placer.place(batch, area)):
        # A replacement may still be nominated for a pod that the gang cannot start without.
        may_start = not job.in_short_parts(batch, PodSet.can_run)
        may_start = may_start and cycle.charges.is_within_bounds(job, batch)
        if may_start and cycle.draft.record("allocate", job, released=batch, placed=batch):
            cycle.immune.add(job)
            return True
        trial.roll_back(savepoint)
        return False
    possible = allowed and (are_vacating or _place_on(cycle, job, places, LATER))
    trial.roll_back(savepoint)
    if not possible:
        _release(cycle, job, batch)
    return False


def _plainly_waits(
    cycle: Cycle, job: Job, leaf: QueueShares, shape: Shape, nodes: set[NodeState]
) -> bool:
    """Whether a trial would neither start the job nor give it up. Most cycles need none."""
    for queue in leaf.path:
        within_quota = job.spec.preemptible or within(queue.non_preemptible, queue.quota)
        if queue.has_bounds or not (within_quota and within(queue.allocated, queue.limit)):
            return False
    taken = all(_is_still_taken(node, shape) for node in nodes)
    return taken and not fits_any_node(cycle.state, shape, NOW)


def _is_still_taken(node: NodeState, shape: Shape) -> bool:
    """Whether the pods that are on it today leave too little, whoever is nominated to it."""
    running = node.running()
    gpu_milli = running.get(ALL_MILLI, 0) + shape.gpu_milli
    counted = bool(shape.card_count and shape.gpu_milli and node.cards)
    return (counted and gpu_milli > node.card_count * WHOLE_CARD_MILLI) or any(
        running.get(name, 0) + amount > node.free(name, View.EMPTY)
        for name, amount in shape.requests
        if not shape.has_slice(name)
    )


def _place_on(cycle: Cycle, job: Job, places: dict[PodState, NodePlacement], view: View) -> bool:
    """On the cards that are best now or, if those cost too much or leave no room, the nominated."""

    def book_one(pod: PodState, keep_cards: bool) -> bool:
        node, cards, _ = places[pod]
        found = placement_on(cycle.state, pod, node, view)
        if found is None or (keep_cards and not node.can_fit(pod.shape, cards, view)):
            return False
        found = found._replace(allocation=cards) if keep_cards else found
        cycle.trial.book(pod, found, nominated=view is LATER)
        return True

    def book(keep_cards: bool) -> bool:
        left = list(places)
        while left:
            tried, left = left, []
            for pod in tried:
                if not book_one(pod, keep_cards):
                    # Its affinity or its spread may be met once a later pod is there.
                    if not pod.shape.needs.pod_rules:
                        return False
                    left.append(pod)
            if len(left) == len(tried):
                return False
        return cycle.charges.is_within_bounds(job, list(places))

    # The job's rules, or the nodes' labels, may have changed since the nodes were chosen.
    nodes = {pod: place.node for pod, place in places.items()}
    cards_matter = cycle.charges.varies(places) or any(pod.shape.is_fraction for pod in places)
    return keeps_domains(cycle.state, job, job.spec.layout, nodes) and (
        cycle.trial.attempt(book, False) or (cards_matter and cycle.trial.attempt(book, True))
    )


def _release(cycle: Cycle, job: Job, pods: Batch) -> None:
    if pods and cycle.draft.record("release", job, released=pods):
        for pod in pods:
            cycle.trial.release(pod)
