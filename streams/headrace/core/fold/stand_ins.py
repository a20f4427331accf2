"""Room that is held for the replacement of a pod that was moved."""

from headrace.core.devices.offers import grant_at
from headrace.core.pods import PodState
from headrace.core.state import ClusterState
from headrace_schemas.decisions import Seat

# From when the moved pod is gone. A bare pod has no controller to replace it.
REPLACEMENT_WAIT_MS = 60_000


def appoint(state: ClusterState, moved: PodState, seat: Seat) -> None:
    stand_in, host = moved.stand_in(), state.ledger.nodes[seat.node]
    state.ledger.book(stand_in, host, grant_at(host, moved.shape, seat), held=True)
    state.add_pod(stand_in)


def start_clock(state: ClusterState, gone: PodState) -> None:
    if state.stand_ins and (stand_in := state.stand_ins.get(gone.stand_in_key)):
        stand_in.expires_ms = state.now_ms + REPLACEMENT_WAIT_MS


def dismiss(state: ClusterState, staying: PodState) -> None:
    if stand_in := state.stand_ins.get(staying.stand_in_key):
        state.remove_pod(stand_in)


def hand_over(state: ClusterState, pod: PodState) -> None:
    """If a new pod replaces one that was moved, the room is now held for it."""
    if pod.stage != "pending" or pod.shape.needs.gates:
        return
    keys = [key for key, stand_in in state.stand_ins.items() if _replaces(pod, stand_in)]
    if keys:
        stand_in = state.stand_ins[min(keys)]
        node, grant, job = stand_in.node, stand_in.grant, stand_in.job
        assert node is not None
        with state.editing(pod):
            state.ledger.book(pod, state.ledger.nodes[node], grant, held=True)
            pod.earned = True
            if job and pod.job:
                pod.job.backfill_for = job.backfill_for
        state.remove_pod(stand_in)


def _replaces(pod: PodState, stand_in: PodState) -> bool:
    owner = pod.membership.owner
    related = (
        pod.key == stand_in.stands_in_for
        or pod.job is stand_in.job
        or (owner is not None and owner == stand_in.membership.owner)
    )
    same_size = (pod.shape.requests, pod.shape.needs.gpus, pod.subgroup) == (
        stand_in.shape.requests,
        stand_in.shape.needs.gpus,
        stand_in.subgroup,
    )
    return related and same_size
