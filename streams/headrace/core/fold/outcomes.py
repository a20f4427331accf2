"""How commands end. Outcomes repeat and come late; only that of the outstanding command counts."""

from headrace.core.fold import replacements, restores
from headrace.core.ledger.pods import PodState, next_backoff
from headrace.core.state import ClusterState
from headrace_schemas.events import BindFailed, BindSucceeded, EvictionFailed, EvictionSucceeded

FIRST_BIND_RETRY_MS = 1_000
FIRST_EVICTION_RETRY_MS = 10_000

Outcome = BindSucceeded | BindFailed | EvictionSucceeded | EvictionFailed


def apply(state: ClusterState, outcome: Outcome, time_ms: int) -> None:
    pod = state.outstanding.get(outcome.pod)
    if pod is None:
        return
    command = pod.command if outcome.type in ("BindSucceeded", "BindFailed") else pod.eviction
    if command is None or vars(command.id) != vars(outcome.command):
        return
    match outcome.type:
        case "BindSucceeded":
            pod.command = pod.backoff = None
            restores.note_success(state, pod)
            state.touch(pod)
        case "EvictionSucceeded":
            pod.eviction = None
            if not (pod.terminating or pod.finished):
                restores.note_success(state, pod)
            state.touch(pod)
        case "BindFailed":
            with state.editing(pod):
                _unbind(state, pod, outcome.cause, time_ms)
        case "EvictionFailed":
            with state.editing(pod):
                _spare(state, pod, outcome.cause, time_ms)
            replacements.dismiss(state, pod)
    state.revision += outcome.type in ("BindFailed", "EvictionFailed") or state.heeds_open_commands


def _unbind(state: ClusterState, pod: PodState, cause: str, time_ms: int) -> None:
    pod.backoff = next_backoff(pod.backoff, pod.node or "", cause, time_ms, FIRST_BIND_RETRY_MS)
    pod.command = None
    state.allocations.release(pod)


def _spare(state: ClusterState, pod: PodState, cause: str, time_ms: int) -> None:
    pod.eviction_backoff = next_backoff(
        pod.eviction_backoff, pod.node or "", cause, time_ms, FIRST_EVICTION_RETRY_MS
    )
    pod.eviction = None
    if pod.node is None:
        pod.evicted = False
    else:
        state.allocations.set_evicted(pod, False)
