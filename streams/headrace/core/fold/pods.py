"""What the informer reports of a pod."""

from headrace.core.fold import clock, learning, partitions, replacements, reservations, restores
from headrace.core.ledger.devices.allocation import NO_DEVICES
from headrace.core.ledger.devices.bound_pods import (
    confirms,
    infer_devices,
    is_pinned,
    names_other_cards,
)
from headrace.core.ledger.pods import FINISHED, PodState
from headrace.core.ledger.shapes import Shape
from headrace.core.state import ClusterState
from headrace_schemas.devices import Portion
from headrace_schemas.groups import Membership
from headrace_schemas.objects import Pod


def upsert(state: ClusterState, seen: Pod) -> None:
    key = f"{seen.namespace}/{seen.name}"
    shape, membership = state.shapes.of(seen.needs), state.memberships.of(seen.membership)
    pod = state.pods.get(key)
    if pod is not None and pod.uid != seen.uid:
        remove(state, pod)
        pod = None
    if pod is None:
        _admit(state, key, seen, shape, membership)
    else:
        restores.note_sighting(state, pod, seen)
        if seen.node is not None and pod.unverified != bool(seen.unverified):
            reservations.note_verification(state, pod, not pod.unverified)
        _update(state, pod, seen, shape, membership)
    if seen.node is not None:
        reservations.review(state, seen.node, state.pods[key])


def _update(
    state: ClusterState, pod: PodState, seen: Pod, shape: Shape, membership: Membership
) -> None:
    said = membership, seen.labels, seen.priority
    regroups = said != (pod.membership, pod.labels, pod.priority)
    renamed = seen.portions is not None and not _same_portions(seen.portions, pod.portions)
    renamed = renamed and not (state.chain.format >= 2 and names_other_cards(pod, seen.portions))
    if renamed:
        pod.portions = seen.portions
    if seen.node is not None or seen.phase in FINISHED:
        state.revision += pod.command is not None and state.heeds_open_commands
        pod.command = pod.backoff = None
    pod.resource_version = seen.resource_version
    pod.started_ms = clock.start_of(state, seen, pod.started_ms)
    pod.described_at = state.chain.offset
    if seen.deletion_ms is not None:
        _note_deadline(state, pod, seen, seen.deletion_ms)
    was_live = pod.is_live
    if regroups or not _in_place_and_unchanged(pod, seen, shape):
        with state.editing(pod):
            _redescribe(state, pod, seen, shape, renamed)
            pod.membership = membership
        state.revision += 1
    elif renamed and not confirms(pod):
        with state.editing(pod):
            pod.phase = seen.phase
            state.revision += _infer_devices_again(state, pod)
    else:
        pod.phase, renamed = seen.phase, False
        state.touch(pod)
    if renamed:
        _make_way(state, pod)
    # A finalizer may keep it for ever, and nothing may be coming to replace it.
    if pod.phase in FINISHED:
        replacements.start_clock(state, pod)
    if regroups or (pod.job and pod.job.progress and pod.is_live != was_live):
        state.regroup(pod)


def _note_deadline(state: ClusterState, pod: PodState, seen: Pod, stated_ms: int) -> None:
    """A grace period from now if the deletion is news, and never more: clocks may differ."""
    before = pod.deletion_ms
    if seen.grace_ms is None:
        pod.deletion_ms = stated_ms
    else:
        known_ms = stated_ms if before is None and pod.terminating else before
        due_ms = state.now_ms + seen.grace_ms
        pod.deletion_ms = due_ms if known_ms is None else min(known_ms, due_ms)
    state.revision += pod.deletion_ms != before


def remove(state: ClusterState, pod: PodState) -> None:
    if not pod.evicted:
        state.eviction_loops.note_change()
    partitions.note_departure(state, pod)
    replacements.start_clock(state, pod)
    learning.note_departure(state, pod)
    node = pod.node
    state.remove_pod(pod)
    reservations.review(state, node, pod)


def change_hands(state: ClusterState, pod: PodState) -> None:
    """The scheduler names have changed, and the pod is now ours, or no longer."""
    with state.editing(pod):
        node, allocation, volumes, nominated = pod.node, pod.allocation, pod.volumes, pod.nominated
        if node is not None:
            state.allocations.release(pod)
        pod.ours = not pod.ours
        if node is not None and not nominated:
            state.allocations.book(pod, state.allocations.node(node), allocation, volumes)
    state.regroup(pod)
    replacements.dismiss(state, pod)


