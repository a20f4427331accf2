"""Whether a group is still safe after the events that landed since its decision's basis.

Every reader must judge alike for ever, so this never changes for a released record version.
It leaves rules such as affinity alone: they held at the basis, for this very pod and node.
"""

from headrace.core.nodes import NodeState
from headrace.core.shapes import Shape
from headrace.core.state import ClusterState
from headrace.core.trial import Trial
from headrace_schemas.decisions import Bind, Group
from headrace_schemas.objects import WHOLE_CARD_MILLI


def still_holds(state: ClusterState, group: Group, basis_offset: int) -> bool:
    with Trial(state.ledger) as trial:
        for bind in group.steps:
            if not _bind_holds(state, bind, basis_offset):
                return False
            if bind is not group.steps[-1]:
                # Later steps must fit beside this one.
                trial.book(state.pods[bind.pod], state.ledger.nodes[bind.node], bind.cards)
    return True


def _bind_holds(state: ClusterState, bind: Bind, basis_offset: int) -> bool:
    pod, host = state.pods.get(bind.pod), state.ledger.nodes.get(bind.node)
    return (
        pod is not None
        and pod.uid == bind.uid
        and pod.stage == "pending"
        and pod.described_at <= basis_offset
        and host is not None
        and host.node is not None
        and host.described_at <= basis_offset
        and _has_room(host, pod.shape, bind.cards)
    )


def _has_room(host: NodeState, shape: Shape, cards: tuple[int, ...]) -> bool:
    limit = WHOLE_CARD_MILLI - shape.card_milli
    return (
        all(amount <= host.free(resource) for resource, amount in shape.requests)
        and len(cards) == len(set(cards)) == shape.card_count
        and shape.gpu_milli <= host.free_gpu_milli()
        and all(i < host.card_count and host.card_used_milli.get(i, 0) <= limit for i in cards)
        and not any(map(host.port_taken, shape.needs.host_ports or ()))
    )
