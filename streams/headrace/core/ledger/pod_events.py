"""Folding what the informer reports of a pod, and which GPUs it then has.

A restore of etcd can undo a bind or an eviction. A watch may lag behind the binder, so it never
tells of that. A list of pods does: an informer that numbers its batches asks for one only when its
`SyncStarted` is in the log, so the list is younger than every outcome before that.
"""

from headrace.core.ledger import claim_events, repartitions
from headrace.core.ledger.device_model import NO_DEVICES, DeviceAllocation
from headrace.core.ledger.devices.bound_pods import (
    confirms,
    infer_devices,
    is_backed,
    is_pinned,
    lacks_reservation_pod,
    names_other_cards,
)
from headrace.core.ledger.ledger import Ledger
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import FINISHED, PodState
from headrace.core.ledger.resources import Shape
from headrace_schemas.devices import Portion
from headrace_schemas.groups import Membership
from headrace_schemas.objects import Pod

# From when the moved pod is gone. A bare pod has no controller to replace it.
REPLACEMENT_WAIT_MS = 60_000


def upsert(ledger: Ledger, seen: Pod) -> None:
    key = f"{seen.namespace}/{seen.name}"
    shape, membership = ledger.shapes.of(seen.needs), ledger.memberships.of(seen.membership)
    pod = ledger.pods.get(key)
    if pod is not None and pod.uid != seen.uid:
        delete(ledger, pod)
        pod = None
    uses_dra = seen.resource_claims or seen.extended_claim or ledger.allocations.inventory.extended
    if uses_dra or shape.plain or (pod and pod.shape.plain):
        shape = claim_events.shape_of(ledger, seen, shape.plain or shape, pod)
    if pod is None:
        pod = _add(ledger, key, seen, shape, membership)
    else:
        _compare_with_commands(ledger, pod, seen)
        if seen.node is not None and pod.unverified != bool(seen.unverified):
            _change_verification(ledger, pod)
        _update(ledger, pod, seen, shape, membership)
    if pod.portions:
        _match_reservation_pods(ledger, seen.node, pod)
    if uses_dra:
        claim_events.note_pod(ledger, pod, seen)


def delete(ledger: Ledger, pod: PodState) -> None:
    node_name = pod.node
    _end(ledger, pod)
    ledger.remove_pod(pod)
    if pod.resource_claims or pod.extended_claim:
        claim_events.note_pod(ledger, pod, None)
    if pod.portions:
        _match_reservation_pods(ledger, node_name, pod)
    ledger.revision += 1


def change_scheduler(ledger: Ledger, pod: PodState) -> None:
    """The scheduler names have changed, and the pod is now ours, or no longer."""
    allocations = ledger.allocations
    with ledger.editing(pod):
        node, allocation, volumes, nominated = pod.node, pod.allocation, pod.volumes, pod.nominated
        if node is not None:
            allocations.release(pod)
        pod.ours = not pod.ours
        if node is not None and not nominated:
            allocations.book(pod, allocations.node(node), allocation, volumes)
    ledger.on_pod_updated(pod, relabelled=True)
    ledger.drop_replacement_of(pod)


def revive_victims(ledger: Ledger) -> None:
    """Call as a list of pods ends."""
    if not _list_can_tell(ledger):
        return
    for key, pod in ledger.pods.items():
        if pod.evicted and pod.eviction is None and pod.is_live and key not in ledger.unconfirmed:
            with ledger.editing(pod):
                ledger.allocations.set_evicted(pod, False)
            ledger.drop_replacement_of(pod)


def infer_devices_on(ledger: Ledger, node: NodeState, *, was_plain: bool) -> None:
    """Call when its cards change. Pods that name their cards go first, and the rest are guessed."""

    def is_guessed(pod: PodState) -> bool:
        return not (pod.portions or pod.allocation.portions or pod.nominated or is_pinned(pod))

    unaffected = was_plain and node.dialect is None
    for pod in sorted(node.pods.values(), key=lambda pod: (is_guessed(pod), pod.key)):
        if pod.shape.wants_gpus and not (unaffected and pod.shape.is_simple):
            before, forgets = pod.allocation, is_guessed(pod) and pod.shape.card_mib
            _infer_devices_again(ledger, pod, before._replace(cards=()) if forgets else before)


