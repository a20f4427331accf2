"""Room that is held for the replacement of a pod that was moved."""

from headrace.core.ledger.devices.selection import devices_at
from headrace.core.ledger.pods import PodState
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Seat

# From when the moved pod is gone. A bare pod has no controller to replace it.
REPLACEMENT_WAIT_MS = 60_000


def appoint(state: ClusterState, moved: PodState, seat: Seat) -> None:
    replacement, node = moved.replacement(), state.nodes[seat.node]
    state.allocations.book(replacement, node, devices_at(node, moved.shape, seat), nominated=True)
    state.add_pod(replacement)


def start_clock(state: ClusterState, gone: PodState) -> None:
    if state.replacements and (replacement := state.replacements.get(gone.replacement_key)):
        replacement.expires_ms = state.now_ms + REPLACEMENT_WAIT_MS


def dismiss(state: ClusterState, staying: PodState) -> None:
    if replacement := state.replacements.get(staying.replacement_key):
        state.remove_pod(replacement)


def hand_over(state: ClusterState, pod: PodState) -> None:
    """If a new pod replaces one that was moved, the room is now held for it."""
    if pod.stage != "pending" or pod.shape.needs.gates:
        return
    keys = [
        key for key, replacement in state.replacements.items() if _is_replacement(pod, replacement)
    ]
    if keys:
        replacement = state.replacements[min(keys)]
        node, allocation, job = replacement.node, replacement.allocation, replacement.job
        assert node is not None
        with state.editing(pod):
            state.allocations.book(pod, state.nodes[node], allocation, nominated=True)
            pod.is_preemptor = True
            if job and pod.job:
                pod.job.backfill_for = job.backfill_for
        state.remove_pod(replacement)


def _is_replacement(pod: PodState, replacement: PodState) -> bool:
    owner = pod.membership.owner
    related = (
        pod.key == replacement.replaces
        or pod.job is replacement.job
        or (owner is not None and owner == replacement.membership.owner)
    )
    same_size = (pod.shape.requests, pod.shape.needs.gpus, pod.subgroup) == (
        replacement.shape.requests,
        replacement.shape.needs.gpus,
        replacement.subgroup,
    )
    return related and same_size
