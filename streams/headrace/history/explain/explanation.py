"""Putting an explanation together from as few states as will do."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

from headrace.core.ledger.pods import pod_order
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.explain.decisions import explain_eviction, explain_placement
from headrace.history.explain.log_search import UnknownNameError, find_history
from headrace.history.explain.model import Eviction, Explanation, Placement, PodStatus, Waiting
from headrace.history.explain.pending import explain_waiting
from headrace.history.explain.timeline import (
    MAX_NOTES,
    DecidedGroup,
    Note,
    PodHistory,
    TrackedPod,
    entries_of,
)
from headrace.log.cursor import Cursor, Moment, OnProgress
from headrace.log.decision_parts import read_whole
from headrace.log.interface import Log, entry_at
from headrace_schemas.decisions import Bind, Evict, Hold
from headrace_schemas.records import Decision, decode_record

MAX_TIMELINE_ENTRIES = 200
# Groups of which the log does not show whether they took effect. Each may cost a state.
MAX_GROUPS_FOLDED = 4

Seek = Callable[[int], Awaitable[ClusterState]]
"""Gives the state after this record, which is valid until the next call."""


async def explain(
    log: Log, name: str, moment: Moment, on_progress: OnProgress, *, as_job: bool = False
) -> Explanation:
    """Raises `UnknownNameError` if the log has no such pod or job up to the moment."""
    with closing(Cursor(log)) as cursor:
        try:
            history, is_job = await find_history(log, cursor, name, moment, on_progress, as_job)
        except UnknownNameError:
            # Kubernetes' names are in lower case. A trace's need not be, so it is tried as given.
            if name == name.lower():
                raise
            name = name.lower()
            history, is_job = await find_history(log, cursor, name, moment, on_progress, as_job)
        seek = partial(cursor.seek, on_progress=on_progress)
        await _confirm_groups(log, cursor, seek, history)
        eviction, placement = await _decisions(log, seek, history)
        pods = [await _status(seek, pod, history.offset) for _, pod in sorted(history.pods.items())]
        waiting = await _waiting(seek, history, pods, on_progress)
    timeline = list(entries_of(history.notes))
    return Explanation(
        name=name,
        kind="job" if is_job else "pod",
        offset=history.offset,
        time_ms=history.time_ms,
        pods=tuple(pods),
        timeline=tuple(timeline[-MAX_TIMELINE_ENTRIES:]),
        timeline_truncated=len(timeline) > MAX_TIMELINE_ENTRIES or len(history.notes) == MAX_NOTES,
        eviction=eviction,
        placement=placement,
        waiting=waiting,
    )


async def _confirm_groups(log: Log, cursor: Cursor, seek: Seek, history: PodHistory) -> None:
    """Fold the last few decisions of which no later record shows whether they took effect."""
    unconfirmed: dict[int, list[DecidedGroup]] = {}
    for note in history.notes:
        if note.decided and note.decided.took_effect is None:
            unconfirmed.setdefault(note.offset, []).append(note.decided)
    for offset, groups in list(unconfirmed.items())[-MAX_GROUPS_FOLDED:]:
        await seek(offset - 1)
        folded = cursor.apply(await entry_at(log.history, offset))
        for decided in groups:
            decided.took_effect = not (
                folded.rejection or decided.position in folded.refused_groups
            )


async def _decisions(
    log: Log, seek: Seek, history: PodHistory
) -> tuple[Eviction | None, Placement | None]:
    steps = [note for note in history.notes if note.step and note.happened]
    evicted = next((note for note in reversed(steps) if isinstance(note.step, Evict)), None)
    placed = _deciding_step(history, steps)

    eviction = placement = None
    for note in sorted(filter(None, (evicted, placed)), key=lambda note: note.offset):
        assert note.decided is not None
        # The state that it was decided from has been trimmed.
        if 0 <= note.decided.basis_offset < history.start_offset:
            continue
        record = decode_record((await entry_at(log.history, note.offset)).value)
        assert isinstance(record, Decision)
        decision = await read_whole(log.history, note.offset, record)
        state = await seek(record.basis_offset) if 0 <= record.basis_offset < note.offset else None
        if not (decision and state) or state.chain.log_hash.hex() != decision.log_hash:
            raise HeadraceError(
                f"the decision at offset {note.offset} was not made from the records before it",
                "The log has been altered; `headrace audit` shows where.",
            )
        if note is evicted:
            eviction = explain_eviction(state, decision, note)
        else:
            placement = explain_placement(state, decision, note.decided, note.pod)
        # Or the cursor could not let go of it before it restores the next.
        del state
    return eviction, placement


def _deciding_step(history: PodHistory, steps: list[Note]) -> Note | None:
    """The one that chose the node which a pod has or last had. Of a job's, the earliest."""
    chose: dict[str, Note] = {}
    for note in steps:
        tracked, step = history.pods.get(note.pod), note.step
        if tracked is None or note.uid != tracked.seen.uid or isinstance(step, Evict):
            continue
        earlier = chose[note.pod].step if note.pod in chose else None
        # A release, or a bind that failed.
        if not isinstance(step, Bind | Hold) or note.outcome:
            chose.pop(note.pod, None)
        elif not (note.was_nominated and isinstance(earlier, Hold) and earlier.node == step.node):
            chose[note.pod] = note
    return min(chose.values(), key=lambda note: note.offset, default=None)


async def _status(seek: Seek, tracked: TrackedPod, offset: int) -> PodStatus:
    """A state is restored only for a pod whose own records leave it open."""
    seen, last = tracked.seen, tracked.last_step
    status = PodStatus(name=seen.key, uid=seen.uid, stage="bound", node=tracked.node)
    if tracked.deleted_at is not None:
        return status.model_copy(update={"stage": "deleted"})
    if seen.phase in ("Succeeded", "Failed"):
        return status.model_copy(update={"stage": "finished"})
    if tracked.node and not (seen.terminating or (last and isinstance(last.step, Evict))):
        return status
    pod = (await seek(offset)).pods[seen.key]
    return status.model_copy(update={"stage": pod.stage, "node": pod.node})


async def _waiting(
    seek: Seek, history: PodHistory, pods: list[PodStatus], on_progress: OnProgress
) -> Waiting | None:
    """Now or, if all its pods were deleted before they were bound, just before that."""
    offset = history.offset
    keys = [pod.name for pod in pods if pod.stage in ("pending", "waiting")]
    if all(pod.stage == "deleted" and pod.node is None for pod in pods):
        keys = [pod.name for pod in pods]
        ends = (tracked.terminating_at or tracked.deleted_at for tracked in history.pods.values())
        offset = min(filter(None, ends), default=offset + 1) - 1
    if not keys:
        return None
    state = await seek(offset)
    present = (state.pods[key] for key in keys if key in state.pods)
    unplaced = [pod for pod in present if pod.stage in ("pending", "waiting")]
    first = min(unplaced, key=lambda pod: (pod.nominated, pod_order(pod)), default=None)
    return explain_waiting(state, first, on_progress) if first else None