def _add(ledger: Ledger, key: str, seen: Pod, shape: Shape, membership: Membership) -> PodState:
    allocations = ledger.allocations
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
        started_ms=_start_of(ledger, seen, None),
        phase=seen.phase,
        terminating=seen.terminating,
        shape=shape,
        membership=membership,
        ours=seen.scheduler_name in ledger.policy.scheduler_names,
        described_at=ledger.chain.offset,
        charge=allocations.charges.estimate(shape),
        portions=seen.portions,
        unverified=bool(seen.unverified),
        nominated_node=seen.nominated_node,
        resource_claims=seen.resource_claims,
        yields_to=seen.yields_to,
    )
    if seen.deletion_ms is not None:
        _note_deadline(ledger, pod, seen, seen.deletion_ms)
    if seen.node is not None and not pod.finished:
        node = allocations.node(seen.node)
        allocations.book(pod, node, infer_devices(node, pod, ledger.policy))
        repartitions.note_arrival(ledger, node, pod)
    ledger.add_pod(pod)
    if pod.portions:
        _displace_guesses(ledger, pod)
    if ledger.replacements:
        _take_over_nomination(ledger, pod)
    ledger.on_pod_admitted(pod)
    ledger.revision += 1
    return pod


def _compare_with_commands(ledger: Ledger, pod: PodState, seen: Pod) -> None:
    """The informer shows that a command which succeeded has taken effect, or has been undone."""
    if pod.key in ledger.unconfirmed:
        has_ended = seen.terminating or seen.phase in FINISHED
        if has_ended or (seen.node and not (pod.evicted and pod.eviction is None)):
            del ledger.unconfirmed[pod.key]
    elif seen.node is None and _is_bound(pod) and _list_can_tell(ledger):
        repartitions.note_departure(ledger, pod)
        with ledger.editing(pod):
            ledger.allocations.release(pod)
            pod.portions, pod.is_preemptor = None, False


def _is_bound(pod: PodState) -> bool:
    return pod.node is not None and not pod.nominated and pod.command is None


def _list_can_tell(ledger: Ledger) -> bool:
    batches = ledger.chain.batches
    return "Pod" in ledger.listed and batches.next_seq > 0 and not batches.lost


def _change_verification(ledger: Ledger, pod: PodState) -> None:
    """The informer has changed its mind about a bound fraction, whose cards are judged afresh."""
    pod.unverified = not pod.unverified
    if (
        pod.node
        and not pod.nominated
        and pod.shape.is_fraction
        and (pod.unverified or not pod.cards)
    ):
        _infer_devices_again(ledger, pod, NO_DEVICES)
        ledger.revision += 1


def _update(ledger: Ledger, pod: PodState, seen: Pod, shape: Shape, membership: Membership) -> None:
    said = membership, seen.labels, seen.priority
    relabelled, was_live = said != (pod.membership, pod.labels, pod.priority), pod.is_live
    annotated = seen.portions is not None and not _same_portions(seen.portions, pod.portions)
    if annotated and ledger.chain.format >= 2 and names_other_cards(pod, seen.portions):
        annotated = False
    if annotated:
        pod.portions = seen.portions
    _copy_status(ledger, pod, seen)
    if relabelled or not _in_place_and_unchanged(pod, seen, shape):
        if seen.phase in FINISHED:
            _end(ledger, pod)
        with ledger.editing(pod):
            _redescribe(ledger, pod, seen, shape, annotated)
            pod.membership, pod.nominated_node = membership, seen.nominated_node
        ledger.revision += 1
    elif annotated and not confirms(pod):
        pod.phase = seen.phase
        ledger.revision += _infer_devices_again(ledger, pod, pod.allocation)
    else:
        pod.phase, annotated = seen.phase, False
        ledger.touch(pod)
    if annotated:
        _displace_guesses(ledger, pod)
    if relabelled or pod.is_live != was_live:
        ledger.on_pod_updated(pod, relabelled=relabelled)


