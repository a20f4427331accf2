"""Putting an explanation together from as few states as will do."""

from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import datetime

from headrace.core.ledger.fold import Folded
from headrace.core.ledger.pods import pod_order
from headrace.core.state import ClusterState
from headrace.errors import HeadraceError
from headrace.history.explain.eviction import explain_eviction
from headrace.history.explain.model import Explanation, PodStatus, Waiting
from headrace.history.explain.notes import Act, Note, entries_of
from headrace.history.explain.placement import explain_placement
from headrace.history.explain.pod_history import MAX_NOTES, Life, PodHistory
from headrace.history.explain.subjects import Subject, find_subject
from headrace.history.explain.waiting import explain_waiting
from headrace.log.cursor import Cursor
from headrace.log.interface import Log, entry_at
from headrace_schemas.decisions import Bind, Evict, Hold
from headrace_schemas.records import Decision, decode_record

MAX_TIMELINE_ENTRIES = 200
# Groups that left no trace of their fate. Each may cost a state.
MAX_GROUPS_FOLDED = 4


class Walker:
    def __init__(self, log: Log, on_progress: Callable[[int, int], None]) -> None:
        self._log, self._on_progress = log, on_progress
        self._cursor = Cursor(log)

    async def to(self, offset: int) -> ClusterState:
        """The state after this record. It is valid until the next move."""
        return await self._cursor.seek(offset, self._on_progress)

    def close(self) -> None:
        self._cursor.close()

    async def over(self, offset: int) -> Folded:
        """What the fold makes of this record."""
        await self.to(offset - 1)
        return self._cursor.apply(await entry_at(self._log.history, offset))

    async def to_basis(self, offset: int) -> tuple[ClusterState, Decision]:
        """The decision at this offset, and the state that it was made from."""
        decision = decode_record((await entry_at(self._log.history, offset)).value)
        assert isinstance(decision, Decision)
        if 0 <= decision.basis_offset < offset:
            state = await self.to(decision.basis_offset)
            if state.chain.log_hash.hex() == decision.log_hash:
                return state, decision
        raise HeadraceError(
            f"the decision at offset {offset} was not made from the records before it",
            "The log has been altered; `headrace audit` shows where.",
        )


async def explain(
    log: Log,
    name: str,
    moment: int | datetime | None,
    on_progress: Callable[[int, int], None],
    *,
    as_job: bool = False,
) -> Explanation:
    """Raises `UnknownNameError` if the log has no such pod or job up to the moment."""
    subject = await find_subject(log, name, moment, on_progress, as_job)
    with closing(Walker(log, on_progress)) as walker:
        return await _explain(walker, name, subject, on_progress)


async def _explain(
    walker: Walker, name: str, subject: Subject, on_progress: Callable[[int, int], None]
) -> Explanation:
    is_job, pod_history, end = subject
    await _settle_doubts(walker, pod_history.notes)
    steps = [note for note in pod_history.notes if note.step and note.happened]
    evicted = next((note for note in reversed(steps) if isinstance(note.step, Evict)), None)
    placed = _deciding_step(pod_history, steps)

    eviction = placement = None
    for note in sorted(filter(None, (evicted, placed)), key=lambda note: note.offset):
        assert note.act is not None
        # The state that it was decided from has been trimmed.
        if 0 <= note.act.basis_offset < pod_history.start_offset:
            continue
        state, decision = await walker.to_basis(note.offset)
        if note is evicted:
            eviction = explain_eviction(state, decision, note)
        else:
            placement = explain_placement(state, decision, note.act, note.pod)
        # Or the walker could not let go of it before it restores the next.
        del state

    pods = [
        await _status(walker, life, end.offset) for _, life in sorted(pod_history.lives.items())
    ]
    timeline = list(entries_of(pod_history.notes))
    return Explanation(
        name=name,
        kind="job" if is_job else "pod",
        offset=end.offset,
        time_ms=end.time_ms,
        pods=tuple(pods),
        timeline=tuple(timeline[-MAX_TIMELINE_ENTRIES:]),
        timeline_truncated=len(timeline) > MAX_TIMELINE_ENTRIES
        or len(pod_history.notes) == MAX_NOTES,
        eviction=eviction,
        placement=placement,
        waiting=await _waiting(walker, pod_history, pods, end.offset, on_progress),
    )


async def _settle_doubts(walker: Walker, notes: Iterable[Note]) -> None:
    doubts: dict[int, list[Act]] = {}
    for note in notes:
        if note.act and note.act.took_effect is None:
            doubts.setdefault(note.offset, []).append(note.act)
    for offset, acts in list(doubts.items())[-MAX_GROUPS_FOLDED:]:
        folded = await walker.over(offset)
        for act in acts:
            act.took_effect = not (folded.rejection or act.position in folded.refused_groups)


def _deciding_step(pod_history: PodHistory, steps: list[Note]) -> Note | None:
    """The one that chose the node which a pod has or last had. Of a job's, the earliest."""
    chose: dict[str, Note] = {}
    for note in steps:
        life, step = pod_history.lives.get(note.pod), note.step
        if life is None or note.uid != life.seen.uid or isinstance(step, Evict):
            continue
        earlier = chose[note.pod].step if note.pod in chose else None
        # A release, or a bind that failed.
        if not isinstance(step, Bind | Hold) or note.answer:
            chose.pop(note.pod, None)
        elif not (note.was_held and isinstance(earlier, Hold) and earlier.node == step.node):
            chose[note.pod] = note
    return min(chose.values(), key=lambda note: note.offset, default=None)


async def _status(walker: Walker, life: Life, offset: int) -> PodStatus:
    """A state is restored only for a pod whose own records leave it open."""
    seen, last = life.seen, life.last_step
    status = PodStatus(name=seen.key, uid=seen.uid, stage="bound", node=life.node)
    if life.deleted_at is not None:
        return status.model_copy(update={"stage": "deleted"})
    if seen.phase in ("Succeeded", "Failed"):
        return status.model_copy(update={"stage": "finished"})
    if life.node and not (seen.terminating or (last and isinstance(last.step, Evict))):
        return status
    pod = (await walker.to(offset)).pods[seen.key]
    return status.model_copy(update={"stage": pod.stage, "node": pod.node})


async def _waiting(
    walker: Walker,
    pod_history: PodHistory,
    pods: list[PodStatus],
    offset: int,
    on_progress: Callable[[int, int], None],
) -> Waiting | None:
    """Now or, if all its pods were deleted before they were bound, just before that."""
    keys = [pod.name for pod in pods if pod.stage in ("pending", "waiting")]
    if all(pod.stage == "deleted" and pod.node is None for pod in pods):
        keys = [pod.name for pod in pods]
        ends = (life.terminating_at or life.deleted_at for life in pod_history.lives.values())
        offset = min(filter(None, ends), default=offset + 1) - 1
    if not keys:
        return None
    state = await walker.to(offset)
    present = (state.pods[key] for key in keys if key in state.pods)
    unplaced = [pod for pod in present if pod.stage in ("pending", "waiting")]
    first = min(unplaced, key=lambda pod: (pod.nominated, pod_order(pod)), default=None)
    return explain_waiting(state, first, on_progress) if first else None
