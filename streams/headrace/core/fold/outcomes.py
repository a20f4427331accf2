"""How commands end. Outcomes repeat and come late; only that of the outstanding command counts."""

from headrace.core.fold import stand_ins
from headrace.core.pods import PodState, next_setback
from headrace.core.state import ClusterState
from headrace_schemas.events import BindFailed, BindSucceeded, EvictionFailed, EvictionSucceeded

FIRST_BIND_RETRY_MS = 1_000
FIRST_EVICTION_RETRY_MS = 10_000

Outcome = BindSucceeded | BindFailed | EvictionSucceeded | EvictionFailed


def apply(state: ClusterState, outcome: Outcome, time_ms: int) -> None:
    pod = state.outstanding.get(outcome.pod)
    if pod is None:
        return
    command = pod.command if isinstance(outcome, BindSucceeded | BindFailed) else pod.eviction
    if command is None or command.id != outcome.command:
        return
    with state.editing(pod):
        match outcome:
            case BindSucceeded():
                pod.command = pod.setback = None
            case EvictionSucceeded():
                pod.eviction = None
            case BindFailed():
                pod.setback = next_setback(
                    pod.setback, pod.node or "", outcome.cause, time_ms, FIRST_BIND_RETRY_MS
                )
                state.ledger.release(pod)
                pod.command = None
            case EvictionFailed():
                _spare(state, pod, outcome.cause, time_ms)
    if isinstance(outcome, EvictionFailed):
        stand_ins.dismiss(state, pod)
    if isinstance(outcome, BindFailed | EvictionFailed) or state.heeds_open_commands:
        state.revision += 1


def _spare(state: ClusterState, pod: PodState, cause: str, time_ms: int) -> None:
    pod.reprieve = next_setback(
        pod.reprieve, pod.node or "", cause, time_ms, FIRST_EVICTION_RETRY_MS
    )
    pod.eviction = None
    if pod.node is None:
        pod.evicted = False
    else:
        state.ledger.set_evicted(pod, False)