def _copy_status(ledger: Ledger, pod: PodState, seen: Pod) -> None:
    if seen.node is not None or seen.phase in FINISHED:
        if pod.command:
            ledger.on_command_succeeded()
        pod.command = pod.backoff = None
    pod.resource_version, pod.described_at = seen.resource_version, ledger.chain.offset
    pod.started_ms = _start_of(ledger, seen, pod.started_ms)
    if not seen.terminating:
        pod.deletion_ms = None
    if seen.deletion_ms is not None:
        _note_deadline(ledger, pod, seen, seen.deletion_ms)


def _start_of(ledger: Ledger, seen: Pod, known_ms: int | None) -> int | None:
    """A kubelet whose clock is ahead would otherwise lengthen the pod's minimum runtime."""
    if seen.started_ms is None or ledger.chain.format < 2 or not ledger.now_ms:
        return seen.started_ms
    # The one that is known has followed the clock's steps, and the object's has not.
    return known_ms or min(seen.started_ms, ledger.now_ms)


def _note_deadline(ledger: Ledger, pod: PodState, seen: Pod, stated_ms: int) -> None:
    """A grace period from now if the deletion is news, and never more: clocks may differ."""
    before = pod.deletion_ms
    if seen.grace_ms is None:
        pod.deletion_ms = stated_ms
    else:
        known_ms = stated_ms if before is None and pod.terminating else before
        due_ms = ledger.now_ms + seen.grace_ms
        pod.deletion_ms = due_ms if known_ms is None else min(known_ms, due_ms)
    ledger.revision += pod.deletion_ms != before
    ledger.allocations.file_deadline(pod)


def _end(ledger: Ledger, pod: PodState) -> None:
    """Call before it gives up its place. A finalizer may keep a finished pod for ever."""
    if pod.shape.slices:
        repartitions.note_departure(ledger, pod)
    if pod.resource_claims or pod.allocation.claims:
        claim_events.note_departure(ledger, pod)
    if ledger.replacements and (replacement := ledger.replacements.get(pod.replacement_key)):
        replacement.expires_ms = ledger.now_ms + REPLACEMENT_WAIT_MS
        ledger.digest.changed[replacement.key] = replacement
    ledger.on_pod_ending(pod)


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


def _redescribe(ledger: Ledger, pod: PodState, seen: Pod, shape: Shape, annotated: bool) -> None:
    allocations = ledger.allocations
    nominated = pod.nominated and seen.node is None and shape is pod.shape and not seen.terminating
    # A stale "pending" never undoes a bind.
    node_name = seen.node or (pod.node if nominated or not pod.nominated else None)
    stays = node_name == pod.node and nominated == pod.nominated
    keeps_devices = stays and shape.gpu_needs == pod.shape.gpu_needs
    allocation, volumes = (pod.allocation, pod.volumes) if keeps_devices else (NO_DEVICES, ())
    if pod.node is not None:
        allocations.release(pod)
    pod.shape, pod.labels, pod.priority = shape, seen.labels, seen.priority
    pod.phase, pod.terminating = seen.phase, seen.terminating
    pod.charge = allocations.charges.estimate(shape)
    if node_name is not None and not pod.finished:
        node = allocations.node(node_name)
        if annotated or not keeps_devices:
            allocation = infer_devices(node, pod, ledger.policy, allocation)
        allocations.book(pod, node, allocation, volumes, nominated)


