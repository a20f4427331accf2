"""Keeping fractions in step with the reservation pods of their node, whichever comes first."""

from headrace.core.ledger.devices.bound_pods import infer_devices, is_backed, lacks_reservation
from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState


def note_verification(state: ClusterState, pod: PodState, unverified: bool) -> None:
    """The informer has changed its mind about a bound pod, whose cards are judged afresh."""
    pod.unverified = unverified
    if pod.node and not pod.nominated and pod.shape.is_fraction and (unverified or not pod.cards):
        _infer_devices_afresh(state, pod.node, pod)


def review(state: ClusterState, node_name: str | None, changed: PodState) -> None:
    """Call after a pod of this node has come, changed or gone."""
    node = state.nodes.get(node_name) if node_name and changed.portions else None
    if node is None or not (node.unreserved or _is_tied_to_a_reservation(changed)):
        return
    waiting = (key for key, pod in node.pods.items() if pod.unverified and not pod.cards)
    for pod in [node.pods[key] for key in sorted(waiting)]:
        if is_backed(node, pod):
            _infer_devices_afresh(state, node.name, pod)
    if node.unreserved != lacks_reservation(node):
        node.unreserved = not node.unreserved
        state.allocations.changed_nodes.note(node.row)
        state.revision += state.chain.format >= 2


def _is_tied_to_a_reservation(pod: PodState) -> bool:
    return pod.shape.is_placeholder or any(each.reservation for each in pod.portions or ())


def _infer_devices_afresh(state: ClusterState, node_name: str, pod: PodState) -> None:
    with state.editing(pod):
        volumes = pod.volumes
        state.allocations.release(pod)
        node = state.allocations.node(node_name)
        state.allocations.book(pod, node, infer_devices(node, pod, state.policy), volumes)
    state.revision += 1
