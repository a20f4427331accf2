"""Pods that do not finish terminating. Whoever waited for their room would wait for ever."""

from headrace.core.engine.cycle import Cycle
from headrace.core.ledger.pods import PodState

# Past its deadline. A kubelet that has killed the containers may take a while to say so.
STUCK_AFTER_MS = 2 * 60_000


def mark_stuck_pods(cycle: Cycle) -> None:
    """For this cycle they count as staying, so holds on their room lapse."""
    state = cycle.state
    for pod in state.allocations.terminating.values():
        if pod.deletion_ms is None:
            continue
        if state.now_ms >= (due_ms := pod.deletion_ms + STUCK_AFTER_MS):
            cycle.trial.set_stuck(pod)
            cycle.stuck.append(pod)
        # A hold on another node may wait for it too, for its volume or its anti-affinity.
        # And the rest of its gang may be broken without it.
        elif state.job_index.nominated or (pod.job and pod.job.placed_count):
            cycle.wake_at(due_ms)
    cycle.stuck.sort(key=lambda pod: pod.key)
    for pod in cycle.stuck:
        if (job := pod.job) and job.is_stale and job.spec.id not in state.job_index.stale:
            since_ms = (pod.deletion_ms or 0) + STUCK_AFTER_MS
            cycle.stale_since_ms[job] = max(since_ms, cycle.stale_since_ms.get(job, since_ms))


def stuck_note(cycle: Cycle, waiting: PodState) -> str | None:
    """Names the first that has what the pod needs, on a node that the pod could use."""
    if not cycle.stuck:
        return None
    admitted = cycle.state.columns.facts.admission(waiting.shape).passes
    for pod in cycle.stuck:
        node = cycle.trial.placement_of(pod).node
        if admitted[node.row] and pod.shape.wants_gpus >= waiting.shape.wants_gpus:
            return (
                f"Pod {pod.key} on {node.name} is still terminating long after its deadline, "
                "so its room is not counted on"
            )
    return None
