"""Giving every pod that is left over its reason, and recording those that changed."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

from headrace.core.actions.cycle import Cycle
from headrace.core.actions.diagnosis import job_verdict, own_verdict
from headrace.core.actions.effort import POD_EFFORT, VERDICT_EFFORT
from headrace.core.actions.starvation import Fence
from headrace.core.actions.terminating import stuck_note
from headrace.core.actions.trial import job_of
from headrace.core.devices.slices import needs_cutting
from headrace.core.jobs.job import Job
from headrace.core.jobs.lines import Line
from headrace.core.placement.search import has_room_anywhere
from headrace.core.pods import PodState, turn
from headrace.core.state import ClusterState
from headrace.core.verdicts import same_cause
from headrace_schemas.decisions import Deferral, Verdict

# A new cause is reported at once. Figures move with every pod in a busy cluster, so a change in
# them alone waits a second, then twice as long each time, up to about four minutes.
FIRST_REFRESH_MS = 1_000
MAX_REFRESH_DOUBLINGS = 8
# A verdict is repeated in a command and a row for each of its pods.
MAX_TEXT_CHARS = 2_000
# Commas and quotes around a key, or the field names around a verdict.
_FRAMING_BYTES = 32


def defer(cycle: Cycle, fence: Fence | None, lines: Iterable[Line]) -> tuple[Deferral, ...]:
    news: dict[Verdict, list[str]] = {}
    # A line's pods share their verdict, and mostly their last report's too.
    last, due_ms, told = None, None, list[str]()
    for pod, found in chain(_pending(cycle, fence, lines), _holding(cycle)):
        report = pod.report
        case = id(found), report and (id(report.verdict), report.time_ms, report.refreshes)
        if last is None or case != last[0]:
            last, verdict = (case, found), _within_limits(found)
            due_ms = _due_ms(cycle.state, pod, verdict)
            told = news.get(verdict, []) if due_ms is not None else told
        if due_ms is None:
            continue
        if due_ms > cycle.state.now_ms:
            cycle.wake_at(due_ms)
            continue
        size_bytes = len(pod.key.encode()) + _FRAMING_BYTES
        if not cycle.budget.spend(size_bytes + (0 if told else len(verdict.encode()))):
            break
        if not told:
            news[verdict] = told
        told.append(pod.key)
    return tuple(Deferral(verdict=verdict, pods=tuple(pods)) for verdict, pods in news.items())


def _within_limits(verdict: Verdict) -> Verdict:
    """One that no decision could hold would keep the pods behind it from their reasons too."""
    texts = {"detail": verdict.detail, "figures": verdict.figures, "note": verdict.note}
    long = {name: text for name, text in texts.items() if text and len(text) > MAX_TEXT_CHARS}
    cut = {name: f"{text[:MAX_TEXT_CHARS]}..." for name, text in long.items()}
    return verdict.model_copy(update=cut) if cut else verdict


def _pending(
    cycle: Cycle, fence: Fence | None, lines: Iterable[Line]
) -> Iterator[tuple[PodState, Verdict]]:
    barred = _why_nobody_is_evicted(cycle.state)
    for line in lines:
        known: dict[Hashable, Verdict | None] = {}
        note = cycle.put_off.get(line[0].spec.id)
        for job in line:
            # In a long line nearly every job is one pod, with the same verdict as the first.
            if (shared := known.get(None)) and (plain := _plain_pod(job)):
                cycle.effort += POD_EFFORT
                yield plain, shared
                continue
            # A search that failed for one job of a line would have failed for those behind it.
            note = cycle.notes.get(job.spec.id, note)
            for pod in _unplaced(job):
                cycle.effort += POD_EFFORT
                if own := own_verdict(cycle, job, pod):
                    yield pod, own
                    continue
                likeness = _likeness(cycle, job, pod, known)
                if likeness not in known:
                    cycle.effort += VERDICT_EFFORT
                    found = job_verdict(cycle, fence, job)
                    lacks_room = found and found.reason == "PodSchedulingErrors"
                    obstacle = (barred or stuck_note(cycle, pod)) if lacks_room else None
                    said = {"note": note or obstacle or (found and found.note)}
                    known[likeness] = found.model_copy(update=said) if found else None
                if verdict := known[likeness]:
                    yield pod, verdict


def _why_nobody_is_evicted(state: ClusterState) -> str | None:
    if state.policy.evictions and state.charges_are_unknown:
        return f"Nobody is evicted while {', '.join(sorted(state.unavailable))} cannot be read"
    return None


def _plain_pod(job: Job) -> PodState | None:
    """Its only pod, if that waits and has no reason of its own that another of its shape lacks."""
    pods = job.only_set
    if pods and len(job.pods) == len(pods.pending) == 1 and pods.pending[0].setback is None:
        return pods.pending[0]
    return None


def _unplaced(job: Job) -> list[PodState]:
    pods = [pod for pod in job.pods.values() if pod.stage == "pending" and not pod.stands_in_for]
    return pods if len(pods) < 2 else sorted(pods, key=turn)


def _likeness(
    cycle: Cycle, job: Job, pod: PodState, known: dict[Hashable, Verdict | None]
) -> Hashable:
    """Equal for the pods of one line that must have the same verdict."""
    if not job.spec.lone or None in known:
        return None
    if pod.shape.needs.claims or job.spec.layout.confinement:
        return pod.key
    if has_room_anywhere(cycle.state, pod.shape, cycle.later):
        return (pod.namespace, *pod.labels.items())
    return None


def _holding(cycle: Cycle) -> Iterator[tuple[PodState, Verdict]]:
    for pod in cycle.held_pods():
        if not pod.stands_in_for:
            host = cycle.trial.spot_of(pod).host
            cutting = host.partitioning if pod.shape.slices else None
            until = "the pods in its way have left"
            if not host.leaving.resources and job_of(pod).held_count > 1:
                until = "the rest of its gang can start"
            if cutting and (cutting.wanted or needs_cutting(host)):
                until = "its GPUs have been partitioned anew"
            detail = f"Room is held for it on {pod.node}, until {until}"
            if not (pod.report and pod.report.verdict.detail == detail):
                yield pod, Verdict(reason="WaitingForRoom", detail=detail)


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