def _admit(state: ClusterState, key: str, seen: Pod, shape: Shape, membership: Membership) -> None:
    pod = PodState(
        key=key,
        namespace=seen.namespace,
        name=seen.name,
        uid=seen.uid,
        resource_version=seen.resource_version,
        labels=seen.labels,
        scheduler_name=seen.scheduler_name,
        priority=seen.priority,
        created_ms=seen.created_ms,
        started_ms=clock.start_of(state, seen, None),
        phase=seen.phase,
        terminating=seen.terminating,
        shape=shape,
        membership=membership,
        ours=seen.scheduler_name in state.policy.scheduler_names,
        described_at=state.chain.offset,
        amounts=state.allocations.charges.estimate(shape),
        portions=seen.portions,
        unverified=bool(seen.unverified),
    )
    if seen.deletion_ms is not None:
        _note_deadline(state, pod, seen, seen.deletion_ms)
    if seen.node is not None and not pod.finished:
        node = state.allocations.node(seen.node)
        state.allocations.book(pod, node, infer_devices(node, pod, state.policy))
        partitions.note_arrival(node, pod)
    state.add_pod(pod)
    if pod.portions:
        _make_way(state, pod)
    state.regroup_dependents(("Pod", key))
    state.eviction_loops.note_arrival(pod)
    if state.replacements:
        replacements.hand_over(state, pod)
    learning.note(state, pod, arrived=True)
    state.revision += 1


def _same_portions(seen: tuple[Portion, ...], known: tuple[Portion, ...] | None) -> bool:
    return known is not None and list(map(vars, seen)) == list(map(vars, known))


def _in_place_and_unchanged(pod: PodState, seen: Pod, shape: Shape) -> bool:
    """True of the commonest updates by far: our own bind coming back, and the pod starting."""
    return (
        pod.node is not None
        and not pod.nominated
        and seen.node in (None, pod.node)
        and shape is pod.shape
        and seen.phase in ("Pending", "Running")
        and seen.terminating == pod.terminating
    )


def _redescribe(state: ClusterState, pod: PodState, seen: Pod, shape: Shape, renamed: bool) -> None:
    nominated = pod.nominated and seen.node is None and shape is pod.shape and not seen.terminating
    # A stale "pending" never undoes a reservation.
    node_name = seen.node or (pod.node if nominated or not pod.nominated else None)
    keeps_devices = (
        node_name == pod.node
        and nominated == pod.nominated
        and shape.gpu_needs == pod.shape.gpu_needs
    )
    allocation, volumes = pod.allocation, pod.volumes
    if seen.phase in FINISHED:
        learning.note_departure(state, pod)
        partitions.note_departure(state, pod)
    if pod.node is not None:
        state.allocations.release(pod)
    pod.shape, pod.labels, pod.priority = shape, seen.labels, seen.priority
    pod.phase, pod.terminating = seen.phase, seen.terminating
    pod.amounts = state.allocations.charges.estimate(shape)
    if node_name is not None and not pod.finished:
        node = state.allocations.node(node_name)
        if not keeps_devices:
            allocation, volumes = NO_DEVICES, ()
        if renamed or not keeps_devices:
            allocation = infer_devices(node, pod, state.policy, allocation)
        state.allocations.book(pod, node, allocation, volumes, nominated)


def _infer_devices_again(state: ClusterState, pod: PodState) -> bool:
    """Return whether it has other GPUs now. Our own annotations, coming back, change nothing."""
    assert pod.node is not None
    node_name, before, volumes = pod.node, pod.allocation, pod.volumes
    state.allocations.release(pod)
    node = state.allocations.node(node_name)
    state.allocations.book(pod, node, infer_devices(node, pod, state.policy, before), volumes)
    return pod.allocation._replace(portions=None) != before._replace(portions=None)


def _make_way(state: ClusterState, pod: PodState) -> None:
    """The pod names its cards, so those that were only guessed to be on them are elsewhere."""
    if not (pod.portions and pod.node and is_pinned(pod)):
        return
    node, cards = state.nodes[pod.node], set(pod.cards)
    others = (
        each for _, each in sorted(node.pods.items()) if not (each.nominated or is_pinned(each))
    )
    intruders = [each for each in others if not cards.isdisjoint(each.cards)]
    # Those that share a card under one name find each other again only if all of them move.
    for each in intruders:
        with state.editing(each):
            volumes = each.volumes
            state.allocations.release(each)
            state.allocations.book(each, node, NO_DEVICES, volumes)
    for each in intruders:
        with state.editing(each):
            _infer_devices_again(state, each)
    state.revision += bool(intruders)
