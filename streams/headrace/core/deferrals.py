"""Giving every pod that is left over its reason, and recording those that changed."""

from collections.abc import Hashable, Iterator

from headrace.core.allocate import backing_off
from headrace.core.budget import Budget
from headrace.core.placement.search import Search, has_room_anywhere
from headrace.core.pods import PodState, turn
from headrace.core.state import ClusterState
from headrace.core.verdicts import same_cause
from headrace_schemas.decisions import Deferral, Verdict

# A new cause is reported at once. Figures move with every pod in a busy cluster, so a change in
# them alone waits a second, then twice as long each time, up to about four minutes.
FIRST_REFRESH_MS = 1_000
MAX_REFRESH_DOUBLINGS = 8
# Commas and quotes around a key, or the field names around a verdict.
_FRAMING_BYTES = 32


def defer(state: ClusterState, budget: Budget) -> tuple[tuple[Deferral, ...], int | None]:
    """Return the new reasons, and the earliest time at which anything is worth another look."""
    news: dict[Verdict, list[str]] = {}
    wake_times = []
    for pod, verdict in _verdicts(state):
        if pod.setback and backing_off(state, pod):
            wake_times.append(pod.setback.retry_ms)
        due_ms = _due_ms(state, pod, verdict)
        if due_ms is None:
            continue
        if due_ms > state.now_ms:
            wake_times.append(due_ms)
            continue
        size_bytes = len(pod.key.encode()) + _FRAMING_BYTES
        if not budget.spend(size_bytes + (0 if verdict in news else len(verdict.encode()))):
            break
        news.setdefault(verdict, []).append(pod.key)
    deferrals = tuple(Deferral(verdict=verdict, pods=tuple(pods)) for verdict, pods in news.items())
    return deferrals, min(wake_times, default=None)


def _verdicts(state: ClusterState) -> Iterator[tuple[PodState, Verdict]]:
    for line in sorted(state.lines.values(), key=lambda line: turn(line[0])):
        waiting = [pod for pod in line if pod.node is None]
        if not waiting:
            continue
        shape = line[0].shape
        labels_matter = has_room_anywhere(state, shape)
        known: dict[Hashable, Verdict | None] = {}
        for pod in waiting:
            if pod.setback and backing_off(state, pod):
                detail = f"Binding to {pod.setback.node} failed: {pod.setback.cause}"
                yield pod, Verdict(reason="BindFailed", detail=detail)
                continue
            likeness: Hashable = None
            if shape.needs.claims:
                likeness = pod.key
            elif labels_matter:
                likeness = (pod.namespace, *pod.labels.items())
            if likeness not in known:
                known[likeness] = Search(state, pod).verdict()
            # With no verdict, a later placement let it in, and the next cycle places it.
            if verdict := known[likeness]:
                yield pod, verdict


def _due_ms(state: ClusterState, pod: PodState, verdict: Verdict) -> int | None:
    """When to tell the pod this verdict. None if it knows."""
    report = pod.report
    if report is None:
        return state.now_ms
    if report.verdict == verdict:
        return None
    if not same_cause(report.verdict, verdict):
        return state.now_ms
    return report.time_ms + (FIRST_REFRESH_MS << min(report.refreshes, MAX_REFRESH_DOUBLINGS))
