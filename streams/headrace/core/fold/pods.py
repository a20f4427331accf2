"""A pod's life: what the informer reports of it, and how its binds end."""

from headrace.core.pods import PodState, Setback
from headrace.core.shapes import Shape
from headrace.core.state import ClusterState
from headrace_schemas.events import BindFailed, BindSucceeded
from headrace_schemas.objects import Pod

FIRST_RETRY_MS = 1_000
MAX_RETRY_DOUBLINGS = 6


def upsert(state: ClusterState, seen: Pod) -> None:
    shape = state.shapes.of(seen.needs)
    pod = state.pods.get(seen.key)
    if pod is not None and pod.uid != seen.uid:
        state.remove_pod(pod)
        pod = None
    if pod is None:
        pod = _admit(state, seen, shape)
        state.add_pod(pod)
        state.revision += 1
        return
    with state.editing(pod):
        if not _in_place_and_unchanged(pod, seen, shape):
            _redescribe(state, pod, seen, shape)
            state.revision += 1
        pod.phase, pod.resource_version = seen.phase, seen.resource_version
        pod.described_at = state.chain.offset
        if seen.node is not None or pod.finished:
            pod.command = pod.setback = None


def confirm_bind(state: ClusterState, outcome: BindSucceeded) -> None:
    if pod := _awaiting(state, outcome):
        with state.editing(pod):
            pod.command = pod.setback = None


def fail_bind(state: ClusterState, outcome: BindFailed, time_ms: int) -> None:
    if pod := _awaiting(state, outcome):
        failures = pod.setback.failures if pod.setback else 0
        pause_ms = FIRST_RETRY_MS << min(failures, MAX_RETRY_DOUBLINGS)
        with state.editing(pod):
            host = state.ledger.release(pod)
            pod.command = None
            pod.setback = Setback(failures + 1, host.name, outcome.cause, time_ms + pause_ms)
        state.revision += 1


def _awaiting(state: ClusterState, outcome: BindSucceeded | BindFailed) -> PodState | None:
    """Outcomes repeat and come late; only that of the outstanding command counts."""
    pod = state.outstanding.get(outcome.pod)
    return pod if pod and pod.command and pod.command.id == outcome.command else None


def _admit(state: ClusterState, seen: Pod, shape: Shape) -> PodState:
    pod = PodState(
        key=seen.key,
        namespace=seen.namespace,
        name=seen.name,
        uid=seen.uid,
        resource_version=seen.resource_version,
        labels=seen.labels,
        scheduler_name=seen.scheduler_name,
        priority=seen.priority,
        created_ms=seen.created_ms,
        phase=seen.phase,
        terminating=seen.terminating,
        shape=shape,
        ours=seen.scheduler_name in state.policy.scheduler_names,
        described_at=state.chain.offset,
    )
    if seen.node is not None and not pod.finished:
        host = state.ledger.host(seen.node)
        state.ledger.book(pod, host, host.seats_for(shape))
    return pod


def _in_place_and_unchanged(pod: PodState, seen: Pod, shape: Shape) -> bool:
    """True of the commonest updates by far: our own bind coming back, and the pod starting."""
    return (
        pod.node is not None
        and seen.node in (None, pod.node)
        and shape is pod.shape
        and seen.phase in ("Pending", "Running")
        and seen.terminating == pod.terminating
        and seen.labels == pod.labels
    )


def _redescribe(state: ClusterState, pod: PodState, seen: Pod, shape: Shape) -> None:
    # A stale "pending" never undoes a reservation.
    node = seen.node or pod.node
    keeps_place = node == pod.node and shape.needs.gpus == pod.shape.needs.gpus
    cards, volumes = pod.cards, pod.volumes
    if pod.node is not None:
        state.ledger.release(pod).updated_at = state.chain.offset
    pod.shape, pod.labels, pod.priority = shape, seen.labels, seen.priority
    pod.phase, pod.terminating = seen.phase, seen.terminating
    if node is not None and not pod.finished:
        host = state.ledger.host(node)
        if not keeps_place:
            cards, volumes = host.seats_for(shape), ()
        state.ledger.book(pod, host, cards, volumes)
