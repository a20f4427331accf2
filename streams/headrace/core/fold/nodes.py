"""What the informer reports of a node, and what that means for the GPUs of its pods."""

from headrace.core.fold import partitions
from headrace.core.ledger.devices.bound_pods import infer_devices, is_pinned
from headrace.core.ledger.nodes import NodeState
from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState
from headrace_schemas.objects import Node


def describe(state: ClusterState, name: str, described: Node | None) -> None:
    allocations = state.allocations
    node, charges_revision = allocations.node(name), allocations.charges.revision
    models, before, cards = (
        [card.model for card in node.cards],
        node.object,
        _identity_of_cards(node),
    )
    allocations.describe(name, described)
    partitions.note_description(state, node, before)
    if described:
        node.described_at = node.updated_at = state.chain.offset
        if node.pods and cards != _identity_of_cards(node):
            _infer_devices_again(state, node, was_plain=before is None or before.dialect is None)
    if models != [card.model for card in node.cards]:
        state.charge_again(node)
    if charges_revision != allocations.charges.revision:
        _estimate_again(state)


def _identity_of_cards(node: NodeState) -> object:
    return node.rates, [card.id for card in node.cards]


def _infer_devices_again(state: ClusterState, node: NodeState, was_plain: bool) -> None:
    """Those that say where they are go first, and the rest are guessed around them."""

    def is_guessed(pod: PodState) -> bool:
        return not (pod.portions or pod.allocation.portions or pod.nominated or is_pinned(pod))

    unaffected = was_plain and node.dialect is None
    for pod in sorted(node.pods.values(), key=lambda pod: (is_guessed(pod), pod.key)):
        if pod.shape.wants_gpus and not (unaffected and pod.shape.is_simple):
            with state.editing(pod):
                before, volumes, nominated = pod.allocation, pod.volumes, pod.nominated
                if is_guessed(pod) and pod.shape.card_mib:
                    before = before._replace(cards=())
                state.allocations.release(pod)
                state.allocations.book(
                    pod, node, infer_devices(node, pod, state.policy, before), volumes, nominated
                )


def _estimate_again(state: ClusterState) -> None:
    for pod in state.pods.values():
        if pod.node is None and pod.amounts != state.allocations.charges.estimate(pod.shape):
            with state.editing(pod):
                pod.amounts = state.allocations.charges.estimate(pod.shape)
