"""Binds and evictions that succeeded, and that a restore of etcd has undone.

A watch may lag behind the binder, so it never undoes either. A list of pods does: an informer that
numbers its batches asks for one only when its `SyncStarted` is in the log, so the list is younger
than every outcome before that.
"""

from headrace.core.fold import partitions, replacements
from headrace.core.ledger.pods import FINISHED, PodState
from headrace.core.state import ClusterState
from headrace_schemas.objects import Pod


def note_success(state: ClusterState, pod: PodState) -> None:
    """Call after a bind or an eviction has succeeded whose effect the informer has not shown."""
    if state.chain.batches.next_seq:
        state.unconfirmed[pod.key] = state.chain.offset


def note_sighting(state: ClusterState, pod: PodState, seen: Pod) -> None:
    """Call before the pod is updated."""
    if not seen.terminating:
        pod.deletion_ms = None
    if pod.key in state.unconfirmed:
        has_ended = seen.terminating or seen.phase in FINISHED
        if has_ended or (seen.node and not (pod.evicted and pod.eviction is None)):
            del state.unconfirmed[pod.key]
    elif seen.node is None and _is_bound(pod) and _list_can_tell(state):
        partitions.note_departure(state, pod)
        with state.editing(pod):
            state.allocations.release(pod)
            pod.portions, pod.is_preemptor = None, False


def revive_victims(state: ClusterState) -> None:
    """Call as a list of pods ends."""
    if not _list_can_tell(state):
        return
    for key, pod in state.pods.items():
        lives = not (pod.terminating or pod.finished)
        if pod.evicted and pod.eviction is None and lives and key not in state.unconfirmed:
            with state.editing(pod):
                if pod.node is None:
                    pod.evicted = False
                else:
                    state.allocations.set_evicted(pod, False)
            replacements.dismiss(state, pod)


def _is_bound(pod: PodState) -> bool:
    return pod.node is not None and not pod.nominated and pod.command is None


def _list_can_tell(state: ClusterState) -> bool:
    batches = state.chain.batches
    return "Pod" in state.listed and batches.next_seq > 0 and not batches.lost