def _infer_devices_again(ledger: Ledger, pod: PodState, hint: DeviceAllocation) -> bool:
    """Return whether it has other GPUs now. Our own annotations, coming back, change nothing."""
    allocations = ledger.allocations
    name, before, volumes, nominated = pod.node or "", pod.allocation, pod.volumes, pod.nominated
    with ledger.editing(pod):
        allocations.release(pod)
        node = allocations.node(name)
        allocations.book(
            pod, node, infer_devices(node, pod, ledger.policy, hint), volumes, nominated
        )
    after = pod.allocation
    return (
        after._replace(portions=None) != before._replace(portions=None)
        or after.instances != before.instances
    )


def _displace_guesses(ledger: Ledger, pod: PodState) -> None:
    """The pod names its cards, so those that were only guessed to be on them are elsewhere."""
    if not (pod.portions and pod.node and is_pinned(pod)):
        return
    node, cards = ledger.nodes[pod.node], set(pod.cards)
    guessed = (p for _, p in sorted(node.pods.items()) if not (p.nominated or is_pinned(p)))
    displaced = [each for each in guessed if not cards.isdisjoint(each.cards)]
    # Those that share a card under one name find each other again only if all of them move.
    for each in displaced:
        with ledger.editing(each):
            volumes = each.volumes
            ledger.allocations.release(each)
            ledger.allocations.book(each, node, NO_DEVICES, volumes)
    for each in displaced:
        _infer_devices_again(ledger, each, NO_DEVICES)
    ledger.revision += bool(displaced)


def _match_reservation_pods(ledger: Ledger, node_name: str | None, changed: PodState) -> None:
    """Keep a node's fractions in step with its reservation pods, whichever come first."""
    node = ledger.nodes.get(node_name) if node_name else None
    is_tied = changed.shape.is_placeholder or any(p.reservation for p in changed.portions or ())
    if node is None or not (node.lost_reservation_pod or is_tied):
        return
    waiting = (key for key, pod in node.pods.items() if pod.unverified and not pod.cards)
    for pod in [node.pods[key] for key in sorted(waiting)]:
        if is_backed(node, pod):
            _infer_devices_again(ledger, pod, NO_DEVICES)
            ledger.revision += 1
    if node.lost_reservation_pod != lacks_reservation_pod(node):
        node.lost_reservation_pod = not node.lost_reservation_pod
        ledger.allocations.changed_nodes.note(node.row)
        ledger.revision += ledger.chain.format >= 2


def take_over_nominations(ledger: Ledger, pods: list[PodState]) -> None:
    """For pods whose claims have come after them."""
    for pod in pods if ledger.replacements else ():
        _take_over_nomination(ledger, pod)


def _take_over_nomination(ledger: Ledger, pod: PodState) -> None:
    """If a new pod replaces one that was moved, the node that was nominated is now its own."""
    if pod.stage != "pending" or pod.shape.needs.gates:
        return
    matches = [each for each in ledger.replacements.values() if _replaces(ledger, pod, each)]
    if not matches:
        return
    # Labels may tell a gang's subgroups apart.
    by_labels = ledger.chain.format >= 2
    replacement = min(matches, key=lambda each: (by_labels and each.labels != pod.labels, each.key))
    node = ledger.nodes[replacement.node or ""]
    with ledger.editing(pod):
        ledger.allocations.book(pod, node, replacement.allocation, nominated=True)
        pod.queue = replacement.queue
        ledger.on_replaced(replacement, pod)
    ledger.remove_pod(replacement)


def _replaces(ledger: Ledger, pod: PodState, replacement: PodState) -> bool:
    shape, other = pod.shape, replacement.shape
    if (shape.requests, shape.needs.gpus) != (other.requests, other.needs.gpus):
        return False
    if shape.needs.devices != other.needs.devices:
        return False
    ours, theirs = pod.membership, replacement.membership
    related = pod.key == replacement.replaces or bool(ours.owner and ours.owner == theirs.owner)
    if ledger.chain.format < 2:
        return ledger.replaces_at_level_1(pod, replacement, related)
    in_one_group = ours.group and (pod.namespace, ours.group) == (
        replacement.namespace,
        theirs.group,
    )
    return bool(related or in_one_group) and ours.subgroup == theirs.subgroup
